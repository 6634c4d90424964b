from dataclasses import replace

import numpy as np
from scipy.stats import entropy

from sfada.study.baselines.selection.entropy import select_by_entropy
from shared.learning.inference.segmenter import Segmenter
from tests.support.learning_cases import create_phantom
from tests.support.selection_pools import create_full_pool


def test_entropy_selector_returns_highest_entropy_slices(source_model, context):
    model = replace(source_model, plan=replace(source_model.plan, mirror=False, refine=False))
    pool = create_full_pool([create_phantom(20, contrast=0.4), create_phantom(21)])
    maps = np.concatenate(
        [Segmenter(model, "cpu").compute_case_probabilities(case, context) for case in pool.cases]
    )
    expected = np.argsort(-entropy(maps, axis=1).mean(axis=(1, 2)))[:4]
    assert list(select_by_entropy(model, pool, 4, context)) == list(expected)
