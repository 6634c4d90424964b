"""The click network: a small U-Net that reads an image window and its encoded prompt."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shared.learning.config.cases import Floats
from shared.learning.config.plan import Model, Plan
from shared.learning.networks.base import ConvLayer, LightUpBlock, extract_weights, load_weights
from shared.learning.prompting.prompts import Prompt
from shared.learning.prompting.windows import WINDOW_PIXELS, Window

WIDTHS = (32, 48, 64)
HEAD_GAIN = 3.0  # lets the logits reach a confident scale within a short training
# Current mask, box, adjacent slice's mask, positive clicks, negative clicks, last click.
PROMPT_CHANNEL_COUNT = 6
CLICK_RADIUS = 3.0  # decay length of a click's encoding, in window pixels
MIN_INTENSITY_DEVIATION = 0.02  # keeps standardisation from amplifying a constant window


class ClickNetwork(nn.Module):
    """A U-Net at half resolution, which halves the compute time. The head predicts 2x2 pixels at once."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        input_count = 2 * plan.input_channel_count + PROMPT_CHANNEL_COUNT
        self.stem = nn.Sequential(
            nn.Conv2d(input_count, WIDTHS[0], 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(WIDTHS[0]),
            nn.ReLU(inplace=True),
            ConvLayer(WIDTHS[0], WIDTHS[0], False),
        )
        self.encoder = nn.ModuleList(
            nn.Sequential(nn.MaxPool2d(2), ConvLayer(previous, width, False), ConvLayer(width, width, False))
            for previous, width in pairwise(WIDTHS)
        )
        self.decoder = nn.ModuleList(LightUpBlock(*widths) for widths in pairwise(WIDTHS[::-1]))
        self.head = nn.Conv2d(WIDTHS[0], 4, 1)

    def forward(self, images: Tensor, prompts: Tensor) -> Tensor:
        """Return the prompted structure's logits, as (samples, 1, rows, columns)."""
        levels = [self.stem(_build_input(images, prompts))]
        for block in self.encoder:
            levels.append(block(levels[-1]))
        features = levels.pop()
        for up_block in self.decoder:
            features = up_block(features, levels.pop())
        return HEAD_GAIN * functional.pixel_shuffle(self.head(features), 2)


def _build_input(images: Tensor, prompts: Tensor) -> Tensor:
    """Concatenate the standardised images, their similarity to the last click's intensity, and `prompts`.

    The similarity does not depend on the sequence's contrast, so it transfers between sites.
    """
    centred = images - images.mean(dim=(2, 3), keepdim=True)
    images = centred / (centred.square().mean(dim=(2, 3), keepdim=True).sqrt() + MIN_INTENSITY_DEVIATION)
    click_weights = prompts[:, -1:] ** 4
    total_weight = click_weights.sum(dim=(2, 3), keepdim=True)
    click_intensity = (images * click_weights).sum(dim=(2, 3), keepdim=True) / (total_weight + 1e-6)
    similarity = (-(images - click_intensity).abs()).exp() * (total_weight > 0)
    return torch.cat([images, 2 * similarity, 2 * prompts], dim=1).contiguous(
        memory_format=torch.channels_last
    )


def encode_prompt(prompt: Prompt, window: Window | None = None) -> Floats:
    """Return the (PROMPT_CHANNEL_COUNT, rows, columns) encoding of `prompt`.

    Without `window`, the prompt is already on the network's grid.
    """
    channels = np.zeros((PROMPT_CHANNEL_COUNT, WINDOW_PIXELS, WINDOW_PIXELS), dtype=np.float32)
    for channel, mask in zip(channels, (prompt.mask, prompt.box_mask, prompt.adjacent_mask), strict=False):
        if mask is not None:
            channel[:] = window.extract_pixels(mask) > 0.5 if window else mask
    indices = np.arange(WINDOW_PIXELS)
    for click in prompt.clicks:
        row, column = window.locate_pixel(click.pixel, prompt.mask.shape) if window else click.pixel
        channels[-1] = np.exp(-np.hypot(indices[:, None] - row, indices - column) / CLICK_RADIUS)
        channel = channels[3 if click.is_positive else 4]
        np.maximum(channel, channels[-1], out=channel)
    return channels


def stack_tensors(arrays: Sequence[Floats], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack(arrays)).to(device)


def initialise_click_model(plan: Plan, seed: int) -> Model:
    """Return a click model with seeded random weights, for a segmenter that has `plan`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Model(plan, extract_weights(ClickNetwork(plan)))


def load_click_network(model: Model, device: torch.device) -> ClickNetwork:
    """Validate the weights of a click model, and load them on `device`."""
    with torch.device("meta"):
        network = ClickNetwork(model.plan)
    return load_weights(network, model.weights, device)
