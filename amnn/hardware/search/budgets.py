"""This module says what a search's budget limits, and how the search estimates that figure while it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from amnn.hardware.cost.mapped_multipliers import circuit_of
from amnn.hardware.search.goals import CHUNK, Goal, packed_inputs
from amnn.hardware.unit.clocks import unit_clocks
from amnn.hardware.unit.estimate import Estimator
from amnn.hardware.unit.operands import Operands, typical_operands, with_chosen_columns
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.metrics import checked_weights
from amnn.native import structs

_SAMPLED_CLOCKS = 1024
_GROUPS = 4  # of changes that the search simulates, unless each column has its own


class _Figure(NamedTuple):
    """A field of `Cost`. Its prices are those of the struct `Pricing`, in the search's own µm² or fJ."""

    words: str
    per_output: float = 0.0  # each output bit needs an adder in the sum, and widens the accumulator
    per_output_change: float = 0.0
    off_centre: float = 0.0


_FIGURES = {
    "area_um2": _Figure("µm²"),
    "lane_area_um2": _Figure("µm² as a lane", per_output=0.29),
    "unit_area_um2": _Figure("µm² in a unit", per_output=0.33, off_centre=0.2),
    "unit_energy_fj": _Figure("fJ in a unit", per_output=0.3, per_output_change=3.5, off_centre=0.5),
}


@dataclass(frozen=True)
class Budget:
    """A limit on one field of a circuit's `Cost`."""

    figure: str
    limit: float

    @property
    def is_for_unit(self) -> bool:
        """Whether the figure has a part that does not depend on the multiplier's gates."""
        return self.figure.startswith("unit")

    @property
    def goal(self) -> str:
        """The kind of the figure, which is "energy" or "area"."""
        return "energy" if self.figure == "unit_energy_fj" else "area"

    def __str__(self) -> str:
        return f"{self.limit:.4g} {_FIGURES[self.figure].words}"


def unit_budget(goal: str, limit: float) -> Budget:
    """Returns a limit on the unit's energy or area."""
    return Budget("unit_energy_fj" if goal == "energy" else "unit_area_um2", limit)


def _evenly(values: np.ndarray, count: int) -> np.ndarray:
    return values[((np.arange(count) + 0.5) * len(values) / count).astype(np.int64)]


@dataclass(frozen=True, eq=False)
class Meter:
    """The conditions under which a budget's figure is measured. They are those that `cost` takes."""

    budget: Budget
    estimator: Estimator
    weights: Any = None
    operands: Sequence[Operands] = ()
    chooses_columns: bool = False  # whether the operands' weights are drawn anew for each table

    def _calls(self, multiplier: BaseMultiplier) -> Sequence[Operands]:
        if not self.operands:
            return [typical_operands(multiplier, checked_weights(self.weights, multiplier.table.shape))]
        return with_chosen_columns(self.operands, multiplier) if self.chooses_columns else self.operands

    def measure(self, multiplier: BaseMultiplier) -> float:
        """Returns the multiplier's real figure."""
        if self.budget.is_for_unit:
            return self.estimator.figure(self.budget.goal, multiplier, self._calls(multiplier))
        circuit = circuit_of(multiplier, self.estimator.library, self.estimator.time_limit)
        return circuit.lane_area if self.budget.figure == "lane_area_um2" else circuit.alone.area

    def _changes(self, target: BaseMultiplier) -> np.ndarray:
        """Returns the bit patterns [change, 2] that the target's lanes go through, with like changes side by side."""
        calls = self.operands or self._calls(target)
        products = sum(call.products for call in calls)
        x_bits, w_bits = target.bits
        parts = []
        for call in calls:
            count = max(1, _SAMPLED_CLOCKS * call.products // products)
            clocks = unit_clocks(call._replace(adder=None), target, self.estimator.unit, count)
            patterns = clocks.x.astype(np.int64) % (1 << x_bits) << w_bits | clocks.w % (1 << w_bits)
            parts.append(patterns.transpose(0, 2, 1).reshape(-1, 2))
        changes = np.concatenate(parts)
        return changes[np.lexsort([changes[:, 0], changes[:, 0] ^ changes[:, 1]])]

    def _changes_by_column(self, target: BaseMultiplier) -> np.ndarray:
        """Returns [column, change, 2], with the same changes of the activation for each column."""
        w_bits = target.bits[1]
        activations = _evenly(self._changes(target), CHUNK) >> w_bits << w_bits
        columns = np.arange(1 << w_bits)[:, None, None].repeat(CHUNK, 1).repeat(2, 2)
        if not self.estimator.unit.holds_weights:
            columns[..., 0] = np.random.RandomState(0).randint(len(columns), size=CHUNK)
        return activations | columns

    def pricing(self, target: BaseMultiplier, goal: Goal) -> Any:
        """Returns the struct with which the native search estimates the figure. It keeps its array alive."""
        prices = _FIGURES[self.budget.figure]._asdict()
        del prices["words"]
        record = structs.Pricing(**prices)
        if self.budget.goal == "energy":
            if goal.free_levels:
                changes = self._changes_by_column(target)
            else:
                changes = _evenly(self._changes(target), _GROUPS * CHUNK).reshape(_GROUPS, CHUNK, 2)
            record.array = packed_inputs(changes.transpose(0, 2, 1), goal.inputs)
            record.changes = record.array.ctypes.data
            record.groups = len(changes)
        return record
