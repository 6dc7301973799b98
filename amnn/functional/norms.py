"""Norms with a residual and an activation, and reflection padding: kernels on a GPU, torch's operators elsewhere."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..ops import fused
from ..ops.backends import backend_for
from ..ops.fused import ACTIVATIONS

# Below this size the host takes longer to launch amnn's kernels than torch's take to run.
_HOST_BOUND_BYTES = 256 << 20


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
    """In a CUDA graph the host's time does not count. Compiled code fuses torch's operators by itself."""
    if torch.compiler.is_compiling() or not has_kernels(x):
        return False
    return x.nbytes >= _HOST_BOUND_BYTES or torch.cuda.is_current_stream_capturing()


def finish(z: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    """The residual and the activation, with torch's operators."""
    z = z if residual is None else z + residual
    return z if activation is None else torch.relu(z) if activation == "relu" else torch.nn.functional.silu(z)


class Statistics(NamedTuple):
    """Where a norm's mean and variance come from; `fused.channel_norm` has the meanings."""

    eps: float
    groups: int = 0
    measured: bool = True
    momentum: float = 0.0


class ChannelNorm(torch.autograd.Function):
    """GroupNorm, or without groups BatchNorm, on the kernels."""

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
        options = statistics.groups, ACTIVATIONS.index(activation), statistics.measured
        tensors = x, weight, bias, residual, running_mean, running_var, batches
        out, coefficients, passed = fused.channel_norm(*tensors, *options, statistics.momentum, statistics.eps)
        ctx.save_for_backward(x, coefficients, residual if activation == "silu" else None, passed)
        ctx.options = *options, fused.channels_are_last(x)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        activated = needs[3] and ctx.options[1] != 0
        grad_x, grad_z, sums = fused.channel_norm_backward(grad, *ctx.saved_tensors, *ctx.options, activated)
        sums = sums[:, 0] if sums.shape[1] == 1 else sums.sum(1)
        grad_residual = grad_z if activated else grad if needs[3] else None
        return grad_x, sums[0] if needs[1] else None, sums[1] if needs[2] else None, grad_residual, *[None] * 5


class BiasResidual(torch.autograd.Function):
    """x + bias per channel + residual, in one pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return fused.channel_norm(x, None, bias, residual, None, None, None, 0, 0, False, 0.0, 0.0)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, grad.sum((0, 2, 3), dtype=torch.float32) if ctx.needs_input_grad[1] else None, grad


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, activation: int, eps: float) -> Tensor:
        out, inverses = fused.rms_norm(x, weight, activation, eps)
        ctx.save_for_backward(x, weight, inverses)
        ctx.activation = activation
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_weight = ctx.needs_input_grad[1]
        grad_x, grad_weight = fused.rms_norm_backward(grad, *ctx.saved_tensors, ctx.activation, for_weight)
        return grad_x, grad_weight if for_weight else None, None, None


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, activation: str | None, eps: float) -> Tensor:
    """Over the last dimensions, which have this shape, on the kernels."""
    flat = None if weight is None else weight.flatten()
    return _RmsNorm.apply(x.reshape(-1, prod(shape)), flat, ACTIVATIONS.index(activation), eps).view(x.shape)


class ReflectionPad(torch.autograd.Function):
    """The fold of the gradient is linear too, and its own gradient is the padding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sides: Sequence[int], backward: bool) -> Tensor:
        ctx.sides, ctx.folds = sides, backward
        return fused.reflection_pad(x, list(sides), backward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return ReflectionPad.apply(grad, ctx.sides, not ctx.folds), None, None
        return fused.reflection_pad(grad, list(ctx.sides), not ctx.folds), None, None
