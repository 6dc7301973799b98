"""This module reads the combinational cells of Liberty files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from amnn.hardware.cost.cells import (
    FALL,
    INVERTER,
    MAX_INPUTS,
    RISE,
    Arc,
    Cell,
    Figure,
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
        axis_by_kind = {"capacitance" in name: axis for name, axis in zip(names, axes, strict=True)}
        slews = axis_by_kind.get(False, np.zeros(1))
        loads = axis_by_kind.get(True, np.zeros(1))
        if names and "capacitance" in names[0]:
            values = values.T
        values = values.reshape(len(slews), len(loads))
        return Lookup((self.ps * slews).tolist(), (self.ff * loads).tolist(), values.tolist())

    def _energies(self, pin: _Group, grounds: set[str]) -> list[Figure]:
        """Tables for the ground rail repeat the supply's charge."""
        groups = [g for g in pin.all("internal_power") if g.values.get("related_pg_pin") not in grounds]
        return [self._lookup(table, self.ff * self.volt**2) for group in groups for table in group.groups]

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

    def _input(self, pin: _Group, grounds: set[str]) -> Input:
        usual = pin.values.get("capacitance", self.library.values.get("default_input_pin_cap", 0))
        rise, fall = (self.ff * float(pin.values.get(f"{word}_capacitance", usual)) for word in _EDGES)
        return Input((rise, fall), self._energies(pin, grounds))

    def _cell(self, cell: _Group) -> Cell | None:
        """Returns the cell, or None unless it is plain logic that synthesis may use."""
        pins = {name: pin for pin in cell.all("pin") for name in pin.names}
        inputs, outputs = (
            {n: p for n, p in pins.items() if p.values.get("direction") == d} for d in ("input", "output")
        )
        barred = any(cell.values.get(name) == "true" for name in _NOT_FOR_LOGIC)
        if barred or any("three_state" in pin.values for pin in outputs.values()):
            return None
        try:
            truths = {
                name: truth_of(pin.values["function"], list(inputs)[:MAX_INPUTS]) for name, pin in outputs.items()
            }
        except (KeyError, IndexError):  # no function of the inputs alone, as in a flip-flop
            return None
        if not (inputs and 1 <= len(outputs) <= 2 and len(inputs) <= MAX_INPUTS and float(cell.values.get("area", 0))):
            return None
        grounds = {pin.names[0] for pin in cell.all("pg_pin") if "ground" in pin.values.get("pg_type", "")}
        made = {n: Output(truths[n], list(self._arcs(p)), self._energies(p, grounds)) for n, p in outputs.items()}
        return Cell(
            cell.names[0],
            float(cell.values["area"]),
            {name: self._input(pin, grounds) for name, pin in inputs.items()},
            dict(sorted(made.items(), key=lambda item: any(arc.pin in made for arc in item[1].arcs))),
        )

    def cells(self) -> Iterator[Cell]:
        for group in self.library.all("cell"):
            try:
                cell = self._cell(group)
                if cell:
                    yield cell
            except (KeyError, ValueError) as error:
                raise ValueError(f"cannot read the cell {''.join(group.names)}: {error}") from error


@lru_cache(maxsize=2)
def read(texts: tuple[str, ...]) -> Library:
    """Keeps the smallest cell for each function."""
    readers = [_Reader(library) for text in texts for library in _parse(text)]
    smallest: dict[tuple[int, ...], Cell] = {}
    for cell in sorted((cell for reader in readers for cell in reader.cells()), key=lambda cell: cell.area):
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
    return Library(
        list(smallest.values()), readers[0].volts, lacks or (f"{untimed[0]} has no timing" if untimed else None)
    )
