"""Detect a label map whose header geometry conflicts with that of its image."""

from collections.abc import Iterable

import numpy as np

from shared.core.errors import InvalidInputError
from shared.imaging.model.grid import TOLERANCE_MM, Grid, apply_affine

_MAX_OFFSET_VOXELS = 0.25
_MIN_REPORTED_DEGREES = 0.01


def check_mask_geometry(mask_grid: Grid, image_grid: Grid) -> None:
    """Raise `InvalidInputError` if `mask_grid` has the size of `image_grid` but conflicting geometry.

    A mask of equal size was drawn on the image's voxels, so resampling it by its header would displace it.
    """
    if not mask_grid.has_spacing:
        _check_2d_mask(mask_grid, image_grid)
    if sorted(mask_grid.size) != sorted(image_grid.size):
        return
    corners = apply_affine(np.linalg.inv(image_grid.affine), mask_grid.corners) + 0.5
    is_on_lattice = np.abs(corners - np.round(corners)).max() < _MAX_OFFSET_VOXELS
    has_same_extent = np.array_equal(np.round(np.ptp(corners, axis=0)), image_grid.size)
    has_same_position = np.abs(corners.min(axis=0)).max() < _MAX_OFFSET_VOXELS
    if not (is_on_lattice and has_same_extent and (has_same_position or any(mask_grid.origin))):
        raise InvalidInputError(
            "The label map has the image's size but another position: "
            f"{'; '.join(_describe_differences(mask_grid, image_grid))}. It belongs to another image, or was "
            "saved without the image's header. Save it again with the geometry of the image it was drawn on."
        )


def _check_2d_mask(mask_grid: Grid, image_grid: Grid) -> None:
    """Require the image's own grid, because a 2D mask has no position to align by."""
    if mask_grid.matches(image_grid):
        return
    if image_grid.has_spacing:
        raise InvalidInputError(
            "The mask is a 2D image, which has no position in a volume. Save it as NIfTI or NRRD with the "
            "image's geometry."
        )
    (width, height, _), (image_width, image_height, _) = mask_grid.size, image_grid.size
    cause = (
        "It may have been drawn without the image's EXIF orientation. Rotate it to match the displayed image."
        if (height, width) == (image_width, image_height)
        else "It belongs to another image, or one of them was resized."
    )
    raise InvalidInputError(
        f"The mask has {width} x {height} pixels, and its image has {image_width} x {image_height}. {cause}"
    )


def _describe_differences(mask_grid: Grid, image_grid: Grid) -> Iterable[str]:
    cosines = np.clip((mask_grid.axes * image_grid.axes).sum(axis=0), -1, 1)
    if (degrees := np.degrees(np.arccos(cosines)).max()) >= _MIN_REPORTED_DEGREES:
        yield f"its direction differs from the image's by {degrees:.3g} degrees"
    for name, mask_values, image_values, scale in (
        ("axis sizes are", mask_grid.size, image_grid.size, 1),
        ("spacing in mm is", mask_grid.spacing, image_grid.spacing, max(image_grid.size)),
        ("origin in LPS mm is", mask_grid.origin, image_grid.origin, 1),
    ):
        if not np.allclose(mask_values, image_values, rtol=0, atol=TOLERANCE_MM / scale):
            yield f"its {name} {_format_vector(mask_values)}, and the image's {_format_vector(image_values)}"


def _format_vector(values: Iterable[float]) -> str:
    return f"({', '.join(f'{value:.6g}' for value in values)})"
