"""This module reads and writes files safely."""

import csv
import hashlib
import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

# What NumPy raises on a damaged file.
DAMAGED_ARRAY = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, TokenError, NotImplementedError, MemoryError)


def check_version(version: object, newest: int, subject: object = "the file") -> None:
    if version not in range(1, newest + 1):
        raise ValueError(f"{subject} has format version {version}, and this release reads up to {newest}; upgrade amnn")


def fingerprint(*values: Any) -> str:
    """Returns a short digest of arrays and plain values."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            digest.update(repr((value.dtype.name, value.shape)).encode())
            for part in np.array_split(np.atleast_1d(value), 16):  # a copy stays small
                digest.update(part.tobytes())
        else:
            digest.update(repr(value).encode())
    return digest.hexdigest()[:16]


def is_hidden(relative: Path) -> bool:
    """Returns whether an operating system, an archiver or an editor left it there."""
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in relative.parts)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path that becomes `path` once it is whole, so a failed write destroys nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}.partial{path.suffix.lower()}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, contents: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Writes a CSV file. Text that a spreadsheet would take for a formula gets an apostrophe in front."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    with replacing(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([map(cell, row) for row in (header, *rows)])


def read_arrays(path: Path, max_bytes: int | None = None) -> dict[str, np.ndarray]:
    """Returns the arrays of an .npz file. Nothing is unpickled."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                size = sum(member.file_size for member in archive.infolist())
            if max_bytes is not None and size > max_bytes:
                raise ValueError(f"it unpacks to {size} bytes, and the limit is {max_bytes}")
            file.seek(0)
            with np.load(file, allow_pickle=False) as arrays:
                return {name: np.asarray(arrays[name]) for name in arrays.files}
        except DAMAGED_ARRAY as error:
            raise ValueError(f"not a readable .npz file of plain arrays: {error}") from error
