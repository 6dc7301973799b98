"""This module has every kernel in plain PyTorch. It is their specification, and the backend of devices without them.

Activation indices are padded and NHWC, and weight indices OHWI.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from amnn.kernels import column_fit as table_scheme
from amnn.kernels.choice import Machine
from amnn.kernels.geometry import Geometry, Padding
from amnn.kernels.plans.saved import Columns, Operand
from amnn.kernels.settings import OFFSET, SCALE, ZERO, ZERO_VALUE, CodeFormat, Grid, Motion, TableFormat
from amnn.kernels.token_scales import divided, scaled

name = "reference"
machine = Machine("reference")

_PRODUCTS_AT_ONCE = 1 << 22


class Epilogue(NamedTuple):
    """What turns integer sums into a layer's output. The output is NaN unless `check` is finite."""

    x_grid: Tensor
    w_grids: Tensor
    bias: Tensor | None
    residual: Tensor | None
    check: Tensor | None
    columns: Columns | None
    scales: Tensor | None


def gain_of(stretch: Tensor) -> Tensor:
    """Returns what a learned range is multiplied by. It is close to exp(stretch), and rounds alike on every device."""
    return (1 + stretch).where(stretch >= 0, torch.ones_like(stretch) / (1 - stretch))


def fit_grids(
    values: Tensor, codes: CodeFormat, grids: Tensor, stretch: Tensor | None = None, columns: Columns | None = None
) -> None:
    """Fits each grid to the extremes of its equal share of the flat `values`, times the gain of its image."""
    low, high = (bound.float() for bound in values.view(grids.shape[0] * grids.shape[1], -1).aminmax(dim=1))
    poison = low * 0 + high * 0
    if stretch is not None:
        gain = gain_of(stretch.float()).repeat_interleave(grids.shape[1])
        low = low * gain
        high = high * gain
        poison = poison + gain * 0
    low = low.where(poison == 0, 0)
    high = high.where(poison == 0, 0)
    if columns is not None:
        grids.copy_(table_scheme.grids(columns, codes, torch.maximum(-low, high), poison).view_as(grids))
        return
    grid = codes.rule.fit(low, high, codes)
    grids.copy_(torch.stack(grid._replace(zero_value=grid.zero_value + poison), 1).view_as(grids))


def track_range(values: Tensor, bounds: Tensor, motion: Motion) -> None:
    """Moves `bounds` towards the shrunk extremes of `values`, if those are finite."""
    low, high = (bound.float() for bound in values.aminmax())
    poison = low * 0 + high * 0
    batch = torch.stack([low.clamp(max=0), high.clamp(min=0)] if motion.holds_zero else [low, high])
    target = batch * motion.shrink
    moved = torch.where(bounds[0] <= bounds[1], bounds + motion.momentum * (target - bounds), target)
    bounds.copy_(moved.where(poison == 0, bounds))
    motion.seen.copy_(torch.cat([bounds, batch + poison]))


def fit_columns(entries: Tensor, table: TableFormat, x_grid: Tensor, shares: Tensor | None, out: Columns) -> None:
    assert shares is not None
    fitted = table_scheme.fit(integer_entries(entries, table, None), table, int(x_grid[0, 0, ZERO]), shares.float())
    for field, values in zip(out, fitted, strict=True):
        field.zero_()[: len(values)] = values


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def quantize(x: Tensor, padding: Padding, codes: CodeFormat, out: Operand, columns: Columns | None = None) -> None:
    """Quantizes `x` into `out`.

    `out` comes with its grids and scales. `clipped` gets one bit per unpadded value, eight channels to a byte.
    """
    grid = Grid(*out.grids[:, :, None, None].unbind(-1))
    padded = padding.apply(divided(x.float(), out.scales))
    if columns is not None:
        index, clipped = table_scheme.choose(padded, grid.scale, columns, codes)
    else:
        position = codes.rule.positions(padded, grid, codes)
        index = position.nan_to_num(0).clamp(0, codes.highest - codes.lowest)
        clipped = index != position
    store_indices(index, clipped, x, padding, out)


def store_indices(index: Tensor, clipped: Tensor, x: Tensor, padding: Padding, out: Operand) -> None:
    """Stores the padded NCHW indices of `x` and which of them were clipped, and marks an `x` that is not finite."""
    out.indices.copy_(index.permute(0, 2, 3, 1))
    flags = clipped.permute(0, 2, 3, 1).narrow(1, padding.top, x.shape[2])
    flags = torch.nn.functional.pad(flags.narrow(2, padding.left, x.shape[3]), (0, -x.shape[1] % 8))
    out.clipped.copy_((flags.unflatten(3, (-1, 8)) * _bit_values(x.device)).sum(-1))
    if out.grids.shape[0] == 1:
        out.grids[..., ZERO_VALUE].masked_fill_(~x.float().isfinite().all(), torch.nan)


def dequantize(operand: Operand, crop: Padding | None, levels: Tensor | None) -> Tensor:
    """Returns the values of the indices, NCHW and less a border. `levels` stand in for the indices."""
    grid = Grid(*operand.grids[:, :, None, None].unbind(-1))
    levels = operand.levels if levels is None else levels
    index = (operand.indices if levels is None else levels.float()[operand.indices.int()]).permute(0, 3, 1, 2)
    if operand.blocks is not None:
        index = index * operand.blocks.by_channel(index.shape[1])
    if crop is not None:
        index = index[:, :, crop.top : index.shape[2] - crop.bottom, crop.left : index.shape[3] - crop.right]
    return scaled(grid.values_of(index), operand.scales)


def finish_gradient(
    operand: Operand,
    crop: Padding | None,
    levels: Tensor | None,
    grad: Tensor | None,
    values: Tensor | None,
    stretch: Tensor | None,
) -> Tensor | None:
    """Zeroes `grad` where the operand was clipped. Returns the gradient of the `stretch`, if there is one."""
    if grad is None:
        return None
    bits = (operand.clipped[..., None] & _bit_values(grad.device)).flatten(3)[..., : grad.shape[1]]
    clipped = bits.permute(0, 3, 1, 2) != 0
    out = None
    if stretch is not None and values is not None:
        terms = grad * (dequantize(operand, crop, levels) - values.float().where(~clipped, 0))
        out = terms.reshape(len(stretch), terms.numel() // len(stretch)).sum(1) / (1 + stretch.float().abs())
    grad.masked_fill_(clipped, 0)
    return out


def windows(x: Tensor, w: Tensor, geometry: Geometry, channels: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Slices of the operands of all products, at most `channels` channels of each group at a time.

    Yields the first channel, activations [pixel, group, 1, channel, tap] and weights [group, output, channel, tap].
    """
    for dim, size, stride, dilation in zip((1, 2), w.shape[1:3], geometry.stride, geometry.dilation, strict=True):
        x = x.unfold(dim, dilation * (size - 1) + 1, stride)[..., ::dilation]
    x = x.unflatten(3, (geometry.groups, 1, -1))
    w = w.permute(0, 3, 1, 2).flatten(2).unflatten(0, (geometry.groups, -1))
    for first in range(0, w.shape[2], channels):
        part = slice(first, first + channels)
        yield first, x[:, :, :, :, :, part].flatten(0, 2).flatten(-2).long(), w[:, :, part].long()


def _batches(x: Tensor, w: Tensor, out: Tensor) -> tuple[list[slice], int]:
    """Slices of the batch, and a number of channels, that keep the temporaries small."""
    per_channel = out[0].numel() * w.shape[1] * w.shape[2]
    images = max(1, _PRODUCTS_AT_ONCE // per_channel)
    channels = max(1, _PRODUCTS_AT_ONCE // (per_channel * min(images, len(x))))
    return [slice(first, first + images) for first in range(0, len(x), images)], channels


def integer_entries(table: Tensor, form: TableFormat, x_grid: Tensor | None) -> Tensor:
    """Returns the integer entries.

    With `skip_zeros` the row of 0.0 holds exact products, which zero-point terms cancel.
    """
    entries = (table.nan_to_num(form.low).round() if table.is_floating_point() else table).clamp(form.low, form.high)
    if form.skip_zeros and x_grid is not None:
        rows, columns = (torch.arange(size, device=table.device) for size in table.shape)
        exact = torch.outer(rows + form.x_lowest, columns + form.w_lowest)
        return exact.where(rows[:, None] == x_grid[0, 0, ZERO], entries.long())
    return entries.long()


def tap_values(
    sums: Tensor,
    x_sums: Tensor,
    w_sums: Tensor,
    depth: Tensor | int,
    form: TableFormat,
    x: Tensor,
    w: Tensor,
    at_zero: Tensor | None = None,
) -> Tensor:
    """Returns the value of `depth` taps with the grids `x` and `w`, from their sums of entries and of indices.

    Under the table scheme `w_sums` and `at_zero` are the sums of those two fields of the chosen columns, times `UNIT`.
    """
    x_scale, x_zero, _, x_zero_value = x.unbind(-1)
    w_scale, w_zero, _, w_zero_value = w.unbind(-1)
    x_sums = x_sums - depth * x_zero.long()
    x_code = x_zero.long() + form.x_lowest
    w_code = w_zero.long() + form.w_lowest
    if at_zero is None:
        w_sums = w_sums - depth * w_zero.long()
        fraction = torch.zeros_like(x_scale)
        centred = sums - w_code * x_sums - x_code * (w_sums + depth * w_code)
    else:
        unit = table_scheme.UNIT
        w_sums = (w_sums - unit * depth * w_zero.long()) / unit
        fraction = x_scale * w_scale * (at_zero % unit / unit)
        centred = sums - w_code * x_sums - at_zero // unit
    constant = w_scale * x_zero_value * w_sums + depth * x_zero_value * w_zero_value - fraction
    return x_scale * w_scale * centred + x_scale * w_zero_value * x_sums + constant


class _Sums(NamedTuple):
    """The sums over some taps of each output: of entries, of activation indices, and of the weights' terms."""

    entries: Tensor
    x: Tensor
    w: Tensor
    at_zero: Tensor


def _sums(entries: Tensor, a: Tensor, b: Tensor, columns: Columns | None) -> _Sums:
    w, at_zero = (b, b * 0) if columns is None else ((columns.levels * table_scheme.UNIT).long()[b], columns.at_zero[b])
    return _Sums(*(terms.sum((-2, -1)) for terms in (entries[a, b], a, w, at_zero)))


def table_conv(
    x: Tensor, w: Tensor, table: Tensor, geometry: Geometry, form: TableFormat, epilogue: Epilogue | None, out: Tensor
) -> None:
    """Fills `out` with the layer's output or, without an epilogue, with the integer sums."""
    entries = integer_entries(table, form, epilogue.x_grid if epilogue else None)
    columns = epilogue.columns if epilogue else None
    per_kernel = epilogue is not None and epilogue.w_grids.shape[1] > 1

    def values(sums: _Sums, depth: int, channel: int) -> Tensor:
        if epilogue is None:
            return sums.entries
        grids = epilogue.w_grids[:, channel].expand(len(w), -1).unflatten(0, (geometry.groups, -1))
        at_zero = None if columns is None else sums.at_zero
        return tap_values(sums.entries, sums.x, sums.w, depth, form, epilogue.x_grid[0, 0], grids, at_zero)

    batches, channels = _batches(x, w, out)
    for batch in batches:
        total = torch.zeros((), dtype=torch.int64, device=x.device)
        sums = _Sums(total, total, total, total)
        for channel, a, b in windows(x[batch], w, geometry, 1 if per_kernel else channels):
            part = _sums(entries, a, b, columns)
            if per_kernel:
                total = total + values(part, b.shape[-1], channel)
            else:
                sums = _Sums(*map(torch.add, sums, part))
        total = total if per_kernel else values(sums, w[0].numel(), 0)
        total = total.view(-1, *out.shape[2:], len(w))
        if epilogue and epilogue.scales is not None:
            total = scaled(total.permute(0, 3, 1, 2), epilogue.scales[batch]).permute(0, 2, 3, 1)
        if epilogue and epilogue.bias is not None:
            total = total + epilogue.bias
        if epilogue and epilogue.check is not None:
            total = total + epilogue.check * 0
        if epilogue and epilogue.residual is not None:
            total = total + epilogue.residual[batch].permute(0, 2, 3, 1)
        out[batch] = total.permute(0, 3, 1, 2)


def table_gradient(
    x: Tensor,
    w: Tensor,
    grad: Tensor,
    geometry: Geometry,
    skip_zeros: bool,
    x_grid: Tensor | None,
    w_grids: Tensor | None,
    out: Tensor,
) -> None:
    """Bins `grad`, times the scales, by pair of indices."""
    wide = torch.float32 if x.device.type == "mps" else torch.float64
    scales = torch.ones((), device=x.device) if w_grids is None else w_grids[..., SCALE]
    scales = scales.to(wide).expand(len(w), w.shape[3]).unflatten(0, (geometry.groups, -1))
    total = torch.zeros(out.numel(), dtype=wide, device=x.device)
    batches, channels = _batches(x, w, grad)
    for batch in batches:
        incoming = grad[batch].permute(0, 2, 3, 1).reshape(-1, *scales.shape[:2], 1, 1).to(wide)
        for channel, a, b in windows(x[batch], w, geometry, channels):
            pairs = a * out.shape[1] + b
            values = incoming * scales[:, :, channel : channel + channels, None]
            total.index_add_(0, pairs.flatten(), values.expand_as(pairs).flatten())
    total = total.view_as(out)
    if x_grid is not None:
        total *= x_grid[0, 0, SCALE]
        if skip_zeros:
            total.index_fill_(0, x_grid[0, :, ZERO].long(), 0)
    out.copy_(total.where(grad.isfinite().all() & scales.isfinite().all(), torch.nan))


def _by_tap(
    x: Tensor, w: Tensor, grad: Tensor, geometry: Geometry
) -> Iterator[tuple[tuple[slice, ...], int, int, Tensor, Tensor]]:
    """Yields each tap's place in `x`, row, column, pairs' indices [N, H, W, group, output, channel] and `grad`."""
    grad = grad.permute(0, 2, 3, 1).unflatten(3, (geometry.groups, -1, 1)).float()
    for image in range(len(x)):
        for i in range(w.shape[1]):
            for j in range(w.shape[2]):
                starts = i * geometry.dilation_h, j * geometry.dilation_w
                sides = zip(starts, grad.shape[1:3], geometry.stride, strict=True)
                place = (
                    slice(image, image + 1),
                    *(slice(start, start + size * step, step) for start, size, step in sides),
                )
                a = x[place].unflatten(3, (geometry.groups, 1, -1))
                b = w[:, i, j].unflatten(0, (geometry.groups, -1))
                yield place, i, j, torch.stack(torch.broadcast_tensors(a.long(), b.long())), grad[place[0]]


def pair_input_gradient(
    x: Tensor, w: Tensor, grad: Tensor, slopes: Tensor, w_grids: Tensor, geometry: Geometry, crop: Padding, out: Tensor
) -> None:
    grids = w_grids.expand(len(w), -1, -1).unflatten(0, (geometry.groups, -1))
    total = out.new_zeros(x.shape)
    for place, _, _, (a, b), incoming in _by_tap(x, w, grad, geometry):
        total[place] += (incoming * (grids[..., SCALE] * slopes[a, b] + grids[..., OFFSET])).sum(4).flatten(3)
    out.copy_(total.narrow(1, crop.top, out.shape[1]).narrow(2, crop.left, out.shape[2]))


def pair_weight_gradient(x: Tensor, w: Tensor, grad: Tensor, values: Tensor, geometry: Geometry, out: Tensor) -> None:
    """Adds the weights' gradient to `out`, which starts as zeros."""
    for _, i, j, (a, b), incoming in _by_tap(x, w, grad, geometry):
        out[:, i, j] += (incoming * values[a, b]).sum((0, 1, 2)).flatten(0, 1)
