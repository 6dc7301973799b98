"""This module reads and writes tables as memory holds them: by the inputs' bit patterns, the activation's on top.

tf-approximate's .bin, AdaPT's and TransAxx's C header, `$readmemh` hex and Xilinx .coe.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from amnn.circuits.verilog import without_comments
from amnn.multipliers.files.contents import Found, Hints, Stored
from amnn.multipliers.files.text import stamp, with_stamp
from amnn.multipliers.files.text_rows import Row, in_radix, integers, limited_text, radix_of

FROM_C = (
    "To get a table from a C model, compile it with `cc -shared -fPIC`, and pass its function from ctypes.CDLL to "
    "Multiplier.from_function"
)


def by_pattern(stored: Stored) -> np.ndarray:
    """Returns the table with signed operands in the order 0, 1, ..., -2, -1."""
    table = stored.table.numpy()
    shifts = [side // 2 if signed else 0 for side, signed in zip(table.shape, stored.signed, strict=True)]
    return np.roll(table, shifts, (0, 1))


def words_of(stored: Stored) -> np.ndarray:
    return by_pattern(stored) & ((1 << stored.output_bits) - 1)


def require_8_bits(stored: Stored, name: str) -> None:
    if stored.table.shape != (256, 256):
        raise ValueError(f"{name} holds only tables of 8 x 8 bits, not the shape {tuple(stored.table.shape)}")


def _found(values: np.ndarray, text: str) -> Found:
    contents = with_stamp(Found(values, by_bit_pattern=True, order_is_certain=True), text)
    if not values.size or values.min() < 0:
        return contents
    return replace(contents, word_bits=contents.output_bits or max(int(values.max()).bit_length(), 1))


def _tokens(text: str, first_line: int = 1) -> list[Row]:
    lines = enumerate(text.split("\n"), first_line)
    return [Row(number, cells) for number, line in lines if (cells := line.replace(",", " ").split())]


def read_bin(path: Path, hints: Hints) -> Found:
    data = path.read_bytes()
    if len(data) != 2 * 256 * 256:
        raise ValueError(
            f"expected 131072 bytes (65,536 little-endian 16-bit words), but the file ends at byte {len(data)}"
        )
    return Found(np.frombuffer(data, "<u2").reshape(256, 256), by_bit_pattern=True, word_bits=16)


def write_bin(path: Path, stored: Stored) -> None:
    require_8_bits(stored, "tf-approximate's .bin")
    if stored.signed:
        raise ValueError("tf-approximate's .bin holds only unsigned multipliers")
    path.write_bytes(stored.table.numpy().astype("<u2").tobytes())


def read_hex(path: Path, hints: Hints) -> Found:
    """Words of zeros and ones that are too long for hexadecimal are binary, as `$readmemb` takes them."""
    text = limited_text(path)
    values = list[int]()
    rows = _tokens(without_comments(text).replace("_", ""))
    words = [cell for row in rows for cell in row.cells if not cell.startswith("@")]
    is_binary = radix_of(words) == 2 and len(words[0]) > max(len(words).bit_length() // 2, 2 if len(words) < 64 else 4)
    for line, cells in rows:
        for cell in cells:
            if not cell.startswith("@"):
                values.append(in_radix(cell, 2 if is_binary else 16, line))
            elif in_radix(cell[1:], 16, line) != len(values):
                raise ValueError(
                    f"line {line}: the address {cell} leaves out or repeats words; expected @{len(values):x}"
                )
    return _found(np.array(values, dtype=np.int64), text)


def _hex_words(stored: Stored) -> list[str]:
    return [f"{word:0{-(-stored.output_bits // 4)}x}" for word in words_of(stored).flat]


def write_hex(path: Path, stored: Stored) -> None:
    path.write_text("\n".join([f"// {stamp(stored)}", *_hex_words(stored), ""]))


def read_coe(path: Path, hints: Hints) -> Found:
    text = limited_text(path)
    code = without_comments(text, r"(?m)^[ \t]*;[^A-Za-z\n]*[A-Za-z].*").lower()
    radix = re.search(r"memory_initialization_radix\s*=\s*(2|10|16)\s*;", code)
    vector = re.search(r"memory_initialization_vector\s*=([^;]*)", code)
    if radix is None or vector is None:
        raise ValueError("expected memory_initialization_radix (2, 10 or 16) and memory_initialization_vector")
    if vector.end() == len(code):
        raise ValueError(f"line {len(code.splitlines())}: the vector has no closing semicolon; is the file cut short?")
    rows = _tokens(vector[1], code.count("\n", 0, vector.start(1)) + 1)
    return _found(
        np.array([in_radix(cell, int(radix[1]), line) for line, cells in rows for cell in cells], dtype=np.int64), text
    )


def write_coe(path: Path, stored: Stored) -> None:
    header = f"; {stamp(stored)}\nmemory_initialization_radix=16;\nmemory_initialization_vector=\n"
    path.write_text(header + ",\n".join(_hex_words(stored)) + ";\n")


def _array(code: str, name: str | None) -> re.Match[str]:
    pattern = r"\[\s*(\d+)\s*\]\s*\[\s*(\d+)\s*\]\s*=\s*\{([^;]*)"
    arrays = {
        "".join(re.findall(r"(\w+)\s*$", code[max(m.start() - 100, 0) : m.start()])): m
        for m in re.finditer(pattern, code)
    }
    if not arrays:
        raise ValueError(f"found no C array such as lut[256][256] = {{{{...}}, ...}}. {FROM_C}")
    if name not in arrays and (name is not None or len(arrays) > 1):
        raise ValueError(f"it holds the arrays {list(arrays)[:8]}; name the multiplier's with output=")
    return arrays[name or next(iter(arrays))]


def read_header(path: Path, hints: Hints) -> Found:
    """Reads a C header. In AdaPT's convolutions the row is the weight, so the array is transposed."""
    text = limited_text(path)
    code = without_comments(text)
    array = _array(code, hints.output)
    rows = []
    line = code.count("\n", 0, array.start(3)) + 1
    position = 0
    for match in re.finditer(r"\{([^{}]*)\}", array[3]):
        line = line + array[3].count("\n", position, match.start())
        position = match.start()
        rows.append(Row(line, match[1].replace(",", " ").split()))
        if len(rows[-1].cells) != int(array[2]):
            raise ValueError(f"line {line}: row {len(rows)} has {len(rows[-1].cells)} values, not {array[2]}")
    if len(rows) != int(array[1]):
        raise ValueError(f"line {line}: the array ends after {len(rows)} of {array[1]} rows; is the file cut short?")
    return with_stamp(Found(integers(rows).T, by_bit_pattern=True, order_is_certain=True), text)


def write_header(path: Path, stored: Stored) -> None:
    require_8_bits(stored, "AdaPT's header")
    rows = ",\n".join("{" + ", ".join(map(str, row)) + "}" for row in by_pattern(stored).T.tolist())
    kind = "int16_t" if stored.signed else "uint16_t"
    path.write_text(f"// {stamp(stored)}\n#include <stdint.h>\n\nconst {kind} lut[256][256] = {{\n{rows}\n}};\n")
