"""Job recovery after SIGKILL of the worker, and job cancellation."""

import itertools
import shutil
import signal

import psutil
import pytest
from sqlalchemy import delete

from sfada.client.site import JobFailedError
from shared.imaging.ingest.readers import read_scan
from shared.release.manifest import CLICK_WEIGHTS, REFERENCES, WEIGHTS
from shared.service.jobs.attempt import MAX_ATTEMPTS_WITHOUT_PROGRESS
from shared.service.schemas.jobs import ImportDirectory
from source_site.schemas import TrainRequest
from target_site.schemas import Adapt, Predict, Select, StoreInPacs
from target_site.tables import QueueItem, Round
from tests.support.imaging.builders import make_grid, make_series, zip_directory
from tests.support.running_site import start_site, submit_simulated_annotations, write_small_phantoms
from tests.support.system.fault_injection import AFTER_COMMIT, BEFORE_COMMIT, ProgressTracer
from tests.support.system.orthanc import PASSWORD, USERNAME, start_orthanc
from tests.support.system.processes import create_multi_process_site, kill_process, wait_until

pytestmark = pytest.mark.system

STEP_COUNT = 6
LONG_TRAINING_REQUEST = TrainRequest(steps=1_000_000)


@pytest.fixture
def source(database, tmp_path):
    with create_multi_process_site("source", tmp_path, **database) as source:
        source.start_api()
        worker = source.start_worker()
        source.import_phantoms(8)
        kill_process(worker)
        yield source


@pytest.fixture
def tracer(tmp_path):
    return ProgressTracer(tmp_path / "trace")


def run_uninterrupted(site, request, tracer):
    """Run `request` without kills, and return its result and progress reports."""
    worker = site.start_worker(prepare=tracer)
    result = site.run_job(request)
    kill_process(worker)
    # Clear the cache, so that the next run can be killed while filling it.
    shutil.rmtree(site.site.cache_directory)
    return result, tracer.pop_reports()


def run_worker_until_killed(site, tracer, kill_point):
    worker = site.start_worker(prepare=ProgressTracer(tracer.trace_file, kill_point))
    wait_until(lambda: not worker.is_alive())
    assert worker.exitcode == -signal.SIGKILL, kill_point


def run_with_kill_per_stage(site, request, tracer, reports):
    """Run `request`, killing the worker in each stage of `reports` and before and after the commit."""
    stages = [list(group) for _, group in itertools.groupby(reports, key=lambda report: report[0])]
    assert len(stages) >= 3
    job_id = site.admin.start_job(request).id
    for kill_point in [*(stage[len(stage) // 2][:2] for stage in stages), BEFORE_COMMIT]:
        run_worker_until_killed(site, tracer, kill_point)
        assert site.admin.get_job(job_id).state == "running"
    run_worker_until_killed(site, tracer, AFTER_COMMIT)

    worker = site.start_worker(prepare=tracer)
    wait_until(lambda: not site.site.get_job_directory(job_id).exists())
    kill_process(worker)
    assert site.get_job_row(job_id).attempt == len(stages) + 2
    assert not list(site.site.cache_directory.glob("*/targets-*"))
    assert filter_step_reports(tracer.pop_reports()) == filter_step_reports(reports), (
        "steps or losses differ after resuming"
    )
    print(f"{request.kind}: {len(stages) + 2} kills, in {', '.join(stage[0][0] for stage in stages)}")
    return site.wait_for_job(job_id)


def filter_step_reports(reports):
    return [(stage, fraction, loss) for stage, fraction, loss in reports if loss is not None]


def test_training_killed_in_every_stage_produces_identical_release(source, tracer):
    request = TrainRequest(steps=STEP_COUNT)
    expected, reports = run_uninterrupted(source, request, tracer)
    assert len(filter_step_reports(reports)) == STEP_COUNT + STEP_COUNT // 2  # the segmenter, then clicks
    actual = run_with_kill_per_stage(source, request, tracer, reports)

    first, second = (source.site.get_release_directory(result["release_id"]) for result in (expected, actual))
    for name in WEIGHTS, REFERENCES, CLICK_WEIGHTS:
        assert (first / name).read_bytes() == (second / name).read_bytes()
    assert {release.id for release in source.admin.list_releases()} == {first.name, second.name}


def test_selection_and_adaptation_killed_in_every_stage_produce_identical_results(
    published_source, database, tmp_path, tracer
):
    def get_queue_with_drafts():
        worker = target.start_worker()
        target.wait_for_jobs()
        kill_process(worker)
        return {
            item.case_id: (item.slices, target.admin.request("GET", f"/queue/{item.id}/draft").content)
            for item in target.admin.list_queue_items()
        }

    with create_multi_process_site("target", tmp_path, **database) as target:
        target.start_api()
        worker = target.start_worker()
        target.pull_from(published_source)
        target.import_phantoms(8)
        kill_process(worker)

        request = Select(share=0.6)
        _, reports = run_uninterrupted(target, request, tracer)
        reports = [report for report in reports if report[0] != "Drafting"]  # a separate job
        expected = get_queue_with_drafts()
        with target.site.db.write() as session:
            session.execute(delete(QueueItem))
            session.execute(delete(Round))
        run_with_kill_per_stage(target, request, tracer, reports)
        assert get_queue_with_drafts() == expected != {}
        assert len(target.list_rows(Round)) == 1

        submit_simulated_annotations(target.admin, target.phantoms)
        request = Adapt(steps=STEP_COUNT)
        first, reports = run_uninterrupted(target, request, tracer)
        assert len(filter_step_reports(reports)) >= STEP_COUNT // 2  # the longest round may be skipped
        second = run_with_kill_per_stage(target, request, tracer, reports)
        weights = [target.site.data / "models" / f"{model['id']}.safetensors" for model in (first, second)]
        assert weights[0].read_bytes() == weights[1].read_bytes()
        assert [model.kind for model in target.admin.list_models()].count("adapted") == 2


def test_repeated_crashes_fail_job_and_next_job_runs(source, tracer):
    job_id = source.admin.start_job(TrainRequest(steps=STEP_COUNT)).id
    for _ in range(MAX_ATTEMPTS_WITHOUT_PROGRESS):
        run_worker_until_killed(source, tracer, ("Measuring tumours", 0))
        # A partially written checkpoint must not count as progress.
        source.site.get_job_directory(job_id).mkdir(parents=True, exist_ok=True)
        (source.site.get_job_directory(job_id) / "partial-0.safetensors").touch()
    source.start_worker()
    with pytest.raises(JobFailedError, match="died 3 times in a row during 'Measuring tumours'"):
        source.wait_for_job(job_id)
    assert source.run_job(TrainRequest(steps=1))["release_id"]
    assert not source.site.get_job_directory(job_id).exists()


def test_import_with_progress_resumes_beyond_crash_limit(database, tmp_path, tracer):
    with create_multi_process_site("source", tmp_path, **database) as source:
        source.start_api()
        write_small_phantoms(source.root / "phantoms", "source", 6)
        job_id = source.admin.start_job(ImportDirectory(folder="phantoms")).id
        for imported_count in range(1, MAX_ATTEMPTS_WITHOUT_PROGRESS + 2):
            run_worker_until_killed(source, tracer, ("Importing cases", imported_count / 6))
        source.start_worker()
        assert len(source.wait_for_job(job_id)["cases"]) == 6
        assert [len(source.admin.list_annotations(case.id)) for case in source.admin.list_cases()] == [1] * 6


def test_resumed_pacs_export_stores_no_duplicate(published_source, tmp_path, tracer):
    with (
        start_orthanc(tmp_path / "orthanc") as orthanc,
        create_multi_process_site("target", tmp_path) as target,
    ):
        pacs_settings = {"pacs_url": orthanc.url, "pacs_username": USERNAME, "pacs_password": PASSWORD}
        target.environment |= pacs_settings
        target.start_api()
        worker = target.start_worker()
        model_id = target.pull_from(published_source)["model_id"]
        scan = read_scan(next((write_small_phantoms(tmp_path / "phantom", "source", 1) / "images").iterdir()))
        make_series(make_grid(scan.grid.size, scan.grid.spacing), scan.voxels).write(tmp_path / "series")
        target.admin.upload_cases(zip_directory(tmp_path / "series", tmp_path / "series.zip"))
        predictions = list(target.run_job(Predict(model=model_id))["predictions"].values())
        kill_process(worker)

        job_id = target.admin.start_job(StoreInPacs(predictions=predictions, format="seg")).id
        run_worker_until_killed(target, tracer, BEFORE_COMMIT)
        target.start_worker()
        assert target.wait_for_job(job_id)["stored"] == predictions
        assert len(orthanc.download_files("SEG")) == 1


def test_cancellation_frees_device_within_five_seconds(source):
    worker = source.start_worker()
    job_id = source.admin.start_job(LONG_TRAINING_REQUEST).id
    wait_until(lambda: source.admin.get_job(job_id).loss)
    next_job_id = source.admin.start_job(TrainRequest(steps=1)).id
    cancelled_job = source.admin.cancel_job(job_id)
    source.wait_for_job(next_job_id)
    # A worker runs one training job at a time, so the next job's start time marks the device's release.
    delay_seconds = (source.admin.get_job(next_job_id).started - cancelled_job.finished).total_seconds()
    print(f"The next job started {delay_seconds:.2f} s after cancellation")
    assert 0 < delay_seconds < 5
    assert worker.is_alive()
    assert len(list(source.admin.list_releases())) == 1


def test_serve_restarts_killed_worker_after_checkpoint(tmp_path):
    with start_site("source", tmp_path) as source:
        write_small_phantoms(source.root / "phantoms", "source", 6)
        source.run_job(ImportDirectory(folder="phantoms"))
        job_id = source.admin.start_job(LONG_TRAINING_REQUEST).id
        wait_until(lambda: source.admin.get_job(job_id).loss)
        job_directory = source.site.data / "jobs" / job_id
        wait_until(
            lambda: [file for file in job_directory.glob("*") if "partial" not in file.name],
            timeout_seconds=60,
        )

        server_process = psutil.Process(source.site.processes[-1].pid)
        next(child for child in server_process.children() if "worker" in child.cmdline()).kill()
        wait_until(lambda: any("worker exited" in line for line in source.site.log.read_text().splitlines()))
        progress_at_kill = source.admin.get_job(job_id).progress
        wait_until(lambda: source.admin.get_job(job_id).progress > progress_at_kill)

        children = server_process.children()
        server_process.kill()
        assert len(children) == 2
        wait_until(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
