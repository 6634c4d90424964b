"""The training loop, parameterised by a recipe, a sampler and a loss."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse

import numpy as np
import torch
from torch.optim import SGD, AdamW, Optimizer

from shared.core.errors import InvalidInputError
from shared.learning.config.context import Progress, RunContext
from shared.learning.config.device import get_compute_dtype, select_device
from shared.learning.config.plan import Model
from shared.learning.config.recipe import Recipe
from shared.learning.data.augment import augment_batch
from shared.learning.data.cache import compute_digest
from shared.learning.data.sampler import Batch, Sampler
from shared.learning.networks.base import SegmentationNetwork, extract_weights
from shared.learning.networks.registry import load_network
from shared.learning.training.checkpoint import TrainingState
from shared.learning.training.cuda_graph import CudaGraphStep, Step
from shared.learning.training.loss import CapturableLoss, Loss
from shared.learning.training.muon import Muon, is_hidden_filter

REPORT_SECONDS = 0.5
SLOW_STEP_SECONDS = 1.0
CHECKPOINT_SECONDS = 15.0
VALIDATION_STEPS = 200

Validation = Callable[[Model, RunContext], float]  # returns a score; higher is better


@dataclass(frozen=True)
class TrainingStage:
    """A stage's progress text and, independently, its random stream."""

    description: str
    random_stream: int  # arbitrary but fixed: it enters each step's seed and the checkpoint's name


def train_model(
    initial_model: Model,
    recipe: Recipe,
    sampler: Sampler,
    loss: Loss,
    context: RunContext,
    stage: TrainingStage,
    *,
    validate: Validation | None = None,
    prepare: Callable[[SegmentationNetwork], None] | None = None,
) -> Model:
    """Train a U-Net, and return its final weights or, given `validate`, its best-scoring weights.

    `prepare` may modify the network before training, for example to freeze layers.
    """
    network = load_network(initial_model, select_device(context.device)).train()
    if prepare:
        prepare(network)
    if initial_model.plan.architecture == "resnet18" and recipe.optimiser == "muon":
        # Orthogonalising this encoder's wide filters would cost more than the rest of the step.
        recipe = replace(recipe, optimiser="adamw")
    return optimise_network(network, initial_model, recipe, sampler, loss, context, stage, validate)


def optimise_network[Network: torch.nn.Module](
    network: Network,
    initial_model: Model,
    recipe: Recipe,
    sampler: Sampler,
    loss: Callable[[Network, Batch], torch.Tensor],
    context: RunContext,
    stage: TrainingStage,
    validate: Validation | None = None,
) -> Model:
    """Train any `network` that has the weights of `initial_model` and reads slices by its plan."""
    device = select_device(context.device)
    dtype = get_compute_dtype(device)
    learning_rate = torch.tensor(recipe.learning_rate, device=device)  # a CUDA graph would freeze a float
    state = TrainingState(network, _create_optimisers(network, recipe, learning_rate))
    checkpoint_name = compute_digest(
        stage.random_stream, initial_model.compute_digest(), recipe, sampler.digest, context.seed
    )
    checkpoint = (
        context.checkpoint_directory / f"{checkpoint_name}.safetensors"
        if context.checkpoint_directory
        else None
    )
    if checkpoint and checkpoint.exists():
        state.restore_checkpoint(checkpoint)

    def report_step(loss_value: float | None = None) -> None:
        context.report_progress(Progress(stage.description, state.step / recipe.steps, loss_value))

    def report_if_slow(*_: object) -> None:
        if time.monotonic() - step_start_time >= SLOW_STEP_SECONDS:
            report_step()

    def run_training_step(windows: Batch) -> torch.Tensor:
        batch = augment_batch(windows, initial_model.plan, recipe.augmentation)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            loss_value = loss(network, batch)
        if loss_value.requires_grad:  # a frozen network still updates its BatchNorm statistics
            loss_value.backward()
            for optimiser in state.optimisers:
                optimiser.step()
                optimiser.zero_grad()
        return loss_value.detach()

    report_step()
    step: Step = run_training_step
    if device.type == "cpu":
        _register_heartbeat_hooks(network, report_if_slow)
    else:
        step = CudaGraphStep(run_training_step, device, is_capturable=isinstance(loss, CapturableLoss))
    step_start_time = report_time = save_time = time.monotonic()
    while state.step < recipe.steps:
        step_start_time = time.monotonic()
        windows = sampler.sample_batch(_seed_step(context.seed, stage.random_stream, state.step, device))
        learning_rate.fill_(recipe.get_learning_rate(state.step))
        loss_value = step(windows)
        state.step += 1

        is_last_step = state.step == recipe.steps
        if validate and (is_last_step or state.step % VALIDATION_STEPS == 0):
            state.update_best(
                validate(Model(initial_model.plan, extract_weights(network)), context.create_subtask())
            )
        if checkpoint and (is_last_step or time.monotonic() - save_time >= CHECKPOINT_SECONDS):
            state.save_checkpoint(checkpoint)
            save_time = time.monotonic()
        if is_last_step or time.monotonic() - report_time >= REPORT_SECONDS:
            # Reading the loss synchronises the device, so it is rate-limited.
            report_step(_require_finite_loss(loss_value.item()))
            report_time = time.monotonic()
    return Model(initial_model.plan, state.best_weights or extract_weights(network))


def _register_heartbeat_hooks(network: torch.nn.Module, heartbeat: Callable[..., None]) -> None:
    """Call `heartbeat` from hooks on every Conv2d, so that a job can be cancelled during a slow CPU step."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(heartbeat)
            if layer.weight.requires_grad:
                layer.weight.register_post_accumulate_grad_hook(heartbeat)


def _create_optimisers(
    network: torch.nn.Module, recipe: Recipe, learning_rate: torch.Tensor
) -> list[Optimizer]:
    parameters, weight_decay = list(network.parameters()), recipe.weight_decay
    if recipe.optimiser == "sgd":
        return [SGD(parameters, learning_rate, momentum=0.9, weight_decay=weight_decay, fused=True)]
    adamw = partial(
        AdamW,
        lr=learning_rate,
        betas=(0.9, 0.99),
        weight_decay=weight_decay,
        fused=True,
        capturable=learning_rate.is_cuda,
    )
    if recipe.optimiser == "adamw":
        return [adamw(parameters)]
    return [
        Muon([*filter(is_hidden_filter, parameters)], learning_rate, weight_decay),
        adamw(filterfalse(is_hidden_filter, parameters)),
    ]


def _seed_step(seed: int, random_stream: int, step: int, device: torch.device) -> np.random.Generator:
    random = np.random.default_rng([seed % 2**64, random_stream, step])
    seed_torch = torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed
    seed_torch(int(random.integers(2**63)))
    return random


def _require_finite_loss(loss: float) -> float:
    if not np.isfinite(loss):
        raise InvalidInputError("Training diverged: the loss is not finite. Try another seed or recipe.")
    return loss
