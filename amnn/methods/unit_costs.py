"""This module measures what a model's layers cost in a unit, on their own operands."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import nn

from amnn.circuits import yosys
from amnn.hardware.unit.estimate import Estimator, check_goal
from amnn.hardware.unit.operands import Operands, with_chosen_columns
from amnn.methods.report import LayerReport, report
from amnn.multipliers.base import BaseMultiplier


def working_layers(
    model: nn.Module, example: Any, names: Collection[str], pairs: bool = False
) -> dict[str, LayerReport]:
    """Returns the reports of those of the named layers that multiply on this example."""
    layers = report(model, example, pairs=pairs).layers
    working = {name: layer for name, layer in layers.items() if name in names and layer.products}
    if not working:
        raise ValueError("none of the layers that are open to a choice multiplies anything on the first batch")
    return working


def calls_of(layers: Iterable[LayerReport]) -> list[Operands]:
    """Returns the operands of all calls of these layers."""
    return [call for layer in layers for call in layer.operands]


class UnitCosts(NamedTuple):
    """A measure of cost, which is the unit's energy for one product or its area for one lane."""

    goal: str
    estimator: Estimator

    def of_layer(self, layer: LayerReport) -> float:
        """Returns one layer's cost."""
        return self.estimator.figure(self.goal, layer.multiplier, layer.operands)

    def mean(self, layers: Collection[LayerReport]) -> float:
        """Returns the mean cost of the layers' products."""
        total = sum(self.of_layer(layer) * layer.products for layer in layers)
        return total / sum(layer.products for layer in layers)

    def in_place_of(self, layers: Collection[LayerReport], multiplier: BaseMultiplier) -> float:
        """Returns roughly what another multiplier would cost in these layers, without running the model with it."""
        return self.estimator.figure(self.goal, multiplier, with_chosen_columns(calls_of(layers), multiplier))

    def describe(self, figure: float) -> str:
        """Returns the figure with its unit of measurement."""
        return f"{figure:.3g} {'fJ' if self.goal == 'energy' else 'µm²'}"


def unit_costs(goal: str, estimator: Estimator) -> UnitCosts:
    """Returns the measure, or raises an error that says why the goal cannot be estimated."""
    check_goal(goal)
    yosys.require()
    if goal == "energy":
        estimator.check_has_energy()
    return UnitCosts(goal, estimator)
