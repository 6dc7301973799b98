"""Steers weights, while they are retrained, to the codes that a fixed multiplier handles best.

Only the weights change: the result is an ordinary converted model, for the same multiplier.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.operands import NO_PADDING, quantize_weight, values_of
from ..functional.settings import Settings
from ..multipliers import Multiplier
from ..multipliers.tables import operand_codes
from ..nn.approximate import approximate_layers
from ..nn.layers import AMConv2d, AMLinear
from ..ops.formats import grid_shape

_TYPICAL_ACTIVATION = 0.16  # as a share of the largest code


def best_indices(multiplier: Multiplier) -> Tensor:
    """For each weight index, the one whose column of the table comes closest to that weight's exact products.

    The distance is the variance of the error, since training takes up its mean. Activations are taken to follow a ReLU:
    half of them are zero, and the others fall off exponentially.
    """
    table = multiplier.table.cpu().double()
    activations, weights = operand_codes(multiplier.bits, multiplier.signed)
    x, w = activations[:, 0], weights[0]
    shares = (-x.abs().double() / (_TYPICAL_ACTIVATION * x.max())).softmax(0) / 2 + (x == 0) / 2
    centred, columns = x - (shares * x).sum(), table - shares @ table
    spread = shares @ centred.square()
    slopes = (shares * centred) @ columns / spread
    variances = spread * (slopes - w[:, None]).square() + shares @ (columns - centred[:, None] * slopes).square()
    return (variances + 1e-6 * (w - w[:, None]).abs()).argmin(1)  # of equal columns, the nearest


def _layers(model: nn.Module) -> list[Any]:
    """Those that quantize a parameter of their own as it is."""
    owners: Counter[Tensor] = Counter(
        parameter for module in model.modules() for parameter in module.parameters(recurse=False)
    )
    return [
        layer
        for layer in approximate_layers(model).values()
        if (type(layer) is AMLinear or (type(layer) is AMConv2d and not layer._folded)) and owners[layer.weight] == 1
    ]


def _remapped(indices: Tensor, weight: Tensor, settings: Settings) -> Tensor:
    """The least and the greatest weight of a grid stay, since they fix it. Gradients pass straight through."""
    outputs, channels, _ = grid_shape(weight.shape, settings.granularity)
    rows = weight.detach().reshape(outputs * channels, -1)
    (low, lowest), (high, highest) = rows.min(1, keepdim=True), rows.max(1, keepdim=True)
    moved = values_of(quantize_weight(weight, settings), NO_PADDING, weight.dtype, False, indices)
    rows = moved.view(rows.shape).clamp(low, high).scatter_(1, lowest, low).scatter_(1, highest, high)
    return weight - weight.detach() + rows.view(weight.shape)


@contextmanager
def remapped_weights(model: nn.Module) -> Iterator[None]:
    """Inside, layers multiply with the weights of `best_indices`. At the end those replace the parameters' values."""
    layers = _layers(model)
    found = {m: best_indices(m) for m in {layer.multiplier for layer in layers}}
    maps = {m: best.float().to(m.format.device) for m, best in found.items() if (best != torch.arange(len(best))).any()}
    layers = [layer for layer in layers if layer.multiplier in maps]
    for layer in layers:
        layer._remap = partial(_remapped, maps[layer.multiplier])
    try:
        yield
        for layer in layers:
            weight = layer._own_parameters()[0].detach()
            weight.copy_(layer._remap(weight, layer._settings(weight.shape)))
    finally:
        for layer in layers:
            del layer._remap
