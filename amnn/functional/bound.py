"""This module binds a plan to the autograd node of csrc/node, which takes most of Python's time out of a usual call.

A usual call has a fixed table of integer operands, straight-through gradients, and dense operands of types that the
kernels read. Any other call takes the general way of product.py, which gives the same results.
"""

import ctypes
import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.autograd.function import once_differentiable

from amnn.functional.backward import Call, gradients
from amnn.kernels.plans.native_plan import NativePlan
from amnn.kernels.plans.plan import Output, Shapes
from amnn.kernels.plans.traced import TracedPlan
from amnn.kernels.product import plane_bytes
from amnn.kernels.settings import Inputs, Motion, decoded
from amnn.native import structs
from amnn.native.binding import load
from amnn.native.build import BuildError, node_recipe
from amnn.native.internals import quick_call
from amnn.native.registry import LIBRARY

_LEAST_KEPT_WEIGHTS = 1 << 15  # fewer are quantized as quickly as they are checked
_NO_MOTION = None, 0.0, False, None


@cache
def _node() -> Callable[..., Tensor | None] | None:
    """Builds the node and returns its operator, or None if it cannot be built."""
    try:
        load(node_recipe())
    except (BuildError, OSError) as error:
        message = (
            f"amnn calls its kernels from Python, which gives the same results with more time on the host: {error}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    return quick_call(torch.ops.amnn.bound_product.default)


def _is_usual(call: Call) -> bool:
    plan = call.plan
    if type(plan) is not NativePlan or not plan.is_one_native_call or not plan.pads_like_torch:
        return False
    is_batch_of_matrices = plan.padded_shape[3] == 1 and (plan.padded_shape[2] > 1 or plan.settings.geometry.groups > 1)
    return call.output.dtype in plan.backend.dtypes and not is_batch_of_matrices


@lru_cache(maxsize=4096)
def bound_plan(call: Call) -> Tensor | None:
    """Returns the bytes of the struct `BoundPlan`, or None if the node is not for this kind of call."""
    if not _is_usual(call) or _node() is None:
        return None
    plan: Any = call.plan
    record = structs.BoundPlan(plan.backend.device(), workspace_bytes=plan.forward_bytes)
    record.layer = plan.record
    for name in ("forward", "start_backward", "finish_backward", "error_text"):
        setattr(record, name, ctypes.cast(getattr(plan.backend.library, name, 0), ctypes.c_void_p))
    record.saved_bytes = plan.layout.size
    record.weight_bytes = plan.layout.w.end
    record.plane_bytes = plane_bytes(plan.choice)
    record.dtype = structs.DTYPES[call.output.dtype]
    record.channels_last = call.output.channels_last
    record.settings = tuple(plan.settings.encoded())
    record.setting_count = len(plan.settings.encoded())
    return torch.frombuffer(bytearray(record), dtype=torch.uint8)


def bound_product(
    plan: Tensor, inputs: Inputs, motion: Motion | None, weights: Tensor | None = None, has_weights: bool = False
) -> Tensor | None:
    """Returns the layer's output, or None if a tensor is not as the kernels read it.

    Without gradients, `weights` gets the quantized weight or, with `has_weights`, brings it.
    """
    x, weight, bias, _, entries, x_stretch, w_stretch, _, _, x_bounds, w_bounds, shares, planes, check, _ = inputs
    tensors = x, weight, bias, entries, x_stretch, w_stretch, x_bounds, w_bounds, shares, planes, check
    return _node()(plan, *tensors, *(motion or _NO_MOTION), weights, has_weights)  # type: ignore[misc]


def _fingerprint(inputs: Inputs) -> int:
    """Returns a hash of all that decides how the weight is quantized.

    The tensors' versions would not do, since `weight.data`, fused optimizers and NumPy all write without a trace.
    """
    weight = inputs.weight if inputs.weight.is_contiguous() else inputs.weight.permute(0, 2, 3, 1)
    ranges = inputs.x_bounds, inputs.x_stretch, inputs.w_stretch, inputs.w_bounds, inputs.shares
    digest = xxhash.xxh3_128()
    for tensor in (weight, inputs.entries, *ranges):
        digest.update(b"none" if tensor is None else tensor.detach().flatten().view(torch.uint8).numpy().data)
    return digest.intdigest()


class KeptWeights:
    """Keeps one layer's quantized weight between evaluations, for as long as a hash says that nothing has changed."""

    def __init__(self) -> None:
        self._kept: tuple[Any, Tensor | None] = None, None

    @staticmethod
    def suits(inputs: Inputs) -> bool:
        """Returns whether keeping the weight saves time. On a GPU, hashing it takes about as long as quantizing it."""
        weight = inputs.weight
        is_large = weight.is_cpu and weight.dtype is torch.float32 and weight.numel() >= _LEAST_KEPT_WEIGHTS
        return is_large and all(tensor is None or tensor.is_cpu for tensor in inputs)

    def product(self, call: Call, plan: Tensor, inputs: Inputs) -> Tensor | None:
        """Returns what `bound_product` does, for a call without gradients whose range stands still."""
        settings = call.plan.settings
        key = settings, inputs.weight.shape, inputs.weight.stride(), _fingerprint(inputs)
        kept_key, weights = self._kept
        if key == kept_key:
            return bound_product(plan, inputs, None, weights, has_weights=True)
        weights = torch.empty(call.plan.layout.w.end, dtype=torch.uint8, device="cpu")
        out = bound_product(plan, inputs, None, weights)
        if out is not None:
            self._kept = key, weights
        return out


@once_differentiable
def _general_gradients(call: Call, grad: Tensor, *others: Any) -> tuple[Tensor, ...]:
    saved, x, x_stretch, weight, w_stretch, needs = others
    tensors = saved, None, None, x, x_stretch, None, weight, w_stretch, None
    for_x, for_w, for_bias, _, _, for_x_stretch, for_w_stretch, *_ = gradients(
        call, None, tensors, (*needs[:3], False, False), grad
    )
    grads = for_x, for_w, for_bias, for_x_stretch, for_w_stretch
    return tuple(grad.new_empty(0) if own is None else own for own in grads)


def _general_backward(grad: Tensor, *arguments: Any) -> Sequence[Tensor]:
    """Runs the node's backward pass through operators, for whatever traces or differentiates it."""
    *others, x_shape, w_shape, settings, channels_last = arguments
    plan = TracedPlan(Shapes(tuple(x_shape), tuple(w_shape), decoded(settings)))
    return _general_gradients(Call(plan, Output(grad.dtype, channels_last)), grad, *others)


LIBRARY.define(
    "general_backward(Tensor grad, Tensor saved, Tensor? x, Tensor? x_stretch, Tensor? weight, Tensor? w_stretch, "
    "bool[] needs, int[] x_shape, int[] w_shape, int[] settings, bool channels_last) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
LIBRARY.impl("general_backward", _general_backward, "CompositeImplicitAutograd")
