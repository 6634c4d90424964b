"""Entry point for adaptation of a released model without annotations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shared.core.errors import InvalidInputError
from shared.learning.adaptation.batch_norm import recalibrate_batch_norm
from shared.learning.adaptation.contrast import calibrate_contrast
from shared.learning.adaptation.domain_shift import SAMPLE_CASE_COUNT, sample_cases
from shared.learning.adaptation.self_training import run_self_training
from shared.learning.adaptation.tent import adapt_with_tent
from shared.learning.config.cases import Case, are_2d_images
from shared.learning.config.context import RunContext
from shared.learning.config.options import LabelFreeMethod
from shared.learning.config.plan import Model

MAX_CASES = 100
NO_FOREGROUND_NOTE = "The source model finds no tumour in the target's cases, so it is kept as it is."

# DPL lowered Dice on every measured data set pair, so only the study offers it.
ADAPTERS: dict[LabelFreeMethod, Callable[[Model, Sequence[Case], RunContext], Model]] = {
    "heal": lambda source, cases, context: source,  # HEAL modifies predictions, not weights
    "batch-norm": recalibrate_batch_norm,
    "tent": adapt_with_tent,
}


@dataclass(frozen=True)
class LabelFreeResult:
    model: Model
    note: str = ""


def adapt_label_free(
    source: Model, cases: Sequence[Case], context: RunContext, method: LabelFreeMethod = "default"
) -> LabelFreeResult:
    """Adapt `source` to at most MAX_CASES unlabelled cases.

    The default method calibrates the contrast, and self-trains a model that has fixed anatomy or stays
    unconfident. It may return `source` itself. `note` gives the reason.
    """
    if not cases:
        raise InvalidInputError("There is no case to adapt to. Import some first.")
    cases = sample_cases(cases, MAX_CASES)
    if method != "default":
        return LabelFreeResult(ADAPTERS[method](source, cases, context))
    calibration_context, training_context = context.split_progress(30, 70)
    calibration = calibrate_contrast(
        source, cases if are_2d_images(cases) else cases[:SAMPLE_CASE_COUNT], calibration_context
    )
    if not calibration.positive_case_count:
        return LabelFreeResult(source, NO_FOREGROUND_NOTE)
    subject, outcome = "The source model", "kept as it is"
    if calibration.model is not source:
        subject = f"With intensities raised to the power of {calibration.exponent:g}, the source model"
        outcome = "not changed further"
    summary = f"{subject} is confident in {calibration.confidence_ratio:.0%} of its possible tumour voxels"
    if source.plan.fixed_anatomy or not calibration.is_in_domain:
        model = run_self_training(calibration.model, cases, training_context)
        return LabelFreeResult(model, f"{summary}. It was trained on its own main lesions.")
    return LabelFreeResult(
        calibration.model,
        f"{summary}, so it is {outcome}: training without labels could lower its accuracy.",
    )
