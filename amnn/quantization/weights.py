"""The range of a layer's weights."""

import torch
from torch import Tensor

from ..ops.settings import TABLE_SIDE, CodeFormat, Settings
from .config import QuantConfig
from .quantizer import Quantizer, Range

_TYPICAL_ACTIVATION = 0.16  # as a share of the largest code


def typical_shares(codes: CodeFormat) -> Tensor:
    """Of each index after a ReLU: half of the values are zero, and the others fall off exponentially."""
    x = torch.arange(codes.lowest, codes.highest + 1, dtype=torch.float64, device="cpu")
    return (-x.abs() / (_TYPICAL_ACTIVATION * codes.highest)).softmax(0) / 2 + (x == 0) / 2


class WeightRange(Quantizer):
    """Follows the extremes of the weights, times a learned `stretch` for each output if ranges are learned.

    Under the table scheme it holds the `shares` of the activation indices, which calibration measures.
    """

    shares: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("shares", None)
        self._shares_for: tuple[int, ...] | None = None

    def expect(self, codes: CodeFormat | None, device: torch.device) -> None:
        """Gives it shares for activations of this format, or none. Those that it has for this format stay."""
        wanted = None if codes is None else tuple(codes)
        if wanted != self._shares_for:
            self._shares_for = wanted
            self.shares = None if codes is None else torch.empty(TABLE_SIDE, dtype=torch.float32, device=device)
            self.set_shares(None)

    def set_shares(self, shares: Tensor | None) -> None:
        """None stands for typical ones."""
        if self.shares is not None and self._shares_for is not None:
            shares = typical_shares(CodeFormat(*self._shares_for)) if shares is None else shares
            self.shares.copy_(torch.nn.functional.pad(shares, (0, TABLE_SIDE - len(shares))))

    def reset(self) -> None:
        self.set_shares(None)
        if self.stretch is not None:
            self.stretch.detach().zero_()

    def range_of(self, values: Tensor, settings: Settings, quant: QuantConfig) -> Range:
        return Range(values, None, self._parameters["stretch"], None, self._buffers["shares"])
