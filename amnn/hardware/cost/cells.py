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
BUFFER = 0b10
MAX_INPUTS = 6  # of a cell, so that the simulation holds its truth table in 64 bits

Figure = Callable[[float, float], float]  # of an input's transition time and an output's load


@dataclass(frozen=True)
class Lookup:
    """A figure that is bilinear between the points of a table, and beyond them."""

    slews: Sequence[float]
    loads: Sequence[float]
    values: Sequence[Sequence[float]]

    def __call__(self, slew: float, load: float) -> float:
        i, k, u = _between(self.slews, slew)
        j, m, v = _between(self.loads, load)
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


class FlipFlop(NamedTuple):
    """A plain flip-flop for the rising edge. Its output's `truth` is a function of the bit that it last took."""

    name: str
    area: float
    pins: tuple[str, str, str]  # the names of the clock, the data and the output
    clock: Input
    data: Input
    output: Output
    setups: tuple[Figure, Figure]  # for rising and falling data, of the data's and the clock's transition times

    @property
    def is_inverting(self) -> bool:
        return self.output.truth == INVERTER


@dataclass(frozen=True, eq=False)
class Library:
    cells: Sequence[Cell]
    volts: float
    flip_flop: FlipFlop | None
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


def _plane(row: dict[str, str], figure: str) -> Figure:
    return _line(row[f"{figure}_ps"], row[f"{figure}_per_ps"], row[f"{figure}_per_ff"])


def _output(row: dict[str, str], pins: Sequence[str], truth: int) -> Output:
    delay = _plane(row, "delay")
    slew = _plane(row, "slew")
    arcs = [Arc(pin, edge, edge, delay, slew) for pin in pins for edge in (RISE, FALL)]
    return Output(truth, arcs, [_line(row["energy_fj"])])


def _input(load: str, energy: str) -> Input:
    return Input((float(load), float(load)), [_line(energy)])


def _flip_flop(row: dict[str, str]) -> FlipFlop:
    setup = _line(row["setup_ps"], row["setup_per_ps"])
    return FlipFlop(
        row["cell"],
        float(row["area_um2"]),
        pins=("CLK", "D", "Y0"),
        clock=_input(row["clock_load_ff"], row["clock_fj"]),
        data=_input(row["load_ff"], row["idle_fj"]),
        output=_output(row, ["CLK"], truth_of(row["function"], row["inputs"])),
        setups=(setup, setup),
    )


@cache
def default_library() -> Library:
    """Returns the library in cells.csv, whose opening comment says where its figures come from."""
    lines = Path(__file__).with_name("cells.csv").read_text(encoding="utf-8").splitlines()
    *gate_rows, flip_flop_row = csv.DictReader(line for line in lines if not line.startswith("#"))
    cells: dict[str, Cell] = {}
    for row in gate_rows:
        pins = row["inputs"]
        inputs = dict.fromkeys(pins, _input(row["load_ff"], row["idle_fj"]))
        cell = cells.setdefault(row["cell"], Cell(row["cell"], float(row["area_um2"]), inputs, {}))
        cell.outputs[f"Y{len(cell.outputs)}"] = _output(row, pins, truth_of(row["function"], pins))
    return Library(list(cells.values()), volts=0.7, flip_flop=_flip_flop(flip_flop_row))
