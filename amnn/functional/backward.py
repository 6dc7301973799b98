"""The gradients of an approximate convolution's input, weight and bias."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import registry
from ..ops.formats import OFFSET, SCALE, ZERO
from ..ops.geometry import PAD_MODES, Geometry, Padding, memory_format
from .estimators import Difference, Estimator, Slope, differences, slopes
from .operands import NO_PADDING, Operand, skipped_values, values_of
from .settings import Settings


def _fold_padding(grad: Tensor, padding: Padding) -> Tensor:
    """The gradient of the input, from that of the padded input."""
    inner = grad[:, :, padding.top : grad.shape[2] - padding.bottom, padding.left : grad.shape[3] - padding.right]
    mode = PAD_MODES[padding.mode]
    if mode == "zeros":
        return inner.clone()
    if mode == "reflect":
        return torch.ops.aten.reflection_pad2d_backward(grad, inner, padding.sides)
    if mode == "replicate":
        return torch.ops.aten.replication_pad2d_backward(grad, inner, padding.sides)
    for dim, before, after in ((2, padding.top, padding.bottom), (3, padding.left, padding.right)):
        size = inner.shape[dim]
        head, middle, tail = grad.split([before, size, after], dim)
        grad = middle.clone()
        grad.narrow(dim, size - before, before).add_(head)
        grad.narrow(dim, 0, after).add_(tail)
    return grad


def float_backward(
    grad: Tensor, x: Tensor, w: Tensor, geometry: Geometry, padding: Sequence[int], needs: Sequence[bool]
) -> tuple[Any, Any, Any]:
    """The gradients of an exact convolution. Linear layers and attention are a column of pixels: matrix products."""
    if w.shape[2:] == (1, 1) and x.shape[2:] == grad.shape[2:] and x.shape[3] == 1 and not any(padding):
        groups, (batch, channels, length, _) = geometry.groups, x.shape

        def matrices(image: Tensor) -> Tensor:
            return image.permute(0, 2, 3, 1).reshape(batch * length, groups, image.shape[1] // groups).transpose(0, 1)

        rows, grad_x, grad_w = matrices(grad), None, None
        if needs[0]:
            grad_x = (
                (rows @ w.reshape(groups, -1, w.shape[1]))
                .transpose(0, 1)
                .reshape(batch, length, 1, channels)
                .permute(0, 3, 1, 2)
            )
        if needs[1]:
            grad_w = (rows.mT @ matrices(x)).view(w.shape)
        return grad_x, grad_w, grad.sum((0, 2, 3)) if needs[2] else None
    sliding = geometry.stride, padding, geometry.dilation, False, [0, 0], geometry.groups
    return torch.ops.aten.convolution_backward(grad, x, w, [w.shape[0]], *sliding, list(needs))


def _convolution_gradients(
    grad: Tensor,
    x: Operand,
    w: Operand,
    settings: Settings,
    crop: Padding,
    channels_last: bool,
    needs: Sequence[bool],
    remaps: Sequence[Tensor | None],
) -> tuple[Any, Any, Any]:
    """An ordinary backward pass on the dequantized operands, whose indices `remaps` may replace."""

    def values(operand: Operand, border: Padding, needed: bool, remap: Tensor | None) -> Tensor:
        if needed:
            return values_of(operand, border, grad.dtype, channels_last, remap)
        batch, height, width, channels = operand.indices.shape
        return grad.new_empty(1).expand(batch, channels, height - 2 * border.top, width - 2 * border.left)

    x_values, w_values = values(x, crop, needs[1], remaps[0]), values(w, NO_PADDING, needs[0], remaps[1])
    if needs[1] and (skipped := skipped_values(x, settings)) is not None:
        x_values = x_values - skipped.to(grad.dtype)
    return float_backward(grad, x_values, w_values, settings.geometry, [crop.top, crop.left], needs)


def _slope_remaps(table: Tensor, x: Operand, w: Operand, settings: Settings, weighted: bool) -> list[Tensor]:
    """dT/dw takes the place of the activation's code, and dT/dx that of the weight's."""
    remaps = []
    for lines, other, lowest in ((table.T, w, settings.x_codes.lowest), (table, x, settings.w_codes.lowest)):
        codes = torch.arange(lines.shape[1], device=table.device) + lowest
        remaps.append(slopes(lines, other.indices if weighted else None, codes) - lowest)
    if settings.table.skip_zeros:
        zero = x.grids[0, :, ZERO]
        remaps[0] = remaps[0].index_copy(0, zero.long(), zero)
    return remaps


def _pair_gradients(
    grad: Tensor,
    x: Operand,
    w: Operand,
    settings: Settings,
    crop: Padding,
    channels_last: bool,
    needs: Sequence[bool],
    tables: Sequence[Tensor],
) -> tuple[Any, Any, Any]:
    """From a value of dT/dx and dT/dw for each pair."""
    operands, geometry, grid = (x.indices, w.indices, grad), list(settings.geometry), x.grids[0, 0]
    grad_x = grad_w = None
    if needs[0]:
        grad_x = registry.pair_input_gradient(*operands, tables[0], w.grids, geometry, list(crop))
        grad_x = grad_x.permute(0, 3, 1, 2).to(grad.dtype).contiguous(memory_format=memory_format(channels_last))
    if needs[1]:
        values = tables[1] * grid[SCALE] + grid[OFFSET]
        values = values.index_fill(0, grid[None, ZERO].long(), 0) if settings.table.skip_zeros else values
        grad_w = registry.pair_weight_gradient(*operands, values, geometry).permute(0, 3, 1, 2)
    return grad_x, grad_w, grad.sum((0, 2, 3)) if needs[2] else None


def operand_gradients(
    grad: Tensor,
    x: Operand,
    w: Operand,
    settings: Settings,
    channels_last: bool,
    needs: Sequence[bool],
    estimator: Estimator,
    entries: Tensor | None,
    tables: Tensor | None,
) -> tuple[Any, Any, Any]:
    """Zero where an operand was clipped. An estimator needs the table's `entries`; `tables` are the user's own."""
    pad, pairs = settings.padding, None if tables is None else tables.unbind()
    remaps: Sequence[Tensor | None] = None, None
    if estimator is not None and entries is not None:
        table = entries.float().round().clamp(settings.table.low, settings.table.high)
        if isinstance(estimator, Slope):
            remaps = _slope_remaps(table, x, w, settings, estimator.weighted)
        elif isinstance(estimator, Difference):
            pairs = differences(table, estimator.half_width), differences(table.T, estimator.half_width).T
    if pairs is not None:
        crop = pad if pad.mode == 0 else NO_PADDING
        grad_x, grad_w, grad_bias = _pair_gradients(grad, x, w, settings, crop, channels_last, needs, pairs)
    else:
        # torch can supply the padding itself if that is symmetric and worth exactly 0.
        symmetric = pad.mode == 0 and pad.left == pad.right and pad.top == pad.bottom
        crop = pad if symmetric and settings.zero_is_exact and estimator is None else NO_PADDING
        grad_x, grad_w, grad_bias = _convolution_gradients(grad, x, w, settings, crop, channels_last, needs, remaps)
    if needs[0]:
        grad_x = grad_x if crop.sides == pad.sides else _fold_padding(grad_x, pad)
        registry.zero_clipped(grad_x, x.clipped)
    if needs[1]:
        registry.zero_clipped(grad_w, w.clipped)
    return grad_x if needs[0] else None, grad_w if needs[1] else None, grad_bias if needs[2] else None
