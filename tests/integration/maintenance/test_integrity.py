"""Missing and corrupt files are detected, named, skipped and repaired."""

import json
import shutil

import nibabel
import numpy as np
import pytest

from shared.core.errors import IntegrityError, SfadaError
from shared.imaging.ingest.discovery import discover_cases
from shared.imaging.writers import write_image
from shared.release.bundle import read_bundle_archive, read_bundle_directory
from shared.service.cases import annotations, downloads, records
from shared.service.cases.labels import get_site_labels
from shared.service.cases.segmentations import Segmentation
from shared.service.imports.importer import import_candidates
from shared.service.jobs import lifecycle
from shared.service.jobs.attempt import begin_attempt
from shared.service.maintenance.verification import list_stored_files, record_missing_digests, verify_site
from shared.service.schemas.cases import ImportOptions
from shared.service.storage.tables import FIRST_TASK_ID, Annotation, CaseRow, Job
from source_site.cohort import find_corrupt_cases, select_training_cohort
from source_site.publisher import outbox
from source_site.publishing import releases
from source_site.schemas import TrainRequest
from source_site.tables import Release
from target_site.annotation import drafts
from target_site.jobs.predict import run_predict_job
from target_site.registry import predictions
from target_site.schemas import Adapt, DraftItem, Predict, PullFile, Select
from target_site.sources.connections import SOURCES_FILE, get_source
from target_site.sources.releases import get_upload_directory
from target_site.tables import ModelRow, Prediction, QueueItem
from tests.support.in_process_site import get_rows, import_phantoms, run_cli, start_attempt, submit_job
from tests.support.stored_site import corrupt_file, run_job, source, stored_directory, target

__all__ = ["source", "stored_directory", "target"]


def get_model(site, kind):
    return next(model for model in get_rows(site, ModelRow) if model.kind == kind)


def get_voxels_path(site, case_id):
    return site.get_case_directory(case_id) / "voxels.npy"


def import_file(site, path):
    with discover_cases(path) as discovery:
        return import_candidates(site, "admin", discovery, ImportOptions(contours=False)).cases[0]


def test_corruption_of_any_referenced_file_is_detected(target, source):
    for site in target, source:
        assert verify_site(site) == {}
        patterns = "cases/*/*", "models/*", "releases/*/*"
        paths = {path for pattern in patterns for path in site.data.glob(pattern)}
        assert paths <= {file.path for file in list_stored_files(site)}
        for path in paths:
            path.write_bytes(path.read_bytes() + b"\0")
        assert set(verify_site(site)) == paths
        for path in paths:
            path.unlink()
        assert set(verify_site(site)) == paths


def test_corrupt_file_without_digest_is_not_recorded_as_intact(target):
    annotation = get_rows(target, Annotation)[0]
    paths = {
        get_voxels_path(target, annotation.case_id),
        target.get_case_directory(annotation.case_id) / f"{annotation.id}.npz",
        target.get_weights_path(get_model(target, "source")),
    }
    for path in paths:
        corrupt_file(path)
    record_missing_digests(target)
    assert set(verify_site(target)) == paths


def test_doctor_backup_and_restore_list_missing_files_and_keep_intact_ones(target, tmp_path):
    annotation, model = get_rows(target, Annotation)[0], get_model(target, "adapted")
    case_id = next(case.id for case in get_rows(target, CaseRow) if case.id != annotation.case_id)
    get_voxels_path(target, case_id).unlink()
    (target.get_case_directory(annotation.case_id) / f"{annotation.id}.npz").unlink()
    target.get_weights_path(model).unlink()
    for name in "invitation.json", SOURCES_FILE:  # so that doctor contacts no publisher
        (target.data / name).unlink(missing_ok=True)
    doctor = run_cli("target", "doctor", "--json", "--data", target.data)
    with pytest.raises(SfadaError) as backup_error:
        run_cli("target", "backup", "--data", target.data, tmp_path / "backup")
    (backup_path,) = tmp_path.glob("incomplete-*-backup")
    with pytest.raises(SfadaError) as restore_error:
        run_cli("target", "restore", "--data", tmp_path / "restored", backup_path)
    assert (doctor.exit_code, str(backup_path) in str(backup_error.value)) == (1, True)
    for message in doctor.stdout, str(backup_error.value), str(restore_error.value):
        assert all(row_id in message for row_id in (case_id, annotation.id, model.id))
        assert message.count("Integrity error") == 3
    failed_checks = {row["check"] for row in json.loads(doctor.stdout) if row["verdict"] == "failed"}
    assert failed_checks >= {"cases", "models"}
    for path in target.data.glob("cases/*/*"):
        assert (tmp_path / "restored" / path.relative_to(target.data)).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("damage", ["corrupt", "missing", "directory missing"])
def test_corrupt_image_fails_predict_until_reimported(target, tmp_path, damage):
    (case,) = import_phantoms(target, 1, seed=7)
    scan = records.load_case_scan(target, case.id)
    expected_voxels, prediction_count = np.array(scan.voxels), len(get_rows(target, Prediction))
    (tmp_path / "image.nii").write_bytes(write_image(scan, case.id, compress=False))
    reoriented = nibabel.load(tmp_path / "image.nii").as_reoriented([[1, -1], [0, 1], [2, -1]])
    nibabel.save(reoriented, tmp_path / "reoriented.nii")
    path = get_voxels_path(target, case.id)
    if damage == "directory missing":
        shutil.rmtree(path.parent)
    else:
        (corrupt_file if damage == "corrupt" else type(path).unlink)(path)
    with pytest.raises(IntegrityError, match=case.id):
        run_job(target, Predict(cases=[case.id]))
    with pytest.raises(IntegrityError, match=case.id):
        downloads.export_image(target, "admin", case.id)
    assert len(get_rows(target, Prediction)) == prediction_count

    imported = import_file(target, tmp_path / "reoriented.nii")
    assert (imported.id, imported.new, "repaired" in imported.notes[0]) == (case.id, False, True)
    assert np.array_equal(records.load_case_scan(target, case.id).voxels, expected_voxels)
    assert list(run_job(target, Predict(cases=[case.id]))["predictions"]) == [case.id]
    assert verify_site(target) == {}


def test_corrupt_release_fails_predict_until_it_is_pulled_again(target, stored_directory):
    model, case_ids = get_model(target, "source"), [case.id for case in get_rows(target, CaseRow)]
    run_job(target, Predict(cases=case_ids[:1], model=model.id))
    corrupt_file(target.get_weights_path(model))
    request, prediction_count = (
        Predict(cases=case_ids[1:2], model=model.id),
        len(get_rows(target, Prediction)),
    )
    with pytest.raises(IntegrityError, match=model.id):
        run_job(target, request)
    assert len(get_rows(target, Prediction)) == prediction_count
    bundle = read_bundle_archive(stored_directory / "release.zip", get_source(target).invitation.public_key)
    bundle.save(get_upload_directory(target, model.release_id))
    run_job(target, PullFile(release=model.release_id))
    assert verify_site(target) == {}
    assert list(run_job(target, request)["predictions"]) == case_ids[1:2]


def test_corrupt_prediction_and_draft_are_recomputed(target):
    item = get_rows(target, QueueItem)[0]
    request = Predict(cases=[item.case_id])
    prediction_id = run_job(target, request)["predictions"][item.case_id]
    expected_content = predictions.export_prediction(target, "admin", prediction_id, "nifti").content
    for contour_id in prediction_id, item.id:
        corrupt_file(target.get_contour_path(item.case_id, contour_id))
    with pytest.raises(IntegrityError, match=prediction_id):
        predictions.export_prediction(target, "admin", prediction_id, "nifti")
    assert not drafts.has_draft(target, item.case_id, item.id)
    run_job(target, request)
    run_job(target, DraftItem(item=item.id))
    assert predictions.export_prediction(target, "admin", prediction_id, "nifti").content == expected_content
    assert verify_site(target) == {}


def test_resubmitted_annotation_repairs_its_file(target):
    case = get_rows(target, CaseRow)[0]

    def submit_annotation():
        with target.db.write() as session:
            segmentation = Segmentation.from_fully_reviewed(
                get_site_labels(session, FIRST_TASK_ID), np.ones(case.grid.stack_shape, np.uint8)
            )
            submission = annotations.Submission(segmentation, "admin", "correction")
            return submission.append_version(target, session, session.get(CaseRow, case.id)).id

    annotation_id = submit_annotation()
    corrupt_file(target.get_case_directory(case.id) / f"{annotation_id}.npz")
    with pytest.raises(IntegrityError, match=annotation_id):
        downloads.export_annotation(target, "admin", annotation_id, "nifti")
    assert submit_annotation() == annotation_id
    assert verify_site(target) == {}


def test_predict_skips_and_reports_corrupt_and_deleted_cases(target):
    corrupt_case, deleted_case, intact_case = import_phantoms(target, 3, seed=7)
    job_id = submit_job(target, Predict(cases=[corrupt_case.id, deleted_case.id, intact_case.id]))
    corrupt_file(get_voxels_path(target, corrupt_case.id))
    records.delete_case(target, "admin", deleted_case.id)
    workflow_id = next(job.workflow_id for job in get_rows(target, Job) if job.id == job_id)
    run_predict_job(target, begin_attempt(target, job_id, workflow_id))
    result = lifecycle.get_job(target, job_id).result
    assert list(result["predictions"]) == [intact_case.id]
    assert {entry["name"] for entry in result["left_out"]} == {corrupt_case.name, deleted_case.id}


def test_select_and_adapt_skip_corrupt_case_and_rebuild_caches(target):
    corrupt_case, _ = import_phantoms(target, 2, seed=7)
    corrupt_file(get_voxels_path(target, corrupt_case.id))
    assert corrupt_case.name in [entry["name"] for entry in run_job(target, Select(slices=1))["left_out"]]
    cache_paths = list(target.cache_directory.glob("*/slices-*"))
    expected_contents = [path.read_bytes() for path in cache_paths]
    cache_paths[0].write_bytes(expected_contents[0][:200])
    corrupt_file(cache_paths[1])
    (entry,) = run_job(target, Adapt(steps=1))["left_out"]
    assert (entry["name"], corrupt_case.id in entry["cause"]) == (corrupt_case.name, True)
    assert [path.read_bytes() for path in cache_paths] == expected_contents


def test_source_repairs_outbox_and_rejects_export_of_corrupt_release(source):
    release = next(row for row in get_rows(source, Release) if row.state == "published")
    copy_directory = outbox.get_release_directory(source.settings.outbox, release.id)
    source.run_maintenance()
    corrupt_file(copy_directory / "weights.safetensors")
    source.run_maintenance()
    assert read_bundle_directory(copy_directory, source.public_key).manifest == release.manifest
    corrupt_file(source.get_release_directory(release.id) / "weights.safetensors")
    with pytest.raises(IntegrityError, match=release.id):
        releases.export_release(source, "admin", release.id)


def test_source_cohort_excludes_and_reports_corrupt_case(create_site):
    source = create_site("source")
    corrupt_case = import_phantoms(source, 7)[0]
    corrupt_file(get_voxels_path(source, corrupt_case.id))
    corrupt_cases = find_corrupt_cases(source, start_attempt(source, TrainRequest()))
    with source.db.read() as session:
        cohort = select_training_cohort(source, session, corrupt_cases)
    assert corrupt_case.id not in [case.id for case in cohort.cases]
    assert [entry.name for entry in cohort.excluded_cases if corrupt_case.id in entry.cause] == [
        corrupt_case.name
    ]
