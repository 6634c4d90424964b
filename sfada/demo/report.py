"""The demo's report, as one self-contained HTML file."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import ArrayLike

from sfada.evaluation.label_summary import summarise_labels
from sfada.evaluation.scores import Evaluation, get_length_unit
from sfada.evaluation.scoring_options import DEFAULT_SCORING
from shared.imaging.ingest.alignment import rasterise_contours
from shared.imaging.ingest.channels.dataset_scans import read_case_scan
from shared.imaging.ingest.datasets import Dataset, DatasetCase
from shared.imaging.ingest.label_inference import infer_file_labels
from shared.imaging.ingest.readers import read_contours
from shared.imaging.model.formats import get_suffix, resolve_format
from shared.imaging.model.labels import Label
from shared.imaging.model.regions import Mask
from shared.imaging.model.scan import Scan
from shared.plotting import render_embedding_png, render_overlay_png

MAX_OVERLAYS = 12


@dataclass(frozen=True)
class Overlay:
    case: str
    slice: int
    slice_count: int
    png: bytes


def write_report(
    output_directory: Path,
    summary: Mapping[str, Any],
    target: Dataset,
    source_scores: Evaluation,
    adapted_scores: Evaluation,
    points: ArrayLike,
    references: ArrayLike,
    reasons: Sequence[str | None],
    synthetic: bool,
    notes: Sequence[str],
) -> None:
    """Write `report.html` to `output_directory`, with contours from its `predictions` subdirectory.

    `summary` is the content of `report.json`. `points` and `references` have shape (n, 2), and `reasons`
    has each point's selection reason, or None if the slice was not selected.
    """
    adapted_by_key = {(score.case, score.label): score for score in adapted_scores.cases}
    scored_case_names = {score.case for score in source_scores.cases}
    overlay_cases = [case for case in target.cases if case.name in scored_case_names][:MAX_OVERLAYS]
    unit = get_length_unit(source_scores.cases)
    environment = Environment(loader=PackageLoader("sfada.demo"), autoescape=True, undefined=StrictUndefined)
    environment.filters["data_uri"] = lambda png: f"data:image/png;base64,{b64encode(png).decode()}"
    page = environment.get_template("report.html").render(
        summary=summary,
        source=source_scores,
        adapted=adapted_scores,
        pairs=[(score, adapted_by_key[score.case, score.label]) for score in source_scores.cases],
        label_summaries={
            "Source": summarise_labels(source_scores.cases),
            "Adapted": summarise_labels(adapted_scores.cases),
        },
        unit=unit,
        thresholds=DEFAULT_SCORING.describe_thresholds(unit),
        overlays=[
            draw_overlay(case, target.labels, output_directory / "predictions") for case in overlay_cases
        ],
        embedding=render_embedding_png(points, references, reasons),
        synthetic=synthetic,
        notes=list(dict.fromkeys([*notes, *source_scores.notes, *adapted_scores.notes])),
    )
    (output_directory / "report.html").write_text(page.lstrip(), encoding="utf-8")


def draw_overlay(case: DatasetCase, labels: Sequence[Label], prediction_directory: Path) -> Overlay:
    """Render the contours on the slice with the largest true area, or predicted area if there is no truth."""
    scan = read_case_scan(case)
    suffix = get_suffix(resolve_format("auto", scan.grid.has_spacing))
    truth, source, adapted = (
        _load_foreground_stack(path, scan, labels)
        for path in (
            case.label,
            *(prediction_directory / model / f"{case.name}{suffix}" for model in ("source", "adapted")),
        )
    )
    areas = (truth if truth.any() else source | adapted).sum(axis=(1, 2))
    index = int(areas.argmax()) if areas.any() else len(areas) // 2
    contours = {"Truth": truth[index], "Source": source[index], "Adapted": adapted[index]}
    png = render_overlay_png(scan.get_display_slice(index), contours, scan.grid.stack_spacing[1:])
    return Overlay(case.name, index, len(areas), png)


def _load_foreground_stack(path: Path | None, scan: Scan, labels: Sequence[Label]) -> Mask:
    if path is None or not path.exists():
        return np.zeros(scan.grid.stack_shape, bool)
    contours = read_contours(path)
    return scan.grid.to_stack(
        rasterise_contours(contours, scan, labels or infer_file_labels(contours)).classes > 0
    )
