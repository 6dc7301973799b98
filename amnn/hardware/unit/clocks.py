"""This module works out what a unit's and a requantizer's buses hold in sampled clocks of a layer.

Every array here starts with the axes [change, 2], for the clock before a change and the clock after it.
"""

from math import ceil
from typing import NamedTuple

import numpy as np

from amnn.hardware.unit.array import Unit, schedule_of
from amnn.hardware.unit.operands import Operands
from amnn.kernels.settings import TableFormat

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly over the unit interval


class Sums(NamedTuple):
    """What one accumulator takes in and shows."""

    incoming: np.ndarray
    shown: np.ndarray


class UnitClocks(NamedTuple):
    """Clocks of a unit. `x`, `w` and `products` have a last axis for the lanes, and hold codes and table entries."""

    x: np.ndarray
    w: np.ndarray
    products: np.ndarray
    first: np.ndarray
    entry_sums: Sums
    activation_sums: Sums


def _in_slices(codes: np.ndarray, lanes: int) -> np.ndarray:
    """Returns [..., tap] as [..., slice, lane]. Lanes without a tap get the code 0."""
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % lanes)]
    return np.pad(codes, padding).reshape(*codes.shape[:-1], -1, lanes)


def _evenly(count: int) -> np.ndarray:
    return np.arange(count) * _GOLDEN_RATIO % 1


def unit_clocks(call: Operands, table: np.ndarray, table_format: TableFormat, unit: Unit, count: int) -> UnitClocks:
    """Returns `count` changes from one clock to the next, spread evenly over the call's schedule."""
    schedule = schedule_of(call.shape, unit)
    slices = schedule.slices
    x = _in_slices(call.x[:count].astype(np.int16) + table_format.x_lowest, unit.lanes)
    w = _in_slices(call.w[:count].astype(np.int16) + table_format.w_lowest, unit.lanes)
    products = table[x - table_format.x_lowest, w[:, None] - table_format.w_lowest]

    # A step is one slice at one of a sample's two positions. Those of the second position are the later half.
    samples = (np.arange(count) % len(x))[:, None]
    after = slices + (_evenly(count) * slices).astype(np.int64)
    takes_weights = np.random.RandomState(0).permutation(count) < round(count * schedule.loads_per_clock)
    before = np.where(takes_weights, after - 1, after - slices)
    steps = np.stack([before, after], 1)
    positions, step_slices = np.divmod(steps, slices)

    def sums_of(values: np.ndarray) -> Sums:
        per_step = values.sum(-1, dtype=np.int64)
        running = per_step.cumsum(-1)
        if unit.holds_weights:
            incoming = (running - per_step)[samples, positions, step_slices]
            return Sums(incoming, running[samples, positions, step_slices])
        return Sums(np.zeros_like(steps), running.reshape(len(running), -1)[samples, steps - 1])

    return UnitClocks(
        x=x[samples, positions, step_slices],
        w=w[samples, step_slices],
        products=products[samples, positions, step_slices],
        first=step_slices == 0,
        entry_sums=sums_of(products),
        activation_sums=sums_of(x),
    )


def requantizer_clocks(
    call: Operands, table: np.ndarray, table_format: TableFormat, count: int
) -> dict[str, np.ndarray]:
    """Returns the values of the requantizer's buses by name, while it goes from one position's sum to the next.

    The sums are the layer's own. The other values are typical ones, which centre the sums and spread them over the
    outputs' codes.
    """
    widths = call.widths
    x = call.x[:count].astype(np.int16)
    entry_sums = table[x, call.w[:count, None]].sum(-1, dtype=np.int64)
    activation_sums = (x + table_format.x_lowest).sum(-1, dtype=np.int64)
    zero_terms = np.round(call.zero_terms[:count, None] * 2**widths.fraction_bits).astype(np.int64)
    corrected = (entry_sums << widths.fraction_bits) + zero_terms * activation_sums
    bias = -round(corrected.mean())
    corrected += bias

    half_range = 1 << (widths.scale_bits - 2)
    multipliers = half_range + (_evenly(len(x))[:, None] * half_range).astype(np.int64)
    doubled = 2 * corrected * multipliers
    spread = ceil(3 * doubled.std()).bit_length() - table_format.rows.bit_length()
    shift = min(max(spread, widths.least_shift), widths.most_shift)
    highest = table_format.rows - 1
    values = {
        "finished_sum": entry_sums,
        "finished_activation_sum": activation_sums,
        "zero_term": zero_terms,
        "bias": bias,
        "corrected": corrected,
        "multiplier": multipliers,
        "scaled": doubled >> widths.least_shift,
        "shift": shift - widths.least_shift,
        "offset": 0,
        "low": 0,
        "high": highest,
        "out": (((doubled >> shift) + 1) >> 1).clip(0, highest),
    }
    return {name: np.broadcast_to(value, entry_sums.shape) for name, value in values.items()}
