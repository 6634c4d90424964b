"""IAPC: self-training on importance-weighted pseudo-labels, checked against per-image class prototypes."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from shared.learning.adaptation.unsupervised_training import compute_mean_entropy, train_unsupervised
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.device import select_device
from shared.learning.config.plan import Model
from shared.learning.config.recipe import Recipe
from shared.learning.data.sampler import Batch
from shared.learning.networks.base import SegmentationNetwork
from shared.learning.networks.registry import load_network
from shared.learning.training.loop import TrainingStage

SCALES = (0.75, 1.0, 1.25)
SIZE_MULTIPLE = 32  # a multiple of every network's stride
IMPORTANCE_WEIGHT, AGREEMENT_WEIGHT, PROTOTYPE_WEIGHT, ENTROPY_WEIGHT = 0.2, 0.5, 0.04, 2.0
RARE_CLASS_FRACTION, RARE_CLASS_WEIGHT = 0.03, 7.0
HEAD_LR_SCALE = 10
STAGE = TrainingStage("IAPC", 0x7A52D3C8)


def adapt_with_iapc(source: Model, cases: Sequence[Case], context: RunContext) -> Model:
    """Fine-tune `source` on its own multi-scale pseudo-labels, and return the last student."""
    loss = IapcLoss(source, select_device(context.device))

    def create_recipe(recipe: Recipe) -> Recipe:
        loss.average_momentum = 1 / recipe.steps
        return replace(recipe, optimiser="sgd", weight_decay=5e-4, warm_up=5 / 9)

    return train_unsupervised(
        source,
        cases,
        loss,
        replace(context, checkpoint_directory=None),  # checkpoints would not contain the state of the loss
        STAGE,
        learning_rate=1e-4,
        epochs=5,
        prepare=_prepare_student,
        adjust_recipe=create_recipe,
    )


class IapcLoss:
    """The student's loss. It holds the frozen source network and the student's moving average."""

    def __init__(self, source: Model, device: torch.device) -> None:
        self._source = load_network(source, device).eval().requires_grad_(False)
        self._average = deepcopy(self._source)
        self._use_mirror = source.plan.mirror
        self._absence_weights = torch.ones(source.plan.classes, device=device)
        self.average_momentum = 0.0

    def __call__(self, network: SegmentationNetwork, batch: Batch) -> Tensor:
        self._update_average(network)
        labels, importance = self._compute_pseudo_labels(batch.images)
        average_features = self._average.extract_features(batch.images)
        features = network.extract_features(_jitter_intensities(batch.images))
        logits = network.head(features).float()
        similarities = compute_prototype_similarities(
            features.float(), average_features.float(), self._average.head(average_features)
        )
        prototype_labels = similarities.argmax(dim=1)
        errors = functional.cross_entropy(logits, labels, self._update_weights(labels), reduction="none")
        is_agreed = prototype_labels == labels
        return (
            IMPORTANCE_WEIGHT * (importance * errors).mean()
            + AGREEMENT_WEIGHT * (errors * is_agreed).sum() / is_agreed.sum().clamp(min=1)
            + PROTOTYPE_WEIGHT * functional.cross_entropy(logits, prototype_labels)
            + PROTOTYPE_WEIGHT * functional.cross_entropy(similarities, logits.argmax(dim=1))
            + ENTROPY_WEIGHT * compute_mean_entropy(logits)
        )

    def _compute_pseudo_labels(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the source's labels, summed over scales and mirrors, and its importance weights."""
        total = images.new_zeros(())
        for scale in SCALES:
            size = [max(1, round(scale * side / SIZE_MULTIPLE)) * SIZE_MULTIPLE for side in images.shape[2:]]
            scaled = functional.interpolate(images, size, mode="bilinear")
            probabilities = self._source(scaled).float().softmax(dim=1)
            if self._use_mirror:
                probabilities += self._source(scaled.flip(-1)).float().softmax(dim=1).flip(-1)
            total = total + functional.interpolate(probabilities, images.shape[2:], mode="bilinear")
        return total.argmax(dim=1), compute_importance(self._source(images).float().softmax(dim=1))

    def _update_weights(self, labels: Tensor) -> Tensor:
        """Return the class weights, which are higher for rare classes and for recently absent ones."""
        fractions = labels.flatten().bincount(minlength=len(self._absence_weights)) / labels.numel()
        self._absence_weights.lerp_(torch.where(fractions == 0, RARE_CLASS_WEIGHT, 1.0), 0.1)
        return torch.where(fractions < RARE_CLASS_FRACTION, RARE_CLASS_WEIGHT, 1.0) * self._absence_weights

    @torch.no_grad()
    def _update_average(self, student: SegmentationNetwork) -> None:
        for average, current in zip(self._average.parameters(), student.parameters(), strict=True):
            average.lerp_(current, self.average_momentum)
        for average_buffer, buffer in zip(self._average.buffers(), student.buffers(), strict=True):
            average_buffer.copy_(buffer)


def compute_importance(probabilities: Tensor) -> Tensor:
    """Return 1 - second largest / largest of (samples, classes, rows, columns), for each pixel."""
    largest, second_largest = probabilities.topk(2, dim=1).values.unbind(dim=1)
    return 1 - second_largest / largest


def compute_prototype_similarities(
    features: Tensor, average_features: Tensor, average_logits: Tensor
) -> Tensor:
    """Return the cosines of `features` to each image's own class prototypes, in the shape of the logits.

    A prototype is the mean of `average_features` over a predicted class. An absent class has cosine 0.
    """
    masks = functional.one_hot(average_logits.argmax(dim=1), average_logits.shape[1]).to(features)
    prototypes = functional.normalize(torch.einsum("nfhw,nhwc->ncf", average_features, masks), dim=2)
    return torch.einsum("nfhw,ncf->nchw", functional.normalize(features), prototypes).float()


def _jitter_intensities(images: Tensor) -> Tensor:
    """Apply a random contrast and brightness change and noise to each sample, without moving a pixel."""
    contrast, brightness, noise = torch.rand(3, len(images), 1, 1, 1, device=images.device)
    deviation, mean = torch.std_mean(images, dim=(1, 2, 3), keepdim=True)
    offset = 0.4 * (brightness - 0.5) + 0.1 * noise * torch.randn_like(images)
    perturbed: Tensor = mean + (0.6 + 0.8 * contrast) * (images - mean) + deviation * offset
    return perturbed


def _prepare_student(network: SegmentationNetwork) -> None:
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.requires_grad_(False)
    # With SGD, scaling a gradient is equivalent to scaling its learning rate.
    for parameter in network.head.parameters():
        parameter.register_hook(lambda gradient: HEAD_LR_SCALE * gradient)
