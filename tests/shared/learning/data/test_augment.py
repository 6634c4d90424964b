from dataclasses import replace

import pytest
import torch

from shared.learning.config.plan import Plan
from shared.learning.data.augment import (
    augment_batch,
    copy_paste_lesions,
)
from shared.learning.data.sampler import Batch
from tests.support.learning_cases import PLAN

SAMPLE_COUNT = 400


def create_batch(images, targets, label_mask):
    return Batch(images, targets, label_mask, torch.zeros_like(targets[:, :1]))


def augment_rectangle(plan, style, side):
    """Augment a batch whose image and target are the same rectangle in the left half."""
    torch.manual_seed(0)
    square = torch.zeros(SAMPLE_COUNT, 1, side, side)
    square[..., side // 2 - 8 : side // 2 + 2, side // 2 - 11 : side // 2 - 4] = 1
    images = square.expand(-1, plan.input_channel_count, -1, -1).half()
    return augment_batch(
        create_batch(images, (255 * square).byte(), torch.ones(SAMPLE_COUNT, 1).bool()), plan, style
    )


def compute_left_fraction(batch):
    return (batch.targets[..., :16].sum((1, 2, 3)) > batch.targets[..., 16:].sum((1, 2, 3))).float().mean()


@pytest.mark.parametrize(("plan", "style", "side"), [(Plan(2, crop=32), "paper", 32), (PLAN, "strong", 40)])
def test_image_and_target_get_same_geometric_transform(plan, style, side):
    batch = augment_rectangle(plan, style, side)
    assert batch.images.shape == (SAMPLE_COUNT, plan.input_channel_count, 32, 32)
    image, target = batch.images[:, 0], batch.targets[:, 0]
    assert (image[target > 0.99] > 0.4).float().mean() > 0.97
    assert (image[target == 0] < 0.4).float().mean() > 0.999
    assert len(target.flatten(1).unique(dim=0)) > SAMPLE_COUNT / 4


def test_paper_noise_has_sigma_0_1_on_half_of_samples():
    batch = augment_rectangle(Plan(2, crop=32), "paper", 32)
    noise = (batch.images - batch.targets).std(dim=(1, 2, 3))
    assert (noise > 0).float().mean() == pytest.approx(0.5, abs=0.07)
    assert noise[noise > 0].mean() == pytest.approx(0.1, abs=0.005)


def test_left_right_flip_requires_plan_mirror():
    assert compute_left_fraction(augment_rectangle(PLAN, "strong", 40)) == pytest.approx(0.5, abs=0.07)
    for style in ("strong", "any-tumour"):
        assert compute_left_fraction(augment_rectangle(replace(PLAN, mirror=False), style, 40)) == 1


def test_style_none_only_crops():
    batch = augment_rectangle(PLAN, "none", 40)
    assert torch.equal(batch.images[:, :1], batch.targets) and batch.targets[0, 0, 8:18, 5:12].all()


def test_contrast_inversion_requires_any_sequence_style():
    def compute_inverted_fraction(style):
        torch.manual_seed(0)
        images = torch.ones(SAMPLE_COUNT, 3, 40, 40)
        images[..., 14:26, 14:26] = 2
        batch = create_batch(images, torch.zeros(SAMPLE_COUNT, 1, 40, 40), torch.ones(SAMPLE_COUNT, 1).bool())
        image = augment_batch(batch, PLAN, style).images[:, 1]
        return (image[:, 14:18, 14:18].mean((1, 2)) < image[:, 4:7, 14:18].mean((1, 2))).float().mean()

    assert compute_inverted_fraction("strong") == 0
    assert compute_inverted_fraction("any-sequence") == pytest.approx(0.15, abs=0.05)
    assert compute_inverted_fraction("solitary-tumour") > 0.22  # fluid suppression also inverts


def test_copy_paste_transfers_labels_and_skips_donors_with_unreviewed_labels():
    torch.manual_seed(0)
    targets = torch.zeros(SAMPLE_COUNT, 2, 32, 32)
    targets[::2, 0, 10:20, 10:20] = 1
    images, label_mask = 1 + targets[:, :1], torch.ones(SAMPLE_COUNT, 2).bool()
    pasted, pasted_targets, *_ = copy_paste_lesions(create_batch(images, targets, label_mask))
    assert pasted_targets[1::2].any()
    torch.testing.assert_close(pasted, 1 + pasted_targets[:, :1])
    label_mask[::2, 1] = False
    assert not copy_paste_lesions(create_batch(images, targets, label_mask))[1][1::2].any()


def test_scaled_copy_paste_shrinks_lesion_and_aligns_label():
    torch.manual_seed(0)
    targets = torch.zeros(SAMPLE_COUNT, 1, 32, 32)
    targets[::2, :, :10, 10:20] = 1  # at the border, so that the transform samples outside the donor
    pasted, labels, *_ = copy_paste_lesions(
        create_batch(1 + targets, targets, torch.ones(SAMPLE_COUNT, 1).bool()), with_scaling=True
    )
    areas = labels[1::2].sum(dim=(1, 2, 3))
    assert areas[areas > 0].min() < 30 and 70 < areas.max() < 105
    torch.testing.assert_close(pasted, 1 + labels, atol=0.02, rtol=0)


def test_ignore_mask_is_warped_with_image():
    torch.manual_seed(0)
    square = torch.zeros(SAMPLE_COUNT, 1, 40, 40)
    square[..., 8:20, 14:30] = 1
    windows = Batch(square.repeat(1, 3, 1, 1), 0 * square, torch.ones(SAMPLE_COUNT, 1).bool(), 255 * square)
    batch = augment_batch(windows, PLAN, "paper")
    assert batch.ignored.any() and torch.equal(batch.ignored[:, 0] > 0.5, batch.images.mean(dim=1) > 0.5)


@pytest.mark.parametrize(("fixed_anatomy", "expected_to_move"), [(False, True), (True, False)])
def test_fixed_anatomy_is_not_turned_upside_down(fixed_anatomy, expected_to_move):
    targets = augment_rectangle(replace(PLAN, fixed_anatomy=fixed_anatomy), "any-tumour", 40).targets
    assert targets[..., 24:, :].any() == expected_to_move
