"""The approximate convolution on float tensors, with its gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops import registry
from ..ops.formats import RESIDUAL, SCHEMES, ZERO, CodeFormat, TableFormat
from ..ops.geometry import PAD_MODES, Geometry, Padding, is_channels_last

NO_PADDING = Padding()
_OFFSET = SCHEMES.index("offset")


class Settings(NamedTuple):
    """Everything about one call that is no tensor."""

    geometry: Geometry
    padding: Padding
    x_codes: CodeFormat
    w_codes: CodeFormat
    granularity: str
    table: TableFormat
    kernel: str
    factor_layout: tuple[int, ...]


class Operand(NamedTuple):
    """What `registry.quantize` returns."""

    index: Tensor
    clipped: Tensor
    grids: Tensor


def quantize_input(x: Tensor, bounds: Tensor, settings: Settings) -> Operand:
    return Operand(*registry.quantize(x.detach(), bounds, "tensor", list(settings.x_codes), list(settings.padding)))


def quantize_weight(weight: Tensor, settings: Settings) -> Operand:
    codes = list(settings.w_codes)
    return Operand(*registry.quantize(weight.detach(), None, settings.granularity, codes, list(NO_PADDING)))


def _values(operand: Operand, crop: Padding, dtype: torch.dtype, channels_last: bool) -> Tensor:
    return registry.dequantize(operand.index, operand.grids, list(crop), dtype, channels_last)


def _skipped_values(x: Operand, settings: Settings) -> Tensor | None:
    """Under the offset scheme the code of 0.0 is not worth exactly 0: this is its value, wherever it is skipped."""
    if not (settings.table.skip_zeros and settings.x_codes.scheme == _OFFSET):
        return None
    return (x.index == x.grids[0, 0, ZERO]).permute(0, 3, 1, 2) * x.grids[0, 0, RESIDUAL]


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


def _float_backward(
    grad: Tensor, x: Tensor, w: Tensor, geometry: Geometry, padding: Sequence[int], needs: Sequence[bool]
) -> tuple[Any, Any, Any]:
    """The gradients of an exact convolution; a linear layer's come from matrix products."""
    if geometry.groups == 1 and x.shape[2:] == w.shape[2:] == grad.shape[2:] == (1, 1) and not any(padding):
        rows = grad.flatten(1)
        return (
            (rows @ w.flatten(1))[:, :, None, None] if needs[0] else None,
            (rows.T @ x.flatten(1))[:, :, None, None] if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )
    sliding = geometry.stride, padding, geometry.dilation, False, [0, 0], geometry.groups
    return torch.ops.aten.convolution_backward(grad, x, w, [w.shape[0]], *sliding, list(needs))


def _operand_gradients(
    grad: Tensor, x: Operand, w: Operand, settings: Settings, channels_last: bool, needs: Sequence[bool]
) -> tuple[Any, Any, Any]:
    """Straight through: the convolution's backward on the dequantized operands, zeroed where they were clipped."""
    pad = settings.padding
    # torch can supply the padding itself if that is symmetric and worth exactly 0.
    implicit = pad.mode == 0 and pad.left == pad.right and pad.top == pad.bottom and settings.x_codes.scheme != _OFFSET
    crop = pad if implicit else NO_PADDING

    def values(operand: Operand, border: Padding, needed: bool) -> Tensor:
        if needed:
            return _values(operand, border, grad.dtype, channels_last)
        batch, height, width, channels = operand.index.shape
        return grad.new_empty(1).expand(batch, channels, height - 2 * border.top, width - 2 * border.left)

    x_values, w_values = values(x, crop, needs[1]), values(w, NO_PADDING, needs[0])
    if needs[1] and (skipped := _skipped_values(x, settings)) is not None:
        x_values = x_values - skipped.to(grad.dtype)
    grad_x, grad_w, grad_bias = _float_backward(
        grad, x_values, w_values, settings.geometry, [crop.top, crop.left], needs
    )
    if needs[0]:
        grad_x = grad_x if implicit or not any(pad.sides) else _fold_padding(grad_x, pad)
        registry.zero_clipped(grad_x, x.clipped)
    if needs[1]:
        registry.zero_clipped(grad_w, w.clipped)
    return grad_x if needs[0] else None, grad_w if needs[1] else None, grad_bias if needs[2] else None


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    entries: Tensor,
    residual: Tensor | None,
    bounds: Tensor,
    planes: Tensor | None,
    check: Tensor | None,
    settings: Settings,
    dtype: torch.dtype,
    channels_last: bool,
) -> tuple[Tensor, Operand, Operand]:
    qx, qw = quantize_input(x, bounds, settings), quantize_weight(weight, settings)
    geometry, check = settings.geometry, entries.sum() if entries.is_floating_point() else check
    if (skipped := _skipped_values(qx, settings)) is not None:
        w_values = _values(qw, NO_PADDING, torch.float32, True)
        excess = torch.conv2d(skipped, w_values, None, geometry.stride, 0, geometry.dilation, geometry.groups)
        residual = -excess if residual is None else residual - excess
    operands = qx.index, qw.index, entries, list(geometry), list(settings.table), qx.grids, qw.grids
    plan = settings.kernel, planes, list(settings.factor_layout)
    return registry.table_conv(*operands, bias, residual, check, dtype, channels_last, *plan), qx, qw


class TableConvolution(torch.autograd.Function):
    """Saves one byte per operand and one bit for whether it was clipped."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        entries: Tensor,
        residual: Tensor | None,
        bounds: Tensor,
        planes: Tensor | None,
        check: Tensor | None,
        settings: Settings,
        dtype: torch.dtype,
        channels_last: bool,
    ) -> Tensor:
        out, qx, qw = _forward(
            x, weight, bias, entries, residual, bounds, planes, check, settings, dtype, channels_last
        )
        ctx.save_for_backward(*qx, *qw)
        ctx.settings, ctx.table_shape, ctx.channels_last = settings, list(entries.shape), channels_last
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, settings, needs = ctx.saved_tensors, ctx.settings, ctx.needs_input_grad
        x, w = Operand(*saved[:3]), Operand(*saved[3:])
        grad_x = grad_w = grad_bias = grad_table = None
        if needs[0] or needs[1] or needs[2]:
            grad_x, grad_w, grad_bias = _operand_gradients(grad, x, w, settings, ctx.channels_last, needs[:3])
        if needs[3]:
            options = ctx.table_shape, list(settings.geometry), bool(settings.table.skip_zeros), x.grids, w.grids, 0
            grad_table = registry.table_gradient(x.index, w.index, grad, *options)
        return grad_x, grad_w, grad_bias, grad_table, grad if needs[4] else None, *[None] * 6


def output_dtype(x: Tensor) -> torch.dtype:
    """That of torch's own convolution."""
    kind = x.device.type
    if x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def table_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    entries: Tensor,
    residual: Tensor | None,
    bounds: Tensor,
    planes: Tensor | None,
    check: Tensor | None,
    settings: Settings,
) -> Tensor:
    """The output is channels-last if the input or the weight is, as in torch.

    `planes` are those of a fixed table's factors, and `check` is NaN if they are stale.
    """
    dtype = output_dtype(x)
    channels_last = is_channels_last(x) or (is_channels_last(weight) and weight.stride(3) > 1)
    narrow = torch.float32 if dtype == torch.float64 else dtype
    out = TableConvolution.apply(
        x, weight, bias, entries, residual, bounds, planes, check, settings, narrow, channels_last
    )
    return out if dtype == narrow else out.to(dtype)
