"""Prometheus metrics of the stored predictions' quality flags."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily as Gauge
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from shared.learning.config.options import FlagCode
from shared.service.cases.tasks import get_tasks
from shared.service.storage.tables import CaseRow
from target_site.tables import Prediction, PredictionFlag


def collect_flag_metrics(session: Session) -> Iterator[Metric]:
    """Yield each task's number of checked predictions, of flagged ones, and of those with each flag."""
    query = (
        select(CaseRow.task_id, func.count(Prediction.id.distinct()))
        .select_from(Prediction)
        .join(CaseRow)
        .where(Prediction.is_quality_checked)
        .group_by(CaseRow.task_id)
    )
    tasks, flagged_query = get_tasks(session), query.join(Prediction.flags)
    for name, description, count_query in (
        ("sfada_checked_predictions", "Stored predictions whose quality was checked", query),
        ("sfada_flagged_predictions", "Stored predictions with any quality flag", flagged_query),
    ):
        counts = dict(session.execute(count_query).all())
        gauge = Gauge(name, description, labels=["task"])
        for task in tasks:
            gauge.add_metric([task.name], counts.get(task.id, 0))
        yield gauge
    rows = session.execute(flagged_query.add_columns(PredictionFlag.code).group_by(PredictionFlag.code))
    flag_counts = {(task_id, code): count for task_id, count, code in rows}
    gauge = Gauge("sfada_prediction_flags", "Stored predictions with each flag", labels=["task", "flag"])
    for task in tasks:
        for code in get_args(FlagCode):
            gauge.add_metric([task.name, code], flag_counts.get((task.id, code), 0))
    yield gauge
