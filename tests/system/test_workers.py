"""Two workers that share a database and a data directory."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from shared.release.manifest import WEIGHTS
from shared.service.schemas.cases import NewToken
from shared.service.schemas.jobs import ImportDirectory
from shared.service.storage import database as transactions
from shared.service.storage.tables import Job, Worker
from source_site.schemas import TrainRequest
from tests.support.system.fault_injection import ProgressTracer, kill_on_job_start
from tests.support.system.processes import create_multi_process_site, kill_process, wait_until

pytestmark = pytest.mark.system

TRAIN_REQUEST = TrainRequest(steps=40)


@pytest.fixture
def source(database, tmp_path):
    with create_multi_process_site("source", tmp_path, worker_timeout_seconds=6, **database) as source:
        source.start_api()
        yield source


def read_release_weights(source, result):
    return (source.site.get_release_directory(result["release_id"]) / WEIGHTS).read_bytes()


def test_two_workers_run_each_job_exactly_once(source):
    for name in "first", "second":
        source.start_worker(name)
    source.import_phantoms(6)
    wait_until(lambda: len(source.list_rows(Worker)) == 2)
    requests = [TrainRequest(steps=2, seed=seed) for seed in range(4)] + [
        ImportDirectory(folder="phantoms")
    ] * 16
    with ThreadPoolExecutor(4) as pool:
        jobs = list(pool.map(source.admin.start_job, requests))
    for job in jobs:
        source.wait_for_job(job.id)
    assert {job.attempt for job in source.list_rows(Job)} == {1}
    assert {job.worker for job in source.list_rows(Job)} == {"first", "second"}
    assert (len(list(source.admin.list_releases())), len(list(source.admin.list_cases()))) == (4, 6)


def test_duplicate_worker_name_is_rejected(source):
    source.start_worker()
    wait_until(lambda: source.list_rows(Worker))
    duplicate_worker = source.start_worker()
    wait_until(lambda: not duplicate_worker.is_alive())
    assert duplicate_worker.exitcode == 2
    assert "SFADA_WORKER_NAME" in source.log.read_text()


def test_job_is_reassigned_when_worker_crashes_after_dequeue(source):
    (source.root / "empty").mkdir()
    job_id = source.admin.start_job(ImportDirectory(folder="empty")).id
    first_worker = source.start_worker("first", kill_on_job_start)
    wait_until(lambda: not first_worker.is_alive())
    assert source.admin.get_job(job_id).state == "queued"
    source.start_worker("second")
    wait_until(lambda: source.admin.get_job(job_id).is_finished)
    assert source.get_job_row(job_id).worker == "second"


def suspend_outside_write_lock(source, process):
    """Send SIGSTOP to `process`, retrying until it is stopped without holding the database write lock."""
    while True:
        os.kill(process.pid, signal.SIGSTOP)
        try:
            with source.site.db.write():
                return
        except transactions.DatabaseUnavailableError:
            os.kill(process.pid, signal.SIGCONT)


@pytest.fixture
def short_lock_timeout(monkeypatch):
    monkeypatch.setattr(transactions, "LOCK_TIMEOUT_SECONDS", 1)


@pytest.mark.parametrize("resume_point", ["during_second_attempt", "after_second_attempt"])
def test_suspended_worker_cannot_modify_reassigned_job(short_lock_timeout, source, tmp_path, resume_point):
    stale_tracer, tracer = ProgressTracer(tmp_path / "stale"), ProgressTracer(tmp_path / "trace")
    first_worker = source.start_worker("first", stale_tracer)
    source.import_phantoms(6)
    expected = read_release_weights(source, source.run_job(TRAIN_REQUEST))

    job_id = source.admin.start_job(TRAIN_REQUEST).id
    wait_until(lambda: source.admin.get_job(job_id).loss)
    suspend_outside_write_lock(source, first_worker)
    stale_tracer.pop_reports()
    second_worker = source.start_worker("second", tracer)
    wait_until(lambda: tracer.trace_file.exists() and '"Training"' in tracer.trace_file.read_text())
    if resume_point == "after_second_attempt":
        source.wait_for_job(job_id)
    os.kill(first_worker.pid, signal.SIGCONT)

    assert read_release_weights(source, source.wait_for_job(job_id)) == expected
    assert (source.get_job_row(job_id).worker, source.get_job_row(job_id).attempt) == ("second", 2)
    losses = [loss for stage, _, loss in tracer.pop_reports() if stage == "Training" and loss is not None]
    assert 0 < len(losses) < TRAIN_REQUEST.steps, "the job must resume from the first worker's checkpoint"

    kill_process(second_worker)
    assert source.run_job(TrainRequest(steps=1)), "the first worker must accept new jobs"
    stale_losses = [loss for stage, _, loss in stale_tracer.pop_reports() if stage == "Training" and loss]
    assert len(stale_losses) <= 2, "the first worker must abandon the reassigned job after one step"
    assert len(list(source.admin.list_releases())) == 3
    assert not source.site.get_job_directory(job_id).exists()


def test_worker_suspended_with_write_lock_does_not_block_site(postgres, tmp_path):
    lock_waiter_query = text("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
    settings = {"database_url": postgres.create_database(), "worker_timeout_seconds": 6}
    with create_multi_process_site("source", tmp_path, **settings) as source:
        source.start_api()
        first_worker = source.start_worker("first")
        source.import_phantoms(6)
        job_id = source.admin.start_job(TrainRequest(steps=1_000_000)).id
        wait_until(lambda: source.admin.get_job(job_id).loss)
        with source.site.db.write() as session:
            wait_until(lambda: session.scalar(lock_waiter_query))
            os.kill(first_worker.pid, signal.SIGSTOP)

        source.start_worker("second")
        assert source.admin.issue_token(NewToken(name="reader", role="viewer"))
        wait_until(lambda: source.get_job_row(job_id).worker == "second")
        source.admin.cancel_job(job_id)
        os.kill(first_worker.pid, signal.SIGCONT)
        last_heartbeats = {worker.name: worker.seen for worker in source.list_rows(Worker)}
        wait_until(
            lambda: all(worker.seen > last_heartbeats[worker.name] for worker in source.list_rows(Worker))
        )
        assert source.admin.get_job(job_id).state == "cancelled"
