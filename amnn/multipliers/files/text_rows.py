"""This module splits text, as people and spreadsheets save it, into rows of cells, and reads cells as integers."""

import codecs
import csv
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from amnn.multipliers.files.contents import MAX_FILE_BYTES

_MAX_LINES, _MAX_WORDS = 400_000, 1_200_000  # twice those of the largest table with its gradients
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?0x[\da-f]+", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1.000 is one or a thousand
_COMMENT = re.compile(r"(^|\s)(#|//|%)(?!N/A|REF|VALUE|DIV).*")


class NoInteger(ValueError):
    """A text table holds a fraction."""


class Row(NamedTuple):
    line: int
    cells: list[str]


def text_of(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("latin-1")
    if "\0" in text:
        raise ValueError("expected text, found binary data")
    text = re.sub("\r\n?", "\n", text)
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace("\x1a", "")


def check_size(path: Path) -> None:
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError("not a regular file")
    if size > MAX_FILE_BYTES:
        raise ValueError(f"the file has {size} bytes, and the limit is {MAX_FILE_BYTES >> 20} MiB")


def limited_text(path: Path, counts: bool = True) -> str:
    """Refuses at once what is far too long for a table. Without `counts` only the bytes are limited."""
    check_size(path)
    text = text_of(path.read_bytes())
    if counts and text.count("\n") > _MAX_LINES:
        raise ValueError(f"the limit for a table is {_MAX_LINES:,} lines")
    if counts and len(text.translate(dict.fromkeys(b",;|", 32)).split(None, _MAX_WORDS)) > _MAX_WORDS:
        raise ValueError(f"the limit for a table is {_MAX_WORDS:,} words")
    return text


def is_number(cell: str) -> bool:
    return cell.isdecimal() or _NUMBER.fullmatch(cell) is not None


def split_rows(text: str, aligned: bool = False) -> list[Row]:
    """Returns the lines that are no comment, without empty cells at their ends, or if `aligned` at the right."""
    lines = [(number, _COMMENT.sub("", line)) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, re.sub(r"[][{}]", "", line).strip().rstrip(";,")) for number, line in lines]
    lines = [(number, line) for number, line in lines if line]
    delimiter = next((mark for mark in ";\t|," if 2 * sum(mark in line for _, line in lines) > len(lines)), None)
    rows = []
    for number, line in lines:
        mark = delimiter or ("," if len(lines) <= 3 and "," in line else None)
        try:
            cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True)) if mark else line.split()
        except csv.Error as error:
            raise ValueError(f"line {number}: {error}") from error
        cells = [cell.strip().strip("\"'") for cell in cells]
        filled = [position for position, cell in enumerate(cells) if cell]
        if filled:
            rows.append(Row(number, cells[0 if aligned else filled[0] : filled[-1] + 1]))
    return rows


def in_radix(token: str, radix: int, line: int, bits: int = 16) -> int:
    try:
        value = int(token, radix)
    except ValueError:
        raise ValueError(f"line {line}: {token[:30]!r} is not a number of radix {radix}") from None
    if abs(value) >= 1 << bits:
        raise ValueError(f"line {line}: {token[:30]!r} does not fit {bits} bits")
    return value


def radix_of(cells: Collection[str]) -> int:
    """Returns the radix of bare digits that a simulator printed. One stray letter does not make them hexadecimal."""
    distinct = set(cells)
    if len({len(cell) for cell in distinct}) == 1 < len(distinct) and all(
        re.fullmatch("[01]{2,32}", c) for c in distinct
    ):
        return 2
    lettered = [cell for cell in distinct if not is_number(cell)]
    return 16 if len(lettered) > 2 and all(re.fullmatch(r"[\da-fA-F]{1,8}", cell) for cell in distinct) else 10


def integers(rows: Sequence[Row], first: int = 1, hexadecimal: bool = False) -> np.ndarray:
    """Rows of equal length as a matrix. An error names the line and the value, whose count starts at `first`."""
    radix = 16 if hexadecimal else radix_of([cell for row in rows for cell in row.cells])
    if radix != 10:
        return np.array([[in_radix(cell, radix, row.line, 32) for cell in row.cells] for row in rows], dtype=np.int64)
    all_decimals = all(re.search(r"[.,]000$", cell) for row in rows for cell in row.cells)

    def read(row: Row, position: int, cell: str) -> float:
        place = f"line {row.line}, value {position}: {cell[:30]!r}"
        if not is_number(cell):
            raise ValueError(f"{place} is not a number")
        if _GROUPED.fullmatch(cell) and not all_decimals:
            raise NoInteger(f"{place} is a fraction or has a thousands separator; save plain integers")
        value = float.fromhex(cell[:64]) if "x" in cell.lower() else float(cell.replace(",", "."))
        if not value.is_integer():
            raise NoInteger(f"{place} is not an integer")
        if abs(value) >= 1 << 32:
            raise ValueError(f"{place} is too large for a table")
        return value

    matrix = [
        [
            int(cell) if cell.isdecimal() and len(cell) < 10 else read(row, i, cell)
            for i, cell in enumerate(row.cells, first)
        ]
        for row in rows
    ]
    return np.array(matrix, dtype=np.int64)
