"""Benchmarks on real scans. SFADA_BENCH_DATA is a directory that contains the LGG cohorts.

For the time to Dice 0.80, sfada and MONAI train on DU's FLAIR from in-memory arrays, and are scored on all
HT cases. sfada repeats the source training job from scratch with each of STEP_COUNTS until one reaches
TARGET_DICE. MONAI trains once, and stops at the first evaluation that reaches it.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.arrays import compute_mean_dice, load_cohort
from benchmarks.peers.process import start_peer
from benchmarks.support.timing import create_cost_row, create_gain_row
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model
from shared.learning.evaluation.metrics import compute_dice
from shared.learning.inference import segmenter
from shared.learning.source.pipeline import train_source

TARGET_DICE = 0.8
STEP_COUNTS = (200, 300, 450, 600, 900, 1500)
MONAI_INTERVAL_STEPS = 150
MONAI_TIMEOUT_FACTOR = 4  # MONAI stops at this multiple of sfada's time, making the ratio a lower bound


def run_benchmark() -> Iterator[dict]:
    if "SFADA_BENCH_DATA" not in os.environ:
        print("SFADA_BENCH_DATA is not set, so the benchmarks on real scans are skipped.")
        return
    data_directory = Path(os.environ["SFADA_BENCH_DATA"])
    directories = data_directory / "lgg-du-flair", data_directory / "lgg-ht-flair"
    source, target = map(load_cohort, directories)
    test_cases = target.train + target.test
    sfada_seconds, sfada_dice, model = _train_to_target_dice(source.train, test_cases)
    best_monai_dice = monai_seconds = 0.0
    with start_peer("monai_training", *directories, MONAI_INTERVAL_STEPS) as continue_training:
        while best_monai_dice < TARGET_DICE and monai_seconds < MONAI_TIMEOUT_FACTOR * sfada_seconds:
            monai_seconds, score = continue_training()
            best_monai_dice = max(best_monai_dice, score)
    yield create_cost_row("time-to-dice", sfada_seconds, monai_seconds)
    yield create_gain_row("dice-at-that-time", sfada_dice, best_monai_dice, "Dice")
    yield create_gain_row("bf16-against-fp32", _compute_precision_agreement(model, test_cases), 0.995, "Dice")


def _train_to_target_dice(train_cases: list[Case], test_cases: list[Case]) -> tuple[float, float, Model]:
    """Return the seconds, Dice and model of the first run that reaches TARGET_DICE, or of the last run."""
    for step_count in STEP_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            context, start_time = (
                RunContext(Path(directory), steps=step_count, device="cpu"),
                time.perf_counter(),
            )
            model = train_source(train_cases, 2, context).model
            elapsed_seconds, score = (
                time.perf_counter() - start_time,
                compute_mean_dice(model, test_cases, context),
            )
        print(f"{step_count} steps: Dice {score:.3f} in {elapsed_seconds:.0f} s", flush=True)
        if score >= TARGET_DICE:
            break
    return elapsed_seconds, score, model


def _compute_precision_agreement(model: Model, cases: list[Case]) -> float:
    """Return the mean Dice between the bf16 and fp32 predictions of `cases`."""
    segmenters = []
    for dtype in torch.bfloat16, torch.float32:
        with patch.object(segmenter, "get_compute_dtype", return_value=dtype):
            segmenters.append(segmenter.Segmenter(model, "cpu"))
    masks = (
        (predictor.predict_labels(case.load_image(), case.spacing) > 0 for predictor in segmenters)
        for case in cases
    )
    return float(np.mean([compute_dice(*pair) for pair in masks]))
