"""This module turns a multiplier into a circuit of a library's cells, and remembers the result."""

import gzip
import zlib
from collections.abc import Sequence
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from amnn.circuits.logic import Logic, from_words
from amnn.circuits.lowering import lowered
from amnn.hardware.cost import cells
from amnn.hardware.cost import liberty as liberty_files
from amnn.hardware.cost.flow import Circuit
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.files.netlists import is_bare_table, structure_of, verilog_of
from amnn.multipliers.files.text_rows import text_of
from amnn.multipliers.files.words import by_pattern, words_of
from amnn.multipliers.metrics import checked_weights

_MAX_LIBERTY_BYTES = 256 << 20

Liberty = str | PathLike[str] | Sequence[str | PathLike[str]] | None


def liberty_paths(liberty: Liberty) -> list[Path]:
    return [Path(path) for path in ([liberty] if isinstance(liberty, str | PathLike) else liberty or ())]


def _liberty_texts(liberty: Liberty) -> tuple[str, ...]:
    texts = []
    for path in liberty_paths(liberty):
        try:
            with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
                data = b"" if path.stat().st_size > _MAX_LIBERTY_BYTES else file.read(_MAX_LIBERTY_BYTES + 1)
            if max(len(data), path.stat().st_size) > _MAX_LIBERTY_BYTES:
                raise ValueError(f"the limit for a cell library is {_MAX_LIBERTY_BYTES >> 20} MiB")
            texts.append(text_of(data))
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}: {error}") from error
    return tuple(texts)


def library_of(liberty: Liberty) -> cells.Library:
    texts = _liberty_texts(liberty)
    try:
        return liberty_files.read(texts) if texts else cells.default_library()
    except ValueError as error:
        raise ValueError(f"{', '.join(map(str, liberty_paths(liberty)))}: {error}") from error


@lru_cache(maxsize=64)
def _logic(design: str | bytes, output_bits: int, time_limit: float) -> Logic:
    return (
        lowered(design, time_limit)
        if isinstance(design, str)
        else from_words(np.frombuffer(design, np.int32), output_bits)
    )


class _ByCircuit(NamedTuple):
    """A multiplier as the key of a cache, under which equal circuits are equal."""

    identity: tuple[Any, ...]
    multiplier: BaseMultiplier

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: Any) -> bool:
        return self.identity == other.identity


@lru_cache(maxsize=64)
def _own_logic(key: _ByCircuit) -> Logic:
    return key.multiplier.logic()


def logic_of(multiplier: BaseMultiplier, time_limit: float) -> Logic:
    if not multiplier.is_plain:
        return _own_logic(_ByCircuit(multiplier.circuit_identity(), multiplier))
    stored = multiplier.stored()
    design = verilog_of(stored, "m_0") if structure_of(stored) else words_of(stored).astype(np.int32).tobytes()
    return _logic(design, stored.output_bits, time_limit)


_circuit = lru_cache(maxsize=32)(Circuit)


def circuit_of(multiplier: BaseMultiplier, library: cells.Library, time_limit: float) -> Circuit:
    return _circuit(logic_of(multiplier, time_limit), multiplier.is_product_signed, library, time_limit)


def pair_shares(multiplier: BaseMultiplier, weights: Any) -> np.ndarray:
    """Returns how often each pair occurs, by the operands' bit patterns."""
    if multiplier.numbers is not None:
        return checked_weights(weights, torch.Size(multiplier.table_format.shape)).numpy()
    stored = multiplier.stored()
    return by_pattern(stored._replace(table=checked_weights(weights, stored.table.shape)))


def is_rom(multiplier: BaseMultiplier) -> bool:
    """Returns whether the multiplier is a bare table, whose cost is that of a ROM."""
    return is_bare_table(multiplier.stored()) if multiplier.is_plain else multiplier._body is None
