"""This module decides how wide a unit's accumulators and its requantizer are."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from amnn.circuits.tap import Tap
from amnn.kernels.settings import TableFormat
from amnn.multipliers.base import BaseMultiplier

SCALE_MARGIN = 6  # a requantization's multiplier has this many more significant bits than the activations' codes

# These are the widths that `amnn.integerize` gives a typical network.
_MOST_TYPICAL_FRACTION_BITS = 6
_ROOMY_SUM_BITS = 19  # a narrower sum gets up to three fraction bits for the sake of its bias
_TYPICAL_OUT_BITS = 16
_TYPICAL_SCALED_BITS = 23
_TYPICAL_SHIFT_SPAN = 12
_FLOAT_SIGNIFICAND_BITS = 25  # with the sign. A sum that is a float32 is requantized from this many
_KEPT_PRODUCT_BITS = 20  # a sum of wider products loses the bits below these before it is requantized
_MOST_CORRECTED_BITS = 32


def bits_for(least: int, most: int) -> int:
    """Returns the bits that this range of integers needs, in two's complement if `least` is negative."""
    return max(most, -least - 1).bit_length() + 1 if least < 0 else max(most.bit_length(), 1)


def partial_sum_range(table: Tensor, w_indices: Tensor) -> tuple[int, int]:
    """Returns the least and the greatest partial sum of entries, for these weights [sum, tap] and any input."""
    indices = w_indices.int()
    table = table.to(indices.device)
    least = table.amin(0).clamp(max=0)[indices].sum(1).min()
    most = table.amax(0).clamp(min=0)[indices].sum(1).max()
    return int(least), int(most)


def accumulator_bits(table: Tensor, w_indices: Tensor) -> int:
    """Returns the bits of an accumulator for these weights [sum, tap], which has a sign if the table has one."""
    least, most = partial_sum_range(table, w_indices)
    return bits_for(min(least, -1) if table.min() < 0 else 0, most)


class Widths(NamedTuple):
    """The parameters of datapath.v that a network decides. The requantizer's values are all in two's complement."""

    sum_bits: int
    sum_signed: bool
    activation_sum_bits: int  # 0 if no layer needs that sum
    fraction_bits: int  # if it is negative, a sum loses that many low bits after its zero term
    zero_term_bits: int
    corrected_bits: int  # of a sum with its zero term and its bias
    scale_bits: int  # of the requantization's multiplier
    out_bits: int
    most_shift: int
    least_shift: int
    levels: int = 0  # of an activation that is requantized by thresholds
    block: int = 0  # the taps of one sum that share their scales

    @property
    def shift_bits(self) -> int:
        """The bits of a shift, less the least one."""
        return bits_for(0, self.most_shift - self.least_shift)

    @property
    def scaled_bits(self) -> int:
        """The bits of a scaled sum that any shift keeps, with one more below them for the rounding."""
        return max(self.corrected_bits + self.scale_bits + 1 - self.least_shift, 2)


def widest(all_widths: Iterable[Widths]) -> Widths:
    """Returns the widths of one unit that serves all of these."""
    by_field = dict(zip(Widths._fields, zip(*all_widths, strict=True), strict=True))
    joined = {name: max(values) for name, values in by_field.items()}
    return Widths(**joined)._replace(least_shift=min(by_field["least_shift"]))


def activation_sum_bits(table_format: TableFormat, taps: int) -> int:
    """Returns the bits that hold a sum of this many activation codes."""
    lowest = table_format.x_lowest
    return bits_for(taps * lowest, taps * (lowest + table_format.rows - 1))


def dropped_bits(multiplier: BaseMultiplier) -> int:
    """Returns the low bits that a sum of this multiplier's products loses before it is requantized."""
    return max(multiplier.output_bits - _KEPT_PRODUCT_BITS, 0)


def has_signed_sums(multiplier: BaseMultiplier, tap: Tap | None) -> bool:
    """Returns whether the accumulator is in two's complement."""
    return bool(multiplier.table.min() < 0) if multiplier.has_table and tap is None else multiplier.is_product_signed


def exact_sum_bits(multiplier: BaseMultiplier, w_indices: Tensor) -> int:
    """Returns the bits of an accumulator that holds the sums of these weights [sum, tap] for any input."""
    if multiplier.has_table:
        return accumulator_bits(multiplier.table, w_indices)
    return multiplier.output_bits + (w_indices.shape[1] - 1).bit_length()


def _fraction_bits(zero_terms: Tensor, least: int) -> int:
    """Returns the fewest fraction bits that hold the zero terms, or the typical number if few do not."""
    for bits in range(least, _MOST_TYPICAL_FRACTION_BITS):
        in_units = zero_terms.cpu().double() * 2**bits
        if torch.allclose(in_units, in_units.round(), rtol=0, atol=1e-3):
            return bits
    return _MOST_TYPICAL_FRACTION_BITS


def typical_widths(
    multiplier: BaseMultiplier, w_indices: Tensor, zero_terms: Tensor, tap: Tap | None = None, block: int = 0
) -> Widths:
    """Returns the widths for weights [sum, tap] whose sums each get `zero_term` times the activations' sum.

    The accumulators are those that an export has. The requantizer is a typical one, since its own widths follow from
    the steps after the layer. `tap` is that of `chained_tap`.
    """
    table_format = multiplier.table_format
    taps = w_indices.shape[1]
    sum_bits = exact_sum_bits(multiplier, w_indices[:, : block or taps]) if tap is None else tap.sum_bits
    fraction_bits = _fraction_bits(zero_terms, least=min(max(_ROOMY_SUM_BITS - sum_bits, 0), 3))
    if dropped_bits(multiplier) and not block and not multiplier.addend_bits:
        fraction_bits = -dropped_bits(multiplier)
    if block or (tap is not None and tap.adder is None):
        fraction_bits = _FLOAT_SIGNIFICAND_BITS - sum_bits
    largest_zero_term = round(float(zero_terms.abs().max()) * 2 ** max(fraction_bits, 0))
    corrected_bits = (
        min(sum_bits + fraction_bits, _MOST_CORRECTED_BITS) if fraction_bits < 0 or tap else sum_bits + fraction_bits
    )
    if largest_zero_term:  # it takes away most of what an unsigned sum can reach
        corrected_bits = max(corrected_bits - 1, 2)
    scale_bits = table_format.rows.bit_length() + SCALE_MARGIN
    least_shift = max(corrected_bits + scale_bits + 1 - _TYPICAL_SCALED_BITS, 0)
    return Widths(
        sum_bits=sum_bits,
        sum_signed=has_signed_sums(multiplier, tap),
        activation_sum_bits=activation_sum_bits(table_format, taps) if largest_zero_term else 0,
        fraction_bits=fraction_bits,
        zero_term_bits=bits_for(-largest_zero_term, 0),
        corrected_bits=corrected_bits,
        scale_bits=scale_bits,
        out_bits=_TYPICAL_OUT_BITS,
        most_shift=least_shift + _TYPICAL_SHIFT_SPAN,
        least_shift=least_shift,
        levels=0 if multiplier.numbers is None else len(multiplier.numbers[0].ascending_codes()),
        block=block,
    )
