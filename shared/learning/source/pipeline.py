"""The source training pipeline: planning, training, validation and reference vectors."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import get_args

import numpy as np

from shared.core.errors import InvalidInputError, SfadaError
from shared.learning.config.cases import Case, Floats, Indices
from shared.learning.config.channels import match_channels
from shared.learning.config.context import RunContext
from shared.learning.config.input_grid import compute_input_grid
from shared.learning.config.options import Projection, RecipeName
from shared.learning.config.plan import MAX_CLASSES, Model
from shared.learning.config.recipe import get_recipes
from shared.learning.data.cache import TargetStore, cache_slices, load_memmap
from shared.learning.data.sampler import SliceSampler
from shared.learning.evaluation.scoring import ReviewedScore, count_agreement, score_reviewed_slices
from shared.learning.inference.projection import SliceFeatureExtractor
from shared.learning.inference.segmenter import Segmenter, resample_to_labels
from shared.learning.networks.registry import initialise_model
from shared.learning.networks.resnet import load_pretrained_encoder
from shared.learning.source.planning import create_plan, measure_structures, plan_source_recipe
from shared.learning.source.postprocessing_selection import choose_postprocessing
from shared.learning.source.references import MIN_PATIENTS, References, compute_references
from shared.learning.training.loop import TrainingStage, Validation, train_model
from shared.learning.training.loss import compute_balanced_loss, compute_supervised_loss

# Patient fractions for checkpoint selection and for validation. The paper's split is 7:1:2.
HOLDOUT_FRACTIONS: dict[RecipeName, tuple[float, float]] = {
    "paper": (0.1, 0.2),
    "fast": (0, 0.12),
    "full": (0, 0.12),
}
MAX_PROJECTED_SLICES = 30_000
SOURCE_STAGE = TrainingStage("Training", 0x2C64E8D9)


@dataclass(frozen=True)
class SourceResult:
    model: Model
    recipe: RecipeName
    references: dict[Projection, References]
    training_patients: int
    validation_patients: int
    # Both are measured on patients excluded from training and checkpoint selection.
    validation_dice: list[float | None]  # per label
    missing_channel_dice: dict[str, float] = field(default_factory=dict)  # by omitted channel


def train_source(cases: Sequence[Case], class_count: int, context: RunContext) -> SourceResult:
    """Train a source model on the annotated `cases`. `class_count` includes the background."""
    if not 2 <= class_count <= MAX_CLASSES:
        raise InvalidInputError(f"A model supports 1 to {MAX_CLASSES - 1} labels, not {class_count - 1}.")
    measuring, preparation, optimisation, validation, projecting, clustering = context.split_progress(
        1, 2, 91, 1, 4, 1
    )
    recipes = get_recipes(context)
    cases = sorted((case for case in cases if case.is_annotated()), key=lambda case: case.key)
    structures = {
        case.key: measure_structures(case)
        for case in measuring.iter_with_progress("Measuring tumours", cases)
    }
    positive_patients = {case.patient for case in cases if structures[case.key]}
    training, selection_cases, validation_cases = split_patients(
        cases, positive_patients, HOLDOUT_FRACTIONS[recipes.name], context.seed
    )
    training_structures = [structure for case in training for structure in structures[case.key]]
    plan = create_plan(training, training_structures, class_count, recipes.name)
    plan = replace(plan, architecture=context.network or plan.architecture)
    for case in cases:
        try:
            compute_input_grid(case.shape, case.spacing, plan)
            match_channels(case.channel_names, plan)
        except SfadaError as error:
            raise InvalidInputError(f"{case.key}: {error}") from None

    recipe, model = plan_source_recipe(recipes.source, plan, training), initialise_model(plan, context.seed)
    if plan.architecture == "resnet18":
        model = replace(
            model, weights=model.weights | load_pretrained_encoder(plan, context.encoder_directory)
        )
    with TargetStore(plan, context) as store:
        slices = [
            store.add_annotated_case(case)
            for case in preparation.iter_with_progress("Preparing slices", training)
        ]
        model = train_model(
            model,
            recipe,
            SliceSampler(plan, recipe, slices),
            compute_supervised_loss if recipes.name == "paper" else compute_balanced_loss,
            optimisation,
            SOURCE_STAGE,
            validate=_create_validation(selection_cases) if selection_cases else None,
        )
    dice: list[float | None] = [None] * (class_count - 1)
    if plan.refine:
        choice = choose_postprocessing(model, training, validation_cases, validation)
        model, dice = replace(model, plan=replace(plan, postprocessing=choice.rules)), choice.validation_dice
    elif validation_cases:
        dice = score_reviewed_slices(
            model, validation_cases, validation, "Scoring on held-out patients"
        ).dice_by_label
    vectors, patients = project_cases(model, training, projecting)
    references = {
        projection: compute_references(vectors[projection], patients, context.seed, context.send_heartbeat)
        for projection in clustering.iter_with_progress("Computing references", list(vectors))
    }
    counts = (len({case.patient for case in group}) for group in (training, validation_cases))
    missing_channel_dice = score_without_channels(model, validation_cases, context.create_subtask())
    return SourceResult(
        model, recipes.name, references, next(counts), next(counts), dice, missing_channel_dice
    )


def score_without_channels(model: Model, cases: Sequence[Case], context: RunContext) -> dict[str, float]:
    """Return the mean Dice over labels on `cases` without each sequence of a multi-sequence model."""
    if model.plan.image_channel_count == 1 or model.plan.intensity == "colour":
        return {}
    segmenter, rows = Segmenter(model, context.device), defaultdict(list)
    for case in cases:
        slices = load_memmap(cache_slices(case, model.plan, context))
        for index, name in enumerate(model.plan.channel_names):
            reduced = slices.copy()
            reduced[:, index] = 0
            if reduced.any():
                probabilities = segmenter.compute_probabilities(reduced, case.spacing, context.send_heartbeat)
                labels = resample_to_labels(probabilities, case.shape)
                rows[name].append((case, count_agreement(labels, case, model.plan.classes)))
    scores = {name: ReviewedScore.from_cases(counts).dice_by_label for name, counts in rows.items()}
    return {
        name: fmean(values)
        for name, dice in scores.items()
        if (values := [value for value in dice if value is not None])
    }


def split_patients(
    cases: Sequence[Case], positive_patients: set[str], fractions: tuple[float, float], seed: int
) -> tuple[list[Case], list[Case], list[Case]]:
    """Split `cases` by patient into training, checkpoint selection and validation sets.

    Only `positive_patients`, who have a contoured tumour, are held out. `fractions` gives the sizes of the
    last two sets.
    """
    surplus_count = len(positive_patients) - MIN_PATIENTS
    if surplus_count < 0:
        raise InvalidInputError(
            f"Training needs at least {MIN_PATIENTS} patients with a contoured tumour, since every published "
            f"reference must draw on that many, and there are {len(positive_patients)}."
        )
    # Patients are ordered by case key, so that renaming them does not change the split.
    patients = list(dict.fromkeys(case.patient for case in cases if case.patient in positive_patients))
    order = [patients[index] for index in np.random.default_rng(seed % 2**64).permutation(len(patients))]
    validation_count = min(round(fractions[1] * len(order)), math.ceil(surplus_count / 2))
    selection_count = min(round(fractions[0] * len(order)), surplus_count - validation_count)
    validation_patients, selection_patients = (
        set(order[:validation_count]),
        set(order[validation_count : validation_count + selection_count]),
    )
    return (
        [
            case
            for case in cases
            if case.patient not in validation_patients and case.patient not in selection_patients
        ],
        [case for case in cases if case.patient in selection_patients],
        [case for case in cases if case.patient in validation_patients],
    )


def project_cases(
    model: Model, cases: Sequence[Case], context: RunContext
) -> tuple[dict[Projection, Floats], Indices]:
    """Return each slice's projections and patient index, subsampled to about MAX_PROJECTED_SLICES."""
    extractor, random = SliceFeatureExtractor(model, context), np.random.default_rng(context.seed % 2**64)
    sample_fraction = MAX_PROJECTED_SLICES / sum(case.shape[0] for case in cases)
    samples = []
    for case in context.iter_with_progress("Projecting slices", cases):
        features = extractor.extract_features(case)
        # Slices of air are identical across patients, so they must not count toward a cluster's anonymity.
        samples.append(features[(random.random(len(features)) < sample_fraction) & (features["tissue"] > 0)])
    _, patient_indices = np.unique([case.patient for case in cases], return_inverse=True)
    vectors = {name: np.concatenate([sample[name] for sample in samples]) for name in get_args(Projection)}
    return vectors, np.repeat(patient_indices, [len(sample) for sample in samples])


def _create_validation(cases: Sequence[Case]) -> Validation:
    return lambda model, context: score_reviewed_slices(model, cases, context).dice
