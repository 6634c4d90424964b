"""An evaluation's printable report and CSV file."""

import base64
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from jinja2 import Environment

from shared.core.csv_output import format_csv
from shared.learning.data.lesions import MIN_LESION_ML
from shared.learning.evaluation.label_score import LabelScore
from shared.service import audit
from shared.service.cases.downloads import Download
from shared.service.integrity import find_integrity_error
from target_site.quality.evaluations import describe_evaluation, load_evaluation
from target_site.site import TargetSite
from target_site.stored_files import get_overlay_files
from target_site.tables import EvaluatedCase, Overlay

CSV_COLUMNS = (
    "model",
    "case_id",
    "case",
    "patient",
    "scanner",
    "label",
    *(field.name for field in fields(LabelScore)),
)


@dataclass(frozen=True)
class ReportFigure:
    """An overlay of one of the worst cases."""

    case_name: str
    overlay: Overlay
    dice: float
    data_url: str | None  # None if the stored image is damaged


def load_report_context(site: TargetSite, actor: str, evaluation_id: str) -> dict[str, Any]:
    """Return the variables of the report's template, and audit the access to each case that it shows."""
    evaluation, rows = load_evaluation(site, evaluation_id)
    _record_export(site, actor, evaluation_id, "report", [row for row in rows if row.overlays])
    figures = [figure for row in rows for figure in _load_figures(site, row)]
    return {
        "evaluation": describe_evaluation(evaluation, rows),
        "scored_rows": [row for row in rows if not row.left_out],
        "figures": sorted(figures, key=lambda figure: figure.dice),
        "has_spacing": all(row.case.grid.has_spacing for row in rows),
        "min_lesion_ml": MIN_LESION_ML,
    }


def export_report(site: TargetSite, actor: str, evaluation_id: str, templates: Environment) -> Download:
    """Return the report as one HTML file that needs no other resource."""
    context = load_report_context(site, actor, evaluation_id)
    html = templates.get_template("evaluation_report.html").render(context)
    return Download(f"{evaluation_id}-report.html", html.encode())


def export_scores(site: TargetSite, actor: str, evaluation_id: str) -> Download:
    """Return a CSV file with one row per case, model and label, and audit the export."""
    _, rows = load_evaluation(site, evaluation_id)
    _record_export(site, actor, evaluation_id, "csv", [])
    records = (
        {
            "model": model_id,
            "case_id": row.case_id,
            "case": row.case.name,
            "patient": row.case.patient,
            "scanner": row.case.scanner,
            "label": label,
            **asdict(score),
        }
        for row in rows
        for model_id, label_scores in row.scores.items()
        for label, score in label_scores.items()
    )
    # Without a byte order mark, Excel decodes the file in the system's code page.
    return Download(f"{evaluation_id}-scores.csv", format_csv(CSV_COLUMNS, records).encode("utf-8-sig"))


def _load_figures(site: TargetSite, row: EvaluatedCase) -> list[ReportFigure]:
    return [
        ReportFigure(
            row.case.name,
            overlay,
            row.scores[overlay.model_id][overlay.label].dice,
            None
            if find_integrity_error(site, file)
            else f"data:image/png;base64,{base64.b64encode(file.path.read_bytes()).decode()}",
        )
        for overlay, file in zip(row.overlays, get_overlay_files(site, row), strict=True)
    ]


def _record_export(
    site: TargetSite, actor: str, evaluation_id: str, format_name: str, shown_rows: Sequence[EvaluatedCase]
) -> None:
    audit.record_access(site, actor, "exported evaluation", evaluation_id, format_name)
    for row in shown_rows:
        audit.record_access(site, actor, "viewed image", row.case_id, evaluation_id)
