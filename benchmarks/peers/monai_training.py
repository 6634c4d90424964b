"""The baseline: MONAI's 2D U-Net with sfada's channel widths, configured by MONAI's fast-training guide.

It uses cached preprocessing, a thread loader, no metadata tracking, mixed precision, DiceCE and Novograd,
plus sfada's main optimisations: 2 mm pixels, small crops and the channels-last memory format.
The arguments are the source and target data set directories, and the steps between evaluations.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from monai import transforms
from monai.data import CacheDataset, ThreadDataLoader, set_track_meta
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.optimizers import Novograd
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from benchmarks.arrays import load_cohort
from benchmarks.peers.process import serve_requests
from shared.learning.config.cases import Case
from shared.learning.config.device import get_compute_dtype
from shared.learning.evaluation.metrics import compute_dice
from shared.learning.networks.unet import WIDTHS

PIXEL_MM, CROP_SIZE, BATCH_SIZE = 2.0, 96, 8
LEARNING_RATE = 2e-3
SPATIAL_KEYS = ("image", "label")


def create_monai_network() -> UNet:
    network = UNet(2, 1, 2, WIDTHS, (2, 2, 2, 2), num_res_units=2, norm="batch")
    return network.to(memory_format=torch.channels_last)


def enable_mixed_precision() -> AbstractContextManager:
    dtype = get_compute_dtype(torch.device("cpu"))
    return torch.autocast("cpu", dtype, enabled=dtype != torch.float32)


def iter_training_curve(
    train_cases: list[Case], test_cases: list[Case], interval_steps: int
) -> Iterator[tuple[float, float]]:
    """Train indefinitely, and yield (training seconds, Dice) periodically. Evaluation time is excluded."""
    torch.manual_seed(0)
    set_track_meta(False)
    start_time, network = time.perf_counter(), create_monai_network()
    optimiser = Novograd(network.parameters(), LEARNING_RATE)
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, squared_pred=True, batch=True)
    try:
        for step, batch in enumerate(_iter_batches(train_cases, interval_steps), 1):
            with enable_mixed_precision():
                logits = network(batch["image"].contiguous(memory_format=torch.channels_last))
            optimiser.zero_grad()
            loss(logits.float().contiguous(), batch["label"]).backward()
            optimiser.step()
            if step % interval_steps == 0:
                elapsed_seconds = time.perf_counter() - start_time
                yield elapsed_seconds, _evaluate_network(network.eval(), test_cases)
                network.train()
                start_time = time.perf_counter() - elapsed_seconds
    finally:
        set_track_meta(True)


def _preprocess_slices(case: Case) -> Tensor:
    image = transforms.NormalizeIntensity(nonzero=True)(case.load_image()[None].astype(np.float32))
    zoom = [spacing / PIXEL_MM for spacing in case.spacing[1:]]
    return functional.interpolate(torch.as_tensor(image), scale_factor=zoom, mode="area").transpose(0, 1)


def _iter_batches(cases: list[Case], interval_steps: int) -> Iterator[dict]:
    slices = []
    for case in cases:
        images = _preprocess_slices(case)
        labels = functional.interpolate(torch.tensor(case.load_labels()[:, None]), images.shape[2:]).float()
        slices += [{"image": image, "label": label} for image, label in zip(images, labels, strict=True)]
    has_tumour = torch.tensor([bool(sample["label"].any()) for sample in slices])
    weights = torch.where(has_tumour, 0.6 / has_tumour.sum(), 0.4 / (~has_tumour).sum())
    augmentation = transforms.Compose(
        [
            transforms.SpatialPadd(SPATIAL_KEYS, (CROP_SIZE, CROP_SIZE)),
            transforms.RandSpatialCropd(SPATIAL_KEYS, (CROP_SIZE, CROP_SIZE)),
            transforms.RandFlipd(SPATIAL_KEYS, prob=0.5, spatial_axis=1),
            transforms.RandRotated(
                SPATIAL_KEYS, range_x=0.35, prob=0.3, mode=("bilinear", "nearest"), dtype=None
            ),
            transforms.RandScaleIntensityd("image", 0.2, prob=0.5),
            transforms.RandShiftIntensityd("image", 0.2, prob=0.5),
        ]
    ).set_random_state(0)
    dataset = CacheDataset(slices, augmentation, copy_cache=False, progress=False)
    sampler = torch.utils.data.WeightedRandomSampler(weights, interval_steps * BATCH_SIZE)
    while True:
        yield from ThreadDataLoader(dataset, batch_size=BATCH_SIZE, sampler=sampler)


@torch.no_grad()
def _evaluate_network(network: UNet, cases: list[Case]) -> float:
    """Return the higher mean Dice: of the raw masks, or of each mask's largest connected component."""
    scores = []
    for case in cases:
        images = _preprocess_slices(case)
        rows, columns = images.shape[2:]
        with enable_mixed_precision():
            logits = network(functional.pad(images, (0, -columns % 16, 0, -rows % 16))).float()
        margin = (logits[:, 1] - logits[:, 0])[None, :, :rows, :columns]
        mask = (functional.interpolate(margin, case.shape[1:], mode="bilinear")[0] > 0).numpy()
        components, _ = ndimage.label(mask)
        largest_component = mask & (components == np.bincount(components[mask], minlength=1).argmax())
        scores.append(
            [compute_dice(prediction, case.load_labels() > 0) for prediction in (mask, largest_component)]
        )
    return max(map(fmean, zip(*scores, strict=True)))


if __name__ == "__main__":
    source, target = (load_cohort(Path(directory)) for directory in sys.argv[1:3])
    curve = iter_training_curve(source.train, target.train + target.test, int(sys.argv[3]))
    serve_requests(lambda: next(curve))
