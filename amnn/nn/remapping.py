"""Steers weights on a uniform grid, while they are retrained, to the codes that a fixed multiplier handles best.

This serves the recipes that cannot use the table scheme. Only the weights change: the result is an ordinary converted
model, for the same multiplier.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..multipliers.base import BaseMultiplier
from ..multipliers.tables import operand_codes
from ..ops import reference
from ..ops.geometry import Padding
from ..ops.saved import OperandLayout
from ..ops.settings import CodeFormat, Settings
from ..quantization.config import QuantConfig
from ..quantization.quantizer import Range
from ..quantization.weights import WeightRange, typical_shares
from .approximate import approximate_layers
from .layers import AMConv2d, AMLinear


def best_indices(multiplier: BaseMultiplier) -> Tensor:
    """For each weight index, the one whose column of the table comes closest to that weight's exact products.

    The distance is the variance of the error, since training takes up its mean. Activations are taken to follow a ReLU.
    """
    table = multiplier.table.cpu().double()
    activations, weights = operand_codes(multiplier.bits, multiplier.signed)
    x, w = activations[:, 0], weights[0]
    shares = typical_shares(CodeFormat(int(x[0]), int(x[-1]), 0))
    centred, columns = x - (shares * x).sum(), table - shares @ table
    spread = shares @ centred.square()
    slopes = (shares * centred) @ columns / spread
    variances = spread * (slopes - w[:, None]).square() + shares @ (columns - centred[:, None] * slopes).square()
    return (variances + 1e-6 * (w - w[:, None]).abs()).argmin(1)  # of equal columns, the nearest


def _layers(model: nn.Module) -> list[Any]:
    """Those that quantize a parameter of their own as it is, on a grid that follows its extremes."""
    owners: Counter[Tensor] = Counter(
        parameter for module in model.modules() for parameter in module.parameters(recurse=False)
    )
    return [
        layer
        for layer in approximate_layers(model).values()
        if (type(layer) is AMLinear or (type(layer) is AMConv2d and not layer._folded))
        and owners[layer.weight] == 1
        and layer.correction is None
        and layer.equalizer is None
        and layer.weight_range.clipping is None
        and layer.weight_range.stretch is None
        and layer.weight_range.shares is None
    ]


class _Remapping(WeightRange):
    """The least and the greatest weight of a grid stay, since they fix it. Gradients pass straight through."""

    def __init__(self, indices: Tensor, float_sample: Tensor) -> None:
        super().__init__()
        self.float_sample = float_sample
        self.indices = indices

    def range_of(self, values: Tensor, settings: Settings, quant: QuantConfig) -> Range:
        layout, weight = (
            OperandLayout(values.shape, Padding(), settings.w_codes, settings.granularity, 0),
            values.detach(),
        )
        coded = layout.within(weight.new_zeros(layout.end, dtype=torch.uint8))
        rows = weight.reshape(layout.grid_images * layout.grid_channels, -1)
        reference.fit_grids(rows.flatten(), settings.w_codes, coded.grids)
        reference.quantize(weight, Padding(), settings.w_codes, coded)
        (low, lowest), (high, highest) = rows.min(1, keepdim=True), rows.max(1, keepdim=True)
        moved = reference.dequantize(coded, None, self.indices).to(weight.dtype).reshape(rows.shape)
        rows = moved.clamp(low, high).scatter_(1, lowest, low).scatter_(1, highest, high)
        return Range(values - weight + rows.view(weight.shape))


@contextmanager
def remapped_weights(model: nn.Module) -> Iterator[None]:
    """Inside, layers multiply with the weights of `best_indices`. At the end those replace the parameters' values."""
    layers = _layers(model)
    found = {m: best_indices(m) for m in {layer.multiplier for layer in layers}}
    maps = {m: best.float().to(m.format.device) for m, best in found.items() if (best != torch.arange(len(best))).any()}
    own = {layer: layer.weight_range for layer in layers if layer.multiplier in maps}
    for layer in own:
        layer.weight_range = _Remapping(maps[layer.multiplier], layer.weight_range.float_sample)
    try:
        yield
        for layer in own:
            weight = layer.own_parameters()[0].detach()
            settings = layer.settings_for(weight)
            weight.copy_(layer.weight_range.range_of(weight, settings, layer.quant).values)
    finally:
        for layer, quantizer in own.items():
            layer.weight_range = quantizer
