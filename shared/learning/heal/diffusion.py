"""The mask-conditioned diffusion model: its training loss and its sampler."""

from typing import Any

import numpy as np
import torch
from diffusers.schedulers.scheduling_ddim import DDIMScheduler
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from shared.learning.config.cases import Floats, Mask
from shared.learning.config.context import HeartbeatCallback
from shared.learning.config.device import get_compute_dtype, select_device
from shared.learning.config.options import DevicePreference
from shared.learning.config.plan import STRIDE, Plan
from shared.learning.data.intensity_augmentation import AIR_THRESHOLD, get_centre_slices
from shared.learning.data.sampler import Batch
from shared.learning.heal.denoiser import Denoiser, load_denoiser
from shared.learning.heal.plan import NOISE_LEVELS, Generator
from shared.learning.inference.segmenter import PIXELS_PER_BATCH

INTENSITY_GAIN = 3.0  # scales tissue contrast to approximately the noise amplitude
IN_PLANE_STRUCTURE = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))


def compute_body_mask(slices: NDArray[Any], plan: Plan) -> Mask:
    """Return the hole-filled (slices, rows, columns) tissue mask of prepared `slices`.

    The mask is independent of the scanner's contrast.
    """
    air = slices.max(axis=1) <= (0 if plan.intensity == "z-score" else AIR_THRESHOLD)
    regions, _ = ndimage.label(
        np.pad(air, ((0, 0), (1, 1), (1, 1)), constant_values=True), IN_PLANE_STRUCTURE
    )
    return np.asarray(regions[:, 1:-1, 1:-1] != regions[:, :1, :1])


def _create_scheduler() -> Any:
    # The last noise level has no signal, so few-step sampling needs velocity prediction.
    return DDIMScheduler(
        NOISE_LEVELS,
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
    )


class DenoisingLoss:
    """L1 loss on the velocity. Noise levels are stratified within a batch to stabilise BatchNorm."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._scheduler = plan, _create_scheduler()

    def __call__(self, network: Denoiser, batch: Batch) -> Tensor:
        images, targets = get_centre_slices(batch.images, self._plan.image_channel_count), batch.targets
        count, device = len(images), images.device
        if self._plan.mirror:
            flipped = torch.rand(count, 1, 1, 1, device=device) < 0.5
            images, targets = (torch.where(flipped, tensor.flip(-1), tensor) for tensor in (images, targets))
        body_mask = torch.from_numpy(compute_body_mask(images.cpu().numpy(), self._plan)).to(images)[:, None]
        clean, noise = INTENSITY_GAIN * (images - body_mask), torch.randn_like(images)
        quantiles = (torch.randperm(count, device=device) + torch.rand(count, device=device)) / count
        levels = (quantiles * NOISE_LEVELS).long().clamp(max=NOISE_LEVELS - 1)
        noisy = self._scheduler.add_noise(clean, noise, levels)
        velocity = network(noisy, torch.cat([body_mask, targets], dim=1), levels)
        return functional.l1_loss(velocity, self._scheduler.get_velocity(clean, noise, levels))


class DiffusionSampler:
    """DDIM sampler for a trained generator."""

    def __init__(self, generator: Generator, plan: Plan, device: DevicePreference) -> None:
        self.sample_count, self._plan, self._device = generator.plan.samples, plan, select_device(device)
        self._network = load_denoiser(generator, plan, self._device).eval()
        self._scheduler = _create_scheduler()
        self._scheduler.set_timesteps(generator.plan.sampling_steps)

    def generate_images(
        self, slices: NDArray[Any], masks: NDArray[Any], seed: int, heartbeat: HeartbeatCallback
    ) -> Floats:
        """Generate source-style images with the shape of `slices`, of which only the body mask is used.

        `masks` are (slices, labels, rows, columns), from 0 to 1. All slices start from the same noise, so
        that adjacent slices are consistent in the segmenter's input.
        """
        channel_count, rows, columns = slices.shape[1:]
        body_mask = compute_body_mask(slices, self._plan)[:, None]
        condition = torch.from_numpy(np.concatenate([body_mask, masks], axis=1, dtype=np.float32))
        condition = functional.pad(condition, (0, -columns % STRIDE, 0, -rows % STRIDE))
        noise = torch.randn(
            1, channel_count, *condition.shape[2:], generator=torch.Generator().manual_seed(seed)
        )
        generated = []
        for batch in condition.split(max(1, PIXELS_PER_BATCH[self._device.type] // noise.numel())):
            clean = self._denoise_batch(noise.to(self._device), batch.to(self._device))
            generated.append(clean[:, :, :rows, :columns].cpu().numpy())
            heartbeat()
        return np.asarray(np.concatenate(generated) / INTENSITY_GAIN + body_mask, dtype=np.float32)

    @torch.inference_mode()
    def _denoise_batch(self, noise: Tensor, condition: Tensor) -> Tensor:
        images, dtype = noise.expand(len(condition), -1, -1, -1), get_compute_dtype(self._device)
        for level in self._scheduler.timesteps:
            with torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32):
                velocity = self._network(images, condition, level.expand(len(images)).to(self._device))
            images = self._scheduler.step(velocity, level, images).prev_sample
        return images
