"""Matching of an image's channels to a model's. This module must not import torch: the API uses it."""

from collections.abc import Sequence

from shared.core.channel_names import find_channel_indices
from shared.core.errors import InvalidInputError
from shared.learning.config.plan import Plan

COLOUR_CHANNELS = ("red", "green", "blue")


def match_channels(image_names: Sequence[str], plan: Plan) -> list[int | None]:
    """Return the image's channel index for each of the plan's channels, or None for a missing one.

    Names are compared without case. A model with one channel accepts any image with one channel, because
    adapting to another sequence is a supported use.
    """
    if plan.image_channel_count == 1 and len(image_names) <= 1:
        return [0]
    indices = find_channel_indices(image_names, plan.channel_names)
    if not indices:
        raise InvalidInputError(
            f"The model reads {_describe_channels(plan.channel_names)}, but the image has "
            f"{_describe_channels(image_names)}."
        )
    return [indices.get(name) for name in plan.channel_names]


def _describe_channels(names: Sequence[str]) -> str:
    return f"the channel{'s' * (len(names) > 1)} {', '.join(names)}" if names else "one unnamed channel"
