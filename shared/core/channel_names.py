"""Canonical names of image channels, and selection of the channels that a model takes."""

from collections.abc import Iterable, Sequence
from typing import get_args

from shared.core.acquisition_terms import SequenceName, normalise_sequence
from shared.core.errors import InvalidInputError

MAX_CHANNELS = 8
_MAX_NAME_LENGTH = 64
_SEQUENCE_NAMES: dict[str, str] = {name.casefold(): name for name in get_args(SequenceName)}


def get_channel_name(sequence: str, contrast: str | None = None) -> str:
    """Return the canonical spelling of `sequence`, such as "T1c" for "t1ce". Other names are unchanged."""
    key, implied_contrast = normalise_sequence(sequence)
    if key == "t1" and (implied_contrast or contrast) == "enhanced":
        return "T1c"
    return _SEQUENCE_NAMES.get(key, sequence.strip())


def normalise_channel_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return the canonical `names`. Raise `InvalidInputError` unless they are distinct and non-empty."""
    canonical_names = tuple(map(get_channel_name, names))
    if len(canonical_names) > MAX_CHANNELS:
        raise InvalidInputError(
            f"There are {len(canonical_names)} channels, and the limit is {MAX_CHANNELS}."
        )
    if not all(name.isprintable() and 0 < len(name) <= _MAX_NAME_LENGTH for name in canonical_names):
        raise InvalidInputError(f"A channel's name must be one line of 1 to {_MAX_NAME_LENGTH} characters.")
    keys = {name.casefold() for name in canonical_names}
    if len(keys) < len(canonical_names):
        raise InvalidInputError(
            f"The channels are named {', '.join(canonical_names)}. Give each a different name, such as T1, "
            "T1c and T2."
        )
    return canonical_names


def parse_channel_names(*values: str) -> tuple[str, ...]:
    """Return the canonical names in `values`, each of which is empty or a comma-separated list."""
    return normalise_channel_names(name for value in values if value for name in value.split(","))


def find_channel_indices(image_names: Sequence[str], requested_names: Iterable[str]) -> dict[str, int]:
    """Map each of `requested_names` that is in `image_names` to its index there, ignoring letter case."""
    indices = {name.casefold(): index for index, name in enumerate(image_names)}
    return {name: indices[name.casefold()] for name in requested_names if name.casefold() in indices}
