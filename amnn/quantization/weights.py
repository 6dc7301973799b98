"""This module holds the range of a layer's weights."""

import torch
from torch import Tensor

from amnn.kernels.reference import gain_of
from amnn.kernels.settings import CodeFormat, Settings
from amnn.native.internals import holds_data
from amnn.native.structs import TABLE_SIDE
from amnn.quantization.config import QuantConfig
from amnn.quantization.quantizer import Quantizer, Range

SAMPLED_WEIGHTS = 32

_TYPICAL_ACTIVATION = 0.16  # as a share of the largest code
_ROUNDING = 2**-8  # a cast to half precision changes weights by less than this share


def typical_shares(codes: CodeFormat) -> Tensor:
    """Returns each index's share after a ReLU: half of the values are zero, and the others fall off exponentially."""
    x = torch.arange(codes.lowest, codes.highest + 1, dtype=torch.float64, device="cpu")
    return (-x.abs() / (_TYPICAL_ACTIVATION * codes.highest)).softmax(0) / 2 + (x == 0) / 2


class WeightRange(Quantizer):
    """Follows the extremes of the weights, times a learned `stretch` for each output if ranges are learned.

    Under the table scheme it holds the `shares` of the activation indices, which calibration measures.
    """

    shares: Tensor | None
    clipping: Tensor | None  # a stretch that calibration chose, where none is learned
    fixed_bounds: Tensor | None  # for attention's values, whose range does not follow their extremes
    float_sample: Tensor  # some weights as they were before any retraining; zeros if they are not known

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__()
        self.register_buffer("shares", None)
        self.register_buffer("clipping", None)
        self.register_buffer("float_sample", torch.zeros(SAMPLED_WEIGHTS, dtype=torch.float32, device=device))
        self._shares_for: tuple[int, ...] | None = None

    def expect(self, codes: CodeFormat | None, device: torch.device) -> None:
        """Gives it shares for activations of this format, or none. Those that it has for this format stay."""
        wanted = None if codes is None else tuple(codes)
        if wanted != self._shares_for:
            self._shares_for = wanted
            self.shares = None if codes is None else torch.empty(TABLE_SIDE, dtype=torch.float32, device=device)
            self.set_shares(None)

    def set_shares(self, shares: Tensor | None) -> None:
        """Sets the shares of the activation's indices. None stands for typical ones."""
        if self.shares is not None and self._shares_for is not None:
            shares = typical_shares(CodeFormat(*self._shares_for)) if shares is None else shares
            self.shares.copy_(torch.nn.functional.pad(shares, (0, TABLE_SIDE - len(shares))))

    def fix_bounds(self, bounds: tuple[float, float] | None) -> None:
        """Sets `fixed_bounds`, which follow from the layer's options and so are no part of its state."""
        values = None if bounds is None else self.float_sample.new_tensor(bounds)
        self.register_buffer("fixed_bounds", values, persistent=False)

    def set_clipping(self, stretch: Tensor | None) -> None:
        """Sets the start of the learned stretch or, where none is learned, a fixed one. None clips nothing."""
        if self.stretch is None:
            self.clipping = stretch
        elif stretch is None:
            self.stretch.detach().zero_()
        else:
            self.stretch.detach().copy_(stretch)

    def kept_share(self) -> float:
        """Returns the share of the weights' range that the grids cover, as a mean over the outputs."""
        stretch = self.clipping if self.stretch is None else self.stretch
        return 1.0 if stretch is None else float(gain_of(stretch.detach()).clamp(max=1).mean())

    def reset(self) -> None:
        self.set_shares(None)
        self.set_clipping(None)

    def note_float_weights(self, weight: Tensor | None) -> None:
        """Remembers these weights as the float model's."""
        if weight is not None and weight.numel() and holds_data(weight):
            self.float_sample.copy_(_sample_of(weight))
        else:
            self.float_sample.zero_()

    def differs_from_float_weights(self, weight: Tensor | None) -> bool:
        """Returns whether the weights have been trained since `note_float_weights` saw them."""
        if weight is None or not holds_data(weight) or not self.float_sample.any():
            return False
        change = _sample_of(weight).to(self.float_sample.device) - self.float_sample
        return bool(change.norm() > _ROUNDING * self.float_sample.norm())

    def range_of(self, values: Tensor, settings: Settings, quant: QuantConfig) -> Range:
        stretch = self._parameters["stretch"]
        buffers = self._buffers  # several times as fast as attributes
        return Range(values, None, buffers["clipping"] if stretch is None else stretch, None, buffers["shares"])


def _sample_of(weight: Tensor) -> Tensor:
    positions = torch.arange(SAMPLED_WEIGHTS, device=weight.device) * weight.numel() // SAMPLED_WEIGHTS
    return weight.detach().flatten()[positions].float()
