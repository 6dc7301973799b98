"""This module computes the table product on float tensors, with its gradients.

Convolutions, linear layers and attention all call it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from amnn.functional.autocast import autocast_dtype
from amnn.functional.backward import Call, gradients, save_for_backward
from amnn.functional.bound import KeptWeights, bound_plan, bound_product
from amnn.functional.estimators import Estimator
from amnn.kernels.backends import backend_for, forced
from amnn.kernels.geometry import Sliding, is_channels_last, resolve
from amnn.kernels.plans import traced
from amnn.kernels.plans.plan import Output, Plan, Shapes
from amnn.kernels.plans.planning import plan_for
from amnn.kernels.plans.saved import Columns, Operand
from amnn.kernels.settings import PLAIN_DATAPATH, Datapath, Inputs, Motion, Settings, decoded
from amnn.kernels.tracking import track_range
from amnn.multipliers.base import BaseMultiplier, KernelTable
from amnn.native.internals import are_plain_types, is_plain, quick_apply
from amnn.native.registry import LIBRARY
from amnn.native.structs import TABLE_SIDE
from amnn.quantization.config import QuantConfig, code_formats, weight_granularity

_NAMES = {"entries": "table", "x_bounds": "activation range", "active": "mask"}

_TRAINED_INPUTS = Inputs._fields.index("w_stairs") + 1

_known_calls: dict[Any, Call] = {}
_MAX_KNOWN_CALLS = 4096


def settings_for(
    multiplier: BaseMultiplier,
    quant: QuantConfig,
    kernel: str,
    sliding: Sequence[Any],
    weight: Tensor,
    rows: str = "none",
    datapath: Datapath = PLAIN_DATAPATH,
) -> Settings:
    """Returns the settings of a product.

    `sliding` has the fields of `Sliding`, and `rows` is one of `ROWS`.
    """
    geometry, padding = resolve(weight.shape[2:], Sliding(*sliding))
    table = multiplier.table_format
    x_codes, w_codes = code_formats(quant, table)
    granularity = weight_granularity(quant, weight.shape)
    table = table._replace(skip_zeros=int(quant.skip_zeros))
    factors = multiplier.factor_layout
    return Settings(geometry, padding, x_codes, w_codes, table, factors, granularity, kernel, rows, datapath)


def _real_plan(x: Tensor, weight: Tensor, settings: Settings) -> Plan:
    return plan_for(Shapes(x.shape, weight.shape, settings), backend_for(x.device))


def kernel_of(x: Tensor, weight: Tensor, settings: Settings) -> str:
    """Returns the name of the kernel that multiplies these."""
    return _real_plan(x, weight, settings).kernel_name(x.device)


def new_call(x: Tensor, weight: Tensor, settings: Settings) -> Call:
    """Returns the plan and the kind of output for these tensors.

    The output has the type and layout of torch's own convolution, except that kernels write float64 as float32.
    """
    if not x.is_floating_point():
        raise ValueError(f"the input must hold floats, not {x.dtype}")
    plan = (
        _real_plan(x, weight, settings)
        if is_plain(x, weight)
        else traced.TracedPlan(Shapes(x.shape, weight.shape, settings))
    )
    dtype = torch.float32 if x.dtype is torch.float64 else autocast_dtype(x) or x.dtype
    return Call(plan, Output(dtype, is_channels_last(x) or (is_channels_last(weight) and weight.stride(3) > 1)))


class LayerCalls:
    """Remembers a layer's last kind of call, and the weight that it quantized for an evaluation."""

    def __init__(self) -> None:
        self._last: tuple[Any, Any] = None, None
        self._weights = KeptWeights()

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes a copy start empty, whichever way a subclass of the layer copies its attributes."""
        return LayerCalls, ()

    def call_for(
        self,
        x: Tensor,
        weight: Tensor,
        multiplier: BaseMultiplier,
        quant: QuantConfig,
        kernel: str,
        sliding: Sequence[Any],
        rows: str,
        datapath: Datapath,
    ) -> Call:
        """Checks the shapes and finds the plan, or remembers both from an earlier call of the same kind."""
        if not is_plain(x, weight):
            return new_call(x, weight, settings_for(multiplier, quant, kernel, sliding, weight, rows, datapath))
        tensors = x.shape, x.stride(), x.dtype, x.device, weight.shape, weight.stride(), weight.dtype, autocast_dtype(x)
        key = (
            tensors,
            multiplier.table_format,
            multiplier.factor_layout,
            quant,
            kernel,
            sliding,
            rows,
            datapath,
            forced(),
        )
        last_key, call = self._last
        if key == last_key:
            return call
        call = _known_calls.get(key)
        if call is None:
            if len(_known_calls) >= _MAX_KNOWN_CALLS:
                _known_calls.clear()
            settings = settings_for(multiplier, quant, kernel, sliding, weight, rows, datapath)
            call = _known_calls[key] = new_call(x, weight, settings)
        self._last = key, call
        return call

    def product(self, call: Call, inputs: Inputs, motion: Motion | None, estimator: Estimator | None) -> Tensor:
        """Returns what `table_product` does, through a bound plan where the call is a usual one."""
        is_usual = estimator is None and inputs.residual is None and inputs.active is None
        is_traced = type(call.plan) is traced.TracedPlan or not are_plain_types(inputs)
        plan = bound_plan(call) if is_usual and not is_traced and inputs.entries.dtype is torch.int32 else None
        if plan is None:
            return table_product(call, inputs, motion, estimator)
        if motion is None and not torch.is_grad_enabled() and self._weights.suits(inputs):
            out = self._weights.product(call, plan, inputs)
        else:
            out = bound_product(plan, inputs, motion)
        return table_product(call, inputs, motion, estimator) if out is None else out


def inputs_for(table: KernelTable, x: Tensor, weight: Tensor, x_bounds: Tensor, **others: Any) -> Inputs:
    """Returns the tensors of a call that learns no range. `others` are any further fields."""
    operands = x, weight, None, None, table.entries, None, None, table.x_stairs, table.w_stairs, x_bounds
    return Inputs(*operands, planes=table.planes, check=table.check)._replace(**others)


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
    if plan.chooses_columns and (inputs.shares is None or inputs.shares.shape != (TABLE_SIDE,)):
        raise ValueError(f"the table scheme needs the shares of {TABLE_SIDE} activation indices")


class _Direct(torch.autograd.Function):
    """Runs the plan at once. It saves one byte per operand, and one bit for whether that was clipped."""

    @staticmethod
    def forward(ctx: Any, others: tuple[Call, Estimator | None, Inputs, Motion | None], *_: Tensor | None) -> Tensor:
        call, estimator, inputs, motion = others
        saved = call.plan.new_saved(inputs.x)
        out = call.plan.forward(inputs, motion, call.output, saved)
        save_for_backward(ctx, call, estimator, inputs, saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # a second derivative must fail, and not be zero
            return once_differentiable(_Direct.backward)(ctx, grad)
        return None, *gradients(ctx.call, ctx.estimator, ctx.saved_tensors, ctx.needs_input_grad[1:], grad)


_apply_direct = quick_apply(_Direct)


class _Traced(torch.autograd.Function):
    """The same through the operators, in the form that torch.compile and torch.func take."""

    @staticmethod
    def forward(call: Call, estimator: Estimator | None, *tensors: Any) -> tuple[Tensor, Tensor]:
        return traced.layer_forward(*tensors, call.plan.settings.encoded(), *call.output, estimator is None)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        call, estimator, *tensors = inputs
        _, saved = output
        save_for_backward(ctx, call, estimator, Inputs(*tensors), saved)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = gradients(ctx.call, ctx.estimator, ctx.saved_tensors, ctx.needs_input_grad[2:], grad)
        return None, None, *grads, *[None] * (len(Inputs._fields) - len(grads))


def _exported_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """Saves what the backward pass of an exported program needs.

    An exported program holds the operator without the Function around it, and so without an estimator.
    """
    (*tensors, settings, dtype, channels_last, ctx.straight_through) = inputs
    _, saved = output
    operands = Inputs(*tensors)
    plan = traced.TracedPlan(Shapes(operands.x.shape, operands.weight.shape, decoded(settings)))
    save_for_backward(ctx, Call(plan, Output(dtype, channels_last)), None, operands, saved)


@once_differentiable
def _exported_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.straight_through:
        raise RuntimeError("an exported program has only gradient='ste'; differentiate the model itself instead")
    grads = gradients(ctx.call, ctx.estimator, ctx.saved_tensors, ctx.needs_input_grad, grad)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


torch.library.register_autograd("amnn::layer_forward", _exported_backward, setup_context=_exported_context, lib=LIBRARY)


class Quantized(NamedTuple):
    """Both operands and, under the table scheme, the fit of the table's columns."""

    x: Operand
    w: Operand
    columns: Columns | None


@torch.no_grad()
def quantized(inputs: Inputs, settings: Settings) -> Quantized:
    """Returns what the product would multiply."""
    plan = _real_plan(inputs.x, inputs.weight, settings)
    _check(inputs, plan)
    saved = plan.new_saved(inputs.x)
    plan.quantize(inputs, None, saved)
    return Quantized(plan.layout.x.within(saved), plan.layout.w.within(saved), plan.layout.columns(saved))


def float_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, settings: Settings
) -> Tensor:
    """Returns the same convolution without quantization or table."""
    geometry = settings.geometry
    pad = settings.padding
    if x.shape[2:] == weight.shape[2:] == (1, 1) and geometry.groups == 1 and not any(pad.sides):
        out = torch.nn.functional.linear(x.flatten(1), weight.flatten(1), bias)[:, :, None, None]
    else:
        x, sides = (x, (pad.top, pad.left)) if pad.is_like_torch else (pad.apply(x), (0, 0))
        # A view of the weight keeps a parent that watches for the parameter itself from taking this call.
        out = torch.conv2d(x, weight[:], bias, geometry.stride, sides, geometry.dilation, geometry.groups)
    return out if residual is None else out + residual


def table_product(call: Call, inputs: Inputs, motion: Motion | None, estimator: Estimator | None) -> Tensor:
    """Returns the convolution of `inputs.x` with `inputs.weight` through the table. `motion` moves the range first."""
    x = inputs.x
    plan = call.plan
    _check(inputs, plan)
    if type(plan) is not traced.TracedPlan and are_plain_types(inputs):
        if torch.is_grad_enabled():
            out = _apply_direct((call, estimator, inputs, motion), *inputs[:_TRAINED_INPUTS])
        else:
            out = plan.forward(inputs, motion, call.output, plan.new_saved(x))
    else:
        if motion is not None:
            motion.seen.copy_(
                track_range(x.detach(), inputs.x_bounds, motion.shrink, motion.momentum, motion.holds_zero, False)
            )
        out, _ = _Traced.apply(call._replace(plan=traced.TracedPlan(plan.shapes)), estimator, *inputs)
    return out.double() if x.dtype is torch.float64 else out
