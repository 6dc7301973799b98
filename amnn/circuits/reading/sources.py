"""This module gathers a design's Verilog: the named files, what they include, and the modules beside them.

Only the folders of the named files are open. Test benches are blanked out, with their line numbers kept.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from amnn.circuits.reading.primitives import with_primitives_as_modules, xilinx_model
from amnn.circuits.verilog import without_comments

_MAX_FILES = 200
_MAX_NEIGHBOURS = 2000
_MAX_STATEMENTS = 70_000  # enough to write out a table of 8 x 8 bits
_GATE = re.compile(r"\b(assign|wire[^;=]*=)|\)\s*;|\.(names|gate|subckt)\b")
_READS_FILES = re.compile(r"`include|\$readmem|\$system|\$fopen")
_INCLUDE = re.compile(r'`include\s*"([^"\n]*)"')
_MODULE = re.compile(r"\bmodule\s+(\w+)")
_BENCH = re.compile(r"\bmodule\s+\w+\s*(\(\s*\))?\s*;.*?(\bendmodule\b|\Z)", re.DOTALL)  # it has no ports


def _without_benches(text: str) -> str:
    for bench in _BENCH.finditer(without_comments(text)):
        text = text[: bench.start()] + re.sub(r"\S", " ", text[bench.start() : bench.end()]) + text[bench.end() :]
    return text


class Sources:
    """The texts of a design.

    `files` has each text under a fixed name. `compiled` are those that are not included by another.
    """

    def __init__(self, read: Callable[[Path], str]) -> None:
        self.files = dict[str, str]()
        self.compiled = list[str]()
        self.blif = set[str]()  # the files that are BLIF
        self._read = read
        self._names = dict[Path, str]()

    def _included(self, path: Path, name: str, place: str) -> str:
        file = (path.parent / name).resolve()
        if file.parent != path.parent.resolve():
            raise ValueError(f"{place}: `include reaches outside the file's folder; copy {name} beside it")
        if not file.is_file():
            raise ValueError(f"{place}: `include names {name}, which is not beside the file")
        return self._add(file)

    def _add(self, path: Path) -> str:
        key = path.resolve()
        if key in self._names:
            return self._names[key]
        if len(self._names) >= _MAX_FILES:
            raise ValueError(f"a design may have up to {_MAX_FILES} files")
        fixed_name = self._names[key] = f"part{len(self._names)}.v" if self._names else "design.v"
        text = with_primitives_as_modules(_without_benches(self._read(path)))
        code = without_comments(text)
        if sum(1 for _ in _GATE.finditer(code)) > _MAX_STATEMENTS:
            raise ValueError(f"a file of a design may have up to {_MAX_STATEMENTS:,} assignments and gates")
        if path.suffix.lower() == ".blif":
            self.blif.add(fixed_name)
        prefix = "" if fixed_name == "design.v" else f"{path.name}, "
        if code.count("`include") > _MAX_FILES:
            raise ValueError(f"a design may have up to {_MAX_FILES} files")
        for match in reversed([*_READS_FILES.finditer(code)]):
            place = f"{prefix}line {code.count(chr(10), 0, match.start()) + 1}"
            include = _INCLUDE.match(code, match.start())
            if not include:
                raise ValueError(f"{place}: {match[0]} reaches outside the file; put what it reads into the design")
            text = text[: include.start(1)] + self._included(path, include[1], place) + text[include.end(1) :]
        self.files[fixed_name] = text
        return fixed_name

    def add(self, path: Path) -> None:
        """Adds a file, unless an earlier one has included it."""
        if path.resolve() not in self._names:
            known = set(self.files)
            fixed_name = self._add(path)
            self.compiled.append(fixed_name)
            again = {name for name in known if f'"{name}"' in self.files[fixed_name] and name != "design.v"}
            self.compiled = [name for name in self.compiled if name not in again]

    def add_module(self, module: str, folders: Sequence[Path]) -> None:
        """Adds the one file in these folders that defines the module, or else the model of a Xilinx primitive."""
        files = sorted(
            {file for folder in folders for file in folder.iterdir() if file.suffix.lower() in (".v", ".sv")}
        )
        definers = []
        for file in files[:_MAX_NEIGHBOURS]:
            is_open = file.resolve().parent == file.parent.resolve() and file.resolve() not in self._names
            with suppress(ValueError, OSError):
                if (
                    is_open
                    and module in (text := self._read(file))
                    and module in _MODULE.findall(without_comments(text))
                ):
                    definers.append(file)
        definers = [file for file in definers if file.stem == module] or definers
        model = None if definers else xilinx_model(module)
        if model is not None and f"xilinx_{module}.v" not in self.files:
            self.files[f"xilinx_{module}.v"] = model
            self.compiled.append(f"xilinx_{module}.v")
            return
        if len(definers) != 1:
            where = (
                f"each of {[file.name for file in definers[:4]]} defines it" if definers else "no file beside it has it"
            )
            advice = ", with Verilog models of the cells in its .gate lines" if self.blif else ""
            raise ValueError(f"the module {module} is missing, and {where}; pass a list of the design's files{advice}")
        self.add(definers[0])

    def in_own_words(self, message: str) -> str:
        """Returns the message with the files' real names in it."""
        names = {fixed_name: path.name for path, fixed_name in self._names.items()}
        return re.sub(r"(part\d+\.v):(\d+)[-.\d]*", lambda match: f"{names.get(match[1])}, line {match[2]}", message)
