from dataclasses import replace

import pytest
import torch

from sfada.study.baselines.source_free import dpl
from shared.learning.config.plan import Plan
from shared.learning.networks.registry import initialise_model
from tests.support.learning_cases import PLAN, create_phantom, has_same_weights


def test_denoising_keeps_low_variance_pixels_that_match_their_prototype():
    # Pixels: 2 tumour, 2 background, below the threshold, high variance, tumour with background features.
    first_pass = torch.tensor([0.95, 0.9, 0.05, 0.05, 0.7, 1.0, 0.8])
    second_pass = torch.tensor([0.95, 0.9, 0.05, 0.05, 0.7, 0.7, 0.8])
    features = torch.tensor([1.0, 1, 0, 0, 0, 1, 0]).view(1, 1, 1, 7)
    labels, is_reliable = dpl.denoise_pseudo_labels(
        torch.stack([first_pass, second_pass]).view(2, 1, 1, 1, 7), features
    )
    assert labels.flatten().tolist() == [True, True, False, False, False, True, True]
    assert is_reliable.flatten().tolist() == [True, True, True, True, True, False, False]


def test_denoising_keeps_background_in_batch_without_tumour():
    labels, is_reliable = dpl.denoise_pseudo_labels(
        torch.full((2, 1, 1, 1, 3), 0.01), torch.arange(3.0).view(1, 1, 1, 3)
    )
    assert is_reliable.all() and not labels.any()


@pytest.mark.parametrize("plan", [PLAN, Plan(3, crop=32)], ids=["without dropout", "paper"])
def test_dropout_passes_differ_for_both_network_types(plan, context, monkeypatch):
    model = initialise_model(plan, 0)
    pass_probabilities, denoise = [], dpl.denoise_pseudo_labels
    monkeypatch.setattr(
        dpl,
        "denoise_pseudo_labels",
        lambda *arguments: pass_probabilities.append(arguments[0]) or denoise(*arguments),
    )
    adapted = dpl.adapt_with_dpl(model, [create_phantom(20)], replace(context, steps=2))
    assert len(pass_probabilities[0]) == 10 and pass_probabilities[0].std(dim=0).max() > 0.01
    assert not has_same_weights(adapted, model)


def test_dpl_adapts_network_without_dropout_layers(context):
    model = initialise_model(replace(PLAN, architecture="resnet18"), 0)
    adapted = dpl.adapt_with_dpl(model, [create_phantom(0).drop_labels()], replace(context, steps=1))
    assert adapted.weights.keys() == model.weights.keys() and not has_same_weights(adapted, model)
