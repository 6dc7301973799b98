"""This module replaces the arithmetic cells of a module, in the form of Yosys' JSON, by simple gates."""

from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

from amnn.circuits.arithmetic import ARITHMETIC, term_count
from amnn.circuits.logic import Logic
from amnn.circuits.reading.cells import Cell, bits_of, gate_cell
from amnn.circuits.reading.ports import Bit

MAX_TERMS = 100_000  # bits that all of a design's sums and products add up. A 16 x 16-bit product has 256

_GATE_TYPES = {"&": "$_AND_", "^": "$_XOR_"}


def _gates_of(cell: Cell, read_bits: Collection[Bit], new_bits: Iterator[int]) -> list[Cell]:
    """Returns the gates that drive those of the cell's outputs that are among `read_bits`."""
    inputs = [bit for bit in dict.fromkeys(bits_of(cell, "input")) if bit not in ("0", "1")]
    logic = Logic(len(inputs))
    literals: dict[Bit, int] = {"0": 0, "1": 1, **dict(zip(inputs, logic.inputs, strict=True))}
    wires = cell["connections"]
    pins = {port: [literals.get(bit, 0) for bit in bits] for port, bits in wires.items()}
    outputs = {
        bit: literal
        for port, results in ARITHMETIC[cell["type"]](logic, cell["parameters"], pins).items()
        for bit, literal in zip(wires.get(port, ()), results, strict=False)
        if bit in read_bits
    }
    logic.outputs = list(outputs.values())

    gates = []
    bits = {literal: bit for bit, literal in literals.items()}

    def bit_of(literal: int) -> Bit:
        if literal not in bits:  # only an inverted one can be missing
            bits[literal] = next(new_bits)
            gates.append(gate_cell("$_NOT_", bits[literal], bits[literal ^ 1]))
        return bits[literal]

    for literal, gate in logic.gates().items():
        bits[literal] = next(new_bits)
        gates.append(gate_cell(_GATE_TYPES[gate.operator], bits[literal], bit_of(gate.a), bit_of(gate.b)))
    for bit, literal in outputs.items():
        gates.append(gate_cell("$_BUF_", bit, bit_of(literal)))
    return gates


def build_sums(module: dict[str, Any]) -> None:
    """Replaces the flat module's arithmetic cells in place. Each gate keeps the line of Verilog that it came from."""
    cells = module["cells"]
    sums = {name: cell for name, cell in cells.items() if cell["type"] in ARITHMETIC}
    if not sums:
        return
    terms = sum(map(term_count, sums.values()))
    if terms > MAX_TERMS:
        raise ValueError(f"its sums and products add up {terms:,} bits, but a design may have up to {MAX_TERMS:,}")

    read_bits = {bit for cell in cells.values() for bit in bits_of(cell, "input")}
    read_bits |= {bit for port in module["ports"].values() for bit in port["bits"]}
    known_bits = read_bits | {bit for cell in cells.values() for bit in bits_of(cell, "output")}
    known_bits |= {bit for net in module["netnames"].values() for bit in net["bits"]}
    new_bits = count(1 + max(bit for bit in known_bits if isinstance(bit, int)))
    for name, cell in sums.items():
        del cells[name]
        for number, gate in enumerate(_gates_of(cell, read_bits, new_bits)):
            cells[f"{name} gate {number}"] = gate | {"attributes": cell["attributes"]}
