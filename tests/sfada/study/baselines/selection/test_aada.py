import numpy as np

from sfada.study.baselines.selection.aada import select_aada
from sfada.study.baselines.selection.adversarial import DiscriminatorScores


def test_aada_ranks_by_entropy_times_target_odds():
    # Entropy x (1 - D) / D is 0.1, 0.09, 1.2, 0.4 and 0.
    scores = DiscriminatorScores(
        np.array([0.9, 0.1, 0.2, 0.5, 0.0]), entropy=np.array([0.9, 0.01, 0.3, 0.4, 0.0])
    )
    assert list(select_aada(scores, 3, seed=0)) == [2, 3, 0]
