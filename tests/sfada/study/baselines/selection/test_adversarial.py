import numpy as np
import pytest

from sfada.study.baselines.selection import adversarial
from sfada.study.baselines.selection.adversarial import (
    DiscriminatorScores,
    compute_discriminator_scores,
    select_adversarial,
)


def test_adversarial_selects_lowest_source_probabilities():
    scores = DiscriminatorScores(
        source_probability=np.array([0.9, 0.1, 0.5, 0.2]), entropy=np.array([9, 0, 9, 0])
    )
    assert list(select_adversarial(scores, 2, seed=0)) == [1, 3]


def test_discriminator_scores_cover_all_rows_and_are_cached(trial, monkeypatch):
    arguments = trial.source.model, trial.source.cases, trial.pool, trial.context
    scores = compute_discriminator_scores(*arguments)
    assert scores.source_probability.shape == scores.entropy.shape == trial.pool.case.shape
    assert ((scores.source_probability > 0) & (scores.source_probability < 1)).all()
    monkeypatch.setattr(adversarial, "align_domains", lambda *_: pytest.fail("trained again"))
    assert np.array_equal(
        compute_discriminator_scores(*arguments).source_probability, scores.source_probability
    )
