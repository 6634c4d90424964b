"""Write a rigid registration as a DICOM Spatial Registration (PS3.3 A.39.1)."""

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset

from shared.imaging.dicom.registration import AUTOMATIC_CONTENT_LABEL
from shared.imaging.dicom.writers import derived
from shared.imaging.dicom.writers.derived import build_dataset, build_unvalidated_dataset
from shared.imaging.dicom.writers.text_encoding import TextEncoder
from shared.imaging.model.export_metadata import ExportMetadata
from shared.imaging.model.grid import Floats
from shared.imaging.model.scan import Scan

_DESCRIPTION = f"{derived.PRODUCT} automatic registration: review before use"
_IDENTITY_CODE = ("125021", "Frame of Reference Identity")
_IMAGE_CONTENT_CODE = ("125024", "Image Content-based Alignment")


def write_registration(fixed: Scan, moving: Scan, moving_to_fixed: Floats, metadata: ExportMetadata) -> bytes:
    """Encode the 4x4 LPS matrix `moving_to_fixed` in the study and frame of reference of `fixed`.

    Both scans must be from DICOM. The object's label and descriptions ask for a review.
    """
    source = derived.require_dicom_source(fixed)
    encoder = TextEncoder.from_source(source, ())
    dataset = derived.create_instance(
        fixed, source, uid.SpatialRegistrationStorage, "REG", True, metadata, encoder
    )
    del dataset.SeriesDescription
    dataset.update(
        build_dataset(
            SeriesDescription=_DESCRIPTION,
            Laterality="",
            ContentDate=dataset.InstanceCreationDate,
            ContentTime=dataset.InstanceCreationTime,
            ContentLabel=AUTOMATIC_CONTENT_LABEL,
            ContentDescription=_DESCRIPTION,
            ContentCreatorName="",
            RegistrationSequence=[
                _build_registration_item(fixed, np.eye(4), _IDENTITY_CODE),
                _build_registration_item(moving, moving_to_fixed, _IMAGE_CONTENT_CODE),
            ],
            ReferencedSeriesSequence=[_build_series_reference(fixed)],
        )
    )
    if moving.study_uid in (None, fixed.study_uid):
        dataset.ReferencedSeriesSequence.append(_build_series_reference(moving))
    else:
        study = build_unvalidated_dataset(StudyInstanceUID=moving.study_uid or "")
        study.ReferencedSeriesSequence = [_build_series_reference(moving)]
        dataset.StudiesContainingOtherReferencedInstancesSequence = [study]
    return derived.encode_instance(dataset)


def _build_registration_item(scan: Scan, matrix: Floats, code: tuple[str, str]) -> Dataset:
    step = build_dataset(
        FrameOfReferenceTransformationMatrixType="RIGID",
        FrameOfReferenceTransformationMatrix=[derived.format_decimal(value) for value in matrix.ravel()],
    )
    method = build_dataset(CodeValue=code[0], CodingSchemeDesignator="DCM", CodeMeaning=code[1])
    item = build_unvalidated_dataset(FrameOfReferenceUID=derived.get_frame_of_reference(scan))
    item.ReferencedImageSequence = derived.build_instance_references(derived.require_dicom_source(scan))
    item.MatrixRegistrationSequence = [
        build_dataset(MatrixSequence=[step], RegistrationTypeCodeSequence=[method])
    ]
    return item


def _build_series_reference(scan: Scan) -> Dataset:
    series = build_unvalidated_dataset(SeriesInstanceUID=scan.series_uid or "")
    series.ReferencedInstanceSequence = derived.build_instance_references(derived.require_dicom_source(scan))
    return series
