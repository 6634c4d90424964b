"""A U-Net with a ResNet-18 encoder, and the encoder's ImageNet weights."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from shared.core.errors import InvalidInputError
from shared.learning.config.plan import Plan, Weights
from shared.learning.networks.base import ConvLayer, LightUpBlock, SegmentationNetwork, extract_weights

ENCODER_NAME = "resnet18.a1_in1k"
ENCODER_FILE = "model.safetensors"
WIDTHS = (16, 64, 64, 128, 256, 512)  # a layer at the input's resolution, then the encoder's stages
INPUT_GAIN = 2.0  # maps intensities around 1 to about the range of standardised ImageNet images


class ResNetUNet(SegmentationNetwork):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.stem = ConvLayer(plan.input_channel_count, WIDTHS[0], is_paper=False)
        self.encoder = _create_encoder(plan)
        self.decoder = nn.ModuleList(LightUpBlock(*widths) for widths in pairwise(WIDTHS[::-1]))
        self.head = nn.Conv2d(WIDTHS[0], plan.classes, 1)

    def encode_levels(self, images: Tensor) -> list[Tensor]:
        centred = (images - 1) * INPUT_GAIN
        return [self.stem(centred), *self.encoder(centred)]


def load_pretrained_encoder(plan: Plan, directory: Path | None) -> Weights:
    """Return the encoder's entries of a ResNetUNet's weights, from `directory` or else the model hub."""
    overlay = {"file": str(directory / ENCODER_FILE)} if directory else None
    try:
        encoder = _create_encoder(plan, pretrained=True, pretrained_cfg_overlay=overlay)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InvalidInputError(
            f"Cannot load the encoder timm/{ENCODER_NAME} from {directory or 'the model hub'} "
            f"({type(error).__name__}). Set SFADA_ENCODER_DIRECTORY to a directory with its {ENCODER_FILE}, "
            "or train with the network `light`."
        ) from error
    return {f"encoder.{name}": value for name, value in extract_weights(encoder).items()}


def _create_encoder(plan: Plan, **options: Any) -> nn.Module:
    import timm  # Deferred: the import takes seconds, and most models do not need it.

    return timm.create_model(ENCODER_NAME, features_only=True, in_chans=plan.input_channel_count, **options)
