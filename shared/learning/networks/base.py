"""The interface and shared layers of the segmentation networks, and conversion of their weights."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from shared.core.errors import InvalidInputError
from shared.learning.config.plan import Weights

LOG_EXPONENT_NAME = "log_input_exponent"


class SegmentationNetwork(nn.Module, ABC):
    """An encoder and a decoder with skip connections. Input sides must be multiples of STRIDE."""

    encoder: nn.Module
    decoder: nn.ModuleList  # from the deepest block
    head: nn.Conv2d
    log_input_exponent: Tensor | None  # only a model with calibrated contrast has one

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer(LOG_EXPONENT_NAME, None)

    @abstractmethod
    def encode_levels(self, images: Tensor) -> list[Tensor]:
        """Return each level's feature map, from the input's resolution to the bottleneck."""

    def adjust_contrast(self, images: Tensor) -> Tensor:
        if self.log_input_exponent is None:
            return images
        return images.clamp(min=0).pow(self.log_input_exponent.exp())

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the last feature map, (samples, 16, rows, columns), which is the head's input."""
        levels = self.encode_levels(self.adjust_contrast(images))
        features = levels.pop()
        for up_block in self.decoder:
            features = up_block(features, levels.pop())
        return features

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.extract_features(images))
        return logits


class ConvLayer(nn.Sequential):
    """3x3 convolution, BatchNorm, activation."""

    def __init__(self, in_channels: int, out_channels: int, is_paper: bool) -> None:
        super().__init__(
            nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=is_paper),
            nn.BatchNorm2d(out_channels),
            nn.LeakyReLU(inplace=True) if is_paper else nn.ReLU(inplace=True),
        )


class LightUpBlock(nn.Module):
    """Decoder block with an additive skip and one convolution: a third of PaperUpBlock's FLOPs."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.merge = ConvLayer(out_channels, out_channels, is_paper=False)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        projected = self.narrow(coarse)
        with torch.autocast(skip.device.type, enabled=False):  # autocast would upsample in float32
            upsampled = functional.interpolate(projected, skip.shape[2:])
        merged: Tensor = self.merge(upsampled.add_(skip))
        return merged


def extract_weights(network: nn.Module) -> Weights:
    """Return a copy of the state dictionary as contiguous NumPy arrays."""
    return {
        name: value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).numpy()
        for name, value in network.state_dict().items()
    }


def load_weights[Network: nn.Module](network: Network, weights: Weights, device: torch.device) -> Network:
    """Validate `weights` and load them on `device` into `network`, which was built on the meta device."""
    expected = {name: tuple(value.shape) for name, value in network.state_dict().items()}
    actual = {name: value.shape for name, value in weights.items()}
    if mismatched_names := sorted({name for name, _ in expected.items() ^ actual.items()}):
        raise InvalidInputError(
            f"The weights do not match the planned network: {len(mismatched_names)} tensors are missing, "
            f"extra or of another shape, such as {mismatched_names[0]}."
        )
    tensors = {name: torch.tensor(value) for name, value in weights.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InvalidInputError("The weights contain values that are not finite numbers.")
    network.to_empty(device=device).load_state_dict(tensors)
    network.to(memory_format=torch.channels_last)
    return network


def fold_batch_norm(network: SegmentationNetwork) -> SegmentationNetwork:
    """Fuse each BatchNorm into its convolution, in place, and freeze `network` for inference."""
    for layer in [module for module in network.eval().modules() if isinstance(module, ConvLayer)]:
        convolution, norm, _ = layer
        assert isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
        layer[0], layer[1] = fuse_conv_bn_eval(convolution, norm), nn.Identity()
    return network.requires_grad_(False)
