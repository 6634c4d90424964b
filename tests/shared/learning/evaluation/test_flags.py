import math

import pytest

from benchmarks.flags import Contour, count_flagged, flag_with_other_pairs
from shared.learning.evaluation.flags import compute_plausible_range, find_contour_flags, is_unusual_image


@pytest.mark.parametrize(
    ("volume", "stability", "expected"),
    [
        (10, 0.99, []),
        (0, 0.0, ["empty"]),
        (10, 0.3, ["unstable"]),
        (10, math.nan, ["unstable"]),
        (142, 0.99, ["implausible-volume"]),
        (0.5, 0.3, ["unstable", "implausible-volume"]),
    ],
)
def test_contour_flags(volume, stability, expected):
    assert find_contour_flags(volume, stability, (1, 60)) == expected


def test_undefined_feature_distance_is_unusual():
    assert [is_unusual_image(distance) for distance in (0.01, 0.9, math.nan)] == [False, True, True]


def test_plausible_range_ignores_empty_contours_and_one_outlier():
    assert compute_plausible_range([9] * 7 + [0] * 20) is None
    assert compute_plausible_range([9] * 19 + [900]) == (3, 27)


def test_benchmark_scores_each_pair_with_thresholds_of_other_pairs():
    contours = [
        Contour(pair, "model", str(dice), "GTV", dice, 10, stability, 0.1)
        for pair, stabilities in {"low": (0.55, 0.65), "high": (0.85, 0.95)}.items()
        for dice, stability in zip((0.2, 0.9), stabilities, strict=True)
    ]
    counts = {pair: count_flagged(flags) for pair, _, flags in flag_with_other_pairs(contours)}
    assert counts == {"high": (0, 1, 0, 1), "low": (1, 1, 1, 1)}
