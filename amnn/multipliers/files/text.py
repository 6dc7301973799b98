"""This module reads and writes text tables: a matrix, one value per line, or a row for each pair."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from amnn.multipliers.files.contents import Found, Hints, Stored
from amnn.multipliers.files.pair_rows import SIDES, by_pairs, check_operands, logged, operand_columns, role
from amnn.multipliers.files.text_rows import Row, integers, is_number, limited_text, split_rows
from amnn.multipliers.tables import MAX_BITS, MIN_BITS, bits_of_shape
from amnn.storage.files import check_version

TEXT_VERSION = 1

_STAMP = re.compile(r"amnn\W+table\W+version\W+(\d+)(?:\W+(u?)int(\d)\W+x\W+(u?)int(\d)\W+(\d+)\W+bits)?")
_SCHEME_REMARK = "for the table scheme"
_NUMBER_LIKE = re.compile(r"\W*\d[\d\W]*")
_HEXADECIMAL = re.compile(r"[\da-fA-F]{1,8}")
_LABEL = re.compile(r"[^-\d]*(-?\d{1,4})(?:[.,]0*)?\D*")


def stamp(stored: Stored) -> str:
    """Returns a comment that says what a bare list of numbers cannot."""
    widths = bits_of_shape(stored.table.shape)
    x, w = (f"{'int' if signed else 'uint'}{bits}" for bits, signed in zip(widths, stored.signed, strict=True))
    remark = f" {_SCHEME_REMARK}" if stored.is_for_table_scheme else ""
    return f"amnn table version {TEXT_VERSION}: {x} x {w} -> {stored.output_bits} bits{remark}"


def with_stamp(contents: Found, text: str) -> Found:
    """Adds what the stamp in `text` says, if there is one."""
    match = _STAMP.search(text)
    if match is None:
        return contents
    check_version(int(match[1]), TEXT_VERSION)
    if match[2] is None:
        raise ValueError("the comment that starts with 'amnn table version' is damaged; remove it or save again")
    shape = 1 << int(match[3]), 1 << int(match[5])
    if contents.values.shape not in (shape, (shape[0] * shape[1],)):
        raise ValueError(f"its comment promises {shape[0]} x {shape[1]} values, but it holds {contents.values.shape}")
    signed = not match[2], not match[4]
    return replace(
        contents,
        values=contents.values.reshape(shape),
        signed=signed,
        output_bits=int(match[6]),
        is_own=True,
        is_for_table_scheme=_SCHEME_REMARK in text[match.end() :].partition("\n")[0],
    )


def _holds_data(row: Row) -> bool:
    """Cells such as (32) count too: such a row must be refused by name, not passed over as a title."""
    numbers = sum(is_number(cell) or _NUMBER_LIKE.fullmatch(cell) is not None for cell in row.cells)
    is_hexadecimal = all(map(_HEXADECIMAL.fullmatch, row.cells)) and any(map(str.isdigit, "".join(row.cells)))
    return numbers == len(row.cells) or is_hexadecimal or (numbers >= 3 and 2 * numbers > len(row.cells))


def _names_operands(row: Row) -> bool:
    roles = [role(cell) for cell in row.cells]
    return roles.count("activation") == roles.count("weight") == 1


def _body(rows: list[Row]) -> tuple[Row | None, list[Row]]:
    """Returns the heading of the data, and the data: equally long rows, between any title and any closing words."""
    data = [position for position, row in enumerate(rows) if _holds_data(row)]
    if not data:
        raise ValueError("found no rows of numbers")
    while data[-1] + 1 < len(rows) and all(map(_HEXADECIMAL.fullmatch, rows[data[-1] + 1].cells)):
        data.append(data[-1] + 1)  # such as "f f ff"
    width = Counter(len(rows[position].cells) for position in reversed(data)).most_common(1)[0][0]
    while len(rows[data[0]].cells) != width and len(rows[data[0]].cells) <= 2:
        data.pop(0)  # a year in a title, or the table's size
    first = data[0]
    last = data[-1]
    if width - 1 in SIDES and len(rows[first].cells) == width - 1:
        first += 1  # column labels under an empty corner
    for row in rows[first : last + 1]:
        if len(row.cells) != width:
            raise ValueError(f"line {row.line} has {len(row.cells)} values, but most lines have {width}")
    above = rows[max(first - 2, 0) : first]  # a row of units may stand under the names
    return next(
        (row for row in above[::-1] if 2 < width <= len(row.cells) and _names_operands(row)),
        above[-1] if above else None,
    ), rows[first : last + 1]


def _labels(cells: list[str]) -> np.ndarray | None:
    plain = [
        f"{float(cell.replace(',', '.')):g}" if is_number(cell) and "x" not in cell.lower() else cell for cell in cells
    ]
    matches = [_LABEL.fullmatch(cell) for cell in plain]
    return np.array([int(match[1]) for match in matches if match]) if all(matches) else None


def _in_label_order(values: np.ndarray, labels: np.ndarray | None, axis: int) -> tuple[np.ndarray, bool | None]:
    """Sorts by label. Negative labels show a signed operand; others may be mere positions."""
    if labels is None:
        return values, None
    side = values.shape[axis]
    first = int(labels.min())
    if first not in (0, 1, -side // 2) or not np.array_equal(np.sort(labels), first + np.arange(side)):
        raise ValueError(
            f"the {'column' if axis else 'row'} labels, which start {labels[:4].tolist()}, are not {side} "
            "consecutive codes; is a row missing, repeated or one too many?"
        )
    return values.take(labels.argsort(), axis), True if first < 0 else None


def _rows_are_weights(header: list[str], row_label: list[str], side: int) -> bool:
    """Returns whether labels such as w=3 and x=0, or the words in the corner, say that rows are weights."""
    corner = re.split(r"[\\/]", header[0]) if len(header) > side else []
    rows, columns = (
        role("".join(label)) or role("".join(part))
        for label, part in ((row_label, corner[:1]), (header[-1:], corner[1:]))
    )
    return rows != columns and (rows == "weight" or columns == "activation")


def _matrix(above: Row | None, rows: list[Row]) -> Found:
    width = len(rows[0].cells)
    side = width - 1 if width - 1 in SIDES else width
    row_labels = column_labels = None
    if len(rows) - 1 in SIDES and (column_labels := _labels(rows[0].cells[-side:])) is not None:
        above = rows[0]
        rows = rows[1:]
    elif above is not None and len(above.cells) in (side, width):
        column_labels = _labels(above.cells[-side:])
    if side not in SIDES or len(rows) not in SIDES:
        raise ValueError(
            f"lines {rows[0].line} to {rows[-1].line} hold {len(rows)} rows of {width} values, but a table for "
            f"operands of {MIN_BITS} to {MAX_BITS} bits has sides from {SIDES}; is the file cut short?"
        )
    if side != width:
        row_labels = _labels([row.cells[0] for row in rows])
    values = integers([Row(row.line, row.cells[-side:]) for row in rows])
    values, x_signed = _in_label_order(values, row_labels, 0)
    values, w_signed = _in_label_order(values, column_labels, 1)
    if _rows_are_weights(above.cells if above and column_labels is not None else [], rows[0].cells[:-side], side):
        return Found(values.T, (w_signed, x_signed))
    return Found(values, (x_signed, w_signed))


def parse(text: str, output: str | None) -> Found:
    check_operands(text)
    log = logged(text)
    if log:
        return by_pairs(log[1], log[0], operand_columns(*log) or (0, 1), output, repeats=True)
    above, rows = _body(split_rows(text))
    names = above.cells if above else []
    width = len(rows[0].cells)
    if len(rows) == 1 and len(names) == width and above and any(map(is_number, above.cells)):
        integers([above])  # a row of data that is not all numbers
    if len(rows) == 1 or width == 1:
        return Found(integers(rows).flatten())
    if (
        above
        and width == 3 < len(names) <= 8
        and _names_operands(above)
        and all(" " not in name and role(name) for name in names[:2])
    ):
        raise ValueError(f"line {above.line} names the columns {names}, but the rows have only {width} values")
    names = ["index", *names] if len(names) == width - 1 > 2 else names if len(names) == width else []
    if width > 2 and (operands := operand_columns(names, rows)):
        return by_pairs(rows, names, operands, output)
    return _matrix(above, rows)


def read(path: Path, hints: Hints) -> Found:
    text = limited_text(path)
    return with_stamp(parse(text, hints.output), text)


def write_csv(path: Path, stored: Stored, delimiter: str = ",") -> None:
    np.savetxt(path, stored.table.numpy(), fmt="%d", delimiter=delimiter, header=stamp(stored))
