"""Prometheus metrics of DICOM routing."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily as Gauge
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.service.storage.database import count_rows
from target_site.spool.tables import Delivery, RoutingRun, SpooledSeries


def collect_routing_metrics(session: Session) -> Iterator[Metric]:
    """Yield the counts of pending deliveries, failed rule runs and incomplete series."""
    pending_deliveries = select(Delivery.id).where(Delivery.next_attempt.is_not(None))
    yield Gauge("sfada_deliveries_pending", "Objects not yet sent", count_rows(session, pending_deliveries))
    failed_runs = select(RoutingRun.id).where(RoutingRun.state == "failed", RoutingRun.rule.is_not(None))
    yield Gauge("sfada_routing_runs_failed", "Series that a rule failed on", count_rows(session, failed_runs))
    incomplete_series = select(SpooledSeries.id).filter_by(state="incomplete")
    yield Gauge(
        "sfada_series_incomplete", "Series held as incomplete", count_rows(session, incomplete_series)
    )
