"""This module holds the cost models, each of which says what a multiplier costs, and `amnn.multipliers.cost`."""

import warnings
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from amnn.circuits import yosys
from amnn.hardware import gates_library
from amnn.hardware.cost.mapped_multipliers import Liberty, circuit_of, is_rom, lane_area, library_of, pair_shares
from amnn.hardware.cost.powers import key_of, read_powers
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.families import exact
from amnn.native.build import BuildError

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
        if self.lane_area_um2 is None or self.area_um2 is None or self.baseline_ratio is None:
            return f"{self.ratio:.1%} of the cost of the exact multiplier of the same widths"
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


class CostModel:
    """A way to say what multipliers cost. A subclass defines `cost`."""

    def cost(self, multiplier: BaseMultiplier, baseline: BaseMultiplier, weights: Any) -> Cost:
        """Returns the multiplier's cost. `weights` says how often each pair of operands occurs, or is None."""
        raise NotImplementedError


@dataclass(frozen=True)
class MappedCells(CostModel):
    """This model maps the multiplier to a library's cells, alone and as a lane, and times and simulates those."""

    liberty: Liberty = None
    time_limit: float = yosys.TIME_LIMIT

    def cost(self, multiplier: BaseMultiplier, baseline: BaseMultiplier, weights: Any) -> Cost:
        shares = pair_shares(multiplier, weights)
        library = library_of(self.liberty)
        area = lane_area(multiplier, self.liberty, self.time_limit)
        exact_area = lane_area(exact(multiplier.bits, multiplier.signed), self.liberty, self.time_limit)
        baseline_area = lane_area(baseline, self.liberty, self.time_limit)
        circuit = circuit_of(multiplier, library, self.time_limit)
        areas = Cost(
            ratio=area / max(exact_area, 1e-9),
            baseline_ratio=area / max(baseline_area, 1e-9),
            is_rom=is_rom(multiplier),
            area_um2=circuit.alone.area,
            luts=circuit.luts,
            lane_area_um2=area,
        )
        try:
            if library.lacks:
                raise ValueError(f"the cell library gives none, since {library.lacks}")
            gates_library.prepare()
            alone, lane = circuit.figures(shares)
        except (ValueError, BuildError) as error:
            warnings.warn(f"{multiplier.label} has no delay and no energy: {error}", stacklevel=3)
            return areas
        return replace(
            areas, delay_ps=alone.delay, energy_fj=alone.energy, lane_delay_ps=lane.delay, lane_energy_fj=lane.energy
        )


@dataclass(frozen=True)
class GivenPower(CostModel):
    """This model reads the user's own figures from a file, and asks another model about multipliers without a row."""

    path: Path
    otherwise: CostModel

    def cost(self, multiplier: BaseMultiplier, baseline: BaseMultiplier, weights: Any) -> Cost:
        powers = read_powers(self.path)
        if multiplier.name is None:
            return self.otherwise.cost(multiplier, baseline, weights)
        power = powers.get(key_of(multiplier.name))
        if power is None:
            warnings.warn(f"{self.path} has no row for {multiplier.name}, so its cost is an estimate", stacklevel=3)
            return self.otherwise.cost(multiplier, baseline, weights)
        is_exact_of_same_widths = baseline.bits == multiplier.bits and not baseline.metrics().wce
        baseline_name = baseline.name or ("exact" if is_exact_of_same_widths else "")
        baseline_power = powers.get(key_of(baseline_name))
        return Cost(power / powers["exact"], power / baseline_power if baseline_power else None, power)


def cost(
    multiplier: BaseMultiplier,
    *,
    liberty: Liberty = None,
    power: str | PathLike[str] | None = None,
    time_limit: float = yosys.TIME_LIMIT,
    baseline: BaseMultiplier | None = None,
    weights: Any = None,
    model: CostModel | None = None,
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
        model: a `CostModel` of your own, in place of amnn's estimate.
    """
    if model is None:
        model = MappedCells(liberty, time_limit)
    elif liberty is not None:
        raise ValueError("liberty is for amnn's own cost model, so it does not go with model=")
    if power is not None:
        model = GivenPower(Path(power), otherwise=model)
    return model.cost(multiplier, baseline or exact(), weights)
