"""This module turns the sums that a circuit holds into what they are worth. Zero points enter only here, exactly."""

import torch
from torch import Tensor

from amnn.kernels.column_fit import UNIT
from amnn.kernels.geometry import Geometry
from amnn.kernels.plans.saved import Columns, Operand
from amnn.kernels.reference import tap_values
from amnn.kernels.settings import Settings


def window_sums(values: Tensor, kernel: tuple[int, ...], geometry: Geometry) -> Tensor:
    """Returns the int64 sums of padded NHWC integers over the taps of each group, as [N, H, W, group]."""
    sums = values.unflatten(3, (geometry.groups, -1)).sum(4, dtype=torch.int64)
    for dim, size, stride, dilation in zip((1, 2), kernel, geometry.stride, geometry.dilation, strict=True):
        sums = sums.unfold(dim, dilation * (size - 1) + 1, stride)[..., ::dilation].sum(-1)
    return sums


def circuit_values(
    sums: Tensor, x: Operand, w: Operand, columns: Columns | None, active: Tensor | None, settings: Settings
) -> Tensor:
    """Returns what NCHW sums over the active taps are worth under the operands' grids."""
    geometry = settings.geometry
    kernel = w.indices.shape[1:3]

    def by_group(values: Tensor) -> Tensor:
        return values.unflatten(-1, (geometry.groups, -1))

    def weight_sums(terms: Tensor) -> Tensor:
        if active is None:
            return by_group(terms.flatten(1).sum(1, dtype=torch.int64))
        mask, weights = (tensor.permute(0, 3, 1, 2).double() for tensor in (active, terms))
        totals = torch.conv2d(mask, weights, None, geometry.stride, 0, geometry.dilation, geometry.groups)
        return by_group(totals.permute(0, 2, 3, 1).round().long())

    x_sums = window_sums(x.indices if active is None else x.indices * active, kernel, geometry)[..., None]
    depth = w.indices[0].numel() if active is None else window_sums(active, kernel, geometry)[..., None]
    if columns is None:
        w_sums = weight_sums(w.indices)
        at_zero = None
    else:
        w_sums = weight_sums((columns.levels * UNIT).long()[w.indices.int()])
        at_zero = weight_sums(columns.at_zero[w.indices.int()])
    grids = w.grids[:, 0].expand(len(w.indices), 4).unflatten(0, (geometry.groups, -1))
    entry_sums = by_group(sums.permute(0, 2, 3, 1))
    values = tap_values(entry_sums, x_sums, w_sums, depth, settings.table, x.grids[0, 0], grids, at_zero)
    return values.flatten(3).permute(0, 3, 1, 2)
