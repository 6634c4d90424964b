"""Tent: entropy minimisation that updates only BatchNorm's scale and shift."""

from collections.abc import Sequence

from torch import Tensor, nn

from shared.learning.adaptation.batch_norm import recalibrate_batch_norm
from shared.learning.adaptation.unsupervised_training import compute_mean_entropy, train_unsupervised
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model
from shared.learning.data.sampler import Batch
from shared.learning.networks.base import SegmentationNetwork
from shared.learning.training.loop import TrainingStage

STAGE = TrainingStage("Tent", 0x8721BD2E)


def adapt_with_tent(source: Model, cases: Sequence[Case], context: RunContext) -> Model:
    """Minimise prediction entropy on `cases`, then recalibrate BatchNorm on them.

    The original method predicts with per-batch statistics, but a stored model needs fixed ones.
    """
    training, recalibration = context.split_progress(7, 3)
    tuned = train_unsupervised(
        source,
        cases,
        _compute_entropy_loss,
        training,
        STAGE,
        learning_rate=1e-3,
        epochs=1,
        prepare=_freeze_except_batch_norm,
    )
    return recalibrate_batch_norm(tuned, cases, recalibration)


def _freeze_except_batch_norm(network: SegmentationNetwork) -> None:
    for module in network.eval().requires_grad_(False).modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().requires_grad_(True)


def _compute_entropy_loss(network: SegmentationNetwork, batch: Batch) -> Tensor:
    return compute_mean_entropy(network(batch.images))
