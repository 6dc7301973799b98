"""This module holds the layers and tables that are timed."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import amnn


class Layer(NamedTuple):
    channels: int
    outputs: int
    side: int
    batch: int = 128
    kernel: int = 3
    stride: int = 1
    groups: int = 1
    granularity: str = "channel"

    def float_conv(self, device: str = "cuda") -> nn.Conv2d:
        conv = nn.Conv2d(
            self.channels,
            self.outputs,
            self.kernel,
            self.stride,
            self.kernel // 2,
            1,
            self.groups,
            False,
            device=device,
        )
        nn.init.normal_(conv.weight)
        return conv

    def input(self, device: str = "cuda") -> Tensor:
        return torch.randn(self.batch, self.channels, self.side, self.side, device=device).relu()


# The 3x3 convolutions of a CIFAR ResNet-18, each with 4.83e9 products.
REFERENCE_LAYERS = {
    f"{width} ch, {2048 // width} px": Layer(width, width, 2048 // width) for width in (64, 128, 256, 512)
}

OTHER_LAYERS = {
    "16 ch, 32 px": Layer(16, 16, 32),
    "stem 3x3, 32 px": Layer(3, 64, 32),
    "stem 7x7, 224 px": Layer(3, 64, 224, 32, 7, 2),
    "1x1 256-64, 56 px": Layer(256, 64, 56, 32, 1),
    "1x1 24-144, 56 px": Layer(24, 144, 56, 32, 1),
    "stride 2, 64-128": Layer(64, 128, 32, stride=2),
    "depthwise 144, 56 px": Layer(144, 144, 56, 32, groups=144),
    "batch 1, 512 ch, 7 px": Layer(512, 512, 7, 1),
    "per-kernel scales, 128 ch": Layer(128, 128, 16, granularity="kernel"),
}


def full_rank() -> amnn.Multiplier:
    """Returns the exact 8-bit product plus seeded noise."""
    noise = torch.randint(256, (256, 256), generator=torch.Generator().manual_seed(0))
    return amnn.Multiplier(amnn.multipliers.exact().table + noise)


def indices(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns min/max codes, per tensor and per output channel."""
    low = weight.amin((1, 2, 3), True)
    high = weight.amax((1, 2, 3), True)
    return (x / x.max() * 255).round().byte(), ((weight - low) / (high - low) * 255).round().byte()
