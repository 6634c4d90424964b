import numpy as np

from sfada.study.baselines.selection.entropy import select_by_entropy
from sfada.study.baselines.selection.ugtst import select_cluster_representatives, select_ugtst
from tests.support.learning_cases import create_phantom
from tests.support.selection_pools import create_full_pool


def test_cluster_representative_is_row_nearest_centroid():
    features = np.array([[0], [1], [2], [50], [51], [52], [99], [100], [101]], dtype=np.float32)
    assert sorted(select_cluster_representatives(features, 3, seed=0)) == [1, 4, 7]


def test_identical_features_yield_distinct_representatives():
    assert len(set(select_cluster_representatives(np.zeros((8, 3), dtype=np.float32), 3, seed=0))) == 3


def test_ugtst_selects_from_highest_entropy_candidates(source_model, context):
    pool = create_full_pool([create_phantom(index, contrast=0.5) for index in range(20, 24)])
    selected_rows, candidate_rows = (
        select_ugtst(source_model, pool, 3, context),
        select_by_entropy(source_model, pool, 12, context),
    )
    assert len(set(selected_rows)) == 3
    assert set(selected_rows) <= set(candidate_rows)
