"""The operators behind the norms and the padding. They exist for CUDA alone; torch's own are their reference."""

from collections.abc import Sequence
from math import prod
from struct import Struct

import torch
from torch import Tensor

from .backends import backend_for
from .geometry import is_channels_last, memory_format
from .native import DTYPES, lowered, pack_image, pack_integers
from .registry import operator

ACTIVATIONS = (None, "relu", "silu")

_NORM, _PARAMETERS, _TENSORS, _ROWS = Struct("2q7i0q"), Struct("5P2d"), Struct("7P"), Struct("2q3if")


def _aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % 16 else x


def _floats(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else _aligned(parameter.float().contiguous())


def channels_are_last(x: Tensor) -> bool:
    """Of a tensor [N, C, ...]; with a single position they count as last."""
    return prod(x.shape[2:]) == 1 or (x.stride(1) < x.stride(-1) and x.shape[1] > 1)


def _like(x: Tensor, last: bool) -> Tensor:
    return x.new_empty((x.shape[0], *x.shape[2:], x.shape[1])).movedim(-1, 1) if last else x.new_empty(x.shape)


def _ordered(x: Tensor | None, like: Tensor) -> Tensor | None:
    """`x` with the dense strides and the type of `like`, aligned."""
    if x is None or (x.stride() == like.stride() and x.dtype == like.dtype and x.data_ptr() % 16 == 0):
        return x
    return torch.empty_like(like).copy_(x)


def _pack_values(x: Tensor, inner: int) -> int:
    values = 16 // x.element_size()
    return values if inner % values == 0 else 1


def _norm(x: Tensor, groups: int, activation: int, measured: bool) -> bytes:
    last, positions = channels_are_last(x), prod(x.shape[2:])
    packed = _pack_values(x, x.shape[1] if last else positions) > 1
    return _NORM.pack(x.shape[0], positions, x.shape[1], groups, DTYPES[x.dtype], last, packed, activation, measured)


@operator(
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
    "Tensor(c!)? batches, int groups, int activation, bool measured, float momentum, float eps) "
    "-> (Tensor, Tensor, Tensor)"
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
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, each channel's coefficients and, with a residual and a ReLU, bits that say which values passed.

    Statistics are per image with `groups`, or else for the batch. If they are `measured` they move the running ones;
    if not, they come from those, or are 0 and 1. `batches` goes up by one.
    """
    last = channels_are_last(x)
    out, masked = _like(x, last), residual is not None and ACTIVATIONS[activation] == "relu"
    coefficients = x.new_empty((x.shape[0] if groups else 1, x.shape[1], 4), dtype=torch.float32)
    packs = x.numel() // _pack_values(x, x.shape[1] if last else prod(x.shape[2:]))
    passed = x.new_empty(packs if masked else 0, dtype=torch.uint8)
    if real:
        backend, norm = backend_for(x.device, True), _norm(x, groups, activation, measured)
        state = [_floats(tensor) for tensor in (weight, bias, running_mean, running_var)]
        if batches is not None and (batches.dtype, batches.device) != (torch.int64, x.device):
            batches.add_(1)  # out of the kernel's reach
            batches = None
        parameters = _PARAMETERS.pack(*lowered([*state, batches]), momentum, eps)
        tensors = _ordered(x, out), _ordered(residual, out), None, passed if masked else None, coefficients, out, None
        workspace = x.new_empty(backend.size("channel_norm_bytes", norm), dtype=torch.uint8)
        backend.run("channel_norm", norm, parameters, _TENSORS.pack(*lowered(tensors)), workspace)
        for own, wide in zip((running_mean, running_var), state[2:], strict=True):
            if measured and own is not None and wide is not None and own is not wide:
                own.copy_(wide)
    return out, coefficients, passed


@operator(
    "(Tensor grad, Tensor x, Tensor coefficients, Tensor? residual, Tensor passed, int groups, int activation, "
    "bool measured, bool last, bool for_residual) -> (Tensor, Tensor, Tensor)"
)
def channel_norm_backward(
    real: bool,
    grad: Tensor,
    x: Tensor,
    coefficients: Tensor,
    residual: Tensor | None,
    passed: Tensor,
    groups: int,
    activation: int,
    measured: bool,
    last: bool,
    for_residual: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, of the residual if asked for, and [weight or bias, image or 1, channel].

    `last` is the layout that x had in the forward pass, which `coefficients` and `passed` follow.
    """
    grad_x = _like(x, last)
    grad_residual = torch.empty_like(grad_x) if for_residual else x.new_empty(0)
    parameters = coefficients.new_empty((2, *coefficients.shape[:2]))
    if real:
        backend, norm = backend_for(x.device, True), _norm(grad_x, groups, activation, measured)
        inputs = [_ordered(tensor, grad_x) for tensor in (x, residual, grad)]
        others = passed if passed.numel() else None, coefficients, grad_x, grad_residual if for_residual else None
        workspace = x.new_empty(backend.size("channel_norm_bytes", norm), dtype=torch.uint8)
        backend.run("channel_norm_backward", norm, _TENSORS.pack(*lowered([*inputs, *others])), workspace, parameters)
    return grad_x, grad_residual, parameters


def _rows(x: Tensor, activation: int, eps: float) -> bytes:
    return _ROWS.pack(*x.shape, DTYPES[x.dtype], _pack_values(x, x.shape[1]) > 1, activation, eps)


@operator("(Tensor x, Tensor? weight, int activation, float eps) -> (Tensor, Tensor)")
def rms_norm(real: bool, x: Tensor, weight: Tensor | None, activation: int, eps: float) -> tuple[Tensor, Tensor]:
    """Of a matrix's rows. Also returns each row's inverse root mean square."""
    out, inverses = x.new_empty(x.shape), x.new_empty(x.shape[0], dtype=torch.float32)
    if real:
        backend_for(x.device, True).run(
            "rms_norm", _rows(x, activation, eps), _ordered(x, out), _floats(weight), out, inverses
        )
    return out, inverses


@operator(
    "(Tensor grad, Tensor x, Tensor? weight, Tensor inverses, int activation, bool for_weight) -> (Tensor, Tensor)"
)
def rms_norm_backward(
    real: bool, grad: Tensor, x: Tensor, weight: Tensor | None, inverses: Tensor, activation: int, for_weight: bool
) -> tuple[Tensor, Tensor]:
    grad_x = x.new_empty(x.shape)
    if not real:
        return grad_x, inverses.new_empty(x.shape[1] if for_weight else 0)
    backend, rows = backend_for(x.device, True), _rows(x, activation, 0)
    lines = inverses.new_empty((backend.size("rms_norm_lines", rows), x.shape[1])) if for_weight else None
    operands = _ordered(x, grad_x), _ordered(grad, grad_x), _floats(weight), inverses
    backend.run("rms_norm_backward", rows, *operands, grad_x, lines)
    return grad_x, inverses.new_empty(0) if lines is None else lines.sum(0)


@operator("(Tensor x, int[] sides, bool backward) -> Tensor")
def reflection_pad(real: bool, x: Tensor, sides: Sequence[int], backward: bool) -> Tensor:
    """Pads the left, right, top and bottom; with `backward`, folds the gradient of a padded tensor."""
    (batch, channels, height, width), sign, order = x.shape, -1 if backward else 1, memory_format(is_channels_last(x))
    shape = batch, channels, height + sign * (sides[2] + sides[3]), width + sign * (sides[0] + sides[1])
    out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=order)
    if real:
        x = _aligned(x.contiguous(memory_format=order))
        image = pack_image(out.dtype, order == torch.channels_last, shape)(out.data_ptr())
        backend_for(x.device, True).run("reflection_pad", x, pack_integers([*sides, 1]), image, backward)
    return out
