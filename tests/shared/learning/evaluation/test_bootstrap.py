import numpy as np
import pytest

from shared.learning.evaluation.bootstrap import compute_confidence_interval

VALUES = np.random.default_rng(1).normal(0.7, 0.1, (1, 100))


def test_confidence_interval_matches_normal_approximation():
    half_width = 1.96 * VALUES.std() / 10
    assert compute_confidence_interval(VALUES) == pytest.approx(
        (VALUES.mean() - half_width, VALUES.mean() + half_width), abs=0.001
    )


def test_identical_seeds_do_not_narrow_interval():
    assert compute_confidence_interval(VALUES.repeat(5, axis=0)) == pytest.approx(
        compute_confidence_interval(VALUES), abs=0.001
    )


def test_variance_between_seeds_widens_interval():
    assert np.ptp(compute_confidence_interval(VALUES + np.array([[-0.1], [0], [0.1]]))) > 3 * np.ptp(
        compute_confidence_interval(VALUES)
    )
