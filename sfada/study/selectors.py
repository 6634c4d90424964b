"""The registry of selectors. Each maps a trial and a slice budget to row indices of the trial's pool."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sfada.study.baselines.selection.aada import select_aada
from sfada.study.baselines.selection.adversarial import (
    DiscriminatorScores,
    compute_discriminator_scores,
    select_adversarial,
)
from sfada.study.baselines.selection.entropy import select_by_entropy
from sfada.study.baselines.selection.foreground_aware import select_foreground_aware
from sfada.study.baselines.selection.ugtst import select_ugtst
from sfada.study.baselines.selection.uniform import select_uniform
from sfada.study.trial import Trial, create_full_slice_masks
from shared.learning.config.cases import Indices
from shared.learning.config.options import Projection, SelectionMethod
from shared.learning.selection.pool import Pool, SelectedSlice
from shared.learning.selection.select import select_slices

Selector = Callable[[Trial, int], Indices]


def select_with_site_default(trial: Trial, budget: int) -> Indices:
    """Select as a site does by default, with the published references."""
    source, cases = trial.source, trial.pool.cases
    selection = select_slices(
        source.model, source.references, cases, create_full_slice_masks(cases), budget, trial.context
    )
    return _get_pool_rows(trial.pool, selection.selected_slices)


def select_with_paper_stdr(
    method: SelectionMethod, projection: Projection, trial: Trial, budget: int
) -> Indices:
    """Select with the paper's STDR, which uses the unmerged centroids."""
    source, cases = trial.source, trial.pool.cases
    selection = select_slices(
        source.model,
        source.centroids,
        cases,
        create_full_slice_masks(cases),
        budget,
        trial.context,
        method,
        projection,
    )
    return _get_pool_rows(trial.pool, selection.selected_slices)


def select_whole_pool(trial: Trial, budget: int) -> Indices:
    return np.arange(budget)


def _get_pool_rows(pool: Pool, selected_slices: Sequence[SelectedSlice]) -> Indices:
    first_rows = {case.key: pool.get_case_rows(case_index)[0] for case_index, case in enumerate(pool.cases)}
    return np.array([first_rows[selected.case] + selected.slice for selected in selected_slices])


def _get_discriminator_scores(trial: Trial) -> DiscriminatorScores:
    return compute_discriminator_scores(trial.source.model, trial.source.cases, trial.pool, trial.context)


SELECTORS: dict[str, Selector] = {
    "random": lambda trial, budget: select_uniform(trial.pool, budget, trial.context.seed),
    "foreground-random": lambda trial, budget: select_foreground_aware(
        trial.annotator.get_tumour_row_mask(), budget, trial.context.seed
    ),
    "entropy": lambda trial, budget: select_by_entropy(trial.source.model, trial.pool, budget, trial.context),
    "adversarial": lambda trial, budget: select_adversarial(
        _get_discriminator_scores(trial), budget, trial.context.seed
    ),
    "aada": lambda trial, budget: select_aada(_get_discriminator_scores(trial), budget, trial.context.seed),
    "ugtst": lambda trial, budget: select_ugtst(trial.source.model, trial.pool, budget, trial.context),
    "stdr": partial(select_with_paper_stdr, "stdr", "background"),
    "stdr-foreground": partial(select_with_paper_stdr, "stdr", "foreground"),
    "stdr-background": partial(select_with_paper_stdr, "stdr", "background"),
    "stdr-alpha": partial(select_with_paper_stdr, "stdr-alpha", "background"),
    "stdr-beta": partial(select_with_paper_stdr, "stdr-beta", "background"),
    "default-selector": select_with_site_default,
}
