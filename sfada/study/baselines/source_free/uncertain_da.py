"""UncertainDA: feature adaptation under a frozen head, with consistency under feature dropout."""

import math
from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional

from shared.learning.adaptation.unsupervised_training import compute_mean_entropy, train_unsupervised
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.device import select_device
from shared.learning.config.plan import Model
from shared.learning.data.sampler import Batch
from shared.learning.networks.base import SegmentationNetwork
from shared.learning.networks.registry import load_network
from shared.learning.training.loop import TrainingStage

AUXILIARY_HEAD_COUNT = 4
CONFIDENT_FRACTION = 0.2
CONSISTENCY_WEIGHT = 0.1
IGNORE_INDEX = -1
STAGE = TrainingStage("UncertainDA", 0x8E1A927B)


def adapt_with_uncertain_da(source: Model, cases: Sequence[Case], context: RunContext) -> Model:
    """Fine-tune `source` with pseudo-label, entropy and auxiliary-head consistency losses."""
    teacher = load_network(source, select_device(context.device)).eval().requires_grad_(False)

    def compute_loss(network: SegmentationNetwork, batch: Batch) -> Tensor:
        labels = select_confident_labels(teacher(batch.images).float().softmax(dim=1))
        features = network.extract_features(batch.images)
        logits = network.head(features).float()
        main = logits.softmax(dim=1).detach()
        auxiliary = [
            head(features).float().softmax(dim=1)
            for head in network.get_submodule("auxiliary_heads").children()
        ]
        disagreement = torch.stack([functional.mse_loss(p, main) for p in auxiliary]).sum()
        cross_entropy = functional.cross_entropy(logits, labels, ignore_index=IGNORE_INDEX)
        return cross_entropy + compute_mean_entropy(logits) + CONSISTENCY_WEIGHT * disagreement

    tuned = train_unsupervised(
        source,
        cases,
        compute_loss,
        context,
        STAGE,
        learning_rate=1e-4,
        epochs=5,
        prepare=_add_auxiliary_heads,
    )
    return Model(source.plan, {name: tuned.weights[name] for name in source.weights})


def select_confident_labels(probabilities: Tensor) -> Tensor:
    """Return the predicted class for each class's most confident pixels, and IGNORE_INDEX elsewhere."""
    confidence, predicted = probabilities.max(dim=1)
    labels = torch.full_like(predicted, IGNORE_INDEX)
    for label in range(probabilities.shape[1]):
        class_mask = predicted == label
        if count := math.ceil(CONFIDENT_FRACTION * int(class_mask.sum())):
            labels[class_mask & (confidence >= confidence[class_mask].topk(count).values[-1])] = label
    return labels


def _add_auxiliary_heads(network: SegmentationNetwork) -> None:
    """Freeze the head and register dropout copies of it, which are optimised and checkpointed."""
    heads = (nn.Sequential(nn.Dropout2d(0.5), deepcopy(network.head)) for _ in range(AUXILIARY_HEAD_COUNT))
    network.add_module("auxiliary_heads", nn.ModuleList(heads))
    network.head.requires_grad_(False)
