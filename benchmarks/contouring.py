"""File-to-file segmentation of one case at 1 mm: through sfada's REST API, and with MONAI in one process.

sfada uploads the image, runs a predict job and downloads the mask. MONAI loads, resamples, runs a 2D U-Net of
the same widths (bf16, channels-last, one pass per slice), inverts the transforms and saves. Its weights are
untrained, which does not affect its time because it has no connected-component post-processing.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

from benchmarks.network import count_gflop
from benchmarks.peers.process import start_peer
from benchmarks.support.prepared_site import build_trained_release, start_target_with_model
from benchmarks.support.timing import create_cost_row, measure_median_seconds, measure_seconds
from sfada.demo.phantoms import write_phantoms
from shared.imaging.ingest.readers import read_scan
from shared.learning.config.device import get_compute_dtype
from shared.learning.config.plan import Model
from shared.learning.inference.segmenter import Segmenter
from target_site.schemas import Predict
from tests.support.running_site import RunningSite

PIXEL_MM = 1.0
REPEAT_COUNTS = {(256, 20): 5, (512, 40): 5, (512, 200): 3}


def run_benchmark() -> Iterator[dict]:
    with (
        start_target_with_model(PIXEL_MM) as (target, directory),
        start_peer("monai_contouring", directory) as measure_monai,
    ):
        for (size, slices), repeat_count in REPEAT_COUNTS.items():
            name = f"{size}x{size}x{slices}"
            write_phantoms(
                directory / name, "target", train=repeat_count + 1, test=0, seed=1, size=size, slices=slices
            )
            files = sorted((directory / name / "images").iterdir())
            # The first case is a warm-up.
            _, *durations = (_measure_case(target, measure_monai, file, directory) for file in files)
            upload_seconds, predict_seconds, monai_seconds = map(median, zip(*durations, strict=True))
            yield create_cost_row(f"contouring-{name}", upload_seconds + predict_seconds, monai_seconds)
            yield create_cost_row(f"contouring-{name}-without-upload", predict_seconds, monai_seconds)
            _profile_prediction(build_trained_release(PIXEL_MM)[0], measure_monai, files[-1])


def _measure_case(
    target: RunningSite, measure_monai: Callable, file: Path, directory: Path
) -> tuple[float, float, float]:
    """Return the seconds of sfada's upload, sfada's prediction and download, and the MONAI pipeline."""
    start_time = time.perf_counter()
    case_id = target.admin.upload_cases(file).cases[0].id
    upload_seconds = time.perf_counter() - start_time

    def predict_and_download() -> None:
        prediction_id = target.run_job(Predict(cases=[case_id]))["predictions"][case_id]
        target.admin.download_prediction(prediction_id, directory)

    return (
        upload_seconds,
        measure_seconds(predict_and_download),
        measure_monai("seconds", str(file)),
    )


def _profile_prediction(model: Model, measure_monai: Callable, file: Path) -> None:
    """Print the network's share of the prediction time, and its lower bound at the CPU's matmul rate."""
    scan, segmenter = read_scan(file), Segmenter(model, "cpu")
    predict = partial(segmenter.predict_labels, scan.grid.to_stack(scan.voxels), scan.grid.stack_spacing)
    total_seconds = measure_median_seconds(predict, 2)
    with patch.object(segmenter, "forward", wraps=segmenter.forward) as forward:
        predict()
    forward_batches = [call.args[0] for call in forward.call_args_list]
    network_seconds = measure_median_seconds(
        lambda: [segmenter.forward(images) for images in forward_batches], 2
    )
    sfada_gflop, monai_gflop = count_gflop(predict), measure_monai("gflop", str(file))
    matrix = torch.randn(2048, 2048).to(get_compute_dtype(torch.device("cpu")))
    peak_gflop_rate = count_gflop(lambda: matrix @ matrix) / measure_median_seconds(
        lambda: matrix @ matrix, 9
    )
    print(
        f"Prediction takes {1000 * total_seconds:.0f} ms, including {1000 * network_seconds:.0f} ms for "
        f"{sum(map(len, forward_batches))} forward passes. They use {sfada_gflop:.0f} GFLOP "
        f"(MONAI: {monai_gflop:.0f}), or {1000 * sfada_gflop / peak_gflop_rate:.0f} ms "
        f"at the matmul rate of {peak_gflop_rate:.0f} GFLOP/s."
    )
