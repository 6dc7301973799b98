"""This module computes the table product and its gradient on bare table indices."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from amnn.kernels import product
from amnn.kernels.factorization import factorize
from amnn.kernels.geometry import Padding, Size2d, Sliding, checked_output_shape, is_channels_last, resolve
from amnn.kernels.settings import NO_FACTORS, SCALE, FactorLayout, TableFormat, code_range
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.tables import MAX_OUTPUT_BITS, bits_of_shape, integer_entries


def _check_operands(x: Tensor, w: Tensor) -> None:
    for name, operand, layout in (("x", x, "NCHW"), ("w", w, "OIHW")):
        if operand.dtype != torch.uint8 or operand.dim() != 4:
            raise ValueError(
                f"{name} must hold uint8 table indices as {layout}, not {operand.dtype} of shape {tuple(operand.shape)}"
            )
    if x.device != w.device:
        raise ValueError(f"x is on the device {x.device}, but w is on {w.device}")


def _as_kernels_read(x: Tensor, w: Tensor, shape: Sequence[int], pad: Padding, pad_index: int) -> tuple[Tensor, Tensor]:
    """Returns padded NHWC and OHWI indices, all inside a table of this shape."""
    if not 0 <= pad_index < shape[0]:
        raise ValueError(f"pad_index {pad_index} is outside the table's {shape[0]} rows")
    for name, operand, side, what in (("x", x, shape[0], "rows"), ("w", w, shape[1], "columns")):
        if side < 256 and operand.numel() and (largest := int(operand.max())) >= side:
            raise ValueError(f"{name} holds the index {largest}, which is outside the table's {side} {what}")
    x = torch.nn.functional.pad(x.permute(0, 2, 3, 1), (0, 0, *pad.sides), value=pad_index)
    return x, w.permute(0, 2, 3, 1)


class _Table(NamedTuple):
    entries: Tensor
    format: TableFormat
    planes: Tensor | None
    factors: FactorLayout


def _kernel_table(table: Tensor | BaseMultiplier, kernel: str, device: torch.device) -> _Table:
    if isinstance(table, BaseMultiplier):
        if not table.has_narrow_table:
            raise ValueError(
                f"lut_conv2d takes a table of {MAX_OUTPUT_BITS}-bit entries, but {table.label} is {table.extra_repr()}"
            )
        planes = table.for_kernels(device).planes
        planes = None if planes is None else planes.to(device)
        return _Table(table.table.to(device), table.table_format, planes, table.factor_layout)
    entries = integer_entries(table)
    least = int(entries.min())
    most = int(entries.max())
    low, high = code_range(MAX_OUTPUT_BITS, least < 0)
    if least < low or most > high:
        raise ValueError(f"the table's entries run from {least} to {most}, which does not fit {MAX_OUTPUT_BITS} bits")
    entries = entries.to(device)
    planes, factors = (factorize(entries, 0, 0) if kernel == "factored" else None) or (None, NO_FACTORS)
    return _Table(entries, TableFormat(len(entries), entries.shape[1], low=low, high=high), planes, factors)


def lut_conv2d(
    x: Tensor,
    w: Tensor,
    table: Tensor | BaseMultiplier,
    stride: Size2d = 1,
    padding: str | Size2d = 0,
    dilation: Size2d = 1,
    groups: int = 1,
    pad_index: int = 0,
    *,
    kernel: str = "auto",
) -> Tensor:
    """Returns the sum of `table[x, w]` over each window: int32, or int64 for more than 32,768 products per output.

    `x` (NCHW) and `w` (OIHW) hold uint8 table indices, that is codes less the lowest code. Padded taps have the index
    `pad_index`. Indices and entries are checked, which on a GPU waits for the device. A `Multiplier` brings its
    factors along; a bare table is factored only for `kernel="factored"`.
    """
    _check_operands(x, w)
    if isinstance(table, Tensor) and table.device not in (x.device, torch.device("cpu")):
        raise ValueError(f"x is on the device {x.device}, but the table is on {table.device}")
    geometry, pad = resolve(w.shape[2:], Sliding(stride, padding, dilation, groups))
    checked_output_shape(x.shape, w.shape, geometry, pad)
    kernel_table = _kernel_table(table, kernel, x.device)
    operands = (
        *_as_kernels_read(x, w, kernel_table.format.shape, pad, pad_index),
        kernel_table.entries,
        kernel_table.format,
        geometry,
    )
    return product.integer_sums(
        *operands,
        channels_last=is_channels_last(x),
        kernel=kernel,
        planes=kernel_table.planes,
        factors=kernel_table.factors,
    )


def _scale_grids(weight_scale: Tensor | float, w: Tensor) -> Tensor:
    scale = torch.as_tensor(weight_scale).detach().to(w.device, torch.float32)
    shape = (*scale.shape, 1, 1, 1, 1)[:4]
    if scale.dim() > 4 or shape[0] not in (1, w.shape[0]) or shape[1] not in (1, w.shape[1]) or shape[2:] != (1, 1):
        raise ValueError(
            f"weight_scale must be one value, or have the shape {(w.shape[0],)} or {tuple(w.shape[:2])}, "
            f"not {tuple(scale.shape)}"
        )
    grids = scale.new_zeros(w.shape[0], shape[1], 4)
    grids[..., SCALE] = scale.reshape(shape[:2])
    return grids


def table_gradient(
    x: Tensor,
    w: Tensor,
    grad: Tensor,
    shape: Sequence[int],
    stride: Size2d = 1,
    padding: str | Size2d = 0,
    dilation: Size2d = 1,
    groups: int = 1,
    pad_index: int = 0,
    *,
    weight_scale: Tensor | float | None = None,
) -> Tensor:
    """Returns the float32 gradient of `lut_conv2d` for a table of this `shape`, given that of its output.

    `weight_scale` (one value, one per output, or one per output and input channel) multiplies each tap's share.
    If `grad` is not finite, the result is all NaN.
    """
    _check_operands(x, w)
    bits_of_shape(shape)
    geometry, pad = resolve(w.shape[2:], Sliding(stride, padding, dilation, groups))
    expected = checked_output_shape(x.shape, w.shape, geometry, pad)
    if grad.shape != expected or not grad.is_floating_point():
        raise ValueError(f"grad must be floats of the output's shape {expected}, not {grad.dtype} {tuple(grad.shape)}")
    if grad.device != x.device:
        raise ValueError(f"x is on the device {x.device}, but grad is on {grad.device}")
    grids = None if weight_scale is None else _scale_grids(weight_scale, w)
    operands = _as_kernels_read(x, w, shape, pad, pad_index)
    return product.table_gradient(*operands, grad.detach(), list(shape), list(geometry), None, grids)
