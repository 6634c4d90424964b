"""Generator training at the source site, with a memorisation test on hold-out patients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from shared.core.errors import InvalidInputError
from shared.learning.adaptation.three_stages import prepare_annotated_cases
from shared.learning.config.cases import Case
from shared.learning.config.context import RunContext
from shared.learning.config.device import select_device
from shared.learning.config.options import RecipeName
from shared.learning.config.plan import Model, Plan
from shared.learning.config.recipe import Recipe, get_recipes
from shared.learning.data.cache import TargetStore
from shared.learning.data.sampler import SliceSampler
from shared.learning.heal.denoiser import Denoiser, load_denoiser
from shared.learning.heal.plan import Generator, GeneratorPlan, MemorisationScores, require_heal_extra
from shared.learning.networks.base import extract_weights
from shared.learning.training.loop import TrainingStage, optimise_network

STAGE = TrainingStage("Training the generator", 0x53D3E6F3)
HOLDOUT_FRACTION = 0.2
MIN_HOLDOUT_PATIENTS = 3

_FAST_RECIPE = Recipe(6000, 8, "adamw", 3e-3, 0.05, "none", warm_up=0.03, tumour_share=0.8)
_LARGE_PRESET = GeneratorPlan(64, sampling_steps=10, samples=8), replace(_FAST_RECIPE, steps=20_000, batch=32)
GENERATOR_PRESETS: dict[RecipeName, tuple[GeneratorPlan, Recipe]] = {
    "fast": (GeneratorPlan(), _FAST_RECIPE),
    "full": _LARGE_PRESET,
    "paper": _LARGE_PRESET,
}


@dataclass(frozen=True)
class TrainedGenerator:
    generator: Generator
    memorisation_scores: MemorisationScores
    training_patients: int
    held_out_patients: int


def get_generator_preset(context: RunContext) -> tuple[GeneratorPlan, Recipe]:
    generator_plan, recipe = GENERATOR_PRESETS[get_recipes(context).name]
    return generator_plan, replace(recipe, steps=context.steps or recipe.steps)


def train_generator(cases: Sequence[Case], plan: Plan, context: RunContext) -> TrainedGenerator:
    """Train a generator for the segmenter's `plan`, and measure its memorisation."""
    require_heal_extra()
    from shared.learning.heal.diffusion import DenoisingLoss, DiffusionSampler
    from shared.learning.heal.memorisation import measure_memorisation

    reading, preparation, optimisation, testing = context.split_progress(1, 1, 93, 5)
    generator_plan, recipe = get_generator_preset(context)
    training, holdout = split_holdout_cases(cases, reading)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(context.seed)
        initial_generator = Generator(generator_plan, extract_weights(Denoiser(generator_plan.width, plan)))
    with TargetStore(plan, context) as store:
        trained = optimise_network(
            load_denoiser(initial_generator, plan, select_device(context.device)).train(),
            Model(plan, initial_generator.weights),
            recipe,
            SliceSampler(plan, recipe, prepare_annotated_cases(training, store, preparation)),
            DenoisingLoss(plan),
            optimisation,
            STAGE,
        )
    generator = Generator(generator_plan, trained.weights)
    scores = measure_memorisation(
        DiffusionSampler(generator, plan, context.device),
        plan,
        training,
        holdout,
        testing,
    )
    training_count, holdout_count = (len({case.patient for case in group}) for group in (training, holdout))
    return TrainedGenerator(generator, scores, training_count, holdout_count)


def split_holdout_cases(cases: Sequence[Case], context: RunContext) -> tuple[list[Case], list[Case]]:
    """Split `cases` by patient into training cases and hold-out cases for the memorisation test."""
    eligible = [case for case in map(_keep_fully_reviewed_slices, cases) if case.is_annotated()]
    eligible.sort(key=lambda case: case.key)
    case_iterator = context.iter_with_progress("Reading contours", eligible)
    positive_patients = list(
        dict.fromkeys(case.patient for case in case_iterator if case.get_reviewed_labels().any())
    )
    if len(positive_patients) < 2 * MIN_HOLDOUT_PATIENTS:
        raise InvalidInputError(
            f"A generator needs {2 * MIN_HOLDOUT_PATIENTS} patients with a tumour and every label "
            f"contoured, because {MIN_HOLDOUT_PATIENTS} are held out for the memorisation test, and "
            f"there are {len(positive_patients)}."
        )
    holdout_count = max(MIN_HOLDOUT_PATIENTS, round(HOLDOUT_FRACTION * len(positive_patients)))
    holdout_patients = {
        positive_patients[index]
        for index in np.random.default_rng(context.seed).permutation(len(positive_patients))[:holdout_count]
    }
    return (
        [case for case in eligible if case.patient not in holdout_patients],
        [case for case in eligible if case.patient in holdout_patients],
    )


def _keep_fully_reviewed_slices(case: Case) -> Case:
    """Exclude slices with an unreviewed label, where a lesion could appear without its conditioning mask."""
    if case.reviewed is None:
        return case
    return replace(case, reviewed=case.reviewed & case.reviewed.all(axis=1, keepdims=True))
