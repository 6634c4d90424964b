"""Cross-validation of adaptation over patients, for a site with too few annotations for a hold-out set."""

import math
from collections.abc import Sequence
from dataclasses import replace

from shared.learning.adaptation.adapt import AdaptationResult
from shared.learning.adaptation.interpolated_self_training import interpolate_weights
from shared.learning.adaptation.three_stages import fine_tune_model, prepare_annotated_cases
from shared.learning.config.cases import Case
from shared.learning.config.context import Progress, RunContext
from shared.learning.config.plan import Model
from shared.learning.config.recipe import get_recipes
from shared.learning.data.cache import TargetStore
from shared.learning.evaluation.holdout import MIN_PATIENTS, count_tumour_slices
from shared.learning.evaluation.scoring import ReviewedScore, score_reviewed_slices
from shared.learning.evaluation.verdict import LabelCounts

FOLD_COUNT = 3
MIN_CONTOURED_SLICES = 5
STEP_FRACTION = 0.08  # of the final round's steps, for each fold
MIN_SOURCE_WEIGHT = 0.5  # without pseudo-labels, a fold overfits more than the adapted model does
STAGE = "Cross-validating"


def cross_validate(
    source: Model, adapted: AdaptationResult, cases: Sequence[Case], context: RunContext
) -> ReviewedScore | None:
    """Score each annotated patient with a model that was briefly fine-tuned on the other folds.

    Each model is interpolated with `source` at least as much as `adapted` is. If `adapted` scores lower
    although it trained on `cases`, return its score instead. Return None with contours on fewer than
    MIN_PATIENTS patients or MIN_CONTOURED_SLICES slices.
    """
    annotated = sorted((case for case in cases if case.is_annotated()), key=lambda case: case.key)
    slice_counts = count_tumour_slices(annotated)
    if len(slice_counts) < MIN_PATIENTS or slice_counts.total() < MIN_CONTOURED_SLICES:
        return None
    # Positive patients come first, so that every fold trains on a contour.
    patients = dict.fromkeys([*slice_counts, *(case.patient for case in annotated)])
    fold_by_patient = {patient: index % FOLD_COUNT for index, patient in enumerate(patients)}
    recipe = get_recipes(context).final_round
    recipe = replace(recipe, steps=math.ceil(STEP_FRACTION * recipe.steps))
    patient_counts: dict[str, list[LabelCounts]] = {}
    stage_context = replace(
        context,
        progress_callback=lambda progress: context.report_progress(Progress(STAGE, progress.fraction)),
    )
    *fold_contexts, final_context = stage_context.split_progress(*[2] * FOLD_COUNT, 1)
    for fold, fold_context in enumerate(fold_contexts):
        preparation, training, scoring = fold_context.split_progress(2, 83, 15)
        training_cases = [case for case in annotated if fold_by_patient[case.patient] != fold]
        scored_cases = [case for case in annotated if fold_by_patient[case.patient] == fold]
        with TargetStore(source.plan, context) as store:
            slices = prepare_annotated_cases(training_cases, store, preparation)
            tuned = fine_tune_model(source, recipe, training, slices)
        model = interpolate_weights(source, tuned, max(adapted.source_weight, MIN_SOURCE_WEIGHT))
        patient_counts |= score_reviewed_slices(model, scored_cases, scoring).patient_counts
    scores = ReviewedScore(patient_counts), score_reviewed_slices(adapted.model, annotated, final_context)
    return min(scores, key=lambda score: score.dice)
