"""The grid on which 3D Slicer receives a case.

The plugin's 2D clicks assume that K is the slice index, and Slicer reverses K when it loads a left-handed
volume. The grid is therefore the case's stack, with I along the columns, mirrored if that is right-handed.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shared.imaging.model.grid import Grid
from shared.service.editor.viewer_state import compute_stack_affine


@dataclass(frozen=True)
class SlicerGeometry:
    """A right-handed grid with the voxel positions of a case, whose K index is the case's slice index."""

    grid: Grid
    is_mirrored: bool  # whether I decreases with the column index

    @classmethod
    def from_case_grid(cls, case_grid: Grid) -> Self:
        size = case_grid.stack_shape[::-1]
        affine = compute_stack_affine(case_grid)[:, [2, 1, 0, 3]]
        is_mirrored = bool(np.linalg.det(affine) < 0)
        if is_mirrored:
            affine[:, 3] += (size[0] - 1) * affine[:, 0]
            affine[:, 0] *= -1
        return cls(Grid.from_affine(size, affine, slice_axis=2), is_mirrored)

    def convert_stack[Voxel: np.generic](self, stack: NDArray[Voxel]) -> NDArray[Voxel]:
        """Return a (K, J, I) view of the (slices, rows, columns) array `stack`."""
        return stack[:, :, ::-1] if self.is_mirrored else stack

    def get_column(self, i_index: int) -> int:
        """Return the stack's column index for Slicer's I index. The row index is J."""
        return self.grid.size[0] - 1 - i_index if self.is_mirrored else i_index
