"""This module settles the widths, signs and order that a file leaves open, by the reading most like a product."""

import warnings
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from amnn.circuits.verilog import swapped
from amnn.multipliers.files.contents import Found, Stored
from amnn.multipliers.tables import (
    MAX_BITS,
    MIN_BITS,
    Signedness,
    bits_of_shape,
    checked_output_bits,
    integer_entries,
    operand_codes,
)

_PRODUCT_LIKE = 0.7  # least likeness of a product; EvoApproxLib's coarsest circuits reach 0.8
_LEAST_GAIN = 0.3
_CLEAR_LEAD = 0.6  # the best reading wins if its distance from a product is at most this share of the next one's


class _Reading(NamedTuple):
    table: np.ndarray
    signed: Signedness
    usual_order: bool
    likeness: float


def _likeness(table: np.ndarray, signed: Signedness) -> float:
    """Returns the correlation with the exact product."""
    x, w = operand_codes(bits_of_shape(table.shape), signed)
    entries, exact = (values - values.mean() for values in (table.astype(np.float64), (x * w).double().numpy()))
    size = np.sqrt(np.square(entries).sum() * np.square(exact).sum())
    return float((entries * exact).sum() / size) if size else 0.0


class Resemblance(NamedTuple):
    """How much a table resembles a product, in the part that depends on both operands together. An adder has none."""

    follows: float  # its correlation with the exact product's
    gain: float  # its size against the exact product's


def _resemblance(table: np.ndarray, signed: Signedness) -> Resemblance:
    x, w = operand_codes(bits_of_shape(table.shape), signed)
    interaction, exact = (
        t - t.mean(0) - t.mean(1, keepdims=True) + t.mean() for t in (table * 1.0, (x * w).double().numpy())
    )
    shared = (interaction * exact).sum()
    size = np.square(exact).sum()
    return Resemblance(float(shared / np.sqrt(np.square(interaction).sum() * size + 1e-9)), float(shared / size))


def resemblance(contents: Found) -> Resemblance:
    """Returns the table's resemblance under the reading that is most like a product."""
    best = max(_readings(contents, None, None), key=lambda reading: reading.likeness)
    return _resemblance(best.table, best.signed)


def _word_bits(contents: Found, raw: np.ndarray) -> list[int | None]:
    """Returns the width of a signed multiplier's words, if its values have no sign and may be in two's complement."""
    width = int(raw.max()).bit_length()
    may_be_words = (
        not (contents.word_bits or contents.is_own) and raw.min() >= 0 and width >= sum(bits_of_shape(raw.shape))
    )
    return [contents.word_bits, width] if may_be_words else [contents.word_bits]


def _shapes(values: np.ndarray, bits: tuple[int, int] | None) -> list[tuple[int, int]]:
    if values.ndim != 1:
        widths = [bits_of_shape(values.shape)]
    else:
        widths = [(a, b) for a, b in product(range(MIN_BITS, MAX_BITS + 1), repeat=2) if 1 << (a + b) == values.size]
    if not widths:
        raise ValueError(
            f"found {values.size} values, but operands of {MIN_BITS} to {MAX_BITS} bits give a power of two "
            f"from {1 << 2 * MIN_BITS} to {1 << 2 * MAX_BITS}; is the file cut short?"
        )
    if bits is not None and bits not in widths:
        raise ValueError(f"its values, of shape {values.shape}, do not make a table for the bits that were passed")
    return [(1 << a, 1 << b) for a, b in ([bits] if bits else widths)]


def _readings(contents: Found, signed: Signedness | None, bits: tuple[int, int] | None) -> Iterator[_Reading]:
    stated = contents.signed
    if signed is not None and any(sign not in (None, hint) for sign, hint in zip(stated, signed, strict=True)):
        raise ValueError(f"the file states signed={tuple(stated)}, which contradicts the signed= that was passed")
    known = stated if signed is None else signed
    choices = [(False, True) if value is None else (value,) for value in known]
    for shape in _shapes(contents.values, bits):
        values = contents.values.reshape(shape)
        is_int32 = values.dtype.kind in "iu" and 1 << 31 <= values.max() < 1 << 32  # printed without their sign
        raw = integer_entries(values.astype(np.int32) if is_int32 else values).numpy()
        for signs in (Signedness(*pair) for pair in product(*choices)):
            if not signs and raw.min() < 0 and None in known:
                continue
            open_axes = [
                axis for axis in range(2) if signs[axis] and (contents.order_is_certain or stated[axis] is None)
            ]
            orders = (False, True) if open_axes and not contents.order_is_certain else (contents.by_bit_pattern,)
            for width, by_pattern in product(_word_bits(contents, raw) if signs else [None], orders):
                entries = raw - (raw >> (width - 1) << width) if width else raw
                rolled = np.roll(entries, [shape[axis] // 2 for axis in open_axes], open_axes) if open_axes else entries
                table = rolled if by_pattern else entries
                is_usual = not signs or width == contents.word_bits
                yield _Reading(
                    table, signs, is_usual and by_pattern == contents.by_bit_pattern, _likeness(table, signs)
                )


def _choose(readings: list[_Reading]) -> _Reading:
    best, *others = sorted(readings, key=lambda reading: -reading.likeness)
    if best.likeness >= _PRODUCT_LIKE and all(1 - best.likeness < _CLEAR_LEAD * (1 - o.likeness) for o in others):
        return best
    usual = [reading for reading in readings if reading.usual_order]
    if all(reading.table.min() >= 0 for reading in usual):  # a signed product would go below zero
        usual = [reading for reading in usual if not reading.signed] or usual
    hints = []
    if len({reading.signed for reading in usual}) > 1:
        hints.append("signed=True, False or an (activation, weight) pair")
    if len({reading.table.shape for reading in usual}) > 1:
        hints.append("bits=(activation, weight)")
    if hints:
        raise ValueError(f"its content does not settle how to read it; pass {' and '.join(hints)}")
    return usual[0]


def settle(
    contents: Found, signed: Signedness | None, bits: tuple[int, int] | None, transpose: bool, name: str
) -> Stored:
    """Returns the multiplier that a file holds.

    The hints describe the result, so they are swapped along with the table.
    """
    if transpose:
        signed = None if signed is None else Signedness(signed[1], signed[0])
        bits = None if bits is None else (bits[1], bits[0])
    reading = _choose(list(_readings(contents, signed, bits)))
    table = integer_entries(reading.table.T if transpose else reading.table)
    signs = Signedness(reading.signed[1], reading.signed[0]) if transpose else reading.signed
    output_bits = checked_output_bits(table, signs, contents.output_bits)
    if reading.likeness < _PRODUCT_LIKE and None in contents.signed:
        warnings.warn(
            f"{name}: read with signed={tuple(signs)}, the table looks nothing like a product "
            f"(correlation {reading.likeness:.2f}); check the hints signed= and bits=",
            stacklevel=4,
        )
    elif (
        not contents.is_own
        and not _LEAST_GAIN < (gain := _resemblance(reading.table, reading.signed).gain) < 1 / _LEAST_GAIN
    ):
        warnings.warn(
            f"{name}: the table grows with both operands together {gain + 0:.2g} times as fast as their product. Is it "
            "an adder, or does it hold only the upper bits? Multiplier(m.table << n, m.signed) puts n low bits back",
            stacklevel=4,
        )
    body = swapped(contents.body) if contents.body and transpose else contents.body
    return Stored(
        table, signs, output_bits, body, contents.published, contents.is_for_table_scheme, contents.fraction_bits
    )
