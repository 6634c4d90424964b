"""The click model's view of a slice: a square window that is zoomed to fit one structure."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shared.learning.config.cases import Floats, Mask, Spacing
from shared.learning.config.input_grid import GRID_RANGE
from shared.learning.config.plan import PIXEL_MM_RANGE, Plan
from shared.learning.data.lesions import find_bounding_box

WINDOW_PIXELS = 48  # side of the network's input
MIN_WINDOW_SIDE = 14.0  # in pixels of the prepared slice; limits magnification
WINDOW_MARGIN = 1.5  # window side relative to the structure's longer side
MAX_RESOLUTION_GAIN = 2.0  # relative to the segmenter; limits the size of prepared slices

Shape = tuple[int, ...]


def create_case_plan(plan: Plan, shape: Shape, spacing: Spacing) -> Plan:
    """Return `plan` with the pixel size at which the click model reads a case: native, within limits."""
    if plan.pixel_mm is None:
        return plan
    field_of_view_mm = max(shape[-2] * spacing[1], shape[-1] * spacing[2])
    pixel_mm = max(min(spacing[1:]), plan.pixel_mm / MAX_RESOLUTION_GAIN, field_of_view_mm / GRID_RANGE[1])
    return replace(plan, pixel_mm=float(np.clip(pixel_mm, *PIXEL_MM_RANGE)))


@dataclass(frozen=True)
class Window:
    """A square on the prepared slice of shape `grid`, in continuous coordinates from its top-left corner.

    The methods accept a slice of any shape that has the same field of view.
    """

    grid: Shape
    centre_row: float
    centre_column: float
    side: float

    @classmethod
    def from_mask(cls, grid: Shape, mask: Mask) -> Self:
        """Return the window that contains the non-empty `mask` with the standard margin."""
        rows, columns = find_bounding_box(mask)
        row_scale, column_scale = grid[0] / mask.shape[0], grid[1] / mask.shape[1]
        extent = max((rows.stop - rows.start) * row_scale, (columns.stop - columns.start) * column_scale)
        return cls(
            grid,
            (rows.start + rows.stop) / 2 * row_scale,
            (columns.start + columns.stop) / 2 * column_scale,
            max(WINDOW_MARGIN * extent, MIN_WINDOW_SIDE),
        )

    def extract_pixels(self, pixels: NDArray[Any], size: int = WINDOW_PIXELS) -> Floats:
        """Resample the window from (..., rows, columns) `pixels` to (..., size, size)."""
        return _resample_region(pixels, *self._get_bounds(pixels.shape[-2:]), (size, size))

    def paste_pixels(self, window_pixels: Floats, shape: Shape) -> Floats:
        """Resample (size, size) `window_pixels` into a slice of `shape` that is 0 outside the window."""
        corner, extent = self._get_bounds(shape)
        start = np.clip(np.floor(corner), 0, shape).astype(int)
        stop = np.clip(np.ceil(corner + extent), 0, shape).astype(int)
        scale = len(window_pixels) / extent
        result = np.zeros(shape, dtype=np.float32)
        result[start[0] : stop[0], start[1] : stop[1]] = _resample_region(
            window_pixels, (start - corner) * scale, (stop - start) * scale, tuple(stop - start)
        )
        return result

    def locate_pixel(self, pixel: tuple[int, int], shape: Shape) -> tuple[float, float]:
        """Return the fractional (row, column) index in the network's input of `pixel` in a `shape` slice."""
        corner, extent = self._get_bounds(shape)
        row, column = (np.add(pixel, 0.5) - corner) / extent * WINDOW_PIXELS - 0.5
        return float(row), float(column)

    def _get_bounds(self, shape: Shape) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the window's top-left corner and extent, in pixels of a slice of `shape`."""
        scale = np.divide(shape, self.grid)
        return (np.array([self.centre_row, self.centre_column]) - self.side / 2) * scale, self.side * scale


def _resample_region(
    pixels: NDArray[Any], corner: NDArray[np.float64], extent: NDArray[np.float64], shape: Shape
) -> Floats:
    """Resample a rectangle with fractional bounds to `shape`, with antialiasing and zero padding."""
    (rows, row_weights), (columns, column_weights) = map(
        _compute_linear_weights, corner, extent, shape, pixels.shape[-2:]
    )
    return np.asarray(row_weights @ pixels[..., rows, columns].astype(np.float32) @ column_weights.T)


def _compute_linear_weights(
    start: float, extent: float, output_count: int, input_count: int
) -> tuple[slice, Floats]:
    """Return one axis's range of input pixels, and the (outputs, inputs) weights of a triangle filter."""
    step = extent / output_count
    centres, radius = start + (np.arange(output_count) + 0.5) * step - 0.5, max(step, 1.0)
    indices = np.arange(math.floor(centres[0] - radius), math.ceil(centres[-1] + radius) + 1)
    weights = np.maximum(radius - np.abs(indices - centres[:, None]), 0).astype(np.float32)
    weights /= weights.sum(axis=1, keepdims=True)
    is_inside = (indices >= 0) & (indices < input_count)
    return slice(max(indices[0], 0), max(indices[-1] + 1, 0)), weights[:, is_inside]
