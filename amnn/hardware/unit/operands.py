"""This module holds samples of a layer's operands, on which a unit's energy is simulated."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from amnn.adders.adder import Adder
from amnn.adders.taps import chained_tap
from amnn.hardware.unit.array import LayerShape
from amnn.hardware.unit.widths import Widths, typical_widths, widest
from amnn.kernels.geometry import Geometry
from amnn.kernels.numbers.stairs import Stairs, codes_for
from amnn.multipliers.base import BaseMultiplier
from amnn.quantization.column_use import column_use, normal_quantiles
from amnn.quantization.numbers.base import Numbers

SAMPLES = 256  # of the sums of one call

_TYPICAL_REACH = 4  # of a range, in deviations
_TYPICAL_SHAPE = LayerShape(groups=1, outputs=1024, positions=1 << 20, taps=512)


class Operands(NamedTuple):
    """Some sums of one call of a layer, with their operands in the order in which a unit meets them."""

    x: np.ndarray  # [sample, 2, tap]: the table's rows at the position before the sum's own, and at that one
    w: np.ndarray  # [sample, tap]: the table's columns
    zero_terms: np.ndarray  # [sample]: the sum gets this many times the activations' sum
    bits: tuple[int, int]  # of the table that the rows and columns are for
    shape: LayerShape
    products: int  # of the whole call; masked and skipped taps are not counted
    widths: Widths
    adder: Adder | None = None


def check_operands(multiplier: BaseMultiplier, calls: Sequence[Operands]) -> None:
    """Raises a ValueError unless the operands have the multiplier's widths."""
    for call in calls:
        if call.bits != multiplier.bits:
            raise ValueError(f"the operands have {call.bits} bits, but {multiplier.label} takes {multiplier.bits}")


def _random_below(count: int, seed: int) -> Tensor:
    """Returns numbers in a random order that cover the range evenly."""
    generator = np.random.RandomState(seed)
    fractions = (generator.permutation(SAMPLES) + generator.rand(SAMPLES)) / SAMPLES
    return torch.from_numpy((fractions * count).astype(np.int64))


def shape_of(x_shape: Sequence[int], w_shape: Sequence[int], geometry: Geometry) -> LayerShape:
    """Returns the sizes of a call with a padded NHWC input and OHWI weights."""
    height, width = geometry.output_size(x_shape[1:3], w_shape[1:3])
    taps = w_shape[1] * w_shape[2] * w_shape[3]
    return LayerShape(geometry.groups, w_shape[0] // geometry.groups, x_shape[0] * height * width, taps)


def sampled(x: Tensor, w: Tensor, geometry: Geometry, zero_terms: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the arrays of `Operands` for a call with the padded NHWC indices `x` and the OHWI indices `w`.

    Positions follow one another by column, row and image, and taps by column, row and channel.
    """
    shape = shape_of(x.shape, w.shape, geometry)
    height, width = geometry.output_size(x.shape[1:3], w.shape[1:3])
    outputs = _random_below(len(w), seed=0).to(x.device)
    positions = _random_below(shape.positions, seed=1).to(x.device)
    positions = torch.stack([positions - 1, positions], 1) % shape.positions
    images, rows, columns = torch.unravel_index(positions[..., None], (len(x), height, width))

    taps = torch.arange(shape.taps, device=x.device)
    channels, kernel_rows, kernel_columns = torch.unravel_index(taps, (w.shape[3], w.shape[1], w.shape[2]))
    first_channels = outputs // shape.outputs * w.shape[3]
    activations = x[
        images,
        rows * geometry.stride_h + kernel_rows * geometry.dilation_h,
        columns * geometry.stride_w + kernel_columns * geometry.dilation_w,
        first_channels[:, None, None] + channels,
    ]
    weights = w[outputs[:, None], kernel_rows, kernel_columns, channels]
    return activations.cpu().numpy(), weights.cpu().numpy(), zero_terms.expand(len(w))[outputs].cpu().numpy()


def on_one_unit(calls: Sequence[Operands]) -> list[Operands]:
    """Returns the calls with the widths of a unit that serves them all."""
    widths = widest(call.widths for call in calls)
    return [call._replace(widths=widths) for call in calls]


def row_shares(calls: Sequence[Operands]) -> Tensor:
    """Returns how often each of a table's rows occurs in the calls."""
    rows = 1 << calls[0].bits[0]
    counts = sum(np.bincount(call.x.flatten(), minlength=rows) * call.products / call.x.size for call in calls)
    return torch.from_numpy(counts / np.sum(counts))


def _drawn(shares: np.ndarray, shape: Sequence[int], seed: int) -> np.ndarray:
    """Returns independent indices with these shares. Like shares give like indices, which steadies comparisons."""
    fractions = np.random.RandomState(seed).rand(*shape)
    edges = np.cumsum(shares) / np.sum(shares)
    return np.searchsorted(edges[:-1], fractions, "right").astype(np.uint8 if len(shares) <= 256 else np.int32)


def _with_weights(
    multiplier: BaseMultiplier,
    x: np.ndarray,
    shape: LayerShape,
    column_shares: np.ndarray,
    centre: float,
    adder: Adder | None = None,
    block: int = 0,
) -> Operands:
    w = _drawn(column_shares, (SAMPLES, shape.taps), seed=1)
    zero_terms = np.full(SAMPLES, -centre)
    tap = chained_tap(multiplier, adder)
    widths = typical_widths(multiplier, torch.from_numpy(w), torch.from_numpy(zero_terms), tap, block)
    return Operands(x, w, zero_terms, multiplier.bits, shape, shape.sums * shape.taps, widths, adder)


def _normal_shares(numbers: Numbers) -> Tensor:
    """Returns how often each code occurs among normal values."""
    stairs = Stairs(*numbers.stairs())
    deviation = float(stairs.ends[2]) / _TYPICAL_REACH or 1
    return torch.bincount(codes_for(normal_quantiles(1 << 14) * deviation, stairs), minlength=1 << numbers.bits)


def typical_operands(
    multiplier: BaseMultiplier,
    pair_counts: Tensor | None = None,
    taps: int = 0,
    adder: Adder | None = None,
    block: int = 0,
) -> Operands:
    """Returns a large layer's operands, drawn independently as often as `pair_counts` says.

    Without those, integers are all alike, and the codes of `numbers` are those of normal values.
    """
    table_format = multiplier.table_format
    if pair_counts is not None:
        x_counts, w_counts = (pair_counts.cpu().double().sum(other_axis) for other_axis in (1, 0))
    elif multiplier.numbers is not None:
        x_counts, w_counts = map(_normal_shares, multiplier.numbers)
    else:
        x_counts, w_counts = map(torch.ones, table_format.shape)
    shape = _TYPICAL_SHAPE._replace(taps=taps or _TYPICAL_SHAPE.taps)
    if multiplier.needs_table_scheme:
        centre = column_use(multiplier.table, table_format, x_counts / x_counts.sum()).centre
    else:
        centre = 0 if multiplier.signed.weight or multiplier.numbers else table_format.columns // 2
    x = _drawn(x_counts.numpy(), (SAMPLES, 2, shape.taps), seed=0)
    return _with_weights(multiplier, x, shape, w_counts.numpy(), centre, adder, block)


def with_activation_bits(call: Operands, bits: int) -> Operands:
    """Returns the call with its activations rounded to fewer codes, and clipped where that leaves the least error."""
    rows_before = 1 << call.bits[0]
    rows = 1 << bits
    if rows == rows_before:
        return call
    counts = np.bincount(call.x.flatten(), minlength=rows_before)
    zero_before = counts.argmax()
    values = np.arange(rows_before) - zero_before
    zero = round(zero_before * (rows - 1) / (rows_before - 1))
    steps = np.linspace(0.1, 1, 37)[:, None] * (rows_before - 1) / (rows - 1)
    indices = (np.round(values / steps) + zero).clip(0, rows - 1)
    errors = ((indices - zero) * steps - values) ** 2 @ counts
    return call._replace(x=indices[errors.argmin()].astype(np.uint8)[call.x], bits=(bits, call.bits[1]))


def with_chosen_columns(calls: Sequence[Operands], multiplier: BaseMultiplier) -> list[Operands]:
    """Returns the operands that these calls would roughly have with another multiplier, under the table scheme.

    The activations get its width, and the weights are normal ones that choose among its columns.
    """
    calls = [with_activation_bits(call, multiplier.bits[0]) for call in calls]
    use = column_use(multiplier.table, multiplier.table_format, row_shares(calls))
    changed = [
        _with_weights(multiplier, call.x, call.shape, use.shares.numpy(), use.centre, call.adder) for call in calls
    ]
    return on_one_unit([new._replace(products=old.products) for new, old in zip(changed, calls, strict=True)])
