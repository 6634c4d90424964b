"""Import candidates, each a scan with its contours, and their selection by series or description."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from shared.core.errors import InvalidInputError, SfadaError
from shared.imaging.dicom.file_index import ContourFile
from shared.imaging.dicom.series import Series
from shared.imaging.model.contours import Contours, ImageKey, Registration
from shared.imaging.model.labels import Label, is_same_name, normalise_name
from shared.imaging.model.scan import Scan

_MAX_LISTED = 40


@dataclass(eq=False)
class ImportCandidate:
    """One discovered image, with callbacks that read its scan and its contours on demand."""

    name: str
    read_scan: Callable[[], Scan]
    read_contours: Callable[[], list[Contours]] = list  # excludes unedited predictions
    patient: str | None = None
    series_uid: str | None = None
    study_uid: str | None = None
    description: str | None = None
    modality: str | None = None
    slice_count: int | None = None
    registrations: Sequence[Registration] = ()
    is_planning_ct: bool = False  # its contours are registered to an MRI of the same export
    unused_contour_notes: Sequence[str] = ()  # why contour files of this patient were excluded
    contour_descriptions: dict[str, str] = field(default_factory=dict)  # by UID, of the paired contour series
    allow_missing_contours: bool = False  # import the image even at a site that requires contours
    volume_name: str | None = None  # set if the DICOM series holds several volumes
    image_keys: frozenset[ImageKey] = frozenset()  # set only with `volume_name`
    is_referenced: bool = False  # contours were drawn on this volume's images
    is_routed: bool = False  # received by the DICOM listener, and not meant for the pool
    encoding_hint: str | None = None  # why `description` may have been decoded wrongly
    series: Series | None = None
    contour_files: Sequence[ContourFile] = ()  # those paired with `series`
    # For a case of a multi-channel data directory: reads only the named channels.
    read_channels: Callable[[Sequence[str]], Scan] | None = None

    @property
    def selector(self) -> str | None:
        """The value of the `series` option that selects this candidate: `UID`, or `UID/VOLUME`."""
        return f"{self.series_uid}/{self.volume_name}" if self.volume_name else self.series_uid

    def __str__(self) -> str:
        if self.series_uid is None:
            return self.name
        return (
            f'{self.name}: {self.modality} "{self.description or ""}", {self.slice_count} images, '
            f"series {self.selector}"
        )


@dataclass
class DiscoveryResult:
    """The candidates found at one path, with the data set's labels, split, problems and notes."""

    candidates: list[ImportCandidate] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    sequence: str | None = None
    train: list[str] = field(default_factory=list)
    test: list[str] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # exclusions that are not errors
    has_unreadable_files: bool = False
    structure_sets: list[ContourFile] = field(default_factory=list)  # every RTSTRUCT, paired or not
    registrations: list[Registration] = field(default_factory=list)
    missing_image_cause: str | None = None  # set if there are structure sets but no candidates
    is_selected: bool = False  # the import's options have already been applied to `candidates`


def format_candidates(candidates: Sequence[ImportCandidate]) -> str:
    """Format up to `_MAX_LISTED` candidates as indented lines for a message."""
    lines = [f"\n  {candidate}" for candidate in candidates[:_MAX_LISTED]]
    return "".join(lines) + (
        f"\n  and {len(candidates) - len(lines)} more" if candidates[len(lines) :] else ""
    )


def select_candidates(
    discovery: DiscoveryResult, series: Sequence[str] = (), description: str | None = None
) -> list[ImportCandidate]:
    """Return the candidates to import, filtered by the `series` selectors or by `description`.

    Patients with no series that matches `description` are appended to `discovery.problems`. Raise
    `InvalidInputError` if the selection is ambiguous or no series matches.
    """
    file_candidates = [candidate for candidate in discovery.candidates if candidate.series_uid is None]
    dicom_candidates = [candidate for candidate in discovery.candidates if candidate.series_uid is not None]
    if series:
        return select_by_uid(dicom_candidates, series, description)
    by_patient: dict[str | None, list[ImportCandidate]] = {}
    for candidate in dicom_candidates:
        by_patient.setdefault(candidate.patient or candidate.study_uid, []).append(candidate)
    selected, ambiguous, unmatched = [], [], []
    for patient_candidates in by_patient.values():
        groups = (
            _match_description(patient_candidates, description)
            if description
            else [[item for item in patient_candidates if not item.is_planning_ct]]
        )
        groups = [drop_duplicate_series(prefer_referenced_volumes(group)) for group in groups]
        selected += [group[0] for group in groups if len(group) == 1]
        ambiguous += [candidate for group in groups if len(group) > 1 for candidate in group]
        if not groups:
            unmatched.append(patient_candidates[0].patient or patient_candidates[0].name)
    if ambiguous:
        raise InvalidInputError(
            f"{describe_volumes(ambiguous) or 'There are several series for one patient.'} Choose by series "
            f"UID, or by a description that only one of them has:{format_candidates(ambiguous)}"
        )
    hints = {candidate.encoding_hint for candidate in dicom_candidates if candidate.encoding_hint}
    cause = " ".join([f'No series has "{description}" in its description.', *sorted(hints)])
    if dicom_candidates and not selected:
        raise InvalidInputError(f"{cause} Found:{format_candidates(dicom_candidates)}")
    discovery.problems += [(name, cause) for name in unmatched]
    return file_candidates + selected


def select_by_uid_or_description(discovery: DiscoveryResult, value: str | None) -> list[ImportCandidate]:
    """Select the candidates by `value`, which is a series UID, a `UID/VOLUME` selector or a description."""
    is_uid = any(value in (candidate.series_uid, candidate.selector) for candidate in discovery.candidates)
    return (
        select_candidates(discovery, [value])
        if value and is_uid
        else select_candidates(discovery, description=value)
    )


def mark_referenced_volumes(candidates: Sequence[ImportCandidate], contours: Contours) -> None:
    """Set `is_referenced` on each of `candidates` to whether `contours` were drawn on its images."""
    image_keys = contours.image_keys
    for candidate in candidates:
        candidate.is_referenced = not candidate.image_keys.isdisjoint(image_keys)


def prefer_referenced_volumes(candidates: Sequence[ImportCandidate]) -> list[ImportCandidate]:
    """Drop each volume that no contours refer to if they refer to another volume of its series."""
    referenced_uids = {candidate.series_uid for candidate in candidates if candidate.is_referenced}
    return [
        candidate
        for candidate in candidates
        if candidate.is_referenced or candidate.series_uid not in referenced_uids
    ]


def describe_volumes(candidates: Sequence[ImportCandidate]) -> str | None:
    """Return a sentence that names the volumes, or None unless `candidates` are the volumes of one series."""
    names = [candidate.volume_name for candidate in candidates if candidate.volume_name]
    if len(names) < len(candidates) or len({candidate.series_uid for candidate in candidates}) > 1:
        return None
    return f"The series holds {len(names)} volumes ({', '.join(sorted(names)[:_MAX_LISTED])})."


def drop_duplicate_series(candidates: list[ImportCandidate]) -> list[ImportCandidate]:
    """If all `candidates` are the same image, return those with contours, or else the first."""
    if (
        len(candidates) < 2
        or len({(item.study_uid, item.description, item.slice_count) for item in candidates}) > 1
    ):
        return candidates
    with suppress(SfadaError):
        digests = (candidate.read_scan().compute_digest() for candidate in candidates)
        first_digest = next(digests)
        if all(digest == first_digest for digest in digests):
            return [candidate for candidate in candidates if candidate.read_contours()] or candidates[:1]
    return candidates


def select_by_uid(
    candidates: list[ImportCandidate], selectors: Sequence[str], description: str | None
) -> list[ImportCandidate]:
    """Return the candidates that `selectors` name. `description` chooses among the volumes of a series."""
    by_selector: dict[str | None, list[ImportCandidate]] = {}
    for candidate in candidates:
        for selector in {candidate.series_uid, candidate.selector}:
            by_selector.setdefault(selector, []).append(candidate)
    if unknown := set(selectors) - by_selector.keys():
        raise InvalidInputError(
            f"There is no series {', '.join(sorted(unknown))}. Found:{format_candidates(candidates)}"
        )
    selected = set()
    for selector in selectors:
        matches = by_selector[selector]
        if description and describe_volumes(matches):
            matches = next(iter(_match_description(matches, description)), matches)
        matches = prefer_referenced_volumes(matches)
        if len(matches) > 1 and (volumes := describe_volumes(matches)):
            raise InvalidInputError(
                f"{volumes} Choose one as UID/VOLUME, or by description:{format_candidates(matches)}"
            )
        selected.update(matches)
    return [candidate for candidate in candidates if candidate in selected]


def _match_description(candidates: list[ImportCandidate], description: str) -> list[list[ImportCandidate]]:
    """Return, per study, the series whose description equals `description`, or else contains it."""
    by_study: dict[str | None, list[ImportCandidate]] = {}
    for candidate in candidates:
        if normalise_name(description) in normalise_name(candidate.description or ""):
            by_study.setdefault(candidate.study_uid, []).append(candidate)
    return [
        [
            candidate
            for candidate in study_candidates
            if is_same_name(description, candidate.description or "")
        ]
        or [
            candidate
            for candidate in study_candidates
            if candidate.volume_name and is_same_name(description, candidate.volume_name)
        ]
        or study_candidates
        for study_candidates in by_study.values()
    ]
