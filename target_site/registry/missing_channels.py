"""Notes that tell a site what it costs to lack one of a model's channels."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from shared.release.manifest import Manifest
from shared.service.cases.acquisitions import find_input_channels
from shared.service.storage.tables import CaseRow


def find_missing_channels(case: CaseRow, manifest: Manifest) -> tuple[str, ...]:
    """Return the channels of the release's model that `case` lacks."""
    present_names = find_input_channels(case, manifest.acquisition)
    return tuple(name for name in manifest.acquisition.channel_names if name not in present_names)


def describe_release_channels(manifest: Manifest) -> list[str]:
    """Return a note on the model's channels and the cost of lacking each, or [] if none was measured."""
    if not manifest.missing_channel_dice:
        return []
    names = manifest.acquisition.channel_names
    return [
        f"The model reads {', '.join(names)}, and also works without some. {_describe_cost(manifest, names)}"
    ]


def describe_missing_channels(cases: Sequence[CaseRow], manifest: Manifest) -> list[str]:
    """Return one note for each set of channels that some of `cases` lack, most frequent first."""
    counts = Counter(names for case in cases if (names := find_missing_channels(case, manifest)))
    notes = []
    for names, count in counts.most_common():
        subject = (
            "The case lacks" if len(cases) == 1 else f"{count} of {len(cases)} cases lack{'s' * (count == 1)}"
        )
        note = f"{subject} {', '.join(names)}. {_describe_cost(manifest, names)}"
        notes.append(note + " Lacking several at once was not measured." * (len(names) > 1))
    return notes


def _describe_cost(manifest: Manifest, names: Sequence[str]) -> str:
    scores = [dice for dice in manifest.validation_dice.values() if dice is not None]
    costs = [
        f"{manifest.missing_channel_dice[name]:.2f} without {name}"
        for name in names
        if name in manifest.missing_channel_dice
    ]
    if not (scores and costs):
        return "The source did not measure what that costs."
    return (
        f"At the source, validation Dice was {fmean(scores):.2f} with every sequence, and {', '.join(costs)}."
    )
