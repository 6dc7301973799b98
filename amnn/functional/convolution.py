"""The approximate convolution on float tensors, with its gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops import registry
from ..ops.formats import INT32_DEPTH, RESIDUAL, ZERO, Plan, TableFormat
from ..ops.geometry import PAD_MODES, Geometry, Padding, is_channels_last
from .prepared import PreparedForward
from .settings import Inputs, Settings

NO_PADDING = Padding()


class Call(NamedTuple):
    """`dtype` is the output's. With `prepared`, the forward pass skips the operators."""

    settings: Settings
    dtype: torch.dtype
    channels_last: bool
    prepared: PreparedForward | None = None


class Operand(NamedTuple):
    """What `registry.quantize` returns."""

    indices: Tensor
    clipped: Tensor
    grids: Tensor


def quantize_input(x: Tensor, bounds: Tensor, settings: Settings) -> Operand:
    return Operand(*registry.quantize(x.detach(), bounds, "tensor", list(settings.x_codes), list(settings.padding)))


def quantize_weight(weight: Tensor, settings: Settings, bounds: Tensor | None = None) -> Operand:
    """With `bounds`, the whole tensor has that range."""
    granularity = settings.granularity if bounds is None else "tensor"
    return Operand(*registry.quantize(weight.detach(), bounds, granularity, list(settings.w_codes), list(NO_PADDING)))


def integer_sums(
    x: Tensor, w: Tensor, table: Tensor, form: TableFormat, geometry: Geometry, channels_last: bool, plan: Plan
) -> Tensor:
    """Of padded NHWC and OHWI indices."""
    dtype = torch.int32 if w[0].numel() <= INT32_DEPTH else torch.int64
    choice = plan.kernel, plan.planes, list(plan.layout)
    return registry.table_conv(x, w, table, list(geometry), list(form), *[None] * 5, dtype, channels_last, *choice)


def values_of(operand: Operand, crop: Padding, dtype: torch.dtype, channels_last: bool) -> Tensor:
    return registry.dequantize(operand.indices, operand.grids, list(crop), dtype, channels_last)


def _skipped_values(x: Operand, settings: Settings) -> Tensor | None:
    """The value of the code of 0.0 wherever that is skipped, if it is not exactly 0."""
    if not settings.skips_inexact_zero:
        return None
    return (x.indices == x.grids[0, 0, ZERO]).permute(0, 3, 1, 2) * x.grids[0, 0, RESIDUAL]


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


def _operand_gradients(
    grad: Tensor, x: Operand, w: Operand, settings: Settings, channels_last: bool, needs: Sequence[bool]
) -> tuple[Any, Any, Any]:
    """Straight through: the convolution's backward on the dequantized operands, zeroed where they were clipped."""
    pad = settings.padding
    # torch can supply the padding itself if that is symmetric and worth exactly 0.
    implicit = pad.mode == 0 and pad.left == pad.right and pad.top == pad.bottom and settings.zero_is_exact
    crop = pad if implicit else NO_PADDING

    def values(operand: Operand, border: Padding, needed: bool) -> Tensor:
        if needed:
            return values_of(operand, border, grad.dtype, channels_last)
        batch, height, width, channels = operand.indices.shape
        return grad.new_empty(1).expand(batch, channels, height - 2 * border.top, width - 2 * border.left)

    x_values, w_values = values(x, crop, needs[1]), values(w, NO_PADDING, needs[0])
    if needs[1] and (skipped := _skipped_values(x, settings)) is not None:
        x_values = x_values - skipped.to(grad.dtype)
    grad_x, grad_w, grad_bias = float_backward(
        grad, x_values, w_values, settings.geometry, [crop.top, crop.left], needs
    )
    if needs[0]:
        grad_x = grad_x if implicit or not any(pad.sides) else _fold_padding(grad_x, pad)
        registry.zero_clipped(grad_x, x.clipped)
    if needs[1]:
        registry.zero_clipped(grad_w, w.clipped)
    return grad_x if needs[0] else None, grad_w if needs[1] else None, grad_bias if needs[2] else None


def _forward(inputs: Inputs, call: Call) -> tuple[Tensor, ...]:
    """The output, then the fields of both quantized operands."""
    x, weight, bias, entries, residual, bounds, planes, check = inputs
    check = entries.sum() if entries.is_floating_point() else check
    if call.prepared is not None:
        return call.prepared(inputs, check)
    settings, geometry = call.settings, call.settings.geometry
    qx, qw = quantize_input(x, bounds, settings), quantize_weight(weight, settings)
    if (skipped := _skipped_values(qx, settings)) is not None:
        w_values = values_of(qw, NO_PADDING, torch.float32, True)
        excess = torch.conv2d(skipped, w_values, None, geometry.stride, 0, geometry.dilation, geometry.groups)
        residual = -excess if residual is None else residual - excess
    operands = qx.indices, qw.indices, entries, list(geometry), list(settings.table), qx.grids, qw.grids
    plan = settings.kernel, planes, list(settings.factor_layout)
    return registry.table_conv(*operands, bias, residual, check, call.dtype, call.channels_last, *plan), *qx, *qw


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
        call: Call,
    ) -> Tensor:
        out, *saved = _forward(Inputs(x, weight, bias, entries, residual, bounds, planes, check), call)
        ctx.save_for_backward(*saved)
        ctx.call, ctx.table_shape = call, entries.shape
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, settings, needs = ctx.saved_tensors, ctx.call.settings, ctx.needs_input_grad
        x, w = Operand(*saved[:3]), Operand(*saved[3:])
        grad_x = grad_w = grad_bias = grad_table = None
        if needs[0] or needs[1] or needs[2]:
            grad_x, grad_w, grad_bias = _operand_gradients(grad, x, w, settings, ctx.call.channels_last, needs[:3])
        if needs[3]:
            options = list(ctx.table_shape), list(settings.geometry), bool(settings.table.skip_zeros), x.grids, w.grids
            grad_table = registry.table_gradient(x.indices, w.indices, grad, *options)
        return grad_x, grad_w, grad_bias, grad_table, grad if needs[4] else None, None, None, None, None


def output_dtype(x: Tensor) -> torch.dtype:
    """That of torch's own convolution, except that kernels write float64 as float32."""
    if x.dtype == torch.float64:
        return torch.float32
    kind = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


def output_is_channels_last(x: Tensor, weight: Tensor) -> bool:
    """If the input or the weight is, as in torch."""
    return is_channels_last(x) or (is_channels_last(weight) and weight.stride(3) > 1)


def table_convolution(inputs: Inputs, call: Call) -> Tensor:
    out = TableConvolution.apply(*inputs, call)
    return out.double() if inputs.x.dtype == torch.float64 else out
