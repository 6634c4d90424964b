"""Select the candidates of an import whose cases have several channels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from shared.core.errors import InvalidInputError
from shared.imaging.ingest.candidates import (
    DiscoveryResult,
    ImportCandidate,
    format_candidates,
    select_by_uid,
)
from shared.imaging.ingest.channels.studies import group_series
from shared.imaging.model.labels import normalise_name


def select_channel_candidates(
    discovery: DiscoveryResult,
    channel_names: Sequence[str],
    series: Sequence[str] = (),
    description: str | None = None,
    plane: str | None = None,
) -> list[ImportCandidate]:
    """Return one candidate per DICOM study or data set case, with those of `channel_names` that it has.

    `series` and `description` restrict the series to group; see `group_series` for `plane`. A series that
    is in no group is a case of its own if `series` names it, or if it is its patient's only one. Other
    series are reported in `discovery.notes`, and patients without a case in `discovery.problems`.
    """
    dicom_candidates = [candidate for candidate in discovery.candidates if candidate.series_uid]
    if series:
        options = select_by_uid(dicom_candidates, series, description)
    else:
        options = [
            candidate
            for candidate in dicom_candidates
            if not candidate.is_planning_ct
            and normalise_name(description or "") in normalise_name(candidate.description or "")
        ]
    groups = group_series(options, channel_names, plane)
    discovery.notes += groups.notes
    if series:
        return groups.candidates + groups.unused
    selected, grouped_patients = groups.candidates, set(map(_get_patient_key, groups.candidates))
    unused_by_patient: dict[str | None, list[ImportCandidate]] = {
        _get_patient_key(candidate): [] for candidate in dicom_candidates
    }
    for candidate in groups.unused:
        unused_by_patient[_get_patient_key(candidate)].append(candidate)
    cause = f"No series is recognised as any of {', '.join(channel_names)}."
    for patient, unused in unused_by_patient.items():
        if patient in grouped_patients:
            discovery.notes += map(_describe_unused_series, unused)
        elif len(unused) == 1:
            selected.append(unused[0])
        else:
            discovery.problems.append((patient or "anonymous", cause))
    if dicom_candidates and not selected:
        raise InvalidInputError(f"{cause} Found:{format_candidates(dicom_candidates)}")
    file_candidates = [
        replace(candidate, read_scan=partial(candidate.read_channels, channel_names))
        if candidate.read_channels
        else candidate
        for candidate in discovery.candidates
        if not candidate.series_uid
    ]
    return file_candidates + selected


def _get_patient_key(candidate: ImportCandidate) -> str | None:
    return candidate.patient or candidate.study_uid


def _describe_unused_series(candidate: ImportCandidate) -> str:
    contour_text = ", nor were contours that belong only to it" if candidate.contour_files else ""
    return f'{candidate.name} ("{candidate.description or ""}") was not imported{contour_text}.'
