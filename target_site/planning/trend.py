"""The trend of predictions against approved contours, for the API, the page and Prometheus."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from statistics import fmean
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily as Gauge
from pydantic import Field
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from shared.core.base_models import RequestModel, ResponseModel
from shared.learning.evaluation.label_score import LabelScore
from shared.service.cases.tasks import match_task
from shared.service.schemas.cases import TaskReference
from shared.service.site import Site
from shared.service.storage.database import get_row
from shared.service.storage.tables import Annotation, CaseRow, TaskRow, get_utc_now
from target_site.tables import Agreement

METRIC_WINDOW_DAYS = 30
MAX_METRIC_SCANNER_COUNT = 10
_GAUGES = {
    "case_count": ("cases", "Cases with an approved contour"),
    "dice": ("dice", "Mean Dice of prediction and approved contour"),
    "surface_dice": ("surface_dice", "Mean surface Dice of prediction and approved contour"),
    "added_path_mm": ("added_path_mm", "Mean length of outline that clinicians added"),
    "lesion_count": ("lesions", "Approved lesions"),
    "detected_lesion_count": ("detected_lesions", "Approved lesions that the prediction overlaps"),
    "false_positive_count": ("false_positives", "Predicted lesions that overlap no approved one"),
}


class TrendFilter(RequestModel):
    task: TaskReference = None
    months: int = Field(24, ge=1, le=240, description="The number of calendar months, up to the current one")


class AgreementSummary(ResponseModel):
    """The agreement of several cases for one label. Scores are means over the cases, and counts are sums."""

    case_count: int
    dice: float
    min_dice: float
    surface_dice: float
    added_path_mm: float
    lesion_count: int
    detected_lesion_count: int
    false_positive_count: int


class TrendPoint(AgreementSummary):
    """The agreement for one month, task, scanner and label."""

    month: str = Field(description="When the predictions were made, as YYYY-MM in UTC")
    task: str
    scanner: str | None
    label: str
    min_dice_case_id: str


class AgreementInfo(ResponseModel):
    """The agreement between a prediction and the approved structure set that corrected it."""

    annotation_id: str
    prediction_id: str
    model_id: str
    received: datetime
    ct_series_uid: str | None = Field(description="The planning CT that it was approved and scored on")
    scores: dict[str, LabelScore] = Field(description="By label name")


class _ScoredLabel(NamedTuple):
    month: str
    task: str
    scanner: str | None
    label: str
    case_id: str
    score: LabelScore


def list_agreements(site: Site, case_id: str) -> list[AgreementInfo]:
    """Return the agreement of each approved structure set of a case, oldest first."""
    with site.db.read() as session:
        get_row(session, CaseRow, case_id)
        rows = session.scalars(select(Agreement).filter_by(case_id=case_id).order_by(Agreement.received))
        return [AgreementInfo.model_validate(row) for row in rows]


def compute_trend(site: Site, filters: TrendFilter) -> list[TrendPoint]:
    """Aggregate the agreements by month, task, scanner and label, with the newest month first."""
    now = get_utc_now()
    year, month_index = divmod(12 * now.year + now.month - filters.months, 12)
    is_recent = Agreement.predicted >= datetime(year, month_index + 1, 1, tzinfo=UTC)
    groups = defaultdict[tuple[str, str, str | None, str], list[_ScoredLabel]](list)
    with site.db.read() as session:
        for item in _load_scores(session, is_recent & match_task(session, CaseRow.task_id, filters.task)):
            groups[item.month, item.task, item.scanner, item.label].append(item)
    points = [
        TrendPoint(
            **_summarise_scores([item.score for item in items]).model_dump(),
            month=month,
            task=task,
            scanner=scanner,
            label=label,
            min_dice_case_id=min(items, key=lambda item: item.score.dice).case_id,
        )
        for (month, task, scanner, label), items in groups.items()
    ]
    points.sort(key=lambda point: (point.task, point.scanner or "", point.label))
    return sorted(points, key=lambda point: point.month, reverse=True)


def collect_agreement_metrics(session: Session) -> Iterator[Metric]:
    """Yield gauges of the recent approvals. All but the most frequent scanners are labelled "other"."""
    items = _load_scores(session, Agreement.received >= get_utc_now() - timedelta(days=METRIC_WINDOW_DAYS))
    scanner_counts = Counter(item.scanner or "unknown" for item in items)
    listed_scanners = dict(scanner_counts.most_common(MAX_METRIC_SCANNER_COUNT))
    groups = defaultdict[tuple[str, str, str], list[LabelScore]](list)
    for item in items:
        scanner = item.scanner or "unknown"
        groups[item.task, scanner if scanner in listed_scanners else "other", item.label].append(item.score)
    summaries = {key: _summarise_scores(scores) for key, scores in groups.items()}
    for field_name, (suffix, description) in _GAUGES.items():
        gauge = Gauge(
            f"sfada_agreement_{suffix}",
            f"{description}, over the last {METRIC_WINDOW_DAYS} days",
            labels=["task", "scanner", "label"],
        )
        for key, summary in summaries.items():
            gauge.add_metric(key, getattr(summary, field_name))
        yield gauge


def _load_scores(session: Session, condition: ColumnElement[bool]) -> list[_ScoredLabel]:
    """Return the score of each case and label from its last approved annotation that is in use.

    A label that is empty in both contours is omitted, because its Dice of 1 would hide the errors of others.
    """
    query = (
        select(Agreement, TaskRow.name, CaseRow.scanner)
        .join(Annotation, Annotation.id == Agreement.annotation_id)
        .join(CaseRow, CaseRow.id == Agreement.case_id)
        .join(TaskRow, TaskRow.id == CaseRow.task_id)
        .where(Annotation.in_use, condition)
        .order_by(Annotation.version, Agreement.case_id)
    )
    latest = {
        (row.case_id, label): _ScoredLabel(f"{row.predicted:%Y-%m}", task, scanner, label, row.case_id, score)
        for row, task, scanner in session.execute(query)
        for label, score in row.scores.items()
    }
    return [item for item in latest.values() if item.score.truth_ml or item.score.predicted_ml]


def _summarise_scores(scores: Sequence[LabelScore]) -> AgreementSummary:
    return AgreementSummary(
        case_count=len(scores),
        dice=fmean(score.dice for score in scores),
        min_dice=min(score.dice for score in scores),
        surface_dice=fmean(score.surface_dice for score in scores),
        added_path_mm=fmean(score.added_path_mm for score in scores),
        lesion_count=sum(score.lesion_count for score in scores),
        detected_lesion_count=sum(score.detected_lesion_count for score in scores),
        false_positive_count=sum(score.false_positive_count for score in scores),
    )
