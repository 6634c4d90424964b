"""Scaling with 30, 1,057 (as in the paper) and 10,000 small cases. Each row's baseline is its limit.

The cases are copies of 100 phantoms of 48x48x8, each with independent noise. Through the REST API, each site
imports its pool, selects 20% and then 3% more, receives 20 simulated annotations, and adapts. Each stage has
only 20 steps, because training time is independent of the pool size and would dominate the measurement.
The time limit for a larger site is the previous site's time, scaled linearly with the case count.
"""

import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from statistics import quantiles

import numpy as np
import psutil

from benchmarks.support.prepared_site import merge_labels, start_target_with_model
from benchmarks.support.timing import create_cost_row, measure_median_seconds, measure_seconds
from sfada.client.site import SiteClient
from shared.imaging.files.nifti import write_nifti
from shared.imaging.ingest.readers import read_scan
from shared.service.schemas.jobs import ImportDirectory
from target_site.schemas import Adapt, Select
from tests.support.running_site import RunningSite, get_label_path, write_small_phantoms

POOL_SIZES = SMALL_POOL_SIZE, PAPER_POOL_SIZE, LARGE_POOL_SIZE = 30, 1057, 10_000
PHANTOM_COUNT, SUBMISSION_COUNT, STEP_COUNT = 100, 20, 20
CLIENT_COUNT, REPEAT_COUNT = 20, 20
MAX_MEMORY_GROWTH = 1.25
PIXEL_MM = 4.0  # close to the cases' 5 mm spacing, so that network time does not dominate


def run_benchmark() -> list[dict]:
    rows, costs = [], {}
    for case_count in POOL_SIZES:
        with start_target_with_model(pixel_mm=PIXEL_MM) as (target, directory):
            phantom_directory = write_pool(target.root / "pool", case_count, directory)
            with _record_memory_usage(target) as samples:
                costs[case_count] = _measure_workflow(target, phantom_directory)
            costs[case_count]["memory"] = max(samples)
            print(
                f"{case_count} cases:",
                {name: round(cost, 2) for name, cost in costs[case_count].items()},
                flush=True,
            )
            if case_count == LARGE_POOL_SIZE:
                rows += _measure_cli_commands(target) + measure_list_latency(target)
    rows += [
        create_cost_row(f"select-again-{PAPER_POOL_SIZE}", costs[PAPER_POOL_SIZE]["select-again"], 2.0),
        create_cost_row(f"peak-memory-{LARGE_POOL_SIZE}", costs[LARGE_POOL_SIZE]["memory"], 3.0, "GB"),
    ]
    for small, large in pairwise(POOL_SIZES):
        growth = dict.fromkeys(("import", "select", "adapt"), large / small) | {"memory": MAX_MEMORY_GROWTH}
        for name, factor in growth.items():
            measured, limit = costs[large][name], costs[small][name] * factor
            rows.append(
                create_cost_row(
                    f"{name}-{large}-against-{small}", measured, limit, "GB" if name == "memory" else "s"
                )
            )
    return rows


def write_pool(pool_directory: Path, case_count: int, scratch_directory: Path) -> Path:
    """Write `case_count` images named PHANTOM~INDEX to `pool_directory`, and return the phantom directory."""
    phantom_directory = write_small_phantoms(
        scratch_directory / "phantoms", "target", min(case_count, PHANTOM_COUNT)
    )
    merge_labels(phantom_directory)
    scans = [
        (file.name.partition(".")[0], read_scan(file)) for file in sorted(phantom_directory.glob("images/*"))
    ]
    rng = np.random.default_rng(0)
    pool_directory.mkdir()
    for index in range(case_count):
        name, scan = scans[index % len(scans)]
        voxels = scan.voxels + rng.integers(0, 50, scan.voxels.shape, dtype=np.int16)
        (pool_directory / f"{name}~{index}.nii.gz").write_bytes(
            write_nifti(voxels, scan.grid, "", "", compress=True)
        )
    return phantom_directory


def _measure_workflow(target: RunningSite, phantom_directory: Path) -> dict[str, float]:
    costs = {
        "import": measure_seconds(lambda: target.run_job(ImportDirectory(folder="pool"))),
        "select": measure_seconds(lambda: target.run_job(Select(share=0.2))),
        "select-again": measure_seconds(lambda: target.run_job(Select(share=0.03))),
    }
    items = list(target.admin.list_queue_items())
    # The last item's draft is the least likely to be precomputed.
    costs["draft-out-of-turn"] = measure_seconds(
        lambda: target.admin.download_draft(items[-1].id, phantom_directory)
    )
    for item in items[:SUBMISSION_COUNT]:
        target.admin.submit_contour(
            item.id, get_label_path(phantom_directory, item.case_name.partition("~")[0])
        )
    return costs | {"adapt": measure_seconds(lambda: target.run_job(Adapt(steps=STEP_COUNT)))}


@contextmanager
def _record_memory_usage(target: RunningSite) -> Iterator[list[float]]:
    """Yield a list that receives the site's total proportional set size, in GB, every 0.5 s."""
    server, samples, stop_event = psutil.Process(target.site.processes[-1].pid), [], threading.Event()

    def sample_memory() -> None:
        while not stop_event.wait(0.5):
            processes = server, *server.children(recursive=True)
            samples.append(sum(process.memory_full_info().pss for process in processes) / 1e9)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(sample_memory)
        try:
            yield samples
        finally:
            stop_event.set()
        future.result()


def _measure_cli_commands(target: RunningSite) -> list[dict]:
    for job in target.admin.list_jobs():
        if not job.is_finished:
            target.admin.cancel_job(job.id)  # draft jobs would run for several more minutes
    client = "target", "--url", target.site.url, "--token", target.site.token
    return [
        create_cost_row("help", _measure_command("--help"), 0.4),
        create_cost_row("client-command", _measure_command(*client, "jobs"), 0.4),
    ]


def _measure_command(*arguments: str) -> float:
    command = [sys.executable, "-m", "sfada", *arguments]
    return measure_median_seconds(lambda: subprocess.run(command, check=True, capture_output=True), 7)


def measure_list_latency(target: RunningSite) -> list[dict]:
    """Measure the p95 latency of API lists and HTML pages under CLIENT_COUNT clients during training."""
    job = target.admin.start_job(Adapt(steps=100_000))
    while (job := target.admin.get_job(job.id)).loss is None:
        assert not job.is_finished, job.error
        time.sleep(0.1)
    api_paths = ["/queue?limit=25", "/cases?limit=25", f"/jobs/{job.id}"]
    page_urls = [f"{target.site.url}{path}" for path in ("/worklist?limit=25", *api_paths[1:])]
    rows = [
        create_cost_row("lists-p95", _measure_p95_seconds(target, api_paths), 0.1),
        create_cost_row("pages-p95", _measure_p95_seconds(target, page_urls), 0.1),
    ]
    target.admin.cancel_job(job.id)
    return rows


def _measure_p95_seconds(target: RunningSite, paths: list[str]) -> float:
    def measure_requests(client: SiteClient) -> list[float]:
        with client:
            return [measure_seconds(partial(client.request, "GET", path)) for path in paths * REPEAT_COUNT]

    clients = [target.create_client(f"reader {index}", "viewer") for index in range(CLIENT_COUNT)]
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        return quantiles(chain.from_iterable(executor.map(measure_requests, clients)), n=20)[-1]
