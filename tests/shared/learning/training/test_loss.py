from math import log

import pytest
import torch

from shared.learning.training.loss import (
    CapturableLoss,
    apply_label_frequencies,
    compute_segmentation_loss,
    compute_supervised_loss,
)


def compute_loss(logits, targets, label_mask):
    return compute_segmentation_loss(logits, targets, label_mask, torch.zeros_like(targets[:, :1]))


def create_logits(*pixels):
    """Return (samples, classes, 1, pixels) logits from each sample's per-pixel class probabilities."""
    return torch.tensor(pixels).log().permute(0, 2, 1)[:, :, None].requires_grad_()


def test_loss_matches_equation_2_on_worked_example():
    logits = create_logits([(0.2, 0.8), (0.6, 0.4)], [(0.9, 0.1), (0.5, 0.5)])
    targets = torch.tensor([[1.0, 0.0], [0.0, 1.0]]).view(2, 1, 1, 2)
    cross_entropy = -(log(0.8) + log(0.6) + log(0.9) + log(0.5)) / 4
    dice = 1 - 2 * (0.8 + 0.5) / ((0.64 + 0.16 + 0.01 + 0.25) + 2)
    loss = compute_loss(logits, targets, torch.ones(2, 1, dtype=torch.bool))
    assert loss.item() == pytest.approx(cross_entropy + dice, abs=1e-5)


def test_unreviewed_label_is_not_penalised_as_background():
    empty_targets, label_mask = torch.zeros(1, 2, 1, 1), torch.tensor([[True, False]])
    as_background, as_unknown = create_logits([(0.7, 0.1, 0.2)]), create_logits([(0.2, 0.1, 0.7)])
    losses = [compute_loss(logits, empty_targets, label_mask) for logits in (as_background, as_unknown)]
    assert losses[0].item() == pytest.approx(losses[1].item())
    losses[1].backward()
    background, known, unknown = as_unknown.grad.flatten()
    assert known > 0 > unknown and background < 0


def test_reviewed_empty_label_is_penalised():
    logits = create_logits([(0.2, 0.1, 0.7)])
    compute_loss(logits, torch.zeros(1, 2, 1, 1), torch.tensor([[True, True]])).backward()
    assert logits.grad.flatten()[2] > 0


def test_slice_without_reviewed_labels_has_zero_gradient():
    logits = create_logits([(0.3, 0.7), (0.9, 0.1)])
    compute_loss(logits, torch.ones(1, 1, 1, 2), torch.tensor([[False]])).backward()
    assert logits.grad.abs().max() < 1e-6


def test_ignored_pixel_has_zero_gradient():
    logits, ignored = create_logits([(0.3, 0.7), (0.3, 0.7)]), torch.tensor([1.0, 0.0]).view(1, 1, 1, 2)
    compute_segmentation_loss(logits, torch.zeros(1, 1, 1, 2), torch.tensor([[True]]), ignored).backward()
    ignored_gradient, background_gradient = logits.grad[0, 1, 0]
    assert ignored_gradient == 0 and background_gradient > 0


def test_supervised_loss_is_declared_capturable():
    assert isinstance(compute_supervised_loss, CapturableLoss)


def test_label_frequencies_reweight_labels_and_preserve_foreground_probability():
    logits = create_logits([(0.4, 0.3, 0.3)] * 4)
    targets = 1000 * torch.tensor([[1.0, 1, 1, 0], [0, 0, 0, 1]]).view(1, 2, 1, 4)
    probabilities = apply_label_frequencies(logits, targets, torch.ones(1, 2).bool()).softmax(dim=1)
    assert probabilities[0, :, 0, 0].tolist() == pytest.approx([0.4, 0.45, 0.15])


def test_label_frequencies_of_empty_batch_change_nothing():
    logits = create_logits([(0.5, 0.4, 0.1)])
    torch.testing.assert_close(
        apply_label_frequencies(logits, torch.zeros(1, 2, 1, 1), torch.ones(1, 2).bool()), logits
    )


def test_label_frequencies_ignore_samples_where_a_label_is_unreviewed():
    logits = create_logits([(0.4, 0.3, 0.3)], [(0.4, 0.3, 0.3)])
    label_mask = torch.tensor([[True, True], [True, False]])
    targets = 1000 * label_mask.float().view(2, 2, 1, 1)
    torch.testing.assert_close(apply_label_frequencies(logits, targets, label_mask), logits)
