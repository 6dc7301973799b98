"""This module computes the gradient of a table with narrow weights and wide activations on a GPU's tensor cores.

For each of the table's few columns, a float16 convolution gives every activation the gradient of the products in which
it meets that column. Adding those up by activation index takes far fewer additions than there are products.
"""

import torch
from torch import Tensor

from amnn.kernels.plans.native_plan import NativePlan
from amnn.kernels.plans.plan import Plan
from amnn.kernels.settings import SCALE
from amnn.native.structs import TABLE_SIDE

_MOST_COLUMNS = 8  # with more, binning each product is as fast
_MOST_COLUMNS_OF_ONE_TAP = 16  # where binning is slower, since no taps share a test
_MOST_PLANES = 16  # of an activation for which csrc/cuda/plane_gradient.cu is faster
_FEWEST_PRODUCTS = 1 << 29  # with fewer, starting the kernels takes longer than they save
_FEWEST_USES = 48  # of an activation, for each column
_LARGEST_SUM = 2.0**15  # half of what float16 holds
_UPPER_UNIT = 2.0**-4  # of the limbs of csrc/cuda/index_sums.cu
_LOWER_UNIT = 2.0**-24


def suits_narrow_weights(plan: Plan) -> bool:
    """Returns whether this is the fastest way to a layer's table gradient, if that may be off by 1e-3."""
    if (
        not isinstance(plan, NativePlan)
        or plan.backend.machine.kind != "cuda"
        or not plan.backend.machine.int8_products
    ):
        return False
    table = plan.settings.table
    work = plan.product.work
    uses = work.outputs * work.taps
    most_columns = _MOST_COLUMNS_OF_ONE_TAP if work.taps == 1 else _MOST_COLUMNS
    is_narrow = table.columns <= most_columns and table.rows > _MOST_PLANES and not (table.by_bits or table.skip_zeros)
    is_plain_layer = plan.settings.geometry.stride == (1, 1) and work.groups == 1 and not plan.product.per_kernel
    is_large = uses >= _FEWEST_USES * table.columns and work.pixels * work.channels * uses >= _FEWEST_PRODUCTS
    return is_narrow and is_plain_layer and is_large


def _one_hot(w: Tensor, column_count: int) -> Tensor:
    """Returns whether each OHWI weight index is each of the columns, as [I, column, H, W, O]."""
    column_numbers = torch.arange(column_count, dtype=torch.uint8, device=w.device)[:, None, None, None]
    return (w.permute(3, 1, 2, 0).contiguous()[:, None] == column_numbers).half()


def _by_column(grad: Tensor, one_hot: Tensor, dilation: tuple[int, int]) -> Tensor:
    """Returns the gradient of each padded activation's products with each column, as [N, H, W, C * column]."""
    weight = one_hot.flip(2, 3).flatten(0, 1).permute(0, 3, 1, 2)
    padding = [step * (side - 1) for step, side in zip(dilation, weight.shape[2:], strict=True)]
    return torch.conv2d(grad, weight, None, 1, padding, dilation).permute(0, 2, 3, 1).contiguous()


def _summed_by_index(plan: Plan, indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sum and the number of the values for each entry of the table."""
    table = plan.settings.table
    totals = indices.new_zeros(3, TABLE_SIDE, table.columns, dtype=torch.int64)
    operands = indices.data_ptr(), values.data_ptr(), values.numel(), table.columns
    plan.backend.run("sum_by_index", *operands, totals.data_ptr())
    upper, lower, counts = totals[:, : table.rows].float()
    return torch.add(upper * _UPPER_UNIT, lower, alpha=_LOWER_UNIT), counts


def narrow_table_gradient(plan: Plan, saved: Tensor, grad: Tensor) -> Tensor:
    """Returns the table's gradient. Under token ranges, `grad` has been multiplied by the rows' scales."""
    x = plan.layout.x.within(saved)
    w = plan.layout.w.within(saved)
    work = plan.product.work
    w_scales = w.grids[None, :, :, None, SCALE]
    # In this unit no sum of the convolution can overflow.
    peak = torch.linalg.vector_norm(grad, torch.inf, dtype=torch.float32) * w_scales.amax()
    unit = (peak * (work.outputs * work.taps / _LARGEST_SUM)).clamp(min=torch.finfo(torch.float32).tiny)
    gains = (w_scales / unit).clamp(max=torch.finfo(torch.float32).max)
    scaled = torch.mul(grad, gains, out=torch.empty_like(grad, dtype=torch.float16, memory_format=torch.channels_last))
    one_hot = _one_hot(w.indices, plan.settings.table.columns)
    sums, counts = _summed_by_index(plan, x.indices, _by_column(scaled, one_hot, plan.settings.geometry.dilation))

    # A rounded gradient has the same error in all of its products. The columns' exact totals take that out again.
    by_output = grad.sum((0, 2, 3), dtype=torch.float32) * gains.flatten()
    column_totals = (one_hot.sum((0, 2, 3), dtype=torch.float32) * by_output).sum(1)
    sums = torch.addcmul(sums, counts, (column_totals - sums.sum(0)) / x.indices.numel())
    factor = unit * x.grids[0, 0, SCALE] * plan.entry_unit
    table_grad = torch.addcmul(factor * 0, sums, factor)  # which is NaN if the gradient is not finite
    columns = plan.layout.columns(saved)
    return table_grad if columns is None else columns.centred(table_grad)
