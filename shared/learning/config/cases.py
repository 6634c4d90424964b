"""The case type of the learning package. Arrays are (slices, rows, columns) and are loaded lazily."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Spacing = tuple[float, float, float]
Floats = NDArray[np.float32]
Labels = NDArray[np.uint8]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Case:
    key: str  # content hash of the image; valid as a file name
    patient: str
    shape: tuple[int, int, int]
    spacing: Spacing  # millimetres, in the order of the axes
    load_image: Callable[[], NDArray[Any]]  # (channels, *shape); a single channel may omit that axis
    load_labels: Callable[[], Labels] | None = None
    reviewed: Mask | None = None  # (slices, classes - 1); labels on unreviewed slices are unknown
    load_unknown: Callable[[], Mask] | None = None  # voxels of reviewed slices whose label is unknown
    channel_names: tuple[str, ...] = ()  # empty for one unnamed channel

    def get_reviewed_slices(self) -> Mask:
        """Return a (slices,) mask of the slices on which at least one label was reviewed."""
        if self.reviewed is None or self.load_labels is None:
            return np.zeros(self.shape[0], dtype=bool)
        return np.asarray(self.reviewed.any(axis=1))

    def drop_labels(self) -> "Case":
        """Return a copy of this case without annotations."""
        return replace(self, load_labels=None, reviewed=None, load_unknown=None)

    def is_annotated(self) -> bool:
        return bool(self.get_reviewed_slices().any())

    def get_reviewed_labels(self) -> Labels:
        """Return the label stack, with each label set to 0 on slices where it is unreviewed."""
        if self.reviewed is None or self.load_labels is None:
            return np.zeros(self.shape, dtype=np.uint8)
        return self._keep_reviewed_slices(self.load_labels())

    def get_unknown_mask(self) -> Mask:
        """Return the voxels of reviewed slices that are neither a label nor background."""
        if self.load_unknown is None:
            return np.zeros(self.shape, dtype=bool)
        return np.asarray(self.load_unknown() & (self.get_reviewed_labels() == 0))

    def mask_unreviewed(self, labels: Labels) -> Labels:
        """Return a copy of `labels` that is 0 wherever the ground truth is unknown."""
        masked = self._keep_reviewed_slices(labels)
        if self.load_unknown is not None:
            masked[self.get_unknown_mask()] = 0
        return masked

    def _keep_reviewed_slices(self, labels: Labels) -> Labels:
        masked = np.zeros(self.shape, dtype=np.uint8)
        if self.reviewed is not None:
            for index in np.flatnonzero(self.reviewed.any(axis=1)):
                reviewed_values = np.flatnonzero(self.reviewed[index]) + 1
                masked[index] = labels[index] * np.isin(labels[index], reviewed_values)
        return masked


def are_2d_images(cases: Iterable[Case]) -> bool:
    """Return whether every case has a single slice."""
    return all(case.shape[0] == 1 for case in cases)
