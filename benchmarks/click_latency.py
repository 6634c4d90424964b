"""The 95th percentile of a click's latency over HTTP, on an idle site and while a job trains."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks.editor import start_target_with_queue
from benchmarks.support.timing import create_cost_row, measure_seconds, print_row
from shared.imaging.ingest.datasets import read_dataset
from shared.imaging.ingest.readers import read_scan
from shared.learning.config.cases import Labels
from shared.service.editor import rle
from target_site.schemas import Adapt
from tests.support.running_site import RunningSite, submit_simulated_annotations
from tests.support.system.processes import wait_until

IDLE_LIMIT_MS, TRAINING_LIMIT_MS = 100, 300
MAX_JOB_STEPS = 100_000


def iter_click_prompts(truth: Labels) -> Iterator[dict]:
    """Yield clicks on each lesion slice: a positive one with no contour, then a negative one on the truth."""
    generator = np.random.default_rng(0)
    for index in cycle(np.flatnonzero(truth.any(axis=(1, 2))).tolist()):
        for is_positive in True, False:
            row, column = generator.choice(np.argwhere(truth[index])).tolist()
            yield {
                "slice_index": index,
                "label": int(truth[index, row, column]),
                "runs": rle.encode_slice(np.zeros_like(truth[index]) if is_positive else truth[index]),
                "clicks": [{"row": row, "column": column, "is_positive": is_positive}],
            }


def measure_p95_milliseconds(target: RunningSite, case_id: str, prompts: list[dict]) -> float:
    send_click = partial(target.admin.request, "POST", f"/cases/{case_id}/prompts/click")
    durations = [measure_seconds(partial(send_click, json=prompt)) for prompt in prompts]
    return 1000 * float(np.percentile(durations, 95))


def run_benchmark(
    side: int = 512, slice_count: int = 20, click_count: int = 200, step_count: int = 300
) -> Iterator[dict]:
    """Yield both rows. The model is trained, because its output decides how often a click zooms."""
    with (
        tempfile.TemporaryDirectory() as directory,
        start_target_with_queue(Path(directory), [(side, slice_count)], step_count) as target,
    ):
        (case,) = target.admin.list_cases()
        label_scan = read_scan(read_dataset(target.root / str(side)).cases[0].label)
        prompts = list(islice(iter_click_prompts(label_scan.grid.to_stack(label_scan.voxels)), click_count))
        target.admin.request("POST", f"/cases/{case.id}/prompts/preload")
        milliseconds = measure_p95_milliseconds(target, case.id, prompts)
        yield create_cost_row(f"click-p95-{side}x{side}-idle", milliseconds, IDLE_LIMIT_MS, "ms")

        submit_simulated_annotations(target.admin, target.root / str(side))
        job_id = target.admin.start_job(Adapt(steps=MAX_JOB_STEPS)).id
        wait_until(lambda: (job := target.admin.get_job(job_id)).loss is not None or job.is_finished)
        milliseconds = measure_p95_milliseconds(target, case.id, prompts)
        if (job := target.admin.get_job(job_id)).is_finished:
            raise RuntimeError(f"The training job was {job.state} before the last click: {job.error}")
        yield create_cost_row(f"click-p95-{side}x{side}-training", milliseconds, TRAINING_LIMIT_MS, "ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    for name in "side", "slice-count", "click-count", "step-count":
        parser.add_argument(f"--{name}", type=int)
    for row in run_benchmark(**vars(parser.parse_args())):
        print_row(row)


if __name__ == "__main__":
    main()
