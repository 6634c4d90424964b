import io
from dataclasses import replace

import numpy as np
import pydicom
import pytest

from shared.core.errors import InvalidInputError
from shared.imaging.dicom.registration import read_registration
from shared.imaging.dicom.rtstruct import read_rtstruct
from shared.imaging.ingest.alignment import rasterise_contours
from shared.imaging.ingest.readers import read_scan
from shared.imaging.model.contours import Registration
from shared.imaging.model.export_metadata import ExportMetadata
from shared.imaging.model.grid import apply_affine
from shared.imaging.model.labels import Label
from shared.imaging.planning.export import export_on_planning_ct
from shared.imaging.planning.resampling import resample_labels
from shared.imaging.writers import write_contours
from shared.learning.data.lesions import label_components
from tests.support.imaging import builders, head_phantom
from tests.support.imaging.head_phantom import CT_GRID, MR_GRID, MR_TO_CT, locate_voxels

LABELS = [Label("GTVp", 1), Label("GTVn", 2)]


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return [
        read_scan(series.write(tmp_path_factory.mktemp("series")))
        for series in head_phantom.make_phantom_pair()
    ]


@pytest.fixture(scope="module")
def classes():
    """A primary tumour, a large node and a node of one voxel."""
    points, centre = locate_voxels(MR_GRID), MR_GRID.corners.mean(axis=0)
    classes = (np.linalg.norm(points - centre - (10, -20, 5), axis=-1) < 18).astype(np.uint8)
    classes[np.linalg.norm(points - centre - (-35, 10, -20), axis=-1) < 10] = 2
    classes[3, 60, 80] = 2
    return classes


def parse_dicom(content):
    return pydicom.dcmread(io.BytesIO(content))


def create_study_registration(mr, ct, is_ct_fixed=True):
    matrices = (MR_TO_CT, np.eye(4)) if is_ct_fixed else (np.eye(4), np.linalg.inv(MR_TO_CT))
    return Registration(dict(zip((mr.frame_of_reference, ct.frame_of_reference), matrices, strict=True)))


def assert_position(export, classes, mr_to_ct):
    primary = read_rtstruct(parse_dicom(export.rtstruct)).structures[0]
    assert primary.is_on_slices(CT_GRID)
    actual, expected = locate_voxels(CT_GRID)[primary.rasterise(CT_GRID)], locate_voxels(MR_GRID, mr_to_ct)
    assert np.linalg.norm(actual.mean(axis=0) - expected[classes == 1].mean(axis=0)) < 1
    assert primary.volume_ml == pytest.approx((classes == 1).sum() * MR_GRID.voxel_ml, rel=0.05)


def test_automatic_registration_is_written_and_marked_for_review(scans, classes):
    mr, ct = scans
    export = export_on_planning_ct(classes, mr, ct, LABELS, "case-1")
    assert_position(export, classes, MR_TO_CT)
    rtstruct, dataset = parse_dicom(export.rtstruct), parse_dicom(export.spatial_registration)
    assert "REVIEW THE REGISTRATION" in rtstruct.StructureSetDescription
    assert "review" in dataset.SeriesDescription
    assert rtstruct.StudyInstanceUID == dataset.StudyInstanceUID == ct.study_uid
    assert rtstruct.FrameOfReferenceUID == dataset.FrameOfReferenceUID == ct.frame_of_reference
    assert read_rtstruct(rtstruct).automatic
    registration = read_registration(dataset)
    matrix = registration.compute_transform(mr.frame_of_reference, ct.frame_of_reference)
    assert np.allclose(matrix, export.link.mr_to_ct)

    repeated = export_on_planning_ct(classes, mr, ct, LABELS, "case-1", [registration])
    assert (repeated.rtstruct, repeated.spatial_registration) == (
        export.rtstruct,
        export.spatial_registration,
    )


@pytest.mark.parametrize("is_ct_fixed", [True, False])
def test_study_registration_is_used_in_either_direction(scans, classes, is_ct_fixed):
    registration = create_study_registration(*scans, is_ct_fixed)
    export = export_on_planning_ct(classes, *scans, LABELS, "case-1", [registration])
    assert (export.link.method, export.spatial_registration) == ("study", None)
    assert_position(export, classes, MR_TO_CT)


def test_shared_frame_of_reference_needs_no_registration(scans, classes):
    mr, ct = scans
    translation = head_phantom.make_rigid_matrix(degrees=(0, 0, 0))
    grid = replace(mr.grid, origin=tuple(apply_affine(translation, mr.grid.origin)))
    mr = replace(mr, grid=grid, frame_of_reference=ct.frame_of_reference)
    export = export_on_planning_ct(classes, mr, ct, LABELS, "case-1")
    assert (export.link.method, export.spatial_registration) == ("same_frame", None)
    assert_position(export, classes, translation)


@pytest.mark.parametrize("keyword", ["PatientID", "PatientBirthDate"])
def test_ct_of_another_patient_is_rejected(scans, classes, keyword):
    mr, ct = scans
    source = replace(ct.dicom, attributes=ct.dicom.attributes | {keyword: "19990101"})
    ct = replace(ct, dicom=source, frame_of_reference=mr.frame_of_reference)
    with pytest.raises(InvalidInputError, match=f"different patients: their {keyword}"):
        export_on_planning_ct(classes, mr, ct, LABELS, "case-1")


def test_contour_outside_ct_is_rejected(scans, classes):
    mr, ct = scans
    ct = replace(ct, grid=replace(ct.grid, origin=(-100, -110, -16)))
    with pytest.raises(InvalidInputError, match='"GTVn" lies outside the planning CT'):
        export_on_planning_ct(classes, mr, ct, LABELS, "case-1", [create_study_registration(mr, ct)])


def test_partial_annotation_is_rejected(scans, classes):
    metadata = ExportMetadata(reviewed=np.eye(MR_GRID.slice_count, 2, dtype=bool))
    with pytest.raises(InvalidInputError, match="partial"):
        export_on_planning_ct(classes, *scans, LABELS, "case-1", automatic=False, metadata=metadata)


def test_each_node_is_one_roi_on_ct(scans, classes):
    registrations = [create_study_registration(*scans)]
    export = export_on_planning_ct(classes, *scans, LABELS, "case-1", registrations, split_nodes=True)
    structures = read_rtstruct(parse_dicom(export.rtstruct)).structures
    assert [item.name for item in structures] == ["GTVp", "GTVn1", "GTVn2"]
    assert structures[1].volume_ml > structures[2].volume_ml > 0


def test_split_nodes_are_imported_as_one_label(scans):
    mr = scans[0]
    classes = np.zeros(MR_GRID.shape, np.uint8)
    classes[5, 10, 0:70:2], classes[8:10, 20:30, 20:60:20] = 2, 1
    content = write_contours(classes, mr, LABELS, "rtstruct", "case-1", automatic=False, split_nodes=True)
    contours = read_rtstruct(parse_dicom(content))
    assert [item.name for item in contours.structures] == ["GTVp", *(f"GTVn{n}" for n in range(1, 30))]
    assert np.array_equal(rasterise_contours(contours, mr, LABELS).classes, classes)
    with pytest.raises(InvalidInputError, match="split_nodes requires"):
        write_contours(classes, mr, LABELS, "nifti", "case-1", split_nodes=True)


def test_resampling_to_coarse_grid_keeps_every_one_voxel_node():
    source = builders.make_grid((130, 130, 60), (0.4, 0.4, 0.6), (0, 0, 0), builders.OBLIQUE)
    target = builders.make_grid((90, 90, 24), (1.2, 1.2, 5.0), (-30, -30, -30))
    classes = np.zeros(source.shape, np.uint8)
    classes[3::29, 5::31, 5::37] = 1
    resampled = resample_labels(classes, source, target, np.eye(4))
    assert label_components(resampled > 0)[1] == classes.sum() == 40
