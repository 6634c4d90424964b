"""Timers and the result rows of bench.json. A ratio above 1 means that sfada outperforms the baseline."""

import math
import time
from collections.abc import Callable
from statistics import median


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall-clock duration of one call to `function`."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """Return the median duration of `repeat_count` calls to `function`, after one warm-up call."""
    function()
    return median(measure_seconds(function) for _ in range(repeat_count))


def create_cost_row(name: str, value: float, baseline: float, unit: str = "s") -> dict:
    """Return a result row for a metric where lower is better."""
    return {
        "name": name,
        "ours": value,
        "baseline": baseline,
        "unit": unit,
        "ratio": baseline / value if value else math.inf,
    }


def create_gain_row(name: str, value: float, baseline: float, unit: str) -> dict:
    """Return a result row for a metric where higher is better."""
    return create_cost_row(name, value, baseline, unit) | {
        "ratio": value / baseline if baseline else math.inf
    }


def print_row(row: dict) -> None:
    print("{name}: {ours:.4g} against {baseline:.4g} {unit}, ratio {ratio:.2f}".format(**row), flush=True)
