"""Entry point for supervised adaptation of a released model to the target's annotations."""

from collections.abc import Sequence
from dataclasses import dataclass

from shared.core.errors import InvalidInputError
from shared.learning.adaptation.interpolated_self_training import adapt_with_self_training
from shared.learning.adaptation.pseudo_label_filter import PseudoLabelFilter
from shared.learning.adaptation.three_stages import adapt_in_three_stages
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.options import Adaptation, RecipeName
from shared.learning.config.plan import Model
from shared.learning.config.recipe import get_recipes

MAX_SCORED_CASES = 50


@dataclass(frozen=True)
class AdaptationResult:
    model: Model
    recipe: RecipeName
    source_weight: float  # the source model's interpolation weight in `model`
    shift: float  # 1 minus the source model's mean Dice on the reviewed slices


def adapt_model(
    source: Model,
    cases: Sequence[Case],
    context: RunContext,
    method: Adaptation = "default",
    *,
    has_holdout: bool,
) -> AdaptationResult:
    """Adapt `source` to `cases`, which may be annotated or not and must exclude the hold-out patients.

    `has_holdout` states whether a hold-out comparison will validate the result.
    """
    reading, scoring, training = context.split_progress(1, 3, 96)
    # Keys are content hashes, so a prefix in key order is a pseudo-random sample.
    cases = sorted(cases, key=lambda case: case.key)
    positive_cases = [
        case
        for case in reading.iter_with_progress("Reading annotations", cases)
        if case.is_annotated() and case.get_reviewed_labels().any()
    ][:MAX_SCORED_CASES]
    if not positive_cases:
        raise InvalidInputError(
            "No annotation shows a tumour yet, and training on empty slices alone would predict none. "
            "Contour some slices with a tumour first."
        )
    shift = PseudoLabelFilter(source, context).measure_shift(positive_cases, scoring)
    if method == "paper":
        model, source_weight = adapt_in_three_stages(source, cases, training), 0.0
    else:
        model, source_weight = adapt_with_self_training(
            source, cases, positive_cases, shift, has_holdout, training
        )
    return AdaptationResult(model, get_recipes(context).name, source_weight, shift)
