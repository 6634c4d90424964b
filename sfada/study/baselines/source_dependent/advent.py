"""AdvEnt: adversarial alignment of the weighted self-information maps, -p ln p."""

from collections.abc import Sequence

from sfada.study.baselines.source_dependent.alignment import align_domains
from shared.learning.adaptation.unsupervised_training import compute_self_information
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model


def adapt_with_advent(
    initial_model: Model, source: Sequence[Case], target: Sequence[Case], context: RunContext
) -> Model:
    return align_domains(initial_model, source, target, compute_self_information, context)[0]
