"""This module reads tables with a row for each pair of operands, and what the names above their columns mean."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from amnn.multipliers.files.contents import Found
from amnn.multipliers.files.text_rows import Row, integers
from amnn.multipliers.tables import MAX_BITS, MIN_BITS

SIDES = [1 << bits for bits in range(MIN_BITS, MAX_BITS + 1)]

_WORDS = {
    "activation": "x a act acts activation activations input inputs ifmap ifm feature features pixel",
    "weight": "w b wt wgt weight weights kernel filter coef coeff coefficient",
    "other": "exact accurate true golden ideal ref reference expected "
    "err error diff difference ed red time t index idx",
}
_SAMPLED_LINES = 500
_VALUE = re.compile(r"\b\w+\b(?<![A-Za-z_]\b(?=\s*[=:]))")
_FIELD = re.compile(r"\b([A-Za-z_]\w{0,40})\s*[=:]\s*(-?\w{1,40})")
_EQUATION = re.compile(r"(-?\w{1,40})\s*[*x\N{MULTIPLICATION SIGN}]\s*(-?\w{1,40})\s*=\s*(-?\w{1,40})\s*$")


def role(name: str) -> str | None:
    """Returns one of the keys of `_WORDS`, by the name's most telling word."""
    words = sorted(re.findall("[a-z]+", name.lower()), key=lambda word: word not in ("input", "inputs"))
    roles = [key for word in words for key, known in _WORDS.items() if word in known.split()]
    return "other" if "other" in roles else roles[-1] if roles else None


def check_operands(text: str) -> None:
    """Refuses a long list of pairs that are too wide by a sample of its lines, since reading all takes seconds."""

    def is_too_wide(line: str) -> bool:
        values = _VALUE.findall(line[:200])
        large = [v for v in values if v.isdecimal() and int(v) >= SIDES[-1] and not {*v} <= {"0", "1"}]
        return len(values) >= 3 and len(values) - len(large) < 2

    lines = text.splitlines()
    sample = lines[:: len(lines) // _SAMPLED_LINES | 1] if len(lines) > 16 * _SAMPLED_LINES else []
    wide = list(filter(is_too_wide, sample))
    if 5 * len(wide) > len(sample):
        raise ValueError(f"lines such as {wide[-1][:60]!r} have an operand that needs more than {MAX_BITS} bits")


def logged(text: str) -> tuple[list[str], list[Row]] | None:
    """Returns the names and the values of a simulator's lines, such as `a = 3, b = 5, p = 15` or `3 * 5 = 15`."""
    if text.count("=") + text.count(":") < SIDES[0] ** 2:
        return None
    lines = []
    for number, line in enumerate(text.splitlines(), 1):
        fields = _FIELD.findall(line)
        if len(fields) < 3 and (equation := _EQUATION.search(line[-200:])):
            fields = list(zip(("x", "w", "product"), equation.groups(), strict=True))
        if len(fields) >= 3 and not any(re.fullmatch(r"\d*[xXzZ]+\d*", v) and v[:2] != "0x" for _, v in fields):
            lines.append((tuple(name for name, _ in fields), Row(number, [value for _, value in fields])))
    names, count = next(iter(Counter(names for names, _ in lines).most_common(1)), ((), 0))
    return (list(names), [row for row_names, row in lines if row_names == names]) if count >= SIDES[0] ** 2 else None


def _lists_pairs(rows: Sequence[Row], first: int, second: int) -> bool:
    """Returns whether the rows list nearly every pair once, so that a file with a missing line still counts."""
    x, w = ({row.cells[column] for row in rows} for column in (first, second))
    pairs = len({(row.cells[first], row.cells[second]) for row in rows})
    return min(len(x), len(w)) >= SIDES[0] and 0.9 * max(len(x) * len(w), len(rows)) <= pairs


def operand_columns(names: Sequence[str], rows: Sequence[Row]) -> tuple[int, int] | None:
    """Returns the columns of the activation and the weight, or None if the rows are those of a matrix."""
    width = len(rows[0].cells)
    roles = [role(name) for name in names] or [None] * len(rows[0].cells)
    x, w = ([i for i, column_role in enumerate(roles) if column_role == wanted] for wanted in ("activation", "weight"))
    if len(x) == len(w) == 1:
        return x[0], w[0]
    if (
        width > 8
        or (first := next((i for i in range(width - 2) if width == 3 or _lists_pairs(rows, i, i + 1)), None)) is None
    ):
        return None
    is_swapped = roles[first] != roles[first + 1] and (roles[first] == "weight" or roles[first + 1] == "activation")
    return (first + 1, first) if is_swapped else (first, first + 1)


def _column(rows: Sequence[Row], column: int, hexadecimal: bool = False) -> np.ndarray:
    return integers([Row(row.line, [row.cells[column]]) for row in rows], column + 1, hexadecimal)[:, 0]


def _product_column(names: Sequence[str], rows: Sequence[Row], operands: tuple[int, int], output: str | None) -> int:
    others = [i for i in range(len(rows[0].cells)) if i not in operands]
    if output is not None:
        others = [i for i in others if names and names[i].lower() == output.lower()]
    elif len(others) > 1 and names:
        others = [i for i in others if role(names[i]) != "other"]
        others = [i for i in others if "approx" in names[i].lower()] or others
    elif len(others) > 1:
        exact = _column(rows, operands[0]) * _column(rows, operands[1])
        others = [i for i in others if i > operands[0] and (_column(rows, i) != exact).any()]
    if len(others) != 1:
        advice = f"name it among {list(names)} with output=" if names else "keep only it and the operands"
        raise ValueError(f"cannot tell which of the {len(rows[0].cells)} columns is the approximate product; {advice}")
    return others[0]


def by_pairs(
    rows: Sequence[Row],
    names: Sequence[str] = (),
    operands: tuple[int, int] = (0, 1),
    output: str | None = None,
    repeats: bool = False,
) -> Found:
    """Operands are values or, where none is negative, bit patterns. With `repeats`, a pair may recur with its value."""
    in_hex = all(re.fullmatch(r"[\da-fA-F]+", row.cells[i]) for row in rows for i in operands) and any(
        set("abcdef") <= {row.cells[i][-1].lower() for row in rows} for i in operands
    )
    columns = [_column(rows, i, in_hex) for i in (*operands, _product_column(names, rows, operands, output))]
    firsts = []
    sides = []
    for codes in columns[:2]:
        needed = max(-2 * codes.min(), 2 * codes.max() + 2) if codes.min() < 0 else codes.max() + 1
        if needed > SIDES[-1]:
            worst = int(np.abs(codes).argmax())
            raise ValueError(f"line {rows[worst].line}: the operand {codes[worst]} needs more than {MAX_BITS} bits")
        sides.append(next(side for side in SIDES if side >= needed))
        firsts.append(-sides[-1] // 2 if codes.min() < 0 else 0)
    values = np.zeros(sides, dtype=np.int64)
    lines = np.zeros(sides, dtype=np.int64)
    for row, x, w, value in zip(rows, *(column.tolist() for column in columns), strict=True):
        place = x - firsts[0], w - firsts[1]
        if lines[place] and not (repeats and values[place] == value):
            raise ValueError(f"line {row.line} repeats the pair ({x}, {w}) of line {lines[place]}")
        values[place] = value
        lines[place] = row.line
    if not lines.all():
        x, w = np.argwhere(lines == 0)[0] + firsts
        raise ValueError(f"the pair ({x}, {w}) is missing, of {(lines == 0).sum()} in all, by line {rows[-1].line}")
    return Found(values, (True if firsts[0] else None, True if firsts[1] else None), by_bit_pattern=True)
