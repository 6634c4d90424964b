"""The generator's network: a small U-Net conditioned on noise level, labels and body mask."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from shared.learning.config.plan import Plan
from shared.learning.heal.plan import NOISE_LEVELS, Generator
from shared.learning.networks.base import ConvLayer, LightUpBlock, load_weights

WIDTH_FACTORS = (1, 2, 3, 4)
PATCH_SIZE = 2  # pixel-unshuffle factor, which reduces the FLOPs to a quarter
FREQUENCY_COUNT = 16


class DenoiserBlock(nn.Module):
    """Two convolution layers, the second residual, with noise-level modulation between them."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first, self.second = (
            ConvLayer(in_channels, out_channels, is_paper=False),
            ConvLayer(out_channels, out_channels, is_paper=False),
        )
        self.modulation = nn.Linear(FREQUENCY_COUNT, 2 * out_channels)

    def forward(self, features: Tensor, level_embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(level_embedding)[..., None, None].chunk(2, dim=1)
        features = torch.addcmul(shift, self.first(features), 1 + scale)
        result: Tensor = features + self.second(features)
        return result


class Denoiser(nn.Module):
    def __init__(self, width: int, plan: Plan) -> None:
        super().__init__()
        widths = [width * factor for factor in WIDTH_FACTORS]
        # The inputs are the noisy image, the body mask and each label.
        channels = (plan.image_channel_count + plan.classes) * PATCH_SIZE**2
        self.encoder = nn.ModuleList(DenoiserBlock(*pair) for pair in pairwise((channels, *widths)))
        self.decoder = nn.ModuleList(LightUpBlock(*pair) for pair in pairwise(widths[::-1]))
        self.head = nn.Conv2d(width, plan.image_channel_count * PATCH_SIZE**2, 3, padding=1)
        self.bypass = nn.Linear(FREQUENCY_COUNT, 1)

    def forward(self, noisy: Tensor, condition: Tensor, levels: Tensor) -> Tensor:
        """Predict the velocity, in the shape of `noisy`. Height and width must be multiples of STRIDE."""
        frequencies = torch.arange(FREQUENCY_COUNT, device=levels.device)
        level_embedding = (levels[:, None] * frequencies * (math.pi / NOISE_LEVELS)).cos() / (1 + frequencies)
        patches = functional.pixel_unshuffle(torch.cat([noisy, condition], dim=1), PATCH_SIZE)
        skips: list[Tensor] = []
        for block in self.encoder:
            block_input = functional.avg_pool2d(skips[-1], 2) if skips else patches
            skips.append(block(block_input.contiguous(memory_format=torch.channels_last), level_embedding))
        features = skips.pop()
        for up_block in self.decoder:
            features = up_block(features, skips.pop())
        detail = functional.pixel_shuffle(self.head(features), PATCH_SIZE).float()
        velocity: Tensor = detail + self.bypass(level_embedding)[..., None, None] * noisy
        return velocity


def load_denoiser(generator: Generator, plan: Plan, device: torch.device) -> Denoiser:
    with torch.device("meta"):
        network = Denoiser(generator.plan.width, plan)
    return load_weights(network, generator.weights, device)
