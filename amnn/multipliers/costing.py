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

from ..hardware import cells, gates_library, synthesis, verilog, yosys
from ..hardware import liberty as liberty_files
from ..hardware.flow import Circuit
from ..hardware.logic import Logic, from_words
from ..hardware.lowering import lowered
from ..ops.build import BuildError
from .base import BaseMultiplier
from .families import exact
from .formats.cells import text_of
from .formats.netlists import structure_of, verilog_of
from .formats.words import by_pattern, words_of
from .metrics import checked_weights
from .powers import key_of, read_powers

_MAX_LIBERTY_BYTES = 256 << 20

Liberty = str | PathLike[str] | Sequence[str | PathLike[str]] | None


@dataclass(frozen=True)
class Cost:
    """Every figure but `power` is an estimate, and is None where that figure of the user's replaces synthesis.

    `ratio` compares with the exact multiplier of the same widths: by power, or else area, or else transistors.
    A lane is one product's part of a dot product of 16 terms, adders included.
    """

    ratio: float
    transistors: int | None = None
    depth: int | None = None
    exact_transistors: int | None = None
    exact_depth: int | None = None
    area: float | None = None  # under Yosys' plain mapping, in the units of the user's library
    power: float | None = None  # the user's own figure
    baseline_ratio: float | None = None  # against one baseline for all widths: by power, or else by lane area
    area_um2: float | None = None
    delay_ps: float | None = None
    energy_fj: float | None = None  # for one product, glitches included
    luts: int | None = None  # of six inputs, on an FPGA
    lane_area_um2: float | None = None
    lane_delay_ps: float | None = None  # of the whole dot product
    lane_energy_fj: float | None = None

    def __str__(self) -> str:
        share = f"{100 * self.ratio:.1f}% of the exact multiplier's"
        if self.power is not None:
            return f"power {self.power:g} (your figure), {share}"
        parts = [f"estimated {self.transistors} transistors (exact: {self.exact_transistors})"]
        parts += [f"depth {self.depth} (exact: {self.exact_depth})"]
        parts += [] if self.area is None else [f"estimated area {self.area:g}"]
        lines = [", ".join([*parts, share])]
        if self.energy_fj is not None:
            alone = f"{self.area_um2:.3g} µm², {self.delay_ps:.0f} ps, {self.energy_fj:.3g} fJ a product"
            lane = f"{self.lane_area_um2:.3g} µm², {self.lane_delay_ps:.0f} ps, {self.lane_energy_fj:.3g} fJ a product"
            lines += [f"  alone: {alone}, or {self.luts} LUT6s"]
            lines += [f"  as a lane: {lane}, {self.baseline_ratio:.1%} of the baseline's area"]
        return "\n".join(lines)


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


def synthesized(
    multiplier: BaseMultiplier, liberty: Liberty, time_limit: float = yosys.TIME_LIMIT
) -> synthesis.Synthesized:
    design, texts = verilog_of(multiplier.stored(), verilog.module_name("design")), _liberty_texts(liberty)
    try:
        return synthesis.synthesize(design, texts, time_limit)
    except ValueError as error:
        name = multiplier.name or "the multiplier"
        raise ValueError(
            f"cannot synthesize {name}{''.join(f' with {p}' for p in liberty_paths(liberty))}: {error}"
        ) from error


def _in_real_units(
    found: Cost,
    multiplier: BaseMultiplier,
    baseline: BaseMultiplier,
    library: cells.Library,
    shares: np.ndarray,
    time_limit: float,
) -> Cost:
    if library.lacks:
        raise ValueError(f"the cell library gives no delay or energy, since {library.lacks}")
    gates_library.prepare()
    circuit = circuit_of(multiplier, library, time_limit)
    alone, lane = circuit.figures(shares)
    return replace(
        found,
        baseline_ratio=lane.area / max(circuit_of(baseline, library, time_limit).lane_area, 1e-9),
        area_um2=alone.area,
        delay_ps=alone.delay,
        energy_fj=alone.energy,
        luts=circuit.luts,
        lane_area_um2=lane.area,
        lane_delay_ps=lane.delay,
        lane_energy_fj=lane.energy,
    )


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
    own_exact, baseline = exact(multiplier.bits, multiplier.signed), baseline or exact()
    powers, key = {} if power is None else read_powers(Path(power)), key_of(multiplier.name or "")
    if power is not None and multiplier.name and key not in powers:
        warnings.warn(f"{power} has no row for {multiplier.name}, so its cost is an estimate", stacklevel=2)
    if multiplier.name and key in powers:
        is_exact = baseline.bits == multiplier.bits and not baseline.metrics().wce
        own_power, base_power = powers[key], powers.get(key_of(baseline.name or ("exact" if is_exact else "")))
        return Cost(
            own_power / powers["exact"], power=own_power, baseline_ratio=own_power / base_power if base_power else None
        )
    shares, library = pair_shares(multiplier, weights), library_of(liberty)
    own, base = (synthesized(each, liberty, time_limit) for each in (multiplier, own_exact))
    ratio = own.area / base.area if own.area is not None and base.area else own.transistors / max(base.transistors, 1)
    found = Cost(ratio, own.transistors, own.depth, base.transistors, base.depth, own.area)
    try:
        return _in_real_units(found, multiplier, baseline, library, shares, time_limit)
    except (ValueError, BuildError) as error:
        warnings.warn(f"{multiplier.label} has no cost in real units: {error}", stacklevel=2)
        return found
