"""This module has Yosys read a design, and turn any of its modules into simple gates."""

import json
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from amnn.circuits import yosys
from amnn.circuits.arithmetic import MAP_ALL_BUT_ARITHMETIC
from amnn.circuits.reading import ports
from amnn.circuits.reading.size import check_size_of_design
from amnn.circuits.reading.sources import Sources
from amnn.circuits.reading.sums import build_sums

_MISSING = re.compile(r"(?:Module `\\?|unknown module ')(\w+)'")
_IDENTIFIER = re.compile(r"[A-Za-z_][\w$]*", re.ASCII)
# Yosys' own reader comes first. slang also knows arrays of gates and of ports.
_READERS = ["read_verilog -noblackbox", "read_verilog -sv -noblackbox", "read_slang --single-unit"]
_MOST_TABLE_INPUTS = 20  # two operands of 8 bits, a clock and a few others
_BLIF_READER = "read_blif -wideports"
_FIRST_LOOK = ["insbuf", "write_json out.json"]
_LOWERING = [
    *("wreduce -keepdc t:$mul t:$add t:$sub", "opt_expr -keepdc", "opt_clean", "alumacc"),
    *("async2sync t:*latch %n", "dffunmap", "memory_collect", MAP_ALL_BUT_ARITHMETIC),
    *("opt_expr -keepdc", "opt_clean", "write_json out.json"),
]


def _check_hints(name: str, values: Mapping[str, int]) -> None:
    """Refuses hints that are no plain names or numbers, since they become part of Yosys' commands."""
    for key, value in values.items():
        if not (
            isinstance(key, str) and _IDENTIFIER.fullmatch(key) and isinstance(value, Integral) and 0 <= value < 1 << 31
        ):
            raise ValueError(f"{name}= maps plain names to integers from 0 up, but has {key!r}: {value!r}")


def _with_constants(blif: str) -> str:
    """Yosys can leave its constants undefined in BLIF."""
    for name, cover in (("$false", ""), ("$true", "1\n")):
        if not re.search(rf"(?m)^\.names\s+{re.escape(name)}\s*$", blif):
            blif = re.sub(r"(?m)^\.end\b", f".names {name}\n{cover}.end", blif)
    return blif


def _in_declared_order(module_ports: dict[str, Any], model: str, blif: str) -> dict[str, Any]:
    """Yosys reorders a BLIF model's ports as it joins their bits, but the first input must stay the activation."""
    statements = blif.replace("\\\n", " ")
    start = re.search(rf"(?m)^\s*\.model\s+{re.escape(model)}\s", statements)
    declared = " ".join(re.findall(r"(?m)^\s*\.inputs\s(.*)", statements[start.start() if start else 0 :])).split()
    names = [name if name in module_ports else name.rpartition("[")[0] for name in declared]
    return {name: module_ports[name] for name in (*names, *module_ports) if name in module_ports}


def _line_of(error: Exception) -> int:
    return int(match[1]) if (match := re.search(r"line (\d+)", str(error))) else 0


class Design:
    """A design as Yosys has read it.

    `modules` are as they were written, with every assignment a buffer. Missing ones are sought in `folders`.
    """

    def __init__(self, sources: Sources, folders: Sequence[Path] = (), suffix: str = ".v") -> None:
        self._sources = sources
        errors = []
        for self._reader in [_BLIF_READER] if sources.blif else _READERS[suffix == ".sv" :]:
            try:
                self.modules = self._first_look(folders)
                return
            except (yosys.OutOfTime, LookupError) as error:
                raise ValueError(*error.args) from error
            except ValueError as error:
                errors.append(error)
        raise max(errors, key=_line_of)

    def _run(self, commands: list[str], top: str | None = None, parameters: Mapping[str, int] = {}) -> dict[str, Any]:
        is_slang = "slang" in self._reader
        files = self._sources.files
        if is_slang:
            values = "".join(f" -G {name}={value:d}" for name, value in parameters.items())
            reader_options = f" --top {top}{values}" if top else ""
            hierarchy_options = ""
        else:
            values = "".join(f" -chparam {name} {value:d}" for name, value in parameters.items())
            reader_options = ""
            hierarchy_options = f" -top {top}{values}" if top else ""
        blif = self._sources.blif
        if blif:  # any Verilog holds the models of its cells
            files = {name: _with_constants(text) if name in blif else text for name, text in files.items()}
            start = [f"{_BLIF_READER if name in blif else _READERS[0]} {name}" for name in self._sources.compiled]
        else:
            start = [f"{self._reader}{reader_options} {' '.join(self._sources.compiled)}"]
        start.append(f"hierarchy -check{hierarchy_options}")
        try:
            return json.loads(yosys.run(files, [*start, "proc -noopt", *commands], ["out.json"])[0])["modules"]
        except ValueError as error:
            raise type(error)(self._sources.in_own_words(str(error))) from error

    def _first_look(self, folders: Sequence[Path]) -> dict[str, Any]:
        while True:
            try:
                return self._run(_FIRST_LOOK)
            except ValueError as error:
                missing = _MISSING.search(str(error))
                if not missing:
                    raise
            try:
                self._sources.add_module(missing[1], folders)
            except ValueError as error:
                raise LookupError(str(error)) from error

    def unused(self) -> list[str]:
        """Returns the modules that no other one holds, those with the most port bits first."""
        used = {cell["type"] for module in self.modules.values() for cell in module["cells"].values()}
        used |= {name.split("\\")[1] for name in used if name.startswith("$paramod")}
        return sorted(
            (name for name in self.modules if name not in used and name[0] != "$"), key=lambda n: -self.size(n)
        )

    def size(self, name: str) -> int:
        return sum(len(port["bits"]) for port in self.modules[name]["ports"].values())

    def gates(
        self, top: str, parameters: Mapping[str, int], ties: Mapping[str, int], limits: ports.Limits = ports.MULTIPLIER
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Returns the flat module, and those that it was made of."""
        _check_hints("parameters", parameters)
        _check_hints("ties", ties)
        is_plain = _IDENTIFIER.fullmatch(top)
        modules = self.modules
        if not is_plain and (parameters or ties):
            raise ValueError(f"parameters= and ties= need a module with a plain name, not {top!r}")
        if "slang" not in self._reader and top in modules:
            known = list(modules[top].get("parameter_default_values", ()))
            unknown = [name for name in parameters if name not in known]
            if unknown:
                raise ValueError(f"{top} has the parameters {known}, and not {unknown[0]}")
        if is_plain and (parameters or top not in modules or len(self.unused()) > 1):
            modules = self._run(_FIRST_LOOK, top, parameters)
        inputs = {name: len(p["bits"]) for name, p in modules[top]["ports"].items() if p["direction"] == "input"}
        ports.check_widths(modules[top], ties, limits)
        if sum(inputs.values()) > _MOST_TABLE_INPUTS:
            check_size_of_design(modules, top)
        tying = []
        for name, value in ties.items():
            if name not in inputs or value >> inputs[name]:
                raise ValueError(f"cannot tie {name} to {value}: the inputs and their widths are {inputs}")
            tying += [
                f"delete -port {top}/w:{name}",
                f"cd {top}",
                f"connect -nounset -set {name} {inputs[name]}'d{value:d}",
                "cd",
            ]
        commands = ["opt_expr -keepdc", "flatten", *tying, *_LOWERING]
        flat = self._run(commands, top if is_plain else None, parameters)[top]
        build_sums(flat)
        if self._sources.blif:
            flat["ports"] = _in_declared_order(flat["ports"], top, "\n".join(self._sources.files.values()))
        return flat, list(modules.values())
