"""This module holds the adders that follow from a definition. Their sums wrap, unless they saturate."""

from dataclasses import dataclass

from amnn.adders.adder import Adder, check_sum_bits
from amnn.circuits import buses
from amnn.circuits.buses import Bus
from amnn.circuits.logic import Logic


def _check_low_bits(name: str, low_bits: int, bits: int) -> None:
    check_sum_bits("bits", bits)
    if type(low_bits) is not int or not 0 <= low_bits < bits:
        raise ValueError(f"{name} must be an integer from 0 to {bits - 1}, not {low_bits!r}")


@dataclass(frozen=True, repr=False)
class _Wrapping(Adder):
    kind = "wrapping"

    def add(self, logic: Logic, total: Bus, product: Bus, signed: bool) -> list[int]:
        return buses.rippled(logic, total, buses.extended(product, self.bits, signed))[:-1]


@dataclass(frozen=True, repr=False)
class _Saturating(Adder):
    kind = "saturating"

    def add(self, logic: Logic, total: Bus, product: Bus, signed: bool) -> list[int]:
        width = max(self.bits, len(product)) + 1
        exact = buses.rippled(logic, buses.extended(total, width, signed), buses.extended(product, width, signed))[:-1]
        if not signed:
            overflows = buses.any_set(logic, exact[self.bits :])
            return [logic.either(bit, overflows) for bit in exact[: self.bits]]
        sign = exact[-1]
        overflows = buses.any_set(logic, [logic.differ(bit, sign) for bit in exact[self.bits - 1 :]])
        return buses.chosen(logic, overflows, exact[: self.bits], [*[sign ^ 1] * (self.bits - 1), sign])


@dataclass(frozen=True, repr=False)
class _Truncated(Adder):
    kind = "truncated"
    dropped: int

    def add(self, logic: Logic, total: Bus, product: Bus, signed: bool) -> list[int]:
        addend = buses.extended(product, self.bits, signed)
        return [*[0] * self.dropped, *buses.rippled(logic, total[self.dropped :], addend[self.dropped :])[:-1]]


@dataclass(frozen=True, repr=False)
class _LowerPartOr(Adder):
    kind = "lower_part_or"
    lower: int
    carry: bool

    def add(self, logic: Logic, total: Bus, product: Bus, signed: bool) -> list[int]:
        addend = buses.extended(product, self.bits, signed)
        lower_part = [logic.either(total[bit], addend[bit]) for bit in range(self.lower)]
        carry = logic.both(total[self.lower - 1], addend[self.lower - 1]) if self.carry and self.lower else 0
        return [*lower_part, *buses.rippled(logic, total[self.lower :], addend[self.lower :], carry)[:-1]]


def wrapping(bits: int = 32) -> Adder:
    """Returns an exact adder, whose sum wraps around at this width."""
    check_sum_bits("bits", bits)
    return _Wrapping(bits)


def saturating(bits: int = 32) -> Adder:
    """Returns an exact adder, whose sum stops at the ends of this width after each tap."""
    check_sum_bits("bits", bits)
    return _Saturating(bits)


def truncated(bits: int = 32, dropped: int = 4) -> Adder:
    """Returns an adder without its lowest `dropped` bits, which are 0 in the sum."""
    _check_low_bits("dropped", dropped, bits)
    return _Truncated(bits, dropped)


def lower_part_or(bits: int = 32, lower: int = 4, carry: bool = True) -> Adder:
    """Returns the adder of Mahdiani et al. (2010), whose `lower` bits are ORs.

    With `carry`, the AND of the top two of those goes into the exact part.
    """
    _check_low_bits("lower", lower, bits)
    return _LowerPartOr(bits, lower, bool(carry))
