import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from medpy.metric import binary as medpy
from scipy.ndimage import gaussian_filter

from shared.learning.evaluation.metrics import Scores, compute_dice, score_masks

SPACINGS = st.tuples(*[st.floats(0.3, 7.0)] * 3)
THICK_SLICES = (5.0, 0.47, 0.61)


def assert_matches_medpy(prediction, truth, spacing):
    scores = score_masks(prediction, truth, spacing)
    assert scores.dice == pytest.approx(medpy.dc(prediction, truth), abs=1e-9)
    assert scores.hd95_mm == pytest.approx(medpy.hd95(prediction, truth, spacing), abs=1e-9)
    assert scores.assd_mm == pytest.approx(medpy.assd(prediction, truth, spacing), abs=1e-9)
    assert scores.asd_mm == pytest.approx(medpy.asd(prediction, truth, spacing), abs=1e-9)


def create_random_mask(seed, shape=(9, 40, 33)):
    field = gaussian_filter(np.random.default_rng(seed).normal(size=shape), (1, 4, 4))
    return field > np.quantile(field, 0.7)


def create_box_mask(*index, shape=(12, 60, 50)):
    mask = np.zeros(shape, bool)
    mask[index] = True
    return mask


@given(st.data(), array_shapes(min_dims=3, max_dims=3, max_side=7), SPACINGS)
def test_arbitrary_masks_match_medpy(data, shape, spacing):
    masks = arrays(bool, shape).filter(np.any)
    assert_matches_medpy(data.draw(masks), data.draw(masks), spacing)


@given(st.integers(0, 10_000), SPACINGS)
def test_solid_irregular_masks_match_medpy(seed, spacing):
    assert_matches_medpy(create_random_mask(seed), create_random_mask(seed + 1), spacing)


def test_array_border_counts_as_surface():
    assert_matches_medpy(
        create_box_mask(np.s_[:]), create_box_mask(np.s_[:5], np.s_[40:], np.s_[:20]), THICK_SLICES
    )


def test_single_slice_volume_matches_medpy():
    assert_matches_medpy(create_random_mask(1, (1, 40, 33)), create_random_mask(2, (1, 40, 33)), THICK_SLICES)


def test_distant_component_raises_hd95():
    truth = create_box_mask(np.s_[1:4], np.s_[3:12], np.s_[3:12])
    prediction = truth | create_box_mask(np.s_[10:], np.s_[55:], np.s_[45:])
    assert_matches_medpy(prediction, truth, THICK_SLICES)
    assert score_masks(prediction, truth, THICK_SLICES).hd95_mm > 40
    assert score_masks(truth, prediction, THICK_SLICES).asd_mm == 0


@pytest.mark.parametrize(
    "view", [np.asfortranarray, np.transpose, np.flip, lambda mask: mask * np.uint8(255)]
)
def test_scores_are_invariant_to_memory_layout_and_foreground_value(view):
    assert_matches_medpy(view(create_random_mask(3)), view(create_random_mask(4)), THICK_SLICES)


def test_voxel_distance_uses_physical_spacing():
    assert score_masks(create_box_mask(0, 0, 0), create_box_mask(1, 0, 8), (3.0, 9.0, 0.5)) == Scores(
        0.0, 5.0, 5.0, 0.0, 5.0
    )


def test_empty_masks_give_defined_scores():
    empty, tumour = create_box_mask(np.s_[:0]), create_box_mask(3)
    assert score_masks(empty, empty, THICK_SLICES) == Scores(1.0, 0.0, 0.0, 1.0, 0.0)
    assert score_masks(empty, tumour, THICK_SLICES) == Scores(0.0, None, None, 0.0, None)
    assert score_masks(tumour, empty, THICK_SLICES) == Scores(0.0, None, None, 0.0, None)


def test_dice_matches_worked_example():
    assert compute_dice(np.array([1, 1, 1, 0], bool), np.array([0, 0, 1, 1], bool)) == 2 / 5


def test_score_masks_rejects_mismatched_shape_or_spacing():
    with pytest.raises(ValueError, match="differ in shape"):
        score_masks(create_box_mask(0)[:1], create_box_mask(0), THICK_SLICES)
    with pytest.raises(ValueError, match="3 axes"):
        score_masks(create_box_mask(0), create_box_mask(0), (1.0,))
