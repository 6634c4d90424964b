"""Peak memory to predict one phantom at 1 mm and export it as a SEG, with 31 labels against one.

The 31 labels share the one-label model's probability equally, so each is possible on every lesion voxel.
"""

import math
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.support.prepared_site import build_trained_release
from benchmarks.support.timing import create_cost_row
from sfada.demo.phantoms import write_phantoms
from shared.imaging.ingest.readers import read_scan
from shared.imaging.model.labels import Label
from shared.imaging.writers import write_contours
from shared.learning.config.plan import MAX_CLASSES, Model
from shared.learning.inference.segmenter import Segmenter
from tests.support.imaging.builders import make_series

SIZE, SLICE_COUNT, PIXEL_MM = 512, 60, 1.0


def run_benchmark() -> Iterator[dict]:
    model, *_ = build_trained_release(PIXEL_MM)
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor,
    ):
        write_phantoms(Path(name, "phantom"), "target", 1, 0, 1, SIZE, SLICE_COUNT)
        (file,) = Path(name, "phantom", "images").iterdir()
        series_directory = Path(name, "series")
        make_series(read_scan(file).grid).write(series_directory)
        for function, row_name in (_measure_prediction, "prediction"), (_measure_export, "seg-export"):
            gigabytes = (
                executor.submit(function, _split_label(model, count), file, series_directory).result()
                for count in (MAX_CLASSES - 1, 1)
            )
            yield create_cost_row(f"{row_name}-memory-31-labels", *gigabytes, "GB")


def _split_label(model: Model, label_count: int) -> Model:
    weight, bias = (model.weights[f"head.{name}"][[0] + [1] * label_count] for name in ("weight", "bias"))
    bias[1:] -= math.log(label_count)
    return Model(
        replace(model.plan, classes=label_count + 1),
        model.weights | {"head.weight": weight, "head.bias": bias},
    )


def _measure_prediction(model: Model, file: Path, _: Path) -> float:
    scan = read_scan(file)
    Segmenter(model, "cpu").predict_with_candidates(scan.grid.to_stack(scan.voxels), scan.grid.stack_spacing)
    return _get_peak_gigabytes()


def _measure_export(model: Model, file: Path, series_directory: Path) -> float:
    """Export the phantom's lesions, with their voxels assigned to the labels in turn."""
    labels = [Label(f"label {value}", value) for value in range(1, model.plan.classes)]
    classes = read_scan(file.parents[1] / "labels" / file.name).voxels.astype(np.uint8)
    classes[classes > 0] = np.arange(np.count_nonzero(classes)) % len(labels) + 1
    write_contours(classes, read_scan(series_directory), labels, "seg", "phantom")
    return _get_peak_gigabytes()


def _get_peak_gigabytes() -> float:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e9
