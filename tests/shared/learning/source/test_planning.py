from dataclasses import replace

import numpy as np
import pytest

from shared.learning.config.plan import Plan
from shared.learning.config.recipe import RECIPES
from shared.learning.source.planning import create_plan, measure_structures, plan_source_recipe
from tests.support.learning_cases import PLAN, create_case


def create_disc_case(diameter_mm, pixel_mm=0.47, side=512):
    y, x = (np.indices((side, side)) - side / 2) * pixel_mm
    labels = (np.hypot(y, x) < diameter_mm / 2).astype(np.uint8)[None]
    return create_case(labels, labels, spacing=(3.0, pixel_mm, pixel_mm))


def create_plan_for_case(case, recipe="fast", classes=2):
    return create_plan([case], measure_structures(case), classes, recipe)


@pytest.mark.parametrize(("recipe", "pixels"), [("fast", 16), ("full", 32)])
def test_plan_resolves_5_ml_tumour_at_preset_pixel_count(recipe, pixels):
    diameter_mm = 2 * (3 * 5000 / (4 * np.pi)) ** (1 / 3)
    assert diameter_mm / create_plan_for_case(
        create_disc_case(diameter_mm), recipe
    ).pixel_mm == pytest.approx(pixels, rel=0.02)


def test_large_tumour_gets_coarse_pixels_and_sufficient_crop():
    plan = create_plan_for_case(create_disc_case(90))
    assert plan.pixel_mm == 2.0 and plan.crop * plan.pixel_mm >= 160


def test_pixel_size_is_never_below_native_spacing():
    assert create_plan_for_case(create_disc_case(12, pixel_mm=3.0, side=32), "full").pixel_mm == 3.0


def test_paper_recipe_uses_default_plan():
    assert create_plan_for_case(create_disc_case(20), "paper") == Plan(2)


def test_lateralised_labels_disable_mirroring():
    labels = np.zeros((1, 64, 64), dtype=np.uint8)
    labels[0, 20:30, 5:15] = 1
    assert create_plan_for_case(create_case(labels, labels)).mirror
    labels[0, 20:30, 45:55] = 2
    assert not create_plan_for_case(create_case(labels, labels, classes=3), classes=3).mirror


@pytest.mark.parametrize(
    ("columns", "sides", "expected"),
    [
        ([20, 22, 24, 26, 28], [18, 20, 22, 20, 19], True),
        ([0, 10, 20, 32, 44], [18, 18, 18, 18, 18], False),
        ([24, 24, 24, 24, 24], [8, 20, 12, 24, 16], False),
    ],
)
def test_fixed_anatomy_requires_consistent_position_and_size(columns, sides, expected):
    cases = []
    for column, side in zip(columns, sides, strict=True):
        labels = np.zeros((1, 64, 64), dtype=np.uint8)
        labels[0, column : column + side, column : column + side] = 1
        cases.append(create_case(labels, labels))
    structures = [structure for case in cases for structure in measure_structures(case)]
    assert create_plan(3 * cases, 3 * structures, 2, "fast").fixed_anatomy == expected
    assert not create_plan(cases, structures, 2, "fast").fixed_anatomy


@pytest.mark.parametrize(
    ("lesion_counts", "plan", "expected_augmentation"),
    [
        ([1, 1, 3, 0, 0], PLAN, "solitary-tumour"),
        ([1, 2, 0], PLAN, "any-sequence"),
        ([1], replace(PLAN, fixed_anatomy=True), "any-sequence"),
        ([1], replace(PLAN, channel_names=("T1", "T2")), "any-sequence"),
        ([1], replace(PLAN, architecture="resnet18"), "any-sequence"),
    ],
)
def test_only_a_solitary_tumour_in_one_sequence_gets_stronger_augmentation(
    lesion_counts, plan, expected_augmentation
):
    def create_lesion_case(lesion_count):
        labels = np.zeros((1, 8, 32), np.uint8)
        for index in range(lesion_count):
            labels[..., 8 * index : 8 * index + 4] = 1
        return create_case(labels, labels, spacing=(3.0, 2.0, 2.0))

    recipe = plan_source_recipe(RECIPES["fast"].source, plan, list(map(create_lesion_case, lesion_counts)))
    assert recipe.augmentation == expected_augmentation


def test_case_with_an_unreviewed_label_is_no_evidence_of_a_solitary_tumour():
    case = replace(create_disc_case(20), reviewed=np.array([[True, False]]))
    assert plan_source_recipe(RECIPES["fast"].source, PLAN, [case]) == RECIPES["fast"].source
