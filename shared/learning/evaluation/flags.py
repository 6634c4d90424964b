"""The rules that turn a prediction's quality signals into flags, shared by the sites and the benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import quantiles

from shared.learning.config.options import FlagCode

MIN_REFERENCE_COUNT = 8  # volumes needed before one is judged against them
VOLUME_FACTOR = 3.0  # allowed beyond the references' 10th and 90th percentiles
# A prediction with one of these flags is no reference for plausible volumes.
UNRELIABLE_CODES: tuple[FlagCode, ...] = ("unusual-image", "unstable")


@dataclass(frozen=True)
class FlagThresholds:
    """The limits of `estimate_stability` and `measure_distance`. `benchmarks.flags` derives the defaults."""

    min_stability: float = 0.78
    max_feature_distance: float = 0.141


DEFAULT_THRESHOLDS = FlagThresholds()


def compute_plausible_range(reference_volumes: Sequence[float]) -> tuple[float, float] | None:
    """Return the limits of a plausible volume, or None if too few `reference_volumes` are positive."""
    volumes = [volume for volume in reference_volumes if volume > 0]
    if len(volumes) < MIN_REFERENCE_COUNT:
        return None
    deciles = quantiles(volumes, n=10, method="inclusive")
    return deciles[0] / VOLUME_FACTOR, deciles[-1] * VOLUME_FACTOR


def is_unusual_image(feature_distance: float, thresholds: FlagThresholds = DEFAULT_THRESHOLDS) -> bool:
    """Return whether `feature_distance` exceeds its limit or is not a number."""
    return not feature_distance <= thresholds.max_feature_distance


def find_contour_flags(
    volume: float,
    stability: float,
    plausible_range: tuple[float, float] | None,
    thresholds: FlagThresholds = DEFAULT_THRESHOLDS,
) -> list[FlagCode]:
    """Return the flags of one label's contour. `volume` and `plausible_range` have the same unit."""
    if not volume:
        return ["empty"]
    codes: list[FlagCode] = []
    if not stability >= thresholds.min_stability:
        codes.append("unstable")
    if plausible_range and not plausible_range[0] <= volume <= plausible_range[1]:
        codes.append("implausible-volume")
    return codes
