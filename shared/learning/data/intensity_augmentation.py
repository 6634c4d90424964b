"""The augmentations that change intensities only, with independent random parameters per sample."""

import torch
from torch import Tensor

from shared.learning.config.plan import Plan
from shared.learning.config.recipe import Augmentation
from shared.learning.data.preprocess import MAX_INTENSITY
from shared.learning.data.random_tensors import (
    apply_box_blur,
    sample_bernoulli,
    sample_smooth_noise,
    sample_uniform,
)

CURVE_KNOTS = 13
INVERSION_PROBABILITY = 0.15
CONTRAST_REDUCTION_PROBABILITY = 0.4
TEXTURE_PROBABILITY = 0.3
LABEL_INTENSITY_PROBABILITY = 0.4
LESION_GAIN_PROBABILITY = 0.4
FLUID_SUPPRESSION_PROBABILITY = 0.25
AIR_THRESHOLD = 0.3  # relative to the median tissue intensity


def jitter_colours(images: Tensor) -> Tensor:
    """Vary saturation, each colour's contrast and the illumination."""
    images = torch.lerp(images.mean(dim=1, keepdim=True), images, sample_uniform(images, 0.3, 1.5))
    log_gamma = sample_uniform(images, -0.4, 0.4) + 0.15 * torch.randn_like(images[:, :, :1, :1])
    return _apply_bias_field_and_noise(images.clamp(min=0) ** log_gamma.exp())


def uses_organ_augmentation(plan: Plan, style: Augmentation) -> bool:
    """Return whether to augment as organs. That does not help the source model of a single organ."""
    return plan.fixed_anatomy and (plan.classes > 2 or style != "any-sequence")


def augment_sequences(images: Tensor, targets: Tensor, plan: Plan, style: Augmentation) -> Tensor:
    """Apply the intensity transforms, with independent parameters for each image channel."""
    sequences = images.unflatten(1, (plan.image_channel_count, -1)).flatten(0, 1)
    if plan.intensity == "tissue":  # these transforms assume air at 0 and median tissue at 1
        targets = targets[:, None].expand(-1, plan.image_channel_count, -1, -1, -1).flatten(0, 1)
        # With several sequences, each one is identified by name, so its contrast is not inverted.
        allow_inversion = style in ("any-sequence", "solitary-tumour") and plan.image_channel_count == 1
        augment_tissue = _augment_organs if uses_organ_augmentation(plan, style) else _augment_tumours
        sequences = augment_tissue(sequences, targets, style, allow_inversion)
    return _apply_bias_field_and_noise(sequences).reshape(images.shape)


def _augment_tumours(images: Tensor, targets: Tensor, style: Augmentation, allow_inversion: bool) -> Tensor:
    if style == "any-tumour":
        images = reduce_lesion_contrast(images, targets)
    images = _perturb_lesion_texture(images, targets)
    if style == "solitary-tumour":
        images = brighten_lesions(images, targets)
    images = _remap_intensities(images, _sample_contrast_curves(images, allow_inversion, False))
    return suppress_fluid(images, targets) if style == "solitary-tumour" else images


def _augment_organs(images: Tensor, targets: Tensor, style: Augmentation, allow_inversion: bool) -> Tensor:
    if targets.shape[1] > 1:
        images = vary_label_intensities(images, targets)
    has_wide_range = style == "any-sequence"
    images = _remap_intensities(images, _sample_contrast_curves(images, allow_inversion, has_wide_range))
    if has_wide_range:
        images = images * (sample_smooth_noise(images, 4, 0.3) * sample_bernoulli(images, 0.5)).exp()
    return images


def brighten_lesions(images: Tensor, targets: Tensor) -> Tensor:
    """Scale all labels by one random gain, because a faint lesion is often bright in another sequence.

    A lesion that is already bright gains less.
    """
    weight = ((targets + apply_box_blur(targets)) / 2).sum(dim=1, keepdim=True)
    log_intensity = _compute_mean_intensity(images, weight).clamp(min=1).log()
    log_gain = (sample_uniform(images, -0.2, 0.9) - log_intensity).clamp(min=-0.2)
    return images * (weight * log_gain * sample_bernoulli(images, LESION_GAIN_PROBABILITY)).exp()


def suppress_fluid(images: Tensor, targets: Tensor) -> Tensor:
    """Darken the intensities above a random threshold as FLAIR does, usually outside the lesions only."""
    threshold = sample_uniform(images, 1.2, 2.2)
    reflected = (threshold - (images - threshold) * sample_uniform(images, 0.5, 3)).clamp(min=0.2)
    excluded = apply_box_blur(targets.sum(dim=1, keepdim=True)) * sample_bernoulli(images, 0.7)
    weight = (1 - excluded) * sample_bernoulli(images, FLUID_SUPPRESSION_PROBABILITY)
    return images.lerp(torch.minimum(images, reflected), weight)


def reduce_lesion_contrast(images: Tensor, targets: Tensor) -> Tensor:
    """Shift bright lesions toward the mean intensity of the surrounding tissue, by a smooth factor."""
    lesion_weight = apply_box_blur(2 * apply_box_blur(targets.sum(dim=1, keepdim=True))).clamp(max=1)
    surroundings = (apply_box_blur(5 * apply_box_blur(lesion_weight)).clamp(max=1) - lesion_weight).clamp(
        min=0
    ) * (get_centre_slices(images) > AIR_THRESHOLD)
    strength = sample_uniform(images, 0, 0.6) * sample_bernoulli(images, CONTRAST_REDUCTION_PROBABILITY)
    strength = strength * (1 + sample_smooth_noise(images, 5, 0.7)).clamp(0, 1.3)
    return images - strength * lesion_weight * (images - _compute_mean_intensity(images, surroundings)).clamp(
        min=0
    )


def vary_label_intensities(images: Tensor, targets: Tensor) -> Tensor:
    """Give each label its own gain, and patches of a random intensity such as a scar or a nodule has."""
    weights = (targets + apply_box_blur(targets)) / 2
    log_gains = torch.empty_like(targets[:, :, :1, :1]).uniform_(-0.5, 0.6)
    log_gain = (weights * log_gains).sum(dim=1, keepdim=True)
    images = images * (log_gain * sample_bernoulli(images, LABEL_INTENSITY_PROBABILITY)).exp()
    alpha = (weights * (torch.rand_like(log_gains) < 0.5)).sum(dim=1, keepdim=True)
    alpha = alpha * sample_smooth_noise(images, 8, 4.0).clamp(0, 1)
    patches = sample_uniform(images, 0.3, 2.4) + (images - 1) / 2
    return images.lerp(patches, alpha * sample_bernoulli(images, LABEL_INTENSITY_PROBABILITY))


def get_centre_slices(images: Tensor, image_channel_count: int = 1) -> Tensor:
    """Return each image channel of the slice that the targets describe, without the context slices."""
    slice_count = images.shape[1] // image_channel_count
    return images[:, slice_count // 2 :: slice_count]


def _compute_mean_intensity(images: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of each sample's centre slice, which is 0 if its `weights` are all 0."""
    total, area = ((weights * part).sum(dim=(2, 3), keepdim=True) for part in (get_centre_slices(images), 1))
    return total / (area + 1e-3)


def _perturb_lesion_texture(images: Tensor, targets: Tensor) -> Tensor:
    """Multiply lesions by smooth noise, because their texture varies more than that of healthy tissue."""
    lesion_weight = (2 * apply_box_blur(targets.sum(dim=1, keepdim=True)) - 1).clamp(min=0)
    log_gain = sample_smooth_noise(images, 8, 0.4) + sample_uniform(images, -0.3, 0.2)
    return images * (log_gain * lesion_weight * sample_bernoulli(images, TEXTURE_PROBABILITY)).exp()


def _apply_bias_field_and_noise(images: Tensor) -> Tensor:
    bias_field = (sample_smooth_noise(images, 3, 0.1) + sample_uniform(images, -0.2, 0.2)).exp()
    return images * bias_field + sample_uniform(images, -0.1, 0.1).clamp(min=0) * torch.randn_like(images)


def _sample_contrast_curves(images: Tensor, allow_inversion: bool, has_wide_range: bool) -> Tensor:
    """Return (samples, CURVE_KNOTS) intensity curves: gamma curves or, if allowed, random inversions."""
    knots = torch.linspace(0, MAX_INTENSITY, CURVE_KNOTS, device=images.device)
    log_gamma_range = (-0.6, 0.8) if has_wide_range else (-0.5, 0.4)
    gamma = knots ** sample_uniform(images, *log_gamma_range).exp()
    if has_wide_range:  # the curve would otherwise reach 22
        gamma = gamma.clamp(max=MAX_INTENSITY + 1)
    inverted = (1 + (1 - knots) * sample_uniform(images, 0.7, 2.0)).clamp(min=0.2) * (knots > 0)
    return torch.lerp(
        gamma, inverted, sample_bernoulli(images, INVERSION_PROBABILITY * allow_inversion)
    ).flatten(1)


def _remap_intensities(images: Tensor, curves: Tensor) -> Tensor:
    position = (images.flatten(1) * ((CURVE_KNOTS - 1) / MAX_INTENSITY)).clamp(0, CURVE_KNOTS - 1.001)
    knot = position.long()
    return torch.lerp(curves.gather(1, knot), curves.gather(1, knot + 1), position.frac()).view(images.shape)
