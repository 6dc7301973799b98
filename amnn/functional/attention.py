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

from amnn.adders.taps import datapath_for
from amnn.functional.product import inputs_for, new_call, settings_for, table_product
from amnn.kernels.geometry import Sliding
from amnn.kernels.settings import CodeFormat
from amnn.multipliers.base import BaseMultiplier
from amnn.native.structs import TABLE_SIDE
from amnn.quantization.config import QuantConfig, code_formats
from amnn.quantization.weights import typical_shares

MASKED_BELOW = -1e4  # an additive mask at or below this masks a tap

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


def unit_bounds(codes: CodeFormat) -> tuple[float, float]:
    """Returns the range of a grid that holds -1, 0 and 1 without clipping any of them."""
    half = (codes.highest - codes.lowest) // 2
    return (-(half + 1) / half if codes.scheme_name == "affine" else -1.0), 1.0


def wide_product(product: Product, rows: Tensor, columns: Tensor, active: Tensor | None) -> Tensor:
    """Returns the product in a type that holds scores which have not been scaled yet, as float16 may not."""
    kind = rows.device.type
    is_cast = kind != "meta" and torch.is_autocast_enabled(kind)
    if (torch.get_autocast_dtype(kind) if is_cast else rows.dtype) != torch.float16:
        return product(rows, columns, active)
    with torch.autocast(kind, enabled=False):
        return product(rows.float(), columns.float(), active)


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
    scores = wide_product(products[0], flat_rows(query, batch), flat_columns(key, batch), None).view(shape)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    for term in (added, bias):
        scores = scores if term is None else scores + term
    if active is None:
        probabilities = _softmax(scores, value)
    else:  # a query that sees no key gets zeros
        probabilities = _softmax(scores.where(active, torch.finfo(scores.dtype).min), value) * active
    probabilities = probabilities.to(value.dtype)
    if dropout:  # its mask follows the order in memory
        probabilities = torch.nn.functional.dropout(probabilities.contiguous(), dropout)
    taps = None if active is None else flat_rows(active, batch)
    out = products[1](flat_rows(probabilities, batch), flat_columns(value.mT, batch), taps)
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


def attention_output(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    products: Sequence[Product],
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Returns what `attend` does, without the probabilities.

    Where no gradient is needed it takes a strip of the queries at a time, so its memory is linear in the length. Keys
    that causality hides from a whole strip are left out.
    """
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    length = query.shape[-2]
    keys = key.shape[-2]
    scores_at_once = _GPU_SCORES_AT_ONCE if query.is_cuda else _CPU_SCORES_AT_ONCE
    height = max(scores_at_once // max(math.prod(batch) * keys, 1), _LEAST_STRIP)
    is_whole = torch.is_grad_enabled() or torch.compiler.is_compiling() or dropout > 0 or length <= height
    if is_whole or not all(map(_takes_strips, products)):
        return attend(query, key, value, products, mask, dropout, causal, scale)[0]

    diagonals = [0] if causal else []
    if isinstance(mask, CausalBias):
        diagonals.append(_diagonal_of(mask, length, keys))
        mask = None
    _check_mask(mask, (*batch, length, keys))
    diagonal = min(diagonals, default=None)
    strips = []
    for first in range(0, length, height):
        queries = range(first, min(first + height, length))
        seen = keys if diagonal is None else min(max(queries.stop + diagonal, 1), keys)
        operands = query[..., first : queries.stop, :], key[..., :seen, :], value[..., :seen, :]
        strips.append(attend(*operands, products, _mask_of_strip(mask, diagonal, queries, seen, query), scale=scale)[0])
    return torch.cat(strips, -2)


def exact_product(rows: Tensor, columns: Tensor, active: Tensor | None) -> Tensor:
    return rows @ columns.mT


def _checked_ranges(ranges: Any, device: torch.device) -> list[Tensor | None]:
    if ranges is None:
        return [None] * 4
    bounds = [None if pair is None else torch.as_tensor(pair, dtype=torch.float32).detach() for pair in ranges]
    if len(bounds) != 4 or any(pair is not None and pair.shape != (2,) for pair in bounds):
        raise ValueError("ranges takes four (low, high) pairs or None: for the query, key, probabilities and value")
    return [None if pair is None else pair.to(device) for pair in bounds]


class _TableProduct:
    """One of the two products of the function below. An operand without bounds gets a scale for each position."""

    def __init__(
        self,
        multiplier: BaseMultiplier,
        quant: QuantConfig,
        row_bounds: Tensor | None,
        column_bounds: Tensor | None,
        is_mix: bool,
    ) -> None:
        self.multiplier = multiplier
        self.quant = quant
        self.row_bounds = row_bounds
        self.column_bounds = column_bounds
        self.is_mix = is_mix

    def is_by_position(self) -> bool:
        """Returns True, since none of its ranges reaches across positions."""
        return True

    def __call__(self, rows: Tensor, columns: Tensor, active: Tensor | None) -> Tensor:
        if rows.numel() == 0 or columns.numel() == 0:
            return exact_product(rows, columns, active)
        if not self.is_mix or self.column_bounds is not None:
            return self._multiply(rows, columns, active, self.column_bounds)
        scales = value_scales(columns)
        bounds = _constant(unit_bounds(code_formats(self.quant, self.multiplier.table_format)[1]), rows)
        if self.row_bounds is None:
            return self._multiply(rows * scales, columns / scales, active, bounds)
        # The probabilities must stay in their range, so the largest scale that a row meets is applied afterwards.
        largest = (scales if active is None else scales * active).amax(2, keepdim=True)
        largest = largest.where(largest > 0, 1)
        return self._multiply(rows * (scales / largest).clamp(max=1), columns / scales, active, bounds) * largest

    def _multiply(self, rows: Tensor, columns: Tensor, active: Tensor | None, column_bounds: Tensor | None) -> Tensor:
        x, weight, active, sliding = as_convolution(rows, columns, active, self.quant)
        scaled_rows = "group" if self.row_bounds is None and not self.quant.block else "none"
        datapath = datapath_for(self.multiplier, None, self.quant.block)
        settings = settings_for(self.multiplier, self.quant, "auto", sliding, weight, scaled_rows, datapath)
        settings = settings._replace(granularity="channel" if column_bounds is None else "tensor")
        row_bounds = self.row_bounds
        if row_bounds is None:
            row_bounds = _constant((0.0 if self.is_mix else -1.0, 1.0), x)
        shares = None
        if settings.chooses_columns:
            shares = typical_shares(settings.x_codes).float().to(x.device)
            shares = torch.nn.functional.pad(shares, (0, TABLE_SIDE - len(shares)))
        table = self.multiplier.for_kernels(x.device)
        inputs = inputs_for(table, x, weight, row_bounds, w_bounds=column_bounds, shares=shares, active=active)
        return as_matrices(table_product(new_call(x, weight, settings), inputs, None, None), len(rows))


def _constant(values: Sequence[float], like: Tensor) -> Tensor:
    """Returns the values on the tensor's device without a copy from the host, which a CUDA graph could not hold."""
    return torch.stack([like.new_full((), value, dtype=torch.float32) for value in values])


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
    """Computes torch's function of this name. With a `multiplier`, both products go through its table.

    The query and the probabilities are the row operand, and the key and the value the column operand.

    Args:
        ranges: (low, high) or None for each of the query, key, probabilities and value. With None, each
            position has a scale of its own.
    """
    if multiplier is None:
        if quant is not None or ranges is not None:
            raise ValueError("quant and ranges need a multiplier")
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if not isinstance(multiplier, BaseMultiplier):
        raise TypeError(
            f"multiplier must be an amnn.Multiplier or TrainableMultiplier, not {type(multiplier).__name__}"
        )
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
    bounds = _checked_ranges(ranges, query.device)
    quant = multiplier.settled((quant or QuantConfig()).uniform())
    products = [
        _TableProduct(multiplier, quant, bounds[0], bounds[1], is_mix=False),
        _TableProduct(multiplier, quant, bounds[2], bounds[3], is_mix=True),
    ]
    return own_copy(attention_output(query, key, value, products, attn_mask, dropout_p, is_causal, scale))
