"""The `fit` functions of the study's methods, which turn annotated pool cases into a model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sfada.study.baselines.source_free.upl import adapt_with_upl, predict_with_ensemble
from sfada.study.trial import Fitted, Outcome, Trial
from shared.learning.adaptation.adapt import adapt_model
from shared.learning.adaptation.cross_validation import cross_validate
from shared.learning.adaptation.interpolated_self_training import STAGE_STEP_FRACTIONS
from shared.learning.adaptation.three_stages import fine_tune_model, prepare_annotated_cases
from shared.learning.config.cases import Case
from shared.learning.config.options import GENERATOR_STEPS, HealStep
from shared.learning.config.recipe import Recipe, get_recipes
from shared.learning.data.cache import TargetStore
from shared.learning.evaluation.holdout import split_holdout
from shared.learning.evaluation.scoring import score_reviewed_slices
from shared.learning.evaluation.verdict import decide_verdict
from shared.learning.heal.pipeline import attach_heal_postprocessor
from shared.learning.inference.segmenter import Segmenter


def adapt_with_holdout(trial: Trial, cases: Sequence[Case]) -> Fitted:
    """Adapt as a site's first job does. Keep the source model if the verdict is `worse`."""
    source = trial.source.model
    split = split_holdout(cases)
    adapted = adapt_model(source, split.training_cases, trial.context, has_holdout=split.is_sufficient)
    model, scored_cases = adapted.model, split.holdout_cases if split.is_sufficient else cases
    score = (
        score_reviewed_slices(model, scored_cases, trial.context)
        if split.is_sufficient
        else cross_validate(source, adapted, cases, trial.context)
    )
    if score is None:
        return trial.wrap_model(model, "unchecked")
    source_score = score_reviewed_slices(source, scored_cases, trial.context)
    verdict, _ = decide_verdict(
        [str(label) for label in range(1, source.plan.classes)],
        score.label_counts,
        source_score.label_counts,
        is_cross_validated=not split.is_sufficient,
    )
    return trial.wrap_model(source if verdict == "worse" else model, verdict, len(split.patients))


def adapt_in_three_stages(trial: Trial, cases: Sequence[Case]) -> Fitted:
    """Adapt with the paper's three stages, with no hold-out patients."""
    return trial.wrap_model(
        adapt_model(trial.source.model, cases, trial.context, "paper", has_holdout=False).model
    )


def run_first_stage(trial: Trial, cases: Sequence[Case]) -> Fitted:
    """Fine-tune on the annotated slices only, without pseudo-labels."""
    return _fine_tune_source_model(trial, cases, get_recipes(trial.context).fine_tune)


def fine_tune_with_source_schedule(trial: Trial, cases: Sequence[Case]) -> Fitted:
    """Fine-tune for the same number of steps as source training."""
    recipes = get_recipes(trial.context)
    return _fine_tune_source_model(trial, cases, replace(recipes.fine_tune, steps=recipes.source.steps))


def fine_tune_with_default_schedule(trial: Trial, cases: Sequence[Case]) -> Fitted:
    """Fine-tune with the default adaptation's total step count and augmentation, as a control for both."""
    recipe = get_recipes(trial.context).final_round
    return _fine_tune_source_model(
        trial, cases, replace(recipe, steps=round(sum(STAGE_STEP_FRACTIONS) * recipe.steps))
    )


def fit_upl_ensemble(trial: Trial, cases: Sequence[Case]) -> Fitted:
    """Adapt with UPL, which predicts with the mean of four decoders."""
    models = adapt_with_upl(trial.source.model, cases, trial.context)
    segmenters = [Segmenter(model, trial.context.device) for model in models]
    return Fitted(partial(predict_with_ensemble, segmenters, trial.context))


def attach_heal_steps(steps: Sequence[HealStep], trial: Trial, cases: Sequence[Case]) -> Fitted:
    """Attach HEAL's `steps` to the source model. The outcome reports a missing or memorised generator."""
    source_generator = trial.generator
    outcome: Outcome = ""
    if source_generator is None and GENERATOR_STEPS.intersection(steps):
        outcome = "no generator, filters only"
    elif source_generator and source_generator.memorisation_scores.is_memorised:
        outcome = "generator not publishable"
    model = attach_heal_postprocessor(
        trial.source.model,
        steps,
        source_generator.generator if source_generator else None,
        trial.context.device,
        trial.regions,
    )
    return trial.wrap_model(model, outcome)


def _fine_tune_source_model(trial: Trial, cases: Sequence[Case], recipe: Recipe) -> Fitted:
    source, context = trial.source.model, trial.context
    with TargetStore(source.plan, context) as store:
        return trial.wrap_model(
            fine_tune_model(source, recipe, context, prepare_annotated_cases(cases, store, context))
        )
