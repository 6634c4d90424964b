"""Inference with the click model, on label slices of the case's own grid."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import islice, takewhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from shared.core.errors import InvalidInputError
from shared.learning.config.cases import Case, Floats, Labels, Mask, Spacing
from shared.learning.config.context import RunContext
from shared.learning.config.device import CPU
from shared.learning.config.plan import Model
from shared.learning.data.cache import cache_slices, load_memmap
from shared.learning.data.preprocess import gather_inputs, prepare_image
from shared.learning.prompting.editing import (
    create_pixel_mask,
    find_click_change,
    iter_components,
    select_components,
    select_enclosed_components,
)
from shared.learning.prompting.network import encode_prompt, load_click_network, stack_tensors
from shared.learning.prompting.prompts import Box, Click, Prompt
from shared.learning.prompting.windows import Window, create_case_plan

INITIAL_WINDOW_SIDE = 20.0  # in pixels of the prepared slice, while the structure's size is unknown
MAX_ZOOM_STEPS = 7
ZOOM_TOLERANCE = 0.15  # change of side or position, relative to the side, at which zooming stops
ENSEMBLE_VIEWS = ((0.9, False), (1.0, True), (1.15, False), (1.3, True))  # (relative side, is mirrored)
MIN_CONTRAST = 0.5  # in standard deviations of the window
MIN_RELATIVE_CONTRAST = 0.5  # of a lesion's continuation, relative to the slice that it starts from
CONTRAST_BAND_SIZE = 9  # side of the dilation that gives a lesion's surroundings, in window pixels


@dataclass(frozen=True)
class PreparedImage:
    """A case's normalised slices at the click model's resolution."""

    slices: NDArray[Any]
    shape: tuple[int, ...]  # the case's (slices, rows, columns)
    spacing: Spacing


class ClickSegmenter:
    """Applies prompts to (rows, columns) label slices. No method modifies its arguments.

    Pixels in `protected` never change.
    """

    def __init__(self, click_model: Model) -> None:
        self._plan = click_model.plan
        # A GPU's latency exceeds the compute time of so small a network.
        self._network = load_click_network(click_model, CPU).eval().requires_grad_(False)

    def prepare_image(
        self, image: NDArray[Any], spacing: Spacing, channel_names: Sequence[str] = ()
    ) -> PreparedImage:
        """Normalise and resample a whole image. Callers should cache the result for each case."""
        plan = create_case_plan(self._plan, image.shape, spacing)
        return PreparedImage(prepare_image(image, spacing, plan, channel_names), image.shape[-3:], spacing)

    def prepare_case(self, case: Case, context: RunContext) -> PreparedImage:
        """Return what `prepare_image` does, through the slice cache."""
        plan = create_case_plan(self._plan, case.shape, case.spacing)
        return PreparedImage(load_memmap(cache_slices(case, plan, context)), case.shape, case.spacing)

    def apply_click(
        self,
        image: PreparedImage,
        slice_index: int,
        labels: Labels,
        label: int,
        clicks: Sequence[Click],
        protected: Mask | None = None,
    ) -> Labels:
        """Return `labels` after the last of `clicks`. The earlier clicks, for the same label, are context.

        A positive click only adds and a negative one only removes, in the region connected to it. Another
        label loses pixels only to a positive click on that label.
        """
        _validate_pixels(image, slice_index, [click.pixel for click in clicks])
        click, mask = clicks[-1], labels == label
        editable = np.ones_like(mask) if protected is None else ~protected
        if not editable[click.pixel] and mask[click.pixel] != click.is_positive:
            raise InvalidInputError(
                "This pixel was edited by hand, and clicks keep such edits. Use the brush."
            )
        editable &= mask | (labels == 0) | (labels == labels[click.pixel])
        # An earlier click that the mask contradicts was overridden by a later edit.
        earlier_clicks = [
            other
            for other in clicks[:-1]
            if mask[other.pixel] == other.is_positive and other.pixel != click.pixel
        ]
        for other in earlier_clicks:
            editable[other.pixel] = False
        prompt = Prompt(mask, [*earlier_clicks, click])
        window = self._fit_window(image, slice_index, prompt)
        probabilities = self._compute_probabilities(image, slice_index, prompt, window, ENSEMBLE_VIEWS)
        change = find_click_change(mask, probabilities, click, editable)
        return np.where(change, np.uint8(label if click.is_positive else 0), labels)

    def apply_box(
        self,
        image: PreparedImage,
        slice_index: int,
        labels: Labels,
        label: int,
        box: Box,
        protected: Mask | None = None,
    ) -> Labels:
        """Return `labels` with the structure in `box` in place of the lesions that lie mostly in it.

        Other labels keep their pixels.
        """
        _validate_pixels(image, slice_index, [(box.top, box.left), (box.bottom, box.right)])
        if box.top > box.bottom or box.left > box.right:
            raise InvalidInputError(f"A box needs top <= bottom and left <= right, not {box}.")
        box_mask = np.zeros(labels.shape, dtype=bool)
        box_mask[box.region] = True
        prompt = Prompt(np.zeros_like(box_mask), box_mask=box_mask)
        window = Window.from_mask(image.slices.shape[-2:], box_mask)
        probabilities = self._compute_probabilities(image, slice_index, prompt, window, ENSEMBLE_VIEWS)
        structure = box_mask & (probabilities >= min(0.5, float(probabilities[box.region].max()) / 2))
        replaced = select_enclosed_components(labels == label, box_mask)
        return _replace_lesion(labels, label, replaced, structure, protected)

    def propagate_lesion(
        self,
        image: PreparedImage,
        slice_index: int,
        labels: Labels,
        label: int,
        seed: tuple[int, int] | None = None,
        protected: Mask | None = None,
        fixed_slices: Collection[int] = (),
    ) -> dict[int, Labels]:
        """Carry a lesion from `slice_index` in both directions. Return the changed slices by index.

        `labels` and `protected` are (slices, rows, columns). The lesion is the component of `label` at the
        pixel `seed` or, without one, each component on the slice. A direction ends where the lesion
        does, or at one of `fixed_slices`. Where it ends, the existing contour is kept.
        """
        _validate_pixels(image, slice_index, [seed] if seed else [])
        remaining = labels[slice_index] == label
        if seed:
            remaining = select_components(remaining, create_pixel_mask(remaining.shape, seed))
        if not remaining.any():
            raise InvalidInputError(
                "There is no contour of this label to propagate. Contour the lesion first."
            )
        proposals: dict[int, Labels] = {}
        added: dict[int, Mask] = {}
        for lesion in iter_components(remaining):
            for indices in (range(slice_index - 1, -1, -1), range(slice_index + 1, len(labels))):
                open_indices = takewhile(lambda index: index not in fixed_slices, indices)
                for index, mask in self._track_lesion(
                    image, slice_index, lesion, open_indices, labels, label
                ):
                    added[index] = mask | added.get(index, False)
        for index, structure in added.items():
            # A draft component that is mostly elsewhere may include another lesion, so it is kept.
            replaced = select_enclosed_components(labels[index] == label, structure)
            proposals[index] = _replace_lesion(
                labels[index], label, replaced, structure, None if protected is None else protected[index]
            )
        return {index: proposal for index, proposal in proposals.items() if (proposal != labels[index]).any()}

    def _track_lesion(
        self,
        image: PreparedImage,
        start_index: int,
        lesion: Mask,
        indices: Iterable[int],
        labels: Labels,
        label: int,
    ) -> Iterator[tuple[int, Mask]]:
        """Yield the continuation of `lesion` on each of `indices`, until it fades or exceeds its diameter.

        The network alone rarely ends a lesion, and would continue through normal tissue.
        """
        diameter_mm = 2 * math.sqrt(lesion.sum() * image.spacing[1] * image.spacing[2] / math.pi)
        start_contrast, deviation = _measure_contrast(image, start_index, lesion)
        # A channel in which the lesion resembles its surroundings cannot show where it ends.
        start_contrast, mask = start_contrast * (np.abs(start_contrast) > MIN_CONTRAST * deviation), lesion
        for index in islice(indices, 1 + int(diameter_mm / image.spacing[0])):
            window = Window.from_mask(image.slices.shape[-2:], mask)
            prompt = Prompt(labels[index] == label, adjacent_mask=mask)
            probabilities = self._compute_probabilities(image, index, prompt, window, ENSEMBLE_VIEWS)
            mask = select_components(probabilities > 0.5, mask)
            if not mask.any():
                return
            contrast, _ = _measure_contrast(image, index, mask)
            if contrast @ start_contrast < MIN_RELATIVE_CONTRAST * start_contrast @ start_contrast:
                return
            yield index, mask

    def _fit_window(self, image: PreparedImage, slice_index: int, prompt: Prompt) -> Window:
        """Zoom until the window fits the last click's lesion, both as it is and as it is predicted."""
        grid, clicked = image.slices.shape[-2:], create_pixel_mask(prompt.mask.shape, prompt.clicks[-1].pixel)
        window = Window.from_mask(grid, select_components(prompt.mask | clicked, clicked))
        if not (prompt.mask & clicked).any():
            window = replace(window, side=INITIAL_WINDOW_SIDE)
        for _ in range(MAX_ZOOM_STEPS):
            predicted = self._compute_probabilities(image, slice_index, prompt, window, [(1.0, False)]) > 0.5
            previous = window
            window = Window.from_mask(grid, select_components(prompt.mask | predicted | clicked, clicked))
            change = np.subtract(astuple(window)[1:], astuple(previous)[1:])
            if np.abs(change).max() < ZOOM_TOLERANCE * window.side:
                break
        return window

    @torch.inference_mode()
    def _compute_probabilities(
        self,
        image: PreparedImage,
        slice_index: int,
        prompt: Prompt,
        window: Window,
        views: Sequence[tuple[float, bool]],
    ) -> Floats:
        """Return the structure's mean probability in `views` on the case's grid, which is 0 outside them."""
        (pixels,) = gather_inputs(image.slices, np.array([slice_index]), image.spacing, self._plan)
        windows = [replace(window, side=window.side * zoom) for zoom, _ in views]
        is_mirrored = torch.tensor([is_mirrored for _, is_mirrored in views]).view(-1, 1, 1, 1)

        def mirror_views(batch: torch.Tensor) -> torch.Tensor:
            return torch.where(is_mirrored, batch.flip(-1), batch)

        logits = self._network(
            mirror_views(stack_tensors([view.extract_pixels(pixels) for view in windows], CPU)),
            mirror_views(stack_tensors([encode_prompt(prompt, view) for view in windows], CPU)),
        )
        outputs = mirror_views(logits).sigmoid()[:, 0].numpy()
        return np.asarray(
            sum(
                view.paste_pixels(output, image.shape[1:])
                for view, output in zip(windows, outputs, strict=True)
            )
            / len(windows)
        )


def _measure_contrast(image: PreparedImage, slice_index: int, mask: Mask) -> tuple[Floats, Floats]:
    """Return each channel's mean in `mask` less that of a band around it, and its deviation in the window."""
    window = Window.from_mask(image.slices.shape[-2:], mask)
    pixels, inside = window.extract_pixels(image.slices[slice_index]), window.extract_pixels(mask)
    band = ndimage.maximum_filter(inside, CONTRAST_BAND_SIZE) - inside
    return np.tensordot(pixels, inside / inside.sum() - band / band.sum()), pixels.std(axis=(1, 2))


def _replace_lesion(labels: Labels, label: int, old: Mask, new: Mask, protected: Mask | None) -> Labels:
    """Return `labels` with `old` cleared and `label` set on `new`, except on other labels and `protected`."""
    result = np.where(old, np.uint8(0), labels)
    result[new & (result == 0)] = label
    return result if protected is None else np.where(protected, labels, result)


def _validate_pixels(image: PreparedImage, slice_index: int, pixels: Sequence[tuple[int, int]]) -> None:
    slice_count, row_count, column_count = image.shape
    if not 0 <= slice_index < slice_count:
        raise InvalidInputError(f"The slice index must be from 0 to {slice_count - 1}, not {slice_index}.")
    for row, column in pixels:
        if not (0 <= row < row_count and 0 <= column < column_count):
            raise InvalidInputError(
                f"Row {row}, column {column} is outside the slice of {row_count} x {column_count} pixels."
            )
