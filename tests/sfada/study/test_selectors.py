import numpy as np
import pytest

from sfada.study.selectors import SELECTORS
from shared.learning.inference.projection import SliceFeatureExtractor


@pytest.mark.parametrize(
    ("name", "projection", "ranks"),
    [
        ("stdr", "background", [0, 1, -2, -1]),
        ("stdr-foreground", "foreground", [0, 1, -2, -1]),
        ("stdr-background", "background", [0, 1, -2, -1]),
        ("stdr-alpha", "background", [0, 1, 2, 3]),
        ("stdr-beta", "background", [-4, -3, -2, -1]),
    ],
)
def test_stdr_ranks_by_distance_to_unmerged_centroids(trial, name, projection, ranks):
    extractor = SliceFeatureExtractor(trial.source.model, trial.context)
    centroids = trial.source.centroids[projection]
    vectors = np.concatenate([extractor.extract_features(case)[projection] for case in trial.pool.cases])
    distances = np.square(vectors[:, None] - centroids, dtype=np.float64).sum(axis=2).min(axis=1)
    selected_distances = distances[SELECTORS[name](trial, 4)]
    np.testing.assert_allclose(np.sort(selected_distances), np.sort(distances)[ranks], rtol=1e-4)
    assert len(trial.source.centroids["background"]) > len(trial.source.references["background"])
