"""Report what an import would read from a path, using the import's readers without storing anything."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from shared.core.errors import InvalidInputError, SfadaError
from shared.imaging.files.file_index import get_filesystem_root, list_files
from shared.imaging.files.format_detection import read_volume
from shared.imaging.files.labelmaps import is_likely_label_map
from shared.imaging.ingest.alignment import align_structures, rasterise_contours
from shared.imaging.ingest.approval import select_approved_contours
from shared.imaging.ingest.candidates import (
    DiscoveryResult,
    ImportCandidate,
    mark_referenced_volumes,
    select_by_uid_or_description,
)
from shared.imaging.ingest.channels.selection import select_channel_candidates
from shared.imaging.ingest.discovery import discover_cases
from shared.imaging.ingest.label_inference import infer_candidate_labels, infer_file_labels, infer_labels
from shared.imaging.ingest.label_masks import (
    RasterisedLabels,
    describe_skipped_slices,
    rasterise_on_native_grid,
)
from shared.imaging.ingest.mask_files import apply_file_name
from shared.imaging.ingest.readers import ClassifiedFiles, read_contours
from shared.imaging.model.contours import Contours, Registration
from shared.imaging.model.grid import Grid
from shared.imaging.model.labels import Label
from shared.imaging.model.scan import Scan


@dataclass
class StructureVolume:
    name: str
    volume_ml: float | None


@dataclass
class Problem:
    name: str
    cause: str


@dataclass
class Inspection:
    """The properties of one image and its contours. With several images, `cases` has one for each."""

    name: str | None = None
    size: tuple[int, ...] | None = None
    spacing: tuple[float, ...] | None = None
    origin: tuple[float, ...] | None = None
    direction: tuple[float, ...] | None = None
    structures: list[StructureVolume] = field(default_factory=list)
    label_volumes_ml: dict[str, float] = field(default_factory=dict)
    has_spacing: bool = True  # False for a 2D image, which has pixel counts instead of volumes
    label_pixel_counts: dict[str, int] = field(default_factory=dict)
    plane: str | None = None
    modality: str | None = None
    channel_names: tuple[str, ...] = ()
    description: str | None = None
    series_uid: str | None = None
    case_id: str | None = None
    notes: list[str] = field(default_factory=list)
    cases: list[Inspection] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


def inspect_path(
    path: Path, label: Path | None = None, series: str | None = None, channel_names: Sequence[str] = ()
) -> Inspection:
    """Inspect the images and contours at `path`, with an optional separate contour file `label`.

    `series` selects a DICOM series by its UID or by a substring of its description. `channel_names` combines
    each study's series, as the `channels` option of an import does.
    """
    if label is None and _has_only_contours(path):
        contours = read_contours(path, get_filesystem_root(path))
        inspection = _inspect_grid(contours.grid)
        _add_contours(inspection, contours)
        if contours.grid and (labels := infer_labels([contours])):
            with suppress(SfadaError):
                rasterised = rasterise_on_native_grid(contours, contours.grid, labels)
                _add_label_sizes(inspection, rasterised, contours.grid, labels)
        return inspection
    with discover_cases(path, get_filesystem_root(path)) as discovery:
        if label and any(candidate.volume_name for candidate in discovery.candidates):
            mark_referenced_volumes(discovery.candidates, read_contours(label, get_filesystem_root(label)))
        candidates = (
            select_channel_candidates(discovery, channel_names, description=series)
            if channel_names
            else select_by_uid_or_description(discovery, series)
        )
        if label and len(candidates) != 1:
            raise InvalidInputError(f"--label requires exactly one image, but found {len(candidates)}.")
        if label:
            contours = apply_file_name(
                read_contours(label, get_filesystem_root(label)), label.name, discovery.labels
            )
            candidates = [replace(candidates[0], read_contours=lambda: [contours])]
        labels = discovery.labels or infer_candidate_labels(candidates)
        inspection = (
            _inspect_candidate(candidates[0], discovery, labels)
            if len(candidates) == 1
            else _inspect_candidates(candidates, discovery, labels)
        )
    inspection.labels = {label.name: label.value for label in discovery.labels}
    inspection.notes += discovery.notes
    inspection.problems = [Problem(*problem) for problem in discovery.problems]
    return inspection


def _has_only_contours(path: Path) -> bool:
    with list_files(path, get_filesystem_root(path)) as file_index:
        contents = ClassifiedFiles.from_index(file_index)
        if contents.dicom_index.series or len(contents.volumes) > 1:
            return False
        if contents.volumes:
            return len(file_index.files) == 1 and is_likely_label_map(read_volume(contents.volumes[0]))
        return bool(contents.dicom_index.contour_files)


def _inspect_grid(grid: Grid | None) -> Inspection:
    if grid is None:
        return Inspection()
    if not grid.has_spacing:
        return Inspection(size=grid.size, has_spacing=False)
    return Inspection(None, grid.size, grid.spacing, grid.origin, grid.direction, plane=grid.plane)


def _inspect_candidate(
    candidate: ImportCandidate, discovery: DiscoveryResult, labels: Sequence[Label]
) -> Inspection:
    scan = candidate.read_scan()
    inspection = replace(
        _inspect_grid(scan.grid),
        name=candidate.name,
        modality=scan.modality or candidate.modality,
        channel_names=scan.channel_names,
        description=scan.description,
        series_uid=scan.series_uid,
        case_id=scan.case_id,
        notes=list(scan.notes),
    )
    for contours in select_approved_contours(candidate.read_contours(), labels):
        _add_contours(inspection, _align_to_scan(contours, scan, candidate.registrations))
        try:
            rasterised = rasterise_contours(
                contours, scan, labels or infer_file_labels(contours), candidate.registrations
            )
        except SfadaError as error:
            if discovery.labels:
                raise
            # The labels were only inferred, and the importing site may have others.
            inspection.notes.append(f"A site without labels would not import these contours. {error}")
        else:
            _add_label_sizes(inspection, rasterised, scan.grid, labels)
            inspection.notes += [note for note in rasterised.notes if note not in inspection.notes]
    return inspection


def _inspect_candidates(
    candidates: list[ImportCandidate], discovery: DiscoveryResult, labels: Sequence[Label]
) -> Inspection:
    inspection = Inspection()
    for candidate in candidates:
        try:
            inspection.cases.append(_inspect_candidate(candidate, discovery, labels))
        except SfadaError as error:
            discovery.problems.append((candidate.name, str(error)))
    if not inspection.cases:
        causes = "".join(f"\n  {name}: {cause}" for name, cause in discovery.problems)
        raise InvalidInputError(f"No case could be imported.{causes}")
    return inspection


def _align_to_scan(contours: Contours, scan: Scan, registrations: Sequence[Registration]) -> Contours:
    structures, notes = align_structures(contours, contours.structures, scan, registrations)
    for structure in [] if contours.automatic else structures:
        if skipped_slices := structure.find_skipped_slices(scan.grid):
            notes.append(describe_skipped_slices(structure, skipped_slices))
    return replace(contours, structures=structures, notes=[*contours.notes, *notes])


def _add_label_sizes(
    inspection: Inspection, rasterised: RasterisedLabels, grid: Grid, labels: Sequence[Label]
) -> None:
    inspection.label_volumes_ml |= rasterised.compute_volumes_ml(grid, labels)
    if not grid.has_spacing:
        inspection.label_pixel_counts |= rasterised.count_voxels(grid, labels)


def _add_contours(inspection: Inspection, contours: Contours) -> None:
    inspection.structures += [
        StructureVolume(item.name, item.volume_ml if inspection.has_spacing else None)
        for item in contours.structures
    ]
    inspection.case_id = inspection.case_id or contours.case_id
    inspection.notes += contours.notes
    if contours.case_id not in (None, inspection.case_id):
        raise InvalidInputError(
            f"The contours are for case {contours.case_id}, and the image is {inspection.case_id}."
        )
    if contours.automatic:
        inspection.notes.append("These contours are unedited sfada output.")
