"""This module builds the parts of float multipliers: it takes operands apart, multiplies them and aligns the result."""

from typing import NamedTuple

from amnn.circuits import buses
from amnn.circuits.adders import summed, terms_of
from amnn.circuits.buses import Bus
from amnn.circuits.logic import Logic

_FLOAT32_MANTISSA_BITS = 23
_FLOAT32_EXPONENT_BITS = 8
_FLOAT32_BIAS = 127
_GUARD_BITS = 3  # that an adder keeps below a mantissa


class Scientific(NamedTuple):
    """A number in a circuit, worth `significand * 2**(exponent - bias)` with its sign. Both buses are unsigned."""

    sign: int
    exponent: Bus
    significand: Bus
    bias: int


def unpacked_float(logic: Logic, bus: Bus, mantissa_bits: int, bias: int, subnormals: bool = True) -> Scientific:
    """Returns the parts of a float's bits. Without `subnormals`, those count as zero."""
    mantissa = bus[:mantissa_bits]
    exponent = bus[mantissa_bits:-1]
    is_normal = buses.any_set(logic, exponent)
    if subnormals:
        exponent = [logic.either(exponent[0], is_normal ^ 1), *exponent[1:]]
    else:
        mantissa = [logic.both(bit, is_normal) for bit in mantissa]
    return Scientific(bus[-1], exponent, [*mantissa, is_normal], bias + mantissa_bits)


def normalized(logic: Logic, number: Scientific) -> Scientific:
    """Returns the same number with a significand whose top bit is 1, unless the number is zero."""
    significand, places = buses.normalized(logic, number.significand)
    most_places = (1 << len(places)) - 1
    spare_places = [bit ^ 1 for bit in places]
    width = ((1 << len(number.exponent)) - 1 + most_places).bit_length()
    exponent = buses.total_of(logic, [number.exponent, spare_places], width)
    return Scientific(number.sign, exponent, significand, number.bias + most_places)


def with_significand_bits(number: Scientific, width: int) -> Scientific:
    """Returns the number with zeros added below its significand, or with its lowest bits cut off."""
    added = width - len(number.significand)
    return number._replace(significand=[*[0] * added, *number.significand][-width:], bias=number.bias + added)


def exact_product(logic: Logic, x: Scientific, w: Scientific) -> Scientific:
    """Returns the product, without any rounding."""
    exponent = buses.total_of(logic, [x.exponent, w.exponent], max(len(x.exponent), len(w.exponent)) + 1)
    significand = buses.multiplied(logic, x.significand, w.significand)
    return Scientific(logic.differ(x.sign, w.sign), exponent, significand, x.bias + w.bias)


def added_logarithms(logic: Logic, x: Scientific, w: Scientific, added: float) -> Scientific:
    """Returns the product of two normalized numbers, from one sum of their exponents and mantissas, plus `added`."""
    width = max(len(x.significand), len(w.significand))
    x = with_significand_bits(x, width)
    w = with_significand_bits(w, width)
    mantissa_bits = width - 1
    logarithms = [[*number.significand[:-1], *number.exponent] for number in (x, w)]
    total = buses.total_of(logic, logarithms, max(map(len, logarithms)) + 2, int(added * 2**mantissa_bits))
    is_nonzero = logic.both(x.significand[-1], w.significand[-1])
    significand = [logic.both(bit, is_nonzero) for bit in (*total[:mantissa_bits], 1)]
    sign = logic.differ(x.sign, w.sign)
    return Scientific(sign, total[mantissa_bits:], significand, x.bias + w.bias - mantissa_bits)


def aligned(logic: Logic, number: Scientific, fraction_bits: int, width: int, signed: bool) -> list[int]:
    """Returns the number in fixed point. Bits that lie outside it are lost."""
    dropped = number.bias - fraction_bits
    significand = [*[0] * -dropped, *number.significand]
    dropped = max(dropped, 0)
    magnitude = buses.shifted_left(logic, significand, number.exponent, dropped + width)[dropped:]
    return buses.negated_if(logic, number.sign, magnitude) if signed else magnitude


def as_float32(logic: Logic, number: Scientific) -> list[int]:
    """Returns the number's bits as a float32, rounded towards zero. Past the normal range it is 0 or infinite."""
    number = with_significand_bits(normalized(logic, number), _FLOAT32_MANTISSA_BITS + 1)
    moved = _FLOAT32_BIAS + _FLOAT32_MANTISSA_BITS - number.bias
    width = max(len(number.exponent), abs(moved).bit_length(), _FLOAT32_EXPONENT_BITS) + 2
    *exponent, is_negative = summed(logic, [*terms_of(number.exponent, signed=False), (1, moved)], width)
    is_kept = logic.both(logic.both(number.significand[-1], is_negative ^ 1), buses.any_set(logic, exponent))
    field = exponent[:_FLOAT32_EXPONENT_BITS]
    is_full = buses.any_set(logic, [bit ^ 1 for bit in field]) ^ 1
    is_infinite = logic.either(is_full, buses.any_set(logic, exponent[_FLOAT32_EXPONENT_BITS:]))
    mantissa = [logic.both(bit, is_infinite ^ 1) for bit in number.significand[:-1]]
    magnitude = [*mantissa, *(logic.either(bit, is_infinite) for bit in field)]
    return [*(logic.both(bit, is_kept) for bit in magnitude), number.sign]


def float32_sum(logic: Logic, left: Bus, right: Bus) -> list[int]:
    """Returns the sum of two float32s, rounded to the nearest even one. It is right for normal numbers and zeros."""
    is_swapped = buses.rippled(logic, [bit ^ 1 for bit in left[:-1]], right[:-1])[-1]
    larger, smaller = (
        unpacked_float(logic, buses.chosen(logic, is_swapped, *pair), _FLOAT32_MANTISSA_BITS, _FLOAT32_BIAS, False)
        for pair in ((left, right), (right, left))
    )
    distance = buses.rippled(logic, larger.exponent, [bit ^ 1 for bit in smaller.exponent], 1)[:-1]
    moved = [*[0] * _GUARD_BITS, *smaller.significand]
    position_bits = len(moved).bit_length()
    is_far = buses.any_set(logic, distance[position_bits:])
    for position, is_set in enumerate(distance[:position_bits]):
        step = 1 << position
        shifted = [buses.any_set(logic, moved[: step + 1]), *moved[step + 1 :]]  # the lowest bit is sticky
        moved = buses.chosen(logic, logic.either(is_set, is_far), moved, buses.extended(shifted, len(moved)))

    subtracts = logic.differ(larger.sign, smaller.sign)
    addend = [logic.differ(bit, subtracts) for bit in moved]
    *total, carry = buses.rippled(logic, [*[0] * _GUARD_BITS, *larger.significand], addend, subtracts)
    total, places = buses.normalized(logic, [*total, logic.differ(carry, subtracts)])
    terms = [*terms_of(larger.exponent, signed=False), *((bit, -weight) for bit, weight in terms_of(places, False))]
    exponent = summed(logic, [*terms, (1, 1)], _FLOAT32_EXPONENT_BITS)
    *lost, half = total[: _GUARD_BITS + 1]
    mantissa = total[_GUARD_BITS + 1 : -1]
    rounds_up = logic.both(half, buses.any_set(logic, [*lost, mantissa[0]]))
    magnitude = buses.rippled(logic, [*mantissa, *exponent], [0] * (len(left) - 1), rounds_up)[:-1]
    return [logic.both(bit, total[-1]) for bit in (*magnitude, larger.sign)]
