"""Group the DICOM series of each study into one multi-channel import candidate."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import get_args

from shared.core.acquisition_terms import SequenceName
from shared.core.channel_names import find_channel_indices, get_channel_name
from shared.core.errors import InvalidInputError, SfadaError
from shared.imaging.dicom.acquisition import derive_acquisition
from shared.imaging.dicom.file_index import ContourFile
from shared.imaging.dicom.series import Series
from shared.imaging.files.format_detection import translate_parser_errors
from shared.imaging.ingest.candidates import (
    ImportCandidate,
    drop_duplicate_series,
    format_candidates,
    prefer_referenced_volumes,
)
from shared.imaging.ingest.channels.resampling import combine_scans
from shared.imaging.ingest.contour_merging import merge_single_structure_files
from shared.imaging.model.contours import Contours
from shared.imaging.model.grid import Grid
from shared.imaging.model.labels import normalise_name

_RECOGNISED_NAMES = frozenset({*get_args(SequenceName), "T1c"})


@dataclass
class StudyGroups:
    """One candidate per study that has a requested channel, and the series that none of them contains."""

    candidates: list[ImportCandidate] = field(default_factory=list)
    unused: list[ImportCandidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class _Member:
    """A series that can be one channel of a case."""

    candidate: ImportCandidate
    channel_name: str
    frame_of_reference: str | None
    grid: Grid | None  # None if the geometry is invalid, which reading the scan reports

    def is_in_plane(self, plane: str) -> bool:
        return self.grid is not None and self.grid.plane == plane


def group_series(
    candidates: Sequence[ImportCandidate], channel_names: Sequence[str], plane: str | None = None
) -> StudyGroups:
    """Combine the series of each study that `channel_names` (canonical, reference first) name.

    A group has one patient ID, study and frame of reference, and may lack channels. Among the series of one
    channel, those with contours are preferred, and then those in `plane` (default: axial). Raise
    `InvalidInputError` if several remain.
    """
    studies: dict[tuple[str | None, str | None], list[_Member]] = {}
    for candidate in prefer_referenced_volumes(candidates):
        if candidate.series and (name := find_channel_name(candidate.series, channel_names)):
            frame = candidate.series.get_text("FrameOfReferenceUID")
            member = _Member(candidate, name, frame, _find_grid(candidate.series))
            studies.setdefault((candidate.patient, candidate.study_uid or candidate.selector), []).append(
                member
            )
    groups, used = StudyGroups(), set[ImportCandidate]()
    for study_members in studies.values():
        study_members.sort(key=lambda member: channel_names.index(member.channel_name))
        members = _select_members(_select_frame(study_members), plane or "axial")
        groups.candidates.append(candidate := _create_group_candidate(members))
        used.update(member.candidate for member in members)
        names = {member.channel_name for member in members}
        if other_frame_names := sorted({member.channel_name for member in study_members} - names):
            groups.notes.append(
                f"{candidate.name}: {', '.join(other_frame_names)} does not share a Frame of Reference UID "
                f"with {members[0].channel_name}, and was not combined with it."
            )
    groups.unused = [candidate for candidate in candidates if candidate not in used]
    return groups


def find_channel_name(series: Series, channel_names: Sequence[str]) -> str | None:
    """Return the one of `channel_names` that `series` is, or None.

    A name that is no recognised sequence, such as "Dixon water", matches part of the series description.
    """
    description = normalise_name(series.description or "")
    for name in channel_names:
        if name not in _RECOGNISED_NAMES and normalise_name(name) and normalise_name(name) in description:
            return name
    with suppress(SfadaError), translate_parser_errors("DICOM"):
        frame = series.get_frames()[0]
        tags = derive_acquisition(frame.instance.header, frame.offset)
        if tags.sequence:
            sequence_name = get_channel_name(tags.sequence, tags.contrast)
            return next(iter(find_channel_indices([sequence_name], channel_names)), None)
    return None


def _find_grid(series: Series) -> Grid | None:
    with suppress(SfadaError):
        return series.compute_layout()[0]
    return None


def _select_frame(members: list[_Member]) -> list[_Member]:
    """Return the members in one frame of reference: with contours if possible, and then the most channels."""
    frames: dict[object, list[_Member]] = {}
    for member in members:
        frames.setdefault(member.frame_of_reference or member, []).append(member)
    return max(
        frames.values(),
        key=lambda frame_members: (
            any(member.candidate.contour_files for member in frame_members),
            len({member.channel_name for member in frame_members}),
        ),
    )


def _select_members(members: list[_Member], plane: str) -> list[_Member]:
    """Return one member per channel, in their order, except that the first is in `plane` if any is."""
    preferences: list[Callable[[_Member], object]] = [
        lambda member: member.grid,
        lambda member: member.candidate.contour_files,
        lambda member: member.is_in_plane(plane),
    ]
    selected = []
    for name in dict.fromkeys(member.channel_name for member in members):
        options = [member for member in members if member.channel_name == name]
        for is_preferred in preferences:
            options = [member for member in options if is_preferred(member)] or options
        remaining = drop_duplicate_series([member.candidate for member in options])
        if len(remaining) > 1:
            raise InvalidInputError(
                f"One study has several {name} series. Choose one series for each channel by series UID:"
                f"{format_candidates(remaining)}"
            )
        selected.append(next(member for member in options if member.candidate is remaining[0]))
    reference = next((member for member in selected if member.is_in_plane(plane)), selected[0])
    return [reference, *(member for member in selected if member is not reference)]


def _create_group_candidate(members: list[_Member]) -> ImportCandidate:
    candidates = [member.candidate for member in members]
    files = list(dict.fromkeys(file for candidate in candidates for file in candidate.contour_files))
    return replace(
        candidates[0],
        read_scan=partial(
            combine_scans, {member.channel_name: member.candidate.read_scan for member in members}
        ),
        read_contours=partial(_read_group_contours, files, members),
        contour_files=files,
        contour_descriptions={file.series_uid: file.description for file in files},
    )


def _read_group_contours(files: list[ContourFile], members: list[_Member]) -> list[Contours]:
    return [
        _transfer_to_reference(contours, members)
        for contours in merge_single_structure_files([file.read_contours() for file in files])
    ]


def _transfer_to_reference(contours: Contours, members: list[_Member]) -> Contours:
    """Give contours that were drawn on another member that member's slice thickness and field of view."""
    reference = members[0]
    source = next((member for member in members if member.candidate.series_uid in contours.series_uids), None)
    if source is None or source is reference or source.grid is None:
        return contours
    return replace(
        contours,
        structures=[
            replace(structure.resolve_slabs(source.grid), is_thickness_explicit=True)
            for structure in contours.structures
        ],
        series_uids=contours.series_uids | {str(reference.candidate.series_uid)},
        field_of_view=source.grid,
        notes=[
            *contours.notes,
            f"The contours were drawn on {source.channel_name}, and were transferred to "
            f"{reference.channel_name} by position.",
        ],
    )
