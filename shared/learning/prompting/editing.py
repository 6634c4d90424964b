"""The rules that limit what a prompt may change, whatever the network predicts. Masks are 2D."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from shared.learning.config.cases import Floats, Mask
from shared.learning.data.lesions import count_voxels, find_bounding_box, label_components
from shared.learning.prompting.prompts import Click

# A pixel changes if the probability of its new state reaches a threshold. Small changes are wrong most often,
# so the threshold falls from SMALL_CHANGE_THRESHOLD with the changed fraction of the lesion, to at least 0.5.
SMALL_CHANGE_THRESHOLD, THRESHOLD_SLOPE = 0.87, 2.0
# The threshold rises, up to MAX_THRESHOLD, until the changed region meets both of these limits.
MIN_MEAN_CONFIDENCE = 0.8
MIN_CENTRALITY = 0.8  # the click's depth in the region, relative to the deepest pixel's
MAX_THRESHOLD = 0.97
THRESHOLD_COUNT = 10
MIN_THRESHOLD = 0.25  # replaces 0.5 where the network contradicts the click
CLICK_WEIGHT = 0.3  # fraction by which a click reduces the doubt around it
CLICK_RADIUS = 0.15  # range of that reduction, relative to the square root of the lesion's area


def iter_components(mask: Mask) -> Iterator[Mask]:
    components, count = label_components(mask)
    return (components == number for number in range(1, count + 1))


def select_components(mask: Mask, seeds: Mask) -> Mask:
    """Return the connected components of `mask` that intersect `seeds`."""
    components, count = label_components(mask)
    return np.asarray((count_voxels(components, count, seeds) > 0).take(components))


def select_enclosed_components(mask: Mask, region: Mask) -> Mask:
    """Return the connected components of `mask` that lie mostly in `region`."""
    components, count = label_components(mask)
    is_enclosed = 2 * count_voxels(components, count, region) > count_voxels(components, count, mask)
    return np.asarray(is_enclosed.take(components))


def create_pixel_mask(shape: tuple[int, ...], pixel: tuple[int, int]) -> Mask:
    mask = np.zeros(shape, dtype=bool)
    mask[pixel] = True
    return mask


def find_click_change(mask: Mask, probabilities: Floats, click: Click, editable: Mask) -> Mask:
    """Return the `editable` pixels that `click` adds to `mask` or, if negative, removes from it.

    They are connected to the click or, for a positive click inside `mask`, to its lesion. The clicked pixel
    is included unless it already agrees.
    """
    clicked = create_pixel_mask(mask.shape, click.pixel)
    confidence = probabilities if click.is_positive else 1 - probabilities
    min_threshold = float(np.clip(0.9 * confidence[click.pixel], MIN_THRESHOLD, 0.5))
    lesion = select_components(mask | clicked | (probabilities >= min_threshold), clicked)
    box, area, change = find_bounding_box(lesion), lesion.sum(), np.zeros_like(mask)
    rows, columns = np.ogrid[box]
    proximity = np.exp(-((rows - click.row) ** 2 + (columns - click.column) ** 2) / (CLICK_RADIUS**2 * area))
    confidence = confidence[box]
    boosted = confidence + (1 - confidence) * CLICK_WEIGHT * proximity * lesion[box]
    changeable = (editable & (mask != click.is_positive))[box]
    bridges = mask[box] & (click.is_positive and mask[click.pixel])
    for threshold in np.linspace(min_threshold, MAX_THRESHOLD, THRESHOLD_COUNT):
        candidates = changeable & ((boosted >= threshold) | clicked[box])
        change[box] = select_components(candidates | bridges, clicked[box]) & candidates
        if threshold >= SMALL_CHANGE_THRESHOLD - THRESHOLD_SLOPE * change[box].sum() / area and (
            not mask.any() or _is_reliable_change(change[box], confidence, clicked[box])
        ):
            break
    return change


def _is_reliable_change(change: Mask, confidence: Floats, clicked: Mask) -> bool:
    """Return whether `change` is confident and centred on the click, unlike a leak into similar tissue."""
    if not (change & clicked).any():
        return True
    if confidence[change].mean() < MIN_MEAN_CONFIDENCE:
        return False
    depths = ndimage.distance_transform_edt(np.pad(change, 1))[1:-1, 1:-1]
    return bool(depths[clicked] >= MIN_CENTRALITY * depths.max())
