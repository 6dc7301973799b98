"""Files of the user's own power figures."""

import csv
import math
import re
from pathlib import Path

from .formats.cells import read_text


def read_powers(path: Path, needs_exact: bool = True) -> dict[str, float]:
    """From the columns called name and power..., or else from the first two."""
    lines = [(number, line) for number, line in enumerate(read_text(path).splitlines(), 1) if not line.startswith("#")]
    delimiter = max(";\t,", key=lambda mark: sum(mark in line for _, line in lines))
    rows = [
        (number, [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]) for number, line in lines
    ]
    rows, columns = [row for row in rows if sum(map(bool, row[1])) > 1], [0, 1]
    for position, (_, cells) in enumerate(rows):
        if found := [
            i
            for i, cell in enumerate(cells)
            if cell.lower().startswith("power") and (i or "name" in map(str.lower, cells))
        ]:
            columns, rows = (
                [next((i for i, c in enumerate(cells) if c.lower() == "name"), 0), found[0]],
                rows[position + 1 :],
            )
            break
    powers: dict[str, float] = {}
    for number, cells in rows:
        name, value = ([*cells, *[""] * max(columns)][column] for column in columns)
        if not re.fullmatch(r"\d*[.,]?\d+([eE][-+]?\d+)?", value) or not math.isfinite(float(value.replace(",", "."))):
            raise ValueError(f"{path}: line {number}: expected a name and a power figure, found {value!r}")
        if name in powers:
            raise ValueError(f"{path}: line {number} repeats the name {name!r}")
        powers[name] = float(value.replace(",", "."))
    if needs_exact and not powers.get("exact"):
        raise ValueError(f"{path}: needs a row named exact, with the power of the exact multiplier, to compare with")
    return powers
