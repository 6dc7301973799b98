"""This module reads and writes NumPy's files: .npz with a whole multiplier, and .npy with its table alone."""

from pathlib import Path
from typing import Any

import numpy as np

from amnn.circuits.verilog import is_plain_body
from amnn.multipliers.files.contents import MAX_FILE_BYTES, Found, Hints, Stored
from amnn.multipliers.tables import bits_of_shape, checked_signed
from amnn.storage.files import DAMAGED_ARRAY, check_version, read_arrays

NPZ_VERSION = 1
DESCRIBED_NPZ_VERSION = 2  # of the files in described.py


def _integers(arrays: dict[str, np.ndarray], name: str, count: int) -> list[int]:
    if name not in arrays or arrays[name].size != count or arrays[name].dtype.kind not in "biu":
        raise ValueError(f"the array {name!r} is missing or is not {count} integer(s)")
    return [int(value) for value in arrays[name].flat]


def read_npz(path: Path, hints: Hints) -> Found:
    arrays = read_arrays(path, MAX_FILE_BYTES)
    if "version" not in arrays:
        if hints.output not in arrays and (hints.output is not None or len(arrays) != 1):
            raise ValueError(
                f"expected a saved multiplier or a single array, found the arrays {list(arrays)[:8]}; output= names one"
            )
        return Found(arrays[hints.output or next(iter(arrays))])
    check_version(_integers(arrays, "version", 1)[0], DESCRIBED_NPZ_VERSION)
    if "table" not in arrays:
        raise ValueError("the array 'table' is missing")
    bits = tuple(_integers(arrays, "bits", 2))
    if bits != bits_of_shape(arrays["table"].shape):
        raise ValueError(f"it states {bits} bits, but its table has the shape {arrays['table'].shape}")
    signed = checked_signed([bool(value) for value in _integers(arrays, "signed", 2)])
    body = arrays.get("circuit")
    names = arrays.get("published_names", ())
    figures = arrays.get("published_figures", ())
    if body is not None and (body.dtype.kind != "U" or body.ndim or not is_plain_body(str(body))):
        raise ValueError("the array 'circuit' must be plain Verilog statements, without directives or system tasks")
    published = {str(name): float(figure) for name, figure in zip(np.ravel(names), np.ravel(figures), strict=True)}
    output_bits = _integers(arrays, "output_bits", 1)[0]
    return Found(
        arrays["table"],
        signed,
        output_bits,
        is_own=True,
        body=None if body is None else str(body),
        published=published,
        is_for_table_scheme="table_scheme" in arrays,
        fraction_bits=_integers(arrays, "fraction_bits", 1)[0] if "fraction_bits" in arrays else 0,
    )


def write_npz(path: Path, stored: Stored) -> None:
    known: dict[str, Any] = {"circuit": stored.body} if stored.body else {}
    if stored.is_for_table_scheme:
        known["table_scheme"] = True
    if stored.fraction_bits:
        known["fraction_bits"] = stored.fraction_bits
    if stored.published:
        known |= {"published_names": list(stored.published), "published_figures": list(stored.published.values())}
    np.savez_compressed(
        path,
        version=NPZ_VERSION,
        table=stored.table.numpy(),
        bits=bits_of_shape(stored.table.shape),
        signed=tuple(stored.signed),
        output_bits=stored.output_bits,
        **known,
    )


def read_npy(path: Path, hints: Hints) -> Found:
    with path.open("rb") as file:
        try:
            return Found(np.lib.format.read_array(file, allow_pickle=False))
        except DAMAGED_ARRAY as error:
            raise ValueError(f"not a readable .npy file of plain numbers: {error}") from error


def write_npy(path: Path, stored: Stored) -> None:
    np.save(path, stored.table.numpy())
