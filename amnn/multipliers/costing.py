"""What a multiplier costs in hardware."""

import csv
import math
import re
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from ..hardware import synthesis, verilog, yosys
from .base import BaseMultiplier
from .families import exact
from .formats.cells import read_text
from .formats.netlists import verilog_of

_MAX_LIBERTY_BYTES = 256 << 20


@dataclass(frozen=True)
class Cost:
    """`ratio` compares with the exact multiplier of the same widths: by power, or else area, or else transistors."""

    ratio: float
    transistors: int | None = None  # an estimate; None where the user's power figure replaces synthesis
    depth: int | None = None
    exact_transistors: int | None = None
    exact_depth: int | None = None
    area: float | None = None  # an estimate, in the units of the user's library
    power: float | None = None  # the user's own figure
    baseline_ratio: float | None = None  # like `ratio`, but against one baseline for all widths

    def __str__(self) -> str:
        share = f"{100 * self.ratio:.1f}% of the exact multiplier's"
        if self.power is not None:
            return f"power {self.power:g} (your figure), {share}"
        gates = f"estimated {self.transistors} transistors (exact: {self.exact_transistors})"
        gates += f", depth {self.depth} (exact: {self.exact_depth})"
        return f"{gates}, {share}" if self.area is None else f"{gates}, estimated area {self.area:g}, {share}"


def read_powers(path: Path, needs_exact: bool = True) -> dict[str, float]:
    """From the columns called name and power..., or else from the first two."""
    lines = [(number, line) for number, line in enumerate(read_text(path).splitlines(), 1) if not line.startswith("#")]
    delimiter = max(";\t,", key=lambda mark: sum(mark in line for _, line in lines))
    rows = [
        (number, [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]) for number, line in lines
    ]
    rows, columns = [row for row in rows if sum(map(bool, row[1])) > 1], [0, 1]
    for position, (_, cells) in enumerate(rows):
        if found := [
            i
            for i, cell in enumerate(cells)
            if cell.lower().startswith("power") and (i or "name" in map(str.lower, cells))
        ]:
            columns, rows = (
                [next((i for i, c in enumerate(cells) if c.lower() == "name"), 0), found[0]],
                rows[position + 1 :],
            )
            break
    powers: dict[str, float] = {}
    for number, cells in rows:
        name, value = ([*cells, *[""] * max(columns)][column] for column in columns)
        if not re.fullmatch(r"\d*[.,]?\d+([eE][-+]?\d+)?", value) or not math.isfinite(float(value.replace(",", "."))):
            raise ValueError(f"{path}: line {number}: expected a name and a power figure, found {value!r}")
        if name in powers:
            raise ValueError(f"{path}: line {number} repeats the name {name!r}")
        powers[name] = float(value.replace(",", "."))
    if needs_exact and not powers.get("exact"):
        raise ValueError(f"{path}: needs a row named exact, with the power of the exact multiplier, to compare with")
    return powers


def cost(
    multiplier: BaseMultiplier,
    *,
    liberty: str | PathLike[str] | None = None,
    power: str | PathLike[str] | None = None,
    time_limit: float = yosys.TIME_LIMIT,
    baseline: BaseMultiplier | None = None,
) -> Cost:
    """Synthesizes the multiplier's Verilog, and the exact multiplier's, under one fixed Yosys flow.

    Args:
        liberty: a cell library, in which both are also mapped for their area.
        power: a CSV of names and the user's own figures. A row named like the multiplier's file replaces the
            estimate, and is compared with the row named `exact`.
        baseline: what `baseline_ratio` compares with, by default exact 8x8. With `power` it needs a row of its own,
            unless it is the exact multiplier of the same widths.
    """
    own_exact, baseline = exact(multiplier.bits, multiplier.signed), baseline or exact()
    if power is not None and multiplier.name in (powers := read_powers(Path(power))):
        is_exact = baseline.bits == multiplier.bits and not baseline.metrics().wce
        own_power, base_power = powers[multiplier.name], powers.get(baseline.name or ("exact" if is_exact else ""))
        return Cost(
            own_power / powers["exact"], power=own_power, baseline_ratio=own_power / base_power if base_power else None
        )
    if liberty is not None and Path(liberty).stat().st_size > _MAX_LIBERTY_BYTES:
        raise ValueError(f"{liberty}: the limit for a cell library is {_MAX_LIBERTY_BYTES >> 20} MiB")
    cells = None if liberty is None else read_text(Path(liberty))
    designs = [verilog_of(m.stored(), verilog.module_name("design")) for m in (multiplier, own_exact, baseline)]
    try:
        own, base, common = (synthesis.synthesize(design, cells, time_limit) for design in designs)
    except ValueError as error:
        raise ValueError(
            f"cannot synthesize {multiplier.name or 'the multiplier'}{f' with {liberty}' * bool(liberty)}: {error}"
        ) from error

    def share(of: synthesis.Synthesized) -> float:
        return own.area / of.area if own.area is not None and of.area else own.transistors / max(of.transistors, 1)

    return Cost(share(base), own.transistors, own.depth, base.transistors, base.depth, own.area, None, share(common))
