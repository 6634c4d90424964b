"""Prometheus metrics of the site's state, read from the database at each scrape."""

import shutil
from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.exc import OperationalError

from shared.service import audit
from shared.service.jobs.readiness import is_alive, list_workers
from shared.service.schemas.jobs import JobState
from shared.service.site import Site
from shared.service.storage.database import count_rows
from shared.service.storage.tables import Annotation, CaseRow, Job


class SiteMetrics(Collector):
    def __init__(self, site: Site) -> None:
        self._site = site

    def collect(self) -> Iterator[Metric]:
        free_bytes = shutil.disk_usage(self._site.data).free
        yield Gauge("sfada_disk_free_bytes", "Free space in the data directory", free_bytes)
        try:
            database_metrics = list(self._collect_database_metrics())
        except OperationalError:
            database_metrics = []
        yield Gauge("sfada_database_up", "1 when the database responds", bool(database_metrics))
        yield from database_metrics

    def _collect_database_metrics(self) -> Iterator[Metric]:
        workers = Gauge("sfada_worker_up", "1 when the worker is alive and accepts jobs", labels=["worker"])
        for worker in list_workers(self._site.db):
            workers.add_metric([worker.name], is_alive(worker, self._site.settings) and not worker.fault)
        yield workers
        with self._site.db.read() as session:
            job_counts = dict(session.execute(select(Job.state, func.count()).group_by(Job.state)).all())
            jobs = Gauge("sfada_jobs", "Jobs in each state", labels=["state"])
            for state in get_args(JobState):
                jobs.add_metric([state], job_counts.get(state, 0))
            yield jobs
            yield Gauge("sfada_cases", "Cases stored", count_rows(session, select(CaseRow.id)))
            yield Gauge("sfada_annotations", "Annotations stored", count_rows(session, select(Annotation.id)))
            yield from self._site.collect_metrics(session)
            last_backup_time = audit.get_last_action_time(session, audit.BACKUP_ACTION)
            yield Gauge(
                "sfada_last_backup_timestamp_seconds",
                "0 if never",
                last_backup_time.timestamp() if last_backup_time else 0,
            )
