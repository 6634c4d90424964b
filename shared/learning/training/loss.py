"""The segmentation loss, with support for unreviewed labels and ignored pixels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from shared.learning.data.sampler import Batch
from shared.learning.networks.base import SegmentationNetwork

Loss = Callable[[SegmentationNetwork, Batch], Tensor]  # calls the network itself, possibly more than once

SMOOTHING = 1e-5
MIN_LABEL_FREQUENCY = 0.05  # limits the adjustment of a label that a batch lacks


@dataclass(frozen=True)
class CapturableLoss:
    """Decorator that declares a loss safe to capture in a CUDA graph.

    Such a loss has static shapes, no state of its own, and no synchronisation with the GPU.
    """

    function: Loss

    def __call__(self, network: SegmentationNetwork, batch: Batch) -> Tensor:
        return self.function(network, batch)


@CapturableLoss
def compute_supervised_loss(network: SegmentationNetwork, batch: Batch) -> Tensor:
    return compute_segmentation_loss(network(batch.images), batch.targets, batch.label_mask, batch.ignored)


@CapturableLoss
def compute_balanced_loss(network: SegmentationNetwork, batch: Batch) -> Tensor:
    """Return the supervised loss for a network that gives all labels the same prior probability."""
    logits = apply_label_frequencies(network(batch.images), batch.targets, batch.label_mask)
    return compute_segmentation_loss(logits, batch.targets, batch.label_mask, batch.ignored)


def apply_label_frequencies(logits: Tensor, targets: Tensor, label_mask: Tensor) -> Tensor:
    """Weight the labels by their mean reviewed areas, and preserve the total foreground probability.

    This is logit adjustment (Menon et al., 2021). Without it, an unsure network predicts the largest label.
    """
    if targets.shape[1] == 1:
        return logits
    is_reviewed = label_mask[:, :, None, None]
    reviewed_fractions = is_reviewed.sum(dim=0).clamp(min=1) / len(targets)
    areas = (targets * is_reviewed).sum(dim=(0, 2, 3), keepdim=True) / reviewed_fractions
    background, labels = logits.float().split([1, targets.shape[1]], dim=1)
    weighted = labels + (areas / (areas.sum() + 1)).clamp(min=MIN_LABEL_FREQUENCY).log()
    return torch.cat([background, weighted.log_softmax(dim=1) + labels.logsumexp(dim=1, keepdim=True)], dim=1)


def compute_segmentation_loss(logits: Tensor, targets: Tensor, label_mask: Tensor, ignored: Tensor) -> Tensor:
    """Return mean cross-entropy plus Dice loss (equation 2), with pixel weights of 1 - `ignored`.

    `logits` are (samples, classes, rows, columns). The other arguments are as in `Batch`.
    """
    log_p = logits.to(torch.float32, memory_format=torch.contiguous_format).log_softmax(dim=1)
    label_mask = label_mask[:, :, None, None]
    targets = targets * label_mask
    weights = 1 - ignored
    mean_cross_entropy = (compute_cross_entropy(log_p, targets, label_mask) * weights[:, 0]).mean()
    return mean_cross_entropy + compute_dice_loss(
        log_p[:, 1:].exp() * label_mask * weights, targets * weights
    )


def compute_cross_entropy(log_p: Tensor, targets: Tensor, label_mask: Tensor) -> Tensor:
    """Return the per-pixel loss. Background and unreviewed labels are merged into one class."""
    log_rest = log_p[:, 0]
    for log_label, is_reviewed in zip(log_p[:, 1:].unbind(dim=1), label_mask.unbind(dim=1), strict=True):
        log_rest = torch.where(is_reviewed, log_rest, torch.logaddexp(log_rest, log_label))
    return -((targets * log_p[:, 1:]).sum(dim=1) + (1 - targets.sum(dim=1)) * log_rest)


def compute_dice_loss(p: Tensor, y: Tensor) -> Tensor:
    """Return 1 - 2 sum(p y) / (sum(p^2) + sum(y^2)), with sums over the batch, averaged over labels."""
    overlap, size = (p * y).sum(dim=(0, 2, 3)), (p * p + y * y).sum(dim=(0, 2, 3))
    return (1 - (2 * overlap + SMOOTHING) / (size + SMOOTHING)).mean()
