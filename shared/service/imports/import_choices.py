"""The series, contour series and structure names that an admin can select to complete an import."""

from collections import Counter
from collections.abc import Iterable, Sequence

from shared.core.channel_names import parse_channel_names
from shared.core.errors import InvalidInputError, SfadaError
from shared.imaging.ingest.candidates import DiscoveryResult, ImportCandidate, select_candidates
from shared.imaging.ingest.channels.selection import select_channel_candidates
from shared.imaging.ingest.matching import find_unmatched_lesions, match_labels
from shared.imaging.model.contours import Contours
from shared.imaging.model.labels import Label
from shared.learning.config.channels import COLOUR_CHANNELS
from shared.service.cases.tasks import resolve_task_id
from shared.service.schemas.cases import ImportChoices, ImportOptions, SeriesChoice
from shared.service.site import Site

# A form has at most 1,000 fields. A larger export is narrowed by description.
MAX_SERIES_CHOICES = 500
MAX_STRUCTURE_CHOICES = 100


def resolve_channels(site: Site, options: ImportOptions) -> tuple[tuple[str, ...], str | None]:
    """Return the channels that a DICOM import combines, or () for one case per series, and the model's plane.

    The default is the model's channels, unless `options` describes a single series.
    """
    with site.db.read() as session:
        expected = site.get_expected_acquisition(session, resolve_task_id(session, options.task))
    if options.channels and options.sequence:
        raise InvalidInputError("sequence names a single series, and channels several. Set only one of them.")
    names = parse_channel_names(*options.channels)
    # With `series`, a description only selects among the volumes of a series.
    is_default = not (names or options.sequence or (options.description and not options.series))
    if is_default and expected and expected.channel_names != COLOUR_CHANNELS:
        names = expected.channel_names
    return names, expected.plane if expected else None


def choose_series(
    site: Site, discovery: DiscoveryResult, options: ImportOptions, choices: ImportChoices
) -> list[ImportCandidate]:
    """Return the candidates that `options` select. On an error, list every series in `choices`."""
    if discovery.is_selected:
        return discovery.candidates
    channel_names, plane = resolve_channels(site, options)
    has_series = any(candidate.series_uid for candidate in discovery.candidates)
    try:
        if channel_names and (has_series or options.channels):
            return select_channel_candidates(
                discovery, channel_names, options.series, options.description, plane
            )
        return select_candidates(discovery, options.series, options.description)
    except SfadaError:
        candidates = [candidate for candidate in discovery.candidates if candidate.series_uid]
        if len(candidates) <= MAX_SERIES_CHOICES:
            choices.series = _describe_series(candidates)
        raise


def _describe_series(candidates: Sequence[ImportCandidate]) -> list[SeriesChoice]:
    series_counts = Counter(candidate.patient for candidate in candidates if not candidate.is_planning_ct)
    return [
        SeriesChoice(
            series_uid=str(candidate.selector),
            patient=candidate.patient,
            name=candidate.name,
            description=f"{candidate.modality} {candidate.description or ''}, {candidate.slice_count} images",
            selected=series_counts[candidate.patient] == 1 and not candidate.is_planning_ct,
        )
        for candidate in candidates
    ]


def add_contour_choices(choices: ImportChoices, candidate: ImportCandidate) -> None:
    """Add the RTSTRUCT and SEG series that are paired with `candidate` to `choices`."""
    listed_uids = {choice.series_uid for choice in choices.contour_series}
    choices.contour_series += [
        SeriesChoice(series_uid=uid, patient=candidate.patient, name=candidate.name, description=description)
        for uid, description in candidate.contour_descriptions.items()
        if uid not in listed_uids and len(listed_uids) < MAX_SERIES_CHOICES
    ]


def add_structure_choices(choices: ImportChoices, names: Iterable[str]) -> None:
    """Add structure `names` that could become label aliases to `choices`."""
    choices.structures = list(dict.fromkeys([*choices.structures, *names]))[:MAX_STRUCTURE_CHOICES]


def find_unmatched_names(contours: Contours, labels: Sequence[Label]) -> list[str]:
    """Return the unmatched lesion names, or every unknown drawn name if `contours` cannot be matched."""
    if not contours.named:
        return []
    try:
        structures = find_unmatched_lesions(contours, match_labels(contours, labels), labels)
    except SfadaError:
        structures = [structure for structure in contours.structures if structure.sections]
    return [
        structure.name
        for structure in structures
        if not any(label.has_name(structure.name) for label in labels)
    ]
