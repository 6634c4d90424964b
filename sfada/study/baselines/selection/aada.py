"""AADA: select slices that have high entropy and are dissimilar to the source domain."""

import numpy as np

from sfada.study.baselines.selection.adversarial import DiscriminatorScores
from shared.learning.config.cases import Indices
from shared.learning.selection.stdr import rank_ascending

EPSILON = 1e-12


def select_aada(scores: DiscriminatorScores, budget: int, seed: int) -> Indices:
    """Return the `budget` rows with the highest `entropy * (1 - D) / D`, where D is `source_probability`."""
    importance = (1 - scores.source_probability) / np.maximum(scores.source_probability, EPSILON)
    return rank_ascending(np.asarray(-scores.entropy * importance), seed)[:budget]
