from dataclasses import replace

import numpy as np
import torch

from sfada.study.baselines.source_free.uncertain_da import (
    IGNORE_INDEX,
    adapt_with_uncertain_da,
    select_confident_labels,
)
from tests.support.learning_cases import create_phantom


def test_confident_labels_keep_top_20_percent_per_class():
    tumour = torch.cat([torch.linspace(0.01, 0.1, 10), torch.linspace(0.55, 0.6, 5)]).view(1, 1, 1, 15)
    labels = select_confident_labels(torch.cat([1 - tumour, tumour], dim=1))
    assert labels.flatten().tolist() == [0, 0, *[IGNORE_INDEX] * 12, 1]


def test_uncertain_da_freezes_head_and_discards_auxiliary_heads(source_model, context):
    before = source_model.weights
    after = adapt_with_uncertain_da(
        source_model, [create_phantom(20, contrast=0.5)], replace(context, steps=3)
    ).weights
    assert after.keys() == before.keys()
    convolutions = [name for name, value in before.items() if value.ndim == 4]
    assert [name for name in convolutions if np.array_equal(before[name], after[name])] == ["head.weight"]
