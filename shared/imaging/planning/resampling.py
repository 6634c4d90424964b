"""Resample a label map to another grid, so that every lesion remains."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from shared.core.errors import InvalidInputError
from shared.imaging.model.grid import Floats, Grid, apply_affine, compute_box_corners
from shared.imaging.model.regions import Mask
from shared.learning.data.lesions import label_components

_SAMPLE_SPACING_MM = 0.75  # along the target's slice normal
_MAX_SAMPLE_COUNT = 6  # per target voxel

Box = tuple[slice, ...]


def resample_labels(
    classes: NDArray[np.uint8], source: Grid, target: Grid, source_to_target: Floats
) -> NDArray[np.uint8]:
    """Return the (z, y, x) `classes` of `source` on `target`. `source_to_target` is a 4x4 LPS affine.

    A lesion takes the target voxels that it covers at least half as much as its best-covered one, so one that
    is thinner than a target slice remains. Anything outside `target` is dropped: see `find_outside_voxels`.
    """
    to_target = _compute_index_affine(source, target, source_to_target)
    sample_count = min(math.ceil(target.spacing[target.slice_axis] / _SAMPLE_SPACING_MM), _MAX_SAMPLE_COUNT)
    offsets = np.zeros((sample_count, 3))
    offsets[:, 2 - target.slice_axis] = (np.arange(sample_count) + 0.5) / sample_count - 0.5
    resampled = np.zeros(target.shape, dtype=np.uint8)
    # Small lesions come first, so that a large neighbour cannot take all of their voxels.
    for value, start, mask in sorted(_iter_lesions(classes), key=lambda item: np.count_nonzero(item[2])):
        box, coverage = _compute_coverage(mask, start, to_target, target.shape, offsets)
        if not coverage.any():
            continue
        coverage[(resampled[box] != 0) & (resampled[box] != value)] = 0
        if not coverage.any():
            raise InvalidInputError(
                "Two lesions with different labels fall into one voxel of the other image, whose spacing "
                f"({' x '.join(f'{step:g}' for step in target.spacing)} mm) is too coarse to hold both."
            )
        resampled[box][coverage >= coverage.max() * (0.5 - 1e-4)] = value
    return resampled


def resample_mask(
    mask: Mask, source: Grid, target: Grid, source_to_target: Floats, outside_value: bool
) -> Mask:
    """Return the (z, y, x) `mask` of `source` on `target` by nearest neighbour."""
    to_source = np.linalg.inv(_compute_index_affine(source, target, source_to_target))
    resampled = ndimage.affine_transform(
        mask.view(np.uint8),
        to_source,
        output_shape=target.shape,
        order=0,
        mode="grid-constant",
        cval=outside_value,
    )
    return np.asarray(resampled > 0)


def find_outside_voxels(mask: Mask, source: Grid, target: Grid, source_to_target: Floats) -> NDArray[np.intp]:
    """Return the (n, 3) indices of the voxels of `mask` on `source` whose centres are outside `target`."""
    indices = np.argwhere(mask)
    target_indices = apply_affine(_compute_index_affine(source, target, source_to_target), indices)
    return indices[~_is_inside(target_indices, target.shape)]


def _is_inside(indices: Floats, shape: tuple[int, ...]) -> Mask:
    return np.asarray(((indices >= -0.5) & (indices <= np.array(shape) - 0.5)).all(axis=-1))


def _compute_index_affine(source: Grid, target: Grid, source_to_target: Floats) -> Floats:
    """Return the 4x4 affine from a (z, y, x) index of `source` to one of `target`."""
    reversal = np.eye(4)[[2, 1, 0, 3]]
    return np.asarray(reversal @ np.linalg.inv(target.affine) @ source_to_target @ source.affine @ reversal)


def _iter_lesions(classes: NDArray[np.uint8]) -> Iterator[tuple[int, Floats, Mask]]:
    """Yield each 26-connected component's value, the first index of its bounding box, and its mask there."""
    for value, box in enumerate(ndimage.find_objects(classes), start=1):
        if box is not None:
            components, _ = label_components(classes[box] == value)
            for number, inner_box in enumerate(ndimage.find_objects(components), start=1):
                start = [outer.start + inner.start for outer, inner in zip(box, inner_box, strict=True)]
                yield value, np.array(start, dtype=np.float64), components[inner_box] == number


def _compute_coverage(
    mask: Mask, start: Floats, to_target: Floats, target_shape: tuple[int, ...], offsets: Floats
) -> tuple[Box, NDArray[np.float32]]:
    """Return a box of the target, and the sum of `mask` over the sample `offsets` of each of its voxels."""
    corners = apply_affine(to_target, compute_box_corners(start - 1, start + mask.shape))
    low = np.clip(np.floor(corners.min(axis=0)), 0, target_shape).astype(int)
    high = np.clip(np.ceil(corners.max(axis=0)) + 1, 0, target_shape).astype(int)
    coverage = np.zeros(high - low, dtype=np.float32)
    to_source, padded = np.linalg.inv(to_target), np.pad(mask, 1).astype(np.float32)
    for offset in offsets if coverage.size else ():
        origin = apply_affine(to_source, low + offset) - start + 1
        coverage += ndimage.affine_transform(padded, to_source[:3, :3], origin, coverage.shape, order=1)
    if not coverage.any():  # the lesion lies between the sample points, or outside the target
        indices = apply_affine(to_target, np.argwhere(mask) + start)
        nearest = np.minimum(np.floor(indices[_is_inside(indices, target_shape)] + 0.5), high - 1) - low
        np.add.at(coverage, tuple(nearest.astype(int).T), 1)
    return tuple(map(slice, low, high, strict=True)), coverage
