"""Pair the RTSTRUCT and SEG files of a `DicomIndex` with its image series."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from shared.core.errors import InvalidInputError, SfadaError
from shared.imaging.dicom.file_index import ContourFile, DicomIndex, RejectedContoursError
from shared.imaging.dicom.references import get_series_image_keys
from shared.imaging.dicom.registration import REGISTRATION_HINT
from shared.imaging.dicom.series import Series
from shared.imaging.model.contours import Contours


@dataclass(frozen=True)
class PairingOptions:
    """Inputs to pairing that do not come from the files."""

    contour_series: Collection[str] = ()  # Series Instance UIDs of the RTSTRUCT or SEG series to use
    # Modality by Series Instance UID, for series that exist outside the export, such as in the PACS.
    external_series: Mapping[str, str] = field(default_factory=dict)
    # Takes SOP Instance UIDs, and returns the same mapping for the external series that contains them.
    find_external_series: Callable[[Sequence[str]], Mapping[str, str]] | None = None
    allows_missing_images: bool = False  # structure sets may belong to stored cases


@dataclass
class Pairing:
    """The contour files of each image series, and the reasons why other files are unused."""

    files_by_series: dict[Series, list[ContourFile]]
    planning_cts: set[Series] = field(default_factory=set)  # their contours are transferred to an MR series
    notes: list[tuple[ContourFile, str]] = field(default_factory=list)
    problems: list[tuple[ContourFile, str]] = field(default_factory=list)
    has_unreadable_files: bool = False
    # For each file that refers to images of a series with several volumes, the volumes that contain them.
    volumes_by_file: dict[ContourFile, set[Series]] = field(default_factory=dict)


def select_named_files(files: Sequence[ContourFile], contour_series: Collection[str]) -> list[ContourFile]:
    """Return the files in `contour_series`, plus all files of patients who have none in it."""
    if unknown_uids := set(contour_series) - {file.series_uid for file in files}:
        available_uids = ", ".join(sorted({file.series_uid for file in files})) or "none"
        raise InvalidInputError(
            f"contour_series names {', '.join(sorted(unknown_uids))}, which is not an RTSTRUCT or SEG series "
            f"of this DICOM export. Available contour series: {available_uids}."
        )
    patient_ids = {file.patient_id for file in files if file.series_uid in contour_series}
    return [file for file in files if file.series_uid in contour_series or file.patient_id not in patient_ids]


def pair_contour_files(dicom_index: DicomIndex, options: PairingOptions) -> Pairing:
    """Pair each usable contour file of `dicom_index` with the series that its contours apply to."""
    pairing = Pairing({series: [] for series in dicom_index.series})
    modalities = {**options.external_series, **dicom_index.modality_by_series_uid}
    selected_files = set(select_named_files(dicom_index.contour_files, options.contour_series))
    for file in dicom_index.contour_files if dicom_index.series else ():
        if file not in selected_files:
            pairing.notes.append((file, "is not in contour_series, and was excluded."))
            continue
        try:
            contours = file.read_contours()
            referenced_modalities = _resolve_referenced_series(dicom_index, contours, modalities, options)
        except RejectedContoursError:
            pairing.notes.append((file, "has ApprovalStatus REJECTED, and was excluded."))
        except SfadaError as error:
            pairing.problems.append((file, str(error)))
            pairing.has_unreadable_files = True
        else:
            _pair_file(pairing, dicom_index, file, contours, referenced_modalities)
    for series, files in pairing.files_by_series.items():
        # Volumes of a series share one grid, so an unreferenced volume uses the other volumes' contours.
        referencing_files = [file for file in files if series in pairing.volumes_by_file.get(file, [series])]
        pairing.files_by_series[series] = referencing_files or files
    return pairing


def _resolve_referenced_series(
    dicom_index: DicomIndex, contours: Contours, modalities: Mapping[str, str], options: PairingOptions
) -> Mapping[str, str]:
    """Return the modality by UID of each existing series that `contours` refers to.

    Unless the file lists exactly one existing series, its image references take precedence over the list.
    """
    listed = {uid: modalities[uid] for uid in contours.series_uids if uid in modalities}
    instance_uids = sorted({key.instance_uid for key in contours.image_keys})
    if len(listed) == 1 or not instance_uids:
        return listed
    indexed = {
        series_uid: modalities[series_uid]
        for instance_uid in instance_uids
        for series_uid in dicom_index.series_uids_by_instance_uid.get(instance_uid, ())
    }
    if not indexed and options.find_external_series:
        return options.find_external_series(instance_uids) or listed
    return indexed or listed


def _pair_file(
    pairing: Pairing,
    dicom_index: DicomIndex,
    file: ContourFile,
    contours: Contours,
    referenced_modalities: Mapping[str, str],
) -> None:
    if contours.automatic:
        pairing.notes.append((file, "is unedited sfada output, and was excluded."))
        return
    matches = _find_matching_series(dicom_index, contours, referenced_modalities)
    for series in matches:
        pairing.files_by_series[series].append(file)
        if series.volume_name and not contours.image_keys.isdisjoint(get_series_image_keys(series)):
            pairing.volumes_by_file.setdefault(file, set()).add(series)
    if any(map(_is_mr, matches)):
        pairing.planning_cts |= {series for series in matches if not _is_mr(series)}
    elif _references_other_patient(dicom_index, contours):
        cause = (
            "The contours refer to an image series in the export, but their Patient ID (0010,0020) is not "
            "the image's. If both are the same patient, correct the Patient ID and import again."
        )
        pairing.problems.append((file, cause))
    elif (
        not matches
        and "MR" in referenced_modalities.values()
        and file.patient_id in dicom_index.series_by_patient
    ):
        series_uids = ", ".join(sorted(referenced_modalities))
        pairing.notes.append((file, f"refers to another series ({series_uids}), and was not paired."))
    elif not matches or any(map(_is_mr, dicom_index.series_by_patient.get(file.patient_id, ()))):
        cause = "These contours belong to no MRI series of this patient in the export."
        pairing.problems.append((file, f"{cause} {REGISTRATION_HINT}"))


def _references_other_patient(dicom_index: DicomIndex, contours: Contours) -> bool:
    """Return whether `contours` is linked to an MR series, or refers to any series, of another Patient ID."""
    frame = contours.frame_of_reference
    return any(
        series.get_text("SeriesInstanceUID") in contours.series_uids
        or (
            _is_mr(series)
            and frame is not None
            and (
                frame == series.get_text("FrameOfReferenceUID")
                or _has_registration(dicom_index, frame, series)
            )
        )
        for series in dicom_index.series
        if series.get_text("PatientID") != contours.patient_id
    )


def _find_matching_series(
    dicom_index: DicomIndex, contours: Contours, referenced_modalities: Mapping[str, str]
) -> list[Series]:
    """Return the series that `contours` refers to, plus the MR series that a planning CT is aligned with.

    `referenced_modalities` has the modality by UID of each existing referenced series, indexed or not.
    """
    patient_series = dicom_index.series_by_patient.get(contours.patient_id or "", [])
    frame = contours.frame_of_reference
    same_frame = [
        series for series in patient_series if frame and series.get_text("FrameOfReferenceUID") == frame
    ]
    matches = [
        series for series in patient_series if series.get_text("SeriesInstanceUID") in referenced_modalities
    ]
    if not referenced_modalities:  # anonymisers often keep only the frame of reference
        matches = [
            series for series in same_frame if len(same_frame) == 1 or _is_on_series_slices(contours, series)
        ]
    if "MR" in referenced_modalities.values() or any(map(_is_mr, matches)):
        return matches
    has_source_series = bool(matches or referenced_modalities)
    return matches + [
        series
        for series in filter(_is_mr, patient_series)
        if _has_registration(dicom_index, frame, series) or (has_source_series and series in same_frame)
    ]


def _has_registration(dicom_index: DicomIndex, frame: str | None, series: Series) -> bool:
    target_frame = series.get_text("FrameOfReferenceUID")
    return any(
        registration.compute_transform(frame, target_frame) is not None
        for registration in dicom_index.registrations
    )


def _is_on_series_slices(contours: Contours, series: Series) -> bool:
    try:
        grid, _ = series.compute_layout()
    except SfadaError:
        return False
    return all(structure.is_on_slices(grid) for structure in contours.structures)


def _is_mr(series: Series) -> bool:
    return series.get_text("Modality") == "MR"
