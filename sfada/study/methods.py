"""The registry of study methods. To add a method, add an entry to `METHODS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from sfada.study import adaptation
from sfada.study.baselines.source_dependent.adaptseg import adapt_with_adaptseg
from sfada.study.baselines.source_dependent.advent import adapt_with_advent
from sfada.study.baselines.source_free.dpl import adapt_with_dpl
from sfada.study.baselines.source_free.iapc import adapt_with_iapc
from sfada.study.baselines.source_free.protocontra import adapt_with_protocontra
from sfada.study.baselines.source_free.uncertain_da import adapt_with_uncertain_da
from sfada.study.correction_cost import select_random_at_equal_cost
from sfada.study.selectors import SELECTORS, Selector, select_whole_pool, select_with_site_default
from sfada.study.trial import Fitted, Trial
from shared.core.errors import InvalidInputError
from shared.learning.adaptation.batch_norm import recalibrate_batch_norm
from shared.learning.adaptation.label_free import adapt_label_free
from shared.learning.adaptation.tent import adapt_with_tent
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.options import GENERATOR_STEPS, HealStep
from shared.learning.config.plan import Model

FIRST_STAGE_SUFFIX = "-stage1"


@dataclass(frozen=True)
class Method:
    """A study method.

    `fit` receives the pool with the selected slices annotated, or `Trial.images` if `select` is None.
    `fixed_budget` is the annotated fraction of the pool; None runs the method at each of the study's budgets.
    """

    fit: Callable[[Trial, Sequence[Case]], Fitted]
    select: Selector | None = None
    fixed_budget: float | None = 0.0
    uses_generator: bool = False
    has_exact_budget: bool = True  # whether `select` must return as many rows as the budget has

    def get_budgets(self, budgets: Sequence[float]) -> list[float]:
        return sorted(set(budgets)) if self.fixed_budget is None else [self.fixed_budget]


def source_free(adapter: Callable[[Model, Sequence[Case], RunContext], Model]) -> Method:
    """Wrap an `adapter` that needs only the source model and unlabelled target images."""
    return Method(lambda trial, images: trial.wrap_model(adapter(trial.source.model, images, trial.context)))


def create_source_dependent_method(
    adapter: Callable[[Model, Sequence[Case], Sequence[Case], RunContext], Model],
) -> Method:
    """Wrap an `adapter` that also needs the source's labelled images."""
    return Method(
        lambda trial, images: trial.wrap_model(
            adapter(trial.source.model, trial.source.cases, images, trial.context)
        )
    )


def create_heal_method(*steps: HealStep) -> Method:
    return Method(
        partial(adaptation.attach_heal_steps, steps), uses_generator=not GENERATOR_STEPS.isdisjoint(steps)
    )


METHODS: dict[str, Method] = {
    "source": Method(lambda trial, _: trial.wrap_model(trial.source.model)),
    "heal-entropy": create_heal_method("entropy"),
    "heal-filters": create_heal_method("entropy", "nig"),
    "heal-selection": create_heal_method("entropy", "nig", "selection"),
    "heal": create_heal_method("entropy", "nig", "selection", "fusion"),
    "batch-norm": source_free(recalibrate_batch_norm),
    "tent": source_free(adapt_with_tent),
    "dpl": source_free(adapt_with_dpl),
    "uncertainda": source_free(adapt_with_uncertain_da),
    "upl": Method(adaptation.fit_upl_ensemble),
    "protocontra": source_free(adapt_with_protocontra),
    "iapc": source_free(adapt_with_iapc),
    "label-free": source_free(
        lambda source, images, context: adapt_label_free(source, images, context).model
    ),
    "adaptseg": create_source_dependent_method(adapt_with_adaptseg),
    "advent": create_source_dependent_method(adapt_with_advent),
    **{
        name + suffix: Method(fit, select, fixed_budget=None)
        for name, select in SELECTORS.items()
        for suffix, fit in (
            (FIRST_STAGE_SUFFIX, adaptation.run_first_stage),
            ("", adaptation.adapt_in_three_stages),
        )
    },
    "default-adaptation": Method(adaptation.adapt_with_holdout, SELECTORS["random"], fixed_budget=None),
    "random-equal-cost": Method(
        adaptation.adapt_with_holdout, select_random_at_equal_cost, fixed_budget=None, has_exact_budget=False
    ),
    "default": Method(adaptation.adapt_with_holdout, select_with_site_default, fixed_budget=None),
    "all-labels": Method(adaptation.fine_tune_with_source_schedule, select_whole_pool, fixed_budget=1.0),
    "all-labels-long": Method(
        adaptation.fine_tune_with_default_schedule, select_whole_pool, fixed_budget=1.0
    ),
}


def resolve_method_names(names: Sequence[str]) -> list[str]:
    """Validate `names`, expand `all`, and remove duplicates while preserving order."""
    if unknown_names := [name for name in names if name not in (*METHODS, "all")]:
        raise InvalidInputError(
            f'There is no method "{unknown_names[0]}". Choose among: {", ".join(METHODS)}; or all.'
        )
    return list(
        dict.fromkeys(
            resolved_name for name in names for resolved_name in (METHODS if name == "all" else [name])
        )
    )
