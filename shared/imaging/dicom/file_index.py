"""Index DICOM files as image series, contour files and registrations."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pydicom import uid

from shared.core.errors import InvalidInputError, SfadaError, TooLargeError
from shared.imaging.dicom.instances import Instance, read_instance
from shared.imaging.dicom.references import MODALITY_BY_SOP_CLASS
from shared.imaging.dicom.registration import read_registration
from shared.imaging.dicom.rtstruct import read_rtstruct
from shared.imaging.dicom.seg import read_seg
from shared.imaging.dicom.series import Series
from shared.imaging.dicom.slabs import apply_source_series
from shared.imaging.dicom.tags import get_ascii, get_text
from shared.imaging.dicom.volumes import split_volumes
from shared.imaging.files.format_detection import translate_parser_errors
from shared.imaging.model.contours import Contours, Registration

_IMAGE_MODALITIES = ("MR", "CT", "PT")
_LOCALISER = re.compile(
    # "Localiser box" and "localiser frame" denote a stereotactic device, not a localiser image.
    r"locali[sz]er(?!.?(box|frame))|scout|survey|topogram|\b3.?pl(ane)?.?loc",
    re.IGNORECASE,
)
_EXCLUDED_MODALITIES = (
    "RTDOSE",
    "RTPLAN",
    "RTIMAGE",
    "SR",
    "PR",
    "KO",
    "CR",
    "DX",
    "US",
    "MG",
    "NM",
    "XA",
    "REG",
)


class RejectedContoursError(InvalidInputError):
    """Raised when a structure set's ApprovalStatus is REJECTED."""

    code = "contours_rejected"


@dataclass(eq=False)
class ContourFile:
    """An RTSTRUCT or SEG instance whose content is parsed on demand."""

    instance: Instance
    patient_series: Sequence[Series] = ()  # the indexed image series with the same Patient ID

    @property
    def patient_id(self) -> str:
        return get_text(self.instance.header, "PatientID")

    @property
    def series_uid(self) -> str:
        return get_ascii(self.instance.header, "SeriesInstanceUID")

    @property
    def is_structure_set(self) -> bool:
        return get_ascii(self.instance.header, "Modality") == "RTSTRUCT"

    @property
    def name(self) -> str:
        header = self.instance.header
        parts = (self.patient_id, get_ascii(header, "Modality"), get_ascii(header, "SOPInstanceUID")[-8:])
        return " ".join(filter(None, parts))

    @property
    def description(self) -> str:
        """The modality, description, number and UID, which identify the contour series in messages."""
        keywords = "Modality", "SeriesDescription", "SeriesNumber"
        parts = dict.fromkeys(get_text(self.instance.header, keyword) for keyword in keywords)
        return f"{' '.join(filter(None, parts))}, series {self.series_uid}"

    def read_contours(self) -> Contours:
        """Parse the contours, and apply the slabs of their source series if it is in `patient_series`."""
        contours = self._parse_contours()
        apply_source_series(contours, self.patient_series)
        return contours

    def _parse_contours(self) -> Contours:
        if get_ascii(self.instance.header, "Modality") == "SEG":
            with translate_parser_errors("DICOM SEG"):
                return read_seg(self.instance)
        with translate_parser_errors("RTSTRUCT"):
            dataset = self.instance.read_dataset()
            if get_ascii(dataset, "ApprovalStatus") == "REJECTED":
                raise RejectedContoursError(
                    "The structure set's ApprovalStatus is REJECTED, so it is not used."
                )
            return read_rtstruct(dataset)


@dataclass(eq=False)
class DicomIndex:
    """The image series, contour files and registrations in a set of DICOM files."""

    series: list[Series] = field(default_factory=list)
    contour_files: list[ContourFile] = field(default_factory=list)
    registrations: list[Registration] = field(default_factory=list)
    excluded_counts: Counter[str] = field(default_factory=Counter)
    damaged_count: int = 0
    modality_by_series_uid: dict[str, str] = field(default_factory=dict)  # includes excluded series
    series_uids_by_instance_uid: dict[str, set[str]] = field(default_factory=dict)  # includes excluded files

    @cached_property
    def series_by_patient(self) -> dict[str, list[Series]]:
        grouped: dict[str, list[Series]] = {}
        for series in self.series:
            grouped.setdefault(series.get_text("PatientID") or "", []).append(series)
        return grouped

    def describe_excluded(self) -> str:
        """Return the number of excluded files for each exclusion reason, as comma-separated text."""
        return ", ".join(f"{count} {reason}" for reason, count in sorted(self.excluded_counts.items()))


def index_dicom_files(paths: Iterable[Path]) -> DicomIndex:
    """Parse the header of each of `paths`, and group the images into one `Series` for each volume.

    Unreadable files and files that are not image slices are counted, and raise no error.
    """
    dicom_index = DicomIndex()
    series_by_key: dict[tuple[str, ...], Series] = {}
    seen_hashes = set()
    for path in paths:
        try:
            instance = read_instance(path)
            header = instance.header
            key = (get_ascii(header, "SeriesInstanceUID"), get_ascii(header, "PatientID"))
            modality = get_ascii(header, "Modality")
            dicom_index.modality_by_series_uid[key[0]] = modality
            instance_uid = get_ascii(header, "SOPInstanceUID")
            dicom_index.series_uids_by_instance_uid.setdefault(instance_uid, set()).add(key[0])
            if modality == "REG" and get_ascii(header, "SOPClassUID") == uid.SpatialRegistrationStorage:
                with translate_parser_errors("registration"):
                    dicom_index.registrations.append(read_registration(instance.read_dataset()))
            elif modality in ("RTSTRUCT", "SEG"):
                # Editors preserve the SOP Instance UID, so duplicates are detected by content hash.
                with path.open("rb") as stream:
                    content_hash = hashlib.file_digest(stream, "sha256").hexdigest()
                if content_hash not in seen_hashes:
                    dicom_index.contour_files.append(ContourFile(instance))
                seen_hashes.add(content_hash)
            elif reason := _get_exclusion_reason(instance):
                dicom_index.excluded_counts[reason] += 1
            else:
                series_by_key.setdefault(key, Series()).instances.append(instance)
        except TooLargeError:
            raise
        except SfadaError:
            dicom_index.damaged_count += 1
    for series in series_by_key.values():
        if _LOCALISER.search(series.get_text("SeriesDescription") or ""):
            dicom_index.excluded_counts["localiser"] += len(series.instances)
        else:
            dicom_index.series += split_volumes(series)
    for file in dicom_index.contour_files:
        file.patient_series = dicom_index.series_by_patient.get(file.patient_id, ())
    return dicom_index


def _get_exclusion_reason(instance: Instance) -> str | None:
    header = instance.header
    modality, sop_class = get_ascii(header, "Modality"), get_ascii(header, "SOPClassUID")
    if modality not in _IMAGE_MODALITIES:
        return modality if modality in _EXCLUDED_MODALITIES else "other"
    if "LOCALIZER" in get_ascii(header, "ImageType"):
        return "localiser"
    if sop_class and sop_class not in MODALITY_BY_SOP_CLASS:
        return "screen capture or other non-slice"
    if not get_ascii(header, "SeriesInstanceUID"):
        return "without SeriesInstanceUID"
    return None
