"""This module turns Verilog into `Logic`. Yosys reads it, and amnn builds its sums, so that all get the same adders."""

import json
from typing import Any

from amnn.circuits import yosys
from amnn.circuits.adders import Term, summed, terms_of
from amnn.circuits.logic import Logic
from amnn.circuits.reading.gates import GATES
from amnn.circuits.reading.netlist import in_order

_COMMANDS = [
    *("read_verilog design.v", "hierarchy -auto-top", "proc", "flatten", "opt -fast", "wreduce", "opt_clean"),
    *("alumacc", "memory", "techmap t:$macc_v2 t:$alu %u %n", "opt -fast", "write_json out.json"),
]
_WIDTH_DIGITS = 16  # of each width in a $macc_v2's parameters

Pins = dict[str, list[int]]


def _number(parameter: str) -> int:
    return int(parameter.replace("x", "0") or "0", 2)


def _operands(cell: dict[str, Any], pins: Pins, port: str, count: int) -> list[list[Term]]:
    bits = pins[port]
    widths, signs = (_number(cell[f"{port}_{n}"]) for n in ("WIDTHS", "SIGNED"))
    operands = []
    for number in range(count):
        width = (widths >> _WIDTH_DIGITS * number) % (1 << _WIDTH_DIGITS)
        operands.append(terms_of(bits[:width], bool(signs >> number & 1)))
        bits = bits[width:]
    return operands


def _sum_of_products(logic: Logic, cell: dict[str, Any], pins: Pins) -> Pins:
    products, addends, width = (int(cell[name], 2) for name in ("NPRODUCTS", "NADDENDS", "Y_WIDTH"))
    parts = {
        "PRODUCT": [
            [(logic.both(x, w), i * j) for w, j in b for x, i in a]
            for a, b in zip(_operands(cell, pins, "A", products), _operands(cell, pins, "B", products), strict=True)
        ],
        "ADDEND": _operands(cell, pins, "C", addends),
    }
    terms = [
        (bit, -weight if _number(cell[f"{kind}_NEGATED"]) >> number & 1 else weight)
        for kind, operands in parts.items()
        for number, operand in enumerate(operands)
        for bit, weight in operand
    ]
    return {"Y": summed(logic, terms, width)}


def _ripple(logic: Logic, cell: dict[str, Any], pins: Pins) -> Pins:
    width = int(cell["Y_WIDTH"], 2)
    out = Pins(X=[], Y=[], CO=[])
    carry = pins["CI"][0]
    a, b = ([*pins[p], *[pins[p][-1] if pins[p] and int(cell[f"{p}_SIGNED"], 2) else 0] * width] for p in "AB")
    for x, y in zip(a[:width], (logic.differ(bit, pins["BI"][0]) for bit in b[:width]), strict=True):
        total, carry = logic.added(x, y, carry)
        for pin, bit in (("X", logic.differ(x, y)), ("Y", total), ("CO", carry)):
            out[pin].append(bit)
    return out


_ARITHMETIC = {"$macc_v2": _sum_of_products, "$alu": _ripple}


def lowered(verilog: str, time_limit: float) -> Logic:
    """Returns the logic of a module as amnn writes it, with the ports A, B and O."""
    (text,) = yosys.run({"design.v": verilog}, _COMMANDS, ["out.json"], time_limit)
    (module,) = json.loads(text)["modules"].values()
    a, b, out = (module["ports"][name]["bits"] for name in "ABO")
    logic = Logic(len(a) + len(b))
    literals = {"1": 1, **dict(zip(b + a, logic.inputs, strict=True))}
    for cell in in_order(module, (*GATES, *_ARITHMETIC)):
        wires = cell["connections"]
        kind = cell["type"]
        pins = {pin: [literals.get(bit, 0) for bit in bits] for pin, bits in wires.items()}
        if kind in _ARITHMETIC:
            results = _ARITHMETIC[kind](logic, cell["parameters"], pins)
        else:
            results = {"Y": [GATES[kind](logic, **{pin: bits[0] for pin, bits in pins.items() if pin != "Y"})]}
        for pin, result_bits in results.items():
            literals.update(zip(wires.get(pin, ()), result_bits, strict=False))
    logic.outputs = [literals.get(bit, 0) for bit in out]
    return logic
