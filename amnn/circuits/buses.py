"""This module builds arithmetic on buses. A bus is a list of literals that starts with its lowest bit."""

from collections.abc import Sequence
from functools import reduce

from amnn.circuits.adders import summed, terms_of
from amnn.circuits.logic import Logic

Bus = Sequence[int]


def constant(value: int, width: int) -> list[int]:
    """Returns the bus of an integer, in two's complement."""
    return [value >> bit & 1 for bit in range(width)]


def extended(bus: Bus, width: int, signed: bool = False) -> list[int]:
    """Returns the bus cut or widened to this width."""
    return [*bus, *[bus[-1] if signed else 0] * width][:width]


def any_set(logic: Logic, bus: Bus) -> int:
    """Returns the literal that says whether any bit is 1."""
    return reduce(logic.either, bus, 0)


def chosen(logic: Logic, select: int, low: Bus, high: Bus) -> list[int]:
    """Returns `high` where `select` is 1, and otherwise `low`."""
    return [logic.choose(select, if_low, if_high) for if_low, if_high in zip(low, high, strict=True)]


def rippled(logic: Logic, left: Bus, right: Bus, carry: int = 0) -> list[int]:
    """Returns the sum of two buses of one width, followed by its carry."""
    total = []
    for left_bit, right_bit in zip(left, right, strict=True):
        bit, carry = logic.added(left_bit, right_bit, carry)
        total.append(bit)
    return [*total, carry]


def total_of(logic: Logic, buses: Sequence[Bus], width: int, added: int = 0) -> list[int]:
    """Returns the sum of unsigned buses and an integer, modulo 2^width."""
    return summed(logic, [*(term for bus in buses for term in terms_of(bus, signed=False)), (1, added)], width)


def negated_if(logic: Logic, is_negative: int, bus: Bus) -> list[int]:
    """Returns the bus, or its two's complement."""
    negated = []
    has_lower_one = 0
    for bit in bus:
        negated.append(logic.differ(bit, logic.both(is_negative, has_lower_one)))
        has_lower_one = logic.either(has_lower_one, bit)
    return negated


def multiplied(logic: Logic, left: Bus, right: Bus) -> list[int]:
    """Returns the product of two unsigned buses."""
    terms = [(logic.both(a, b), 1 << (i + j)) for j, b in enumerate(right) for i, a in enumerate(left)]
    return summed(logic, terms, len(left) + len(right))


def shifted_left(logic: Logic, bus: Bus, places: Bus, width: int) -> list[int]:
    """Returns the lowest `width` bits of `bus << places`."""
    shifted = extended(bus, width)
    for position, is_set in enumerate(places):
        shifted = chosen(logic, is_set, shifted, extended([*[0] * min(1 << position, width), *shifted], width))
    return shifted


def normalized(logic: Logic, bus: Bus) -> tuple[list[int], list[int]]:
    """Returns the bus shifted left until its top bit is 1, and the number of places. A bus of 0 stays 0."""
    shifted = list(bus)
    places = []
    for position in reversed(range((len(bus) - 1).bit_length())):
        step = 1 << position
        is_clear = any_set(logic, shifted[-step:]) ^ 1
        shifted = chosen(logic, is_clear, shifted, [*[0] * step, *shifted[:-step]])
        places.append(is_clear)
    return shifted, places[::-1]


def looked_up(logic: Logic, words: Sequence[int], address: Bus, width: int) -> list[int]:
    """Returns the word at an address, from a list that has one for every address."""
    truths = (sum((word >> bit & 1) << place for place, word in enumerate(words)) for bit in range(width))
    return [logic.function(truth, address) for truth in truths]
