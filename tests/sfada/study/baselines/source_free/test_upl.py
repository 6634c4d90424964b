from dataclasses import replace

import numpy as np
import torch

from sfada.study.baselines.source_free.upl import (
    adapt_with_upl,
    compute_reliable_dice_loss,
    compute_reliable_masks,
    predict_with_ensemble,
)
from shared.learning.inference.segmenter import Segmenter
from tests.support.learning_cases import create_case


def test_only_largest_confident_component_is_supervised():
    tumour = torch.tensor([0.99, 0.99, 0.6, 0.99, 0.01]).view(1, 1, 1, 5)
    probabilities = torch.cat([1 - tumour, tumour], dim=1)
    masks = compute_reliable_masks(probabilities)
    assert masks[0, :, 0].tolist() == [[0, 0, 0, 0, 1], [1, 1, 0, 0, 0]]
    predictions = torch.full((4, 1, 2, 1, 5), 0.5, requires_grad=True)
    compute_reliable_dice_loss(predictions, masks).backward()
    assert torch.equal(predictions.grad < 0, masks.bool().expand_as(predictions))


def test_upl_trains_four_decoders_on_one_encoder_without_labels(random_model, guarded_case, context):
    models = adapt_with_upl(random_model, [guarded_case], replace(context, steps=2))
    for name, before in random_model.weights.items():
        if before.ndim == 4:
            distinct_weights = {model.weights[name].tobytes() for model in models}
            assert before.tobytes() not in distinct_weights
            assert len(distinct_weights) == (1 if name.startswith("encoder") else 4), name


def test_ensemble_rotates_each_prediction_back(source_model, guarded_case, context):
    image = np.pad(guarded_case.load_image(), ((0, 0), (0, 0), (16, 0)))
    case, segmenter = create_case(image), Segmenter(source_model, "cpu")
    expected = segmenter.predict_case(case, context) > 0
    actual = predict_with_ensemble([segmenter] * 4, context, case) > 0
    assert (actual & expected).sum() > 0.7 * (actual | expected).sum()
