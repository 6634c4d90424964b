"""Uncertainty sampling by the mean prediction entropy of each slice."""

from shared.learning.config.cases import Indices
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model
from shared.learning.inference.projection import SliceFeatureExtractor
from shared.learning.selection.pool import Pool
from shared.learning.selection.stdr import rank_ascending


def select_by_entropy(model: Model, pool: Pool, budget: int, context: RunContext) -> Indices:
    """Return the `budget` pool rows with the highest mean entropy, in descending order."""
    entropy = pool.compute_column(
        SliceFeatureExtractor(model, context),
        lambda features: features["entropy"],
        context,
        "Measuring entropy",
    )
    return rank_ascending(-entropy, context.seed)[:budget]
