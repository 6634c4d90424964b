from dataclasses import replace

import numpy as np
import pytest
import torch

from sfada.study.baselines.source_free import iapc


def test_importance_is_zero_for_a_tie_and_one_for_a_certain_pixel():
    tumour = torch.tensor([0.5, 0.8, 0.2, 1.0]).view(1, 1, 1, 4)
    importance = iapc.compute_importance(torch.cat([1 - tumour, tumour], dim=1))
    assert importance.flatten().tolist() == pytest.approx([0, 0.75, 0.75, 1])


def test_prototypes_are_per_image_and_absent_classes_have_zero_similarity():
    features = torch.eye(2).view(1, 2, 1, 2).repeat(2, 1, 1, 1)
    logits = torch.tensor([[[1.0, 0], [0, 1], [0, 0]], [[0, 1], [1, 0], [0, 0]]]).view(2, 3, 1, 2)
    assert torch.equal(iapc.compute_prototype_similarities(features, features, logits), logits)


def test_iapc_freezes_batch_norm_scales_and_reads_no_labels(random_model, guarded_case, context):
    after = iapc.adapt_with_iapc(random_model, [guarded_case], replace(context, steps=2)).weights
    for name, before in random_model.weights.items():
        if name.endswith("weight"):
            assert np.array_equal(before, after[name]) == (before.ndim == 1), name
