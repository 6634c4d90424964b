"""Resampling and intensity normalisation from a case's grid to the plan's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from shared.core.errors import InvalidInputError
from shared.learning.config.cases import Floats, Indices, Labels, Mask, Spacing
from shared.learning.config.channels import match_channels
from shared.learning.config.device import CPU
from shared.learning.config.input_grid import compute_input_grid
from shared.learning.config.plan import Plan

MAX_INTENSITY = 4.0  # relative to median tissue; clips fat and vessels
RESAMPLE_BATCH_SIZE = 16
TARGET_SCALE = 255  # value of a target pixel that its label covers completely


def normalise_z_score(image: Floats) -> Floats:
    """Clip at the volume's 99th percentile and standardise, as in the paper."""
    clipped = np.minimum(image, np.float32(np.percentile(image, 99)))
    return np.asarray((clipped - clipped.mean()) / (clipped.std() or 1), dtype=np.float32)


def normalise_to_tissue(image: Floats) -> Floats:
    """Map air to 0 and median tissue to 1, independently of the amount of air in the field of view."""
    ordered = np.sort(image, axis=None)  # one sort is several times faster than two calls of percentile
    air, upper_bound = (ordered[round(quantile * (image.size - 1))] for quantile in (0.02, 0.999))
    tissue = ordered[ordered.searchsorted(np.minimum(ordered, upper_bound).mean(), side="right") :]
    scale = tissue[len(tissue) // 2] - air if tissue.size else 0
    return np.asarray(np.clip((image - air) / (scale or 1), 0, MAX_INTENSITY), dtype=np.float32)


def normalise_colour(image: Floats) -> Floats:
    """Scale one colour channel to a mean of 1, which removes the camera's exposure and white balance.

    The mean is weighted by intensity, so that a dark border or lumen does not lower it.
    """
    scale = np.square(image).sum() / (image.sum() or 1)
    return np.asarray(np.clip(image / (scale or 1), 0, MAX_INTENSITY), np.float32)


def prepare_image(
    image: NDArray[Any],
    spacing: Spacing,
    plan: Plan,
    channel_names: Sequence[str] = (),
    device: torch.device = CPU,
) -> NDArray[np.float16]:
    """Resample and normalise each channel of `image`, and return (slices, channels, rows, columns).

    `image` is as in `Case.load_image`, and `spacing` is in mm. A channel that only the plan has is zero.
    """
    stacks = image if image.ndim == 4 else image[None]
    if len(stacks) != (len(channel_names) or 1):
        raise InvalidInputError(f"The image has {len(stacks)} channels but {len(channel_names)} names.")
    grid = compute_input_grid(stacks.shape[1:], spacing, plan)
    prepared = np.zeros((stacks.shape[1], plan.image_channel_count, *grid), dtype=np.float16)
    for channel, index in enumerate(match_channels(channel_names, plan)):
        if index is None:
            continue
        if plan.intensity == "z-score":
            prepared[:, channel] = _resample_stack(
                normalise_z_score(_to_finite_floats(stacks[index])), grid, device
            )
        else:
            normalise = normalise_colour if plan.intensity == "colour" else normalise_to_tissue
            prepared[:, channel] = normalise(_resample_stack(stacks[index], grid, device))
    return prepared


def prepare_targets(labels: Labels, spacing: Spacing, plan: Plan) -> Labels:
    """Return each label's pixel coverage, from 0 to TARGET_SCALE, as (slices, labels, rows, columns)."""
    grid = compute_input_grid(labels.shape, spacing, plan)
    targets = np.zeros((len(labels), plan.classes - 1, *grid), dtype=np.uint8)
    contoured_indices = np.flatnonzero(labels.any(axis=(1, 2)))
    for label in range(1, plan.classes):
        coverage = _resample_stack(labels[contoured_indices] == label, grid)
        targets[contoured_indices, label - 1] = np.rint(
            TARGET_SCALE * (coverage if plan.pixel_mm else coverage > 0.5)
        )
    return targets


def prepare_mask(mask: Mask, spacing: Spacing, plan: Plan) -> Mask:
    """Resample `mask` to the plan's grid. A partly covered pixel is true."""
    grid = compute_input_grid(mask.shape, spacing, plan)
    coverage, occupied = np.zeros((len(mask), *grid), dtype=bool), np.flatnonzero(mask.any(axis=(1, 2)))
    coverage[occupied] = _resample_stack(mask[occupied], grid) > 0
    return coverage


def get_input_slice_indices(indices: Indices, slice_count: int, spacing: Spacing, plan: Plan) -> Indices:
    """Return the input slices for each of `indices`, as (len(indices), input slices), within the stack."""
    offset = max(1, round(plan.context_mm / spacing[0]))
    offsets = [-offset, 0, offset] if plan.context_mm else [0]
    return np.asarray(np.clip(indices[:, None] + offsets, 0, slice_count - 1))


def gather_inputs(slices: NDArray[Any], indices: Indices, spacing: Spacing, plan: Plan) -> NDArray[Any]:
    """Return the network's (len(indices), input channels, rows, columns) from prepared `slices`."""
    inputs = slices[get_input_slice_indices(indices, len(slices), spacing, plan)]
    return np.asarray(inputs.swapaxes(1, 2).reshape(len(indices), -1, *slices.shape[2:]))


def _to_finite_floats(image: NDArray[Any]) -> Floats:
    floats = image.astype(np.float32, order="C")
    return np.nan_to_num(floats, copy=False, posinf=0, neginf=0) if image.dtype.kind == "f" else floats


def _resample_stack(stack: NDArray[Any], grid: tuple[int, int], device: torch.device = CPU) -> Floats:
    resampled = np.empty((len(stack), *grid), dtype=np.float32)
    for start in range(0, len(stack), RESAMPLE_BATCH_SIZE):
        batch_range = slice(start, start + RESAMPLE_BATCH_SIZE)
        pixels = torch.from_numpy(_to_finite_floats(stack[batch_range]))[:, None].to(device)
        pixels = functional.interpolate(pixels, grid, mode="bilinear", antialias=True)
        resampled[batch_range] = pixels[:, 0].cpu().numpy()
    return resampled
