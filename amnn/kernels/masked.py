"""This module computes a 1x1 product in which some taps add nothing, as attention needs it.

It is made of several integer sums.
"""

import torch
from torch import Tensor

from amnn.kernels.column_fit import UNIT
from amnn.kernels.geometry import Geometry
from amnn.kernels.plans.saved import Columns, Operand
from amnn.kernels.product import integer_sums, table_gradient
from amnn.kernels.reference import tap_values
from amnn.kernels.settings import ZERO, Inputs, Settings, TableFormat
from amnn.kernels.token_scales import scaled

_SMALLEST_SIDE = 4  # of a table


def active_taps(x: Operand, active: Tensor | None, settings: Settings) -> Tensor | None:
    """Returns the taps that are neither masked nor skipped, or None for all."""
    if not settings.table.skip_zeros:
        return active
    nonzero = ~x.is_zero()
    return nonzero if active is None else nonzero & active


def _row_sums(chosen: Tensor, w: Tensor, row: Tensor, form: TableFormat, geometry: Geometry) -> Tensor:
    """Returns the sum of row[w] over the chosen taps."""
    table = torch.nn.functional.pad(row[None], (0, 0, 1, _SMALLEST_SIDE - 2))
    return integer_sums(chosen.byte(), w, table, form._replace(rows=_SMALLEST_SIDE), geometry, channels_last=True)


def sums(x: Operand, w: Operand, active: Tensor, entries: Tensor, planes: Tensor | None, settings: Settings) -> Tensor:
    """Returns the sums of entries over active taps.

    The others all get the index of 0.0, whose entries are then taken off.
    """
    zero = x.grids[0, :, ZERO].long()
    shape = (settings.table, settings.geometry)
    operands = x.indices.where(active, zero.byte()), w.indices, entries
    all_taps = integer_sums(
        *operands, *shape, channels_last=True, kernel=settings.kernel, planes=planes, factors=settings.factors
    )
    return all_taps - _row_sums(~active, w.indices, entries.index_select(0, zero)[0], *shape)


def _column_sums(active: Tensor, w: Operand, by_column: Tensor, groups: int) -> Tensor:
    """Returns the sums of an integer for each column over the active taps, [row, group, output]."""
    taps = active.reshape(active.shape[1], groups, -1).transpose(0, 1).double()
    terms = by_column.double()[w.indices.long()].reshape(groups, -1, taps.shape[2])
    return (taps @ terms.mT).transpose(0, 1).round().long()


def values(x: Operand, w: Operand, columns: Columns | None, inputs: Inputs, settings: Settings) -> Tensor:
    """Returns the layer's output, NCHW."""
    active = active_taps(x, inputs.active, settings)
    geometry = settings.geometry
    length = x.indices.shape[1]
    assert active is not None

    def by_group(nhwc: Tensor) -> Tensor:
        return nhwc.reshape(length, geometry.groups, -1)

    if columns is None:
        indices = torch.arange(settings.table.columns, dtype=torch.int32, device=active.device)
        index_sums = _row_sums(active, w.indices, indices, TableFormat(0, len(indices), high=255), geometry)
        w_sums = by_group(index_sums.permute(0, 2, 3, 1))
        at_zero = None
    else:
        w_sums = _column_sums(active, w, columns.levels * UNIT, geometry.groups)
        at_zero = _column_sums(active, w, columns.at_zero, geometry.groups)
    entry_sums = by_group(sums(x, w, active, inputs.entries, inputs.planes, settings).permute(0, 2, 3, 1))
    x_sums, depth = (by_group(terms).sum(2, keepdim=True) for terms in (x.indices * active, active))
    grids = w.grids[:, 0].expand(len(w.indices), 4).unflatten(0, (geometry.groups, -1))
    out = tap_values(entry_sums, x_sums, w_sums, depth, settings.table, x.grids[0, 0], grids, at_zero)
    out = out if inputs.check is None else out + inputs.check * 0
    return scaled(out.view(1, length, 1, -1).permute(0, 3, 1, 2), x.scales)


def gradient(
    x: Operand, w: Operand, columns: Columns | None, active: Tensor, grad: Tensor, settings: Settings
) -> Tensor:
    """Returns the table's gradient.

    Inactive taps are binned with the index of 0.0, whose row is then binned without them.
    """

    def binned(indices: Tensor, rows: int) -> Tensor:
        shape = [rows, settings.table.columns]
        return table_gradient(indices, w.indices, grad, shape, list(settings.geometry), x.grids, w.grids)

    zero = x.grids[0, :, ZERO].long()
    table_grad = binned(x.indices.where(active, zero.byte()), settings.table.rows)
    table_grad = table_grad.index_copy(0, zero, binned((active & (x.indices == zero)).byte(), _SMALLEST_SIDE)[1:2])
    return table_grad if columns is None else columns.centred(table_grad)
