"""This module reads the combinational cells and the plain flip-flops of Liberty files."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from amnn.hardware.cost.cells import (
    BUFFER,
    FALL,
    INVERTER,
    MAX_INPUTS,
    RISE,
    Arc,
    Cell,
    Figure,
    FlipFlop,
    Input,
    Library,
    Lookup,
    Output,
    truth_of,
)

_COMMENT = r"/\*.*?\*/|//[^\n]*"
_BARE_FUNCTION = r'\b(function\s*:\s*)([^\s";{}](?:(?!/[*/])[^\n";{}])*)'  # up to its line's end or a comment
_TO_QUOTE = re.compile(rf'{_COMMENT}|"[^"]*"|{_BARE_FUNCTION}', re.DOTALL)
_TOKEN = re.compile(_COMMENT + r'|("[^"]*"|[(){}:;]|[^\s(){}:;",\\]+)', re.DOTALL)
_NOT_FOR_LOGIC = "dont_use", "pad_cell", "is_level_shifter", "is_isolation_cell", "always_on"
_OTHER_OUTPUT = "equal_or_opposite_output", "related_out"  # the axes for the load on a cell's second output
_PREFIXES = {"f": 1e-15, "p": 1e-12, "n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1.0}
_EDGES = {"rise": RISE, "fall": FALL}
_CLOCK_AXIS = "related_pin_transition"  # of a setup time's table, where other tables have a load

_Read = TypeVar("_Read")


@dataclass
class _Group:
    kind: str
    names: list[str]
    values: dict[str, Any] = field(default_factory=dict)
    groups: list["_Group"] = field(default_factory=list)

    def all(self, kind: str) -> list["_Group"]:
        return [group for group in self.groups if group.kind == kind]


def _with_quoted_functions(text: str) -> str:
    """Returns the text with each function in quotes, so that its spaces and parentheses stay in one token."""
    return _TO_QUOTE.sub(lambda match: f'{match[1]}"{match[2]}"' if match[1] else match[0], text)


def _parse(text: str) -> list[_Group]:
    tokens = [token.strip('"') for token in _TOKEN.findall(_with_quoted_functions(text)) if token]
    stack = [_Group("", [])]
    at = 0
    try:
        while at < len(tokens):
            if tokens[at] in (";", "}"):
                stack = stack[:-1] if tokens[at] == "}" and len(stack) > 1 else stack
                at = at + 1
            elif tokens[at + 1] == ":":
                stack[-1].values[tokens[at]] = tokens[at + 2]
                at = at + 3
            elif tokens[at + 1] != "(":  # the rest of an expression
                at += 1
            elif tokens[(end := tokens.index(")", at)) + 1] == "{":
                group = _Group(tokens[at], tokens[at + 2 : end])
                stack[-1].groups.append(group)
                stack = [*stack, group]
                at = end + 2
            else:
                stack[-1].values[tokens[at]] = tokens[at + 2 : end]
                at = end + 1
    except (IndexError, ValueError):
        stack.append(_Group("", []))
    libraries = stack[0].all("library")
    if not libraries:
        raise ValueError("found no Liberty library in it; a binary .db must be written as .lib first")
    if len(stack) > 1:
        raise ValueError("it ends inside a group; is the file cut short?")
    return libraries


def _unit(text: Any, letter: str) -> float | None:
    match = re.fullmatch(rf"([\d.]+)([fpnum]?){letter}", "".join(text or "").replace(" ", "").lower())
    return float(match[1]) * _PREFIXES[match[2]] if match else None


def _numbers(rows: list[str]) -> np.ndarray:
    return np.array(re.findall(r"[-+\d.eE]+", " ".join(rows)), dtype=float)


def _pins(cell: _Group, direction: str) -> dict[str, _Group]:
    return {name: pin for pin in cell.all("pin") for name in pin.names if pin.values.get("direction") == direction}


class _Reader:
    """The reader of one library group, whose units and templates it knows."""

    def __init__(self, library: _Group) -> None:
        self.library = library
        values = library.values
        self.templates = {g.names[0]: g.values for g in library.groups if g.kind.endswith("_template") and g.names}
        units = {"time_unit": _unit(values.get("time_unit"), "s"), "nom_voltage": values.get("nom_voltage")}
        units["capacitive_load_unit"] = _unit(values.get("capacitive_load_unit"), "f")
        self.missing = [name for name, unit in units.items() if not unit]
        self.ps = 1e12 * (units["time_unit"] or 0)
        self.ff = 1e15 * (units["capacitive_load_unit"] or 0)
        self.volt = _unit(values.get("voltage_unit"), "v") or 1.0
        self.volts = self.volt * float(units["nom_voltage"] or 0)

    def _lookup(self, table: _Group, unit: float) -> Lookup:
        attributes = {**self.templates.get("".join(table.names), {}), **table.values}
        names = [attributes[f"variable_{number}"] for number in "123" if f"index_{number}" in attributes]
        axes = [_numbers(attributes[f"index_{number}"]) for number in "123" if f"index_{number}" in attributes]
        values = unit * _numbers(attributes["values"]).reshape([len(axis) for axis in axes])
        for position in reversed(range(len(names))):
            if names[position].startswith(_OTHER_OUTPUT):  # it is taken to have the lightest load of the table
                values = values.take(0, position)
                del names[position], axes[position]
        is_load = ["capacitance" in name or name == _CLOCK_AXIS for name in names]
        axis_by_kind = dict(zip(is_load, axes, strict=True))
        slews = self.ps * axis_by_kind.get(False, np.zeros(1))
        loads = (self.ps if _CLOCK_AXIS in names else self.ff) * axis_by_kind.get(True, np.zeros(1))
        if names and is_load[0]:
            values = values.T
        return Lookup(slews.tolist(), loads.tolist(), values.reshape(len(slews), len(loads)).tolist())

    def _energies(self, pin: _Group) -> list[Figure]:
        """Returns tables whose mean is the sum, over the supply and ground rails, of each rail's mean energy."""
        groups = pin.all("internal_power")
        tables = [(group.values.get("related_pg_pin"), table) for group in groups for table in group.groups]
        tables_per_rail = Counter(rail for rail, _ in tables)
        unit = self.ff * self.volt**2
        return [self._lookup(table, unit * len(tables) / tables_per_rail[rail]) for rail, table in tables]

    def _arcs(self, pin: _Group) -> Iterator[Arc]:
        for timing in pin.all("timing"):
            tables = {table.kind: table for table in timing.groups}
            sense = timing.values.get("timing_sense", "")
            for word, edge in _EDGES.items():
                if {f"cell_{word}", f"{word}_transition"} <= tables.keys():
                    delay, slew = (
                        self._lookup(tables[name], self.ps) for name in (f"cell_{word}", f"{word}_transition")
                    )
                    causes = {"positive_unate": [edge], "negative_unate": [1 - edge]}.get(sense, [RISE, FALL])
                    for name in timing.values["related_pin"].split():
                        yield from (Arc(name, cause, edge, delay, slew) for cause in causes)

    def _input(self, pin: _Group) -> Input:
        usual = pin.values.get("capacitance", self.library.values.get("default_input_pin_cap", 0))
        rise, fall = (self.ff * float(pin.values.get(f"{word}_capacitance", usual)) for word in _EDGES)
        return Input((rise, fall), self._energies(pin))

    def gate(self, cell: _Group) -> Cell | None:
        """Returns the cell, or None unless it is plain logic."""
        inputs = _pins(cell, "input")
        outputs = _pins(cell, "output")
        if not (1 <= len(inputs) <= MAX_INPUTS and 1 <= len(outputs) <= 2):
            return None
        try:
            truths = {name: truth_of(pin.values["function"], list(inputs)) for name, pin in outputs.items()}
        except (KeyError, IndexError):  # no function of the inputs alone, as in a flip-flop
            return None
        made = {name: Output(truths[name], list(self._arcs(pin)), self._energies(pin)) for name, pin in outputs.items()}
        return Cell(
            cell.names[0],
            float(cell.values["area"]),
            {name: self._input(pin) for name, pin in inputs.items()},
            dict(sorted(made.items(), key=lambda item: any(arc.pin in made for arc in item[1].arcs))),
        )

    def flip_flop(self, cell: _Group) -> FlipFlop | None:
        """Returns the cell, or None unless it is a timed flip-flop for the rising edge with no other inputs."""
        inputs = _pins(cell, "input")
        states = cell.all("ff")
        if len(states) != 1 or len(inputs) != 2:
            return None
        (state,) = states
        clock = state.values.get("clocked_on", "").strip("() ")
        if clock not in inputs:
            return None
        (data,) = inputs.keys() - {clock}
        stores_inverse = truth_of(state.values["next_state"], [data]) == INVERTER
        setups = [group for group in inputs[data].all("timing") if group.values.get("timing_type") == "setup_rising"]
        tables = {table.kind: self._lookup(table, self.ps) for group in setups for table in group.groups}
        for name, pin in _pins(cell, "output").items():
            arcs = [arc for arc in self._arcs(pin) if arc.pin == clock]
            function = pin.values.get("function", "").strip("() ")
            if arcs and function in state.names and {"rise_constraint", "fall_constraint"} <= tables.keys():
                shows_inverse = function != state.names[0]
                return FlipFlop(
                    cell.names[0],
                    float(cell.values["area"]),
                    pins=(clock, data, name),
                    clock=self._input(inputs[clock]),
                    data=self._input(inputs[data]),
                    output=Output(BUFFER if shows_inverse == stores_inverse else INVERTER, arcs, self._energies(pin)),
                    setups=(tables["rise_constraint"], tables["fall_constraint"]),
                )
        return None

    def usable(self, read_cell: Callable[[_Group], _Read | None]) -> Iterator[_Read]:
        """Yields what `read_cell` makes of each cell that synthesis may use."""
        for group in self.library.all("cell"):
            is_barred = any(group.values.get(name) == "true" for name in _NOT_FOR_LOGIC)
            has_three_states = any("three_state" in pin.values for pin in group.all("pin"))
            try:
                has_area = float(group.values.get("area", 0)) > 0
                cell = read_cell(group) if has_area and not is_barred and not has_three_states else None
            except (KeyError, ValueError, IndexError) as error:
                raise ValueError(f"cannot read the cell {''.join(group.names)}: {error}") from error
            if cell is not None:
                yield cell


@lru_cache(maxsize=2)
def read(texts: tuple[str, ...]) -> Library:
    """Returns the library in these files, with the smallest cell for each function and the smallest flip-flop."""
    readers = [_Reader(library) for text in texts for library in _parse(text)]
    smallest: dict[tuple[int, ...], Cell] = {}
    gates = [cell for reader in readers for cell in reader.usable(reader.gate)]
    for cell in sorted(gates, key=lambda cell: cell.area):
        smallest.setdefault((len(cell.inputs), *(output.truth for output in cell.outputs.values())), cell)
    if (1, INVERTER) not in smallest or not any((2, truth) in smallest for truth in (0b0111, 0b0001, 0b1000, 0b1110)):
        raise ValueError(
            f"it has {len(smallest)} usable cells, but mapping needs an inverter and a two-input NAND, NOR, AND or OR, "
            "each with an area and a function; if the library is split over several files, pass them all"
        )
    missing = sorted({name for reader in readers for name in reader.missing})
    if len({reader.volts for reader in readers}) > 1 and not missing:
        raise ValueError("the files are for different voltages; pass those of one corner")
    untimed = [cell.name for cell in smallest.values() if not all(output.arcs for output in cell.outputs.values())]
    lacks = f"it states no {' and no '.join(missing)}" if missing else None
    if lacks is None and untimed:
        lacks = f"{untimed[0]} has no timing"
    flip_flops = [cell for reader in readers for cell in reader.usable(reader.flip_flop)]
    flip_flop = min(flip_flops, key=lambda cell: cell.area, default=None)
    return Library(list(smallest.values()), readers[0].volts, flip_flop, lacks)
