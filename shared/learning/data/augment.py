"""Batched augmentation on the compute device, with independent random parameters per sample."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from shared.learning.config.plan import Plan
from shared.learning.config.recipe import Augmentation
from shared.learning.data.intensity_augmentation import (
    AIR_THRESHOLD,
    augment_sequences,
    get_centre_slices,
    jitter_colours,
    uses_organ_augmentation,
)
from shared.learning.data.preprocess import TARGET_SCALE
from shared.learning.data.random_tensors import apply_box_blur, sample_bernoulli, sample_uniform
from shared.learning.data.sampler import Batch

MAX_ROTATION_RADIANS = math.radians(20)
COPY_PASTE_PROBABILITY = 0.3
SCALED_COPY_PASTE_PROBABILITY = 0.5
FULL_ROTATION_PROBABILITY = 0.5
CHANNEL_DROPOUT_PROBABILITY = 0.2


def augment_batch(windows: Batch, plan: Plan, style: Augmentation) -> Batch:
    """Crop and augment the sampler's `windows`. Return float32 images, with targets from 0 to 1."""
    pixels = torch.cat(
        [windows.images.float(), windows.targets / TARGET_SCALE, windows.ignored / TARGET_SCALE], dim=1
    )
    channel_counts = [plan.input_channel_count, plan.classes - 1, 1]
    if style == "none":
        crop = slice(start := (pixels.shape[-1] - plan.crop) // 2, start + plan.crop)
        images, targets, ignored = pixels[..., crop, crop].split(channel_counts, dim=1)
    elif style == "paper":
        images, targets, ignored = _apply_paper_geometry(pixels, plan).split(channel_counts, dim=1)
        images = images + 0.1 * sample_bernoulli(images, 0.5) * torch.randn_like(images)
    else:
        is_organ = uses_organ_augmentation(plan, style)
        vary_lesions = style == "any-tumour" and not is_organ
        images, targets, ignored = _apply_strong_geometry(
            pixels, plan, vary_lesions or plan.intensity == "colour"
        ).split(channel_counts, dim=1)
        # Neither an organ nor a lateralised label may move.
        if plan.intensity == "tissue" and plan.mirror and not is_organ:
            images, targets, _, ignored = copy_paste_lesions(
                Batch(images, targets, windows.label_mask, ignored), vary_lesions, plan.image_channel_count
            )
        if plan.intensity == "colour":
            images = jitter_colours(images)
        else:
            images = augment_sequences(images, targets, plan, style)
    if plan.image_channel_count > 1 and plan.intensity != "colour" and style != "none":
        images = images * _sample_channel_mask(windows.images, plan)
    return Batch(images.contiguous(memory_format=torch.channels_last), targets, windows.label_mask, ignored)


def _sample_channel_mask(windows: Tensor, plan: Plan) -> Tensor:
    """Return a channel dropout mask. A missing channel stays zero, and one present channel is always kept."""
    is_present = windows.unflatten(1, (plan.image_channel_count, -1)).flatten(2).any(dim=2)
    scores = torch.rand(is_present.shape, device=windows.device) * is_present
    is_kept = (scores > CHANNEL_DROPOUT_PROBABILITY) | (scores == scores.amax(dim=1, keepdim=True))
    mask: Tensor = is_kept[:, :, None].expand(-1, -1, plan.input_slice_count).flatten(1)
    return mask[..., None, None]


def copy_paste_lesions(batch: Batch, with_scaling: bool = False, image_channel_count: int = 1) -> Batch:
    """Blend each donor sample's lesions into another sample's tissue.

    With `with_scaling`, the donor is also rotated and scaled down.
    """
    images, targets, label_mask, ignored = batch
    donor = sample_uniform(images, 0, 1).flatten().argsort()
    # The pasted margin may contain a label that is unreviewed on the donor.
    is_allowed = (label_mask[donor] | ~label_mask).all(dim=1).view(-1, 1, 1, 1)
    is_allowed = is_allowed * sample_bernoulli(
        images, SCALED_COPY_PASTE_PROBABILITY if with_scaling else COPY_PASTE_PROBABILITY
    )
    donor_channels = torch.cat([images, targets, ignored, torch.ones_like(ignored)], dim=1)[donor]
    if with_scaling:
        step, angle = sample_uniform(images, 0, 0.8).exp(), sample_uniform(images, -math.pi, math.pi)
        donor_channels = _apply_affine_transform(
            donor_channels, angle, step, step, images.shape[-1], "bilinear"
        )
    pixels, labels, donor_ignored, in_view = donor_channels.split(
        [images.shape[1], targets.shape[1], 1, 1], dim=1
    )
    alpha = apply_box_blur((apply_box_blur(labels.sum(dim=1, keepdim=True)) * 5).clamp(max=1))
    is_tissue = get_centre_slices(images, image_channel_count).amax(dim=1, keepdim=True) > AIR_THRESHOLD
    alpha = alpha * is_allowed * is_tissue * (in_view > 0.99)
    return Batch(
        images.lerp(pixels, alpha),
        targets.lerp(labels, alpha),
        label_mask,
        ignored.lerp(donor_ignored, alpha),
    )


def _apply_paper_geometry(pixels: Tensor, plan: Plan) -> Tensor:
    """Apply, each with probability 0.5, a flip with a 90-degree rotation and a rotation within 20 degrees."""
    flipped = sample_bernoulli(pixels, 0.5)
    angle = flipped * sample_uniform(pixels, 0, 4).floor() * math.pi / 2
    angle = angle + sample_bernoulli(pixels, 0.5) * sample_uniform(
        pixels, -MAX_ROTATION_RADIANS, MAX_ROTATION_RADIANS
    )
    return _apply_affine_transform(
        pixels, angle, 1 - 2 * flipped, torch.ones_like(angle), plan.crop, "nearest"
    )


def _apply_strong_geometry(pixels: Tensor, plan: Plan, with_full_rotation: bool) -> Tensor:
    zoom, stretch = sample_uniform(pixels, -0.2, 0.3).exp(), sample_uniform(pixels, -0.1, 0.1).exp()
    flip_sign = 1 - 2 * sample_bernoulli(pixels, 0.5 if plan.mirror else 0.0)
    angle = sample_uniform(pixels, -MAX_ROTATION_RADIANS, MAX_ROTATION_RADIANS)
    if with_full_rotation and plan.mirror:  # a 180-degree rotation also swaps left and right
        angle = angle + sample_bernoulli(pixels, FULL_ROTATION_PROBABILITY) * sample_uniform(
            pixels, -math.pi, math.pi
        )
    pixels = _apply_affine_transform(
        pixels, angle, flip_sign * zoom * stretch, zoom / stretch, plan.crop, "bilinear"
    )
    stack = pixels[:, : plan.input_channel_count]
    reversed_slices = stack.unflatten(1, (plan.image_channel_count, -1)).flip(2).flatten(1, 2)
    stack.copy_(torch.where(sample_bernoulli(pixels, 0.5).bool(), reversed_slices, stack))
    return pixels


def _apply_affine_transform(
    pixels: Tensor, angle: Tensor, x_scale: Tensor, y_scale: Tensor, crop: int, mode: str
) -> Tensor:
    """Sample a centred crop, rotated by `angle` radians, at strides of `x_scale` and `y_scale` pixels."""
    coordinates = (2 * torch.arange(crop, device=pixels.device) + 1 - crop) / pixels.shape[-1]
    x, y = x_scale * coordinates, y_scale * coordinates[:, None]
    grid = torch.stack([angle.cos() * x - angle.sin() * y, angle.sin() * x + angle.cos() * y], dim=-1)
    return functional.grid_sample(pixels, grid[:, 0], mode=mode, align_corners=False)
