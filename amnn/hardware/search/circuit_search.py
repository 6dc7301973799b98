"""This module runs one search for a circuit: it picks the starts, anneals them, and measures the best results."""

import copy
import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from amnn.circuits.adders import terms_of
from amnn.circuits.logic import Logic
from amnn.hardware.cost.mapped_multipliers import logic_of
from amnn.hardware.cost.mapping import LARGE, Mapped, plain_mappings
from amnn.hardware.search import starts
from amnn.hardware.search.annealing import Adders, Candidate, anneal, estimated_cost
from amnn.hardware.search.budgets import Meter
from amnn.hardware.search.goals import Goal
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.families import exact
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.tables import MAX_OUTPUT_BITS
from amnn.native.structs import Search

NEAR_TIE = 1.03  # under the table scheme, a cheaper circuit wins if it has at most this many times the noise

_STEPS, _PAIRS = 3e7, 256  # on a table of up to this size
_MOST_TIES = 6  # that are measured
_START_SIZES = 1.0, 1.5  # as multiples of the budget
_LEAST_BUDGET = 0.05  # in the search's own estimate

_Builder = Callable[[], Logic]


class _Line(NamedTuple):
    """How the real figure follows from the search's own estimate."""

    fixed: float
    slope: float

    def estimate_for(self, figure: float) -> float:
        return max((figure - self.fixed) / self.slope, _LEAST_BUDGET)


class Outcome(NamedTuple):
    """The best circuit within the budget or, if there is none, the cheapest that follows the target at all."""

    circuit: Multiplier | None
    figure: float
    is_finished: bool  # false if the time ran out


class CircuitSearch:
    """One search for a circuit that follows `target`, by the error of `goal`, within the budget of `meter`."""

    def __init__(self, target: BaseMultiplier, goal: Goal, meter: Meter) -> None:
        self._target = target
        self._goal = goal
        self._meter = meter
        self._measured: dict[bytes, tuple[Multiplier, float]] = {}
        if goal.free_columns:  # the output is an unsigned sum of any scale
            self._width = min(sum(target.bits), MAX_OUTPUT_BITS - bool(target.signed))
            self._signed = False
        else:
            self._width = target.output_bits
            self._signed = bool(target.signed)
        bit_values = [value for _, value in terms_of(range(self._width), self._signed)]
        self._records = goal.record(bit_values), meter.pricing(target, goal)  # they keep the job's arrays alive
        self._job = Search(*self._records)

    def _table(self, logic: Logic) -> np.ndarray:
        words = logic.words().reshape(self._goal.target.shape)
        return words - (words >> (self._width - 1) << self._width) if self._signed else words

    def _multiplier(self, logic: Logic) -> Multiplier:
        """Returns the circuit as a multiplier. Under free columns, output bits that never change are left out."""
        target = self._target
        if self._goal.free_columns:
            logic = copy.copy(logic)
            used = [place for place, bit in enumerate(logic.outputs) if bit > 1] or [0]
            logic.outputs = [bit if bit > 1 else 0 for bit in logic.outputs[used[0] : used[-1] + 1]]
            if target.signed:
                logic.outputs.append(0)
        sides = zip(self._goal.target.shape, target.signed, strict=True)
        ascending = np.roll(self._table(logic), [side // 2 if signed else 0 for side, signed in sides], (0, 1))
        multiplier = Multiplier(ascending, target.signed, output_bits=len(logic.outputs))
        multiplier._body = logic.body(target.bits[1])
        multiplier._origin = f"circuit for {target.label}"
        multiplier._is_for_table_scheme = self._goal.free_columns or target.needs_table_scheme
        return multiplier

    def _mapped(self, *circuits: Logic) -> list[Mapped]:
        return plain_mappings(circuits, self._meter.estimator.library, self._meter.estimator.time_limit)

    def _adders(self, logic: Logic) -> Adders:
        return Adders(*self._mapped(logic))

    def _with_own_outputs(self, known: BaseMultiplier) -> Logic | None:
        """Returns the multiplier's netlist with this search's outputs, if it is one that can be searched."""
        logic = copy.copy(logic_of(known, self._meter.estimator.time_limit))
        if len(logic.gates()) > LARGE:
            return None
        if self._goal.free_columns:
            outputs = [*logic.outputs[:-1], logic.outputs[-1] ^ bool(known.signed)]
            logic.outputs = ([0] * self._width + outputs)[-self._width :]
        else:
            extension = logic.outputs[-1] if self._signed else 0
            logic.outputs = (logic.outputs + [extension] * self._width)[: self._width]
        return logic

    def _first_line(self) -> _Line:
        """Returns the line through the exact multiplier, and through a single gate or else the origin."""
        if not self._meter.budget.is_for_unit:
            small = exact(tuple(min(bits, 4) for bits in self._target.bits))
            adders = self._adders(logic_of(small, self._meter.estimator.time_limit))
            return _Line(0.0, self._meter.measure(small) / estimated_cost(Search(pricing=self._job.pricing), adders))
        one_gate = Logic(self._goal.inputs)
        one_gate.outputs = [0] * (self._width - 1) + [one_gate.both(one_gate.inputs[0], one_gate.inputs[-1])]
        exact_logic = self._with_own_outputs(exact(self._target.bits, self._target.signed))
        assert exact_logic is not None
        low, high = (self._meter.measure(self._multiplier(logic)) for logic in (one_gate, exact_logic))
        own_low, own_high = (estimated_cost(self._job, self._adders(logic)) for logic in (one_gate, exact_logic))
        slope = (high - low) / (own_high - own_low) if high > low and own_high > own_low else 1.0
        return _Line(low - slope * own_low, slope)

    def _starts(self, known: BaseMultiplier, budget: float) -> list[Adders]:
        """Returns the closest sum or shifter of each size, in both encodings of a weight, and the known netlist."""

        @cache
        def adders(build: _Builder) -> Adders:
            return self._adders(build())

        def largest(builders: list[_Builder], cost: float) -> _Builder:
            last = len(builders) - 1
            return builders[bisect_left(builders, -cost, hi=last, key=lambda b: -estimated_cost(self._job, adders(b)))]

        kinds = product((starts.sums, starts.shifters), (False, True))
        series = [*filter(None, ([*kind(self._goal, inverting, self._width)] for kind, inverting in kinds))]
        chosen = []
        for size in _START_SIZES if series else ():
            fitted = [largest(builders, size * budget) for builders in series]
            chosen.append(adders(min(fitted, key=lambda build: self._goal.error(self._table(build())))))
        logic = self._with_own_outputs(known)
        if logic is not None:
            known_adders = self._adders(logic)
            if not chosen or estimated_cost(self._job, known_adders) <= 2 * budget:
                chosen.insert(0, known_adders)
        return chosen

    def _as_candidate(self, start: Adders) -> Candidate:
        """Returns a start as it is. The front may have dropped it for a circuit that only seems as cheap."""
        candidate = Candidate(0, estimated_cost(self._job, start), start.genes(), len(start.outputs))
        return candidate._replace(error=self._goal.error(self._table(candidate.logic(len(start.inputs)))))

    def _encoded(self, candidate: Candidate) -> Logic:
        """Returns the circuit with a weight's bits stored inverted where, under free columns, that saves inverters."""
        inputs = self._goal.inputs
        flips = 0
        for bit in range(self._target.bits[1]) if self._goal.free_columns else ():
            plain, flipped = self._mapped(candidate.logic(inputs, flips), candidate.logic(inputs, flips | 1 << bit))
            if round(flipped.area, 9) < round(plain.area, 9):
                flips |= 1 << bit
        return candidate.logic(inputs, flips)

    def _measure(self, candidate: Candidate) -> tuple[Multiplier, float]:
        key = candidate.genes.tobytes()
        if key not in self._measured:
            multiplier = self._multiplier(self._encoded(candidate))
            self._measured[key] = multiplier, self._meter.measure(multiplier)
        return self._measured[key]

    def _is_useful(self, candidate: Candidate) -> bool:
        return candidate.error < self._goal.useless

    def _cheapest_like(self, best: Candidate, candidates: list[Candidate]) -> tuple[Multiplier, float]:
        """Returns the circuit that really costs the least, of those that are about as good as the best."""
        ties = [candidate for candidate in candidates if candidate.error <= NEAR_TIE * best.error]
        ties.sort(key=lambda candidate: candidate.cost)
        return min(map(self._measure, [best, *ties[:_MOST_TIES]]), key=lambda measured: measured[1])

    def _best_within(self, candidates: list[Candidate], line: _Line) -> tuple[Multiplier | None, float]:
        """Returns the best circuit that really fits the budget, or else the cheapest, with its figure."""
        limit = self._meter.budget.limit
        useful = sorted(filter(self._is_useful, candidates), key=lambda candidate: candidate.error)
        least_cost = min((candidate.cost for candidate in useful), default=0)
        slopes: list[float] = []
        cheapest: tuple[Multiplier | None, float] = None, math.inf
        for candidate in useful:
            hopeful_figure = candidate.cost * min(slopes, default=0.0)
            patience = 1.04 - 0.01 * len(slopes)
            if hopeful_figure > patience * (limit - line.fixed) and slopes and candidate.cost > least_cost:
                continue
            multiplier, figure = self._measure(candidate)
            if figure <= limit:
                return self._cheapest_like(candidate, useful) if self._goal.free_levels else (multiplier, figure)
            slopes.append((figure - line.fixed) / max(candidate.cost, _LEAST_BUDGET))
            if figure < cheapest[1]:
                cheapest = multiplier, figure
        return cheapest

    def run(self, known: BaseMultiplier, effort: float, seed: int, time_limit: float) -> Outcome:
        """Searches from the netlist of `known` and from built-in starts."""
        limit = self._meter.budget.limit
        line = self._first_line()

        def budget_after(front: list[Candidate]) -> float:
            """Moves the line through the best circuit so far, since a unit's figures are only roughly estimated."""
            nonlocal line
            fitting = [candidate for candidate in front if candidate.cost <= line.estimate_for(limit)]
            if self._meter.budget.is_for_unit and fitting and self._is_useful(fitting[0]):
                _, figure = self._measure(fitting[0])
                line = line._replace(fixed=figure - line.slope * fitting[0].cost)
            return line.estimate_for(limit)

        size = min(1, _PAIRS / self._goal.target.size)
        steps = effort * _STEPS * (size**0.65 / 2 if self._goal.free_columns else size**0.35)
        chosen_starts = self._starts(known, line.estimate_for(limit))
        if not chosen_starts:
            return Outcome(None, math.inf, True)
        front, is_finished = anneal(self._job, chosen_starts, budget_after, math.ceil(steps), seed, time_limit)
        return Outcome(*self._best_within([*front, *map(self._as_candidate, chosen_starts)], line), is_finished)
