"""Label-free calibration of a model's input contrast, by the confidence of its predictions."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model
from shared.learning.data.cache import cache_slices, load_memmap
from shared.learning.data.lesions import count_lesions
from shared.learning.inference.segmenter import Segmenter
from shared.learning.networks.base import LOG_EXPONENT_NAME

EXPONENTS = (0.75, 0.55, 0.4)  # an exponent above 1 can raise the confidence while it lowers Dice
HIGH_CONFIDENCE, LOW_CONFIDENCE = 0.8, 0.2
MIN_CONFIDENCE_GAIN = 1.05
IN_DOMAIN_CONFIDENCE_RATIO = 0.15
MIN_LESION_FRACTION = 0.95  # of the source's lesion count, because faint lesions lower the confidence


class Calibration(NamedTuple):
    model: Model
    exponent: float
    confidence_ratio: float  # mean over the cases with foreground; 0 if there is none
    lesion_count: int
    positive_case_count: int  # cases with foreground

    @property
    def is_in_domain(self) -> bool:
        return self.confidence_ratio >= IN_DOMAIN_CONFIDENCE_RATIO


def calibrate_contrast(source: Model, cases: Sequence[Case], context: RunContext) -> Calibration:
    """Return the calibration with the most confident predictions on `cases`, by a search from exponent 1."""
    initial_context, *candidate_contexts = context.split_progress(1, *[1] * len(EXPONENTS))
    best = initial = _measure_exponent(source, 1.0, cases, initial_context)
    if source.plan.intensity == "z-score" or not initial.confidence_ratio:  # z-scores can be negative
        return initial
    # Most lesions of an out-of-domain model are false, so their count is no constraint.
    keeps_lesions = source.plan.has_multi_lesion_label and initial.is_in_domain
    min_lesion_count = MIN_LESION_FRACTION * initial.lesion_count if keeps_lesions else 0
    for exponent, candidate_context in zip(EXPONENTS, candidate_contexts, strict=True):
        candidate = _measure_exponent(source, exponent, cases, candidate_context)
        if (
            candidate.confidence_ratio <= best.confidence_ratio
            or candidate.lesion_count < min_lesion_count
            or candidate.positive_case_count < initial.positive_case_count
        ):
            break
        best = candidate
    return best if best.confidence_ratio >= MIN_CONFIDENCE_GAIN * initial.confidence_ratio else initial


def set_input_exponent(model: Model, exponent: float) -> Model:
    """Return a model that raises its normalised input to the power of `exponent`."""
    return Model(model.plan, model.weights | {LOG_EXPONENT_NAME: np.array([math.log(exponent)], np.float32)})


def _measure_exponent(
    source: Model, exponent: float, cases: Sequence[Case], context: RunContext
) -> Calibration:
    model = source if exponent == 1 else set_input_exponent(source, exponent)
    segmenter, ratios, lesion_count = Segmenter(model, context.device), [], 0
    for case in context.iter_with_progress("Calibrating the contrast", cases):
        slices = load_memmap(cache_slices(case, model.plan, context))
        raw = segmenter.compute_raw_probabilities(slices, case.spacing, context.send_heartbeat)
        mask = segmenter.apply_postprocessing(slices, raw, case.spacing, context.send_heartbeat)[:, 0] < 0.5
        if mask.any():
            foreground = 1 - raw[:, 0]
            high_count, low_count = (
                np.count_nonzero(foreground > p) for p in (HIGH_CONFIDENCE, LOW_CONFIDENCE)
            )
            ratios.append(high_count / low_count)
            spacing = np.multiply(case.spacing, case.shape) / mask.shape
            lesion_count += count_lesions(mask, mask, spacing.tolist()).lesion_count
    return Calibration(model, exponent, fmean(ratios) if ratios else 0.0, lesion_count, len(ratios))
