"""Contour pairing, approval status and retrieval failures in imports from a real Orthanc."""

import itertools
import zlib

import pytest

from sfada.server import launcher
from shared.core.errors import NotFoundError, SfadaError
from shared.service.cases import annotations
from shared.service.cases.records import get_case
from shared.service.imports.import_jobs import import_from_pacs
from shared.service.schemas.cases import ImportReport
from shared.service.schemas.jobs import ImportFromPacs, PacsSeriesId
from shared.service.storage.tables import Job
from tests.shared.imaging.dicom.test_pairing import (
    make_sibling_series,
    save_rtstruct,
    save_rtstruct_without_series_uid,
)
from tests.support.imaging import builders
from tests.support.imaging.studies import StudyWriter
from tests.support.in_process_site import get_rows, start_attempt
from tests.support.system.orthanc import PASSWORD, USERNAME, start_orthanc

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def storage_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("orthanc")


@pytest.fixture(scope="module")
def orthanc(storage_directory):
    with start_orthanc(storage_directory) as server:
        yield server


@pytest.fixture(scope="module")
def site(orthanc, tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("source") / "data"
    launcher.create_site("source", data_directory)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"URL": orthanc.url, "USERNAME": USERNAME, "PASSWORD": PASSWORD}.items():
            patch.setenv(f"SFADA_PACS_{name}", value)
        settings = launcher.load_settings("source", data_directory)
    with launcher.open_site(settings) as opened_site:
        yield opened_site


@pytest.fixture
def t1(request, tmp_path):
    """Write a series with a unique patient ID and unique voxels under `tmp_path`, and return it."""
    seed = zlib.crc32(request.node.name.encode())
    series = builders.make_series(voxels=builders.make_scan(seed=seed).voxels, PatientID=f"P{seed}")
    series.write(tmp_path / "t1")
    return series


def import_series(site, *series, **options):
    series_ids = [
        PacsSeriesId(study_uid=item.first.StudyInstanceUID, series_uid=item.first.SeriesInstanceUID)
        for item in series
    ]
    attempt = start_attempt(site, ImportFromPacs(series=series_ids, **options))
    import_from_pacs(site, attempt)
    return ImportReport(**next(job.result for job in get_rows(site, Job) if job.id == attempt.job_id))


def get_drawn_slices(site, report):
    (case,) = report.cases
    return [row.drawn["GTVp"] for row in annotations.list_annotations(site, case.id)]


@pytest.mark.parametrize("same_study", [True, False])
def test_contours_referencing_t2_are_not_paired_with_t1(orthanc, site, t1, tmp_path, same_study):
    t2 = make_sibling_series(t1, **{} if same_study else {"StudyInstanceUID": "1.2.3.4"})
    t2.write(tmp_path / "t2")
    save_rtstruct(t2, tmp_path / "rs-t2", 5, StudyInstanceUID=t1.first.StudyInstanceUID)
    orthanc.upload_files(tmp_path)
    with pytest.raises(SfadaError, match=r"No contour was found.*refers to another series"):
        import_series(site, t1)
    save_rtstruct(t1, tmp_path / "rs-t1", 2)
    orthanc.upload_files(tmp_path / "rs-t1")
    report = import_series(site, t1)
    assert get_drawn_slices(site, report) == [[2]]
    assert t2.first.SeriesInstanceUID in " ".join(report.notes)


def test_pairing_by_frame_of_reference_only_is_reported(orthanc, site, t1, tmp_path):
    save_rtstruct(make_sibling_series(t1), tmp_path / "rs", 3)
    orthanc.upload_files(tmp_path)
    report = import_series(site, t1)
    assert get_drawn_slices(site, report) == [[3]]
    assert "frame of reference alone" in " ".join(report.cases[0].notes)


def test_approval_status_and_contour_series_select_structure_set(orthanc, site, t1, tmp_path):
    save_rtstruct(t1, tmp_path / "rejected", 1, ApprovalStatus="REJECTED")
    orthanc.upload_files(tmp_path)
    with pytest.raises(SfadaError, match="REJECTED"):
        import_series(site, t1)

    unapproved_uids = [save_rtstruct(t1, tmp_path / f"rs{i}", i, ApprovalStatus="UNAPPROVED") for i in (2, 3)]
    orthanc.upload_files(tmp_path)
    with pytest.raises(SfadaError, match=f"contour_series.*{', '.join(sorted(unapproved_uids))}"):
        import_series(site, t1)

    save_rtstruct(t1, tmp_path / "approved", 4, ApprovalStatus="APPROVED")
    orthanc.upload_files(tmp_path)
    report = import_series(site, t1)
    assert get_drawn_slices(site, report) == [[4]] and "APPROVED" in " ".join(report.cases[0].notes)

    assert get_drawn_slices(site, import_series(site, t1, contour_series=unapproved_uids[:1])) == [[4], [2]]
    with pytest.raises(NotFoundError, match=r"no RTSTRUCT or SEG series 1\.2\.3"):
        import_series(site, t1, contour_series=["1.2.3"])


@pytest.mark.parametrize(
    ("damage", "has_rtstruct"), list(itertools.product(["pixels", "storage"], [True, False]))
)
def test_unreadable_seg_is_reported_and_image_is_imported(
    orthanc, storage_directory, site, t1, tmp_path, damage, has_rtstruct
):
    seg = builders.make_seg(t1, {"GTVp": builders.make_lesion_mask()})
    if damage == "pixels":
        seg.PixelData = seg.PixelData[:4]
    builders.save_dataset(seg, tmp_path / "seg")
    if has_rtstruct:
        save_rtstruct(t1, tmp_path / "rs", 3)
    orthanc.upload_files(tmp_path)
    if damage == "storage":
        for path in storage_directory.glob("??/??/*"):
            if seg.SOPInstanceUID.encode() in path.read_bytes():
                path.unlink()
    report = import_series(site, t1)
    assert get_drawn_slices(site, report) == ([[3]] if has_rtstruct else [])
    assert ["SEG" in refused.name for refused in report.refused] == [True]


def test_contours_referencing_only_t2_instances_are_not_paired_with_t1(orthanc, site, t1, tmp_path):
    t2 = make_sibling_series(t1)
    t2.write(tmp_path / "t2")
    save_rtstruct_without_series_uid(t2, tmp_path / "rs-t2")
    save_rtstruct(t1, tmp_path / "rs-t1", 2)
    orthanc.upload_files(tmp_path)
    report = import_series(site, t1)
    assert get_drawn_slices(site, report) == [[2]]
    assert t2.first.SeriesInstanceUID in " ".join(report.notes)


def test_series_of_one_study_are_imported_as_channels_of_one_case(orthanc, site, tmp_path):
    study = StudyWriter(tmp_path, "P-channels")
    t2, t1c = study.add_series("T2", offset=5), study.add_series("T1c")
    outline = builders.make_rectangle(t2.grid, 4)
    builders.save_dataset(builders.make_rtstruct(t2, {"GTVp": [outline]}), tmp_path / "contours.dcm")
    orthanc.upload_files(*(path for path in tmp_path.rglob("*") if path.is_file()))
    report = import_series(site, t2, t1c, channels=["T1c", "T2"])
    assert get_drawn_slices(site, report) == [[4]] and report.refused == []
    assert get_case(site, report.cases[0].id).channel_names == ("T1c", "T2")
