"""Build and encode the modules and image references that exported RTSTRUCT and SEG objects share."""

import hashlib
import io
import re
import uuid
from collections.abc import Iterable, Sequence
from datetime import UTC
from importlib.metadata import version
from typing import Any

from pydicom import config, dcmwrite, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR

from shared.core.errors import InvalidInputError
from shared.imaging.dicom.writers.text_encoding import TextEncoder
from shared.imaging.model.export_metadata import ExportMetadata
from shared.imaging.model.scan import DicomSource, Scan, SliceNote

PRODUCT = "sfada"
_TYPE_2_KEYWORDS = (
    "PatientName PatientID PatientBirthDate PatientSex StudyDate StudyTime StudyID AccessionNumber "
    "ReferringPhysicianName PositionReferenceIndicator"
)
_SERIES_NUMBER = 9001
_TRUNCATION_SUFFIX = " and more: see the queue item."


def _derive_uid(seed: str) -> str:
    """Return a UUID-derived UID for `seed`. Its top bit is set, so that it always has 44 characters."""
    number = int.from_bytes(hashlib.sha256(seed.encode()).digest()[:16]) | 1 << 127
    return f"2.25.{uuid.UUID(int=number, version=8).int}"


_INSTANCE_UID_PLACEHOLDER = _derive_uid("instance")
_SERIES_UID_PLACEHOLDER = _derive_uid("series")
DIMENSION_UID_PLACEHOLDER = _derive_uid("dimension organization")


def build_dataset(**attributes: Any) -> Dataset:
    """Build a dataset from DICOM keywords and values, with pydicom's validation."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def format_decimal(value: float) -> str:
    """Format `value` within the 16-character limit of a Decimal String."""
    return f"{value + 0.0:.9g}"


def build_unvalidated_dataset(**attributes: str | bytes) -> Dataset:
    """Build a dataset without validation, so that nonconforming source values are preserved."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        dataset.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=config.IGNORE))
    return dataset


def require_dicom_source(scan: Scan) -> DicomSource:
    """Return the DICOM attributes of `scan`. Raise `InvalidInputError` if it has none."""
    if scan.dicom is None:
        raise InvalidInputError(
            "RTSTRUCT and SEG refer to DICOM slices, and this case was not imported from DICOM. "
            "Request nifti or seg-nrrd."
        )
    return scan.dicom


def get_frame_of_reference(scan: Scan) -> str:
    """Return the scan's Frame of Reference UID, or else one derived from its series UID."""
    return scan.frame_of_reference or uid.generate_uid(entropy_srcs=[f"frame of {scan.series_uid}"])


def create_instance(
    scan: Scan,
    source: DicomSource,
    sop_class: str,
    modality: str,
    automatic: bool,
    metadata: ExportMetadata,
    encoder: TextEncoder,
) -> Dataset:
    """Build the patient, study, series and equipment modules. `encode_instance` sets the UIDs."""
    study_uid = uid.generate_uid(entropy_srcs=[f"study of {scan.series_uid}"])
    defaults = dict.fromkeys(_TYPE_2_KEYWORDS.split(), "") | {"StudyInstanceUID": study_uid}
    raw_text = {
        keyword: value.encode("latin-1")
        for keyword, value in source.raw_attributes.items()
        if dictionary_VR(keyword) in CUSTOMIZABLE_CHARSET_VR
    }
    dataset = build_unvalidated_dataset(
        **(defaults | source.attributes | raw_text),
        FrameOfReferenceUID=get_frame_of_reference(scan),
        SeriesDescription=encoder.encode_long_string(_describe_series(scan, automatic, metadata)),
    )
    if encoder.character_set:
        dataset.update(build_unvalidated_dataset(SpecificCharacterSet=encoder.character_set))
    dataset.update(
        build_dataset(
            SOPClassUID=sop_class,
            SOPInstanceUID=_INSTANCE_UID_PLACEHOLDER,
            InstanceCreationDate=f"{metadata.created.astimezone(UTC):%Y%m%d}",
            InstanceCreationTime=f"{metadata.created.astimezone(UTC):%H%M%S}",
            InstanceNumber=1,
            Modality=modality,
            SeriesInstanceUID=_SERIES_UID_PLACEHOLDER,
            SeriesNumber=_SERIES_NUMBER,
            Manufacturer=PRODUCT,
            ManufacturerModelName=PRODUCT,
            DeviceSerialNumber="0",
            SoftwareVersions=version("sfada"),
        )
    )
    return dataset


def describe_content(automatic: bool, metadata: ExportMetadata) -> str:
    """Return a description of the kind of contours, for a Long String."""
    if automatic:
        return f"{PRODUCT} {'FLAGGED ' * bool(metadata.quality_note)}automatic contours, not approved"
    return f"{PRODUCT} partial annotation" if metadata.is_partial else f"{PRODUCT} annotation"


def _describe_series(scan: Scan, automatic: bool, metadata: ExportMetadata) -> str:
    content = describe_content(automatic, metadata)
    if metadata.model_id:
        content = f"{PRODUCT} {'FLAGGED ' * bool(metadata.quality_note)}unapproved {metadata.model_id}"
    return f"{content} on {scan.description}" if scan.description else content


def describe_file(
    scan: Scan,
    metadata: ExportMetadata,
    requested_slices: Sequence[SliceNote],
    provenance: str,
    max_length: int,
) -> str:
    """Return the slices to review, the flags, the model, the source and `provenance`, within `max_length`."""
    model = f"Model {metadata.model_id}. " if metadata.model_id else ""
    source = metadata.transfer_note or f"Source series {scan.series_uid}."
    origin = f"{metadata.quality_note[: max_length // 2]} {model}{source} {provenance}".lstrip()
    return (
        f"{describe_requested_slices(scan, requested_slices, max_length - len(origin) - 1)} {origin}".strip()
    )


def build_slice_reference(source: DicomSource, index: int, with_frame: bool = True) -> Dataset:
    """Build the reference to slice `index`, with its frame number if `with_frame` is true."""
    reference = build_unvalidated_dataset(
        ReferencedSOPClassUID=source.sop_class_uid, ReferencedSOPInstanceUID=source.instance_uids[index]
    )
    if with_frame and source.frame_numbers[index]:
        reference.ReferencedFrameNumber = source.frame_numbers[index]
    return reference


def build_instance_references(source: DicomSource) -> list[Dataset]:
    """Build one reference for each distinct instance of `source`, in slice order."""
    slice_index_by_uid = {instance: index for index, instance in enumerate(source.instance_uids)}
    return [build_slice_reference(source, index, with_frame=False) for index in slice_index_by_uid.values()]


def describe_requested_slices(scan: Scan, requested_slices: Sequence[SliceNote], max_length: int) -> str:
    """List the instance number and position of `requested_slices` within `max_length` characters."""
    if not requested_slices:
        return ""
    axis = "xyz"[scan.grid.patient_axes[scan.grid.slice_axis]]
    text = f"Review {len(requested_slices)} slices, as image number ({axis} of its centre in mm):"
    for note in requested_slices:
        entry = f" {'-' if note.instance_number is None else note.instance_number} ({note.position_mm:.1f})"
        if len(text) + len(entry) > max_length - len(_TRUNCATION_SUFFIX):
            return text + _TRUNCATION_SUFFIX
        text += entry
    return text


def encode_instance(dataset: Dataset, trailing_chunks: Iterable[bytes] = ()) -> bytes:
    """Encode `dataset` in Explicit VR Little Endian, with UIDs derived from a hash of the encoded bytes.

    `trailing_chunks` are encoded elements that are appended. Their tags must exceed those of `dataset`.
    """
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    stream = io.BytesIO()
    dcmwrite(stream, dataset, enforce_file_format=True)
    stream.writelines(trailing_chunks)
    with stream.getbuffer() as buffer:
        content_hash = hashlib.sha256(buffer).hexdigest()
        for placeholder in (_INSTANCE_UID_PLACEHOLDER, _SERIES_UID_PLACEHOLDER, DIMENSION_UID_PLACEHOLDER):
            for start, end in [
                match.span() for match in re.finditer(re.escape(placeholder.encode()), buffer)
            ]:
                buffer[start:end] = _derive_uid(placeholder + content_hash).encode()
    return stream.getvalue()
