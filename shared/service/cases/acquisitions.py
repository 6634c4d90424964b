"""Comparison of a case's acquisition with a model's, and the majority acquisition of a cohort."""

from collections import Counter
from collections.abc import Iterable

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from shared.core.acquisition_terms import normalise_sequence
from shared.core.channel_names import find_channel_indices, get_channel_name
from shared.learning.config.channels import COLOUR_CHANNELS
from shared.release.manifest import Acquisition
from shared.service.storage.tables import CaseRow

ACQUISITION_COLUMNS = [getattr(CaseRow, attribute) for attribute in Acquisition.model_fields]


def get_channel_names(acquisition: CaseRow | Acquisition) -> tuple[str, ...]:
    """Return the names of the channels. A single channel is named by its sequence, if that is known."""
    if acquisition.channel_names or not acquisition.sequence:
        return acquisition.channel_names
    return (get_channel_name(acquisition.sequence, acquisition.contrast),)


def find_input_channels(actual: CaseRow | Acquisition, expected: Acquisition) -> dict[str, int]:
    """Map the name of each channel that `actual` shares with `expected` to its index in `actual`."""
    return find_channel_indices(get_channel_names(actual), get_channel_names(expected))


def is_colour(acquisition: CaseRow | Acquisition) -> bool:
    return tuple(acquisition.channel_names) == COLOUR_CHANNELS


def describe_channel_mismatch(actual: CaseRow | Acquisition, expected: Acquisition) -> str | None:
    """Return a sentence if `expected` names its channels and `actual` has none of them, or else None.

    A 2D colour image and a volume never match, even for a model that takes any one channel.
    """
    if is_colour(actual) and not is_colour(expected):
        return "It is a 2D colour image, and the model reads volumes."
    if is_colour(expected) and not is_colour(actual):
        return "It is a volume, and the model reads 2D colour images."
    if not expected.channel_names or find_input_channels(actual, expected):
        return None
    return (
        f"Its sequence is {', '.join(get_channel_names(actual)) or 'unknown'} and the model needs at least "
        f"one of {', '.join(expected.channel_names)}."
    )


def describe_mismatch(actual: CaseRow | Acquisition, expected: Acquisition) -> str | None:
    """Return one sentence for each attribute whose known values differ, or None if none does."""
    if channel_mismatch := describe_channel_mismatch(actual, expected):
        return channel_mismatch
    actual_keys, expected_keys = _get_comparison_keys(actual), _get_comparison_keys(expected)
    attributes = [
        attribute
        for attribute, key in actual_keys.items()
        if key and expected_keys[attribute] not in (None, key)
    ]
    # A name such as "T1c" also differs from a bare "T1" whose contrast is unknown.
    name_contrasts = {normalise_sequence(side.sequence or "")[1] for side in (actual, expected)}
    contrasts = {actual_keys["contrast"], expected_keys["contrast"]}
    if (
        actual_keys["sequence"] == expected_keys["sequence"]
        and "enhanced" in name_contrasts
        and None in contrasts
    ):
        attributes.append("sequence")
    if (actual.channel_names or expected.channel_names) and find_input_channels(actual, expected):
        attributes = [attribute for attribute in attributes if attribute not in ("sequence", "contrast")]
    elif actual.channel_names and expected.sequence:
        return f"Its sequences are {', '.join(actual.channel_names)} and the model's is {expected.sequence}."
    sentences = [
        f"Its {attribute.replace('_', ' ')} is {getattr(actual, attribute) or actual_keys[attribute]} "
        f"and the model's is {getattr(expected, attribute) or expected_keys[attribute]}."
        for attribute in attributes
    ]
    return " ".join(sentences) or None


def count_acquisitions(session: Session, condition: ColumnElement[bool]) -> list[tuple[Acquisition, int]]:
    """Return each distinct acquisition among the cases that satisfy `condition`, with its case count."""
    query = select(*ACQUISITION_COLUMNS, func.count()).where(condition).group_by(*ACQUISITION_COLUMNS)
    return [(Acquisition.model_validate(row), row[-1]) for row in session.execute(query)]


def find_majority_acquisition(case_counts: list[tuple[Acquisition, int]]) -> Acquisition | None:
    """Return the most frequent value of each acquisition attribute, or None if `case_counts` is empty.

    An attribute is None unless its most frequent value has more cases than have no value. Cases that
    contradict one attribute are excluded from the counts of later attributes, as they are from training.
    """
    if not case_counts:
        return None
    rows = [(_get_comparison_keys(acquisition), acquisition, count) for acquisition, count in case_counts]
    channel_names = _find_majority_channels(case_counts)
    majority: dict[str, str | None] = {"sequence": None}
    for attribute in rows[0][0]:
        if channel_names and attribute in ("sequence", "contrast"):
            continue
        majority[attribute] = key = _find_most_frequent_value(
            (keys[attribute], count) for keys, _, count in rows
        )
        rows = [row for row in rows if key is None or row[0][attribute] in (None, key)]
    for attribute in "modality", "sequence":
        # Comparison keys are lower-case; the release uses the most frequent spelling.
        if majority[attribute]:
            spellings = (
                (getattr(acquisition, attribute), count)
                for keys, acquisition, count in rows
                if keys[attribute]
            )
            majority[attribute] = _find_most_frequent_value(spellings)
    return Acquisition.model_validate({**majority, "channel_names": channel_names})


def _find_majority_channels(case_counts: list[tuple[Acquisition, int]]) -> tuple[str, ...]:
    """Return the channels that at least half of the multi-channel cases have, or () if those are a minority.

    The order is that of the longest list of channels, whose first is the reference.
    """
    counts = Counter[tuple[str, ...]]()
    for acquisition, count in case_counts:
        counts[acquisition.channel_names] += count
    if counts.pop((), 0) > counts.total():
        return ()
    totals = Counter[str]()
    for names in sorted(counts, key=lambda names: (-len(names), -counts[names], names)):
        totals.update(dict.fromkeys(names, counts[names]))
    return tuple(name for name, total in totals.items() if 2 * total >= counts.total())


def _find_most_frequent_value(value_counts: Iterable[tuple[str | None, int]]) -> str | None:
    """Return the value with the highest total count. Ties resolve to None, then alphabetically."""
    totals = Counter[str]()
    for value, count in value_counts:
        totals[value or ""] += count
    return min(totals, key=lambda value: (-totals[value], value), default="") or None


def _get_comparison_keys(acquisition: CaseRow | Acquisition) -> dict[str, str | None]:
    sequence, implied_contrast = normalise_sequence(acquisition.sequence or "")
    return {
        "plane": acquisition.plane,
        "modality": acquisition.modality and acquisition.modality.casefold(),
        "sequence": sequence or None,
        "contrast": implied_contrast or acquisition.contrast,
        "body_part": acquisition.body_part,
    }
