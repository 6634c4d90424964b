"""The prompt types. This module must not import torch, because the API uses it."""

from collections.abc import Sequence
from dataclasses import dataclass

from shared.learning.config.cases import Mask


@dataclass(frozen=True)
class Click:
    """A pixel that belongs to the structure if `is_positive`, and otherwise does not."""

    row: int
    column: int
    is_positive: bool

    @property
    def pixel(self) -> tuple[int, int]:
        return self.row, self.column


@dataclass(frozen=True)
class Box:
    """A rectangle around one structure, as inclusive pixel indices."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def region(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom + 1), slice(self.left, self.right + 1)


@dataclass(frozen=True)
class Prompt:
    """All that the network is told about one label on one slice. Masks are (rows, columns)."""

    mask: Mask  # the label's current pixels
    clicks: Sequence[Click] = ()  # oldest first
    box_mask: Mask | None = None
    adjacent_mask: Mask | None = None  # the lesion on an adjacent slice
