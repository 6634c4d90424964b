"""Estimates of a prediction's quality that need no annotation and nothing but the model's weights."""

import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from shared.learning.config.cases import Floats, Spacing
from shared.learning.config.plan import Model
from shared.learning.data.lesions import find_bounding_box
from shared.learning.data.preprocess import gather_inputs
from shared.learning.networks.registry import load_network

MIN_PROBABILITY = 0.1  # lower probabilities are ignored, since their sum grows with the field of view
SAMPLE_QUANTILES = (0.2, 0.4, 0.6, 0.8)  # of the image's cumulative intensity along the slice axis


def estimate_stability(raw: Floats, processed: Floats) -> list[float]:
    """Return each label's soft Dice between its contour and the network's probabilities, from 0 to 1.

    Both arguments are (slices, classes, rows, columns). `raw` is averaged over the mirrored pass, so the
    value falls with that pass's disagreement and with uncertain voxels. Only the contour's own slices count,
    because false responses elsewhere, which post-processing removes, say little about the contour.
    """
    box = find_bounding_box((raw[:, 0] < 1 - MIN_PROBABILITY) | (processed[:, 0] < 0.5))
    raw, processed = (probabilities.swapaxes(0, 1)[:, *box] for probabilities in (raw, processed))
    foreground = processed[0] < 0.5
    label_indices = np.zeros(foreground.shape, dtype=np.uint8)
    for index, mask in enumerate(foreground):  # argmax copies its input, so it gets one slice at a time
        label_indices[index, mask] = processed[1:, index, mask].argmax(axis=0)
    stabilities = []
    for label_index, label_probabilities in enumerate(raw[1:]):
        label_mask = foreground & (label_indices == label_index)
        has_contour = label_mask.any(axis=(1, 2))
        contour, probabilities = label_mask[has_contour], label_probabilities[has_contour]
        total = np.count_nonzero(contour) + probabilities[(probabilities > MIN_PROBABILITY) | contour].sum()
        stabilities.append(float(2 * probabilities[contour].sum() / total) if total else 1.0)
    return stabilities


class FeatureDistanceMeter:
    """Compares an image's encoder features with the training statistics in the BatchNorm layers."""

    def __init__(self, model: Model) -> None:
        self._plan = model.plan
        self._network = load_network(model, torch.device("cpu")).eval()
        self._layer_distances: list[float] = []
        self._lock = threading.Lock()
        for module in self._network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.register_forward_pre_hook(self._record_layer_distance)

    @torch.inference_mode()
    def measure_distance(self, slices: NDArray[Any], spacing: Spacing) -> float:
        """Return the distance of preprocessed (slices, channels, rows, columns) from the training data.

        A layer's distance is the standard deviation, over its channels, of the log ratio between a channel's
        standard deviation here and in training. It ignores a common gain. The result is the layers' mean.
        """
        crops = self._sample_crops(slices, spacing)
        with self._lock:
            self._layer_distances.clear()
            self._network.encode_levels(self._network.adjust_contrast(crops))
            return float(np.mean(self._layer_distances))

    def _sample_crops(self, slices: NDArray[Any], spacing: Spacing) -> Tensor:
        """Return a training-sized crop, around the centre of mass, of one slice per SAMPLE_QUANTILES."""
        step = max(1, slices.shape[-1] // 16)
        profile = np.maximum(slices[..., ::step, ::step], 0).sum(axis=(1, 2, 3), dtype=np.float64).cumsum()
        indices = profile.searchsorted(profile[-1] * np.array(SAMPLE_QUANTILES))
        images = torch.from_numpy(gather_inputs(slices, np.unique(indices), spacing, self._plan)).float()
        mass, side = images.clamp(min=0).sum(dim=(0, 1)) + 1e-6, self._plan.crop
        top, left = (_find_crop_start(mass.sum(dim=other_axis), side) for other_axis in (1, 0))
        crops = images[..., top : top + side, left : left + side]
        crops = functional.pad(crops, (0, side - crops.shape[-1], 0, side - crops.shape[-2]))
        return crops.contiguous(memory_format=torch.channels_last)

    def _record_layer_distance(self, norm: nn.BatchNorm2d, inputs: tuple[Tensor, ...]) -> None:
        assert norm.running_var is not None
        ratios = (inputs[0].var(dim=(0, 2, 3)) + norm.eps) / (norm.running_var + norm.eps)
        self._layer_distances.append(float(ratios.log().std()) / 2)


def _find_crop_start(mass: Tensor, side: int) -> int:
    """Return the start of a range of `side` indices that is centred on `mass` and lies within it."""
    centre = float((mass * torch.arange(len(mass))).sum() / mass.sum())
    return max(0, min(round(centre - side / 2), len(mass) - side))
