"""AdaptSeg: adversarial alignment of the softmax maps."""

from collections.abc import Sequence

from torch import Tensor

from sfada.study.baselines.source_dependent.alignment import align_domains
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model


def adapt_with_adaptseg(
    initial_model: Model, source: Sequence[Case], target: Sequence[Case], context: RunContext
) -> Model:
    return align_domains(initial_model, source, target, compute_softmax_maps, context)[0]


def compute_softmax_maps(logits: Tensor) -> Tensor:
    return logits.float().softmax(dim=1)
