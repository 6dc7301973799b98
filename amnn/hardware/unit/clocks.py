"""This module works out what a unit's and a requantizer's buses hold in sampled clocks of a layer.

Every array here starts with the axes [change, 2], for the clock before a change and the clock after it.
"""

from math import ceil
from typing import NamedTuple

import numpy as np

from amnn.adders.taps import chained_tap
from amnn.circuits.logic import MAX_INT64_BITS
from amnn.circuits.tap import Tap
from amnn.hardware.unit.array import Unit, schedule_of
from amnn.hardware.unit.logic import comparator_count
from amnn.hardware.unit.operands import Operands
from amnn.multipliers.base import BaseMultiplier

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


def _products(multiplier: BaseMultiplier, x: np.ndarray, w: np.ndarray, tap: Tap | None, sum_bits: int) -> np.ndarray:
    """Returns what the adders get for these indices, in a type that holds their sums."""
    products = tap.products(x, w, None) if tap and multiplier.addend_bits else multiplier.products(x, w)
    return products if sum_bits <= MAX_INT64_BITS else products.astype(object)


def _chained_sums(tap: Tap, products: np.ndarray) -> np.ndarray:
    """Returns the words that an accumulator holds after each tap, which is the last axis."""
    sums = tap.running_sums(products.reshape(-1, products.shape[-1]).T).T.reshape(products.shape)
    return sums if tap.adder is not None else sums.view(np.int32).astype(np.int64)


def _evenly(count: int) -> np.ndarray:
    return np.arange(count) * _GOLDEN_RATIO % 1


def unit_clocks(call: Operands, multiplier: BaseMultiplier, unit: Unit, count: int) -> UnitClocks:
    """Returns `count` changes from one clock to the next, spread evenly over the call's schedule."""
    table_format = multiplier.table_format
    tap = chained_tap(multiplier, call.adder)
    schedule = schedule_of(call.shape, unit)
    slices = schedule.slices
    x = _in_slices(call.x[:count].astype(np.int32) + table_format.x_lowest, unit.lanes)
    w = _in_slices(call.w[:count].astype(np.int32) + table_format.w_lowest, unit.lanes)
    products = _products(
        multiplier, x - table_format.x_lowest, w[:, None] - table_format.w_lowest, tap, call.widths.sum_bits
    )

    # A step is one slice at one of a sample's two positions. Those of the second position are the later half.
    samples = (np.arange(count) % len(x))[:, None]
    after = slices + (_evenly(count) * slices).astype(np.int64)
    takes_weights = np.random.RandomState(0).permutation(count) < round(count * schedule.loads_per_clock)
    before = np.where(takes_weights, after - 1, after - slices)
    steps = np.stack([before, after], 1)
    positions, step_slices = np.divmod(steps, slices)

    def sums_of(running: np.ndarray) -> Sums:
        if unit.holds_weights:
            incoming = np.concatenate([running[..., :1] * 0, running[..., :-1]], -1)[samples, positions, step_slices]
            return Sums(incoming, running[samples, positions, step_slices])
        return Sums(np.zeros_like(steps), running.reshape(len(running), -1)[samples, steps - 1])

    return UnitClocks(
        x=x[samples, positions, step_slices],
        w=w[samples, step_slices],
        products=products[samples, positions, step_slices],
        first=step_slices == 0,
        entry_sums=sums_of(products.sum(-1).cumsum(-1) if tap is None else _chained_sums(tap, products[..., 0])),
        activation_sums=sums_of(x.sum(-1, dtype=np.int64).cumsum(-1)),
    )


def requantizer_clocks(call: Operands, multiplier: BaseMultiplier, count: int) -> dict[str, np.ndarray]:
    """Returns the values of the requantizer's buses by name, while it goes from one position's sum to the next.

    The sums are the layer's own. The other values are typical ones, which centre the sums and spread them over the
    outputs' codes.
    """
    widths = call.widths
    table_format = multiplier.table_format
    tap = chained_tap(multiplier, call.adder)
    x = call.x[:count].astype(np.int32)
    products = _products(multiplier, x, call.w[:count, None], tap, widths.sum_bits)
    entry_sums = products.sum(-1) if tap is None else _chained_sums(tap, products)[..., -1]
    activation_sums = (x + table_format.x_lowest).sum(-1, dtype=np.int64)
    finer = max(widths.fraction_bits, 0)
    zero_terms = np.round(call.zero_terms[:count, None] * 2**finer).astype(np.int64)
    corrected = (entry_sums << finer) + zero_terms * activation_sums
    corrected = (corrected >> (finer - widths.fraction_bits)).astype(np.int64)
    bias = -round(corrected.mean())
    corrected += bias

    half_range = 1 << (widths.scale_bits - 2)
    multipliers = half_range + (_evenly(len(x))[:, None] * half_range).astype(np.int64)
    doubled = 2 * corrected * multipliers
    spread = ceil(3 * doubled.std()).bit_length() - table_format.rows.bit_length()
    shift = min(max(spread, widths.least_shift), widths.most_shift)
    highest = table_format.rows - 1
    comparators = comparator_count(widths.levels)
    thresholds = [highest * (number + 1) // (comparators + 1) for number in range(comparators)]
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
        "thresholds": sum(level << place * widths.out_bits for place, level in enumerate(thresholds)),
        "step": (((doubled >> shift) + 1) >> 1).clip(0, highest),
    }
    return {name: np.broadcast_to(value, entry_sums.shape) for name, value in values.items()}
