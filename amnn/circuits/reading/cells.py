"""This module reads and makes cells in the form of Yosys' JSON."""

from typing import Any

from amnn.circuits.reading.ports import Bit

Cell = dict[str, Any]


def bits_of(cell: Cell, direction: str) -> list[Bit]:
    """Returns the bits at all of the cell's inputs, or at all of its outputs."""
    pins = cell["connections"].items()
    return [bit for pin, bits in pins if cell["port_directions"][pin] == direction for bit in bits]


def gate_cell(kind: str, output: Bit, *inputs: Bit) -> Cell:
    """Returns a simple gate. The inputs go to its pins A, B and S, in that order."""
    connections = {pin: [bit] for pin, bit in zip("ABS", inputs, strict=False)}
    directions = dict.fromkeys(connections, "input")
    return {"type": kind, "connections": connections | {"Y": [output]}, "port_directions": directions | {"Y": "output"}}
