"""DPL: self-training on pseudo-labels that are denoised by uncertainty and prototype distance."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shared.learning.adaptation.unsupervised_training import train_unsupervised
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.device import select_device
from shared.learning.config.plan import Model
from shared.learning.data.sampler import Batch
from shared.learning.networks.base import SegmentationNetwork
from shared.learning.networks.registry import load_network
from shared.learning.networks.unet import PAPER_DROPOUT, UNet
from shared.learning.training.loop import TrainingStage

DROPOUT_PASS_COUNT = 10
THRESHOLD = 0.75
MAX_DEVIATION = 0.05
EPSILON = 1e-6
STAGE = TrainingStage("DPL", 0x4D03ACE1)


def adapt_with_dpl(source: Model, cases: Sequence[Case], context: RunContext) -> Model:
    """Fine-tune `source` on the denoised pseudo-labels of a frozen copy with Monte Carlo dropout."""
    teacher = load_network(source, select_device(context.device)).train().requires_grad_(False)
    _enable_dropout(teacher)

    def compute_loss(network: SegmentationNetwork, batch: Batch) -> Tensor:
        labels, reliable = denoise_pseudo_labels(*_run_dropout_passes(teacher, batch.images))
        probabilities = network(batch.images).float().softmax(dim=1)[:, 1:]
        errors = -torch.where(labels, probabilities, 1 - probabilities).clamp(min=EPSILON).log()
        return (errors * reliable).sum() / reliable.sum().clamp(min=1)

    return train_unsupervised(source, cases, compute_loss, context, STAGE, learning_rate=2e-3, epochs=2)


def _enable_dropout(network: SegmentationNetwork) -> None:
    """Apply dropout at the paper's rates, without which a network's passes would be identical."""
    if isinstance(network, UNet):
        dropouts = [module for module in network.encoder.modules() if isinstance(module, nn.Dropout)]
        for dropout, rate in zip(dropouts, PAPER_DROPOUT, strict=True):
            dropout.p = rate
    else:  # a pretrained encoder has no dropout layers
        for block, rate in zip(network.decoder, PAPER_DROPOUT[::-1], strict=True):
            block.narrow = nn.Sequential(nn.Dropout(rate), block.get_submodule("narrow"))


def denoise_pseudo_labels(passes: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Return one-versus-rest pseudo-labels and the mask of reliable pixels.

    `passes` holds probabilities of shape (passes, samples, labels, rows, columns).
    """
    mean = passes.mean(dim=0)
    labels, certain = mean > THRESHOLD, passes.std(dim=0) < MAX_DEVIATION
    foreground_distance = _compute_prototype_distances(features, mean * (labels & certain))
    background_distance = _compute_prototype_distances(features, (1 - mean) * (~labels & certain))
    return labels, certain & ((foreground_distance < background_distance) == labels)


def _run_dropout_passes(teacher: SegmentationNetwork, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the label probabilities of each pass, and the mean feature map."""
    passes, total = [], images.new_zeros(())
    for _ in range(DROPOUT_PASS_COUNT):
        features = teacher.extract_features(images)
        passes.append(teacher.head(features).float().softmax(dim=1)[:, 1:])
        total = total + features.float()
    return torch.stack(passes), total / DROPOUT_PASS_COUNT


def _compute_prototype_distances(features: Tensor, weights: Tensor) -> Tensor:
    """Return squared distances to each label's weighted mean feature, or infinity if its weights are 0."""
    distances = []
    for weight in weights.split(1, dim=1):
        prototype = (features * weight).sum(dim=(0, 2, 3), keepdim=True) / weight.sum().clamp(min=EPSILON)
        distances.append(torch.where(weight.any(), (features - prototype).square().sum(dim=1), torch.inf))
    return torch.stack(distances, dim=1)
