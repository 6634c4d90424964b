"""Recalibration of BatchNorm running statistics on unlabelled target images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor, nn

from shared.learning.config.cases import Case, Floats, are_2d_images
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model
from shared.learning.config.recipe import Recipe
from shared.learning.data.cache import cache_array, compute_digest, load_memmap, prepare_unlabelled_case
from shared.learning.data.sampler import Batch, SliceSampler
from shared.learning.networks.base import SegmentationNetwork
from shared.learning.training.loop import TrainingStage, train_model

STATISTICS_STAGE = TrainingStage("Recalibrating batch normalisation", 0x8D59983B)
STATISTICS_RECIPE = Recipe(1, 16, "sgd", 0.0, 0.0, "none")


def recalibrate_batch_norm(model: Model, cases: Sequence[Case], context: RunContext) -> Model:
    """Return `model` with BatchNorm statistics pooled over `cases`. Per-case statistics are cached.

    2D images are measured in batches instead, because a batch of one image would repeat it.
    """
    layers = sorted(name.removesuffix("running_mean") for name in model.weights if "running_mean" in name)
    digest, case_statistics = model.compute_digest(), []
    for group in context.iter_with_progress(STATISTICS_STAGE.description, _group_cases(cases)):
        measure = partial(_measure_statistics, model, layers, group, context)
        if len(group) > 1:
            case_statistics.append(measure())
            continue
        name = f"statistics-{compute_digest(digest, group[0].spacing)}"
        case_statistics.append(load_memmap(cache_array(context, group[0], name, measure)).copy())
    means, variances = np.stack(case_statistics, axis=1)
    pooled = {"running_mean": means.mean(axis=0), "running_var": variances.mean(axis=0) + means.var(axis=0)}
    offsets = np.cumsum([len(model.weights[layer + "running_mean"]) for layer in layers])
    statistics = {
        layer + moment: layer_values
        for moment, values in pooled.items()
        for layer, layer_values in zip(layers, np.split(values, offsets[:-1]), strict=True)
    }
    return Model(model.plan, model.weights | statistics)


def _group_cases(cases: Sequence[Case]) -> list[Sequence[Case]]:
    """Return each case alone or, if all have one slice, near-equal groups of at most one batch."""
    if not are_2d_images(cases):
        return [[case] for case in cases]
    group_count = math.ceil(len(cases) / STATISTICS_RECIPE.batch)
    return [cases[start::group_count] for start in range(group_count)]


def _measure_statistics(
    model: Model, layers: list[str], cases: Sequence[Case], context: RunContext
) -> Floats:
    """Return one batch's means and variances, with shape (2, total channels of `layers`)."""
    sampler = SliceSampler(
        model.plan, STATISTICS_RECIPE, [prepare_unlabelled_case(case, model.plan, context) for case in cases]
    )
    subtask = replace(context.create_subtask(), seed=0, checkpoint_directory=None)
    weights = train_model(
        model,
        STATISTICS_RECIPE,
        sampler,
        _run_forward_pass,
        subtask,
        STATISTICS_STAGE,
        prepare=_reset_statistics,
    ).weights
    moments = ("running_mean", "running_var")
    return np.stack([np.concatenate([weights[layer + moment] for layer in layers]) for moment in moments])


def _reset_statistics(network: SegmentationNetwork) -> None:
    for module in network.eval().requires_grad_(False).modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0


def _run_forward_pass(network: SegmentationNetwork, batch: Batch) -> Tensor:
    return network.extract_features(batch.images).mean()
