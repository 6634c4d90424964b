"""The adapt job on 20 phantoms of 512x512x60, through the REST API. Each row's baseline is its limit.

The model was trained on the same kind of phantom, so the shift is small and the job has one round.
"""

from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.support.prepared_site import merge_labels, start_target_with_model
from benchmarks.support.timing import create_cost_row, measure_seconds
from sfada.demo.phantoms import write_phantoms
from shared.service.schemas.jobs import ImportDirectory
from target_site.schemas import Adapt, Select
from tests.support.running_site import RunningSite, submit_simulated_annotations

CASE_COUNT, SIZE, SLICE_COUNT = 20, 512, 60
PIXEL_MM, BUDGET = 2.0, 0.05
DEFAULT_STEPS = None
MAX_OVERHEAD_CPU_SECONDS, MAX_JOB_SECONDS = 32.0, 13.0


def run_benchmark() -> Iterator[dict]:
    with start_target_with_model(PIXEL_MM) as (target, _):
        _annotate_pool(target, target.root / "pool")
        start_seconds = _get_cpu_seconds(target)
        target.run_job(Adapt(steps=1))
        cpu_seconds = _get_cpu_seconds(target) - start_seconds
        yield create_cost_row("adapt-without-training", cpu_seconds, MAX_OVERHEAD_CPU_SECONDS, "CPU s")
        seconds = measure_seconds(lambda: target.run_job(Adapt(steps=DEFAULT_STEPS)))
        yield create_cost_row("adapt-small-shift", seconds, MAX_JOB_SECONDS)


def _annotate_pool(target: RunningSite, directory: Path) -> None:
    write_phantoms(directory, "target", CASE_COUNT, 0, 1, SIZE, SLICE_COUNT)
    merge_labels(directory)
    target.run_job(ImportDirectory(folder=f"{directory.name}/images"))
    target.run_job(Select(share=BUDGET))
    target.wait_for_jobs()
    submit_simulated_annotations(target.admin, directory)


def _get_cpu_seconds(target: RunningSite) -> float:
    """Return the user and system time of the site's processes."""
    server = psutil.Process(target.site.processes[-1].pid)
    return sum(sum(process.cpu_times()[:2]) for process in (server, *server.children(recursive=True)))
