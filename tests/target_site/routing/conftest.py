import threading
from pkgutil import resolve_name

import pytest
from fastapi.testclient import TestClient

from sfada.client.target import TargetClient
from shared.core.errors import SfadaError
from shared.service.jobs.attempt import begin_attempt
from shared.service.schemas.cases import NewToken
from shared.service.storage.tables import Job
from target_site.app import create_app
from target_site.routing.scheduler import schedule_runs
from target_site.routing.senders import send_due_deliveries
from target_site.spool.schemas import Destination, Rule
from tests.support.dicom_routing import (
    SENDER,
    RecordingDestination,
    install_threshold_model,
    open_association,
    start_listener,
    store_datasets,
)
from tests.support.in_process_site import get_rows
from tests.support.system.processes import wait_until


class RoutingSite:
    """An in-process target with a listener and a destination. Tests run the worker's steps explicitly."""

    def __init__(self, site, port, destination):
        self.site, self.port, self.destination = site, port, destination
        self.app = create_app(site)
        self.admin = self._create_client(site.token)
        self.model_id = install_threshold_model(site)
        address = {"host": "127.0.0.1", "port": destination.port, "ae_title": "PLANNING"}
        self.admin.set_destination("planning", Destination(protocol="c-store", **address))
        self.set_rule()

    def _create_client(self, token):
        client = TargetClient("http://127.0.0.1", token)
        client.http.close()
        client.http = TestClient(self.app, "http://127.0.0.1/v1", headers=client.http.headers)
        return client

    def create_client(self, role):
        return self._create_client(self.admin.issue_token(NewToken(name=role, role=role)).secret)

    def set_rule(self, **fields):
        self.admin.set_rule("head", Rule(**{"destinations": ["planning"], "descriptions": ["t1*"]} | fields))

    def push(self, datasets, is_released=True):
        """Send `datasets` in one association, and wait until the listener has handled its end."""
        association = open_association(self.port)
        statuses = store_datasets(association, datasets)
        association.release() if is_released else association.abort()
        wait_until(lambda: not any(item.name.startswith("Acceptor") for item in threading.enumerate()), 10)
        return statuses

    def run_jobs(self):
        schedule_runs(self.site)
        while jobs := [job for job in get_rows(self.site, Job) if job.state == "queued"]:
            attempt = begin_attempt(self.site, jobs[0].id, jobs[0].workflow_id)
            try:
                resolve_name(self.site.job_classes[attempt.kind].handler)(self.site, attempt)
            except SfadaError as error:
                attempt.mark_failed(str(error))
            schedule_runs(self.site)

    def route(self, datasets=()):
        """Push `datasets`, run every job and due delivery, and return all that the destination received."""
        assert not any(self.push(datasets))
        self.run_jobs()
        send_due_deliveries(self.site, "planning")
        return self.destination.datasets

    def get_run(self):
        (run,) = [run for series in self.admin.list_received_series() for run in series.runs if run.rule]
        return run

    def get_page(self, path):
        response = self.admin.http.get(f"http://127.0.0.1{path}")
        assert response.status_code == 200, response.text
        return response.text


@pytest.fixture
def routing(create_site):
    site = create_site("target", dicom_senders=f"{SENDER}@127.0.0.1", dicom_quiet_seconds=0)
    with start_listener(site) as port, RecordingDestination() as destination:
        yield RoutingSite(site, port, destination)
