"""This module runs attention in one kernel on a GPU, and specifies the softmax of that kernel.

Under token ranges, a probability is multiplied by its value's scale and divided by the largest such product of its row.
The softmax's total cancels in that quotient. So the indices are made from the scores and the row's peak alone, and the
total divides the output afterwards. No integer then depends on the order in which floats are added.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from amnn.kernels.backends import backend_for
from amnn.kernels.plans.attention_plan import MOST_FEATURES, MOST_KEYS, AttentionPlan, FactoredTable
from amnn.multipliers.base import BaseMultiplier
from amnn.native.internals import is_plain
from amnn.native.structs import DTYPES
from amnn.quantization.config import QuantConfig, code_formats

_SCORES_AT_ONCE = 1 << 26  # in the backward pass
_LEAST_STRIP = 128  # queries
_SCHEMES = "affine", "symmetric"  # whose code of 0.0 is worth exactly 0


def factored_table(multiplier: BaseMultiplier, quant: QuantConfig, bounds: Tensor) -> FactoredTable | None:
    """Returns a product's table as the kernel takes it, or None if the kernel is not for such a table or scheme."""
    if not (multiplier.is_fixed and multiplier.is_plain and multiplier.factor_layout.planes) or quant.skip_zeros:
        return None
    x_codes, w_codes = code_formats(quant, multiplier.table_format)
    if x_codes.scheme_name not in _SCHEMES or w_codes.scheme_name not in _SCHEMES:
        return None
    table = multiplier.for_kernels(bounds.device)
    assert table.planes is not None and table.check is not None
    return FactoredTable(table.planes, bounds, table.check, multiplier.factor_layout, x_codes, w_codes)


def shares_of_peak(
    scores: Tensor, probabilities: Tensor, value_scales: Tensor, active: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the rows for values that are divided by their scales, and what their product must be divided by.

    The rows are the probabilities times those scales, times a divisor between a half and 1. Their largest value is a
    power of two, so dividing by it is exact. They get their gradient from the `probabilities`.
    """
    logits = scores.detach() * math.log2(math.e)
    if active is not None:
        logits = logits.where(active, -math.inf)
    scaled_logits = logits + value_scales.log2()
    peaks = scaled_logits.amax(-1, keepdim=True)
    peaks = peaks.where(peaks != -math.inf, 0)
    totals = (logits - peaks).exp2().sum(-1, keepdim=True, dtype=torch.float64).float()
    totals = totals.where(totals != 0, 1)
    divisors = torch.frexp(totals).mantissa
    rows = (scaled_logits - peaks).exp2() / (totals / divisors)
    if not probabilities.requires_grad:
        return rows, divisors
    smooth_rows = probabilities * value_scales * divisors
    return rows + (smooth_rows - smooth_rows.detach()), divisors


class _Attention(torch.autograd.Function):
    """Saves the operands and two numbers for each query. The backward pass makes the scores again, strip by strip."""

    @staticmethod
    def forward(ctx: Any, plan: AttentionPlan, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Any:
        out, softmaxes = plan.forward(query, key, value, mask)
        ctx.plan = plan
        ctx.save_for_backward(query, key, value, mask, softmaxes)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, softmaxes = ctx.saved_tensors
        batch, heads, length, _ = query.shape
        height = max(_SCORES_AT_ONCE // (batch * heads * key.shape[2]), _LEAST_STRIP)
        with torch.autocast("cuda", enabled=False):
            if length <= height:
                return None, *ctx.plan.backward(query, key, value, mask, softmaxes, grad.contiguous()), None
            query_grad = torch.empty_like(query)
            key_grad, value_grad = (torch.zeros_like(x, dtype=torch.float32) for x in (key, value))
            for first in range(0, length, height):
                plan = ctx.plan._replace(diagonal=ctx.plan.diagonal + first)
                strip = slice(first, first + height)
                seen = slice(max(height + plan.diagonal, 1))
                strip_mask = None if mask is None else mask[:, :, strip, seen]
                operands = query[:, :, strip], key[:, :, seen], value[:, :, seen], strip_mask
                grads = plan.backward(*operands, softmaxes[:, :, strip].contiguous(), grad[:, :, strip].contiguous())
                query_grad[:, :, strip] = grads[0]
                key_grad[:, :, seen] += grads[1]
                value_grad[:, :, seen] += grads[2]
        return None, query_grad, key_grad, value_grad, None


def suits_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, has_grouped_heads: bool) -> bool:
    """Returns whether the kernel takes these tensors."""
    if not is_plain(query, key, value, mask) or not backend_for(query.device).machine.int8_products:
        return False
    if mask is not None:
        is_readable = mask.device == query.device and (mask.dtype == torch.bool or mask.dtype in DTYPES)
        if not is_readable or (mask.requires_grad and torch.is_grad_enabled()):
            return False
    if not 3 <= query.dim() == key.dim() == value.dim() <= 4 or not query.device == key.device == value.device:
        return False
    if not (query.numel() and key.numel() and value.numel()):
        return False
    are_paired = key.shape[:-1] == value.shape[:-1] and query.shape[-1] == key.shape[-1]
    heads = query.shape[-3]
    heads_fit = heads % key.shape[-3] == 0 if has_grouped_heads else key.shape[-3] in (1, heads)
    is_small = key.shape[-2] <= MOST_KEYS and max(key.shape[-1], value.shape[-1]) <= MOST_FEATURES
    return are_paired and heads_fit and query.shape[:-3] == key.shape[:-3] and is_small


def kernel_attention(
    operands: Sequence[Tensor],
    tables: Sequence[FactoredTable],
    mask: Tensor | None,
    diagonal: int | None,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the output for a query, a key and a value that suit the kernel. Its heads lie side by side."""
    if operands[0].dim() == 3:
        return kernel_attention([x[None] for x in operands], tables, mask, diagonal, scale, dtype)[0]
    query, key, value = (x if x.stride(3) == 1 else x.contiguous() for x in operands)
    keys = key.shape[2]
    if mask is not None:
        mask = mask.expand(*query.shape[:3], keys)
    plan = AttentionPlan(backend_for(query.device), tables, scale, keys if diagonal is None else diagonal, dtype)
    if not torch.is_grad_enabled():
        return plan.forward(query, key, value, mask)[0]
    return _Attention.apply(plan, query, key, value, mask)
