"""The adversarial selector: slices to which AdaptSeg's discriminator gives the lowest source probability."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch.nn import functional

from sfada.study.baselines.source_dependent.adaptseg import compute_softmax_maps
from sfada.study.baselines.source_dependent.alignment import (
    DISCRIMINATOR_STRIDE,
    Discriminator,
    align_domains,
)
from sfada.study.code_digest import METHOD_CODE_DIGEST
from shared.learning.config.cases import Case, Floats, Indices
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model
from shared.learning.config.recipe import get_recipes
from shared.learning.data.cache import cache_array, cache_slices, compute_digest, load_memmap
from shared.learning.inference.segmenter import Segmenter
from shared.learning.selection.pool import Pool
from shared.learning.selection.stdr import rank_ascending


@dataclass(frozen=True)
class DiscriminatorScores:
    """Scores after AdaptSeg training. Each has shape (pool rows,)."""

    source_probability: Floats  # D, the discriminator's probability of "source"
    entropy: Floats


def select_adversarial(scores: DiscriminatorScores, budget: int, seed: int) -> Indices:
    return rank_ascending(scores.source_probability, seed)[:budget]


def compute_discriminator_scores(
    initial_model: Model, source: Sequence[Case], pool: Pool, context: RunContext
) -> DiscriminatorScores:
    """Train AdaptSeg, and score every row of `pool`. The scores are cached across budgets and selectors."""

    @cache
    def train_discriminator() -> tuple[Segmenter, Discriminator]:
        model, discriminator = align_domains(initial_model, source, pool.cases, compute_softmax_maps, context)
        return Segmenter(model, context.device), discriminator

    def compute_case_scores(case: Case) -> Floats:
        return _score_case(*train_discriminator(), case, context)

    keys = [case.key for case in (*source, *pool.cases)]
    digest = compute_digest(
        initial_model.compute_digest(), keys, get_recipes(context), context.seed, METHOD_CODE_DIGEST
    )
    name = f"discriminator-scores-{digest}"
    rows = [
        load_memmap(cache_array(context, case, name, partial(compute_case_scores, case)))[
            pool.slice[pool.get_case_rows(case_index)]
        ]
        for case_index, case in enumerate(pool.cases)
    ]
    return DiscriminatorScores(*np.concatenate(rows).T)


@torch.inference_mode()
def _score_case(
    segmenter: Segmenter, discriminator: Discriminator, case: Case, context: RunContext
) -> Floats:
    """Return the mean source probability and mean entropy of each slice, with shape (slices, 2)."""
    batch_scores = []
    for _, images in segmenter.iter_batches(
        load_memmap(cache_slices(case, segmenter.plan, context)), case.spacing
    ):
        _, maps = segmenter.forward(images)
        rows, columns = (-side % DISCRIMINATOR_STRIDE for side in maps.shape[2:])
        patches = discriminator(functional.pad(maps, (0, columns, 0, rows), mode="replicate")).sigmoid()
        entropy = torch.special.entr(maps).sum(dim=1).mean(dim=(1, 2))
        batch_scores.append(torch.stack([patches.mean(dim=(1, 2, 3)), entropy], dim=1).cpu().numpy())
    return np.concatenate(batch_scores)
