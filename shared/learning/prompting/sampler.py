"""Sampling of training windows that are zoomed to one lesion."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shared.learning.config.cases import Mask
from shared.learning.config.plan import Plan
from shared.learning.config.recipe import Recipe
from shared.learning.data.cache import TrainingCase
from shared.learning.data.lesions import label_components
from shared.learning.data.preprocess import TARGET_SCALE, gather_inputs
from shared.learning.data.sampler import Batch, SliceSampler
from shared.learning.prompting.editing import create_pixel_mask, select_components
from shared.learning.prompting.windows import WINDOW_PIXELS, Window

SAMPLE_SCALE = 1.5  # sample side relative to the network's window, as a margin for augmentation
UNFITTED_ZOOM_PROBABILITY = 0.35  # imitates the first passes after a click, when the lesion's size is unknown
EQUAL_LESION_PROBABILITY = 0.7  # of sampling a slice's lesions uniformly instead of by area
PROPAGATION_PROBABILITY = 0.15


def create_batch_plan(plan: Plan) -> Plan:
    """Return the plan that describes a LesionSampler's batches to the augmentation."""
    return replace(plan, classes=3, crop=WINDOW_PIXELS, postprocessing=(), fixed_anatomy=False)


class LesionSampler(SliceSampler):
    """Samples one label per window, with two target channels.

    The first is the label. The second is the lesion on an adjacent slice, or empty. Its value is 1 instead of
    TARGET_SCALE, so that it is transformed with the image but does not count as a lesion in augmentation.
    """

    def __init__(self, plan: Plan, recipe: Recipe, cases: Sequence[TrainingCase]) -> None:
        super().__init__(create_batch_plan(plan), recipe, cases)

    def sample_batch(self, random: np.random.Generator) -> Batch:
        samples = [self._sample_window(case, entry, random) for case, entry in self._sample_slices(random)]
        images, targets = (torch.from_numpy(np.stack(arrays)) for arrays in zip(*samples, strict=True))
        return Batch(images, targets[:, :2], torch.ones(len(images), 2, dtype=torch.bool), targets[:, 2:])

    def _sample_window(
        self, case: TrainingCase, entry: int, random: np.random.Generator
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return one window's image channels, and its two target channels followed by the ignore mask."""
        assert case.targets
        slices, targets = self._load_memmap(case.image), self._load_memmap(case.targets)
        is_present = targets[entry, :-1].max(axis=(1, 2)) > TARGET_SCALE // 2
        label_index = random.choice(
            np.flatnonzero(is_present if is_present.any() else case.label_mask[entry])
        )
        mask, grid = targets[entry, label_index] > TARGET_SCALE // 2, targets.shape[2:]
        size = round(SAMPLE_SCALE * WINDOW_PIXELS)
        adjacent = np.zeros((size, size), dtype=bool)
        if mask.any():
            lesion = _sample_lesion(mask, random)
            zoom_range = 0.8 if random.random() < UNFITTED_ZOOM_PROBABILITY else 0.15
            window = _perturb_window(Window.from_mask(grid, lesion), 0.07, zoom_range, SAMPLE_SCALE, random)
            if random.random() < PROPAGATION_PROBABILITY:
                next_entry = _sample_next_entry(case, entry, int(label_index), random)
                # Without a reviewed neighbour, a displaced copy of the lesion substitutes for it.
                source = _perturb_window(window, 0.02, 0.25, 1, random) if next_entry == entry else window
                adjacent, entry = source.extract_pixels(lesion, size) > 0.5, next_entry
        else:
            brightness = slices[case.slices[entry]].sum(axis=0, dtype=np.float32)
            window = Window.from_mask(grid, _sample_pixel(brightness >= np.median(brightness), random))
            window = _perturb_window(window, 0, 0.8, 2 * SAMPLE_SCALE, random)
        (inputs,) = gather_inputs(slices, case.slices[[entry]], case.case.spacing, self._plan)
        target, ignored = window.extract_pixels(targets[entry, [int(label_index), -1]], size)
        return window.extract_pixels(inputs, size), np.rint([target, adjacent, ignored]).astype(np.uint8)


def _sample_lesion(mask: Mask, random: np.random.Generator) -> Mask:
    if random.random() >= EQUAL_LESION_PROBABILITY:
        return select_components(mask, _sample_pixel(mask, random))
    components, count = label_components(mask)
    return np.asarray(components == 1 + random.integers(count))


def _sample_pixel(mask: Mask, random: np.random.Generator) -> Mask:
    """Return a mask of one random pixel of `mask`."""
    row, column = divmod(int(random.choice(np.flatnonzero(mask))), mask.shape[1])
    return create_pixel_mask(mask.shape, (row, column))


def _sample_next_entry(case: TrainingCase, entry: int, label_index: int, random: np.random.Generator) -> int:
    """Return the previous or next reviewed entry if it is adjacent or empty, and otherwise `entry`."""
    other = int(np.clip(entry + random.choice([-1, 1]), 0, len(case.slices) - 1))
    is_usable = abs(case.slices[other] - case.slices[entry]) == 1 or not case.has_foreground[other]
    return other if is_usable and case.label_mask[other, label_index] else entry


def _perturb_window(
    window: Window, shift: float, log_zoom_range: float, scale: float, random: np.random.Generator
) -> Window:
    """Move `window` by a deviation of `shift` sides, and zoom it randomly around `scale`."""
    row_shift, column_shift = random.normal(0, shift * window.side, 2)
    side = window.side * scale * np.exp(random.uniform(-log_zoom_range, log_zoom_range))
    return Window(window.grid, window.centre_row + row_shift, window.centre_column + column_shift, side)
