"""This module reads files of the user's own power figures."""

import math
import re
import unicodedata
import warnings
from collections.abc import Iterable
from pathlib import Path

from amnn.multipliers.files import SUFFIXES
from amnn.multipliers.files.text_rows import Row, is_number, limited_text, split_rows

_POWER = re.compile("power|pwr", re.IGNORECASE)
_NAME_HEADINGS = "name", "multiplier", "circuit", "design", "module", "file"
_FIGURE = re.compile(r"\+?(\d*[.,]?\d+|\d+\.)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")  # 1,250 is a little over one, or over a thousand


def key_of(name: str) -> str:
    """Returns what a row and a multiplier have in common: the file's name, without its suffix."""
    name = unicodedata.normalize("NFKC", name).strip()
    return name.rpartition(".")[0] if Path(name).suffix.lower() in SUFFIXES else name


def _columns(header: list[str], rows: list[Row]) -> tuple[int, int]:
    """Returns the positions of the columns with the name and with the figure."""
    powers = [i for i, cell in enumerate(header) if _POWER.search(cell)]
    totals = [i for i in powers if re.search(r"total|^(power|pwr)\W*(\(.*\)|\[.*])?$", header[i], re.IGNORECASE)]
    if len(powers) > 1 and len(powers := totals or powers) > 1:
        raise ValueError(
            f"{[header[i] for i in powers]} are all power columns; keep one, or put 'total' in its heading"
        )
    named = [i for word in _NAME_HEADINGS for i, cell in enumerate(header) if cell.lower() == word]
    worded = [
        i
        for i in range(len(header))
        if i not in powers and any(not is_number(c) for row in rows for c in row.cells[i : i + 1])
    ]
    return [*named, *worded, 0][0], powers[0]


def _figures(rows: list[Row]) -> dict[str, float]:
    rows = [row for row in rows if sum(map(bool, row.cells)) > 1]
    width = min((len(row.cells) for row in rows), default=0)
    columns = (0, 1)
    for position, (_, cells) in enumerate(rows):
        if any(map(_POWER.search, cells)) and not any(map(is_number, cells)):
            width = len(cells)
            rows = rows[position + 1 :]
            columns = _columns(cells, rows)
            break
    padded = [[*row.cells, *[""] * max(columns)] for row in rows]
    entries = [(row, cells[columns[0]], cells[columns[1]]) for row, cells in zip(rows, padded, strict=True)]
    has_decimal_commas = any("," in value and not _GROUPED.fullmatch(value) for _, _, value in entries)
    powers: dict[str, float] = {}
    for row, name, value in entries:
        if not _FIGURE.fullmatch(value) or not math.isfinite(figure := float(value.replace(",", "."))):
            raise ValueError(f"line {row.line}: expected a name and a power figure, found {value!r}")
        if len(row.cells) > width and all(map(str.isdecimal, row.cells[columns[1] :][:2])):
            raise ValueError(f"line {row.line} has {len(row.cells)} values, not {width}; does a figure hold a comma?")
        if _GROUPED.fullmatch(value) and not has_decimal_commas:
            raise ValueError(f"line {row.line}: {value!r} is a fraction or has a thousands separator; write it plainly")
        name = "exact" if name.lower() == "exact" else key_of(name)
        if name in powers:
            raise ValueError(f"line {row.line} repeats the name {name!r}")
        powers[name] = figure
    return powers


def read_powers(path: Path, needs_exact: bool = True) -> dict[str, float]:
    """Returns each figure by its `key_of`, from the columns headed name and power, or else the first two."""
    try:
        powers = _figures(split_rows(limited_text(path), aligned=True))
        if needs_exact and not powers.get("exact"):
            raise ValueError("needs a row named exact, with the power of the exact multiplier, to compare with")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return powers


def matched(path: Path, names: Iterable[str]) -> dict[str, float]:
    """Returns each multiplier's figure. A warning lists the multipliers and the rows that have no partner."""
    powers = read_powers(path, needs_exact=False)
    names = list(names)
    keys = {name: key_of(name) if key_of(name) in powers else key_of(Path(name).name) for name in names}
    missing = [name for name in names if keys[name] not in powers]
    if missing:
        warnings.warn(f"{path} has no row for {missing[:8]}, so they get no cost", stacklevel=2)
    spare = [key for key in powers if key not in (*keys.values(), "exact")]
    if spare:
        warnings.warn(f"{path}: the rows {spare[:8]} match no multiplier", stacklevel=2)
    return {name: powers[key] for name, key in keys.items() if key in powers}
