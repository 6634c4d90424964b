"""Recovery from SIGKILL of the API during uploads, and from database outages."""

import itertools
import signal
import socket

import numpy as np
import pytest

from sfada.client.connection import SiteError
from shared.release.manifest import WEIGHTS
from shared.service.storage.tables import Job, Worker, get_utc_now
from source_site.schemas import TrainRequest
from tests.support.running_site import get_label_path, read_voxels, write_small_phantoms
from tests.support.system.fault_injection import KillAtFlush, ProgressTracer
from tests.support.system.load import UNAVAILABLE_STATUS, download_annotation_voxels, run_annotation_load
from tests.support.system.postgres import start_postgres
from tests.support.system.processes import create_multi_process_site, kill_process, wait_until

pytestmark = pytest.mark.system


def verify_stored_cases(source, phantoms, output_directory):
    """Assert that each stored image and contour equals its phantom, and return the case count."""
    cases = list(source.admin.list_cases())
    for case in cases:
        image = read_voxels(source.admin.download_image(case.id, output_directory))
        assert np.array_equal(image, read_voxels(phantoms / "images" / f"{case.name}.nii.gz"))
        (annotation,) = source.admin.list_annotations(case.id)
        contour = download_annotation_voxels(source.admin, annotation.id, output_directory)
        assert np.array_equal(contour, read_voxels(get_label_path(phantoms, case.name)))
    return len(cases)


def test_upload_is_atomic_when_api_is_killed_at_each_flush(database, tmp_path):
    phantoms = write_small_phantoms(tmp_path / "phantoms", "source", 2)
    first_files, second_files = (
        (image, phantoms / "labels" / image.name) for image in sorted((phantoms / "images").iterdir())
    )
    with create_multi_process_site("source", tmp_path, **database) as source:
        api = source.start_api()
        source.admin.upload_cases(*first_files)
        kill_process(api)
        for flush_number in itertools.count(1):
            api = source.start_api(KillAtFlush(flush_number))
            # Only the last kill, between the commit and the response, leaves a stored case.
            if len(list(source.admin.list_cases())) == 2:
                break
            with pytest.raises(SiteError, match="Cannot connect to"):
                source.admin.upload_cases(*second_files)
            api.join()
            assert api.exitcode == -signal.SIGKILL
        assert flush_number > 5
        print(f"{flush_number - 1} kills")
        kill_process(api)
        source.start_api()
        assert [case.new for case in source.admin.upload_cases(*second_files).cases] == [False]
        assert verify_stored_cases(source, phantoms, tmp_path / "downloads") == 2


def test_api_kill_during_request_body_leaves_no_case(database, tmp_path):
    with create_multi_process_site("source", tmp_path, **database) as source:
        api = source.start_api()
        request = source.admin.http.build_request("POST", "/cases", files={"image": bytes(2**26)})
        headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        with socket.create_connection((request.url.host, request.url.port)) as connection:
            # 32 MiB exceeds the socket buffers, so the API is reading the body when it is killed.
            connection.sendall(f"POST /v1/cases HTTP/1.1\r\n{headers}\r\n".encode() + request.read()[: 2**25])
            kill_process(api)
        source.start_api()
        assert list(source.admin.list_cases()) == []
        assert [path for path in source.site.temporary_directory.rglob("*") if path.is_file()] == []


def test_acknowledged_annotations_persist_after_api_kills(database, tmp_path):
    with create_multi_process_site("source", tmp_path, **database) as source:
        api, worker = source.start_api(), source.start_worker()
        source.import_phantoms(4)
        kill_process(worker)
        with run_annotation_load(source, tmp_path / "submitted", 4) as load:
            for _ in range(3):
                load.wait_for_annotations(5)
                kill_process(api)
                api = source.start_api()
            load.wait_for_annotations(5)
        assert load.interrupted_request_count >= 3
        load.assert_no_lost_annotations()


def test_jobs_and_annotations_continue_after_postgresql_restarts(tmp_path):
    request = TrainRequest(steps=40)
    with (
        start_postgres() as postgres,
        create_multi_process_site(
            "source", tmp_path, database_url=postgres.create_database(), worker_timeout_seconds=6
        ) as source,
    ):
        tracer = ProgressTracer(tmp_path / "trace")
        processes = [source.start_api(), *(source.start_worker(name, tracer) for name in ("first", "second"))]
        source.import_phantoms(6)
        expected = source.run_job(request)
        last_training_fraction = max(
            fraction for stage, fraction, loss in tracer.pop_reports() if loss and stage == "Training"
        )

        job_id = source.admin.start_job(request).id
        wait_until(lambda: source.admin.get_job(job_id).loss)
        postgres.stop("immediate")
        stop_time = get_utc_now()
        with pytest.raises(SiteError, match="database") as error_info:
            source.admin.get_job(job_id)
        assert error_info.value.status == UNAVAILABLE_STATUS
        # Keep the database down until both heartbeats have timed out and training has ended. Validation then
        # needs the database for its files' digests, so the job is retried from its checkpoint.
        wait_until(lambda: f'["Training", {last_training_fraction},' in tracer.trace_file.read_text())
        wait_until(
            lambda: (get_utc_now() - stop_time).total_seconds() > source.site.settings.worker_timeout_seconds
        )
        postgres.start()
        actual = source.wait_for_job(job_id)
        expected_weights, actual_weights = (
            source.site.get_release_directory(result["release_id"]) / WEIGHTS for result in (expected, actual)
        )
        assert expected_weights.read_bytes() == actual_weights.read_bytes()
        assert {job.attempt for job in source.list_rows(Job)} == {1}, "a job was requeued during the outage"

        with run_annotation_load(source, tmp_path / "submitted", 3) as load:
            for mode in "immediate", "fast":
                load.wait_for_annotations(5)
                postgres.restart(mode)
            load.wait_for_annotations(5)
        assert load.interrupted_request_count >= 2
        load.assert_no_lost_annotations()
        assert source.run_job(TrainRequest(steps=1))
        restart_time = get_utc_now()
        wait_until(lambda: all(worker.seen > restart_time for worker in source.list_rows(Worker)))
        assert all(process.is_alive() for process in processes)
