"""UPL: self-training of four decoders on the pixels where their rotated predictions agree."""

import math
from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from shared.learning.adaptation.unsupervised_training import train_unsupervised
from shared.learning.config.cases import Case, Labels
from shared.learning.config.context import RunContext
from shared.learning.config.plan import Model
from shared.learning.data.cache import cache_slices, load_memmap
from shared.learning.data.sampler import Batch
from shared.learning.inference.segmenter import Segmenter, resample_to_labels
from shared.learning.networks.base import SegmentationNetwork
from shared.learning.training.loop import TrainingStage

DECODER_COUNT = 4  # decoder k sees the input rotated by k quarter turns
DECODER_COPIES = "decoder_copies"
DROPOUT_RATE = 0.5
BINARY_THRESHOLD, MULTI_LABEL_THRESHOLD = 0.9, 0.95
SMOOTHING = 1e-4
IMAGE_AXES = (-2, -1)
STAGE = TrainingStage("UPL", 0x5B1C77E4)


def adapt_with_upl(source: Model, cases: Sequence[Case], context: RunContext) -> list[Model]:
    """Return DECODER_COUNT models that share one encoder. Predict with `predict_with_ensemble`."""
    tuned = train_unsupervised(
        source, cases, _compute_loss, context, STAGE, learning_rate=1e-5, epochs=10, prepare=_copy_decoders
    ).weights
    return [
        Model(
            source.plan,
            {name: tuned.get(f"{DECODER_COPIES}.{index}.{name}", tuned[name]) for name in source.weights},
        )
        for index in range(DECODER_COUNT)
    ]


def predict_with_ensemble(segmenters: Sequence[Segmenter], context: RunContext, case: Case) -> Labels:
    """Segment `case` with the mean of `segmenters`, of which the kth sees k quarter turns."""
    slices = load_memmap(cache_slices(case, segmenters[0].plan, context))
    raw = np.zeros((), dtype=np.float32)
    for turn_count, segmenter in enumerate(segmenters):
        probabilities = segmenter.compute_raw_probabilities(
            np.rot90(slices, turn_count, IMAGE_AXES).copy(), case.spacing, context.send_heartbeat
        )
        raw = raw + np.rot90(probabilities, -turn_count, IMAGE_AXES) / len(segmenters)
    processed = segmenters[0].apply_postprocessing(slices, raw, case.spacing, context.send_heartbeat)
    return resample_to_labels(processed, case.shape)


def compute_reliable_masks(probabilities: Tensor) -> Tensor:
    """Return the largest confident component of each sample and class, in the shape of `probabilities`."""
    threshold = BINARY_THRESHOLD if probabilities.shape[1] == 2 else MULTI_LABEL_THRESHOLD
    masks = np.ascontiguousarray((probabilities > threshold).cpu().numpy())
    for mask in masks.reshape(-1, *masks.shape[2:]):
        components, component_count = ndimage.label(mask)
        if component_count > 1:
            mask &= components == np.bincount(components[mask]).argmax()
    return torch.from_numpy(masks).to(probabilities)


def compute_reliable_dice_loss(predictions: Tensor, masks: Tensor) -> Tensor:
    """Return the mean Dice loss of (decoders, samples, classes, rows, columns) inside `masks`."""
    masked, axes = predictions * masks, (-4, -2, -1)
    size = masks.sum(dim=axes) + masked.square().sum(dim=axes)
    return (1 - (2 * masked.sum(dim=axes) + SMOOTHING) / (size + SMOOTHING)).mean()


def _compute_loss(network: SegmentationNetwork, batch: Batch) -> Tensor:
    with torch.no_grad():
        masks = compute_reliable_masks(_run_decoders(network, batch.images).mean(dim=0))
    predictions = _run_decoders(network, batch.images)
    entropy_bits: Tensor = torch.special.entr(predictions.mean(dim=0).clamp(min=1e-10)).mean() / math.log(2)
    return compute_reliable_dice_loss(predictions, masks) + entropy_bits


def _run_decoders(network: SegmentationNetwork, images: Tensor) -> Tensor:
    """Return (decoders, samples, classes, rows, columns) probabilities, rotated back to `images`."""
    predictions = []
    for turn_count, decoder in enumerate(network.get_submodule(DECODER_COPIES).children()):
        logits = functional_call(
            network, decoder.state_dict(keep_vars=True), images.rot90(turn_count, IMAGE_AXES)
        )
        predictions.append(logits.float().softmax(dim=1).rot90(-turn_count, IMAGE_AXES))
    return torch.stack(predictions)


def _copy_decoders(network: SegmentationNetwork) -> None:
    """Register trainable copies of the decoder and head, and add dropout after the deepest decoder block."""
    decoder = nn.ModuleDict({"decoder": network.decoder, "head": network.head})
    network.add_module(DECODER_COPIES, nn.ModuleList(deepcopy(decoder) for _ in range(DECODER_COUNT)))
    network.decoder[0].register_forward_hook(
        lambda _module, _inputs, features: functional.dropout(features, DROPOUT_RATE)
    )
