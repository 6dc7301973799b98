"""What a multiplier costs in hardware."""

import gzip
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..hardware import cells, gates_library, yosys
from ..hardware import liberty as liberty_files
from ..hardware.flow import Circuit
from ..hardware.logic import Logic, from_words
from ..hardware.lowering import lowered
from ..ops.build import BuildError
from .base import BaseMultiplier
from .families import exact
from .formats.cells import text_of
from .formats.netlists import is_bare_table, structure_of, verilog_of
from .formats.words import by_pattern, words_of
from .metrics import checked_weights
from .powers import key_of, read_powers

_MAX_LIBERTY_BYTES = 256 << 20

Liberty = str | PathLike[str] | Sequence[str | PathLike[str]] | None


ROM_REMARK = "a bare table, costed as a ROM"


@dataclass(frozen=True)
class Cost:
    """What a multiplier costs. Every figure but `power` is an estimate, and is None where `power` replaces it.

    A lane is one product's part of a dot product of 16 terms, adders included. Both ratios compare lanes' areas, or
    else the user's figures of power. Delays and energies are None for a cell library that gives areas alone.
    """

    ratio: float  # against the exact multiplier of the same widths
    baseline_ratio: float | None = None  # against one baseline for all widths
    power: float | None = None  # the user's own figure
    is_rom: bool = False  # whether its logic came from a bare table, and so may be far larger than its real circuit
    area_um2: float | None = None
    delay_ps: float | None = None
    energy_fj: float | None = None  # for one product, glitches included
    luts: int | None = None  # of six inputs, on an FPGA
    lane_area_um2: float | None = None
    lane_delay_ps: float | None = None  # of the whole dot product
    lane_energy_fj: float | None = None

    def __str__(self) -> str:
        if self.power is not None:
            return f"power {self.power:g} (your figure), {self.ratio:.1%} of the exact multiplier's"
        alone = f"{self.area_um2:.3g} µm²"
        lane = f"{self.lane_area_um2:.3g} µm²"
        if self.energy_fj is not None:
            alone += f", {self.delay_ps:.0f} ps, {self.energy_fj:.3g} fJ a product"
            lane += f", {self.lane_delay_ps:.0f} ps, {self.lane_energy_fj:.3g} fJ a product"
        return (
            f"estimated lane area: {self.ratio:.1%} of the exact multiplier's of the same widths, "
            f"{self.baseline_ratio:.1%} of the baseline's{f' ({ROM_REMARK})' if self.is_rom else ''}\n"
            f"  as a lane: {lane}\n"
            f"  alone: {alone}, or {self.luts} LUT6s"
        )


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


def logic_of(multiplier: BaseMultiplier, time_limit: float) -> Logic:
    stored = multiplier.stored()
    design = verilog_of(stored, "m_0") if structure_of(stored) else words_of(stored).astype(np.int32).tobytes()
    return _logic(design, stored.output_bits, time_limit)


_circuit = lru_cache(maxsize=32)(Circuit)


def circuit_of(multiplier: BaseMultiplier, library: cells.Library, time_limit: float) -> Circuit:
    return _circuit(logic_of(multiplier, time_limit), bool(multiplier.signed), library, time_limit)


def pair_shares(multiplier: BaseMultiplier, weights: Any) -> np.ndarray:
    """By the operands' bit patterns."""
    stored = multiplier.stored()
    return by_pattern(stored._replace(table=checked_weights(weights, stored.table.shape)))


def lane_area(multiplier: BaseMultiplier, liberty: Liberty = None, time_limit: float = yosys.TIME_LIMIT) -> float:
    """Returns `cost(multiplier).lane_area_um2`, without the work for the other figures."""
    library = library_of(liberty)
    try:
        return circuit_of(multiplier, library, time_limit).lane_area
    except ValueError as error:
        raise ValueError(f"cannot map {multiplier.label} to cells: {error}") from error


def is_rom(multiplier: BaseMultiplier) -> bool:
    """Whether the multiplier is a bare table, whose cost is that of a ROM."""
    return is_bare_table(multiplier.stored())


def _users_figure(multiplier: BaseMultiplier, baseline: BaseMultiplier, path: Path) -> Cost | None:
    """Returns the cost by the multiplier's row in a file of power figures, if it has one."""
    powers = read_powers(path)
    if multiplier.name is None:
        return None
    power = powers.get(key_of(multiplier.name))
    if power is None:
        warnings.warn(f"{path} has no row for {multiplier.name}, so its cost is an estimate", stacklevel=3)
        return None
    is_own_exact = baseline.bits == multiplier.bits and not baseline.metrics().wce
    baseline_power = powers.get(key_of(baseline.name or ("exact" if is_own_exact else "")))
    return Cost(power / powers["exact"], power / baseline_power if baseline_power else None, power)


def cost(
    multiplier: BaseMultiplier,
    *,
    liberty: Liberty = None,
    power: str | PathLike[str] | None = None,
    time_limit: float = yosys.TIME_LIMIT,
    baseline: BaseMultiplier | None = None,
    weights: Any = None,
) -> Cost:
    """Estimates the multiplier's area, delay and energy, in one flow for all circuits. docs/circuits.md describes it.

    Args:
        liberty: a cell library, or a list of its files, which may be gzipped. By default the figures are ASAP7's.
        power: a CSV of names and the user's own figures. A row named like the multiplier's file replaces the
            estimate, and is compared with the row named `exact`.
        time_limit: in seconds, for each run of Yosys.
        baseline: what `baseline_ratio` compares with, by default exact 8x8. With `power` it needs a row of its own,
            unless it is the exact multiplier of the same widths.
        weights: how often each pair occurs, for the energy. By default all are equally likely.
    """
    baseline = baseline or exact()
    if power is not None and (given := _users_figure(multiplier, baseline, Path(power))) is not None:
        return given
    shares = pair_shares(multiplier, weights)
    library = library_of(liberty)
    own_area, exact_area, baseline_area = (
        lane_area(circuit, liberty, time_limit)
        for circuit in (multiplier, exact(multiplier.bits, multiplier.signed), baseline)
    )
    circuit = circuit_of(multiplier, library, time_limit)
    areas = Cost(
        ratio=own_area / max(exact_area, 1e-9),
        baseline_ratio=own_area / max(baseline_area, 1e-9),
        is_rom=is_rom(multiplier),
        area_um2=circuit.alone.area,
        luts=circuit.luts,
        lane_area_um2=own_area,
    )
    try:
        if library.lacks:
            raise ValueError(f"the cell library gives none, since {library.lacks}")
        gates_library.prepare()
        alone, lane = circuit.figures(shares)
    except (ValueError, BuildError) as error:
        warnings.warn(f"{multiplier.label} has no delay and no energy: {error}", stacklevel=2)
        return areas
    return replace(
        areas, delay_ps=alone.delay, energy_fj=alone.energy, lane_delay_ps=lane.delay, lane_energy_fj=lane.energy
    )
