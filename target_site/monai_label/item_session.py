"""What the API process remembers of one user's work on one queue item, which the plugin does not send."""

from collections.abc import Iterable
from dataclasses import dataclass, field

type Point = tuple[int, int, bool]  # row, column, is_positive


@dataclass
class ItemSession:
    """The order of the user's points, and the annotation version that each requested slice is based on."""

    click_count: int = 0
    base_versions: dict[int, int] = field(default_factory=dict)  # by slice index
    _points: dict[tuple[int, int], list[Point]] = field(default_factory=dict)  # by (label, slice index)

    def set_base_version(self, slice_indices: Iterable[int], version: int) -> None:
        """Record that the plugin's contour on `slice_indices` includes the annotations up to `version`."""
        self.base_versions |= dict.fromkeys(slice_indices, version)

    def order_points(self, label: int, slice_index: int, points: list[Point]) -> list[Point]:
        """Return `points` without duplicates, in the order of their first appearance in any request.

        The plugin sends each polarity as a separate list.
        """
        known_points = [point for point in self._points.get((label, slice_index), []) if point in points]
        ordered_points = self._points[label, slice_index] = list(dict.fromkeys([*known_points, *points]))
        self.click_count += len(ordered_points) - len(known_points)
        return ordered_points
