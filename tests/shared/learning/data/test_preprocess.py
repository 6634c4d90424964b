import numpy as np
import pytest

from shared.core.errors import SfadaError
from shared.learning.config.plan import Plan
from shared.learning.data.preprocess import (
    TARGET_SCALE,
    get_input_slice_indices,
    normalise_colour,
    normalise_z_score,
    prepare_image,
    prepare_targets,
)
from tests.support.learning_cases import PLAN, SPACING, create_phantom


def test_paper_input_is_clipped_z_scored_and_resized_to_256():
    normalised = normalise_z_score(np.arange(101, dtype=np.float32))
    clipped = np.array([*range(100), 99])
    np.testing.assert_allclose(normalised, (clipped - clipped.mean()) / clipped.std(), atol=1e-6)
    assert prepare_image(np.ones((2, 40, 300)), SPACING, Plan(2)).shape == (2, 1, 256, 256)


def test_tissue_normalisation_is_invariant_to_scale_offset_and_padding():
    image = create_phantom(0).load_image()
    expected = prepare_image(image, SPACING, PLAN)
    rescaled = prepare_image(image.astype(np.uint16) * 20 + 500, SPACING, PLAN)
    np.testing.assert_allclose(rescaled, expected, atol=0.01)
    padded = prepare_image(np.pad(image, ((0, 0), (32, 32), (32, 32))), SPACING, PLAN)
    np.testing.assert_allclose(padded[..., 32:-32, 32:-32], expected, atol=0.01)


@pytest.mark.parametrize("plan", [PLAN, Plan(2)])
@pytest.mark.parametrize("value", [0.0, 7.0, np.nan, np.inf])
def test_constant_or_non_finite_image_gives_finite_input(plan, value):
    assert np.isfinite(prepare_image(np.full((2, 16, 16), value), SPACING, plan)).all()


def test_targets_preserve_contour_area_on_anisotropic_grid():
    labels = np.zeros((2, 100, 60), dtype=np.uint8)
    labels[1, 31:52, 20:31] = 1
    targets = prepare_targets(labels, (5.0, 0.5, 1.0), PLAN)
    assert targets.shape == (2, 1, 25, 30) and not targets[0].any()
    assert targets.sum() / TARGET_SCALE * 2.0**2 == pytest.approx(21 * 0.5 * 11, rel=0.01)


@pytest.mark.parametrize("pixel_mm", [0.001, 1000.0])
def test_prepare_image_rejects_implausible_spacing(pixel_mm):
    with pytest.raises(SfadaError, match="spacing"):
        prepare_image(np.ones((2, 64, 64)), (1.0, pixel_mm, pixel_mm), PLAN)


def test_context_slice_offset_follows_slice_spacing():
    indices = np.array([0, 10])
    assert get_input_slice_indices(indices, 12, (1.0, 1, 1), PLAN).tolist() == [[0, 0, 5], [5, 10, 11]]
    assert get_input_slice_indices(indices, 12, (7.0, 1, 1), PLAN).tolist() == [[0, 0, 1], [9, 10, 11]]
    assert get_input_slice_indices(indices, 12, (1.0, 1, 1), Plan(2)).tolist() == [[0], [10]]


def test_dark_border_does_not_change_colour_scale():
    view = np.linspace(20, 220, 400, dtype=np.float32).reshape(1, 20, 20)
    framed = np.pad(view, ((0, 0), (5, 5), (5, 5)), constant_values=8)
    assert np.allclose(normalise_colour(framed)[:, 5:-5, 5:-5], normalise_colour(view), rtol=0.1)
