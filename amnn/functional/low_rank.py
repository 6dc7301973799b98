"""This module computes the operands' gradients from per-pair tables of low rank, as ordinary float convolutions.

If dT/dx is the weight's code plus the sum of `u[x] * v[w]` over a few factors, the input's gradient is the
straight-through one, plus `u[x]` times that of a convolution with the weights `v[w]` for each factor. The weight's
gradient follows from dT/dw in the same way. With the code taken out first, no large terms cancel, so half precision and
TF32 do no more harm than they do to a float layer.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from amnn.functional.estimators import Codes, Estimator
from amnn.functional.float_gradients import convolution_gradients
from amnn.kernels.plans.plan import Plan
from amnn.kernels.settings import OFFSET, SCALE, ZERO
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.tables import operand_codes
from amnn.quantization.state import FixedDtypeModule

_MOST_RANK = 12  # with more factors, the kernels for pairs are about as fast
# What the factors may leave out, as a share of the codes' deviation. Real operands lie far closer to zero than the
# table's do, so this is a good deal less than the 1e-3 by which the gradients may be off.
_TOLERANCE = 1e-4


@lru_cache(maxsize=64)
def _factors(entries: bytes, row_count: int, allowed_error: float) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the fewest rows and columns whose outer products add up to a float32 table, or None if it takes many."""
    table = np.frombuffer(entries, np.float32).reshape(row_count, -1).astype(np.float64)
    left, sizes, right = np.linalg.svd(table, full_matrices=False)
    errors = np.sqrt(np.cumsum(sizes[::-1] ** 2) / table.size)
    rank = int((errors > allowed_error).sum())
    if rank > _MOST_RANK:
        return None
    roots = np.sqrt(sizes[:rank, None])
    return left.T[:rank] * roots, right[:rank] * roots


def _indices(plan: Plan, saved: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the padded NCHW indices and the OIHW ones."""
    x, w = (layout.within(saved).indices.permute(0, 3, 1, 2).int() for layout in (plan.layout.x, plan.layout.w))
    return x, w


class LowRank(FixedDtypeModule, Estimator):
    """The factors of what another estimator gives for one fixed table."""

    by_x_rows: Tensor
    by_x_columns: Tensor
    by_w_rows: Tensor
    by_w_columns: Tensor

    def __init__(self, factors: list[np.ndarray]) -> None:
        super().__init__()
        for name, values in zip(("by_x_rows", "by_x_columns", "by_w_rows", "by_w_columns"), factors, strict=True):
            self.register_constant(name, torch.from_numpy(values).float())

    def input_gradient(self, plan: Plan, saved: Tensor, grad: Tensor) -> Tensor:
        """Returns the gradient of the padded input."""
        x_indices, w_indices = _indices(plan, saved)
        grids = plan.layout.w.within(saved).grids[:, :, None, None]

        def convolved(weights: Tensor) -> Tensor:
            return convolution_gradients(plan, grad, None, weights.to(grad.dtype), crops=False, for_bias=False)[0]

        w_codes = w_indices + plan.settings.table.w_lowest
        total = convolved(grids[..., SCALE] * w_codes + grids[..., OFFSET])
        for rows, columns in zip(self.by_x_rows, self.by_x_columns, strict=True):
            total.addcmul_(rows.to(grad.dtype)[x_indices], convolved(grids[..., SCALE] * columns[w_indices]))
        return total

    def weight_gradient(self, plan: Plan, saved: Tensor, grad: Tensor) -> Tensor:
        """Returns the gradient of the weight. Under token ranges, `grad` has been multiplied by the rows' scales."""
        x_indices, w_indices = _indices(plan, saved)
        table = plan.settings.table
        grid = plan.layout.x.within(saved).grids[0, 0]

        def convolved(row_values: Tensor) -> Tensor:
            if table.skip_zeros:
                row_values = row_values.index_fill(0, grid[None, ZERO].long(), 0)
            x = row_values.to(grad.dtype)[x_indices]
            return convolution_gradients(plan, grad, x, None, crops=False, for_bias=False)[1]

        x_codes = torch.arange(table.rows, device=grad.device) + table.x_lowest
        total = convolved(grid[SCALE] * x_codes + grid[OFFSET])
        if not plan.chooses_columns:  # columns that are chosen freely have no neighbours to estimate from
            for rows, columns in zip(self.by_w_rows, self.by_w_columns, strict=True):
                total.addcmul_(columns.to(grad.dtype)[w_indices], convolved(grid[SCALE] * rows))
        return total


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
    return LowRank(factors)
