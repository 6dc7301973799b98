"""This module builds the unit's arithmetic as `Logic`. It is the same as that of datapath.v in an export.

Each function's docstring lists the circuit's inputs in their order. Every bus starts with its lowest bit.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from amnn.circuits.adders import Term, summed, terms_of
from amnn.circuits.blocks import BlockLogic
from amnn.circuits.logic import Logic
from amnn.hardware.unit.widths import Widths


class Addend(NamedTuple):
    """The form in which each lane's value reaches the adders."""

    flips: tuple[int, ...]  # 1 for each bit that arrives inverted
    constants: tuple[int | None, ...]  # the value of each bit that never changes, and None for the others
    signed: bool


def _with_buses(*widths: int) -> tuple[BlockLogic, list[list[int]]]:
    logic = BlockLogic(sum(widths))
    inputs = iter(logic.inputs)
    return logic, [list(islice(inputs, width)) for width in widths]


def _times(terms: Sequence[Term], factor: int) -> list[Term]:
    return [(bit, weight * factor) for bit, weight in terms]


def _product(logic: Logic, left: Sequence[Term], right: Sequence[Term]) -> list[Term]:
    return [(logic.both(a, b), a_weight * b_weight) for b, b_weight in right for a, a_weight in left]


def accumulation(addend: Addend, lanes: int, width: int, keeps_sum: bool) -> BlockLogic:
    """Returns the adders that give an accumulator its next value.

    The inputs are each lane's value and the partial sum that comes in. If the accumulator `keeps_sum`, its own value
    and the signal `first` follow, and the incoming sum is taken only with that signal.
    """
    own_width = width if keeps_sum else 0
    logic, buses = _with_buses(*[len(addend.flips)] * lanes, width, own_width, int(keeps_sum))
    *values, partial_sum, own_sum, first = buses
    if keeps_sum:
        partial_sum = [logic.choose(first[0], kept, given) for kept, given in zip(own_sum, partial_sum, strict=True)]
    terms = terms_of(partial_sum, signed=False)
    for value in values:
        forms = zip(value, addend.flips, addend.constants, strict=True)
        bits = [bit ^ flip if constant is None else constant for bit, flip, constant in forms]
        terms += terms_of(bits, addend.signed)
    logic.outputs = summed(logic, terms, width)
    return logic


def correction(widths: Widths, x_signed: bool) -> BlockLogic:
    """Returns the requantizer's first stage, of the sum, the activations' sum, the zero term and the bias."""
    logic, buses = _with_buses(
        widths.sum_bits, widths.activation_sum_bits, widths.zero_term_bits, widths.corrected_bits
    )
    entry_sum, activation_sum, zero_term, bias = buses
    terms = _times(terms_of(entry_sum, widths.sum_signed), 1 << widths.fraction_bits)
    terms += terms_of(bias, signed=True)
    terms += _product(logic, terms_of(activation_sum, x_signed), terms_of(zero_term, signed=True))
    logic.outputs = summed(logic, terms, widths.corrected_bits)
    return logic


def scaling(widths: Widths) -> BlockLogic:
    """Returns the requantizer's second stage, of the corrected sum and the multiplier."""
    logic, (corrected, scale) = _with_buses(widths.corrected_bits, widths.scale_bits)
    doubled = _times(_product(logic, terms_of(corrected, signed=True), terms_of(scale, signed=True)), 2)
    logic.outputs = summed(logic, doubled, widths.least_shift + widths.scaled_bits)[widths.least_shift :]
    return logic


def _is_less(logic: Logic, left: Sequence[int], right: Sequence[int]) -> int:
    difference = terms_of(left, signed=True) + _times(terms_of(right, signed=True), -1)
    return summed(logic, difference, max(len(left), len(right)) + 1)[-1]


def rounding(widths: Widths) -> BlockLogic:
    """Returns the requantizer's last stage, of the scaled sum, the shift, the offset and the two limits."""
    logic, buses = _with_buses(widths.scaled_bits, widths.shift_bits, *[widths.out_bits] * 3)
    shifted, shift, offset, low, high = buses
    for place, is_set in enumerate(shift):
        moved = [shifted[min(bit + (1 << place), len(shifted) - 1)] for bit in range(len(shifted))]
        shifted = [logic.choose(is_set, stays, moves) for stays, moves in zip(shifted, moved, strict=True)]
    terms = [*terms_of(shifted, signed=True), (1, 1), *_times(terms_of(offset, signed=True), 2)]
    rounded = summed(logic, terms, max(widths.scaled_bits, widths.out_bits + 1) + 1)[1:]
    is_below = _is_less(logic, rounded, low)
    is_above = _is_less(logic, high, rounded)
    for value, lowest, highest in zip(rounded, low, high, strict=False):
        logic.outputs.append(logic.choose(is_below, logic.choose(is_above, value, highest), lowest))
    return logic
