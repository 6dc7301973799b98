"""This module holds a circuit as AND and XOR gates, the form in which it is mapped or searched.

A *literal* is twice the number of a signal, plus 1 if it is inverted. Signal 0 is the constant, so the literals 0 and 1
stand for themselves. Then come the inputs, the weight's bits before the activation's, and then the gates.
"""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

MAX_INT64_BITS = 62  # of words that are simulated as int64; wider ones are Python's integers

_WIRE = re.compile(r"wire (n\d+) = (\S+) ([&^]) (\S+);")
_OUTPUTS = re.compile(r"assign o = \{(.*)};")


class Gate(NamedTuple):
    operator: str  # "&" or "^"
    a: int
    b: int


class Logic:
    """Gates are added by the methods below, which fold constants and never add the same gate twice."""

    def __init__(self, inputs: int) -> None:
        self.inputs = [2 * (1 + number) for number in range(inputs)]
        self.outputs: list[int] = []
        self._gates: dict[Gate, int] = {}

    def _add(self, gate: Gate) -> int:
        return self._gates.setdefault(gate, 2 * (1 + len(self.inputs) + len(self._gates)))

    def both(self, a: int, b: int) -> int:
        a, b = sorted((a, b))
        return 0 if a in (0, b ^ 1) else b if a in (1, b) else self._add(Gate("&", a, b))

    def either(self, a: int, b: int) -> int:
        return self.both(a ^ 1, b ^ 1) ^ 1

    def differ(self, a: int, b: int) -> int:
        inverted = (a ^ b) & 1
        a, b = sorted((a & ~1, b & ~1))
        return inverted ^ (0 if a == b else b if a == 0 else self._add(Gate("^", a, b)))

    def choose(self, select: int, low: int, high: int) -> int:
        if low | 1 == high | 1:
            return low if low == high else self.differ(select, low)
        if 1 in (low, high):
            return self.choose(select, low ^ 1, high ^ 1) ^ 1
        return self.either(self.both(select, high), self.both(select ^ 1, low))

    def added(self, a: int, b: int, c: int = 0) -> tuple[int, int]:
        """Returns the sum and the carry."""
        if min(a, b, c) < 2:
            constant, a, b = sorted((a, b, c))
            return self.differ(a, b) ^ constant, self.either(a, b) if constant else self.both(a, b)
        half = self.differ(a, b)
        return self.differ(half, c), self.either(self.both(a, b), self.both(half, c))

    def function(self, truth: int, inputs: Sequence[int]) -> int:
        """Returns the literal of a function of these inputs.

        Bit `i` of `truth` is the value for the input pattern `i`, whose lowest bit is the first input.
        """

        @cache
        def part(truth: int, count: int) -> int:
            if count == 0:
                return truth
            half = 1 << (count - 1)
            if truth & 1:
                return part(truth ^ ((1 << 2 * half) - 1), count) ^ 1
            return self.choose(inputs[count - 1], part(truth % (1 << half), count - 1), part(truth >> half, count - 1))

        return part(truth, len(inputs))

    def gates(self) -> dict[int, Gate]:
        """Returns the literals of the gates that the outputs depend on, in order."""
        needed = {literal & ~1 for literal in self.outputs}
        used = []
        for gate, literal in reversed(self._gates.items()):
            if literal in needed:
                needed |= {gate.a & ~1, gate.b & ~1}
                used.append((literal, gate))
        return dict(reversed(used))

    def copy_into(self, other: "Logic", inputs: Sequence[int]) -> list[int]:
        """Adds this circuit to another, and returns its outputs there."""
        moved = {0: 0, **dict(zip(self.inputs, inputs, strict=True))}

        def at(literal: int) -> int:
            return moved[literal & ~1] ^ literal & 1

        for literal, gate in self.gates().items():
            moved[literal] = (other.both if gate.operator == "&" else other.differ)(at(gate.a), at(gate.b))
        return [at(literal) for literal in self.outputs]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns the outputs' planes from the inputs'. A plane holds one wire, with a bit for each case."""
        planes = {0: np.zeros_like(inputs[0]), **dict(zip(self.inputs, inputs, strict=True))}

        def at(literal: int) -> np.ndarray:
            return ~planes[literal ^ 1] if literal & 1 else planes[literal]

        for gate, literal in self._gates.items():
            planes[literal] = at(gate.a) & at(gate.b) if gate.operator == "&" else at(gate.a) ^ at(gate.b)
        return [at(literal) for literal in self.outputs]

    def results(self, *buses: tuple[np.ndarray, int], signed: bool = False) -> np.ndarray:
        """Returns the output's words for these words of the inputs. Each bus comes with its width, the lowest first."""
        words = np.broadcast_arrays(*(values for values, _ in buses))
        inputs = [
            plane for values, (_, width) in zip(words, buses, strict=True) for plane in planes_of(values.ravel(), width)
        ]
        return words_from(self.run(inputs), words[0].size, signed).reshape(words[0].shape)

    def values(self, literals: Sequence[int]) -> list[np.ndarray]:
        """Returns the value of each literal for every input pattern."""
        patterns = np.arange(1 << len(self.inputs))
        known = {0: patterns < 0} | {literal: patterns >> i & 1 == 1 for i, literal in enumerate(self.inputs)}
        packed = {literal: np.packbits(bits) for literal, bits in known.items()}

        def at(literal: int) -> np.ndarray:
            return ~packed[literal ^ 1] if literal & 1 else packed[literal]

        for gate, literal in self._gates.items():
            packed[literal] = at(gate.a) & at(gate.b) if gate.operator == "&" else at(gate.a) ^ at(gate.b)
        return [np.unpackbits(at(literal), count=len(patterns)) for literal in literals]

    def words(self) -> np.ndarray:
        """Returns the output for every input pattern."""
        return (1 << np.arange(len(self.outputs))) @ np.stack(self.values(self.outputs))

    def body(self, weight_bits: int) -> str:
        """Returns Verilog statements that drive `o` from `a` and `b`."""
        gates = self.gates()
        names = {literal: f"n{number}" for number, literal in enumerate(gates)}
        for bus, literals in (("b", self.inputs[:weight_bits]), ("a", self.inputs[weight_bits:])):
            names |= {literal: f"{bus}[{i}]" for i, literal in enumerate(literals)}

        def at(literal: int) -> str:
            if literal < 2:
                return f"1'b{literal}"
            return f"~{names[literal & ~1]}" if literal & 1 else names[literal]

        lines = [f"wire {names[output]} = {at(gate.a)} {gate.operator} {at(gate.b)};" for output, gate in gates.items()]
        return "\n".join([*lines, "assign o = {" + ", ".join(map(at, reversed(self.outputs))) + "};"])

    def blif(self) -> str:
        lines = [".model m", ".inputs " + " ".join(f"n{literal}" for literal in self.inputs)]
        lines += [".outputs " + " ".join(f"o{number}" for number in range(len(self.outputs))), ".names n0"]
        for literal, gate in self.gates().items():
            cover = f"{~gate.a & 1}{~gate.b & 1} 1" if gate.operator == "&" else "01 1\n10 1"
            lines.append(f".names n{gate.a & ~1} n{gate.b & ~1} n{literal}\n{cover}")
        lines += [f".names n{literal & ~1} o{number}\n{~literal & 1} 1" for number, literal in enumerate(self.outputs)]
        return "\n".join([*lines, ".end", ""])


def planes_of(words: np.ndarray, width: int) -> list[np.ndarray]:
    """Returns a plane for each bit of the words, whose last axis is packed eight to a byte."""
    return [np.packbits((words >> bit & 1).astype(np.uint8), axis=-1) for bit in range(width)]


def words_from(planes: Sequence[np.ndarray], count: int, signed: bool) -> np.ndarray:
    """Returns the `count` words along the last axis of these planes."""
    dtype = np.int64 if len(planes) <= MAX_INT64_BITS else object
    words = np.zeros((*planes[0].shape[:-1], count), dtype)
    for bit, plane in enumerate(planes):
        words |= np.unpackbits(plane, axis=-1, count=count).astype(dtype) << bit
    return words - (words >> (len(planes) - 1) << len(planes)) if signed else words


def from_body(body: str, widths: Sequence[int]) -> Logic:
    """Returns the circuit that `Logic.body` wrote. `widths` are those of `a` and `b`."""
    a_bits, b_bits = widths
    logic = Logic(a_bits + b_bits)
    names = [*(f"b[{bit}]" for bit in range(b_bits)), *(f"a[{bit}]" for bit in range(a_bits))]
    literals = {"1'b0": 0, "1'b1": 1, **dict(zip(names, logic.inputs, strict=True))}

    def literal_of(name: str) -> int:
        if name.lstrip("~") not in literals:
            raise ValueError(f"its netlist is damaged: nothing drives {name[:40]!r}")
        return literals[name.lstrip("~")] ^ name.startswith("~")

    *wires, last_line = body.split("\n")
    for line in wires:
        wire = _WIRE.fullmatch(line)
        if wire is None:
            raise ValueError(f"its netlist is damaged: {line[:40]!r} is no gate")
        add_gate = logic.both if wire[3] == "&" else logic.differ
        literals[wire[1]] = add_gate(literal_of(wire[2]), literal_of(wire[4]))
    outputs = _OUTPUTS.fullmatch(last_line)
    if outputs is None:
        raise ValueError("its netlist is damaged: it has no outputs")
    logic.outputs = [literal_of(name) for name in reversed(outputs[1].split(", "))]
    return logic


def from_words(words: np.ndarray, output_bits: int) -> Logic:
    """Returns a decision diagram of the table, which is by bit patterns."""
    logic = Logic(words.size.bit_length() - 1)
    planes = (
        np.packbits((words.flatten() >> bit & 1).astype(np.uint8), bitorder="little") for bit in range(output_bits)
    )
    logic.outputs = [logic.function(int.from_bytes(plane.tobytes(), "little"), logic.inputs) for plane in planes]
    return logic
