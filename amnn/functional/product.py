"""The table product on float tensors, with its gradients. Convolutions, linear layers and attention all call it."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..multipliers.base import BaseMultiplier
from ..ops import traced
from ..ops.backends import backend_for
from ..ops.geometry import Sliding, is_channels_last, resolve
from ..ops.internals import is_plain, quick_apply
from ..ops.native_plan import plan_for
from ..ops.plan import Output, Plan, Shapes
from ..ops.registry import LIBRARY
from ..ops.saved import Columns, Operand
from ..ops.settings import TABLE_SIDE, FactorLayout, Inputs, Motion, Settings, TableFormat, decoded
from ..ops.tracking import track_range
from ..quantization.config import QuantConfig, code_formats, weight_granularity
from .backward import Call, gradients, save_for_backward
from .estimators import Estimator

_NAMES = {"entries": "table", "x_bounds": "activation range", "active": "mask"}


def _settings(
    table: TableFormat, factors: FactorLayout, quant: QuantConfig, kernel: str, sliding: Sliding, w_shape: Any
) -> Settings:
    geometry, padding = resolve(w_shape[2:], sliding)
    x_codes, w_codes = code_formats(quant, table)
    table, granularity = table._replace(skip_zeros=int(quant.skip_zeros)), weight_granularity(quant, w_shape)
    return Settings(geometry, padding, x_codes, w_codes, table, factors, granularity, kernel)


_known_settings = lru_cache(maxsize=4096)(_settings)


def settings_for(
    multiplier: BaseMultiplier, quant: QuantConfig, kernel: str, sliding: Sliding, weight: Tensor
) -> Settings:
    make = _known_settings if is_plain(weight) else _settings
    return make(multiplier.table_format, multiplier.factor_layout, quant, kernel, sliding, weight.shape)


def plan_of(x: Tensor, weight: Tensor, settings: Settings) -> Plan:
    """The plan that runs, or under tracing one that stands for it. An error says why the shapes do not fit."""
    if not x.is_floating_point():
        raise ValueError(f"the input must hold floats, not {x.dtype}")
    if is_plain(x, weight):
        return _real_plan(x, weight, settings)
    return traced.TracedPlan(Shapes(x.shape, weight.shape, settings))


def _real_plan(x: Tensor, weight: Tensor, settings: Settings) -> Plan:
    return plan_for(Shapes(x.shape, weight.shape, settings), backend_for(x.device))


def kernel_of(x: Tensor, weight: Tensor, settings: Settings) -> str:
    """The name of the kernel that multiplies these."""
    return _real_plan(x, weight, settings).choice.kernel


def output_of(x: Tensor, weight: Tensor) -> Output:
    """The type and layout that torch's own convolution gives, except that kernels write float64 as float32."""
    kind, dtype = "cuda" if x.is_cuda else x.device.type, x.dtype
    if dtype is torch.float64:
        dtype = torch.float32
    elif kind != "meta" and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    return Output(dtype, is_channels_last(x) or (is_channels_last(weight) and weight.stride(3) > 1))


def _check(inputs: Inputs, plan: Plan) -> None:
    device = inputs.x.device
    for position, other in enumerate(inputs):
        if other is not None and other.device != device:
            name = _NAMES.get(Inputs._fields[position], Inputs._fields[position])
            raise ValueError(f"the input is on the device {device}, but the {name} is on {other.device}")
    if inputs.bias is not None and inputs.bias.shape != inputs.weight.shape[:1]:
        raise ValueError(
            f"the bias must have the shape {tuple(inputs.weight.shape[:1])}, not {tuple(inputs.bias.shape)}"
        )
    if inputs.residual is not None and inputs.residual.shape != plan.out_shape:
        raise ValueError(
            f"the residual must have the output's shape {plan.out_shape}, not {tuple(inputs.residual.shape)}"
        )
    if inputs.w_stretch is not None and inputs.w_stretch.shape != (plan.layout.w.grid_images,):
        raise ValueError(
            f"the learned clipping has the shape {tuple(inputs.w_stretch.shape)}, which does not fit the weight"
        )
    if plan.settings.chooses_columns and (inputs.shares is None or inputs.shares.shape != (TABLE_SIDE,)):
        raise ValueError(f"the table scheme needs the shares of {TABLE_SIDE} activation indices")


class _Direct(torch.autograd.Function):
    """Runs the plan at once. It saves one byte per operand, and one bit for whether that was clipped."""

    @staticmethod
    def forward(ctx: Any, call: Call, inputs: Inputs, motion: Motion | None, *_: Tensor | None) -> Tensor:
        saved = call.plan.new_saved(inputs.x, False)
        out = call.plan.forward(inputs, motion, call.output, saved)
        save_for_backward(ctx, call, inputs, saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # a second derivative must fail, and not be zero
            return once_differentiable(_Direct.backward)(ctx, grad)
        return None, None, None, *gradients(ctx, ctx.needs_input_grad[3:], grad)


_apply_direct = quick_apply(_Direct)


def _through_operator(call: Call, inputs: Inputs) -> tuple[Tensor, Tensor]:
    return traced.layer_forward(*inputs, call.plan.settings.encoded(), *call.output, call.estimator is None)


class _Traced(torch.autograd.Function):
    """The same through the operators, in the form that torch.compile and torch.func take."""

    @staticmethod
    def forward(call: Call, *tensors: Any) -> tuple[Tensor, Tensor]:
        return _through_operator(call, Inputs(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        (call, *tensors), (_, saved) = inputs, output
        save_for_backward(ctx, call, Inputs(*tensors), saved)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = gradients(ctx, ctx.needs_input_grad[1:], grad)
        return None, *grads, *[None] * (len(Inputs._fields) - len(grads))


def _exported_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """An exported program holds the operator without the Function around it, and so without an estimator."""
    (*tensors, settings, dtype, channels_last, ctx.straight_through), (_, saved) = inputs, output
    own = Inputs(*tensors)
    plan = traced.TracedPlan(Shapes(own.x.shape, own.weight.shape, decoded(settings)))
    save_for_backward(ctx, Call(plan, Output(dtype, channels_last), None), own, saved)


@once_differentiable
def _exported_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.straight_through:
        raise RuntimeError("an exported program has only gradient='ste'; differentiate the model itself instead")
    grads = gradients(ctx, ctx.needs_input_grad, grad)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


torch.library.register_autograd("amnn::layer_forward", _exported_backward, setup_context=_exported_context, lib=LIBRARY)


class Quantized(NamedTuple):
    """Both operands and, under the table scheme, the fit of the table's columns."""

    x: Operand
    w: Operand
    columns: Columns | None


@torch.no_grad()
def quantized(inputs: Inputs, settings: Settings) -> Quantized:
    """What the product would multiply."""
    plan = _real_plan(inputs.x, inputs.weight, settings)
    _check(inputs, plan)
    plan.quantize(inputs, None, saved := plan.new_saved(inputs.x, False))
    return Quantized(plan.layout.x.within(saved), plan.layout.w.within(saved), plan.layout.columns(saved))


def float_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, settings: Settings
) -> Tensor:
    """The same convolution without quantization or table."""
    geometry, pad = settings.geometry, settings.padding
    if x.shape[2:] == weight.shape[2:] == (1, 1) and geometry.groups == 1 and not any(pad.sides):
        out = torch.nn.functional.linear(x.flatten(1), weight.flatten(1), bias)[:, :, None, None]
    else:
        implicit = pad.mode == 0 and pad.left == pad.right and pad.top == pad.bottom
        x, sides = (x, (pad.top, pad.left)) if implicit else (pad.apply(x), (0, 0))
        out = torch.conv2d(x, weight, bias, geometry.stride, sides, geometry.dilation, geometry.groups)
    return out if residual is None else out + residual


def table_product(plan: Plan, inputs: Inputs, motion: Motion | None, estimator: Estimator | None) -> Tensor:
    """The convolution of `inputs.x` with `inputs.weight` through the table. `motion` moves the range first."""
    x = inputs.x
    _check(inputs, plan)
    call = Call(plan, output_of(x, inputs.weight), estimator)
    if type(plan) is not traced.TracedPlan and is_plain(*inputs):
        if torch.is_grad_enabled():
            trained = inputs.weight, inputs.bias, inputs.residual, inputs.entries, inputs.x_stretch, inputs.w_stretch
            out = _apply_direct(call, inputs, motion, x, *trained)
        else:
            out = plan.forward(inputs, motion, call.output, plan.new_saved(x, False))
    else:
        if motion is not None:
            motion.seen.copy_(
                track_range(x.detach(), inputs.x_bounds, motion.shrink, motion.momentum, motion.holds_zero)
            )
        out, _ = _Traced.apply(call._replace(plan=traced.TracedPlan(plan.shapes)), *inputs)
    return out.double() if x.dtype is torch.float64 else out
