"""Pseudo-labelling of unreviewed slices with a frozen model (stage 2 of the paper)."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import ndimage

from shared.learning.config.cases import Case, Floats, Labels, Mask
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model, Plan
from shared.learning.data.cache import TargetStore, TrainingCase, cache_slices, load_memmap
from shared.learning.data.preprocess import TARGET_SCALE
from shared.learning.inference.postprocessing import find_removed_components
from shared.learning.inference.segmenter import Segmenter, decode_labels

MIN_IGNORED_PROBABILITY = 0.1  # a component above this may be a small lesion, so it gets no loss

# Modifies a case's probabilities in place, and returns the ignore mask.
LesionFilter = Callable[[Floats, Case, Plan], Mask]


def generate_pseudo_labels(
    model: Model,
    cases: Sequence[Case],
    store: TargetStore,
    context: RunContext,
    lesion_filter: LesionFilter | None = None,
) -> list[TrainingCase]:
    """Store pseudo-label targets for each case's unreviewed slices.

    Components that post-processing removes enter the ignore mask, with a margin of one pixel. With a
    `lesion_filter`, so do the voxels that the filter returns and, if a label has several lesions per
    patient, low-probability components.
    """
    incomplete_cases = [case for case in cases if not case.get_reviewed_slices().all()]
    segmenter, labelled = Segmenter(model, context.device), []
    ignores_faint_components = lesion_filter and model.plan.has_multi_lesion_label
    min_ignored_probability = MIN_IGNORED_PROBABILITY if ignores_faint_components else 0.5
    for case in context.iter_with_progress("Pseudo-labelling", incomplete_cases):
        images = load_memmap(cache_slices(case, model.plan, context))
        raw = segmenter.compute_raw_probabilities(images, case.spacing, context.send_heartbeat)
        probabilities = segmenter.apply_postprocessing(images, raw, case.spacing, context.send_heartbeat)
        unknown = find_removed_components(raw, probabilities, min_ignored_probability)
        if lesion_filter:
            unknown |= lesion_filter(probabilities, case, model.plan)
        slices = np.flatnonzero(~case.get_reviewed_slices())
        targets = _compute_targets(probabilities[slices])
        ignored = ndimage.maximum_filter(unknown[slices], (1, 3, 3)) & ~targets.any(axis=1)
        labelled.append(
            store.add_targets(case, slices, targets, np.ones(targets.shape[:2], dtype=bool), ignored)
        )
    return labelled


def _compute_targets(probabilities: Floats) -> Labels:
    labels = decode_labels(probabilities)
    masks = np.stack([labels == label for label in range(1, probabilities.shape[1])], axis=1)
    return np.asarray(masks * np.uint8(TARGET_SCALE))
