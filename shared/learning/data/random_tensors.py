"""Random parameters and smoothing for batched augmentation. Each sample gets its own values."""

import torch
from torch import Tensor
from torch.nn import functional


def sample_uniform(batch: Tensor, low: float, high: float) -> Tensor:
    return torch.empty(len(batch), 1, 1, 1, device=batch.device).uniform_(low, high)


def sample_bernoulli(batch: Tensor, probability: float) -> Tensor:
    return (sample_uniform(batch, 0, 1) < probability).float()


def sample_smooth_noise(images: Tensor, grid_size: int, sigma: float) -> Tensor:
    coarse = sigma * torch.randn(len(images), 1, grid_size, grid_size, device=images.device)
    return functional.interpolate(coarse, images.shape[2:], mode="bilinear", align_corners=True)


def apply_box_blur(masks: Tensor) -> Tensor:
    """Apply a 5x5 mean filter. On a CPU, shifted sums are much faster than single-channel pooling."""
    rows, columns = masks.shape[2:]
    padded = functional.pad(masks, (2, 2, 2, 2))
    row_sums = torch.stack([padded[..., shift : shift + columns] for shift in range(5)]).sum(dim=0)
    return torch.stack([row_sums[:, :, shift : shift + rows] for shift in range(5)]).sum(dim=0) / 25
