"""This module binds a plan to one layer, which takes most of Python's time out of a usual call.

A usual call has a fixed table of integer operands, straight-through gradients, and dense operands of types that the
kernels read. Its records for native code are filled once, and each pass adds only the addresses that are new.
"""

from typing import Any, cast

import torch
import xxhash
from torch import Tensor
from torch.autograd.function import once_differentiable

from amnn.functional.backward import Call, gradients
from amnn.functional.float_gradients import float_backward
from amnn.kernels.geometry import dense_strides
from amnn.kernels.native_backend import address, as_float32, floats_of
from amnn.kernels.plans.native_plan import NativePlan
from amnn.kernels.plans.plan import Unfinished
from amnn.kernels.settings import Inputs, Motion
from amnn.kernels.tracking import motion_record
from amnn.native import structs
from amnn.native.internals import is_plain, quick_apply

_LEAST_KEPT_WEIGHTS = 1 << 15  # fewer are quantized as quickly as they are checked


def _lasting(inputs: Inputs) -> tuple[Tensor | None, ...]:
    """Returns the tensors that belong to the layer's table and ranges."""
    ranges = inputs.x_bounds, inputs.x_stretch, inputs.w_stretch, inputs.w_bounds, inputs.shares
    return inputs.entries, inputs.planes, inputs.check, *ranges


def _addresses(tensors: tuple[Tensor | None, ...]) -> list[int]:
    return [address(tensor) for tensor in tensors]


def _fingerprint(inputs: Inputs) -> int:
    """Returns a hash of all that decides how the weight is quantized. Its tensors are dense, and on the CPU.

    Their versions would not do, since `weight.data`, fused optimizers and NumPy all write without a trace.
    """
    digest = xxhash.xxh3_128()
    for tensor in (inputs.weight, *_lasting(inputs)):
        if tensor is not None:
            digest.update(tensor.detach().as_strided([tensor.numel()], [1]).numpy().data)
    return digest.intdigest()


def is_usual(call: Call, inputs: Inputs) -> bool:
    """Returns whether a call on a `NativePlan`, which has passed its checks, can be bound."""
    plan = cast(NativePlan, call.plan)
    if inputs.entries.dtype != torch.int32 or inputs.residual is not None or inputs.active is not None:
        return False
    if not plan.is_one_native_call or call.output.dtype not in plan.backend.dtypes:
        return False
    x, weight = plan.operands_as_read(inputs)
    _, planes, *floats = _lasting(inputs)
    are_read_in_place = all(given is read for given, read in zip(floats, as_float32(floats), strict=True))
    is_table_dense = inputs.entries.is_contiguous() and (planes is None or planes.is_contiguous())
    return x is inputs.x and weight is inputs.weight and are_read_in_place and is_table_dense


class BoundPlan:
    """Serves the calls of one layer that have the same `Call`, while the layer's own tensors stay where they are."""

    def __init__(self, call: Call, inputs: Inputs) -> None:
        plan: Any = call.plan
        self.call = call
        self._plan = plan
        self._tensors = _lasting(inputs)  # kept, so that no other tensor can get one of their addresses
        self._addresses = _addresses(self._tensors)
        self._device = inputs.x.device
        self._bias_shape = inputs.weight.shape[:1]
        dtype, channels_last = call.output
        shapes = plan.out_shape, plan.shapes.x, plan.shapes.w
        strides = [dense_strides(shape, channels_last) for shape in shapes]
        self._out_strides, self._x_strides, self._w_strides = strides
        self._bytes: dict[str, Any] = {"dtype": torch.uint8, "device": self._device}
        self._floats: dict[str, Any] = {"dtype": dtype, "device": self._device}
        out, x_values, w_values = (
            floats_of(torch.empty_strided(shape, its_strides, dtype=dtype, device="meta"))
            for shape, its_strides in zip(shapes, strides, strict=True)
        )
        self._forward = plan.forward_record(inputs, None, floats_of(inputs.x), floats_of(inputs.weight), out)
        self._backward = structs.Backward(x_values=x_values, w_values=w_values, crops=True)
        # On a GPU, reading the weights to check them takes about as long as quantizing them.
        self._keeps_weights = inputs.weight.is_cpu and inputs.weight.numel() >= _LEAST_KEPT_WEIGHTS
        self._kept: tuple[int | None, Tensor | None] = None, None
        self._padding = [plan.settings.padding.top, plan.settings.padding.left]

    def fits(self, inputs: Inputs) -> bool:
        """Returns whether it can serve a call with these tensors, whose operands are those of its `Call`."""
        bias = inputs.bias
        if bias is not None and (bias.shape != self._bias_shape or bias.device != self._device):
            return False
        is_alike = inputs.residual is None and inputs.active is None and inputs.weight.device == self._device
        return is_alike and _addresses(_lasting(inputs)) == self._addresses

    def product(self, inputs: Inputs, motion: Motion | None) -> Tensor:
        """Returns the layer's output."""
        if torch.is_grad_enabled():
            trained = inputs.x, inputs.weight, inputs.bias, inputs.x_stretch, inputs.w_stretch
            return _apply((self, inputs, motion), *trained)
        if motion is None and self._keeps_weights:
            return self._evaluate(inputs)
        return self.forward(inputs, motion)[0]

    def _evaluate(self, inputs: Inputs) -> Tensor:
        """Returns the output, and quantizes the weight only if something has changed since the last time."""
        fingerprint = _fingerprint(inputs)
        kept_fingerprint, quantized = self._kept
        if fingerprint == kept_fingerprint:
            return self.forward(inputs, None, quantized)[0]
        out, saved = self.forward(inputs, None)
        self._kept = fingerprint, saved[: self._plan.layout.w.end].clone()
        return out

    def forward(self, inputs: Inputs, motion: Motion | None, quantized: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the output and the saved bytes. `quantized` is the weight's part of those from an earlier call."""
        plan = self._plan
        saved = torch.empty(plan.layout.size, **self._bytes)
        workspace = torch.empty(plan.forward_bytes, **self._bytes)
        out = torch.empty_strided(plan.out_shape, self._out_strides, **self._floats)
        record = structs.Forward.from_buffer_copy(self._forward)  # another thread may be using the layer too
        record.x.data = inputs.x.data_ptr()
        if quantized is None:
            record.weight.data = inputs.weight.data_ptr()
        else:
            record.weight.data = None
            saved[: len(quantized)] = quantized
        record.out.data = out.data_ptr()
        record.saved = saved.data_ptr()
        record.workspace = workspace.data_ptr()
        if inputs.bias is not None:
            (bias,) = as_float32((inputs.bias,))
            record.bias = bias.data_ptr()
        if motion is not None:
            record.motion = motion_record(inputs.x_bounds, motion)
        plan.backend.run("forward", plan.record, record)
        return out, saved

    def backward(self, saved: Tensor, grad: Tensor, for_x: bool, for_w: bool, for_bias: bool) -> tuple[Any, Any, Any]:
        """Returns the gradients of the input, the weight and the bias, before any clipping."""
        plan = self._plan
        x_values = torch.empty_strided(plan.shapes.x, self._x_strides, **self._floats)
        w_values = torch.empty_strided(plan.shapes.w, self._w_strides, **self._floats)
        record = structs.Backward.from_buffer_copy(self._backward)
        record.saved = saved.data_ptr()
        if for_w:
            record.x_values.data = x_values.data_ptr()
        if for_x:
            record.w_values.data = w_values.data_ptr()
        plan.backend.run("start_backward", plan.record, record)
        return float_backward(grad, x_values, w_values, plan.settings.geometry, self._padding, (for_x, for_w, for_bias))


class _Bound(torch.autograd.Function):
    """Runs a bound plan. A backward pass that is traced, or whose padding torch cannot add, takes the general way."""

    @staticmethod
    def forward(ctx: Any, others: tuple[BoundPlan, Inputs, Motion | None], *_: Tensor | None) -> Tensor:
        ctx.bound, inputs, motion = others
        out, saved = ctx.bound.forward(inputs, motion)
        *_, learns_x, learns_w = ctx.needs_input_grad
        x = (inputs.x, inputs.x_stretch) if learns_x else (None, None)
        w = (inputs.weight, inputs.w_stretch) if learns_w else (None, None)
        ctx.save_for_backward(saved, *x, *w)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # a second derivative must fail, and not be zero
            return once_differentiable(_Bound.backward)(ctx, grad)
        call = ctx.bound.call
        saved, x, x_stretch, weight, w_stretch = ctx.saved_tensors
        _, for_x, for_w, for_bias, learns_x, learns_w = ctx.needs_input_grad
        if not (call.plan.pads_like_torch and is_plain(grad, saved)):
            tensors = saved, None, None, x, x_stretch, None, weight, w_stretch, None
            grads = gradients(call, None, tensors, (for_x, for_w, for_bias, False, False), grad)
            return None, *grads[:3], *grads[5:7]
        grad_x, grad_w, grad_bias = ctx.bound.backward(saved, grad, for_x or learns_x, for_w or learns_w, for_bias)
        operands = Unfinished(grad_x, x, x_stretch), Unfinished(grad_w, weight, w_stretch)
        return None, grad_x, grad_w, grad_bias, *call.plan.finish_backward(saved, *operands)


_apply = quick_apply(_Bound)
