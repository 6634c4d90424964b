"""Find the cases in a file, a zip, a data directory or a DICOM export, without reading their voxels."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from shared.core.errors import InvalidInputError
from shared.imaging.dicom.file_index import ContourFile, DicomIndex
from shared.imaging.dicom.pairing import PairingOptions, pair_contour_files, select_named_files
from shared.imaging.files.file_index import FileIndex, list_files
from shared.imaging.files.format_detection import VOLUME_FORMATS
from shared.imaging.files.labelmaps import reject_label_map
from shared.imaging.files.raster import RASTER_FORMATS
from shared.imaging.ingest.candidates import DiscoveryResult, ImportCandidate
from shared.imaging.ingest.channels.dataset_scans import read_case_scan
from shared.imaging.ingest.contour_merging import merge_single_structure_files
from shared.imaging.ingest.datasets import (
    Dataset,
    DatasetCase,
    build_dataset,
    drop_previews,
    has_dataset_layout,
    list_volume_files,
    parse_case_name,
    parse_frame_video,
)
from shared.imaging.ingest.raster_layout import has_raster_files
from shared.imaging.ingest.readers import (
    ClassifiedFiles,
    create_series_candidate,
    read_contours,
    read_indexed_contours,
    read_scan,
)
from shared.imaging.model.contours import Contours
from shared.imaging.model.scan import Scan


@contextmanager
def discover_cases(
    path: Path, root: Path | None = None, pairing_options: PairingOptions | None = None
) -> Iterator[DiscoveryResult]:
    """Yield the import candidates at `path`, which are readable only inside the context.

    Symbolic links that resolve outside `root` (default: `path`) are not followed.
    """
    with list_files(path, root) as file_index:
        discovery = DiscoveryResult(problems=list(file_index.problems))
        boundary = root or (path if path.is_dir() else None)
        options = pairing_options or PairingOptions()
        if has_dataset_layout(file_index):
            select_named_files([], options.contour_series)  # a data set pairs by file name
            _add_dataset(discovery, build_dataset(file_index), boundary)
        else:
            _add_unstructured_files(discovery, file_index, boundary, options)
        yield discovery


def _add_dataset(discovery: DiscoveryResult, dataset: Dataset, root: Path | None) -> None:
    discovery.labels, discovery.sequence = dataset.labels, dataset.sequence
    discovery.train, discovery.test = dataset.train, dataset.test
    discovery.problems += dataset.problems
    discovery.notes += dataset.notes
    discovery.candidates += [
        ImportCandidate(
            case.name,
            partial(_read_case_image, case, root),
            partial(_read_label, case, root) if case.label else list,
            patient=dataset.patients.get(case.name),
            modality=dataset.modality,
            read_channels=partial(_read_case_image, case, root) if case.channel_names else None,
        )
        for case in dataset.cases
    ]


def _read_case_image(case: DatasetCase, root: Path | None, channel_names: Sequence[str] = ()) -> Scan:
    return _require_image(read_case_scan(case, root, channel_names))


def _read_image(path: Path) -> Scan:
    return _require_image(read_scan(path))


def _require_image(scan: Scan) -> Scan:
    is_colour = not scan.grid.has_spacing and any(
        (other != scan.voxels).any() for other in scan.extra_channels
    )
    if scan.dicom is None and not is_colour:
        reject_label_map(scan.voxels)
    return scan


def _read_label(case: DatasetCase, root: Path | None) -> list[Contours]:
    assert case.label is not None
    if case.label_index:
        contours = read_indexed_contours(case.label_index, case.name)
    else:
        contours = read_contours(case.label, root=root)
    return [] if contours.automatic else [contours]


def _add_unstructured_files(
    discovery: DiscoveryResult, file_index: FileIndex, root: Path | None, options: PairingOptions
) -> None:
    classified = ClassifiedFiles.from_index(file_index)
    if len(file_index.files) == 1 and not classified.has_dicom:
        ((name, path),) = file_index.files.items()
        discovery.candidates.append(
            ImportCandidate(
                parse_case_name(name.name), partial(_read_image, path), patient=parse_frame_video(name.name)
            )
        )
        return
    _add_dataset(discovery, build_dataset(file_index), root)
    _add_dicom_series(discovery, classified.dicom_index, options)
    dataset_names = {name for name in list_volume_files(file_index) if len(name.parts) == 1}
    raster_formats = RASTER_FORMATS if has_raster_files(drop_previews(file_index)) else ()
    if unread_names := [
        name
        for name in classified.filter_by_format(*VOLUME_FORMATS, *raster_formats, "zip")
        if name not in dataset_names
    ]:
        cause = (
            f"{len(unread_names)} zips, or image files in subdirectories or without a known suffix, were "
            "not read. Import each separately, or arrange them as images/CASE.nii.gz and labels/CASE.nii.gz."
        )
        discovery.problems.append(("other files", cause))
    if not discovery.candidates:
        cause = " ".join([classified.describe_missing_image(), *(cause for _, cause in discovery.problems)])
        if not (options.allows_missing_images and discovery.structure_sets):
            raise InvalidInputError(cause)
        discovery.missing_image_cause = cause


def _add_dicom_series(discovery: DiscoveryResult, dicom_index: DicomIndex, options: PairingOptions) -> None:
    pairing = pair_contour_files(dicom_index, options)
    discovery.structure_sets = [file for file in dicom_index.contour_files if file.is_structure_set]
    discovery.registrations = dicom_index.registrations
    discovery.problems += [(file.name, cause) for file, cause in pairing.problems]
    discovery.has_unreadable_files = pairing.has_unreadable_files or dicom_index.damaged_count > 0
    notes_by_patient: dict[str, list[str]] = {}
    for file, reason in pairing.notes:
        discovery.notes.append(f"{file.name} {reason}")
        notes_by_patient.setdefault(file.patient_id, []).append(discovery.notes[-1])
    candidates = []
    for series, files in pairing.files_by_series.items():
        candidate = create_series_candidate(series)
        candidate.read_contours = partial(_read_paired_contours, files)
        candidate.contour_files = files
        candidate.contour_descriptions = {file.series_uid: file.description for file in files}
        candidate.registrations = dicom_index.registrations
        candidate.is_referenced = any(series in pairing.volumes_by_file.get(file, ()) for file in files)
        candidate.is_planning_ct = series in pairing.planning_cts
        candidate.unused_contour_notes = notes_by_patient.get(candidate.patient or "", ())
        candidates.append(candidate)
    name_counts = Counter(candidate.name for candidate in candidates)
    for candidate in candidates:
        if name_counts[candidate.name] > 1:
            candidate.name += "_" + hashlib.sha256(str(candidate.series_uid).encode()).hexdigest()[:6]
    discovery.candidates += sorted(candidates, key=lambda candidate: candidate.name)
    if dicom_index.damaged_count:
        discovery.problems.append(
            ("DICOM files", f"{dicom_index.damaged_count} files are damaged or truncated.")
        )
    if dicom_index.excluded_counts:
        discovery.notes.append(f"Excluded: {dicom_index.describe_excluded()}.")


def exclude_contour_file(discovery: DiscoveryResult, file: ContourFile) -> None:
    """Remove `file` from the contours of every candidate that it is paired with."""
    for candidate in discovery.candidates:
        if file in candidate.contour_files:
            candidate.contour_files = [other for other in candidate.contour_files if other is not file]
            candidate.read_contours = partial(_read_paired_contours, candidate.contour_files)


def _read_paired_contours(files: list[ContourFile]) -> list[Contours]:
    return merge_single_structure_files([file.read_contours() for file in files])
