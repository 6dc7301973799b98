"""This module computes attention with both matrix products through a table.

A batch of matrix products is a 1x1 convolution with one group per matrix: the rows are its pixels, and each column of
the second matrix is the weight of one output.

No range reaches across positions. Each key has a scale of its own. So has each value, whose scale moves into its
probability. A position is therefore quantized once and for all, as a key-value cache and a causal model need it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from amnn.functional.attention_kernel import kernel_attention, shares_of_peak, suits_kernel
from amnn.functional.autocast import autocast_dtype
from amnn.kernels.geometry import Sliding
from amnn.kernels.plans.attention_plan import MASKED_BELOW, FactoredTable
from amnn.quantization.config import QuantConfig

_CPU_SCORES_AT_ONCE = 1 << 21
_GPU_SCORES_AT_ONCE = 1 << 27  # enough that launching a strip's kernels takes less time than running them
_LEAST_STRIP = 128  # queries, for all of which the keys and the values are quantized once

# Multiplies rows [batch, L, K] with columns [batch, S, K], leaving out taps where `active` [batch, L, K] is false.
Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def as_convolution(
    rows: Tensor, columns: Tensor, active: Tensor | None, quant: QuantConfig
) -> tuple[Tensor, Tensor, Tensor | None, Sliding]:
    """Returns the input [1, batch * K, L, 1], the weight [batch * S, K, 1, 1], the active taps and the groups."""

    def nhwc(x: Tensor) -> Tensor:
        return x.transpose(0, 1).reshape(1, x.shape[1], 1, x.shape[0] * x.shape[2])

    if active is None and quant.skip_zeros:  # skipped taps are left out like masked ones
        active = torch.ones_like(rows, dtype=torch.bool)
    x = nhwc(rows).permute(0, 3, 1, 2)
    weight = columns.flatten(0, 1)[:, :, None, None]
    return x, weight, None if active is None else nhwc(active), Sliding(groups=len(rows))


def as_matrices(out: Tensor, batch: int) -> Tensor:
    """Returns a view of that convolution's output as [batch, L, S], in which L is the outermost dimension."""
    return out.permute(0, 2, 3, 1).reshape(out.shape[2], batch, -1).transpose(0, 1)


def flat_columns(x: Tensor, batch: Sequence[int]) -> Tensor:
    """Matrices with these dimensions in front, as [batch, S, K]."""
    return x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:])


def flat_rows(x: Tensor, batch: Sequence[int]) -> Tensor:
    """Returns a batch of matrices with the rows outermost in memory, as the convolution takes them."""
    length, width = x.shape[-2:]
    return x.expand(*batch, -1, -1).movedim(-2, 0).reshape(length, math.prod(batch), width).transpose(0, 1)


def own_copy(x: Tensor) -> Tensor:
    """Contiguous and no view, so that a model's own code can change it in place."""
    return x.clone(memory_format=torch.contiguous_format)


def value_scales(columns: Tensor) -> Tensor:
    """Returns each value's largest magnitude, [batch, 1, S], for values that are laid out as [batch, feature, S]."""
    scales = columns.detach().abs().amax(1, keepdim=True)
    return scales.where(scales > 0, 1)


def _in_float32(product: Product, rows: Tensor, columns: Tensor, active: Tensor | None) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        return product(rows.float(), columns.float(), active)


def wide_product(product: Product, rows: Tensor, columns: Tensor, active: Tensor | None) -> Tensor:
    """Returns the product in a type that holds scores which have not been scaled yet, as float16 may not."""
    if (autocast_dtype(rows) or rows.dtype) != torch.float16:
        return product(rows, columns, active)
    return _in_float32(product, rows, columns, active)


def _softmax(scores: Tensor, like: Tensor) -> Tensor:
    """Leaves the rows outermost, and does not let autocast widen a result that would be narrowed again."""
    return scores.movedim(-2, 0).softmax(-1, like.dtype if scores.dtype == like.dtype else None).movedim(0, -2)


def _diagonal_of(mask: CausalBias, length: int, keys: int) -> int:
    return keys - length if mask.variant == CausalVariant.LOWER_RIGHT else 0


def _check_mask(mask: Tensor | None, shape: Sequence[int]) -> None:
    if mask is None:
        return
    if mask.dim() > len(shape) or any(m not in (1, s) for m, s in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"attn_mask of shape {tuple(mask.shape)} does not broadcast to the scores, {tuple(shape)}")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"attn_mask must be boolean or floating, not {mask.dtype}")


def _split_mask(
    mask: Tensor | None, causal: bool, shape: Sequence[int], device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """Returns which taps are active, and what is added to their scores."""
    active = None
    added = None
    if isinstance(mask, CausalBias):
        diagonal = _diagonal_of(mask, shape[-2], shape[-1])
        mask = torch.ones(shape[-2], shape[-1], dtype=torch.bool, device=device).tril(diagonal)
    _check_mask(mask, shape)
    if mask is not None:
        active, added = (mask, None) if mask.dtype == torch.bool else (~(mask <= MASKED_BELOW), mask)
    if causal:
        earlier = torch.ones(shape[-2], shape[-1], dtype=torch.bool, device=device).tril()
        active = earlier if active is None else active & earlier
    return None if active is None else active.expand(*shape), added


def _kernel_tables(products: Sequence[Any], operands: Sequence[Tensor], dropout: float) -> list[FactoredTable] | None:
    """Returns both tables if this attention has the arithmetic of the GPU's one kernel, whichever way it then runs."""
    if dropout or not all(x.is_cuda and x.is_floating_point() and x.dtype != torch.float64 for x in operands):
        return None
    tables = [None if product is exact_product else product.factored_table(operands[0].device) for product in products]
    return None if any(table is None for table in tables) else tables  # type: ignore[return-value]


def _mixed_by_peak(
    mix: Product, scores: Tensor, probabilities: Tensor, columns: Tensor, taps: Tensor | None, batch: Sequence[int]
) -> Tensor:
    """Returns the second product as the GPU's one kernel computes it."""
    columns = columns.float()
    scales = value_scales(columns)
    rows, divisors = shares_of_peak(flat_rows(scores, batch), flat_rows(probabilities, batch), scales, taps)
    return _in_float32(mix, rows, columns / scales, taps) / divisors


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
    """Returns the output and the probabilities, neither contiguous. `bias` is added to the scores and masks nothing."""
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    shape = *batch, query.shape[-2], key.shape[-2]
    active, added = _split_mask(mask, causal, shape, query.device)
    if active is not None:  # keys that no query sees must not widen a range
        key, value = (x.where(active.any(-2)[..., None], 0) for x in (key, value))
    is_by_peak = _kernel_tables(products, (query, key, value), dropout) is not None and key.shape[-2] > 0
    multiply = _in_float32 if is_by_peak else wide_product
    scores = multiply(products[0], flat_rows(query, batch), flat_columns(key, batch), None).view(shape)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    for term in (added, bias):
        scores = scores if term is None else scores + term
    if active is None:
        probabilities = _softmax(scores, value)
    else:  # a query that sees no key gets zeros
        probabilities = _softmax(scores.where(active, torch.finfo(scores.dtype).min), value) * active
    taps = None if active is None else flat_rows(active, batch)
    columns = flat_columns(value.mT, batch)
    if is_by_peak:
        out = _mixed_by_peak(products[1], scores.float(), probabilities.float(), columns, taps, batch)
        out = out.to(autocast_dtype(value) or value.dtype)
        probabilities = probabilities.to(value.dtype)
    else:
        probabilities = probabilities.to(value.dtype)
        if dropout:  # its mask follows the order in memory
            probabilities = torch.nn.functional.dropout(probabilities.contiguous(), dropout)
        out = products[1](flat_rows(probabilities, batch), columns, taps)
    return out.view(*batch, query.shape[-2], value.shape[-1]), probabilities


def _takes_strips(product: Any) -> bool:
    """Returns whether the product gives each query the same result, whichever others it comes with."""
    return product is exact_product or product.is_by_position()


def _mask_of_strip(mask: Tensor | None, diagonal: int | None, queries: range, keys: int, like: Tensor) -> Tensor | None:
    """Returns the mask of some queries and the first keys. With a `diagonal`, none sees further ahead than that."""
    if mask is not None:
        mask = torch.atleast_2d(mask)
        mask = mask[..., slice(None) if mask.shape[-2] == 1 else slice(queries.start, queries.stop), :keys]
    if diagonal is None:
        return mask
    earlier = torch.ones(len(queries), keys, dtype=torch.bool, device=like.device).tril(queries.start + diagonal)
    if mask is None:
        return earlier
    return mask & earlier if mask.dtype == torch.bool else mask.where(earlier, -math.inf)


def _without_causality(mask: Tensor | None, causal: bool, length: int, keys: int) -> tuple[Tensor | None, int | None]:
    """Returns what is left of the mask, and how far ahead of its own position a query sees, if there is a limit."""
    diagonals = [0] if causal else []
    if isinstance(mask, CausalBias):
        diagonals.append(_diagonal_of(mask, length, keys))
        mask = None
    return mask, min(diagonals, default=None)


def _in_strips(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    products: Sequence[Product],
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """Returns the output of `attend`, which takes a strip of the queries at a time where no gradient is needed."""
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    length = query.shape[-2]
    keys = key.shape[-2]
    scores_at_once = _GPU_SCORES_AT_ONCE if query.is_cuda else _CPU_SCORES_AT_ONCE
    height = max(scores_at_once // max(math.prod(batch) * keys, 1), _LEAST_STRIP)
    is_whole = torch.is_grad_enabled() or torch.compiler.is_compiling() or dropout > 0 or length <= height
    if is_whole or not all(map(_takes_strips, products)):
        return attend(query, key, value, products, mask, dropout, causal, scale)[0]

    mask, diagonal = _without_causality(mask, causal, length, keys)
    _check_mask(mask, (*batch, length, keys))
    strips = []
    for first in range(0, length, height):
        queries = range(first, min(first + height, length))
        seen = keys if diagonal is None else min(max(queries.stop + diagonal, 1), keys)
        operands = query[..., first : queries.stop, :], key[..., :seen, :], value[..., :seen, :]
        strips.append(attend(*operands, products, _mask_of_strip(mask, diagonal, queries, seen, query), scale=scale)[0])
    return torch.cat(strips, -2)


def attention_output(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    products: Sequence[Any],
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    has_grouped_heads: bool = False,
    is_for_model: bool = True,
) -> Tensor:
    """Returns what `attend` does, without the probabilities.

    It runs in one kernel where it can, and otherwise in strips. Either way the forward pass leaves out the keys that
    causality hides, and without gradients its memory is linear in the length.

    A result for a model's own code is no view. It is contiguous, or has its heads side by side as the query does,
    which is what torch's fused attention gives.
    """
    operands = query, key, value
    tables = _kernel_tables(products, operands, dropout)
    if tables is not None and all(product.may_share_a_kernel() for product in products):
        plain_mask, diagonal = _without_causality(mask, causal, query.shape[-2], key.shape[-2])
        if suits_kernel(*operands, plain_mask, has_grouped_heads):
            _check_mask(plain_mask, (*query.shape[:-1], key.shape[-2]))
            scale = query.shape[-1] ** -0.5 if scale is None else scale
            out = kernel_attention(operands, tables, plain_mask, diagonal, scale, autocast_dtype(value) or value.dtype)
            is_like_query = query.dim() == 4 and query.stride(1) < query.stride(2)
            return own_copy(out) if is_for_model and not is_like_query else out
    if has_grouped_heads:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    out = _in_strips(query, key, value, products, mask, dropout, causal, scale)
    return own_copy(out) if is_for_model else out


def exact_product(rows: Tensor, columns: Tensor, active: Tensor | None) -> Tensor:
    return rows @ columns.mT
