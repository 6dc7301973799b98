"""This module does the work of `amnn.design` for a model whose operands' levels are learned."""

import copy
from collections.abc import Callable
from typing import cast

from torch import nn

from amnn.hardware.search.realizing import NoCircuit
from amnn.methods.hand_made import Survey
from amnn.methods.realize_tables import users_by_table
from amnn.methods.trainables import give_frozen
from amnn.methods.unit_costs import working_layers
from amnn.multipliers.learned_levels import LearnedLevels
from amnn.nn.approximate import approximate_layers
from amnn.running.batches import Feed

_LEVEL_SHARE = 0.5  # of the epochs
_TOLERANCES = 0.05, 0.1, 0.15, 0.25, 0.35, 0.5  # for the levels' rounding; the larger ones give smaller integers


def design_levels(
    model: nn.Module, survey: Survey, train: Callable[..., list[float]], example: Feed, limit: float, epochs: int
) -> tuple[nn.Module, float, list[float]]:
    """Learns the levels in place. Returns a copy that is retrained for their circuits, its cost and the losses."""
    level_epochs = max(1, round(_LEVEL_SHARE * epochs))
    level_losses = train(model, epochs=level_epochs)
    users = users_by_table(model, survey.open)

    def cost_of(candidate: nn.Module) -> float:
        return survey.costs.mean(working_layers(candidate, example, survey.open).values())

    tried = set()
    for tolerance in _TOLERANCES:
        circuits = [cast(LearnedLevels, learned).rounded(tolerance) for learned in users]
        levels = tuple(circuit.numbers for circuit in circuits)
        if levels in tried:
            continue
        tried.add(levels)
        result = copy.deepcopy(model)
        layers = approximate_layers(result)
        for circuit, names in zip(circuits, users.values(), strict=True):
            for name in names:
                give_frozen(layers[name], circuit)
        cost = cost_of(result)
        if cost <= limit:
            losses = train(result, epochs=max(epochs - level_epochs, 1))
            cost = cost_of(result)
            if cost <= limit:
                return result, cost, level_losses + losses
    raise NoCircuit(
        f"even as {circuits[0].extra_repr()}, the levels take {cost / survey.baseline:.3f} of exact 8x8's unit "
        f"{survey.costs.goal}, and the budget is {limit / survey.baseline:g}; raise it, or use fewer levels",
        circuits[0],
    )
