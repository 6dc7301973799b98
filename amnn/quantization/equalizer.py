"""This module evens out a layer's input channels before they are quantized. The weights and the bias undo that."""

import torch
from torch import Tensor

from amnn.quantization.state import FixedDtypeModule


class Equalizer(FixedDtypeModule):
    """Turns each input channel into `gain * x + shift`. In float arithmetic the layer's output stays the same.

    The gain equalizes the channels and the shift, if there is one, centres them. In hardware both join the
    requantization that produces the layer's input.
    """

    gain: Tensor
    shift: Tensor | None

    def __init__(self, gain: Tensor, shift: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("gain", gain)
        self.register_buffer("shift", shift)

    def inputs(self, x: Tensor) -> Tensor:
        """Returns the equalized NCHW input, in at least float32."""
        gain = self.gain[:, None, None]
        return x * gain if self.shift is None else torch.addcmul(self.shift[:, None, None], x, gain)

    def restored_inputs(self, x: Tensor) -> Tensor:
        """Returns the input from which `inputs` makes this one."""
        centred = x if self.shift is None else x - self.shift[:, None, None]
        return centred / self.gain[:, None, None]

    def operands(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns the OIHW weight and the bias that go with the equalized input."""
        weight = weight / _by_weight(self.gain, weight)
        if self.shift is None:
            return weight, bias
        added = (weight * _by_weight(self.shift, weight)).sum((1, 2, 3))
        return weight, -added if bias is None else bias - added


def _by_weight(values: Tensor, weight: Tensor) -> Tensor:
    """Lays out a value for each input channel so that it broadcasts to the weight of a grouped convolution."""
    by_group = values.view(-1, 1, weight.shape[1], 1, 1)
    if len(by_group) == 1:
        return by_group[0]
    return by_group.expand(-1, len(weight) // len(by_group), -1, -1, -1).flatten(0, 1)
