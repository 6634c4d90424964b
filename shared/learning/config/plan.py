"""The plan and model types, which define a network's architecture, preprocessing and post-processing."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from shared.core.channel_names import MAX_CHANNELS

if TYPE_CHECKING:  # client commands import this module, and NumPy would slow their start
    from numpy.typing import NDArray

Architecture = Literal["paper", "light", "resnet18"]
Intensity = Literal["z-score", "tissue", "colour"]
Weights = dict[str, "NDArray[Any]"]
# Maps (prepared slices, their raw and post-processed probabilities, a function that segments slices, a
# progress callback) to corrected probabilities.
Correction = Callable[
    [
        "NDArray[Any]",
        "NDArray[Any]",
        "NDArray[Any]",
        Callable[["NDArray[Any]"], "NDArray[Any]"],
        Callable[[], None],
    ],
    "NDArray[Any]",
]

MAX_CLASSES = 32
PIXEL_MM_RANGE = (0.2, 8.0)
CROP_RANGE = (32, 512)
MAX_CONTEXT_MM = 20.0
STRIDE = 16  # four pooling layers, so input height and width must be multiples of this


@dataclass(frozen=True)
class PostprocessingRule:
    """One label's post-processing parameters. The defaults assume several small lesions per patient."""

    smoothing_mm: float = 0.0  # sigma of a Gaussian across slices
    min_peak: float = 0.7  # a minor component whose probability never reaches this is removed

    def __post_init__(self) -> None:
        validate_range("smoothing_mm", self.smoothing_mm, 0, MAX_CONTEXT_MM)
        validate_range("min_peak", self.min_peak, 0, 1)

    @property
    def is_single_lesion(self) -> bool:
        """Whether the source's patients have one lesion of the label. Only such a label is smoothed."""
        return self.smoothing_mm > 0


@dataclass(frozen=True)
class Plan:
    """Architecture, preprocessing and post-processing settings. The defaults are those of the paper."""

    classes: int  # including the background
    architecture: Architecture = "paper"
    intensity: Intensity = "z-score"
    pixel_mm: float | None = None  # None resizes each slice to crop x crop, for any field of view
    crop: int = 256  # side of a training sample, in pixels
    context_mm: float = 0.0  # if positive, the slices at this distance on both sides are also inputs
    mirror: bool = False  # use left-right flips in training and in test-time augmentation
    refine: bool = False  # apply post-processing to predictions
    postprocessing: tuple[PostprocessingRule, ...] = ()  # one rule per label, or none for the default rule
    channel_names: tuple[str, ...] = ()  # the image's sequences or colours; empty for one unnamed channel
    fixed_anatomy: bool = False  # each label has a similar position and size in every patient

    def __post_init__(self) -> None:
        validate_range("classes", self.classes, 2, MAX_CLASSES)
        validate_range("crop", self.crop, *CROP_RANGE)
        validate_range("context_mm", self.context_mm, 0, MAX_CONTEXT_MM)
        if self.pixel_mm is not None:
            validate_range("pixel_mm", self.pixel_mm, *PIXEL_MM_RANGE)
        if len(self.postprocessing) not in (0, self.classes - 1):
            raise ValueError(
                f"postprocessing must have {self.classes - 1} rules, not {len(self.postprocessing)}"
            )
        validate_range("the number of channel_names", len(self.channel_names), 0, MAX_CHANNELS)
        if len({name.casefold() for name in self.channel_names}) != len(self.channel_names):
            raise ValueError(f"channel_names must be unique, not {', '.join(self.channel_names)}")
        if self.crop % STRIDE:
            raise ValueError(f"crop must be a multiple of {STRIDE}, not {self.crop}")
        for value, allowed in (
            (self.architecture, get_args(Architecture)),
            (self.intensity, get_args(Intensity)),
        ):
            if value not in allowed:
                raise ValueError(f"expected one of {', '.join(allowed)}, not {value!r}")

    @property
    def postprocessing_rules(self) -> tuple[PostprocessingRule, ...]:
        return self.postprocessing or (PostprocessingRule(),) * (self.classes - 1)

    @property
    def has_multi_lesion_label(self) -> bool:
        return not all(rule.is_single_lesion for rule in self.postprocessing_rules)

    @property
    def image_channel_count(self) -> int:
        return len(self.channel_names) or 1

    @property
    def input_slice_count(self) -> int:
        return 3 if self.context_mm else 1

    @property
    def input_channel_count(self) -> int:
        """The network's input channels: `input_slice_count` consecutive ones per image channel."""
        return self.image_channel_count * self.input_slice_count


@dataclass(frozen=True)
class Model:
    plan: Plan
    weights: Weights
    correction: Correction | None = None  # applied to every prediction; excluded from the digest

    def compute_digest(self) -> str:
        """Return a hash of the plan and weights, for use in cache keys and checkpoint names."""
        content = hashlib.sha256(repr(self.plan).encode())
        for name in sorted(self.weights):
            content.update(name.encode() + self.weights[name].tobytes())
        return content.hexdigest()[:20]


def validate_range(name: str, value: float, minimum: float, maximum: float) -> None:
    """Raise ValueError unless `minimum <= value <= maximum`."""
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be from {minimum} to {maximum}, not {value}")
