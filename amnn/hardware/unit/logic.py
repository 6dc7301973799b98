"""This module builds the unit's arithmetic as `Logic`. It is the same as that of datapath.v in an export.

Each function's docstring lists the circuit's inputs in their order. Every bus starts with its lowest bit.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from amnn.circuits import buses as bus_logic
from amnn.circuits import floats
from amnn.circuits.adders import Term, summed, terms_of
from amnn.circuits.blocks import BlockLogic
from amnn.circuits.logic import Logic
from amnn.circuits.tap import Tap
from amnn.hardware.unit.widths import Widths

_MOST_PARALLEL_LEVELS = 16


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


def chained(multiplier: Logic, tap: Tap, keeps_sum: bool) -> Logic:
    """Returns a multiplier with its adder. The inputs are the operands, and then as for `accumulation`."""
    own_width = tap.sum_bits if keeps_sum else 0
    operand_bits = sum(tap.bits)
    logic = Logic(operand_bits + tap.sum_bits + own_width + int(keeps_sum))
    operands = logic.inputs[:operand_bits]
    partial_sum = logic.inputs[operand_bits : operand_bits + tap.sum_bits]
    if keeps_sum:
        partial_sum = bus_logic.chosen(logic, logic.inputs[-1], logic.inputs[-1 - own_width : -1], partial_sum)
    product = (tap.multiplier or multiplier).copy_into(logic, operands)
    if tap.adder is None:
        logic.outputs = floats.float32_sum(logic, partial_sum, product)
    else:
        logic.outputs = tap.adder.copy_into(logic, [*product, *partial_sum])
    return logic


def correction(widths: Widths, x_signed: bool) -> BlockLogic:
    """Returns the requantizer's first stage, of the sum, the activations' sum, the zero term and the bias."""
    logic, buses = _with_buses(
        widths.sum_bits, widths.activation_sum_bits, widths.zero_term_bits, widths.corrected_bits
    )
    entry_sum, activation_sum, zero_term, bias = buses
    dropped = max(-widths.fraction_bits, 0)
    terms = _times(terms_of(entry_sum, widths.sum_signed), 1 << max(widths.fraction_bits, 0))
    terms += _times(terms_of(bias, signed=True), 1 << dropped)
    terms += _product(logic, terms_of(activation_sum, x_signed), terms_of(zero_term, signed=True))
    logic.outputs = summed(logic, terms, dropped + widths.corrected_bits)[dropped:]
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


def comparator_count(levels: int) -> int:
    """Returns one for each threshold or, if those are many, one for each round of a binary search among them."""
    return max(levels - 1, 0) if levels <= _MOST_PARALLEL_LEVELS else (levels - 1).bit_length()


def comparison(widths: Widths) -> BlockLogic:
    """Returns the stage that finds a requantized value's level, of that value and each comparator's threshold."""
    logic, (value, *thresholds) = _with_buses(*[widths.out_bits] * (1 + comparator_count(widths.levels)))
    is_above = [_is_less(logic, threshold, value) for threshold in thresholds]
    if widths.levels <= _MOST_PARALLEL_LEVELS:
        is_above = summed(logic, [(bit, 1) for bit in is_above], (widths.levels - 1).bit_length())
    logic.outputs = is_above
    return logic
