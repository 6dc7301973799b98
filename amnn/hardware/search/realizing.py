"""This module holds `amnn.multipliers.realize`, which turns a table into a circuit within a budget."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from amnn.hardware.cost.mapped_multipliers import Liberty, library_of, pair_shares
from amnn.hardware.cost.models import estimator_for
from amnn.hardware.search.budgets import Budget, Meter
from amnn.hardware.search.circuit_search import CircuitSearch
from amnn.hardware.search.goals import FreeLevels, Goal
from amnn.hardware.unit.array import Unit
from amnn.hardware.unit.estimate import Estimator
from amnn.hardware.unit.operands import Operands, check_operands
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.files.netlists import checked_verilog
from amnn.multipliers.files.words import by_pattern
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.tables import operand_codes


class NoCircuit(ValueError):
    """The search found nothing within the budget. `closest` is the cheapest usable circuit that it saw, if any."""

    def __init__(self, message: str, closest: Multiplier | None = None) -> None:
        super().__init__(message)
        self.closest = closest


class Effort(NamedTuple):
    """How long a search runs, as `realize` describes its arguments."""

    factor: float = 1.0
    seed: int = 0
    time_limit: float = math.inf

    def halved(self) -> "Effort":
        """Returns the effort for each of two searches."""
        return Effort(self.factor / 2, self.seed, self.time_limit / 2)


def check_positive(name: str, value: float) -> None:
    """Raises a ValueError unless the argument is a finite number above 0."""
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}")


def _budget(area_um2: float | None, energy_fj: float | None, lane: bool, unit: Unit | None) -> Budget:
    if area_um2 is not None and energy_fj is None:
        if lane and unit is not None:
            raise ValueError("area_um2 is either a lane's or a unit's, so lane=True does not go with unit=")
        return Budget("lane_area_um2" if lane else "area_um2" if unit is None else "unit_area_um2", area_um2)
    if energy_fj is not None and area_um2 is None:
        if lane:
            raise ValueError("energy_fj is the unit's energy, so it does not go with lane=True")
        return Budget("unit_energy_fj", energy_fj)
    raise TypeError("realize needs one budget: energy_fj or area_um2")


def estimator_of(budget: Budget, unit: Unit | None, liberty: Liberty) -> Estimator:
    """Returns the estimator for a budget, or raises an error that says why its figure cannot be estimated."""
    estimator = estimator_for(unit, liberty) if budget.is_for_unit else Estimator(Unit(), library_of(liberty))
    if budget.goal == "energy":
        estimator.check_has_energy()
    return estimator


def _goal(multiplier: BaseMultiplier, weights: Any, free_columns: bool, free_levels: bool) -> Goal:
    stored = multiplier.stored()
    activations = by_pattern(stored._replace(table=operand_codes(multiplier.bits, multiplier.signed)[0]))[:, 0]
    if free_levels:
        return FreeLevels(by_pattern(stored), pair_shares(multiplier, weights), activations)
    return Goal(by_pattern(stored), pair_shares(multiplier, weights), activations, free_columns)


def circuit_within(
    multiplier: BaseMultiplier,
    meter: Meter,
    effort: Effort,
    start: BaseMultiplier | None = None,
    free_levels: bool = False,
) -> Multiplier:
    """Returns the checked circuit that a search finds within the meter's budget, or raises `NoCircuit`."""
    multiplier.require_plain("the gate search")
    budget = meter.budget
    if meter.chooses_columns:
        multiplier.check_columns()
    search = CircuitSearch(multiplier, _goal(multiplier, meter.weights, meter.chooses_columns, free_levels), meter)
    circuit, figure, is_finished = search.run(start or multiplier, *effort)
    if circuit is not None:
        checked_verilog(circuit.stored(), "circuit")
    if circuit is None or figure > budget.limit:
        seen = "" if circuit is None else f"; the cheapest that does takes {replace(budget, limit=figure)}"
        remedy = "the budget" if is_finished else "the budget or time_limit"
        message = f"found no circuit within {budget} that follows {multiplier.label}{seen}. Raise {remedy}"
        raise NoCircuit(message, circuit)
    if not is_finished:
        warnings.warn(
            f"the search ran out of its {effort.time_limit:g} s; this is the best circuit so far", stacklevel=3
        )
    return circuit


def realize(
    multiplier: BaseMultiplier,
    area_um2: float | None = None,
    *,
    energy_fj: float | None = None,
    unit: Unit | None = None,
    weights: Any = None,
    operands: Sequence[Operands] = (),
    lane: bool = False,
    free_columns: bool = False,
    free_levels: bool = False,
    start: BaseMultiplier | None = None,
    liberty: Liberty = None,
    seed: int = 0,
    effort: float = 1.0,
    time_limit: float = math.inf,
) -> Multiplier:
    """Searches for the circuit within a budget that is closest to the multiplier's table, in mean squared error.

    The result holds its netlist, which has been simulated on every pair of inputs. A seed gives one result, whatever
    the number of threads. If nothing meets the budget, the ValueError has the cheapest usable circuit as `closest`.

    Args:
        area_um2: a budget for the multiplier's own area. With `unit` it is for the unit's area instead, and with
            `lane` for the lane's.
        energy_fj: a budget for the unit's energy for one product.
        unit: as for `cost`, like `operands` and `liberty`.
        weights: how often each pair occurs, such as a layer's `pairs` from `amnn.report`.
        free_columns: the circuit is for the `table` scheme, so its scale, and its columns' order and constants, may
            differ.
        free_levels: the search also chooses the levels and how the weights are encoded, for the least noise in a
            layer's output. The table then only gives it the widths and its starts.
        start: a circuit of the same widths to begin from, in place of the multiplier's own.
        effort: scales the number of steps.
        time_limit: in seconds, for the annealing. When it is reached, the best circuit so far comes with a warning.
    """
    budget = _budget(area_um2, energy_fj, lane, unit)
    check_positive("energy_fj" if area_um2 is None else "area_um2", budget.limit)
    check_positive("effort", effort)
    if time_limit != math.inf:
        check_positive("time_limit", time_limit)
    if start is not None and (start.bits, start.signed) != (multiplier.bits, multiplier.signed):
        raise ValueError(f"start is {start.extra_repr()}, but the multiplier is {multiplier.extra_repr()}")
    check_operands(multiplier, operands)
    meter = Meter(budget, estimator_of(budget, unit, liberty), weights, operands, free_columns or free_levels)
    return circuit_within(multiplier, meter, Effort(effort, seed, time_limit), start, free_levels)
