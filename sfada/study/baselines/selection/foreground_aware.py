"""Foreground-aware random selection, which simulates an annotator who prefers slices with tumour."""

import numpy as np

from shared.learning.config.cases import Indices, Mask

TUMOUR_FRACTION = 2 / 3


def select_foreground_aware(has_tumour: Mask, budget: int, seed: int) -> Indices:
    """Sample `TUMOUR_FRACTION` of `budget` from the rows with tumour, and the rest from all others."""
    rng = np.random.default_rng(seed)
    tumour_rows = rng.permutation(np.flatnonzero(has_tumour))[: round(TUMOUR_FRACTION * budget)]
    remaining_rows = rng.permutation(np.delete(np.arange(len(has_tumour)), tumour_rows))
    return np.concatenate([tumour_rows, remaining_rows])[:budget]
