"""HEAL's four steps, as a correction that is applied to each of a model's predictions."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shared.learning.config.cases import Floats, Labels
from shared.learning.config.context import HeartbeatCallback
from shared.learning.config.options import GENERATOR_STEPS, DevicePreference, HealStep
from shared.learning.config.plan import Model
from shared.learning.heal.filters import apply_entropy_filter, apply_nig_filter
from shared.learning.heal.fusion import fuse_predictions
from shared.learning.heal.plan import Generator, require_heal_extra
from shared.learning.inference.segmenter import decode_labels

if TYPE_CHECKING:
    from shared.learning.heal.diffusion import DiffusionSampler

CONTEXT_SLICES = 2  # generated beyond each end of the tumour, for the segmenter's context channels


def attach_heal_postprocessor(
    model: Model,
    steps: Collection[HealStep],
    generator: Generator | None,
    device: DevicePreference,
    regions: Sequence[Sequence[int]] = (),
) -> Model:
    """Return `model` with HEAL as its correction. Without `generator`, only the filter steps run.

    `regions` are the class indices of each region, if the labels are nested.
    """
    sampler = None
    if generator and not GENERATOR_STEPS.isdisjoint(steps):
        require_heal_extra()
        from shared.learning.heal.diffusion import DiffusionSampler

        sampler = DiffusionSampler(generator, model.plan, device)
    return replace(model, correction=HealPostprocessor(frozenset(steps), sampler, regions))


@dataclass(frozen=True)
class HealPostprocessor:
    steps: frozenset[HealStep]
    sampler: "DiffusionSampler | None"
    regions: Sequence[Sequence[int]]

    def __call__(
        self,
        slices: NDArray[Any],
        raw: Floats,
        processed: Floats,
        segment: Callable[[NDArray[Any]], Floats],
        heartbeat: HeartbeatCallback,
    ) -> Floats:
        predicted, class_count = decode_labels(processed), processed.shape[1]
        labels = predicted
        if "entropy" in self.steps:
            # Smoothing across slices would make a certain network look uncertain at each lesion's ends.
            labels = apply_entropy_filter(predicted * (predicted == decode_labels(raw)), raw, self.regions)
        if "nig" in self.steps:
            labels = apply_nig_filter(predicted, labels)
        if self.sampler and len(positive_indices := np.flatnonzero(labels.any(axis=(1, 2)))):
            slice_range = slice(
                max(positive_indices[0] - CONTEXT_SLICES, 0), positive_indices[-1] + 1 + CONTEXT_SLICES
            )
            sample_probabilities = segment(
                self._generate_sample(
                    self.sampler, slices[slice_range], labels[slice_range], class_count, heartbeat
                )
            )
            labels[slice_range] = (
                fuse_predictions(labels[slice_range], sample_probabilities)
                if "fusion" in self.steps
                else decode_labels(sample_probabilities)
            )
        return _encode_one_hot(labels, class_count)

    def _generate_sample(
        self,
        sampler: "DiffusionSampler",
        slices: NDArray[Any],
        labels: Labels,
        class_count: int,
        heartbeat: HeartbeatCallback,
    ) -> Floats:
        """Return the selected sample. Seeds are fixed so that predictions are deterministic."""
        from shared.learning.heal.edges import select_sample_by_edges

        masks = _encode_one_hot(labels, class_count)[:, 1:]
        samples = (
            sampler.generate_images(slices, masks, seed, heartbeat) for seed in range(sampler.sample_count)
        )
        return select_sample_by_edges(samples, labels) if "selection" in self.steps else next(samples)


def _encode_one_hot(labels: Labels, class_count: int) -> Floats:
    return np.stack([labels == label for label in range(class_count)], axis=1).astype(np.float32)
