from dataclasses import replace

import numpy as np
import pytest
import torch

from sfada.study.baselines.source_free import protocontra


def test_alignment_moves_each_feature_toward_its_nearest_prototype():
    pixels = torch.tensor([[1.0, 0.4], [0.4, 1.0], [0.3, 1.0]], requires_grad=True)
    loss = protocontra.AlignmentLoss(torch.tensor([0.5, 0.5]))
    loss.compute_transport_cost(pixels, torch.eye(2)).backward()
    assert (pixels.grad < 0).tolist() == [[True, False], [False, True], [False, True]]
    assert loss.prior[1] == pytest.approx(0.5 + 0.001 / 6, abs=1e-5)


def test_info_nce_is_lowest_near_the_positive():
    positive, negative = torch.eye(2)
    near, far = (
        protocontra.compute_info_nce(query[None], positive, negative[None, None])
        for query in (positive, negative)
    )
    assert near < 0.001 and far == pytest.approx(10, abs=0.001)


def test_negatives_are_uncertain_pixels_on_which_the_class_ranks_low():
    tumour = torch.linspace(0.99, 0.55, 10)
    probabilities = torch.stack([1 - tumour, tumour], dim=1)
    is_confident, is_uncertain = protocontra.partition_by_entropy(probabilities, remaining_fraction=1)
    assert is_confident.tolist() == [True] * 7 + [False] * 3
    assert is_uncertain.tolist() == [False] * 8 + [True] * 2
    assert protocontra.find_negative_classes(probabilities[:1]).tolist() == [[True, False]]
    assert protocontra.find_negative_classes(torch.tensor([[0.3, 0.1, 0.6]])).tolist() == [
        [False, True, False]
    ]


def test_protocontra_keeps_prototypes_and_reads_no_labels(random_model, guarded_case, context):
    after = protocontra.adapt_with_protocontra(
        random_model, [guarded_case], replace(context, steps=2)
    ).weights
    unchanged = [
        name
        for name, before in random_model.weights.items()
        if before.ndim == 4 and np.array_equal(before, after[name])
    ]
    assert unchanged == ["head.weight"]
