"""Multiplier files. A format is a reader that returns what it `Found` and a writer of what is `Stored`."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from ...storage import replacing
from ..tables import BitsLike, SignedLike, checked_bits, checked_signed
from . import arrays, text
from .inference import settle
from .records import MAX_FILE_BYTES, Found, Stored

__all__ = ["FORMATS", "Stored", "read", "write"]


class Format(NamedTuple):
    read: Callable[[Path], Found]
    write: Callable[[Path, Stored], None]


FORMATS = {
    ".npz": Format(arrays.read_npz, arrays.write_npz),
    ".npy": Format(arrays.read_npy, arrays.write_npy),
    ".csv": Format(text.read, text.write_csv),
}


def _format_of(path: Path) -> Format:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"unknown suffix {path.suffix!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]


def read(path: str | PathLike[str], signed: SignedLike | None, bits: BitsLike | None, transpose: bool) -> Stored:
    path = Path(path)
    signs, widths = None if signed is None else checked_signed(signed), None if bits is None else checked_bits(bits)
    try:
        reader, size = _format_of(path).read, path.stat().st_size
        if not path.is_file():
            raise ValueError("not a regular file")
        if size > MAX_FILE_BYTES:
            raise ValueError(f"the file has {size} bytes, and the limit for a multiplier is {MAX_FILE_BYTES >> 20} MiB")
        return settle(reader(path), signs, widths, transpose, str(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def write(path: str | PathLike[str], stored: Stored) -> None:
    path = Path(path)
    try:
        writer = _format_of(path).write
        with replacing(path) as temporary:
            writer(temporary, stored)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
