"""Training hyperparameters of the three named recipes."""

from dataclasses import dataclass, replace
from typing import Literal

from shared.learning.config.context import RunContext
from shared.learning.config.options import RecipeName

# Three styles extend "strong". "any-sequence" adds contrast inversion, for unknown target sequences.
# "solitary-tumour" adds to that brighter lesions and suppressed fluid. "any-tumour" adds scaled, low-contrast
# and rotated lesions, which a small training set lacks.
Augmentation = Literal["none", "paper", "strong", "any-sequence", "solitary-tumour", "any-tumour"]


@dataclass(frozen=True)
class Recipe:
    """Hyperparameters of one training stage."""

    steps: int
    batch: int
    optimiser: Literal["sgd", "adamw", "muon"]  # with muon, AdamW updates all but the hidden filters
    learning_rate: float
    weight_decay: float
    augmentation: Augmentation
    decay_power: float = 1.0  # 0 keeps the rate constant
    warm_up: float = 0.0  # fraction of the steps
    tumour_share: float | None = None  # foreground fraction of a batch; None samples slices uniformly

    def get_learning_rate(self, step: int) -> float:
        """Return lr(t) = lr (1 - t/T)^power at `step`, scaled by a linear warm-up."""
        warm_up_factor = min(1.0, (step + 1) / max(1.0, self.warm_up * self.steps))
        return float(self.learning_rate * warm_up_factor * (1 - step / self.steps) ** self.decay_power)


@dataclass(frozen=True)
class Recipes:
    name: RecipeName
    source: Recipe
    fine_tune: Recipe  # stage 1, on the annotated slices
    self_train: Recipe  # stage 3, on the annotated and pseudo-labelled slices
    final_round: Recipe  # the default adaptation's last and longest round


DEFAULT_RECIPE: RecipeName = "fast"

_PAPER = Recipe(30_000, 32, "sgd", 0.03, 1e-4, "paper", decay_power=0.9)
_SOURCE = Recipe(1500, 8, "muon", 3e-3, 0.05, "any-sequence", warm_up=0.05, tumour_share=0.6)
_TARGET = replace(_SOURCE, steps=500, learning_rate=2e-3, augmentation="strong")
_FINAL_ROUND = replace(_TARGET, steps=1250, augmentation="any-tumour")

RECIPES: dict[RecipeName, Recipes] = {
    "paper": Recipes("paper", _PAPER, *(replace(_PAPER, steps=steps) for steps in (20_000, 20_000, 25_000))),
    "fast": Recipes("fast", _SOURCE, _TARGET, _TARGET, _FINAL_ROUND),
    "full": Recipes(
        "full",
        replace(_SOURCE, steps=2000, batch=32),
        replace(_TARGET, batch=32),
        replace(_TARGET, batch=32),
        replace(_FINAL_ROUND, steps=625, batch=32),
    ),
}


def get_recipes(context: RunContext) -> Recipes:
    """Return the recipes that `context` selects, with its `steps` override applied."""
    recipes = RECIPES[context.recipe or DEFAULT_RECIPE]
    if context.steps is None:
        return recipes
    stages = (recipes.source, recipes.fine_tune, recipes.self_train, recipes.final_round)
    return Recipes(recipes.name, *(replace(stage, steps=context.steps) for stage in stages))
