"""3D post-processing of a 2D network's probabilities, which are (slices, classes, rows, columns)."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage

from shared.learning.config.cases import Floats, Indices, Mask, Spacing
from shared.learning.config.plan import MAX_CLASSES, PostprocessingRule
from shared.learning.data.lesions import Components, count_voxels, find_bounding_box, label_components
from shared.learning.inference.sparse_volume import allocate_zeros, store_probabilities

MIN_RELATIVE_EVIDENCE = 0.25  # of the label's main lesion; a component with this much is always kept


def postprocess_probabilities(
    probabilities: Floats, spacing: Spacing, rules: Sequence[PostprocessingRule]
) -> Floats:
    """Return a copy with each label's rule applied: smoothed across slices, without spurious components."""
    processed = allocate_zeros(probabilities.shape)
    for label, rule in enumerate(rules, 1):
        stack, sigma_slices = probabilities[:, label], rule.smoothing_mm / spacing[0]
        store_probabilities(
            processed[:, label], _smooth_slices(stack, sigma_slices) if sigma_slices else stack
        )
    if any(rule.smoothing_mm for rule in rules):
        processed[:, 0] = np.maximum(1 - processed[:, 1:].sum(axis=1), 0)
    else:
        processed[:, 0] = probabilities[:, 0]
    set_background(processed, _find_spurious_components(processed, probabilities, rules))
    return processed


def set_background(probabilities: Floats, mask: Mask) -> None:
    """Set the voxels in `mask` to background, in place."""
    box = find_bounding_box(mask)
    background, *label_stacks = probabilities.swapaxes(0, 1)[:, *box]
    background[mask[box]] = 1
    for stack in label_stacks:
        stack[mask[box] & (stack != 0)] = 0


def find_removed_components(original: Floats, processed: Floats, min_probability: float = 0.5) -> Mask:
    """Return the components of `original` above `min_probability` in which `processed` has no foreground."""
    foreground = original[:, 0] < 1 - min_probability
    components, count = label_components(foreground)
    is_removed = count_voxels(components, count, processed[:, 0] < 0.5) == 0
    return np.asarray(foreground & is_removed[components])


def measure_components(probabilities: Floats, foreground: Mask) -> tuple[Components, Indices, Floats]:
    """Return the components of `foreground`, with each one's most likely label index and its evidence.

    Evidence is the sum of the foreground probability in excess of 0.5. Component n is at index n - 1.
    """
    components, _ = label_components(foreground)
    voxels = np.unravel_index(np.flatnonzero(foreground), foreground.shape)
    indices, (background, *label_stacks) = components[voxels] - 1, probabilities.swapaxes(0, 1)
    label_indices = np.argmax([np.bincount(indices, stack[voxels]) for stack in label_stacks], axis=0)
    evidence = np.bincount(indices, np.maximum(0.5 - background[voxels], 0))
    return components, label_indices, evidence.astype(np.float32)


def compute_relative_evidence(evidence: Floats, label_indices: Indices) -> Floats:
    """Return each component's evidence as a fraction of the maximum within its label."""
    maxima = np.full(MAX_CLASSES, np.finfo(np.float32).tiny)
    np.maximum.at(maxima, label_indices, evidence)
    return np.asarray(evidence / maxima[label_indices])


def _smooth_slices(stack: Floats, sigma_slices: float) -> Floats:
    """Apply a Gaussian across slices, as a matrix product: several times faster than filtering that axis."""
    identity = np.eye(len(stack), dtype=np.float32)
    weights = ndimage.gaussian_filter1d(identity, sigma_slices, 0, mode="nearest")
    return np.asarray(torch.tensordot(torch.from_numpy(weights), torch.from_numpy(stack), 1))


def _find_spurious_components(
    processed: Floats, original: Floats, rules: Sequence[PostprocessingRule]
) -> Mask:
    """Return the components below both their rule's `min_peak` and MIN_RELATIVE_EVIDENCE.

    The peak probability is used because a small lesion's mean is dominated by its boundary. It is measured
    before smoothing, which would halve it for a lesion on one thin slice.
    """
    foreground = processed[:, 0] < 0.5
    components, label_indices, evidence = measure_components(processed, foreground)
    indices, peaks = components[foreground] - 1, np.zeros(len(evidence), dtype=np.float32)
    np.maximum.at(peaks, indices, 1 - original[:, 0][foreground])
    has_low_peak = peaks < np.array([rule.min_peak for rule in rules])[label_indices]
    has_low_evidence = compute_relative_evidence(evidence, label_indices) < MIN_RELATIVE_EVIDENCE
    spurious = np.zeros_like(foreground)
    spurious[foreground] = (has_low_peak & has_low_evidence)[indices]
    return spurious
