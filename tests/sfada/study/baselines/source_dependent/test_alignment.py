import numpy as np
import pytest
import torch

from sfada.study.baselines.source_dependent import alignment
from sfada.study.baselines.source_dependent.adaptseg import compute_softmax_maps
from sfada.study.baselines.source_dependent.alignment import AdversarialLoss
from sfada.study.methods import METHODS
from shared.learning.adaptation.unsupervised_training import compute_self_information
from shared.learning.data.sampler import Batch
from shared.learning.training.loss import compute_segmentation_loss


@pytest.mark.parametrize("output_transform", [compute_softmax_maps, compute_self_information])
def test_adversarial_loss_trains_discriminator_and_raises_target_source_probability(study, output_transform):
    """With an identity network, the images are logits: confident for the source, uncertain for the target."""
    logits = torch.zeros(2, 2, 32, 32)
    logits[0, 0], logits[1, 0] = 4, 0.5
    batch = Batch(
        logits, torch.zeros(2, 1, 32, 32), torch.tensor([[True], [False]]), torch.zeros(2, 1, 32, 32)
    )
    loss = AdversarialLoss(2, output_transform, study.context)
    for _ in range(8):
        loss(torch.nn.Identity(), batch)
    value = loss(torch.nn.Identity(), batch._replace(images=logits.requires_grad_()))
    value.backward()

    def compute_source_probabilities(logits):
        return loss.discriminator(output_transform(logits)).sigmoid().flatten().tolist()

    source, target = compute_source_probabilities(logits)
    assert source > target
    assert compute_source_probabilities(logits - logits.grad / logits.grad[1].abs().max() * 0.01)[1] > target
    supervised = compute_segmentation_loss(
        logits[:1], batch.targets[:1], batch.label_mask[:1], batch.ignored[:1]
    )
    assert (value - supervised).item() == pytest.approx(-0.001 * np.log(target), abs=1e-6)


@pytest.mark.parametrize(("method", "sums_to_one"), [("adaptseg", True), ("advent", False)])
def test_adapter_applies_its_transform_to_labelled_source_and_unlabelled_target(
    trial, monkeypatch, method, sums_to_one
):
    captured = {}

    def fake_train_model(model, recipe, sampler, loss, context, stage):
        captured.update(
            batch=sampler.sample_batch(np.random.default_rng(0)),
            maps=loss._output_transform(torch.zeros(1, 2, 1, 1)),
        )
        return model

    monkeypatch.setattr(alignment, "train_model", fake_train_model)
    METHODS[method].fit(trial, trial.images)
    source, target = captured["batch"].label_mask.chunk(2)
    assert source.all() and not target.any()
    assert captured["maps"].sum().item() == pytest.approx(1 if sums_to_one else np.log(2))
