import numpy as np

from sfada.study.baselines.selection.uniform import select_uniform
from tests.support.learning_cases import create_phantom
from tests.support.selection_pools import create_full_pool


def test_uniform_selector_samples_with_equal_probability_without_replacement():
    pool = create_full_pool([create_phantom(0), create_phantom(1)])
    samples = [select_uniform(pool, 5, seed) for seed in range(1000)]
    assert all(len(set(rows)) == 5 for rows in samples)
    assert np.abs(np.bincount(np.concatenate(samples), minlength=20) / 1000 - 0.25).max() < 0.05
