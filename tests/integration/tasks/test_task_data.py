"""Task administration, and a patient who is in two tasks."""

import pytest

from sfada.server import launcher
from shared.core.base_models import Paging
from shared.core.errors import ConflictError, InvalidInputError
from shared.imaging.ingest.discovery import discover_cases
from shared.service.cases import labels, records
from shared.service.imports.importer import import_candidates
from shared.service.jobs import lifecycle
from shared.service.schemas.cases import ImportOptions
from shared.service.storage.tables import FIRST_TASK_ID, CaseRow, TaskRow
from target_site.registry import pool
from target_site.schemas import Select
from target_site.tables import HoldoutCase, Release
from target_site.tasks import administration
from target_site.tasks.release_assignment import choose_release_task
from tests.shared.release.test_bundle import create_description
from tests.support.in_process_site import get_rows, run_cli, submit_job
from tests.support.running_site import write_small_phantoms
from tests.support.stored_site import stored_directory, target  # noqa: F401


@pytest.fixture
def site(create_site):
    site = create_site("target")
    site.glioma_id = administration.create_task(site, "admin", "glioma").id
    return site


@pytest.fixture
def image_path(tmp_path):
    return next((write_small_phantoms(tmp_path / "phantoms", "target", 1) / "images").iterdir())


def import_image(site, path, task, patient=None):
    with discover_cases(path) as discovery:
        return import_candidates(site, "admin", discovery, ImportOptions(task=task, patient=patient)).cases[0]


@pytest.mark.parametrize("patients", [(None, None), ("P1", None), (None, "P1")])
def test_patient_deletion_removes_image_from_every_task(site, image_path, patients):
    cases = [
        import_image(site, image_path, *options)
        for options in zip(("default", "glioma"), patients, strict=True)
    ]
    assert [case.new for case in cases] == [True, True]
    assert not import_image(site, image_path, "glioma").new
    (patient,) = {case.patient for case in get_rows(site, CaseRow)}
    assert patient == ("P1" if any(patients) else cases[0].name)
    assert set(records.delete_patient(site, "admin", patient).cases) == {case.id for case in cases}
    assert list((site.data / "cases").iterdir()) == []


def test_image_of_another_patient_is_rejected_in_second_task(site, image_path):
    import_image(site, image_path, "default", "P1")
    with pytest.raises(ConflictError, match="another patient"):
        import_image(site, image_path, "glioma", "P2")
    assert len(get_rows(site, CaseRow)) == len(list((site.data / "cases").iterdir())) == 1


def test_holdout_set_and_backup_keep_tasks_separate(site, image_path, tmp_path):
    import_image(site, image_path, "default", "P1")
    glioma_case = import_image(site, image_path, "glioma")
    with site.db.write() as session:
        session.add(HoldoutCase(case_id=glioma_case.id))
    run_cli("target", "backup", tmp_path / "backup", "--data", site.data)
    run_cli("target", "restore", tmp_path / "backup", "--data", tmp_path / "restored")
    with launcher.open_site(launcher.load_settings("target", tmp_path / "restored")) as restored:
        assert administration.list_tasks(restored, Paging()) == administration.list_tasks(site, Paging())
        with restored.db.read() as session:
            assert pool.get_holdout_patients(session, site.glioma_id) == {"P1"}
            assert pool.get_holdout_patients(session, FIRST_TASK_ID) == set()


def test_only_unused_task_can_be_deleted(site, image_path):
    case = import_image(site, image_path, "GLIOMA")
    with pytest.raises(ConflictError, match="still has cases"):
        administration.delete_task(site, "admin", site.glioma_id)
    records.delete_case(site, "admin", case.id)
    administration.delete_task(site, "admin", site.glioma_id)
    with pytest.raises(ConflictError, match="only task"):
        administration.delete_task(site, "admin", FIRST_TASK_ID)


def test_task_name_is_unique_and_differs_from_ids(site):
    with pytest.raises(ConflictError, match="already"):
        administration.rename_task(site, "admin", FIRST_TASK_ID, "Glioma")
    with pytest.raises(InvalidInputError, match="form of an ID"):
        administration.create_task(site, "admin", FIRST_TASK_ID)


def test_queued_job_keeps_its_task_when_tasks_change(create_site):
    site = create_site("target")
    default_job_id = submit_job(site, Select())
    glioma_id = administration.create_task(site, "admin", "glioma").id
    named_job_id = submit_job(site, Select(task="glioma"))
    administration.rename_task(site, "admin", glioma_id, "brain")
    assert lifecycle.get_job(site, default_job_id).request["task"] == FIRST_TASK_ID
    assert lifecycle.get_job(site, named_job_id).request["task"] == glioma_id


def test_stored_site_has_one_task_that_rejects_unrelated_release(target):  # noqa: F811
    assert [task.id for task in get_rows(target, TaskRow)] == [FIRST_TASK_ID]
    assert {row.task_id for row in (*get_rows(target, CaseRow), *get_rows(target, Release))} == {
        FIRST_TASK_ID
    }
    related = create_description(labels=labels.list_labels(target)[:1])
    unrelated = create_description(labels=[{"name": "Glioma", "value": 1}])
    source_id = "source-0123456789ab"
    with target.db.read() as session:
        assert choose_release_task(session, related, source_id, None) == FIRST_TASK_ID
        assert choose_release_task(session, unrelated, source_id, "default") == FIRST_TASK_ID
        with pytest.raises(ConflictError, match="Add a task"):
            choose_release_task(session, unrelated, source_id, None)
