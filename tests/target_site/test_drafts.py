"""Draft generation. Most tests open the site in this process and run each job without a worker."""

import shutil
import threading
from dataclasses import replace
from operator import attrgetter

import numpy as np
import pytest
from sqlalchemy import delete

from sfada.server import launcher
from shared.core.errors import IntegrityError, UnavailableError
from shared.learning.adaptation import domain_shift
from shared.learning.inference.segmenter import Segmenter
from shared.service.cases import records
from shared.service.cases.learning_cases import create_learning_case
from shared.service.jobs import lifecycle, notifications
from shared.service.jobs.attempt import begin_attempt
from shared.service.storage.tables import CaseRow, Job, Worker, get_utc_now
from shared.service.worker import load_handlers
from target_site.annotation import drafts, queue, submissions
from target_site.jobs import draft
from target_site.jobs.model_loader import load_model
from target_site.schemas import Adapt, DraftItem, Predict, Select
from target_site.tables import ModelRow, QueueItem
from tests.support.in_process_site import get_rows, start_attempt, submit_job
from tests.support.running_site import read_voxels

CASE_COUNT = 4


@pytest.fixture(scope="module")
def stopped_target(start_target, tmp_path_factory):
    with start_target(tmp_path_factory.mktemp("drafts"), cases=CASE_COUNT) as target:
        return target


@pytest.fixture
def site(stopped_target, tmp_path):
    data = shutil.copytree(
        stopped_target.site.data, tmp_path / "target", ignore=shutil.ignore_patterns("*.sock")
    )
    with launcher.open_site(launcher.load_settings("target", data)) as site:
        yield site


def run_selection(site):
    load_handlers(site)["select"](site, start_attempt(site, Select(slices=CASE_COUNT)))
    return get_rows(site, QueueItem)


def get_queued_jobs(site, kind):
    return [job for job in get_rows(site, Job) if (job.kind, job.state) == (kind, "queued")]


def run_queued_job(site, kind):
    (job,) = get_queued_jobs(site, kind)
    load_handlers(site)[kind](site, begin_attempt(site, job.id, job.workflow_id))
    return lifecycle.get_job(site, job.id).result


def get_drafted_item_ids(site):
    return {item.id for item in get_rows(site, QueueItem) if drafts.get_draft_path(site, item).exists()}


def test_one_draft_job_covers_all_rounds(site):
    run_selection(site)
    items = run_selection(site)
    assert len(items) == 2 * CASE_COUNT and not get_drafted_item_ids(site)
    assert run_queued_job(site, "draft") == {"drafts": len(items), "left": 0}
    assert get_drafted_item_ids(site) == {item.id for item in items} and not get_queued_jobs(site, "draft")
    assert queue.get_backlog(site) == queue.Backlog(CASE_COUNT, 2 * CASE_COUNT, 0)


def test_repeated_selection_runs_no_forward_pass(site, monkeypatch):
    run_selection(site)
    monkeypatch.delattr(Segmenter, "forward")
    assert len(run_selection(site)) == 2 * CASE_COUNT


@pytest.mark.parametrize("large_shift", [-1, 2], ids=["recalibrated", "unchanged"])
def test_draft_uses_model_recalibrated_during_selection(site, monkeypatch, large_shift):
    monkeypatch.setattr(domain_shift, "LARGE_SHIFT_THRESHOLD", large_shift)
    items = run_selection(site)
    with site.db.read() as session:
        source = load_model(site, session.get(ModelRow, items[0].draft_model_id))
    pool = {case.id: create_learning_case(site, case, []) for case in get_rows(site, CaseRow)}
    context = start_attempt(site, Select()).create_run_context()
    draft_model = domain_shift.estimate_domain_shift(
        source, list(pool.values()), replace(context, progress_callback=lambda _: None)
    ).model
    assert (
        site.get_draft_model_path(items[0].round_id).exists()
        == (draft_model is not source)
        == (large_shift < 0)
    )
    run_queued_job(site, "draft")
    for item in items:
        case = pool[item.case_id]
        expected = Segmenter(draft_model).predict_labels(case.load_image(), case.spacing)
        assert np.array_equal(drafts.load_draft(site, item), expected)
        source_labels = Segmenter(source).predict_labels(case.load_image(), case.spacing)
        assert np.array_equal(expected, source_labels) == (draft_model is source)


def test_draft_job_yields_to_queued_job_and_is_resubmitted(site):
    run_selection(site)
    other_job_id = submit_job(site, Adapt())
    assert run_queued_job(site, "draft") == {"drafts": 0, "left": CASE_COUNT}
    lifecycle.cancel_job(site, "admin", other_job_id)
    assert run_queued_job(site, "draft") == {"drafts": CASE_COUNT, "left": 0}


def test_predict_job_generates_pending_draft(stopped_target, site):
    item = run_selection(site)[0]
    attempt = start_attempt(site, Predict(model=stopped_target.source_model_id))
    submit_job(site, DraftItem(item=item.id))
    load_handlers(site)["predict"](site, attempt)
    assert get_drafted_item_ids(site) == {item.id}
    inode = drafts.get_draft_path(site, item).stat().st_ino
    run_queued_job(site, "draft-item")
    run_queued_job(site, "draft")
    assert drafts.get_draft_path(site, item).stat().st_ino == inode, "a draft is never replaced"


def test_missing_draft_without_worker_raises_but_submission_is_stored(site):
    item = run_selection(site)[0]
    with site.db.write() as session:
        session.execute(delete(Worker))
    with pytest.raises(UnavailableError, match=r"not been generated yet\. No worker"):
        queue.export_draft(site, "clinician", item.id, "nifti")
    assert submissions.confirm_no_tumour(site, "clinician", item.id).in_use
    assert queue.get_backlog(site) == queue.Backlog(CASE_COUNT - 1, CASE_COUNT - 1, 1)
    assert run_queued_job(site, "draft") == {"drafts": CASE_COUNT - 1, "left": 0}


def test_damaged_case_fails_draft_job_after_other_drafts_are_stored(site):
    first_item = min(run_selection(site), key=lambda item: item.created)
    (site.get_case_directory(first_item.case_id) / "voxels.npy").unlink()
    with pytest.raises(IntegrityError):
        run_queued_job(site, "draft")
    assert len(get_drafted_item_ids(site)) == CASE_COUNT - 1


def test_concurrent_draft_waits_are_limited(site, monkeypatch):
    item, semaphore = run_selection(site)[0], threading.Semaphore(1)
    with site.db.write() as session:
        session.merge(Worker(name="busy", seen=get_utc_now()))
    monkeypatch.setattr(drafts, "_waiter_semaphore", semaphore)
    monkeypatch.setattr(drafts, "DRAFT_TIMEOUT_SECONDS", 0)
    with semaphore, pytest.raises(UnavailableError, match="Too many requests are waiting"):
        drafts.load_draft(site, item)
    assert len(get_queued_jobs(site, "draft-item")) == 1, "the job is still submitted"
    for _ in range(2):
        with pytest.raises(UnavailableError, match="Timed out waiting"):
            drafts.load_draft(site, item)


def test_cancelling_queued_job_notifies_waiters(site):
    job_id, notification_file = submit_job(site, Adapt()), site.data / notifications.JOB_FINISHED_FILE
    notification_file.unlink(missing_ok=True)
    lifecycle.cancel_job(site, "admin", job_id)
    assert notifications.get_notification_time(notification_file)


def test_draft_job_skips_deleted_patient(site):
    item = run_selection(site)[0]
    submit_job(site, DraftItem(item=item.id))
    records.delete_patient(site, "admin", item.case.patient)
    run_queued_job(site, "draft-item")
    assert run_queued_job(site, "draft")["drafts"] == CASE_COUNT - 1
    assert not site.get_case_directory(item.case_id).exists()


@pytest.mark.parametrize("patched_name", ["load_model_input", "masks.encode_stack"])
def test_patient_deletion_during_draft_generation_succeeds(site, monkeypatch, patched_name):
    first_item = min(run_selection(site), key=lambda item: item.created)
    original_function = attrgetter(patched_name)(draft)

    def delete_patient_then_call(*arguments):
        monkeypatch.undo()
        records.delete_patient(site, "admin", first_item.case.patient)
        return original_function(*arguments)

    monkeypatch.setattr(f"{draft.__name__}.{patched_name}", delete_patient_then_call)
    run_queued_job(site, "draft")
    assert (
        len(get_drafted_item_ids(site)) == CASE_COUNT - 1
        and not site.get_case_directory(first_item.case_id).exists()
    )


def test_missing_draft_is_generated_on_request_or_error_is_reported(start_target, tmp_path):
    with start_target(tmp_path, cases=2) as target:
        target.run_job(Select(slices=2))
        target.wait_for_jobs()
        intact_item, damaged_item = target.admin.list_queue_items()
        expected = read_voxels(target.admin.download_draft(intact_item.id, tmp_path / "first"))
        for file in target.site.data.glob("cases/*/item-*"):
            file.unlink()
        assert np.array_equal(read_voxels(target.admin.download_draft(intact_item.id, tmp_path)), expected)
        (target.site.data / "cases" / damaged_item.case_id / "voxels.npy").unlink()
        response = target.admin.http.get(f"/queue/{damaged_item.id}/draft")
        assert response.status_code == 503
        assert (
            "could not be generated. Integrity error" in response.text
            and "voxels.npy is missing" in response.text
        )
        assert [job.state for job in target.admin.list_jobs() if job.kind == "draft-item"] == [
            "failed",
            "succeeded",
        ]
