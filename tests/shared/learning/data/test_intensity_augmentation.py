from dataclasses import replace

import pytest
import torch

from shared.learning.data.intensity_augmentation import (
    augment_sequences,
    brighten_lesions,
    reduce_lesion_contrast,
    suppress_fluid,
    vary_label_intensities,
)
from tests.support.learning_cases import PLAN

SAMPLE_COUNT = 400


@pytest.fixture
def targets():
    """Two adjacent labels, on rows 0 to 9 and 10 to 19."""
    torch.manual_seed(0)
    targets = torch.zeros(SAMPLE_COUNT, 2, 32, 32)
    targets[:, 0, :10], targets[:, 1, 10:20] = 1, 1
    return targets


def test_contrast_reduction_keeps_lesion_hyperintense_and_tissue_unchanged():
    torch.manual_seed(0)
    targets = torch.zeros(SAMPLE_COUNT, 1, 32, 32)
    targets[..., 10:22, 10:22] = 1
    reduced = reduce_lesion_contrast(1 + targets, targets)
    assert 1.2 < reduced[targets > 0].min() < 1.4 and reduced.max() == 2
    torch.testing.assert_close(
        reduced[targets == 0], torch.ones_like(reduced[targets == 0]), atol=1e-4, rtol=0
    )


def test_label_intensities_vary_independently_and_only_near_labels(targets):
    images = vary_label_intensities(torch.ones(SAMPLE_COUNT, 1, 32, 32), targets)
    assert (images[..., 22:, :] == 1).all()
    assert 0.3 < (images[:, 0, 5, 16] != images[:, 0, 15, 16]).float().mean() < 0.7


def test_brightening_gives_all_labels_one_gain_and_leaves_tissue_unchanged(targets):
    images = brighten_lesions(torch.ones(SAMPLE_COUNT, 1, 32, 32), targets)
    gains = images[:, 0, 5, 16]
    assert (images[..., 22:, :] == 1).all()
    torch.testing.assert_close(images[:, 0, 15, 16], gains)
    assert gains.min() > 0.8 and 2 < gains.max() < 2.5


def test_brightening_adds_little_to_a_bright_lesion(targets):
    images = brighten_lesions(torch.full((SAMPLE_COUNT, 1, 32, 32), 2.0), targets)
    assert images.min() > 1.6 and images.max() < 2.5


def test_fluid_suppression_darkens_bright_pixels_mostly_outside_lesions(targets):
    images = torch.ones(SAMPLE_COUNT, 1, 32, 32)
    images[..., 16:] = 3
    suppressed = suppress_fluid(images, targets)
    assert torch.equal(suppressed[..., :16], images[..., :16]) and (suppressed <= images).all()
    lesion_fraction, fluid_fraction = (suppressed[:, 0, [5, 28], 24] < 2).float().mean(dim=0)
    assert fluid_fraction == pytest.approx(0.25, abs=0.06) and 0 < lesion_fraction < fluid_fraction / 2


@pytest.mark.parametrize(("channel_names", "expected_to_invert"), [(("T2",), True), (("T1", "T2"), False)])
def test_only_a_single_sequence_is_inverted(targets, channel_names, expected_to_invert):
    plan = replace(PLAN, channel_names=channel_names)
    images = torch.ones(SAMPLE_COUNT, plan.input_channel_count, 32, 32)
    images[..., 26:, :] = 3
    result = augment_sequences(images, targets, plan, "any-sequence")
    assert (result[..., 26, :] < result[..., 25, :]).all(dim=-1).any() == expected_to_invert
