"""The default adaptation: rounds of self-training, then weight interpolation with the source model.

Fine-tuning on few patients causes catastrophic forgetting, which interpolation with the source weights
reverses. Under a large domain shift, interpolation would undo the adaptation instead. The fine-tuned model is
accurate on its own training patients, so its agreement with the source model sets the interpolation weight
without a validation set.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from shared.learning.adaptation.pseudo_label_filter import PseudoLabelFilter
from shared.learning.adaptation.pseudo_labels import generate_pseudo_labels
from shared.learning.adaptation.three_stages import fine_tune_model, prepare_annotated_cases
from shared.learning.config.cases import Case, are_2d_images
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model
from shared.learning.config.recipe import Recipe, get_recipes
from shared.learning.data.cache import TargetStore

# Fractions of the recipe's steps: initial fine-tuning, then each round.
STAGE_STEP_FRACTIONS = (0.2, 0.4, 1)
SHORT_STAGE_STEP_FRACTIONS = (0.05, 0.1)  # if the shift alone rules out the final round
ANNOTATED_WEIGHT = 1 / 3  # relative to the pseudo-labels, which gives a quarter of each batch
MAX_PSEUDO_LABELLED_CASES = 60  # approximately as many slices as the rounds sample
MAX_PSEUDO_LABELLED_IMAGES = 1200  # the same for 2D images, at 20 slices per case
MAX_SOURCE_WEIGHT = 0.6
SMALL_SHIFT_RANGE = (0.15, 0.25)
EARLY_STOP_SOURCE_WEIGHT = 0.3  # no further round runs once the source weight reaches this
# An organ varies little, so short rounds suffice unless the source model fails on it.
FIXED_ANATOMY_STEP_FRACTIONS = (0.05, 0.1, 0.2)
FIXED_ANATOMY_MAX_SHIFT = 0.5
FIXED_ANATOMY_SOURCE_WEIGHT = 0.3


class _Stage(NamedTuple):
    """One stage's recipe, and a context for each of its phases."""

    recipe: Recipe
    preparation: RunContext
    training: RunContext
    scoring: RunContext


def adapt_with_self_training(
    source: Model,
    cases: Sequence[Case],
    positive_cases: Sequence[Case],
    shift: float,
    has_holdout: bool,
    context: RunContext,
) -> tuple[Model, float]:
    """Return the adapted model and the source model's interpolation weight in it.

    `positive_cases` have a contoured tumour, and `shift` is 1 minus the source model's Dice on them.
    """
    has_fixed_schedule = source.plan.fixed_anatomy and shift < FIXED_ANATOMY_MAX_SHIFT
    initial, *rounds = _plan_stages(shift, has_fixed_schedule, context)
    pool, lesion_filter = _select_pseudo_label_cases(cases), PseudoLabelFilter(source, context)
    patient_count = len({case.patient for case in positive_cases})
    with TargetStore(source.plan, context) as store:
        annotated = prepare_annotated_cases(cases, store, initial.preparation)
        model, source_weight = fine_tune_model(source, initial.recipe, initial.training, annotated), 0.0
        for recipe, labelling, training, scoring in rounds:
            pseudo_labelled = generate_pseudo_labels(
                model, pool, store, labelling, lesion_filter.filter_lesions
            )
            model = fine_tune_model(model, recipe, training, annotated, pseudo_labelled, ANNOTATED_WEIGHT)
            if has_fixed_schedule:
                source_weight = FIXED_ANATOMY_SOURCE_WEIGHT
                continue
            source_weight = _compute_min_source_weight(shift)
            if source_weight < MAX_SOURCE_WEIGHT:  # otherwise the agreement cannot change it
                agreement = lesion_filter.compute_agreement(model, positive_cases, scoring)
                source_weight = compute_source_weight(agreement, patient_count, shift, has_holdout)
            if source_weight >= EARLY_STOP_SOURCE_WEIGHT:
                break
    return interpolate_weights(source, model, source_weight), source_weight


def interpolate_weights(source: Model, tuned: Model, source_weight: float) -> Model:
    """Return `source_weight * source + (1 - source_weight) * tuned`, preserving each tensor's dtype."""
    weights = {
        name: np.asarray(source_weight * source.weights[name] + (1 - source_weight) * value, value.dtype)
        for name, value in tuned.weights.items()
    }
    return Model(tuned.plan, weights)


def compute_source_weight(agreement: float, patient_count: int, shift: float, has_holdout: bool) -> float:
    """Return the source model's interpolation weight, from 0 to MAX_SOURCE_WEIGHT.

    The weight rises with `agreement` between the source and fine-tuned models, from a lower threshold if
    `patient_count` is small or `has_holdout` is false. A small `shift` sets a lower bound on the weight.
    """
    margin = 0.0 if has_holdout else 0.05
    threshold = max(0.7 - 0.6 / patient_count, 0.3) - margin
    by_agreement = np.interp(agreement, [threshold, threshold + 0.15], [0, MAX_SOURCE_WEIGHT])
    return max(float(by_agreement), _compute_min_source_weight(shift))


def _compute_min_source_weight(shift: float) -> float:
    return float(np.interp(shift, SMALL_SHIFT_RANGE, [MAX_SOURCE_WEIGHT, 0]))


def _plan_stages(shift: float, has_fixed_schedule: bool, context: RunContext) -> Iterator[_Stage]:
    """Yield the initial stage and each round, with separate seeds and consecutive progress ranges."""
    recipe = get_recipes(context).final_round
    fractions: tuple[float, ...] = STAGE_STEP_FRACTIONS
    if has_fixed_schedule:
        fractions = FIXED_ANATOMY_STEP_FRACTIONS
    elif _compute_min_source_weight(shift) >= EARLY_STOP_SOURCE_WEIGHT:
        fractions = SHORT_STAGE_STEP_FRACTIONS
    for index, stage_context in enumerate(context.split_progress(*fractions)):
        steps = math.ceil(fractions[index] * recipe.steps)
        preparation, training, scoring = stage_context.split_progress(8, 87, 5)
        training = replace(training, seed=context.seed + index)
        yield _Stage(replace(recipe, steps=steps), preparation, training, scoring)


def _select_pseudo_label_cases(cases: Sequence[Case]) -> list[Case]:
    """Return the cases to pseudo-label, contoured ones first because tracking starts from a contour.

    A case whose reviewed slices are all empty is excluded, because both models may miss its tumour.
    """
    incomplete = [case for case in cases if not case.get_reviewed_slices().all()]
    ordered = sorted(incomplete, key=lambda case: not case.is_annotated())
    eligible = (case for case in ordered if not case.is_annotated() or case.get_reviewed_labels().any())
    max_count = MAX_PSEUDO_LABELLED_IMAGES if are_2d_images(cases) else MAX_PSEUDO_LABELLED_CASES
    return list(islice(eligible, max_count))
