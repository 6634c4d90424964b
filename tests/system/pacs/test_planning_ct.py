"""Validate output on the planning CT with plastimatch and dciodvfy, and import its approval from Orthanc."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK

from shared.imaging.ingest.readers import read_scan
from shared.imaging.model.grid import apply_affine
from shared.imaging.planning.export import export_on_planning_ct
from shared.service.schemas.jobs import ImportFromPacs, PacsSeriesId
from target_site.registry.predictions import export_prediction
from target_site.tables import Agreement
from tests.support.imaging import builders, head_phantom
from tests.support.imaging.head_phantom import CT_GRID, MR_GRID, MR_TO_CT, locate_voxels
from tests.support.in_process_site import get_rows
from tests.support.predicted_case import (
    approve_rtstruct,
    import_series,
    make_predicted_classes,
    store_prediction,
)
from tests.support.stored_site import run_job
from tests.support.system.orthanc import PASSWORD, USERNAME, start_orthanc
from tests.system.pacs.test_dicom_tools import LABELS, run_dciodvfy

pytestmark = pytest.mark.system
CLASSES = np.zeros(MR_GRID.shape, np.uint8)
CLASSES[8:14, 40:60, 50:70], CLASSES[3:7, 70:80, 30:40] = 1, 2


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("planning")
    series = head_phantom.make_phantom_pair()
    mr, ct = (read_scan(item.write(directory / item.first.Modality)) for item in series)
    export = export_on_planning_ct(CLASSES, mr, ct, LABELS, "case-1", split_nodes=True)
    (directory / "rs.dcm").write_bytes(export.rtstruct)
    (directory / "reg.dcm").write_bytes(export.spatial_registration)
    same_study = export_on_planning_ct(CLASSES, replace(mr, study_uid=ct.study_uid), ct, LABELS, "case-1")
    (directory / "same-study.dcm").write_bytes(same_study.spatial_registration)
    builders.write_volume(directory / "ct.nrrd", ct.voxels, ct.grid)
    return directory


@pytest.mark.parametrize(
    ("name", "definition"),
    [("rs", "RTStructureSet"), ("reg", "SpatialRegistration"), ("same-study", "SpatialRegistration")],
)
def test_dciodvfy_reports_no_errors(directory, name, definition):
    report, errors = run_dciodvfy(directory / f"{name}.dcm")
    assert definition in report
    assert errors == []


def run_plastimatch(*arguments):
    subprocess.run(["plastimatch", *arguments], check=True, capture_output=True)


def compute_centroid(path):
    return locate_voxels(CT_GRID)[SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)) > 0.5].mean(axis=0)


def get_expected_centroid(value):
    return apply_affine(MR_TO_CT, locate_voxels(MR_GRID)[value == CLASSES].mean(axis=0))


def test_plastimatch_places_contours_within_1_mm(directory):
    arguments = ["--input", directory / "rs.dcm", "--fixed", directory / "ct.nrrd", "--prefix-format", "nrrd"]
    run_plastimatch("convert", *arguments, "--output-prefix", directory / "masks")
    for value, name in enumerate(["GTVp", "GTVn1"], start=1):
        actual = compute_centroid(directory / "masks" / f"{name}.nrrd")
        assert np.linalg.norm(actual - get_expected_centroid(value)) < 1


@pytest.mark.parametrize("imported_modality", ["MR", "RTSTRUCT"])
def test_pacs_import_records_approved_structure_set(create_site, tmp_path, imported_modality):
    target = create_site("target")
    mr = builders.make_planning_pair()[0]
    prediction = store_prediction(
        target, import_series(target, mr, tmp_path / "mr"), make_predicted_classes()
    )
    approved = approve_rtstruct(export_prediction(target, "admin", prediction.id, "rtstruct").content)
    builders.save_dataset(approved, tmp_path / "mr" / "rs")
    imported = mr.first if imported_modality == "MR" else approved
    series = PacsSeriesId(study_uid=imported.StudyInstanceUID, series_uid=imported.SeriesInstanceUID)
    with start_orthanc(tmp_path / "orthanc") as orthanc:
        orthanc.upload_files(tmp_path / "mr")
        pacs = {"pacs_url": orthanc.url, "pacs_username": USERNAME, "pacs_password": PASSWORD}
        target.settings = type(target.settings)(data=target.data, **pacs)
        (case,) = run_job(target, ImportFromPacs(series=[series]))["cases"]
    assert (case["id"], case["annotated"]) == (prediction.case_id, True)
    assert [row.prediction_id for row in get_rows(target, Agreement)] == [prediction.id]
