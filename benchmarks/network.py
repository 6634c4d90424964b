"""Training and inference throughput at 256x256, against a plain PyTorch loop over the paper's network.

The baseline uses fp32, NCHW, dropout and a batch of 32 that is already on the device. sfada uses its default
network with the production training loop and segmenter. Its training time therefore includes sampling and
augmentation, and its CPU inference time includes preprocessing and post-processing.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.arrays import create_case
from benchmarks.support.timing import create_gain_row, measure_median_seconds
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model, Plan
from shared.learning.config.recipe import get_recipes
from shared.learning.data.cache import TargetStore
from shared.learning.data.preprocess import prepare_image
from shared.learning.data.sampler import Batch, SliceSampler
from shared.learning.inference.segmenter import Segmenter
from shared.learning.networks.registry import initialise_model
from shared.learning.networks.unet import UNet
from shared.learning.source.pipeline import SOURCE_STAGE
from shared.learning.source.planning import CONTEXT_MM
from shared.learning.training.loop import train_model
from shared.learning.training.loss import compute_segmentation_loss, compute_supervised_loss

IMAGE_SIZE, SLICE_COUNT = 256, 32
SPACING = (5.0, 1.0, 1.0)
PLAN = Plan(2, "light", "tissue", 1.0, IMAGE_SIZE, CONTEXT_MM, mirror=True, refine=True)
WARM_UP_STEPS = 8
# Enough steps to segment the sphere, because uncertain predictions make inference slower.
STEP_COUNTS = {"cpu": 100, "cuda": 300}


def run_benchmark(device: str = "cpu") -> Iterator[dict]:
    case = create_sphere_phantom(0)
    with tempfile.TemporaryDirectory() as directory:
        training_rate, model = measure_training(case, RunContext(Path(directory), device=device))
    baseline_training_rate, baseline_inference_rate = _measure_baseline(case, device)
    yield create_gain_row("train-step", training_rate, baseline_training_rate, "slices/s")

    image = create_sphere_phantom(1).load_image()
    single_pass_segmenter = Segmenter(Model(replace(PLAN, mirror=False), model.weights), device)
    default_segmenter = Segmenter(model, device)
    if device == "cpu":
        predictors = {"inference": lambda: single_pass_segmenter.predict_labels(image, SPACING)}
    else:
        ((_, batch),) = single_pass_segmenter.iter_batches(prepare_image(image, SPACING, PLAN), SPACING)
        predictors = {"inference": lambda: single_pass_segmenter.forward(batch)}
    predictors["inference-as-sites"] = lambda: default_segmenter.predict_labels(image, SPACING)
    for name, predict in predictors.items():
        yield create_gain_row(
            name, _measure_throughput(predict, device, repeat_count=7), baseline_inference_rate, "slices/s"
        )


def count_gflop(function: Callable[[], object]) -> float:
    """Return the billions of floating-point operations in the PyTorch calls of `function`."""
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops() / 1e9


def create_sphere_phantom(seed: int) -> Case:
    """Return a phantom: a disc of noisy tissue with a hyperintense sphere on 13 of its 32 slices."""
    random = np.random.default_rng(seed)
    z, y, x = np.indices((SLICE_COUNT, IMAGE_SIZE, IMAGE_SIZE))
    row, column = random.uniform(100, 156, 2)
    labels = (np.sqrt((5 * z - 80) ** 2 + (y - row) ** 2 + (x - column) ** 2) < 35).astype(np.uint8)
    tissue = 600 + 500.0 * labels + random.normal(0, 30, labels.shape)
    image = ((np.hypot(y - 128, x - 128) < 100) * tissue).astype(np.int16)
    return create_case(f"ball-{seed}", str(seed), image, labels, SPACING)


class _TimedSampler(SliceSampler):
    """A sampler that records each call's time. Consecutive timestamps span one training step."""

    timestamps: tuple[float, ...] = ()

    def sample_batch(self, random: np.random.Generator) -> Batch:
        self.timestamps += (time.perf_counter(),)
        return super().sample_batch(random)


def measure_training(case: Case, context: RunContext) -> tuple[float, Model]:
    """Train on `case`, and return the throughput in slices per second and the model."""
    recipe = replace(get_recipes(context).source, steps=STEP_COUNTS[context.device])
    with TargetStore(PLAN, context) as store:
        sampler = _TimedSampler(PLAN, recipe, [store.add_annotated_case(case)])
        model = train_model(
            initialise_model(PLAN, 0), recipe, sampler, compute_supervised_loss, context, SOURCE_STAGE
        )
    return recipe.batch / float(np.diff(sampler.timestamps[WARM_UP_STEPS:]).mean()), model


def _measure_baseline(case: Case, device: str) -> tuple[float, float]:
    """Return the baseline's training and inference throughput, in slices per second."""
    network, image = UNet(Plan(2)).to(device), case.load_image()
    optimiser = torch.optim.SGD(network.parameters(), 0.03, momentum=0.9, weight_decay=1e-4)
    images = torch.from_numpy((image - image.mean()) / image.std()).to(device, torch.float32)[:, None]
    targets = torch.from_numpy(case.load_labels()).to(images)[:, None]
    label_mask = torch.ones(SLICE_COUNT, 1, dtype=torch.bool, device=device)

    def run_training_step() -> None:
        optimiser.zero_grad()
        compute_segmentation_loss(network(images), targets, label_mask, torch.zeros_like(targets)).backward()
        optimiser.step()

    training_rate = _measure_throughput(run_training_step, device, repeat_count=3)
    network.eval()
    with torch.no_grad():
        return training_rate, _measure_throughput(
            lambda: network(images).argmax(dim=1), device, repeat_count=3
        )


def _measure_throughput(function: Callable[[], object], device: str, repeat_count: int) -> float:
    """Return the slices per second of `function`. On CUDA, synchronise once per 10 calls."""
    call_count = 10 if device == "cuda" else 1

    def call_and_synchronise() -> None:
        for _ in range(call_count):
            function()
        if device == "cuda":
            torch.cuda.synchronize()

    return call_count * SLICE_COUNT / measure_median_seconds(call_and_synchronise, repeat_count)
