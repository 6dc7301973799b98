"""This module holds the cost models, each of which says what a multiplier costs, and `amnn.multipliers.cost`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from amnn.adders.adder import Adder
from amnn.adders.taps import chained_tap, check_adder
from amnn.circuits import yosys
from amnn.hardware.cost.flow import SIMULATED_PRODUCTS, stimulus
from amnn.hardware.cost.mapped_multipliers import Liberty, circuit_of, is_rom, library_of, pair_shares
from amnn.hardware.cost.powers import key_of, read_powers
from amnn.hardware.unit.array import Unit, checked_unit
from amnn.hardware.unit.estimate import Estimator
from amnn.hardware.unit.flip_flops import STAND_IN_REMARK
from amnn.hardware.unit.operands import Operands, check_operands, typical_operands
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.families import exact, exact_like
from amnn.multipliers.metrics import checked_weights
from amnn.native.build import BuildError

ROM_REMARK = "a bare table, costed as a ROM"


@dataclass(frozen=True)
class Cost:
    """What a multiplier costs. Every figure but `power` is an estimate, and is None where `power` replaces it.

    The unit's figures count all that a clocked array spends on one product, and are the ones to compare. A lane is
    only the multiplier with its part of an adder tree of 16 terms. Both ratios compare the units' areas, or else the
    user's figures of power. Delays and energies are None for a cell library that gives areas alone.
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
    unit_area_um2: float | None = None  # for one lane
    unit_energy_fj: float | None = None  # for one product
    clock_ps: float | None = None

    def __str__(self) -> str:
        if self.power is not None:
            return f"power {self.power:g} (your figure), {self.ratio:.1%} of the exact multiplier's"
        if self.unit_area_um2 is None or self.baseline_ratio is None:
            return f"{self.ratio:.1%} of the cost of the exact multiplier of the same widths"
        in_unit = f"{self.unit_area_um2:.3g} µm² a lane"
        lane = "" if self.lane_area_um2 is None else f"  as a lane: {self.lane_area_um2:.3g} µm²"
        alone = f"{self.area_um2:.3g} µm²"
        if self.energy_fj is not None:
            in_unit += f", a clock of {self.clock_ps:.0f} ps, {self.unit_energy_fj:.3g} fJ a product"
            alone += f", {self.delay_ps:.0f} ps, {self.energy_fj:.3g} fJ a product"
        if self.lane_energy_fj is not None:
            lane += f", {self.lane_delay_ps:.0f} ps, {self.lane_energy_fj:.3g} fJ a product"
        lines = (
            f"estimated unit area: {self.ratio:.1%} of the exact multiplier's of the same widths, "
            f"{self.baseline_ratio:.1%} of the baseline's{f' ({ROM_REMARK})' if self.is_rom else ''}",
            f"  in a unit: {in_unit}",
            lane,
            f"  alone: {alone}, or {self.luts} LUT6s",
        )
        return "\n".join(filter(None, lines))


class CostModel:
    """A way to say what multipliers cost. A subclass defines `cost`."""

    def cost(self, multiplier: BaseMultiplier, baseline: BaseMultiplier, weights: Any) -> Cost:
        """Returns the multiplier's cost. `weights` says how often each pair of operands occurs, or is None."""
        raise NotImplementedError


def estimator_for(unit: Unit | None = None, liberty: Liberty = None, time_limit: float = yosys.TIME_LIMIT) -> Estimator:
    """Returns the estimator for a user's options, and warns if the library has no flip-flop."""
    unit = checked_unit(unit)
    library = library_of(liberty)
    if library.flip_flop is None:
        warnings.warn(
            f"the cell library has no plain flip-flop, so the unit's figures count {STAND_IN_REMARK}; "
            "if the flip-flops are in a file of their own, pass that too",
            stacklevel=2,
        )
    return Estimator(unit, library, time_limit)


def _checked(weights: Any, multiplier: BaseMultiplier) -> Tensor | None:
    return None if weights is None else checked_weights(weights, multiplier.table.shape)


def _input_bits(multiplier: BaseMultiplier, weights: Any, calls: Sequence[Operands]) -> np.ndarray:
    """Returns the bits [step, input] of independent pairs: by the weights, or else from the operands of a call."""
    if multiplier.is_plain or weights is not None:
        return stimulus(pair_shares(multiplier, weights), SIMULATED_PRODUCTS)
    generator = np.random.RandomState(0)
    table_format = multiplier.table_format
    x = generator.choice(calls[0].x.ravel(), SIMULATED_PRODUCTS).astype(np.int64) + table_format.x_lowest
    w = generator.choice(calls[0].w.ravel(), SIMULATED_PRODUCTS).astype(np.int64) + table_format.w_lowest
    addend = generator.randint(2, size=(SIMULATED_PRODUCTS, multiplier.addend_bits))
    operands = (
        codes[:, None] >> np.arange(bits) & 1 for codes, bits in zip((w, x), multiplier.bits[::-1], strict=True)
    )
    return np.concatenate([*operands, addend], 1)


@dataclass(frozen=True, eq=False)
class MappedCells(CostModel):
    """This model maps the multiplier to a library's cells, alone, as a lane and in a unit, and simulates those."""

    estimator: Estimator
    operands: Sequence[Operands] = ()
    adder: Adder | None = None  # for typical operands; a layer's own come with its adder

    def _unit_area(self, multiplier: BaseMultiplier, calls: Sequence[Operands]) -> float:
        try:
            return self.estimator.area(multiplier, calls)
        except ValueError as error:
            raise ValueError(f"cannot map {multiplier.label} to cells: {error}") from error

    def _area_ratio(self, multiplier: BaseMultiplier, other: BaseMultiplier) -> float:
        """Returns the ratio of two units' areas, both for typical operands and for sums of the same length.

        The other unit has exact sums, and no block scales.
        """
        taps = max((call.shape.taps for call in self.operands), default=0)
        adder = self.operands[0].adder if self.operands else self.adder
        block = max((call.widths.block for call in self.operands), default=0)
        area = self._unit_area(multiplier, [typical_operands(multiplier, taps=taps, adder=adder, block=block)])
        return area / self._unit_area(other, [typical_operands(other, taps=taps)])

    def cost(self, multiplier: BaseMultiplier, baseline: BaseMultiplier, weights: Any) -> Cost:
        estimator = self.estimator
        calls = self.operands or [typical_operands(multiplier, _checked(weights, multiplier), adder=self.adder)]
        unit_area = self._unit_area(multiplier, calls)
        circuit = circuit_of(multiplier, estimator.library, estimator.time_limit)
        has_lane = chained_tap(multiplier, None) is None
        areas = Cost(
            ratio=self._area_ratio(multiplier, exact_like(multiplier)),
            baseline_ratio=self._area_ratio(multiplier, baseline),
            is_rom=is_rom(multiplier),
            area_um2=circuit.alone.area,
            luts=circuit.luts,
            lane_area_um2=circuit.lane_area if has_lane else None,
            unit_area_um2=unit_area,
        )
        try:
            estimator.check_has_energy()
        except (ValueError, BuildError) as error:
            warnings.warn(f"{multiplier.label} has no delay and no energy: {error}", stacklevel=3)
            return areas
        pairs = _input_bits(multiplier, weights, calls)
        alone, lane = circuit.figures(pairs) if has_lane else (circuit.figures_alone(pairs), None)
        return replace(
            areas,
            delay_ps=alone.delay,
            energy_fj=alone.energy,
            lane_delay_ps=lane and lane.delay,
            lane_energy_fj=lane and lane.energy,
            unit_energy_fj=sum(estimator.energies(multiplier, calls)),
            clock_ps=estimator.mapped(multiplier, calls).clock_period,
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
        is_exact_of_same_widths = baseline.bits == multiplier.bits and baseline.is_exact()
        baseline_name = baseline.name or ("exact" if is_exact_of_same_widths else "")
        baseline_power = powers.get(key_of(baseline_name))
        return Cost(power / powers["exact"], power / baseline_power if baseline_power else None, power)


def cost(
    multiplier: BaseMultiplier,
    *,
    unit: Unit | None = None,
    liberty: Liberty = None,
    power: str | PathLike[str] | None = None,
    time_limit: float = yosys.TIME_LIMIT,
    baseline: BaseMultiplier | None = None,
    weights: Any = None,
    operands: Sequence[Operands] = (),
    model: CostModel | None = None,
    adder: Adder | None = None,
) -> Cost:
    """Estimates the multiplier's area, delay and energy, in one flow for all circuits. docs/circuits.md describes it.

    Args:
        unit: the unit that the multiplier is part of, by default `amnn.Unit()`.
        liberty: a cell library, or a list of its files, which may be gzipped. By default the figures are ASAP7's.
        power: a CSV of names and the user's own figures. A row named like the multiplier's file replaces the
            estimate, and is compared with the row named `exact`.
        time_limit: in seconds, for each run of Yosys.
        baseline: what `baseline_ratio` compares with, by default exact 8x8. With `power` it needs a row of its own,
            unless it is the exact multiplier of the same widths.
        weights: how often each pair occurs, for the energy. By default all are equally likely.
        operands: a layer's `operands` from `amnn.report`, for the unit's widths and energy.
        model: a `CostModel` of your own, in place of amnn's estimate.
        adder: the unit's adder, which then takes one product in each clock. `operands` bring their layer's along.
    """
    if model is None:
        check_operands(multiplier, operands)
        check_adder(adder, multiplier, None)
        if adder is not None and any(call.adder != adder for call in operands):
            raise ValueError(f"the operands are those of a layer whose adder is not {adder}")
        model = MappedCells(estimator_for(unit, liberty, time_limit), operands, adder)
    elif liberty is not None or unit is not None or adder is not None:
        raise ValueError("adder, liberty and unit are for amnn's own cost model, so they do not go with model=")
    if power is not None:
        model = GivenPower(Path(power), otherwise=model)
    return model.cost(multiplier, baseline or exact(), weights)
