"""The 2D U-Net, with the paper's decoder or a lighter one of the same widths."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from shared.learning.config.plan import Plan
from shared.learning.networks.base import (
    ConvLayer,
    LightUpBlock,
    SegmentationNetwork,
)

WIDTHS = (16, 32, 64, 128, 256)
PAPER_DROPOUT = (0.05, 0.1, 0.2, 0.3, 0.5)


def _build_block(in_channels: int, out_channels: int, is_paper: bool, dropout: float = 0.0) -> nn.Sequential:
    return nn.Sequential(
        ConvLayer(in_channels, out_channels, is_paper),
        nn.Dropout(dropout),
        ConvLayer(out_channels, out_channels, is_paper),
    )


class PaperUpBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.enlarge = nn.ConvTranspose2d(in_channels, out_channels, 2, stride=2)
        self.merge = _build_block(2 * out_channels, out_channels, is_paper=True)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        merged: Tensor = self.merge(torch.cat([skip, self.enlarge(coarse)], dim=1))
        return merged


class UNet(SegmentationNetwork):
    encoder: nn.ModuleList

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        is_paper = plan.architecture == "paper"
        self.encoder = nn.ModuleList(
            _build_block(in_channels, out_channels, is_paper, dropout if is_paper else 0.0)
            for (in_channels, out_channels), dropout in zip(
                pairwise((plan.input_channel_count, *WIDTHS)), PAPER_DROPOUT, strict=True
            )
        )
        up_block = PaperUpBlock if is_paper else LightUpBlock
        self.decoder = nn.ModuleList(
            up_block(in_channels, out_channels) for in_channels, out_channels in pairwise(WIDTHS[::-1])
        )
        self.head = nn.Conv2d(WIDTHS[0], plan.classes, 3 if is_paper else 1, padding=1 if is_paper else 0)

    def encode_levels(self, images: Tensor) -> list[Tensor]:
        levels: list[Tensor] = []
        for block in self.encoder:
            levels.append(block(functional.max_pool2d(levels[-1], 2) if levels else images))
        return levels
