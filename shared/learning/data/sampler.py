"""Sampling of training batches from the slice cache."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shared.learning.config.plan import Plan
from shared.learning.config.recipe import Recipe
from shared.learning.data.cache import TrainingCase, compute_digest, load_memmap
from shared.learning.data.preprocess import TARGET_SCALE, gather_inputs

WINDOW_SCALE = 1.25  # window size relative to the crop, which limits empty corners after rotation
MAX_OPEN_FILES = 128  # memory maps are cached, because opening one is slower than copying a window


class Batch(NamedTuple):
    images: Tensor  # (samples, channels, rows, columns)
    targets: Tensor  # (samples, labels, rows, columns), without the background
    label_mask: Tensor  # (samples, labels), bool
    ignored: Tensor  # (samples, 1, rows, columns), on the scale of `targets`: pixels that get no loss


class Sampler(Protocol):
    digest: str  # hash of the training data, so that a checkpoint resumes only on the same data

    def sample_batch(self, random: np.random.Generator) -> Batch:
        """Return square windows in the cache's dtypes, using `random` as the only source of randomness."""


class SliceSampler:
    def __init__(
        self, plan: Plan, recipe: Recipe, *groups: Sequence[TrainingCase], first_weight: float = 1.0
    ) -> None:
        """Compute the sampling weights of the slices in `groups`.

        If `recipe.tumour_share` is set, the groups have equal weight, except that the first is multiplied by
        `first_weight`.
        """
        self._plan, self._batch_size = plan, recipe.batch
        self._cases = [case for group in groups for case in group]
        self._case_offsets = np.cumsum([0] + [len(case.slices) for case in self._cases])
        weights = np.concatenate(
            [_compute_sampling_weights(group, recipe.tumour_share) for group in groups if group]
        )
        if recipe.tumour_share is not None:
            weights[: self._case_offsets[len(groups[0])]] *= first_weight
        self._cumulative = np.cumsum(weights) / weights.sum()
        self._window_size = plan.crop if plan.pixel_mm is None else round(plan.crop * WINDOW_SCALE)
        self._load_memmap = lru_cache(MAX_OPEN_FILES)(load_memmap)
        self.digest = compute_digest([[case.digest for case in group] for group in groups])

    def sample_batch(self, random: np.random.Generator) -> Batch:
        shape, label_count = (self._window_size, self._window_size), self._plan.classes - 1
        images = np.zeros((self._batch_size, self._plan.input_channel_count, *shape), dtype=np.float16)
        targets = np.zeros((self._batch_size, label_count + 1, *shape), dtype=np.uint8)
        label_mask = np.zeros((self._batch_size, label_count), dtype=bool)
        for sample, (case, entry) in enumerate(self._sample_slices(random)):
            stack = self._load_memmap(case.image)
            (inputs,) = gather_inputs(stack, case.slices[[entry]], case.case.spacing, self._plan)
            target = self._load_memmap(case.targets)[entry] if case.targets else None
            foreground = target[:-1] if target is not None and case.has_foreground[entry] else None
            corner = self._sample_corner(stack.shape[2:], foreground, random)
            _copy_window(inputs, corner, images[sample])
            if target is not None:
                _copy_window(target, corner, targets[sample])
            label_mask[sample] = case.label_mask[entry]
        return Batch(*map(torch.from_numpy, (images, targets[:, :-1], label_mask, targets[:, -1:])))

    def _sample_slices(self, random: np.random.Generator) -> Iterator[tuple[TrainingCase, int]]:
        """Yield each sample's case, and its index in that case's `slices`."""
        # Stratified sampling gives each group its proportion of every batch.
        quantiles = (np.arange(self._batch_size) + random.random(self._batch_size)) / self._batch_size
        for row in np.searchsorted(self._cumulative[:-1], quantiles, side="right"):
            case_index = int(np.searchsorted(self._case_offsets, row, side="right")) - 1
            yield self._cases[case_index], int(row - self._case_offsets[case_index])

    def _sample_corner(
        self, grid: tuple[int, ...], foreground: NDArray[Any] | None, random: np.random.Generator
    ) -> list[int]:
        """Return a window's top-left corner, near a random foreground pixel if there is one.

        The crop stays inside the slice if the slice is large enough.
        """
        size, crop = np.array(grid), self._plan.crop
        if foreground is None:
            centre = random.random(2) * size
        else:
            pixel = random.choice(np.flatnonzero(foreground.max(axis=0) > TARGET_SCALE // 2))
            centre = np.array(divmod(pixel, grid[1])) + random.uniform(-crop / 3, crop / 3, 2)
        margin = np.minimum(crop, size) / 2
        return [round(start) for start in np.clip(centre, margin, size - margin) - self._window_size / 2]


def _compute_sampling_weights(
    group: Sequence[TrainingCase], foreground_fraction: float | None
) -> NDArray[np.float64]:
    has_foreground = np.concatenate([case.has_foreground for case in group])
    if foreground_fraction is None:
        return np.ones(len(has_foreground))
    # Patients get equal weight regardless of slice count, because scores are means over patients.
    _, patient_indices = np.unique([case.case.patient for case in group], return_inverse=True)
    patient_indices = np.repeat(patient_indices, [len(case.slices) for case in group])
    weights = np.zeros(len(has_foreground))
    for stratum, fraction in (
        (has_foreground, foreground_fraction),
        (~has_foreground, 1 - foreground_fraction),
    ):
        inverse_counts = 1 / np.bincount(patient_indices[stratum])[patient_indices[stratum]]
        weights[stratum] = fraction * inverse_counts / inverse_counts.sum()
    return np.asarray(weights / weights.sum())


def _copy_window(pixels: NDArray[Any], corner: list[int], window: NDArray[Any]) -> None:
    (top, left), side = corner, window.shape[-1]
    region = pixels[..., max(top, 0) : top + side, max(left, 0) : left + side]
    window[..., max(-top, 0) :, max(-left, 0) :][..., : region.shape[-2], : region.shape[-1]] = region
