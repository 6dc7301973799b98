"""This module builds Yosys' cells for `*`, `+`, `-` and comparisons from amnn's own adders.

Yosys would give them other adders than the families have, so that one circuit would have two costs.
"""

from collections.abc import Callable, Mapping
from typing import Any

from amnn.circuits.adders import Term, summed, terms_of
from amnn.circuits.logic import Logic

_WIDTH_DIGITS = 16  # of each width in a $macc_v2's parameters

Parameters = Mapping[str, str]  # a cell's, each in binary digits
Pins = dict[str, list[int]]  # the literals at each of a cell's ports


def _number(parameter: str) -> int:
    return int(parameter.replace("x", "0") or "0", 2)


def _widths(parameters: Parameters, port: str, count: int) -> list[int]:
    packed = _number(parameters[f"{port}_WIDTHS"])
    return [(packed >> _WIDTH_DIGITS * number) % (1 << _WIDTH_DIGITS) for number in range(count)]


def _terms(bits: list[int], is_signed: bool, sum_width: int) -> list[Term]:
    """Returns an operand's terms. A sign that was extended by hand counts once, with a negative weight."""
    bits = bits[:sum_width]
    may_be_extended = is_signed or len(bits) == sum_width
    while may_be_extended and len(bits) > 1 and bits[-1] == bits[-2] and bits[-1] > 1:
        bits = bits[:-1]
        is_signed = True
    return terms_of(bits, is_signed)


def _operands(parameters: Parameters, pins: Pins, port: str, count: int) -> list[list[Term]]:
    bits = pins[port]
    signs = _number(parameters[f"{port}_SIGNED"])
    operands = []
    for number, width in enumerate(_widths(parameters, port, count)):
        operands.append(_terms(bits[:width], bool(signs >> number & 1), _number(parameters["Y_WIDTH"])))
        bits = bits[width:]
    return operands


def _sum_of_products(logic: Logic, parameters: Parameters, pins: Pins) -> Pins:
    product_count = _number(parameters["NPRODUCTS"])
    left_factors = _operands(parameters, pins, "A", product_count)
    right_factors = _operands(parameters, pins, "B", product_count)
    parts = {
        "PRODUCT": [
            [(logic.both(x, w), i * j) for w, j in b for x, i in a]
            for a, b in zip(left_factors, right_factors, strict=True)
        ],
        "ADDEND": _operands(parameters, pins, "C", _number(parameters["NADDENDS"])),
    }
    terms = [
        (bit, -weight if _number(parameters[f"{kind}_NEGATED"]) >> number & 1 else weight)
        for kind, operands in parts.items()
        for number, operand in enumerate(operands)
        for bit, weight in operand
    ]
    return {"Y": summed(logic, terms, _number(parameters["Y_WIDTH"]))}


def _extended(parameters: Parameters, pins: Pins, port: str) -> list[int]:
    """Returns an operand of an $alu at the width of the result."""
    bits = pins[port]
    width = _number(parameters["Y_WIDTH"])
    filler = bits[-1] if bits and _number(parameters[f"{port}_SIGNED"]) else 0
    return (bits + [filler] * width)[:width]


def _ripple(logic: Logic, parameters: Parameters, pins: Pins) -> Pins:
    out = Pins(X=[], Y=[], CO=[])
    (carry,) = pins["CI"]
    (inverts,) = pins["BI"]
    for x, b_bit in zip(_extended(parameters, pins, "A"), _extended(parameters, pins, "B"), strict=True):
        y = logic.differ(b_bit, inverts)
        total, carry = logic.added(x, y, carry)
        out["X"].append(logic.differ(x, y))
        out["Y"].append(total)
        out["CO"].append(carry)
    return out


def term_count(cell: Mapping[str, Any]) -> int:
    """Returns how many bits one of these cells adds up, which bounds the work of building it."""
    parameters = cell["parameters"]
    if cell["type"] == "$alu":
        return 2 * _number(parameters["Y_WIDTH"])
    product_count = _number(parameters["NPRODUCTS"])
    widths = zip(_widths(parameters, "A", product_count), _widths(parameters, "B", product_count), strict=True)
    return sum(a * b for a, b in widths) + len(cell["connections"]["C"])


# Each adds a cell's gates to the logic, and returns its outputs.
ARITHMETIC: dict[str, Callable[[Logic, Parameters, Pins], Pins]] = {"$macc_v2": _sum_of_products, "$alu": _ripple}
MAP_ALL_BUT_ARITHMETIC = "techmap t:$macc_v2 t:$alu %u %n"
