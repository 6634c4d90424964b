"""HEAL steps 1 and 2: removal of uncertain voxels from a prediction."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, special

from shared.learning.config.cases import Floats, Labels, Mask

MAX_ENTROPY = 0.2
MAX_VARIANCE = 0.2
WINDOW = np.ones((1, 3, 3), dtype=np.float32)


def apply_entropy_filter(
    labels: Labels, probabilities: Floats, regions: Sequence[Sequence[int]] = ()
) -> Labels:
    """Return `labels` where the entropy -sum(p ln p) is at most MAX_ENTROPY, and 0 elsewhere.

    The sum is over the classes of (slices, classes, rows, columns) `probabilities`. If one of `regions` has
    several class indices, it is over the regions instead, as for a network with one sigmoid per region.
    """
    if any(len(region) > 1 for region in regions):
        covered_classes = {index for region in regions for index in region}
        other_regions = [
            [index] for index in range(1, probabilities.shape[1]) if index not in covered_classes
        ]
        probabilities = np.stack(
            [probabilities[:, list(region)].sum(axis=1) for region in (*regions, *other_regions)], axis=1
        )
    return np.asarray(labels * (special.entr(probabilities).sum(axis=1) <= MAX_ENTROPY))


def compute_regional_entropy(mask: Mask) -> Floats:
    """Return the binary entropy E, in bits, of each pixel's 3x3 neighbourhood."""
    fraction = ndimage.correlate(mask.astype(np.float32), WINDOW, mode="nearest") / WINDOW.size
    return np.asarray((special.entr(fraction) + special.entr(1 - fraction)) / np.log(2), dtype=np.float32)


def compute_nig_variance(mask: Mask, confident: Mask) -> Floats:
    """Return the normal-inverse-gamma variance beta / (omega (alpha - 1)), min-max scaled per slice."""
    entropy = compute_regional_entropy(confident)
    omega = 1 / (0.5 * entropy + 0.01)
    beta = 0.8 * (1 - entropy) + 0.01
    alpha = np.maximum(1.01, 0.1 * (mask != confident) + 0.001)
    variance = beta / (omega * (alpha - 1))
    variance -= variance.min(axis=(1, 2), keepdims=True)
    value_range = variance.max(axis=(1, 2), keepdims=True)
    return np.asarray(variance / np.where(value_range > 0, value_range, 1), dtype=np.float32)


def apply_nig_filter(labels: Labels, confident: Labels) -> Labels:
    """Return `labels` where the one-versus-rest NIG variance is at most MAX_VARIANCE, and 0 elsewhere."""
    filtered = np.zeros_like(labels)
    for label in np.unique(labels[labels > 0]):
        mask = labels == label
        filtered[mask & (compute_nig_variance(mask, confident == label) <= MAX_VARIANCE)] = label
    return filtered
