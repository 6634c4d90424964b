"""HEAL step 3: selection of the generated sample whose edges best match the mask's."""

from collections.abc import Iterable

import numpy as np
from skimage.feature import canny

from shared.learning.config.cases import Floats, Labels, Mask


def detect_edges(stack: Floats | Labels) -> Mask:
    """Return the Canny edges of each slice of `stack`."""
    return np.stack([canny(pixels.astype(np.float32), mode="nearest") for pixels in stack])


def compute_edge_agreement(image: Floats, label_edges: Mask) -> float:
    """Return |Canny(I) and Canny(Y*)| / |Canny(Y*)| over the stack, where `label_edges` is Canny(Y*)."""
    has_edges = label_edges.any(axis=(1, 2))
    return (
        float((detect_edges(image[has_edges]) & label_edges[has_edges]).sum() / label_edges.sum())
        if has_edges.any()
        else 0.0
    )


def select_sample_by_edges(samples: Iterable[Floats], labels: Labels) -> Floats:
    """Return the (slices, channels, rows, columns) sample whose channel mean best matches the edges."""
    label_edges = detect_edges(labels)
    return max(samples, key=lambda image: compute_edge_agreement(image.mean(axis=1), label_edges))
