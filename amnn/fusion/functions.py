"""This module computes norms and reflection padding, with kernels on a GPU and with torch's operators elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from amnn.fusion import operators as kernels
from amnn.fusion.operators import ACTIVATIONS
from amnn.kernels.backends import backend_for
from amnn.native.internals import is_plain, quick_apply

# Below this size the host takes longer to launch amnn's kernels than torch's take to run.
_HOST_BOUND_BYTES = 256 << 20
_HOST_BOUND_PADDING_BYTES = 32 << 20


@torch.compiler.assume_constant_result
def _is_built(device: torch.device) -> bool:
    return backend_for(device, True).name == "cuda"


def has_kernels(x: Tensor) -> bool:
    return (
        x.is_cuda
        and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and x.numel() > 0
        and _is_built(x.device)
    )


def kernels_are_faster(x: Tensor) -> bool:
    """Returns whether amnn's kernels beat torch's operators on this input.

    In a CUDA graph the host's time does not count. Compiled code fuses torch's operators by itself.
    """
    if torch.compiler.is_compiling() or not has_kernels(x):
        return False
    return x.nbytes >= _HOST_BOUND_BYTES or torch.cuda.is_current_stream_capturing()


def torch_pads_faster(x: Tensor) -> bool:
    """Returns whether torch pads this GPU input faster.

    Its result has the same bits and, if contiguous, the same layout.
    """
    if torch.compiler.is_compiling() or x.nbytes >= _HOST_BOUND_PADDING_BYTES:
        return False
    return x.is_contiguous() and not torch.cuda.is_current_stream_capturing()


def finish(z: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    """Adds the residual and applies the activation, with torch's operators."""
    z = z if residual is None else z + residual
    return z if activation is None else torch.relu(z) if activation == "relu" else torch.nn.functional.silu(z)


class Statistics(NamedTuple):
    """Where a norm's mean and variance come from; `ops.norms.channel_norm` has the meanings."""

    eps: float
    groups: int = 0
    measured: bool = True
    momentum: float = 0.0


def _applier(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Returns `function.apply`, by the short way where nothing traces it."""
    quick = quick_apply(function)
    return lambda x, *others: quick(x, *others) if is_plain(x) else function.apply(x, *others)


class _ChannelNorm(torch.autograd.Function):
    """A GroupNorm, or without groups a BatchNorm, on the kernels."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        batches: Tensor | None,
        activation: str | None,
        statistics: Statistics,
    ) -> Tensor:
        number = ACTIVATIONS.index(activation)
        options = statistics.groups, number, statistics.measured, kernels.channels_are_last(x)
        tensors = x, weight, bias, residual, running_mean, running_var, batches
        out, saved = kernels.channel_norm(*tensors, *options, statistics.momentum, statistics.eps)
        ctx.save_for_backward(x, saved, residual if activation == "silu" else None)
        ctx.options = (*options, kernels.saves_bits(residual is not None, number))
        ctx.activates = activation is not None
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # a second derivative must fail, and not be zero
            return once_differentiable(_ChannelNorm.backward)(ctx, grad)
        _, for_weight, for_bias, for_residual, *_ = ctx.needs_input_grad
        options = *ctx.options, for_residual and ctx.activates
        grad_x, parameters, *activated = kernels.channel_norm_backward(grad, *ctx.saved_tensors, *options)
        weight, bias = parameters.unbind()
        residual = activated[0] if activated else grad if for_residual else None
        return grad_x, weight if for_weight else None, bias if for_bias else None, residual, *[None] * 5


class _BiasResidual(torch.autograd.Function):
    """The sum of an input, a bias for each channel and a residual, in one pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        last = kernels.channels_are_last(x)
        out, _ = kernels.channel_norm(x, None, bias, residual, None, None, None, 0, 0, False, last, 0.0, 0.0)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, grad.sum((0, 2, 3), dtype=torch.float32) if ctx.needs_input_grad[1] else None, grad


class _RmsNorm(torch.autograd.Function):
    """An RMSNorm over each `width` values in a row, on the kernels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, width: int, activation: str | None, eps: float) -> Tensor:
        ctx.options = width, ACTIVATIONS.index(activation)
        out, inverses = kernels.rms_norm(x, weight, *ctx.options, eps)
        ctx.save_for_backward(x, weight, inverses)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return once_differentiable(_RmsNorm.backward)(ctx, grad)
        grad_x, *weight = kernels.rms_norm_backward(grad, *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[1])
        return grad_x, weight[0] if weight else None, None, None, None


class _ReflectionPad(torch.autograd.Function):
    """The fold of the gradient is linear too, and its own gradient is the padding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sides: Sequence[int], backward: bool) -> Tensor:
        ctx.sides = sides
        ctx.folds = backward
        return kernels.reflection_pad(x, sides, backward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return _ReflectionPad.apply(grad, ctx.sides, not ctx.folds), None, None
        return kernels.reflection_pad(grad, ctx.sides, not ctx.folds), None, None


channel_norm, bias_residual, rms_norm, reflection_pad = map(
    _applier, (_ChannelNorm, _BiasResidual, _RmsNorm, _ReflectionPad)
)
