"""This module holds `amnn.multipliers.realize`, which turns a table into a circuit within a budget."""

import copy
import math
import warnings
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from amnn.circuits import yosys
from amnn.circuits.adders import terms_of
from amnn.circuits.logic import Logic
from amnn.hardware.cost.mapped_multipliers import Liberty, circuit_of, library_of, logic_of, pair_shares
from amnn.hardware.cost.mapping import LARGE, Mapped, mappings
from amnn.hardware.search import starts
from amnn.hardware.search.annealing import Adders, Candidate, anneal
from amnn.hardware.search.goals import Goal
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.families import exact
from amnn.multipliers.files.netlists import checked_verilog
from amnn.multipliers.files.words import by_pattern
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.tables import MAX_OUTPUT_BITS, operand_codes

_STEPS, _PAIRS = 3e7, 256  # on a table of up to this size
_START_SIZES = 1.0, 1.5  # as multiples of the budget

_Builder = Callable[[], Logic]


class NoCircuit(ValueError):
    """The search found nothing within the budget."""


class _Search:
    def __init__(self, target: BaseMultiplier, goal: Goal, lane: bool, liberty: Liberty) -> None:
        self.target = target
        self.goal = goal
        self.lane = lane
        self.library = library_of(liberty)
        # Under free columns the output is an unsigned sum of any scale.
        self.width = (
            min(sum(target.bits), MAX_OUTPUT_BITS - bool(target.signed)) if goal.free_columns else target.output_bits
        )
        self.signed = bool(target.signed) and not goal.free_columns
        self.record = goal.record([value for _, value in terms_of(range(self.width), self.signed)])

    def table(self, logic: Logic) -> np.ndarray:
        words = logic.words().reshape(self.goal.target.shape)
        return words - (words >> (self.width - 1) << self.width) * self.signed

    def multiplier(self, logic: Logic) -> Multiplier:
        """Returns the circuit as a multiplier. Under free columns, output bits that never change are left out."""
        target = self.target
        outputs = logic.outputs
        if self.goal.free_columns:
            logic = copy.copy(logic)
            used = [i for i, bit in enumerate(outputs) if bit > 1] or [0]
            logic.outputs = [bit if bit > 1 else 0 for bit in outputs[used[0] : used[-1] + 1]]
            if target.signed:
                logic.outputs.append(0)
        halves = [
            side // 2 if signed else 0 for side, signed in zip(self.goal.target.shape, target.signed, strict=True)
        ]
        multiplier = Multiplier(
            np.roll(self.table(logic), halves, (0, 1)), target.signed, output_bits=len(logic.outputs)
        )
        multiplier._body = logic.body(target.bits[1])
        multiplier._origin = f"circuit for {target.label}"
        multiplier._is_for_table_scheme = self.goal.free_columns or target.needs_table_scheme
        return multiplier

    def area(self, multiplier: BaseMultiplier) -> float:
        """Returns the circuit's area as `cost` finds it."""
        circuit = circuit_of(multiplier, self.library, yosys.TIME_LIMIT)
        return circuit.lane_area if self.lane else circuit.alone.area

    def _mapped(self, logic: Logic) -> Mapped:
        return mappings(logic, self.library, yosys.TIME_LIMIT, restructure=False)[0]

    def _adders(self, logic: Logic) -> Adders:
        return Adders(self._mapped(logic))

    def own_budget(self, budget: float) -> float:
        """Returns the budget in the search's own areas, which the exact multiplier relates to the library's."""
        known = exact(tuple(min(bits, 4) for bits in self.target.bits))
        graph = self._adders(logic_of(known, yosys.TIME_LIMIT))
        return budget * graph.area(self.lane) / self.area(known)

    def _fitting(self, known: BaseMultiplier) -> Logic | None:
        """Returns the multiplier's netlist with this search's outputs, if it is one that can be searched."""
        logic = copy.copy(logic_of(known, yosys.TIME_LIMIT))
        if len(logic.gates()) > LARGE:
            return None
        if self.goal.free_columns:
            outputs = [*logic.outputs[:-1], logic.outputs[-1] ^ bool(known.signed)]
            logic.outputs = ([0] * self.width + outputs)[-self.width :]
        else:
            logic.outputs = (logic.outputs + [logic.outputs[-1] * self.signed] * self.width)[: self.width]
        return logic

    def starts(self, known: BaseMultiplier, budget: float) -> list[Adders]:
        """Returns the closest sum or shifter of each size, in both encodings of a weight, and the known netlist."""

        @cache
        def adders(build: _Builder) -> Adders:
            return self._adders(build())

        def largest(builders: list[_Builder], area: float) -> _Builder:
            return builders[
                bisect_left(builders, -area, hi=len(builders) - 1, key=lambda b: -adders(b).area(self.lane))
            ]

        kinds = product((starts.sums, starts.shifters), (False, True))
        series = [*filter(None, ([*kind(self.goal, inverting, self.width)] for kind, inverting in kinds))]
        chosen_starts = []
        for size in _START_SIZES if series else ():
            fitted = [largest(builders, size * budget) for builders in series]
            chosen_starts.append(adders(min(fitted, key=lambda build: self.goal.error(self.table(build())))))
        logic = self._fitting(known)
        if logic and ((own := self._adders(logic)).area(self.lane) <= 2 * budget or not chosen_starts):
            chosen_starts.insert(0, own)
        return chosen_starts

    def _encoded(self, candidate: Candidate) -> Logic:
        """Returns the circuit with a weight's bits stored inverted where, under free columns, that saves inverters."""
        inputs = self.goal.inputs
        flips = 0

        @cache
        def area(flips: int) -> float:
            return round(self._mapped(candidate.logic(inputs, flips)).area, 9)

        for bit in range(self.target.bits[1] * self.goal.free_columns):
            flips = min(flips, flips | 1 << bit, key=area)
        return candidate.logic(inputs, flips)

    def unchanged(self, start: Adders) -> Candidate:
        """Returns the starts as they are.

        The front may have dropped a start for a circuit that only the search's own areas find as small.
        """
        candidate = Candidate(0, start.area(self.lane), start.genes(), len(start.outputs))
        return candidate._replace(error=self.goal.error(self.table(candidate.logic(len(start.inputs)))))

    def within(self, candidates: list[Candidate], budget: float) -> tuple[Multiplier | None, float]:
        """Returns the best circuit that really fits the budget, and its area or else the least that was found."""
        ratio, smallest, tries = 0.0, math.inf, 0  # the least real area for the search's own
        useful = sorted(
            (circuit for circuit in candidates if circuit.error < self.goal.useless), key=lambda circuit: circuit.error
        )
        least = min((circuit.area for circuit in useful), default=0)
        for candidate in useful:
            if candidate.area * ratio > (1.04 - 0.01 * tries) * budget and candidate.area > least:
                continue
            multiplier = self.multiplier(self._encoded(candidate))
            area = self.area(multiplier)
            if area <= budget:
                return multiplier, area
            ratio = min(ratio or math.inf, area / candidate.area)
            smallest = min(smallest, area)
            tries = tries + 1
        return None, smallest


def realize(
    multiplier: BaseMultiplier,
    area_um2: float,
    *,
    weights: Any = None,
    lane: bool = False,
    free_columns: bool = False,
    start: BaseMultiplier | None = None,
    liberty: Liberty = None,
    seed: int = 0,
    effort: float = 1.0,
    time_limit: float = math.inf,
) -> Multiplier:
    """Searches for the circuit within `area_um2` that is closest to the multiplier's table, in mean squared error.

    The result holds its netlist, which has been simulated on every pair of inputs. A seed gives one result, whatever
    the number of threads.

    Args:
        weights: how often each pair occurs, such as a layer's `pairs` from `amnn.report`.
        lane: the budget is for `cost(...).lane_area_um2`, which includes the adders that the output bits need.
        free_columns: the circuit is for the `table` scheme, so its scale, and its columns' order and constants, may
            differ.
        start: a circuit of the same widths to begin from, in place of the multiplier's own.
        liberty: the cell library, as for `cost`.
        effort: scales the number of steps.
        time_limit: in seconds, for the annealing. When it is reached, the best circuit so far comes with a warning.
    """
    for name, value in (("area_um2", area_um2), ("effort", effort), ("time_limit", time_limit)):
        if not value > 0 or (name != "time_limit" and math.isinf(value)):
            raise ValueError(f"{name} must be a positive number, not {value!r}")
    if start is not None and (start.bits, start.signed) != (multiplier.bits, multiplier.signed):
        raise ValueError(f"start is {start.extra_repr()}, but the multiplier is {multiplier.extra_repr()}")
    if free_columns:
        multiplier.check_columns()
    stored = multiplier.stored()
    rows = by_pattern(stored._replace(table=operand_codes(multiplier.bits, multiplier.signed)[0]))[:, 0]
    goal = Goal(by_pattern(stored), pair_shares(multiplier, weights), rows, free_columns)
    search = _Search(multiplier, goal, lane, liberty)
    steps = math.ceil(
        effort * _STEPS * min(1, _PAIRS / goal.target.size) ** (0.65 if free_columns else 0.35) / (1 + free_columns)
    )
    budget = search.own_budget(area_um2)
    begins = search.starts(start or multiplier, budget)
    front, finished = anneal(search.record, begins, lane, budget, steps, seed, time_limit) if begins else ([], True)
    best_circuit, smallest = search.within([*front, *map(search.unchanged, begins)], area_um2)
    if best_circuit is not None:
        checked_verilog(best_circuit.stored(), "circuit")
        if not finished:
            warnings.warn(f"the search ran out of its {time_limit:g} s; this is the best circuit so far", stacklevel=2)
        return best_circuit
    seen = f"; the smallest that does takes {smallest:.3g} µm²" if smallest < math.inf else ""
    raise NoCircuit(
        f"found no circuit within {area_um2:g} µm²{' as a lane' * lane} that follows {multiplier.label}{seen}. "
        f"Raise area_um2{'' if finished else ' or time_limit'}"
    )
