"""Derivation of pixel size and crop size from the source's scans and tumour diameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from shared.core.channel_names import MAX_CHANNELS
from shared.core.errors import InvalidInputError
from shared.learning.config.cases import Case
from shared.learning.config.channels import COLOUR_CHANNELS
from shared.learning.config.options import RecipeName
from shared.learning.config.plan import CROP_RANGE, PIXEL_MM_RANGE, STRIDE, Plan
from shared.learning.config.recipe import Recipe
from shared.learning.data.lesions import count_lesions

CONTEXT_MM = 5.0
MIN_CROP_MM = 160.0  # anatomical context to distinguish a small tumour from similar structures
LATERALITY_THRESHOLD = 0.9
MIN_FIXED_CASE_COUNT = 15  # a few tumours can agree by chance
MAX_FIXED_DISPLACEMENT = 0.5  # in diameters; measured organs are under 0.45, and tumours above 0.6
MAX_FIXED_LOG_DIAMETER_DEVIATION = 0.25  # measured organs are under 0.2, and whole tumours above 0.3
SOLITARY_TUMOUR_LEARNING_RATE = 5e-3


@dataclass(frozen=True)
class ResolutionPreset:
    pixels_across_small_tumour: int
    coarsest_mm: float
    largest_crop: int
    colour_side: int  # colour images have no spacing, and are resized to a square of this side


RESOLUTION_PRESETS: dict[RecipeName, ResolutionPreset] = {
    "fast": ResolutionPreset(16, 2.0, 96, 128),
    "full": ResolutionPreset(32, 1.0, 256, 256),
}


@dataclass(frozen=True)
class Structure:
    """Size and position of one label in one case."""

    label: int
    diameter_mm: float  # equivalent diameter on the largest slice, so partial annotation suffices
    in_first_half: bool  # whether most voxels lie in the first half of the columns
    centre_mm: tuple[float, float]  # in-plane offset of the centroid from the centre of the image


def measure_structures(case: Case) -> list[Structure]:
    """Return one Structure for each label in the case's reviewed annotations."""
    labels = case.get_reviewed_labels()
    labels = labels[labels.any(axis=(1, 2))]
    structures = []
    for label in np.unique(labels[labels > 0]):
        per_column = (labels == label).sum(axis=1)
        area_mm2 = per_column.sum(axis=1).max() * case.spacing[1] * case.spacing[2]
        in_first_half = 2 * per_column[:, : case.shape[2] // 2].sum() > per_column.sum()
        centroid = ndimage.center_of_mass((labels == label).sum(axis=0))
        row_mm, column_mm = (centroid - np.divide(case.shape[1:], 2)) * case.spacing[1:]
        diameter_mm = 2 * math.sqrt(area_mm2 / math.pi)
        structures.append(Structure(int(label), diameter_mm, bool(in_first_half), (row_mm, column_mm)))
    return structures


def create_plan(
    cases: Sequence[Case], structures: Sequence[Structure], class_count: int, recipe: RecipeName
) -> Plan:
    """Return the plan for `recipe`, with a resolution and crop derived from the sizes of `structures`."""
    channel_names = collect_channel_names(cases)
    if recipe == "paper":
        return Plan(class_count, channel_names=channel_names)
    preset = RESOLUTION_PRESETS[recipe]
    if channel_names == COLOUR_CHANNELS:
        return Plan(
            class_count,
            "resnet18",
            "colour",
            None,
            preset.colour_side,
            mirror=True,
            refine=True,
            channel_names=channel_names,
        )
    by_label = [
        [structure for structure in structures if structure.label == label]
        for label in {structure.label for structure in structures}
    ]
    small_mm, large_mm = np.array(
        [np.percentile([structure.diameter_mm for structure in group], (10, 90)) for group in by_label]
    ).T
    native_mm = np.median([min(case.spacing[1:]) for case in cases])
    field_of_view_mm = np.median([np.multiply(case.shape[1:], case.spacing[1:]).max() for case in cases])

    desired_mm = min(small_mm.min() / preset.pixels_across_small_tumour, preset.coarsest_mm)
    pixel_mm = round(float(np.clip(max(desired_mm, native_mm), *PIXEL_MM_RANGE)), 2)
    crop_mm = min(max(2 * large_mm.max(), MIN_CROP_MM), field_of_view_mm)
    crop = int(np.clip(STRIDE * math.ceil(crop_mm / pixel_mm / STRIDE), CROP_RANGE[0], preset.largest_crop))
    mirror = not _has_lateralised_labels(by_label)
    return Plan(
        class_count,
        "light",
        "tissue",
        pixel_mm,
        crop,
        CONTEXT_MM,
        mirror,
        refine=True,
        channel_names=channel_names,
        fixed_anatomy=_has_fixed_anatomy(by_label),
    )


def plan_source_recipe(recipe: Recipe, plan: Plan, cases: Sequence[Case]) -> Recipe:
    """Return `recipe`, with stronger augmentation if most `cases` show one tumour in one sequence.

    That augmentation lowers the sensitivity to small lesions, so a source with several per case is exempt.
    """
    if plan.fixed_anatomy or (plan.architecture, plan.intensity, plan.image_channel_count) != (
        "light",
        "tissue",
        1,
    ):
        return recipe
    # A partial annotation may omit or split lesions.
    complete_cases = [case for case in cases if case.reviewed is not None and case.reviewed.all()]
    masks = ((case.get_reviewed_labels() > 0, case.spacing) for case in complete_cases)
    lesion_counts = [count_lesions(mask, mask, spacing).lesion_count for mask, spacing in masks]
    if 2 * sum(count > 1 for count in lesion_counts) >= np.count_nonzero(lesion_counts):
        return recipe
    return replace(recipe, augmentation="solitary-tumour", learning_rate=SOLITARY_TUMOUR_LEARNING_RATE)


def collect_channel_names(cases: Sequence[Case]) -> tuple[str, ...]:
    """Return the channels of `cases`, in the order of the case with the most.

    Cases with one channel each train a one-channel model, which is unnamed if their names differ.
    """
    names: dict[str, str] = {}
    for case in sorted(cases, key=lambda case: -len(case.channel_names)):
        for name in case.channel_names:
            names.setdefault(name.casefold(), name)
    if len(names) > 1 and all(len(case.channel_names) <= 1 for case in cases):
        return ()
    if len(names) > MAX_CHANNELS:
        raise InvalidInputError(
            f"A model reads at most {MAX_CHANNELS} channels, but the cases have {', '.join(names.values())}."
        )
    if len(names) > len(COLOUR_CHANNELS) and names.keys() >= set(COLOUR_CHANNELS):
        raise InvalidInputError("One model cannot train on both colour images and other images.")
    return tuple(names.values())


def _has_fixed_anatomy(by_label: list[list[Structure]]) -> bool:
    """Return whether every label varies little between cases, in both position and size."""
    for group in by_label:
        centres = np.array([structure.centre_mm for structure in group])
        displacement_mm = np.median(np.linalg.norm(centres - np.median(centres, axis=0), axis=1))
        diameters_mm = [structure.diameter_mm for structure in group]
        if (
            len(group) < MIN_FIXED_CASE_COUNT
            or displacement_mm > MAX_FIXED_DISPLACEMENT * np.median(diameters_mm)
            or np.log(diameters_mm).std() > MAX_FIXED_LOG_DIAMETER_DEVIATION
        ):
            return False
    return True


def _has_lateralised_labels(by_label: list[list[Structure]]) -> bool:
    """Return whether two labels lie on opposite sides, so that mirroring would swap them."""
    fractions = [np.mean([structure.in_first_half for structure in group]) for group in by_label]
    return bool(max(fractions) >= LATERALITY_THRESHOLD and 1 - min(fractions) >= LATERALITY_THRESHOLD)
