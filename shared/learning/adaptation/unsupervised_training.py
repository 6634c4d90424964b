"""Training loop and entropy functions shared by the label-free methods."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model
from shared.learning.config.recipe import Recipe, get_recipes
from shared.learning.data.cache import prepare_unlabelled_case
from shared.learning.data.sampler import SliceSampler
from shared.learning.networks.base import SegmentationNetwork
from shared.learning.training.loop import TrainingStage, train_model
from shared.learning.training.loss import Loss


def train_unsupervised(
    initial_model: Model,
    cases: Sequence[Case],
    loss: Loss,
    context: RunContext,
    stage: TrainingStage,
    *,
    learning_rate: float,
    epochs: int,
    prepare: Callable[[SegmentationNetwork], None] | None = None,
    adjust_recipe: Callable[[Recipe], Recipe] = lambda recipe: recipe,
) -> Model:
    """Optimise `loss` with Adam on unlabelled slices, at a constant rate and without augmentation.

    One epoch samples as many slices as `cases` contain. `context.steps` overrides `epochs`.
    `adjust_recipe` may replace the optimiser or the schedule.
    """
    preparation, training = context.split_progress(5, 95)
    ordered = sorted(cases, key=lambda case: case.key)
    training_cases = [
        prepare_unlabelled_case(case, initial_model.plan, context)
        for case in preparation.iter_with_progress(stage.description, ordered)
    ]
    batch_size = get_recipes(context).fine_tune.batch
    steps = context.steps or math.ceil(epochs * sum(case.shape[0] for case in cases) / batch_size)
    recipe = Recipe(
        steps, batch_size, "adamw", learning_rate, weight_decay=0.0, augmentation="none", decay_power=0.0
    )
    recipe = adjust_recipe(recipe)
    sampler = SliceSampler(initial_model.plan, recipe, training_cases)
    return train_model(initial_model, recipe, sampler, loss, training, stage, prepare=prepare)


def compute_self_information(logits: Tensor) -> Tensor:
    """Return -p ln p per class, in the shape of `logits`. Its sum over classes is the pixel entropy."""
    log_p = logits.float().log_softmax(dim=1)
    return -log_p.exp() * log_p


def compute_mean_entropy(logits: Tensor) -> Tensor:
    return compute_self_information(logits).sum(dim=1).mean()
