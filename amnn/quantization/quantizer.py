"""This module defines what a layer asks of the two modules that decide its operands' ranges."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from amnn.kernels.settings import Motion, Settings
from amnn.quantization.config import QuantConfig
from amnn.quantization.state import FixedDtypeModule


class Range(NamedTuple):
    """How the kernels are to quantize one operand in one call."""

    values: Tensor  # the operand, which a quantizer may have changed
    bounds: Tensor | None = None  # (low, high). Without them, grids follow the extremes of the values
    stretch: Tensor | None = None  # the logarithm, roughly, of a factor on the range
    motion: Motion | None = None  # moves the bounds first
    shares: Tensor | None = None  # of each activation index, for the table scheme


class Quantizer(FixedDtypeModule):
    """Sits in a layer's slot `activation_range` or `weight_range`. It describes a range, and the kernels apply it."""

    stretch: nn.Parameter | None

    def __init__(self) -> None:
        super().__init__()
        self.register_parameter("stretch", None)

    def range_of(self, values: Tensor, settings: Settings, quant: QuantConfig) -> Range:
        raise NotImplementedError

    def learn(self, count: int, device: torch.device) -> None:
        """Gives it a `stretch` of this many values, or none. One that has that many already stays."""
        if count == 0:
            self.stretch = None
        elif self.stretch is None or len(self.stretch) != count:
            self.stretch = nn.Parameter(torch.zeros(count, dtype=torch.float32, device=device))
