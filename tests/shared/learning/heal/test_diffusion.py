import numpy as np

from shared.learning.data.preprocess import prepare_image
from shared.learning.heal.diffusion import DiffusionSampler, compute_body_mask
from tests.support.learning_cases import PLAN, SPACING, create_phantom


def generate_image(trained_generator, case, seed=0):
    slices = prepare_image(case.load_image(), SPACING, PLAN)[..., :30, :31]  # not a multiple of STRIDE
    mask = case.load_labels()[:, :30, :31] > 0
    return DiffusionSampler(trained_generator.generator, PLAN, "cpu").generate_images(
        slices, mask[:, None], seed, lambda: None
    )[:, 0], mask


def test_generated_tumour_has_source_contrast(trained_generator):
    image, mask = generate_image(trained_generator, create_phantom(50, contrast=-0.6))
    assert image[mask].mean() > 1.6
    assert abs(image[0, 10:22, 10:22].mean() - 1) < 0.2 and abs(image[:, :2, :2].mean()) < 0.2


def test_generated_image_depends_on_seed_but_not_target_contrast(trained_generator):
    first, _ = generate_image(trained_generator, create_phantom(50, contrast=-0.6))
    assert np.array_equal(first, generate_image(trained_generator, create_phantom(50, contrast=0.5))[0])
    assert not np.array_equal(
        first, generate_image(trained_generator, create_phantom(50, contrast=-0.6), seed=1)[0]
    )


def test_body_mask_fills_holes_and_excludes_air():
    slices = np.zeros((2, 9, 9), dtype=np.float32)
    slices[0, 0:7, 2:7] = 1  # touches the border
    expected = slices > 0
    slices[0, 3:5, 4] = 0
    assert np.array_equal(compute_body_mask(slices[:, None], PLAN), expected)
