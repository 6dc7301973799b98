"""The approximate convolution on float tensors, with its gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops import registry
from ..ops.geometry import is_channels_last
from .backward import operand_gradients
from .estimators import Estimator
from .operands import NO_PADDING, Operand, quantize_input, quantize_weight, skipped_values, values_of
from .prepared import PreparedForward
from .settings import Inputs, Settings


class Call(NamedTuple):
    """`dtype` is the output's. With `prepared`, the forward pass skips the operators."""

    settings: Settings
    dtype: torch.dtype
    channels_last: bool
    prepared: PreparedForward | None = None


def _forward(inputs: Inputs, call: Call) -> tuple[Tensor, ...]:
    """The output, then the fields of both quantized operands."""
    x, weight, bias, entries, residual, bounds, planes, check = inputs
    check = entries.sum() if entries.is_floating_point() else check
    if call.prepared is not None:
        return call.prepared(inputs, check)
    settings, geometry = call.settings, call.settings.geometry
    qx, qw = quantize_input(x, bounds, settings), quantize_weight(weight, settings)
    if (skipped := skipped_values(qx, settings)) is not None:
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
        gradient_tables: Tensor | None,
        estimator: Estimator,
        call: Call,
    ) -> Tensor:
        out, *saved = _forward(Inputs(x, weight, bias, entries, residual, bounds, planes, check), call)
        ctx.save_for_backward(*saved, None if estimator is None else entries, gradient_tables)
        ctx.call, ctx.estimator, ctx.table_shape = call, estimator, entries.shape
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, settings, needs = ctx.saved_tensors, ctx.call.settings, ctx.needs_input_grad
        x, w = Operand(*saved[:3]), Operand(*saved[3:6])
        grad_x = grad_w = grad_bias = grad_table = None
        if needs[0] or needs[1] or needs[2]:
            grad_x, grad_w, grad_bias = operand_gradients(
                grad, x, w, settings, ctx.call.channels_last, needs[:3], ctx.estimator, *saved[6:]
            )
        if needs[3]:
            options = list(ctx.table_shape), list(settings.geometry), bool(settings.table.skip_zeros), x.grids, w.grids
            grad_table = registry.table_gradient(x.indices, w.indices, grad, *options)
        return grad_x, grad_w, grad_bias, grad_table, grad if needs[4] else None, *[None] * 6


def output_dtype(x: Tensor) -> torch.dtype:
    """That of torch's own convolution, except that kernels write float64 as float32."""
    if x.dtype == torch.float64:
        return torch.float32
    kind = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


def output_is_channels_last(x: Tensor, weight: Tensor) -> bool:
    """If the input or the weight is, as in torch."""
    return is_channels_last(x) or (is_channels_last(weight) and weight.stride(3) > 1)


def table_convolution(inputs: Inputs, call: Call, estimator: Estimator, gradient_tables: Tensor | None) -> Tensor:
    out = TableConvolution.apply(*inputs, gradient_tables, estimator, call)
    return out.double() if inputs.x.dtype == torch.float64 else out
