"""Attention with both matrix products through a table.

A batch of matrix products is a 1x1 convolution with one group per matrix: the rows are its pixels, and each column of
the second matrix is the weight of one output.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..multipliers.base import BaseMultiplier
from ..ops import registry
from ..ops.formats import ZERO, Plan, TableFormat
from ..ops.geometry import Geometry, Padding
from ..ops.reference import tap_values
from ..quantization.config import QuantConfig
from .backward import float_backward
from .convolution import output_dtype
from .operands import Operand, integer_sums, quantize_input, quantize_weight, values_of
from .settings import Settings, make_settings

MASKED_BELOW = -1e4  # an additive mask at or below this masks a tap

# Multiplies rows [batch, L, K] with columns [batch, S, K], leaving out taps where `active` [batch, L, K] is false.
Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def as_convolution(rows: Tensor, columns: Tensor, active: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The input [1, batch * K, L, 1], the weight [batch * S, K, 1, 1] and the active taps, laid out like indices."""

    def nhwc(x: Tensor) -> Tensor:
        return x.transpose(0, 1).reshape(1, x.shape[1], 1, x.shape[0] * x.shape[2])

    return (
        nhwc(rows).permute(0, 3, 1, 2),
        columns.flatten(0, 1)[:, :, None, None],
        None if active is None else nhwc(active),
    )


def active_taps(x: Operand, active: Tensor | None, settings: Settings) -> Tensor | None:
    if not settings.table.skip_zeros:
        return active
    nonzero = x.indices != x.grids[0, 0, ZERO]
    return nonzero if active is None else nonzero & active


def _row_sums(chosen: Tensor, w: Tensor, row: Tensor, form: TableFormat, geometry: Geometry) -> Tensor:
    """The sum of row[w] over the chosen taps."""
    table = torch.nn.functional.pad(row[None], (0, 0, 1, 2))
    return integer_sums(chosen.byte(), w, table, form, geometry, True, Plan("auto", None, ()))


def active_sums(
    x: Operand, w: Operand, active: Tensor, entries: Tensor, planes: Tensor | None, settings: Settings
) -> Tensor:
    """The sums of entries over active taps. The others all get the index of 0.0, whose entries are then taken off."""
    zero, form = x.grids[0, :, ZERO].long(), settings.table._replace(skip_zeros=0)
    plan = Plan(settings.kernel, planes, settings.factor_layout)
    sums = integer_sums(x.indices.where(active, zero.byte()), w.indices, entries, form, settings.geometry, True, plan)
    return sums - _row_sums(~active, w.indices, entries.index_select(0, zero)[0], form, settings.geometry)


def _masked_product(
    x: Operand, w: Operand, active: Tensor, entries: Tensor, planes: Tensor | None, settings: Settings
) -> Tensor:
    """[L, batch, S]"""
    geometry, length = settings.geometry, active.shape[1]

    def by_matrix(nhwc: Tensor) -> Tensor:
        return nhwc.reshape(length, geometry.groups, -1)

    columns = torch.arange(entries.shape[1], dtype=torch.int32, device=active.device)
    w_sums = _row_sums(active, w.indices, columns, TableFormat(0, 0, 0, 255), geometry)
    sums, w_sums = (
        by_matrix(s.permute(0, 2, 3, 1)) for s in (active_sums(x, w, active, entries, planes, settings), w_sums)
    )
    x_sums, depth = (by_matrix(values).sum(2, keepdim=True) for values in (x.indices * active, active))
    grids = w.grids[:, 0].expand(len(w.indices), 4).unflatten(0, (geometry.groups, -1))
    return tap_values(sums, x_sums, w_sums, depth, settings.table, x.grids[0, 0], grids)


class TableProduct(torch.autograd.Function):
    """From the tensors of `as_convolution` to [batch, L, S]. Without `w_bounds`, columns have ranges of their own."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        entries: Tensor,
        active: Tensor | None,
        bounds: Tensor,
        w_bounds: Tensor | None,
        planes: Tensor | None,
        check: Tensor | None,
        settings: Settings,
        dtype: torch.dtype,
    ) -> Tensor:
        qx, qw = quantize_input(x, bounds, settings), quantize_weight(weight, settings, w_bounds)
        active = active_taps(qx, active, settings)
        check = entries.sum() if entries.is_floating_point() else check
        if active is None:
            operands = (
                qx.indices,
                qw.indices,
                entries,
                list(settings.geometry),
                list(settings.table),
                qx.grids,
                qw.grids,
            )
            out = registry.table_conv(
                *operands, None, None, check, dtype, True, settings.kernel, planes, list(settings.factor_layout)
            )
            out = out.permute(0, 2, 3, 1).reshape(x.shape[2], settings.geometry.groups, -1)
        else:
            out = _masked_product(qx, qw, active, entries, planes, settings)
            out = (out if check is None else out + check * 0).to(dtype)
        ctx.save_for_backward(*qx, *qw, active)
        ctx.settings, ctx.table_shape = settings, entries.shape
        return out.transpose(0, 1).clone(memory_format=torch.contiguous_format)  # no view, so it can change in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, active = ctx.saved_tensors
        x, w, geometry, needs = Operand(*saved[:3]), Operand(*saved[3:]), ctx.settings.geometry, ctx.needs_input_grad
        grad = grad.transpose(0, 1).reshape(1, grad.shape[1], 1, -1).permute(0, 3, 1, 2)
        grad_x = grad_w = grad_table = None
        if needs[0] or needs[1]:
            x_values, w_values = (values_of(operand, Padding(), grad.dtype, True) for operand in (x, w))
            x_values = x_values if active is None else x_values * active.permute(0, 3, 1, 2)
            grad_x, grad_w, _ = float_backward(grad, x_values, w_values, geometry, [0, 0], (*needs[:2], False))
            for operand, gradient in ((x, grad_x), (w, grad_w)):
                if gradient is not None:
                    registry.zero_clipped(gradient, operand.clipped)
        if needs[2]:

            def binned(indices: Tensor, rows: int) -> Tensor:
                return registry.table_gradient(
                    indices, w.indices, grad, [rows, ctx.table_shape[1]], list(geometry), False, x.grids, w.grids
                )

            zero = x.grids[0, :, ZERO].long()
            grad_table = binned(
                x.indices if active is None else x.indices.where(active, zero.byte()), ctx.table_shape[0]
            )
            if active is not None:  # the row of 0.0 again, without the inactive taps
                grad_table = grad_table.index_copy(0, zero, binned((active & (x.indices == zero)).byte(), 4)[1:2])
        return grad_x, grad_w, grad_table, None, None, None, None, None, None, None


def product_settings(
    multiplier: BaseMultiplier, quant: QuantConfig, kernel: str, w_shape: Sequence[int], batch: int
) -> Settings:
    return make_settings(multiplier, quant, kernel, w_shape, (1, 0, 1, batch, "zeros"))


def table_product(
    x: Tensor,
    weight: Tensor,
    active: Tensor | None,
    multiplier: BaseMultiplier,
    settings: Settings,
    bounds: Tensor,
    w_bounds: Tensor | None = None,
) -> Tensor:
    entries, planes, _, check = multiplier._operands(x.device)
    if entries.device != x.device:
        raise ValueError(f"the input is on the device {x.device}, but the table is on {entries.device}")
    out = TableProduct.apply(x, weight, entries, active, bounds, w_bounds, planes, check, settings, output_dtype(x))
    return out.double() if x.dtype == torch.float64 else out


def _split_mask(
    mask: Tensor | None, causal: bool, shape: Sequence[int], device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """Which taps are active, and what is added to their scores."""
    active, added = None, None
    if mask is not None:
        if mask.dim() > len(shape) or any(m not in (1, s) for m, s in zip(mask.shape[::-1], shape[::-1], strict=False)):
            raise ValueError(f"attn_mask of shape {tuple(mask.shape)} does not broadcast to the scores, {tuple(shape)}")
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise ValueError(f"attn_mask must be boolean or floating, not {mask.dtype}")
        active, added = (mask, None) if mask.dtype == torch.bool else (~(mask <= MASKED_BELOW), mask)
    if causal:
        earlier = torch.ones(shape[-2], shape[-1], dtype=torch.bool, device=device).tril()
        active = earlier if active is None else active & earlier
    return None if active is None else active.expand(*shape), added


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    products: Sequence[Product],
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: Tensor | float | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the probabilities. `bias` is added to the scores and masks nothing."""
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    shape = *batch, query.shape[-2], key.shape[-2]
    active, added = _split_mask(mask, causal, shape, query.device)

    def flat(x: Tensor) -> Tensor:
        return x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:])

    if active is not None:  # keys that no query sees must not widen a range
        key, value = (x.where(active.any(-2)[..., None], 0) for x in (key, value))
    scores = products[0](flat(query), flat(key), None).view(shape)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    for term in (added, bias):
        scores = scores if term is None else scores + term
    if active is None:
        probabilities = scores.softmax(-1)
    else:  # a query that sees no key gets zeros
        probabilities = scores.where(active, torch.finfo(scores.dtype).min).softmax(-1) * active
    probabilities = torch.nn.functional.dropout(probabilities.to(value.dtype), dropout)
    out = products[1](flat(probabilities), flat(value).mT, None if active is None else flat(active))
    return out.view(*batch, query.shape[-2], value.shape[-1]), probabilities


def exact_product(rows: Tensor, columns: Tensor, active: Tensor | None) -> Tensor:
    return rows @ columns.mT


def _checked_ranges(ranges: Any, device: torch.device) -> list[Tensor | None]:
    if ranges is None:
        return [None] * 4
    bounds = [None if pair is None else torch.as_tensor(pair, dtype=torch.float32).detach() for pair in ranges]
    if len(bounds) != 4 or any(pair is not None and pair.shape != (2,) for pair in bounds):
        raise ValueError("ranges takes four (low, high) pairs or None: for the query, key, probabilities and value")
    return [None if pair is None else pair.to(device) for pair in bounds]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    multiplier: BaseMultiplier | None = None,
    quant: QuantConfig | None = None,
    ranges: Any = None,
) -> Tensor:
    """torch's function; with a `multiplier`, both products go through its table and masked taps contribute nothing.

    The query and the probabilities are the row operand. The key and the value are quantized like weights: a channel
    is one key, or one feature of one head's values.

    Args:
        ranges: (low, high) or None for each of the query, key, probabilities and value. None takes it from this call.
    """
    if multiplier is None:
        if quant is not None or ranges is not None:
            raise ValueError("quant and ranges need a multiplier")
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if not isinstance(multiplier, BaseMultiplier):
        raise TypeError(f"multiplier must be an amnn.Multiplier or LearnedMultiplier, not {type(multiplier).__name__}")
    shapes = [tuple(x.shape) for x in (query, key, value)]
    if min(map(len, shapes)) < 2 + enable_gqa or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(f"expected query [..., L, E], key [..., S, E] and value [..., S, Ev], got {shapes}")
    if not query.device == key.device == value.device:
        raise ValueError(f"query, key and value are on the devices {query.device}, {key.device} and {value.device}")
    if enable_gqa:
        if query.shape[-3] % key.shape[-3] or query.shape[-3] % value.shape[-3]:
            raise ValueError(
                f"the query's heads must be divisible by those of key and value, but the shapes are {shapes}"
            )
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    bounds, config = _checked_ranges(ranges, query.device), quant or QuantConfig()

    def product(row_bounds: Tensor | None, column_bounds: Tensor | None) -> Product:
        def multiply(rows: Tensor, columns: Tensor, active: Tensor | None) -> Tensor:
            if rows.numel() == 0 or columns.numel() == 0:
                return exact_product(rows, columns, active)
            x, weight, active = as_convolution(rows, columns, active)
            settings = product_settings(multiplier, config, "auto", weight.shape, len(rows))
            own = torch.stack(x.detach().aminmax()).float() if row_bounds is None else row_bounds
            return table_product(x, weight, active, multiplier, settings, own, column_bounds)

        return multiply

    return attend(
        query, key, value, [product(*bounds[:2]), product(*bounds[2:])], attn_mask, dropout_p, is_causal, scale
    )[0]
