"""Deleting a single case, model, prediction or draft release, and evicting caches."""

import os

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import update

from sfada.server import launcher
from shared.core.errors import ConflictError
from shared.service.maintenance.cache_eviction import GIB, evict_cache
from shared.service.maintenance.verification import verify_site
from shared.service.storage.tables import CaseRow, FileDigest, SavedWork
from source_site.publishing.deletion import delete_release
from source_site.tables import Release
from target_site.annotation import effort
from target_site.app import create_app
from target_site.registry import models
from target_site.schemas import DraftItem
from target_site.tables import ModelRow, Prediction, QueueItem
from tests.support.in_process_site import get_rows
from tests.support.stored_site import run_job, source, stored_directory, target

__all__ = ["source", "stored_directory", "target"]
# FastAPI suppresses this warning only for models that are built eagerly, and sfada's use `defer_build`.


@pytest.fixture
def client(target):
    assert verify_site(target) == {}
    headers = {"Authorization": f"Bearer {launcher.issue_admin_token(target)}"}
    with TestClient(create_app(target), headers=headers) as client:
        yield client


def assert_no_files_remain(site, row_id):
    assert list(site.data.rglob(f"*{row_id}*")) == []
    assert [row.path for row in get_rows(site, FileDigest) if row_id in row.path] == []
    assert verify_site(site) == {}


def delete_resource(client, path, interface):
    if interface == "api":
        return client.delete(f"/v1{path}")
    page_path = "/predictions" if path.startswith("/predictions") else path
    assert f'"{path}/delete"' in client.get(page_path).text
    return client.post(f"{path}/delete")


@pytest.mark.parametrize("interface", ["api", "page"])
def test_delete_case_keeps_other_cases_of_patient(target, client, interface):
    case_id = get_rows(target, Prediction)[0].case_id
    expected_ids = [case.id for case in get_rows(target, CaseRow) if case.id != case_id]
    with target.db.write() as session:
        session.execute(update(CaseRow).values(patient="shared"))
    assert delete_resource(client, f"/cases/{case_id}", interface).is_success
    assert [case.id for case in get_rows(target, CaseRow)] == expected_ids
    assert_no_files_remain(target, case_id)
    assert client.delete(f"/v1/cases/{case_id}").status_code == 404


@pytest.mark.parametrize("interface", ["api", "page"])
def test_delete_prediction_removes_its_file(target, client, interface):
    prediction_id = get_rows(target, Prediction)[0].id
    assert delete_resource(client, f"/predictions/{prediction_id}", interface).is_success
    assert prediction_id not in [row.id for row in get_rows(target, Prediction)]
    assert_no_files_remain(target, prediction_id)


def test_delete_prediction_with_unsubmitted_edits_requires_discard_edits(target, client):
    prediction = get_rows(target, Prediction)[0]
    saved_state = SavedWork(window="", revision=1, labels=[], slices={}, has_edits=True, author="Ada")
    saved_state.sheet_id, saved_state.case_id = prediction.id, prediction.case_id
    with target.db.write() as session:
        session.add(saved_state)
    assert "Ada has unsubmitted edits" in client.delete(f"/v1/predictions/{prediction.id}").text
    assert client.delete(f"/v1/predictions/{prediction.id}?discard_edits=true").status_code == 204
    assert prediction.id not in [row.sheet_id for row in get_rows(target, SavedWork)]


@pytest.mark.parametrize("interface", ["api", "page"])
def test_delete_model_rejects_model_in_use_and_keeps_queue_history(target, client, interface):
    model_ids = {model.kind: model.id for model in get_rows(target, ModelRow)}
    path = f"/models/{model_ids['adapted']}"
    models.activate_model(target, "admin", model_ids["adapted"], override=True)
    assert "is the active model" in client.delete(f"/v1{path}").text
    assert client.delete(f"/v1/models/{model_ids['source']}").status_code == 409
    models.activate_model(target, "admin", model_ids["source"], override=True)
    with target.db.write() as session:
        session.execute(update(QueueItem).values(draft_model_id=model_ids["adapted"], state="open"))
    assert "open queue items" in client.delete(f"/v1{path}").text
    item = next(item for item in get_rows(target, QueueItem) if item.closed)
    with target.db.write() as session:
        session.execute(update(QueueItem).values(state="done", closed=item.closed))
    assert delete_resource(client, path, interface).is_success
    assert_no_files_remain(target, model_ids["adapted"])
    assert {row.model_kind for row in effort.summarise_effort(target)} == {"deleted"}
    target.get_contour_path(item.case_id, item.id).unlink()
    assert run_job(target, DraftItem(item=item.id))["drafts"] == 1


def test_delete_release_accepts_only_drafts(source):
    release_id = next(row.id for row in get_rows(source, Release) if row.state == "published")
    with pytest.raises(ConflictError, match="Only a draft"):
        delete_release(source, "admin", release_id)
    with source.db.write() as session:
        session.get(Release, release_id).state = "draft"
    delete_release(source, "admin", release_id)
    assert not source.get_release_directory(release_id).exists()
    assert verify_site(source) == {}


def test_eviction_removes_least_recently_used_files_when_no_job_runs(create_site):
    site = create_site("source", cache_max_gib=2500 / GIB)
    paths = [site.cache_directory / f"case-{index}" / "slices.npy" for index in range(4)]
    for age, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        path.write_bytes(bytes(1000))
        os.utime(path, (100 - age, 100 - age))
    with site.hold_work_lock():
        evict_cache(site)
    assert all(path.exists() for path in paths)
    evict_cache(site)
    assert [path.exists() for path in paths] == [True, True, False, False]
