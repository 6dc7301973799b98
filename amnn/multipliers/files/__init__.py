"""This package reads and writes multiplier files. A reader returns what it `Found`, and a writer takes a `Stored`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from amnn.circuits.reading.netlist import NeedsGates
from amnn.multipliers.files import arrays, netlists, peers, text, words
from amnn.multipliers.files.contents import Found, Hints, Stored
from amnn.multipliers.files.inference import settle
from amnn.multipliers.files.text_rows import check_size
from amnn.multipliers.tables import BitsLike, SignedLike, checked_bits, checked_signed
from amnn.storage.files import read_arrays, replacing

__all__ = ["NAMED_WRITERS", "SUFFIXES", "Hints", "Stored", "read", "read_gradients", "read_named", "write"]

_FORMATS: dict[str, tuple[Callable[[Path, Hints], Found], Callable[[Path, Stored], None]]] = {
    ".npz": (arrays.read_npz, arrays.write_npz),
    ".npy": (arrays.read_npy, arrays.write_npy),
    ".csv": (text.read, text.write_csv),
    ".tsv": (text.read, partial(text.write_csv, delimiter="\t")),
    ".txt": (peers.read_txt, peers.write_matrix),
    ".log": (peers.read_txt, peers.write_matrix),
    ".bin": (words.read_bin, words.write_bin),
    ".h": (words.read_header, words.write_header),
    ".hex": (words.read_hex, words.write_hex),
    ".mem": (words.read_hex, words.write_hex),
    ".coe": (words.read_coe, words.write_coe),
}
NETLISTS = ".v", ".sv", ".blif"
SUFFIXES = (*_FORMATS, *NETLISTS)

_FROM_VHDL = (
    "Turn VHDL into Verilog with `ghdl --synth --out=verilog FILE -e TOP`, or print `a b product` from a test bench"
)
_LANGUAGES = {**dict.fromkeys([".vhd", ".vhdl"], _FROM_VHDL), **dict.fromkeys([".c", ".cc", ".cpp"], words.FROM_C)}
_MAX_ARCHIVE_BYTES = 1 << 30

# For .txt, which several tools use.
NAMED_WRITERS = {"approxtorch": peers.write_approxtorch, "tram": peers.write_tram, "appmult": peers.write_tram}


@contextmanager
def naming(path: Path) -> Iterator[str]:
    """Yields the suffix, and puts the file's name before any error."""
    try:
        advice = _LANGUAGES.get(path.suffix.lower())
        if advice:
            raise ValueError(f"amnn does not read this language. {advice}")
        if path.suffix.lower() not in SUFFIXES:
            raise ValueError(f"unknown suffix {path.suffix!r}; the formats are {', '.join(SUFFIXES)}")
        yield path.suffix.lower()
    except NeedsGates:
        raise
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def read(
    paths: Sequence[Path], signed: SignedLike | None, bits: BitsLike | None, transpose: bool, hints: Hints
) -> Stored:
    """Reads a multiplier. Only a netlist has more than one file."""
    signs = None if signed is None else checked_signed(signed)
    widths = None if bits is None else checked_bits(bits)
    with naming(paths[0]) as suffix:
        check_size(paths[0])
        if suffix in NETLISTS:
            contents = netlists.read(
                paths, hints._replace(bits=(widths[1], widths[0]) if widths and transpose else widths)
            )
        else:
            contents = read_table(paths, hints)
        return settle(contents, signs, widths, transpose, str(paths[0]))


def read_table(paths: Sequence[Path], hints: Hints) -> Found:
    """Returns the numbers in a file that is no netlist."""
    if len(paths) > 1 or hints.top or hints.parameters or hints.ties:
        raise ValueError("several files, top=, parameters= and ties= are only for Verilog")
    return _FORMATS[paths[0].suffix.lower()][0](paths[0], hints)


def read_named(path: Path) -> tuple[dict[str, Stored], list[str]] | None:
    """Returns the tables of an .npz that holds many, and why its other arrays are none. Any other file gives None."""
    with naming(path) as suffix:
        tables = read_arrays(path, _MAX_ARCHIVE_BYTES) if suffix == ".npz" else None
    if tables is None or "version" in tables:
        return None
    multipliers = {}
    reasons = []
    for name, table in tables.items():
        try:
            multipliers[name] = settle(Found(table), None, None, False, f"{path}, {name}")
        except ValueError as error:
            reasons.append(f"{path}, {name}: {error}")
    return multipliers, reasons


def read_gradients(path: str | PathLike[str]) -> list[np.ndarray]:
    """Returns the two gradient tables of an AppMult file, in the order of its multiplier."""
    path = Path(path)
    with naming(path):
        contents, tables = peers.read_gradients(path)
        if any(table.values.shape != contents.values.shape for table in tables):
            raise ValueError("a gradient table is smaller than the multiplier's; is the file cut short?")
        signed = settle(contents, None, None, False, str(path)).signed
    shifts = [side // 2 * (signed[i] and contents.signed[i] is None) for i, side in enumerate(contents.values.shape)]
    return [np.roll(table.values, shifts, (0, 1)) for table in tables]


def write(path: str | PathLike[str], stored: Stored, named: str | None = None) -> None:
    path = Path(path)
    with naming(path) as suffix:
        if named is not None and (named not in NAMED_WRITERS or suffix != ".txt"):
            raise ValueError(f"format is {named!r}; it chooses among {', '.join(NAMED_WRITERS)} for the suffix .txt")
        if suffix == ".blif":
            raise ValueError("BLIF is only read; write .v for a circuit")
        with replacing(path) as temporary:
            if suffix in NETLISTS:
                netlists.write(temporary, stored, path.stem)
            else:
                (NAMED_WRITERS[named] if named else _FORMATS[suffix][1])(temporary, stored)
