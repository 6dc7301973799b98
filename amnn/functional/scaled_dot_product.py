"""This module holds torch's attention function, with a multiplier for both of its products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amnn.adders.taps import datapath_for
from amnn.functional.attention import (
    as_convolution,
    as_matrices,
    attention_output,
    exact_product,
    value_scales,
)
from amnn.functional.attention_kernel import factored_table
from amnn.functional.product import inputs_for, new_call, settings_for, table_product
from amnn.kernels.plans.attention_plan import FactoredTable, unit_bounds
from amnn.multipliers.base import BaseMultiplier
from amnn.native.structs import TABLE_SIDE
from amnn.quantization.config import QuantConfig, code_formats
from amnn.quantization.weights import typical_shares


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

    def may_share_a_kernel(self) -> bool:
        """Returns True, since nothing needs to see this product by itself."""
        return True

    def factored_table(self, device: torch.device) -> FactoredTable | None:
        """Returns its table as attention's one kernel takes it, or None if that kernel is not for this product."""
        if self.row_bounds is not None or self.column_bounds is not None:
            return None
        return factored_table(self.multiplier, self.quant, self._usual_bounds(device))

    def _usual_bounds(self, device: torch.device) -> Tensor:
        return _constant((0.0 if self.is_mix else -1.0, 1.0), device)

    def __call__(self, rows: Tensor, columns: Tensor, active: Tensor | None) -> Tensor:
        if rows.numel() == 0 or columns.numel() == 0:
            return exact_product(rows, columns, active)
        if not self.is_mix or self.column_bounds is not None:
            return self._multiply(rows, columns, active, self.column_bounds)
        scales = value_scales(columns)
        bounds = _constant(unit_bounds(code_formats(self.quant, self.multiplier.table_format)[1]), rows.device)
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
            row_bounds = self._usual_bounds(x.device)
        shares = None
        if settings.chooses_columns:
            shares = typical_shares(settings.x_codes).float().to(x.device)
            shares = torch.nn.functional.pad(shares, (0, TABLE_SIDE - len(shares)))
        table = self.multiplier.for_kernels(x.device)
        inputs = inputs_for(table, x, weight, row_bounds, w_bounds=column_bounds, shares=shares, active=active)
        return as_matrices(table_product(new_call(x, weight, settings), inputs, None, None), len(rows))


def _constant(values: Sequence[float], device: torch.device) -> Tensor:
    """Returns the values on the device without a copy from the host, which a CUDA graph could not hold."""
    return torch.stack([torch.full((), value, dtype=torch.float32, device=device) for value in values])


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
    if enable_gqa and (query.shape[-3] % key.shape[-3] or query.shape[-3] % value.shape[-3]):
        raise ValueError(f"the query's heads must be divisible by those of key and value, but the shapes are {shapes}")
    bounds = _checked_ranges(ranges, query.device)
    quant = multiplier.settled((quant or QuantConfig()).uniform())
    products = [
        _TableProduct(multiplier, quant, bounds[0], bounds[1], is_mix=False),
        _TableProduct(multiplier, quant, bounds[2], bounds[3], is_mix=True),
    ]
    return attention_output(query, key, value, products, attn_mask, dropout_p, is_causal, scale, enable_gqa)
