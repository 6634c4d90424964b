import math

import pytest
import torch

from shared.learning.adaptation.unsupervised_training import compute_mean_entropy, train_unsupervised
from shared.learning.networks.registry import initialise_model
from shared.learning.training.loop import TrainingStage
from tests.support.learning_cases import PLAN, create_phantom


def test_entropy_ranges_from_zero_to_log_class_count_with_finite_gradients():
    assert compute_mean_entropy(torch.zeros(1, 3, 2, 2)).item() == pytest.approx(math.log(3))
    confident_logits = torch.tensor([500.0, -500.0]).view(1, 2, 1, 1).requires_grad_()
    (entropy := compute_mean_entropy(confident_logits)).backward()
    assert entropy.item() == 0
    assert confident_logits.grad.isfinite().all()


def test_epoch_samples_total_slice_count_without_labels(context):
    batches = []

    def record_batch(network, batch):
        batches.append(batch)
        return compute_mean_entropy(network(batch.images))

    train_unsupervised(
        initialise_model(PLAN, 0),
        [create_phantom(0), create_phantom(1)],
        record_batch,
        context,
        TrainingStage("Test", 0),
        learning_rate=1e-3,
        epochs=2,
    )
    assert sum(len(batch.images) for batch in batches) == 40
    assert not any(batch.label_mask.any() or batch.targets.any() for batch in batches)
