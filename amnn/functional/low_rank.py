"""This module computes the operands' gradients from per-pair tables of low rank, as ordinary float convolutions.

If dT/dx is the weight's code plus the sum of `u[x] * v[w]` over a few factors, the input's gradient is the
straight-through one, plus `u[x]` times that of a convolution with the weights `v[w]` for each factor. One convolution
does them all, with an input channel for each factor of each channel. The weight's gradient follows from dT/dw in the
same way. With the code as a factor of its own, no large terms cancel, so half precision and TF32 do no more harm than
they do to a float layer.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from amnn.functional.estimators import Codes, Estimator
from amnn.functional.float_gradients import float_backward
from amnn.kernels.pairs import spread_factors, weigh_by_factors
from amnn.kernels.plans.plan import Plan
from amnn.kernels.settings import OFFSET, SCALE, ZERO
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.tables import operand_codes
from amnn.native.internals import is_plain
from amnn.native.structs import TABLE_SIDE
from amnn.quantization.state import FixedDtypeModule

_MOST_RANK = 12  # with more factors, the kernels for pairs are about as fast
# What the factors may leave out, as a share of the codes' deviation. Real operands lie far closer to zero than the
# table's do, so this is a good deal less than the 1e-3 by which the gradients may be off.
_TOLERANCE = 1e-4
_LARGEST_SUM = 2.0**15  # half of what float16 holds
_TINY = 1e-30
_STACKED_VALUES = 1 << 27  # of an operand with all its factors; a larger one takes a few factors at a time


@lru_cache(maxsize=64)
def _factors(entries: bytes, row_count: int, allowed_error: float) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the fewest factors of each row and of each column of a float32 table, or None if it takes many."""
    table = np.frombuffer(entries, np.float32).reshape(row_count, -1).astype(np.float64)
    left, sizes, right = np.linalg.svd(table, full_matrices=False)
    errors = np.sqrt(np.cumsum(sizes[::-1] ** 2) / table.size)
    rank = int((errors > allowed_error).sum())
    if rank > _MOST_RANK:
        return None
    roots = np.sqrt(sizes[:rank])
    return left[:, :rank] * roots, right[:rank].T * roots


def _as_image(stack: Tensor) -> Tensor:
    """Returns [N, H, W, C, factor] as NCHW, with a channel for each factor of each channel."""
    return stack.flatten(3).permute(0, 3, 1, 2)


def _as_stack(image: Tensor, rank: int) -> Tensor:
    return image.permute(0, 2, 3, 1).unflatten(3, (-1, rank))


def _batches_of_factors(rank: int, *indices: Tensor) -> list[slice]:
    count = max(_STACKED_VALUES // max(1, *map(Tensor.numel, indices)), 1)
    return [slice(first, min(first + count, rank)) for first in range(0, rank, count)]


class Scaled(NamedTuple):
    """An output's gradient of the type `dtype`, as `values` times a unit for each channel."""

    values: Tensor
    units: Tensor | float
    dtype: torch.dtype


def scaled_gradient(plan: Plan, grad: Tensor, allows_tf32: bool) -> Scaled:
    """Returns the gradient as the convolutions take it.

    Where TF32 would do, that is float16, which is as precise and twice as fast. The other operand is at most 1, and the
    units are so large that no sum can overflow.
    """
    is_half = grad.dtype == torch.float16 or (allows_tf32 and grad.dtype == torch.float32)
    if not (is_half and grad.numel()):
        return Scaled(grad, 1.0, grad.dtype)
    outputs, _, height, width = plan.shapes.w
    terms = max(grad.numel() // outputs, outputs * height * width)
    peaks = torch.linalg.vector_norm(grad, torch.inf, (0, 2, 3), keepdim=True, dtype=torch.float32)
    units = peaks.clamp(min=_TINY) * (terms / _LARGEST_SUM)
    if is_plain(grad):  # in one pass
        values = torch.div(grad, units, out=torch.empty_like(grad, dtype=torch.float16))
    else:
        values = (grad / units).half()
    return Scaled(values, units.transpose(0, 1), grad.dtype)


class LowRank(FixedDtypeModule, Estimator):
    """The factors of what another estimator gives for one fixed table, as [index, factor]. The first is the code."""

    by_x_rows: Tensor
    by_x_columns: Tensor
    by_w_rows: Tensor
    by_w_columns: Tensor

    def __init__(self, factors: list[np.ndarray]) -> None:
        super().__init__()
        for name, values in zip(("by_x_rows", "by_x_columns", "by_w_rows", "by_w_columns"), factors, strict=True):
            self.register_constant(name, torch.from_numpy(values).float())

    def input_gradient(self, plan: Plan, saved: Tensor, grad: Scaled, crops: bool) -> Tensor:
        """Returns the gradient of the padded input or, with `crops`, of the input alone."""
        x = plan.layout.x.within(saved).indices
        w = plan.layout.w.within(saved)
        pad = plan.settings.padding
        sides = [pad.top, pad.left] if crops else [0, 0]
        x = x[:, sides[0] : x.shape[1] - sides[0], sides[1] : x.shape[2] - sides[1]]
        grids = w.grids[:, None, None]
        code_offsets = grids[..., OFFSET] / grids[..., SCALE]
        gains = grids[..., SCALE] * grad.units
        # The code is the largest factor, so no weight is larger than this.
        largest = (gains * (code_offsets.abs() + TABLE_SIDE)).amax().clamp(min=_TINY)
        gains = gains / largest
        rows = self.by_x_rows * largest
        parts = []
        for batch in _batches_of_factors(rows.shape[1], x, w.indices):
            weights = spread_factors(w.indices, self.by_x_columns[:, batch], grad.values.dtype)
            if batch.start == 0:
                weights[..., 0] += code_offsets
            weights *= gains[..., None]
            rank = weights.shape[4]
            operands = _as_image(weights.new_empty(*x.shape, rank)), _as_image(weights)
            stacked = float_backward(grad.values, *operands, plan.settings.geometry, sides, (True, False, False))[0]
            parts.append(weigh_by_factors(x, rows[:, batch], _as_stack(stacked, rank), grad.dtype))
        return sum(parts[1:], parts[0]).permute(0, 3, 1, 2)

    def weight_gradient(self, plan: Plan, saved: Tensor, grad: Scaled) -> Tensor:
        """Returns the gradient of the weight. Under token ranges, `grad` has been multiplied by the rows' scales."""
        x = plan.layout.x.within(saved)
        w = plan.layout.w.within(saved).indices
        grid = x.grids[0, 0]
        rows = self.by_w_rows * grid[SCALE]
        rows[:, 0] += grid[OFFSET]
        if plan.settings.table.skip_zeros:
            rows = rows.index_fill(0, grid[None, ZERO].long(), 0)
        largest = torch.linalg.vector_norm(rows, torch.inf)
        rows = rows / largest
        parts = []
        # Columns that are chosen freely have no neighbours to estimate from.
        for batch in _batches_of_factors(1 if plan.chooses_columns else rows.shape[1], x.indices, w):
            inputs = spread_factors(x.indices, rows[:, batch], grad.values.dtype)
            rank = inputs.shape[4]
            operands = _as_image(inputs), _as_image(inputs.new_empty(*w.shape, rank))
            stacked = float_backward(grad.values, *operands, plan.settings.geometry, [0, 0], (False, True, False))[1]
            parts.append(weigh_by_factors(w, self.by_w_columns[:, batch], _as_stack(stacked, rank), torch.float32))
        return (sum(parts[1:], parts[0]) * (grad.units * largest)).permute(0, 3, 1, 2)


def low_rank_form(estimator: Estimator | None, multiplier: BaseMultiplier) -> LowRank | None:
    """Returns the factors of the estimator's tables, if those never change and have a low rank."""
    if estimator is None or not estimator.follows_table_alone or not multiplier.is_fixed or multiplier.format.is_meta:
        return None
    x_codes, w_codes = operand_codes(multiplier.bits, multiplier.signed)
    no_indices = torch.empty(0, dtype=torch.uint8, device="cpu")
    table = multiplier.table.cpu().float()
    by_x, by_w = estimator.estimate(table, Codes(x_codes[:, 0], no_indices), Codes(w_codes[0], no_indices))
    factors: list[np.ndarray] = []
    for slopes, codes in ((by_x, w_codes.float()), (by_w, x_codes.float())):
        pair = _factors((slopes - codes).contiguous().numpy().tobytes(), len(table), _TOLERANCE * float(codes.std()))
        if pair is None:
            return None
        factors += pair
    row_codes = x_codes[:, :1]
    column_codes = w_codes[:1].T
    firsts = torch.ones_like(row_codes), column_codes, row_codes, torch.ones_like(column_codes)
    return LowRank([np.hstack(both) for both in zip(firsts, factors, strict=True)])
