"""Segmentation of the whole field of view, resampled to the case's grid."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shared.learning.config.cases import Case, Floats, Indices, Labels, Spacing
from shared.learning.config.context import HeartbeatCallback, RunContext, ignore_progress
from shared.learning.config.device import CPU, get_compute_dtype, select_device
from shared.learning.config.options import DevicePreference
from shared.learning.config.plan import STRIDE, Model
from shared.learning.data.cache import cache_slices, load_memmap
from shared.learning.data.lesions import (
    compute_min_voxel_count,
    count_voxels,
    find_bounding_box,
    label_components,
)
from shared.learning.data.preprocess import gather_inputs, prepare_image
from shared.learning.inference.postprocessing import (
    find_removed_components,
    postprocess_probabilities,
    set_background,
)
from shared.learning.inference.quality_signals import FeatureDistanceMeter, estimate_stability
from shared.learning.inference.sparse_volume import allocate_zeros, store_probabilities
from shared.learning.inference.windows import Window, find_window
from shared.learning.networks.base import fold_batch_norm
from shared.learning.networks.registry import load_network

# On a CPU, small batches keep the features in the processor's cache.
PIXELS_PER_BATCH = {"cpu": 4 * 256 * 256, "cuda": 64 * 256 * 256}
CLASSES_PER_BATCH = 8  # with more classes, batches shrink so that the logits use no more memory
TTA_THRESHOLD = 0.3  # minimum peak foreground probability for a slice to get the mirrored pass
MAX_AIR_INTENSITY = 0.15  # relative to median tissue; low, because tissue far from a coil is dim
WINDOW_MARGIN_PIXELS = 16  # with less, the network missed faint lesions

MIN_CANDIDATE_ML = 0.03


@dataclass(frozen=True)
class SegmentationResult:
    """Two disjoint stacks of label values on the case's grid, and the signals of the quality flags."""

    labels: Labels
    candidate_labels: Labels  # components of at least MIN_CANDIDATE_ML that post-processing removed
    stabilities: list[float]  # one per label
    feature_distance: float


class Segmenter:
    def __init__(self, model: Model, device: DevicePreference = "auto") -> None:
        self._model, self.plan, self._correction = model, model.plan, model.correction
        self._device = select_device(device)
        self._dtype = get_compute_dtype(self._device)
        self._network = fold_batch_norm(load_network(model, self._device)).to(self._dtype)

    @cached_property
    def _distance_meter(self) -> FeatureDistanceMeter:
        return FeatureDistanceMeter(self._model)

    def predict_labels(
        self,
        image: NDArray[Any],
        spacing: Spacing,
        heartbeat: HeartbeatCallback = ignore_progress,
        channel_names: Sequence[str] = (),
    ) -> Labels:
        """Return (slices, rows, columns) labels for `image`. The arguments are as in `prepare_image`."""
        probabilities = self.compute_probabilities(
            prepare_image(image, spacing, self.plan, channel_names, self._device), spacing, heartbeat
        )
        return resample_to_labels(probabilities, image.shape[-3:], self._device)

    def predict_with_candidates(
        self,
        image: NDArray[Any],
        spacing: Spacing,
        heartbeat: HeartbeatCallback = ignore_progress,
        channel_names: Sequence[str] = (),
    ) -> SegmentationResult:
        """Segment an image as `predict_labels` does, and also return its candidates and quality signals."""
        slices = prepare_image(image, spacing, self.plan, channel_names, self._device)
        raw = self.compute_raw_probabilities(slices, spacing, heartbeat)
        processed = self.apply_postprocessing(slices, raw, spacing, heartbeat)
        labels = resample_to_labels(processed, image.shape[-3:], self._device)
        stabilities = estimate_stability(raw, processed)
        set_background(raw, (raw[:, 0] < 0.5) & ~find_removed_components(raw, processed))
        candidate_labels = resample_to_labels(raw, image.shape[-3:], self._device)
        cropped = candidate_labels[box := find_bounding_box(candidate_labels > 0)]
        cropped[labels[box] > 0] = 0
        components, count = label_components(cropped > 0)
        voxel_counts = count_voxels(components, count, cropped > 0)
        cropped[(voxel_counts < compute_min_voxel_count(MIN_CANDIDATE_ML, spacing))[components]] = 0
        feature_distance = self._distance_meter.measure_distance(slices, spacing)
        return SegmentationResult(labels, candidate_labels, stabilities, feature_distance)

    def predict_case(self, case: Case, context: RunContext) -> Labels:
        """Segment `case` from the slice cache, and return labels on its grid."""
        return resample_to_labels(self.compute_case_probabilities(case, context), case.shape, self._device)

    def compute_case_probabilities(self, case: Case, context: RunContext) -> Floats:
        """Return the post-processed (slices, classes, rows, columns) of `case`, on the plan's grid."""
        return self.compute_probabilities(
            load_memmap(cache_slices(case, self.plan, context)), case.spacing, context.send_heartbeat
        )

    def compute_probabilities(
        self, slices: NDArray[Any], spacing: Spacing, heartbeat: HeartbeatCallback = ignore_progress
    ) -> Floats:
        """Return the post-processed (slices, classes, rows, columns) for preprocessed `slices`."""
        raw = self.compute_raw_probabilities(slices, spacing, heartbeat)
        return self.apply_postprocessing(slices, raw, spacing, heartbeat)

    def apply_postprocessing(
        self, slices: NDArray[Any], raw: Floats, spacing: Spacing, heartbeat: HeartbeatCallback
    ) -> Floats:
        """Apply the plan's rules, then the model's correction, to the `raw` probabilities of `slices`."""

        def apply_rules(probabilities: Floats) -> Floats:
            if not self.plan.refine:
                return probabilities
            return postprocess_probabilities(probabilities, spacing, self.plan.postprocessing_rules)

        def segment_slices(other_slices: NDArray[Any]) -> Floats:
            return apply_rules(self.compute_raw_probabilities(other_slices, spacing, heartbeat))

        processed = apply_rules(raw)
        return (
            self._correction(slices, raw, processed, segment_slices, heartbeat)
            if self._correction
            else processed
        )

    @torch.inference_mode()
    def compute_raw_probabilities(
        self, slices: NDArray[Any], spacing: Spacing, heartbeat: HeartbeatCallback = ignore_progress
    ) -> Floats:
        """Return the network's (slices, classes, rows, columns), with flip averaging if `plan.mirror`."""
        result = allocate_zeros((len(slices), self.plan.classes, *slices.shape[2:]))
        result[:, 0] = 1
        for indices, images in self.iter_batches(slices, spacing):
            rows, columns = self._find_tissue_window(images)
            probabilities = self._forward_with_mirror(images[..., rows, columns])
            window = result[indices[0] : indices[-1] + 1, :, rows, columns]
            window[:, 0] = 0
            store_probabilities(window, probabilities.cpu().numpy())
            heartbeat()
        return result

    def _forward_with_mirror(self, images: Tensor) -> Tensor:
        """Return the probabilities of one batch, averaged with the mirrored pass around its foreground."""
        _, probabilities = self.forward(images)
        foreground = probabilities[:, 0] < 1 - TTA_THRESHOLD
        if self.plan.mirror and (is_selected := foreground.flatten(1).any(dim=1)).any():
            rows, columns = self._find_window(foreground)
            window = probabilities[..., rows, columns]
            mirrored = self.forward(images[..., rows, columns][is_selected].flip(-1))[1].flip(-1)
            window[is_selected] = (window[is_selected] + mirrored) / 2
        return probabilities

    def _find_tissue_window(self, images: Tensor) -> Window:
        if self.plan.intensity != "tissue":  # only this normalisation has a known value for air
            return slice(None), slice(None)
        return self._find_window(images.amax(dim=1) > MAX_AIR_INTENSITY)

    def _find_window(self, masks: Tensor) -> Window:
        """Return a window around `masks` with at least the context of a training crop."""
        if masks.is_cuda:  # cuDNN plans each new shape separately
            return slice(None), slice(None)
        return find_window(masks.numpy().any(axis=0), WINDOW_MARGIN_PIXELS, self.plan.crop)

    def iter_batches(self, slices: NDArray[Any], spacing: Spacing) -> Iterator[tuple[Indices, Tensor]]:
        """Yield each batch's slice indices and its (samples, channels, rows, columns) network input."""
        pixel_count = PIXELS_PER_BATCH[self._device.type] // math.ceil(self.plan.classes / CLASSES_PER_BATCH)
        batch_size = max(1, pixel_count // slices[0, 0].size)
        for start in range(0, len(slices), batch_size):
            indices = np.arange(start, min(start + batch_size, len(slices)))
            inputs = gather_inputs(slices, indices, spacing, self.plan)
            yield indices, torch.from_numpy(inputs).to(self._device, self._dtype)

    @torch.inference_mode()
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last feature map and the class probabilities for one batch."""
        count, _, rows, columns = images.shape
        # Pad GPU batches to a power of two, because cuDNN plans each new shape separately.
        padding_count = (1 << (count - 1).bit_length()) - count if images.is_cuda else 0
        padded = functional.pad(images, (0, -columns % STRIDE, 0, -rows % STRIDE, 0, 0, 0, padding_count))
        features = self._network.extract_features(padded.contiguous(memory_format=torch.channels_last))
        logits = self._network.head(features)[:count, :, :rows, :columns]
        probabilities = logits.to(torch.float32, memory_format=torch.contiguous_format).softmax(dim=1)
        return features[:count, :, :rows, :columns], probabilities


def resample_to_labels(probabilities: Floats, shape: tuple[int, ...], device: torch.device = CPU) -> Labels:
    """Return labels of `shape`. Probabilities are resampled before decoding, to keep contours smooth."""
    labels = np.zeros(shape, dtype=np.uint8)
    for index in np.flatnonzero(probabilities[:, 0].min(axis=(1, 2)) < 0.5):
        coarse = probabilities[index]
        classes = np.union1d([0], np.flatnonzero(coarse.any(axis=(1, 2)))).astype(np.uint8)
        present = torch.from_numpy(coarse[classes]).to(device)
        fine = functional.interpolate(present[None], shape[1:], mode="bilinear")[0].cpu().numpy()
        decoded = _decode_class_axis(fine)
        labels[index] = decoded if len(classes) == len(coarse) else classes[decoded]
    return labels


def _decode_class_axis(probabilities: Floats) -> Labels:
    """Decode (classes, ...) probabilities into labels.

    Foreground is thresholded before the argmax over labels, so that ambiguity between labels leaves no holes.
    """
    foreground = probabilities[0] < 0.5
    labels: Labels = foreground.astype(np.uint8)
    if len(probabilities) > 2:
        labels[foreground] = probabilities[1:, foreground].argmax(axis=0) + 1
    return labels


def decode_labels(probabilities: Floats) -> Labels:
    """Decode (slices, classes, rows, columns) probabilities into (slices, rows, columns) labels."""
    return _decode_class_axis(probabilities.swapaxes(0, 1))
