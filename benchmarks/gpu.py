"""Compare the CUDA results with the CPU's, run the GPU benchmarks, and write bench-gpu.json.

    python -m benchmarks.gpu [--adapt SOURCE.npz TARGET.npz] [--recipes SOURCE.npz TARGET.npz]

It needs only torch, NumPy, SciPy, scikit-learn and safetensors. `benchmarks.arrays` writes the .npz files.
Each check is a row whose baseline is its tolerance. The exit status is 1 if a check fails.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import network
from benchmarks.arrays import Cohort, compute_mean_dice, load_cohort
from benchmarks.support.timing import create_cost_row, create_gain_row, print_row
from shared.learning.adaptation.adapt import adapt_model
from shared.learning.config.context import Progress, RunContext
from shared.learning.config.plan import Model
from shared.learning.config.recipe import RECIPES, Recipe
from shared.learning.data.cache import TargetStore
from shared.learning.data.sampler import SliceSampler
from shared.learning.evaluation.holdout import select_holdout_patients
from shared.learning.evaluation.metrics import compute_dice
from shared.learning.evaluation.scoring import score_reviewed_slices
from shared.learning.inference import segmenter
from shared.learning.inference.projection import SliceFeatureExtractor
from shared.learning.selection.budget import compute_slice_budget
from shared.learning.selection.select import select_slices
from shared.learning.source.pipeline import SOURCE_STAGE, train_source
from shared.learning.training import cuda_graph, loop, muon
from shared.learning.training.loss import compute_supervised_loss

BUDGET = 0.2
ADAPT_TARGET_SECONDS = 10.0
# The tolerances allow for rounding, which AdamW and Muon magnify by normalising tiny gradients.
OPTIMISER_TOLERANCES = {"sgd": 0.05, "adamw": 0.2, "muon": 0.2}
SAME_DEVICE_TOLERANCE = 0.1
SHORT_RECIPE = replace(RECIPES["fast"].final_round, steps=12)


def run_checks(gpu_context: RunContext) -> Iterator[dict]:
    cpu_context = replace(gpu_context, device="cpu", cache_directory=gpu_context.cache_directory / "cpu")
    _, model = network.measure_training(network.create_sphere_phantom(0), gpu_context)
    yield from _check_prediction(model, cpu_context, gpu_context)
    yield from _check_training(Model(replace(model.plan, crop=96), model.weights), cpu_context, gpu_context)
    yield from _check_concurrent_prediction(model, gpu_context)


def _check_concurrent_prediction(model: Model, context: RunContext) -> Iterator[dict]:
    """Predict in this thread while another captures and replays a CUDA graph, as a worker's queues do."""
    case = network.create_sphere_phantom(1)
    predict = partial(
        segmenter.Segmenter(model, context.device).predict_labels, case.load_image(), case.spacing
    )
    expected, scores = predict() > 0, []
    with ThreadPoolExecutor(1) as executor:
        training = executor.submit(network.measure_training, network.create_sphere_phantom(0), context)
        while not (scores and training.done()):
            scores.append(compute_dice(predict() > 0, expected))
    training.result()
    yield create_gain_row("contour-during-training", min(scores), 0.995, "Dice")


def _check_prediction(model: Model, cpu_context: RunContext, gpu_context: RunContext) -> Iterator[dict]:
    case = network.create_sphere_phantom(1)

    def predict_and_project(context: RunContext) -> tuple[np.ndarray, np.ndarray]:
        mask = segmenter.Segmenter(model, context.device).predict_case(case, context) > 0
        return mask, SliceFeatureExtractor(model, context).extract_features(case)["background"]

    with _force_float32(segmenter):
        (expected, expected_vectors), (float32_mask, _) = (
            predict_and_project(cpu_context),
            predict_and_project(replace(gpu_context, cache_directory=gpu_context.cache_directory / "32")),
        )
    mask, actual_vectors = predict_and_project(gpu_context)
    yield create_gain_row("contour-against-truth", compute_dice(mask, case.load_labels() > 0), 0.9, "Dice")
    yield create_gain_row("contour-against-cpu", compute_dice(mask, expected), 0.995, "Dice")
    yield create_gain_row("contour-in-fp32-against-cpu", compute_dice(float32_mask, expected), 0.995, "Dice")
    yield _create_error_row("projections-against-cpu", actual_vectors, expected_vectors, 0.02)


def _check_training(initial_model: Model, cpu_context: RunContext, gpu_context: RunContext) -> Iterator[dict]:
    """Compare the weight updates of short runs, within tolerances: GPU reductions are non-deterministic."""

    def compute_weight_update(recipe: Recipe, context: RunContext) -> np.ndarray:
        with TargetStore(initial_model.plan, context) as store:
            sampler = SliceSampler(
                initial_model.plan, recipe, [store.add_annotated_case(network.create_sphere_phantom(2))]
            )
            weights = loop.train_model(
                initial_model, recipe, sampler, compute_supervised_loss, context, SOURCE_STAGE
            ).weights
        parameter_names = [name for name in weights if name.endswith((".weight", ".bias"))]
        return np.concatenate(
            [(weights[name] - initial_model.weights[name]).ravel() for name in parameter_names]
        )

    def interrupt_at_midpoint(progress: Progress) -> None:
        if progress.fraction >= 0.5:
            raise InterruptedError

    unaugmented_recipe = replace(SHORT_RECIPE, augmentation="none")  # the CPU and CUDA random streams differ
    with (
        _force_float32(loop),
        _force_float32(muon),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        for name, tolerance in OPTIMISER_TOLERANCES.items():
            recipe = replace(unaugmented_recipe, optimiser=name)
            yield _create_error_row(
                f"{name}-against-cpu",
                compute_weight_update(recipe, gpu_context),
                compute_weight_update(recipe, cpu_context),
                tolerance,
            )
        graph_update = compute_weight_update(SHORT_RECIPE, gpu_context)
        with patch.object(cuda_graph, "GRAPH_WARMUP_STEPS", SHORT_RECIPE.steps):
            eager_update = compute_weight_update(SHORT_RECIPE, gpu_context)
        yield _create_error_row(
            "recorded-steps-against-launched", graph_update, eager_update, SAME_DEVICE_TOLERANCE
        )
        checkpoint_context = replace(
            gpu_context, checkpoint_directory=gpu_context.cache_directory / "checkpoints"
        )
        reports = []
        with patch.multiple(loop, CHECKPOINT_SECONDS=0, REPORT_SECONDS=0), suppress(InterruptedError):
            compute_weight_update(
                SHORT_RECIPE, replace(checkpoint_context, progress_callback=interrupt_at_midpoint)
            )
        resumed_update = compute_weight_update(
            SHORT_RECIPE, replace(checkpoint_context, progress_callback=reports.append)
        )
        yield create_gain_row("resumed-from", reports[0].fraction, 0.5, "of the steps")
        yield _create_error_row(
            "resumed-against-unbroken", resumed_update, graph_update, SAME_DEVICE_TOLERANCE
        )


def _force_float32(module: object) -> AbstractContextManager:
    return patch.object(module, "get_compute_dtype", lambda _: torch.float32)


def _create_error_row(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> dict:
    error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return create_cost_row(name, max(error, sys.float_info.epsilon), tolerance, "relative error")


def measure_adaptation(source: Cohort, target: Cohort, context: RunContext) -> Iterator[dict]:
    """Time adaptation and the hold-out comparison on simulated annotations, and score the result."""
    trained = train_source(source.train, 2, context)
    references = {name: reference.vectors for name, reference in trained.references.items()}
    pool = [case.drop_labels() for case in target.train]
    available = {case.key: np.ones(case.shape[0], dtype=bool) for case in pool}
    budget = compute_slice_budget(BUDGET, sum(case.shape[0] for case in pool))
    selected_slices = select_slices(
        trained.model, references, pool, available, budget, context
    ).selected_slices
    cases = [replace(case, reviewed=np.zeros_like(case.reviewed)) for case in target.train]
    for selected in selected_slices:
        next(case for case in cases if case.key == selected.case).reviewed[selected.slice] = True

    start_time = time.perf_counter()
    holdout_patients = select_holdout_patients(cases, existing_holdout=set(), trained_patients=set())
    training_cases = [case for case in cases if case.patient not in holdout_patients]
    model = adapt_model(trained.model, training_cases, context, has_holdout=bool(holdout_patients)).model
    for evaluated_model in (model, trained.model) if holdout_patients else ():
        score_reviewed_slices(
            evaluated_model, [case for case in cases if case.patient in holdout_patients], context
        )
    yield create_cost_row("adapt-against-target", time.perf_counter() - start_time, ADAPT_TARGET_SECONDS)
    adapted_dice, source_dice = (
        compute_mean_dice(evaluated_model, target.test, context) for evaluated_model in (model, trained.model)
    )
    yield create_gain_row("adapted-against-source", adapted_dice, source_dice, "Dice")


def measure_recipes(source: Cohort, target: Cohort, context: RunContext) -> Iterator[dict]:
    """Time source training with the `full` and `paper` recipes, and score each on all target cases."""
    durations, scores = [], []
    for recipe in "full", "paper":
        start_time = time.perf_counter()
        model = train_source(source.train, 2, replace(context, recipe=recipe)).model
        durations.append(time.perf_counter() - start_time)
        scores.append(compute_mean_dice(model, target.train + target.test, context))
    yield create_cost_row("full-against-paper-time", *durations)
    yield create_gain_row("full-against-paper-dice", *scores, "Dice")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for option in "--adapt", "--recipes":
        parser.add_argument(option, nargs=2, type=Path, metavar=("SOURCE", "TARGET"))
    options, rows = parser.parse_args(), []
    if not torch.cuda.is_available():
        parser.error("No CUDA device is available to PyTorch.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)

    def record_rows(new_rows: Iterator[dict]) -> None:
        for result in new_rows:
            print_row(result)
            rows.append(result)
            Path("bench-gpu.json").write_text(json.dumps(rows, indent=2))

    with tempfile.TemporaryDirectory() as directory:
        context = RunContext(Path(directory), device="cuda")
        record_rows(run_checks(context))
        failed_checks = [result["name"] for result in rows if not result["ratio"] >= 1]
        record_rows(network.run_benchmark("cuda"))
        for measure, cohort_paths in (measure_adaptation, options.adapt), (measure_recipes, options.recipes):
            if cohort_paths:
                record_rows(
                    measure(
                        *map(load_cohort, cohort_paths),
                        replace(context, cache_directory=context.cache_directory / measure.__name__),
                    )
                )
    if failed_checks:
        sys.exit(f"The CUDA path failed these checks: {', '.join(failed_checks)}.")


if __name__ == "__main__":
    main()
