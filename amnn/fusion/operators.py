"""This module holds the operators behind the norms and the padding.

They exist for CUDA alone; torch's own are their reference.

Like a layer, each has a plan for every shape, so a call only allocates and makes one native call.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from amnn.kernels.backends import backend_for
from amnn.kernels.geometry import PAD_MODES, is_channels_last, memory_format
from amnn.kernels.native_backend import address
from amnn.native import structs
from amnn.native.registry import operator
from amnn.native.structs import DTYPES

ACTIVATIONS = (None, "relu", "silu")

_PACK_BYTES = 16
_COEFFICIENT_BYTES = 16  # of one channel


def _aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % _PACK_BYTES else x


def _floats(parameter: Tensor | None) -> Tensor | None:
    if parameter is None:
        return None
    ready = parameter.dtype is torch.float32 and parameter.is_contiguous()
    return _aligned(parameter if ready else parameter.float().contiguous())


def _ordered(x: Tensor | None, like: Tensor) -> Tensor | None:
    """Returns `x` with the dense strides and the type of `like`, aligned."""
    if x is None or (x.stride() == like.stride() and x.dtype is like.dtype and x.data_ptr() % _PACK_BYTES == 0):
        return x
    return torch.empty_like(like).copy_(x)


def _pack_values(dtype: torch.dtype, inner: int) -> int:
    values = _PACK_BYTES // dtype.itemsize
    return values if inner % values == 0 else 1


def channels_are_last(x: Tensor) -> bool:
    """Returns whether the channels of a tensor [N, C, ...] are last in memory. With a single position they are."""
    shape = x.shape
    strides = x.stride()
    return (strides[1] < strides[-1] and shape[1] > 1) or prod(shape[2:]) == 1


class _ChannelPlan:
    """The saved bytes hold each channel's coefficients and then, if `masked`, bits that say which values passed."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, last: bool, groups: int, masked: bool) -> None:
        images, channels, *sides = shape
        self.positions = prod(sides)
        self.sets = images if groups else 1
        self.pack_values = _pack_values(dtype, channels if last else self.positions)
        inner = [prod(sides[i + 1 :]) * (channels if last else 1) for i in range(len(sides))]
        self.strides = channels * self.positions, 1 if last else self.positions, *inner
        self.passed_at = _COEFFICIENT_BYTES * self.sets * channels
        self.saved_bytes = self.passed_at + (prod(shape) // self.pack_values if masked else 0)


class _NativeChannelPlan(_ChannelPlan):
    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        last: bool,
        groups: int,
        masked: bool,
        activation: int,
        measured: bool,
        backend: Any,
    ) -> None:
        super().__init__(shape, dtype, last, groups, masked)
        options = DTYPES[dtype], last, self.pack_values > 1, activation, measured
        self.backend, self.record = backend, structs.Norm(shape[0], self.positions, shape[1], groups, *options)
        self.workspace_bytes = backend.ask("channel_norm_bytes", self.record)


_native_channel_plan = lru_cache(maxsize=4096)(_NativeChannelPlan)


def _channel_plan(real: bool, x: Tensor, last: bool, groups: int, masked: bool, activation: int, measured: bool) -> Any:
    if not real:
        return _ChannelPlan(x.shape, x.dtype, last, groups, masked)
    return _native_channel_plan(
        x.shape, x.dtype, last, groups, masked, activation, measured, backend_for(x.device, True)
    )


def saves_bits(has_residual: bool, activation: int) -> bool:
    """Returns whether the backward pass needs only a bit for each value, as it does with a residual and a ReLU."""
    return has_residual and ACTIVATIONS[activation] == "relu"


@operator(
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
    "Tensor(c!)? batches, int groups, int activation, bool measured, bool last, float momentum, float eps) "
    "-> (Tensor, Tensor)"
)
def channel_norm(
    real: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    groups: int,
    activation: int,
    measured: bool,
    last: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Returns the output, whose channels are `last` or not, and the bytes that the backward pass needs.

    Statistics are per image with `groups`, or else for the batch. If they are `measured` they move the running ones;
    if not, they come from those, or are 0 and 1. `batches` goes up by one.
    """
    masked = saves_bits(residual is not None, activation)
    plan = _channel_plan(real, x, last, groups, masked, activation, measured)
    out = x.new_empty_strided(x.shape, plan.strides)
    saved = x.new_empty(plan.saved_bytes, dtype=torch.uint8)
    if not real:
        return out, saved
    if batches is not None and batches.dtype is not torch.int64:
        batches.add_(1)  # out of the kernel's reach
        batches = None
    weight = _floats(weight)
    bias = _floats(bias)
    mean = _floats(running_mean)
    variance = _floats(running_var)
    parameters = structs.Parameters(*map(address, (weight, bias, mean, variance, batches)), momentum, eps)
    ordered = _ordered(x, out)
    residual = _ordered(residual, out)
    workspace = saved.new_empty(plan.workspace_bytes)
    passed = saved.data_ptr() + plan.passed_at if masked else 0
    tensors = structs.Tensors(address(ordered), address(residual), 0, passed, saved.data_ptr(), out.data_ptr())
    plan.backend.run("channel_norm", plan.record, parameters, tensors, workspace.data_ptr())
    for running, wide in ((running_mean, mean), (running_var, variance)):
        if running is not wide and measured and running is not None and wide is not None:
            running.copy_(wide)
    return out, saved


@operator(
    "(Tensor grad, Tensor x, Tensor saved, Tensor? residual, int groups, int activation, bool measured, bool last, "
    "bool masked, bool for_residual) -> Tensor[]"
)
def channel_norm_backward(
    real: bool,
    grad: Tensor,
    x: Tensor,
    saved: Tensor,
    residual: Tensor | None,
    groups: int,
    activation: int,
    measured: bool,
    last: bool,
    masked: bool,
    for_residual: bool,
) -> list[Tensor]:
    """Returns the gradients of x, of [weight or bias, channel] and, if asked for, of the residual."""
    plan = _channel_plan(real, x, last, groups, masked, activation, measured)
    channels = x.shape[1]
    grad_x = x.new_empty_strided(x.shape, plan.strides)
    grad_residual = torch.empty_like(grad_x) if for_residual else None
    parameters = x.new_empty((2, plan.sets, channels) if groups else (2, channels), dtype=torch.float32)
    if real:
        inputs = _ordered(x, grad_x), _ordered(residual, grad_x), _ordered(grad, grad_x)
        passed = saved.data_ptr() + plan.passed_at if masked else 0
        workspace = saved.new_empty(plan.workspace_bytes)
        tensors = structs.Tensors(
            *map(address, inputs), passed, saved.data_ptr(), grad_x.data_ptr(), address(grad_residual)
        )
        plan.backend.run("channel_norm_backward", plan.record, tensors, workspace.data_ptr(), parameters.data_ptr())
    grads = [grad_x, parameters.sum(1) if groups else parameters]
    return grads if grad_residual is None else [*grads, grad_residual]


@lru_cache(maxsize=4096)
def _rows_plan(
    values: int, width: int, dtype: torch.dtype, activation: int, eps: float, backend: Any
) -> tuple[Any, int]:
    """Returns the record, and the number of partial sums of the weight's gradient."""
    record = structs.Rows(values // width, width, DTYPES[dtype], _pack_values(dtype, width) > 1, activation, eps)
    return record, backend.ask("rms_norm_lines", record)


@operator("(Tensor x, Tensor? weight, int width, int activation, float eps) -> (Tensor, Tensor)")
def rms_norm(
    real: bool, x: Tensor, weight: Tensor | None, width: int, activation: int, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the norm of each `width` values in a row, and each row's inverse root mean square."""
    out = x.new_empty(x.shape)
    inverses = x.new_empty(x.numel() // width, dtype=torch.float32)
    if real:
        backend = backend_for(x.device, True)
        ordered = _ordered(x, out)
        weight = _floats(weight)
        record, _ = _rows_plan(x.numel(), width, x.dtype, activation, eps, backend)
        backend.run("rms_norm", record, address(ordered), address(weight), out.data_ptr(), inverses.data_ptr())
    return out, inverses


@operator(
    "(Tensor grad, Tensor x, Tensor? weight, Tensor inverses, int width, int activation, bool for_weight) -> Tensor[]"
)
def rms_norm_backward(
    real: bool,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    inverses: Tensor,
    width: int,
    activation: int,
    for_weight: bool,
) -> list[Tensor]:
    """Returns the gradients of x and, if asked for, of the weight."""
    grad_x = x.new_empty(x.shape)
    shape = weight.shape if for_weight and weight is not None else None
    if not real:
        return [grad_x] if shape is None else [grad_x, inverses.new_empty(shape)]
    backend = backend_for(x.device, True)
    record, line_count = _rows_plan(x.numel(), width, x.dtype, activation, 0.0, backend)
    lines = None if shape is None else inverses.new_empty((line_count, *shape))
    operands = _ordered(x, grad_x), _ordered(grad, grad_x), _floats(weight), inverses, grad_x, lines
    backend.run("rms_norm_backward", record, *map(address, operands))
    return [grad_x] if lines is None else [grad_x, lines.sum(0)]


_REFLECT = PAD_MODES.index("reflect")


@operator("(Tensor x, int[] sides, bool backward) -> Tensor")
def reflection_pad(real: bool, x: Tensor, sides: Sequence[int], backward: bool) -> Tensor:
    """Pads the left, right, top and bottom; with `backward`, folds the gradient of a padded tensor."""
    batch, channels, height, width = x.shape
    left, right, top, bottom = sides
    sign = -1 if backward else 1
    last = is_channels_last(x)
    shape = (batch, channels, height + sign * (top + bottom), width + sign * (left + right))
    order = memory_format(last)
    out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=order)
    if real:
        x, image = (
            _aligned(x.contiguous(memory_format=order)),
            structs.Image(out.data_ptr(), DTYPES[x.dtype], last, *shape),
        )
        backend_for(x.device, True).run(
            "reflection_pad", x.data_ptr(), structs.Padding(*sides, _REFLECT), image, backward
        )
    return out
