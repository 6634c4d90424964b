"""Voxel grid geometry in LPS millimetres. Voxel arrays are indexed (z, y, x)."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shared.core.errors import InvalidInputError

Plane = Literal["axial", "coronal", "sagittal"]
Floats = NDArray[np.float64]

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
TOLERANCE_MM = 0.05
MIN_SPACING_MM, MAX_SPACING_MM = 0.02, 100.0
_MAX_SHEAR = 5e-3  # cosine between two axes; direction cosines rounded to three decimals stay below it
_MIN_ANISOTROPY_RATIO = 1.25
_PLANES: tuple[Plane, ...] = ("sagittal", "coronal", "axial")
# Patient axis of the slice normal -> (patient axis, sign) of the displayed rows and of the columns.
_DISPLAY_AXES = {0: ((2, -1), (1, 1)), 1: ((2, -1), (0, 1)), 2: ((1, 1), (0, 1))}


def apply_affine(affine: NDArray[np.floating[Any]], points: ArrayLike) -> Floats:
    """Transform (..., 3) `points` by the 4x4 matrix `affine`."""
    return np.asarray(np.asarray(points, dtype=np.float64) @ affine[:3, :3].T + affine[:3, 3])


def compute_box_corners(low: ArrayLike, high: ArrayLike) -> Floats:
    """Return the (8, 3) corners of the axis-aligned box from `low` to `high`."""
    return np.array(list(itertools.product(*np.column_stack([low, high]))), dtype=np.float64)


def is_sheared(affine: Floats) -> bool:
    """Return whether the axes of the 4x4 matrix `affine` are non-orthogonal beyond rounding error."""
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return bool(np.abs(axes.T @ axes - np.eye(3)).max() > _MAX_SHEAR)


def _find_nearest_patient_axes(direction: Sequence[float]) -> tuple[int, ...]:
    """Return the patient axis nearest to each grid axis of the row-major 3x3 `direction`.

    This runs once per case in jobs and list queries, and NumPy is ten times slower on nine numbers.
    """
    x, y, z = ([abs(cosine) for cosine in direction[axis::3]] for axis in range(3))
    return max(
        itertools.permutations(range(3)),
        key=lambda order: round(x[order[0]] + y[order[1]] + z[order[2]], 4),
    )


@dataclass(frozen=True)
class Grid:
    """The size, spacing, origin and orientation of a volume. Vectors are in (x, y, z) order."""

    size: tuple[int, int, int]
    spacing: tuple[float, float, float]
    origin: tuple[float, float, float]
    direction: tuple[float, ...]  # 3x3, row-major; each column is one of the grid's axes
    slice_axis: int = 2
    has_spacing: bool = True  # False for a 2D image: lengths are in pixels, and it has no volume or anatomy

    @classmethod
    def from_pixel_size(cls, width: int, height: int) -> Self:
        """Create the one-slice grid of a 2D image. Its stack is the image as it is displayed."""
        direction = tuple(np.eye(3).ravel().tolist())
        return cls((width, height, 1), (1.0, 1.0, 1.0), (0.0, 0.0, 0.0), direction, has_spacing=False)

    @classmethod
    def from_affine(cls, size: tuple[int, ...], affine: Floats, slice_axis: int | None = None) -> Self:
        """Create a grid from an index-to-LPS `affine`. Reject non-finite, sheared or implausible geometry.

        `slice_axis` defaults to the axis with clearly the largest spacing, or else to the superior axis.
        """
        if not np.isfinite(affine).all():
            raise InvalidInputError(
                "The header's position or spacing is not a number. Export the file again."
            )
        spacing = np.linalg.norm(affine[:3, :3], axis=0)
        if spacing.min() < MIN_SPACING_MM or spacing.max() > MAX_SPACING_MM:
            raise InvalidInputError(
                f"The voxel spacing is {' x '.join(f'{step:g}' for step in spacing)} mm, outside "
                f"{MIN_SPACING_MM:g} to {MAX_SPACING_MM:g} mm. Check the header's spacing and its unit."
            )
        if is_sheared(affine):
            raise InvalidInputError(
                "The grid is sheared: its axes are not at right angles, as after a gantry tilt or an "
                "affine registration. Resample it to a rectangular grid."
            )
        direction = tuple((affine[:3, :3] / spacing + 0.0).ravel().tolist())
        if slice_axis is None:
            is_anisotropic = spacing.max() >= _MIN_ANISOTROPY_RATIO * np.median(spacing)
            slice_axis = (
                int(spacing.argmax()) if is_anisotropic else _find_nearest_patient_axes(direction).index(2)
            )
        return cls(
            (int(size[0]), int(size[1]), int(size[2])),
            tuple(spacing.tolist()),
            tuple((affine[:3, 3] + 0.0).tolist()),
            direction,
            slice_axis,
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        """The (z, y, x) shape of a voxel array."""
        return self.size[2], self.size[1], self.size[0]

    @property
    def axes(self) -> Floats:
        """The 3x3 direction matrix, with one column per grid axis."""
        return np.array(self.direction, dtype=np.float64).reshape(3, 3)

    @property
    def affine(self) -> Floats:
        """The 4x4 matrix from an (x, y, z) index to LPS millimetres."""
        affine = np.eye(4)
        affine[:3, :3] = self.axes * self.spacing
        affine[:3, 3] = self.origin
        return affine

    @property
    def corners(self) -> Floats:
        """The (8, 3) outer corners of the field of view, in LPS millimetres."""
        return apply_affine(self.affine, compute_box_corners([-0.5] * 3, np.array(self.size) - 0.5))

    @property
    def patient_axes(self) -> tuple[int, ...]:
        """The patient axis (0 left, 1 posterior, 2 superior) nearest to each of x, y and z."""
        return _find_nearest_patient_axes(self.direction)

    @property
    def plane(self) -> Plane:
        return _PLANES[self.patient_axes[self.slice_axis]]

    @property
    def slice_count(self) -> int:
        return self.size[self.slice_axis]

    @property
    def voxel_ml(self) -> float:
        return float(np.prod(self.spacing)) / 1000

    def compute_volume_ml(self, voxel_count: int) -> float | None:
        """Return the volume of `voxel_count` voxels, or None if the grid has no spacing."""
        return voxel_count * self.voxel_ml if self.has_spacing else None

    def matches(self, other: Grid, tolerance: float = TOLERANCE_MM) -> bool:
        """Return whether the sizes are equal and corresponding voxels are within `tolerance` mm."""
        max_distance = np.linalg.norm(self.corners - other.corners, axis=1).max()
        return tuple(self.size) == tuple(other.size) and bool(max_distance <= tolerance)

    def _get_stack_layout(self) -> tuple[list[int], tuple[slice, ...]]:
        """Return the grid axes that map to slices, rows and columns, and the flip of each."""
        patient_axes = self.patient_axes
        order, flips = [self.slice_axis], [slice(None)]
        for patient_axis, sign in _DISPLAY_AXES[patient_axes[self.slice_axis]]:
            axis = patient_axes.index(patient_axis)
            order.append(axis)
            flips.append(slice(None, None, 1 if self.direction[3 * patient_axis + axis] * sign > 0 else -1))
        return order, tuple(flips)

    def to_stack[Voxel: np.generic](self, voxels: NDArray[Voxel]) -> NDArray[Voxel]:
        """Return a (slices, rows, columns) view of (z, y, x) `voxels`, in radiological orientation."""
        order, flips = self._get_stack_layout()
        return voxels.transpose([2 - axis for axis in order])[flips]

    def from_stack[Voxel: np.generic](self, stack: NDArray[Voxel]) -> NDArray[Voxel]:
        """Return a (z, y, x) view of the (slices, rows, columns) array `stack`."""
        order, flips = self._get_stack_layout()
        return stack[flips].transpose(np.argsort([2 - axis for axis in order]).tolist())

    def _reorder_to_stack(self, values: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        slices, rows, columns = self._get_stack_layout()[0]
        return values[slices], values[rows], values[columns]

    @property
    def stack_shape(self) -> tuple[int, int, int]:
        return self._reorder_to_stack(self.size)

    @property
    def stack_spacing(self) -> tuple[float, float, float]:
        return self._reorder_to_stack(self.spacing)

    def locate_stack_index(self, stack_index: Floats) -> Floats:
        """Convert a (slice, row, column) index, which may be fractional, to LPS millimetres."""
        grid_index = np.empty(3)
        for axis, flip, index in zip(*self._get_stack_layout(), stack_index, strict=True):
            grid_index[axis] = self.size[axis] - 1 - index if flip.step == -1 else index
        return apply_affine(self.affine, grid_index)

    def get_slice_centre(self, index: int) -> Floats:
        """Return the centre of slice `index` in LPS millimetres."""
        centre = (np.array(self.size) - 1) / 2
        centre[self.slice_axis] = index
        return apply_affine(self.affine, centre)

    def get_slice_position(self, index: int) -> float:
        """Return the LPS coordinate in mm of the centre of slice `index`, such as z for an axial slice."""
        return float(self.get_slice_centre(index)[self.patient_axes[self.slice_axis]])
