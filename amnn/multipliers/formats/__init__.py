"""Multiplier files. A format is a reader that returns what it `Found` and a writer of what is `Stored`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from ...storage import replacing
from ..tables import BitsLike, SignedLike, checked_bits, checked_signed
from . import arrays, netlists, peers, text, words
from .inference import settle
from .records import MAX_FILE_BYTES, Found, Stored

__all__ = ["NAMED_WRITERS", "SUFFIXES", "Stored", "read", "read_gradients", "write"]

_FORMATS: dict[str, tuple[Callable[[Path], Found], Callable[[Path, Stored], None]]] = {
    ".npz": (arrays.read_npz, arrays.write_npz),
    ".npy": (arrays.read_npy, arrays.write_npy),
    ".csv": (text.read, text.write_csv),
    ".tsv": (text.read, partial(text.write_csv, delimiter="\t")),
    ".txt": (peers.read_txt, peers.write_matrix),
    ".bin": (words.read_bin, words.write_bin),
    ".h": (words.read_header, words.write_header),
    ".hex": (words.read_hex, words.write_hex),
    ".mem": (words.read_hex, words.write_hex),
    ".coe": (words.read_coe, words.write_coe),
}
_NETLISTS = ".v", ".sv", ".blif"
SUFFIXES = (*_FORMATS, *_NETLISTS)

# For .txt, which several tools use.
NAMED_WRITERS = {"approxtorch": peers.write_approxtorch, "tram": peers.write_tram, "appmult": peers.write_tram}


@contextmanager
def _naming(path: Path) -> Iterator[str]:
    """Yields the suffix, and puts the file's name before any error."""
    try:
        if path.suffix.lower() not in SUFFIXES:
            raise ValueError(f"unknown suffix {path.suffix!r}; the formats are {', '.join(SUFFIXES)}")
        yield path.suffix.lower()
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _check_size(path: Path) -> None:
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError("not a regular file")
    if size > MAX_FILE_BYTES:
        raise ValueError(f"the file has {size} bytes, and the limit for a multiplier is {MAX_FILE_BYTES >> 20} MiB")


def read(path: str | PathLike[str], signed: SignedLike | None, bits: BitsLike | None, transpose: bool) -> Stored:
    path = Path(path)
    signs, widths = None if signed is None else checked_signed(signed), None if bits is None else checked_bits(bits)
    with _naming(path) as suffix:
        _check_size(path)
        if suffix in _NETLISTS:
            found = netlists.read(path, (widths[1], widths[0]) if widths and transpose else widths)
        else:
            found = _FORMATS[suffix][0](path)
        return settle(found, signs, widths, transpose, str(path))


def read_gradients(path: str | PathLike[str]) -> list[np.ndarray]:
    """The two gradient tables of an AppMult file, in the order of its multiplier."""
    path = Path(path)
    with _naming(path):
        _check_size(path)
        found, tables = peers.read_gradients(path)
        if any(table.values.shape != found.values.shape for table in tables):
            raise ValueError("a gradient table is smaller than the multiplier's; is the file cut short?")
        signed = settle(found, None, None, False, str(path)).signed
    shifts = [side // 2 * (signed[i] and found.signed[i] is None) for i, side in enumerate(found.values.shape)]
    return [np.roll(table.values, shifts, (0, 1)) for table in tables]


def write(path: str | PathLike[str], stored: Stored, named: str | None = None) -> None:
    path = Path(path)
    with _naming(path) as suffix:
        if named is not None and (named not in NAMED_WRITERS or suffix != ".txt"):
            raise ValueError(f"format is {named!r}; it chooses among {', '.join(NAMED_WRITERS)} for the suffix .txt")
        if suffix == ".blif":
            raise ValueError("BLIF is only read; write .v for a circuit")
        with replacing(path) as temporary:
            if suffix in _NETLISTS:
                netlists.write(temporary, stored, path.stem)
            else:
                (NAMED_WRITERS[named] if named else _FORMATS[suffix][1])(temporary, stored)
