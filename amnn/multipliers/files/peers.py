"""This module reads and writes the .txt files of ApproxTorch (a matrix) and of TRAM and AppMult (triples)."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from amnn.multipliers.files import text
from amnn.multipliers.files.contents import Found, Hints, Stored
from amnn.multipliers.files.pair_rows import by_pairs, check_operands
from amnn.multipliers.files.text_rows import limited_text, split_rows
from amnn.multipliers.files.words import require_8_bits
from amnn.multipliers.tables import bits_of_shape, operand_codes

_TABLE = "LUT for approximate multiplier:"
_GRADIENTS = [
    f"LUT for the gradient of the approximate multiplier w.r.t. the {n} operand:" for n in ("first", "second")
]
GRADIENT_GAIN = 16  # AppMult stores gradients times this


def _section(content: str, heading: str) -> Found:
    check_operands(content)
    start = content.index(heading) + len(heading)
    following = re.search("LUT for ", content[start:])
    rows = split_rows(
        "\n" * content.count("\n", 0, start) + content[start : start + following.start() if following else None]
    )
    for row in rows:
        if len(row.cells) != 3:
            raise ValueError(f"line {row.line} has {len(row.cells)} values, not the three of 'a b value'")
    if not rows:
        raise ValueError(f"nothing follows {heading!r}; is the file cut short?")
    return by_pairs(rows)


def read_txt(path: Path, hints: Hints) -> Found:
    content = limited_text(path)
    return text.with_stamp(
        _section(content, _TABLE) if _TABLE in content else text.parse(content, hints.output), content
    )


def read_gradients(path: Path) -> tuple[Found, list[Found]]:
    """Returns the multiplier and its two gradient tables."""
    content = limited_text(path)
    missing = [heading for heading in (_TABLE, *_GRADIENTS) if heading not in content]
    if missing:
        raise ValueError(f"the section {missing[0]!r} is missing")
    tables = [_section(content, heading) for heading in _GRADIENTS]
    multiplier = text.with_stamp(_section(content, _TABLE), content)
    return multiplier, [replace(table, values=table.values / GRADIENT_GAIN) for table in tables]


def write_matrix(path: Path, stored: Stored) -> None:
    np.savetxt(path, stored.table.numpy(), fmt="%d")


def write_approxtorch(path: Path, stored: Stored) -> None:
    require_8_bits(stored, "ApproxTorch's file")
    if stored.signed[0] != stored.signed[1]:
        raise ValueError("ApproxTorch takes two signed or two unsigned operands")
    write_matrix(path, stored)


def write_tram(path: Path, stored: Stored) -> None:
    columns = (*operand_codes(bits_of_shape(stored.table.shape), stored.signed), stored.table)
    triples = np.stack([column.numpy().flatten() for column in columns], 1)
    np.savetxt(path, triples, fmt="%d", header=f"INFO: {text.stamp(stored)}\n{_TABLE}", comments="")
