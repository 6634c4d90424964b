"""The random baseline, which samples available slices uniformly."""

import numpy as np

from shared.learning.config.cases import Indices
from shared.learning.selection.pool import Pool


def select_uniform(pool: Pool, budget: int, seed: int) -> Indices:
    """Return `budget` random pool rows. For one `seed`, a larger budget extends a smaller one."""
    return np.random.default_rng(seed % 2**64).permutation(len(pool.case))[:budget]
