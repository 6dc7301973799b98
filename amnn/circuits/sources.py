"""Gathers a design's Verilog: the files that were named, what they include, and the modules that lie beside them.

Only the folders of the named files are open. Test benches are blanked out, with their line numbers kept.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from amnn.circuits.verilog import without_comments

_MAX_FILES = 200
_MAX_NEIGHBOURS = 2000
_READS_FILES = re.compile(r"`include|\$readmem|\$system|\$fopen")
_INCLUDE = re.compile(r'`include\s*"([^"\n]*)"')
_MODULE = re.compile(r"\bmodule\s+(\w+)")
_BENCH = re.compile(r"\bmodule\s+\w+\s*(\(\s*\))?\s*;.*?(\bendmodule\b|\Z)", re.DOTALL)  # it has no ports


def _without_benches(text: str) -> str:
    for bench in _BENCH.finditer(without_comments(text)):
        text = text[: bench.start()] + re.sub(r"\S", " ", text[bench.start() : bench.end()]) + text[bench.end() :]
    return text


class Sources:
    """`files` has each text under a fixed name. `compiled` are those that are not included by another."""

    def __init__(self, read: Callable[[Path], str]) -> None:
        self.files = dict[str, str]()
        self.compiled = list[str]()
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
        own = self._names[key] = f"part{len(self._names)}.v" if self._names else "design.v"
        text = _without_benches(self._read(path))
        code = without_comments(text)
        prefix = "" if own == "design.v" else f"{path.name}, "
        if code.count("`include") > _MAX_FILES:
            raise ValueError(f"a design may have up to {_MAX_FILES} files")
        for found in reversed([*_READS_FILES.finditer(code)]):
            place = f"{prefix}line {code.count(chr(10), 0, found.start()) + 1}"
            include = _INCLUDE.match(code, found.start())
            if not include:
                raise ValueError(f"{place}: {found[0]} reaches outside the file; put what it reads into the design")
            text = text[: include.start(1)] + self._included(path, include[1], place) + text[include.end(1) :]
        self.files[own] = text
        return own

    def add(self, path: Path) -> None:
        """A file that an earlier one includes is not read twice."""
        if path.resolve() not in self._names:
            known = set(self.files)
            own = self._add(path)
            self.compiled.append(own)
            again = {name for name in known if f'"{name}"' in self.files[own] and name != "design.v"}
            self.compiled = [name for name in self.compiled if name not in again]

    def add_module(self, module: str, folders: Sequence[Path]) -> None:
        """From the one file in these folders that defines it."""
        files = sorted(
            {file for folder in folders for file in folder.iterdir() if file.suffix.lower() in (".v", ".sv")}
        )
        found = []
        for file in files[:_MAX_NEIGHBOURS]:
            is_open = file.resolve().parent == file.parent.resolve() and file.resolve() not in self._names
            with suppress(ValueError, OSError):
                if (
                    is_open
                    and module in (text := self._read(file))
                    and module in _MODULE.findall(without_comments(text))
                ):
                    found.append(file)
        found = [file for file in found if file.stem == module] or found
        if len(found) != 1:
            where = f"each of {[file.name for file in found[:4]]} defines it" if found else "no file beside it has it"
            raise ValueError(f"the module {module} is missing, and {where}; pass a list of the design's files")
        self.add(found[0])

    def in_own_words(self, message: str) -> str:
        """With the files' real names."""
        names = {own: path.name for path, own in self._names.items()}
        return re.sub(r"(part\d+\.v):(\d+)[-.\d]*", lambda found: f"{names.get(found[1])}, line {found[2]}", message)
