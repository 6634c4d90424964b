"""`evaluate`, `inspect` and `study` on 2D images, which have no spacing."""

import shutil

import numpy as np
import pytest
from medpy.metric.binary import asd, hd95
from PIL import Image

from sfada.demo.report import write_report
from sfada.evaluation.inspection import inspect_path
from sfada.evaluation.label_summary import summarise_labels
from sfada.evaluation.scores import evaluate_paths
from sfada.study.runner import Study, run_study
from shared.core.errors import InvalidInputError
from shared.imaging.ingest.datasets import read_dataset
from shared.learning.config.context import RunContext
from tests.support.colour_images import HEIGHT, WIDTH, read_png, write_colour_dataset
from tests.support.study_samples import read_csv_rows


@pytest.fixture
def mask_path(tmp_path):
    return next((write_colour_dataset(tmp_path / "data", 1) / "labels").iterdir())


def test_distances_are_between_2d_outlines_and_there_is_no_volume(mask_path, tmp_path):
    truth = read_png(mask_path) > 0
    prediction = np.roll(truth, 2, axis=1)
    Image.fromarray(prediction).save(tmp_path / mask_path.name)
    [score] = evaluate_paths(tmp_path / mask_path.name, tmp_path / "data").cases
    assert (score.hd95_mm, score.asd_mm) == pytest.approx((hd95(prediction, truth), asd(prediction, truth)))
    assert (score.detected_lesion_count, score.truth_ml, score.predicted_ml) == (1, None, None)
    assert "ml" not in summarise_labels([score])[0].describe_detection()


def test_prediction_of_another_size_is_refused(mask_path, tmp_path):
    Image.fromarray(read_png(mask_path)[:30]).save(tmp_path / "prediction.png")
    with pytest.raises(InvalidInputError, match="56 x 30 pixels"):
        evaluate_paths(tmp_path / "prediction.png", mask_path)


def test_inspection_has_pixel_counts_and_no_geometry(mask_path, tmp_path):
    for path, label in (tmp_path / "data", "polyp"), (mask_path, "tumour"):
        inspection = inspect_path(path)
        assert (inspection.size, inspection.spacing) == ((WIDTH, HEIGHT, 1), None)
        assert inspection.label_pixel_counts == {label: read_png(mask_path).sum()}
        assert not inspection.label_volumes_ml and inspection.structures[0].volume_ml is None


def test_study_reports_pixels(tmp_path):
    source = write_colour_dataset(tmp_path / "source", 6)
    target = write_colour_dataset(tmp_path / "target", 4, 2, seed=1)
    context = RunContext(tmp_path / "cache", steps=1, device="cpu", network="light")
    run_study(Study(source, target, ["ugtst-stage1", "upl"], [0.5], 1, 1, tmp_path / "out", context), print)
    tables = (tmp_path / "out" / "tables.md").read_text()
    assert "HD95, px" in tables and ", mm" not in tables and ", ml" not in tables
    assert [row["truth_ml"] for row in read_csv_rows(tmp_path / "out" / "results.csv")] == [""] * 4


def test_demo_report_has_pixels_and_overlays(tmp_path):
    directory = write_colour_dataset(tmp_path / "data", 1)
    for model in "source", "adapted":
        shutil.copytree(directory / "labels", tmp_path / "predictions" / model)
    scores = evaluate_paths(tmp_path / "predictions" / "source", directory)
    summary = {
        "dice": {"source": 1, "adapted": 1},
        "seconds": dict.fromkeys(["train", "select", "adapt", "total"], 1),
        **dict.fromkeys(["annotated_slices", "pool_slices", "min_patients_per_reference"], 5),
        "verdict": "passed",
    }
    points = np.zeros((1, 2))
    write_report(
        tmp_path, summary, read_dataset(directory), scores, scores, points, points, [None], False, []
    )
    page = (tmp_path / "report.html").read_text()
    assert "HD95, px" in page and ", ml" not in page and page.count("data:image/png") == 2
