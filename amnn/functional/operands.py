"""Quantized operands, their values and their integer sums."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import registry
from ..ops.formats import INT32_DEPTH, RESIDUAL, ZERO, Plan, TableFormat
from ..ops.geometry import Geometry, Padding
from .settings import Settings

NO_PADDING = Padding()


class Operand(NamedTuple):
    """What `registry.quantize` returns."""

    indices: Tensor
    clipped: Tensor
    grids: Tensor


def quantize_input(x: Tensor, bounds: Tensor, settings: Settings) -> Operand:
    return Operand(*registry.quantize(x.detach(), bounds, "tensor", list(settings.x_codes), list(settings.padding)))


def quantize_weight(weight: Tensor, settings: Settings, bounds: Tensor | None = None) -> Operand:
    """With `bounds`, the whole tensor has that range."""
    granularity = settings.granularity if bounds is None else "tensor"
    return Operand(*registry.quantize(weight.detach(), bounds, granularity, list(settings.w_codes), list(NO_PADDING)))


def integer_sums(
    x: Tensor, w: Tensor, table: Tensor, form: TableFormat, geometry: Geometry, channels_last: bool, plan: Plan
) -> Tensor:
    """Of padded NHWC and OHWI indices."""
    dtype = torch.int32 if w[0].numel() <= INT32_DEPTH else torch.int64
    choice = plan.kernel, plan.planes, list(plan.layout)
    return registry.table_conv(x, w, table, list(geometry), list(form), *[None] * 5, dtype, channels_last, *choice)


def values_of(
    operand: Operand, crop: Padding, dtype: torch.dtype, channels_last: bool, remap: Tensor | None = None
) -> Tensor:
    return registry.dequantize(operand.indices, operand.grids, list(crop), dtype, channels_last, remap)


def skipped_values(x: Operand, settings: Settings) -> Tensor | None:
    """The value of the code of 0.0 wherever that is skipped, if it is not exactly 0."""
    if not settings.skips_inexact_zero:
        return None
    return (x.indices == x.grids[0, 0, ZERO]).permute(0, 3, 1, 2) * x.grids[0, 0, RESIDUAL]
