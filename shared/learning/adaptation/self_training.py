"""Label-free self-training on the main lesions that the source model already detects."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shared.learning.adaptation.pseudo_labels import generate_pseudo_labels
from shared.learning.config.cases import Case, Floats, Mask
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model
from shared.learning.config.recipe import RECIPES, get_recipes
from shared.learning.data.cache import TargetStore
from shared.learning.data.sampler import SliceSampler
from shared.learning.inference.postprocessing import (
    compute_relative_evidence,
    measure_components,
    set_background,
)
from shared.learning.training.loop import TrainingStage, train_model
from shared.learning.training.loss import compute_supervised_loss

STAGE = TrainingStage("Self-training", 0x2087C54B)
RECIPE = replace(RECIPES["fast"].final_round, steps=150)
MIN_RELATIVE_EVIDENCE = 0.5


def run_self_training(source: Model, cases: Sequence[Case], context: RunContext) -> Model:
    """Train on the pseudo-labels of `source`. Return `source` itself if it predicts no foreground.

    A case without predicted foreground is excluded, because it may contain an undetected tumour.
    """
    recipe = replace(RECIPE, steps=context.steps or RECIPE.steps, batch=get_recipes(context).self_train.batch)
    labelling, training = context.split_progress(3, 7)
    with TargetStore(source.plan, context) as store:
        pseudo_labelled = generate_pseudo_labels(source, cases, store, labelling, select_main_lesions)
        if not (positive_cases := [case for case in pseudo_labelled if case.has_foreground.any()]):
            return source
        sampler = SliceSampler(source.plan, recipe, positive_cases)
        return train_model(source, recipe, sampler, compute_supervised_loss, training, STAGE)


def select_main_lesions(probabilities: Floats, *_: object) -> Mask:
    """Keep each label's highest-evidence lesions, in place.

    The other lesions are removed from `probabilities` and returned as the ignore mask.
    """
    foreground = probabilities[:, 0] < 0.5
    components, label_indices, evidence = measure_components(probabilities, foreground)
    is_main = compute_relative_evidence(evidence, label_indices) >= MIN_RELATIVE_EVIDENCE
    ignored: Mask = np.append(False, ~is_main)[components]
    set_background(probabilities, ignored)
    return ignored
