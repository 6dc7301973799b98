"""This module holds a cell library in µm², ps, fF and fJ, and the small one that amnn uses by default."""

import csv
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

RISE = 0
FALL = 1
INVERTER = 0b01  # as a truth table
MAX_INPUTS = 6  # of a cell, so that the simulation holds its truth table in 64 bits

Figure = Callable[[float, float], float]  # of an input's transition time and an output's load


@dataclass(frozen=True)
class Lookup:
    """A figure that is bilinear between the points of a table, and beyond them."""

    slews: Sequence[float]
    loads: Sequence[float]
    values: Sequence[Sequence[float]]

    def __call__(self, slew: float, load: float) -> float:
        (i, k, u) = _between(self.slews, slew)
        (j, m, v) = _between(self.loads, load)
        table = self.values
        return (table[i][j] * (1 - v) + table[i][m] * v) * (1 - u) + (table[k][j] * (1 - v) + table[k][m] * v) * u


def _between(axis: Sequence[float], point: float) -> tuple[int, int, float]:
    if len(axis) == 1:
        return 0, 0, 0.0
    upper = bisect_left(axis, point, 1, len(axis) - 1)
    return upper - 1, upper, (point - axis[upper - 1]) / (axis[upper] - axis[upper - 1])


class Arc(NamedTuple):
    """How one edge of an output follows an edge of a pin, which may be an earlier output."""

    pin: str
    cause: int
    edge: int
    delay: Figure
    slew: Figure


class Output(NamedTuple):
    truth: int  # as `Logic.function` takes it
    arcs: Sequence[Arc]
    energies: Sequence[Figure]  # inside the cell, for one transition; their mean counts


class Input(NamedTuple):
    loads: tuple[float, float]  # for a rising and a falling edge
    energies: Sequence[Figure]  # for a transition that moves no output


class Cell(NamedTuple):
    name: str
    area: float
    inputs: dict[str, Input]
    outputs: dict[str, Output]


@dataclass(frozen=True, eq=False)
class Library:
    cells: Sequence[Cell]
    volts: float
    lacks: str | None = None  # why it gives areas alone

    @property
    def inverter(self) -> Cell:
        return next(c for c in self.cells if len(c.inputs) == 1 and [o.truth for o in c.outputs.values()] == [INVERTER])


def truth_of(function: str, inputs: Sequence[str]) -> int:
    """Returns the truth table of a function as Liberty writes it. A KeyError names what is no input."""
    size = 1 << len(inputs)
    tokens = ["", *reversed(re.findall(r"[\w\[\].]+|\S", function))]
    values = {name: sum((p >> i & 1) << p for p in range(size)) for i, name in enumerate(inputs)}
    values |= {"0": 0, "1": (ones := (1 << size) - 1)}

    def operand() -> int:
        token = tokens.pop()
        if token == "(":
            value = alternatives()
            _ = tokens.pop()
        else:
            value = operand() ^ ones if token == "!" else values[token]
        while tokens[-1] == "'":
            value = value ^ ones
            _ = tokens.pop()
        return value

    def parity() -> int:
        value = operand()
        while tokens[-1] == "^":
            tokens.pop()
            value ^= operand()
        return value

    def conjunction() -> int:
        value = parity()
        while tokens[-1] not in ("", ")", "+", "|"):
            if tokens[-1] in ("*", "&"):  # a space means the same
                tokens.pop()
            value &= parity()
        return value

    def alternatives() -> int:
        value = conjunction()
        while tokens[-1] in ("+", "|"):
            tokens.pop()
            value |= conjunction()
        return value

    return alternatives()


def _line(base: str, per_slew: str = "0", per_load: str = "0") -> Figure:
    a = float(base)
    b = float(per_slew)
    c = float(per_load)
    return lambda slew, load: a + b * slew + c * load


@cache
def default_library() -> Library:
    """Returns the library in cells.csv, whose opening comment says where its figures come from."""
    lines = Path(__file__).with_name("cells.csv").read_text(encoding="utf-8").splitlines()
    cells: dict[str, Cell] = {}
    for row in csv.DictReader(line for line in lines if not line.startswith("#")):
        pin = Input((float(row["load_ff"]),) * 2, [_line(row["idle_fj"])])
        pins = row["inputs"]
        cell = cells.setdefault(row["cell"], Cell(row["cell"], float(row["area_um2"]), dict.fromkeys(pins, pin), {}))
        delay, slew = (_line(row[f"{n}_ps"], row[f"{n}_per_ps"], row[f"{n}_per_ff"]) for n in ("delay", "slew"))
        arcs = [Arc(name, edge, edge, delay, slew) for name in pins for edge in (RISE, FALL)]
        cell.outputs[f"Y{len(cell.outputs)}"] = Output(truth_of(row["function"], pins), arcs, [_line(row["energy_fj"])])
    return Library(list(cells.values()), volts=0.7)
