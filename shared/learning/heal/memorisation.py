"""Test of whether a generator reproduces the images of its training patients."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from shared.core.errors import InvalidInputError
from shared.learning.config.cases import Case, Floats, Mask
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Plan
from shared.learning.data.cache import cache_slices, load_memmap
from shared.learning.data.preprocess import TARGET_SCALE, prepare_targets
from shared.learning.heal.diffusion import IN_PLANE_STRUCTURE, DiffusionSampler, compute_body_mask
from shared.learning.heal.plan import MemorisationScores

SLICES_PER_CASE = 6
HIGH_PASS_SIGMA_PIXELS = 2.0
BOUNDARY_MARGIN_PIXELS = 3


def measure_memorisation(
    sampler: DiffusionSampler,
    plan: Plan,
    training: Sequence[Case],
    holdout: Sequence[Case],
    context: RunContext,
) -> MemorisationScores:
    """Compare generated and real images for training and hold-out patients.

    Only tumour slices are compared, because every hold-out patient has some.
    """
    correlations: dict[str, list[float]] = defaultdict(list)
    for case in context.iter_with_progress("Testing for memorisation", [*training, *holdout]):
        correlations[case.patient] += _compute_best_correlations(sampler, plan, case, context)
    training_scores, holdout_scores = (
        np.array(
            [
                np.mean(correlations[patient])
                for patient in {case.patient for case in group}
                if correlations[patient]
            ]
        )
        for group in (training, holdout)
    )
    if not (training_scores.size and holdout_scores.size):
        raise InvalidInputError("The slices show too little tissue to test the generator for memorisation.")
    scores = (training_scores.mean(), holdout_scores.mean(), training_scores.max() - holdout_scores.max())
    return MemorisationScores(*(round(float(score), 3) for score in scores))


def compute_detail_correlation(sample: Floats, real: Floats, region: Mask) -> float:
    """Return the correlation of two high-pass filtered slices within `region`.

    Low frequencies are removed because any generator reproduces them for any patient.
    """
    sample_detail, real_detail = (
        (image - ndimage.gaussian_filter(image, HIGH_PASS_SIGMA_PIXELS))[region] for image in (sample, real)
    )
    return float(
        sample_detail @ real_detail / (np.linalg.norm(sample_detail) * np.linalg.norm(real_detail) or 1)
    )


def _compute_best_correlations(
    sampler: DiffusionSampler, plan: Plan, case: Case, context: RunContext
) -> list[float]:
    """Return the maximum correlation over samples for up to SLICES_PER_CASE tumour slices."""
    labels = case.get_reviewed_labels()
    slices = np.flatnonzero(labels.any(axis=(1, 2)))
    if not slices.size:
        return []
    slices = np.unique(
        slices[((np.arange(SLICES_PER_CASE) + 0.5) * len(slices) / SLICES_PER_CASE).astype(int)]
    )
    real = load_memmap(cache_slices(case, plan, context))[slices].astype(np.float32)
    masks = prepare_targets(labels[slices], case.spacing, plan) / TARGET_SCALE
    # The body outline and the contours are generator inputs, so their surroundings are excluded.
    region = ~_dilate_mask(~compute_body_mask(real, plan))
    for mask in masks.swapaxes(0, 1) > 0.5:
        region &= ~(_dilate_mask(mask) & _dilate_mask(~mask))
    samples = [
        sampler.generate_images(real, masks, seed, context.send_heartbeat)
        for seed in range(sampler.sample_count)
    ]
    return [
        max(
            compute_detail_correlation(generated, original, region[index])
            for sample in samples
            for generated, original in zip(sample[index], real[index], strict=True)
        )
        for index in np.flatnonzero(region.any(axis=(1, 2)))
    ]


def _dilate_mask(mask: Mask) -> Mask:
    return np.asarray(ndimage.binary_dilation(mask, IN_PLANE_STRUCTURE, BOUNDARY_MARGIN_PIXELS))
