"""Text as people and spreadsheets save it, split into rows of cells, and cells read as integers."""

import codecs
import csv
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?0x[\da-f]+", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1.000 is one or a thousand
_COMMENT = re.compile(r"(^|\s)(#|//|%)(?!N/A|REF|VALUE|DIV).*")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(path: Path) -> str:
    return text_of(path.read_bytes())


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


def is_number(cell: str) -> bool:
    return cell.isdecimal() or _NUMBER.fullmatch(cell) is not None


def split_rows(text: str) -> list[Row]:
    """The lines that hold anything but a comment, without empty cells at their ends."""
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
            rows.append(Row(number, cells[filled[0] : filled[-1] + 1]))
    return rows


def integers(rows: Sequence[Row]) -> np.ndarray:
    """Rows of equal length as a matrix. An error names the line and the value."""
    all_decimals = all(re.search(r"[.,]000$", cell) for row in rows for cell in row.cells)

    def read(row: Row, position: int, cell: str) -> float:
        place = f"line {row.line}, value {position}: {cell[:30]!r}"
        if not is_number(cell):
            raise ValueError(f"{place} is not a number")
        if _GROUPED.fullmatch(cell) and not all_decimals:
            raise ValueError(f"{place} is a fraction or has a thousands separator; save plain integers")
        value = float.fromhex(cell[:64]) if "x" in cell.lower() else float(cell.replace(",", "."))
        if not value.is_integer():
            raise ValueError(f"{place} is not an integer")
        if abs(value) >= 1 << 32:
            raise ValueError(f"{place} is too large for a table")
        return value

    matrix = [
        [
            int(cell) if cell.isdecimal() and len(cell) < 10 else read(row, i, cell)
            for i, cell in enumerate(row.cells, 1)
        ]
        for row in rows
    ]
    return np.array(matrix, dtype=np.int64)
