"""Each benchmark runs at a tiny size and returns its rows. The timings themselves are not checked."""

import importlib
import math

import pytest

from benchmarks import click_latency, clicks, editor, gpu
from benchmarks.arrays import load_cohort
from benchmarks.support import prepared_site
from shared.learning.config.context import RunContext
from tests.support.imaging.builders import make_grid
from tests.support.running_site import write_small_phantoms

pytestmark = pytest.mark.system

TINY_NETWORK = {"network.SLICE_COUNT": 2, "network.STEP_COUNTS": {"cpu": 3}, "network.WARM_UP_STEPS": 1}
BENCHMARKS = {
    "network": (TINY_NETWORK, "train-step"),
    "without_bf16": (TINY_NETWORK, "inference-without-bf16"),
    "surface_metrics": ({"SHAPE": (32, 64, 64), "SPACING": (4.0, 3.8, 3.8)}, "surface-metrics"),
    "dicom_import": ({"REPEAT_COUNT": 1, "GRID": make_grid((16, 16, 4), (1, 1, 1))}, "dicom-upload"),
    "contouring": ({"REPEAT_COUNTS": {(48, 8): 1}}, "contouring-48x48x8"),
    "routing": ({"SIZE": 48, "SLICE_COUNT": 8, "CT_SLICE_COUNT": 20, "REPEAT_COUNT": 1}, "routing-48x48x8"),
    "adapt_job": (
        {"CASE_COUNT": 3, "SIZE": 48, "SLICE_COUNT": 8, "BUDGET": 0.5, "DEFAULT_STEPS": 1},
        "adapt-small-shift",
    ),
    "label_memory": ({"SIZE": 48, "SLICE_COUNT": 8}, "seg-export-memory-31-labels"),
    "accuracy": (
        {"STEP_COUNTS": (1,), "MONAI_INTERVAL_STEPS": 1, "MONAI_TIMEOUT_FACTOR": 1e-6},
        "time-to-dice",
    ),
    "pool": (
        {
            "POOL_SIZES": (6, 7),
            "PAPER_POOL_SIZE": 6,
            "LARGE_POOL_SIZE": 7,
            "STEP_COUNT": 1,
            "CLIENT_COUNT": 1,
            "REPEAT_COUNT": 1,
        },
        "lists-p95",
    ),
}


def assert_valid_rows(rows, expected_name):
    assert expected_name in [row["name"] for row in rows]
    assert all(math.isfinite(row["ours"]) and math.isfinite(row["baseline"]) for row in rows)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_returns_its_rows(name, monkeypatch, tmp_path):
    constants, expected_name = BENCHMARKS[name]
    monkeypatch.setattr(prepared_site, "STEP_COUNT", 20)
    for constant, value in constants.items():
        monkeypatch.setattr(f"benchmarks.{constant if '.' in constant else f'{name}.{constant}'}", value)
    if name == "accuracy":
        write_small_phantoms(tmp_path / "lgg-du-flair", "source", 6)
        write_small_phantoms(tmp_path / "lgg-ht-flair", "target", 1)
        monkeypatch.setenv("SFADA_BENCH_DATA", str(tmp_path))
    assert_valid_rows(list(importlib.import_module(f"benchmarks.{name}").run_benchmark()), expected_name)


def test_click_latency_benchmark_returns_its_rows():
    rows = list(click_latency.run_benchmark(side=48, slice_count=8, click_count=2, step_count=2))
    assert_valid_rows(rows, "click-p95-48x48-training")


def test_editor_benchmark_prints_its_timings(capsys):
    editor.main(["--side", "48", "--slices", "8", "--repeats", "1", "--steps", "2"])
    assert "48x48x8, first slice" in capsys.readouterr().out


@pytest.fixture
def phantom_pair(tmp_path):
    return [write_small_phantoms(tmp_path / scanner, scanner, 6, test=1) for scanner in ("source", "target")]


def test_gpu_adaptation_benchmark_runs_on_a_cpu(phantom_pair, tmp_path):
    context = RunContext(tmp_path / "cache", steps=2, device="cpu")
    rows = list(gpu.measure_adaptation(*map(load_cohort, phantom_pair), context))
    assert_valid_rows(rows, "adapt-against-target")


def test_click_accuracy_benchmark_scores_structures(phantom_pair, tmp_path):
    results = clicks.run_pair(*phantom_pair, tmp_path / "cache", steps=2, slice_count=2, sam_slices=0)
    assert results["sfada"]["structure_count"] >= 2
