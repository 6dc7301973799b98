"""This module holds `amnn.design`, which learns a model's table, searches for its circuit, and retrains for that."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch import nn

from amnn.conversion.convert import convert
from amnn.hardware.cost.mapped_multipliers import Liberty
from amnn.hardware.cost.models import estimator_for
from amnn.hardware.search.budgets import Meter, unit_budget
from amnn.hardware.search.realizing import Effort, NoCircuit, check_positive
from amnn.hardware.search.rivals import Rival
from amnn.hardware.unit.array import Unit
from amnn.methods.calibration.calibrate import calibrate
from amnn.methods.design_levels import design_levels
from amnn.methods.hand_made import Survey
from amnn.methods.realize_tables import circuits_for, replace_tables, users_by_table
from amnn.methods.retraining import recipe
from amnn.methods.retraining.retrain import CALIBRATION_BATCHES, check_epochs, frozen_copy, repeatable, retrain
from amnn.methods.unit_costs import unit_costs, working_layers
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.families import exact, with_room_to_learn
from amnn.multipliers.learned import LearnedMultiplier
from amnn.multipliers.learned_levels import LearnedLevels
from amnn.multipliers.trainable import build_tables_once
from amnn.nn.approximate import ApproximateLayer, approximate_layers
from amnn.running.batches import Feed, Forward, each_feed

_TABLE_SHARE = 0.1  # of the epochs, and at least one
_ATTEMPTS = 3  # at a circuit whose energy is still within the budget after retraining
_MARGIN = 0.99  # of the budget, in an attempt after one that went over it


@dataclass(frozen=True)
class Design:
    """The circuits that a model now has, and what they cost in its layers that were open to the design."""

    circuits: dict[str, BaseMultiplier]  # by layer; layers that share a circuit hold the same object
    starts: dict[str, str]  # the name of the hand-made multiplier from which each layer began
    goal: str  # "energy" or "area"
    cost: float  # the unit's fJ for one product or µm² for one lane, as a mean over the products
    baseline: float  # the same with exact 8x8 multipliers
    losses: list[float]  # each epoch's mean

    @property
    def share(self) -> float:
        """The cost as a share of the baseline."""
        return self.cost / self.baseline


def _goal_and_share(energy: float | None, area: float | None) -> tuple[str, float]:
    given = {goal: share for goal, share in (("energy", energy), ("area", area)) if share is not None}
    if len(given) != 1:
        raise TypeError("design needs one budget: energy or area, as a share of exact 8x8's")
    ((goal, share),) = given.items()
    if not 0 < share <= 1:
        raise ValueError(f"{goal} is a share of exact 8x8's, such as 0.2, not {share!r}")
    return goal, share


def _is_converted(model: nn.Module) -> bool:
    return any(isinstance(module, ApproximateLayer) for module in model.modules())


def _check_layers(model: nn.Module, names: Iterable[str]) -> None:
    layers = approximate_layers(model)
    for name in names:
        layers[name].multiplier.require_plain("design, unless it is given learned levels in all layers,")
        quant = layers[name].asked_quant
        if quant.weight_scheme not in (None, "table") or quant.skip_zeros or layers[name].gradient != "ste":
            raise ValueError(f"design needs the table scheme in {name}; leave its quant and gradient as they are")


def _give_multipliers(model: nn.Module, multipliers: Mapping[str, BaseMultiplier]) -> None:
    if not _is_converted(model):
        convert(model, exact())
    layers = approximate_layers(model)
    for name, multiplier in multipliers.items():
        layers[name].multiplier = multiplier
    recipe.use_recipe_quantization(model, expects_other_tables=True)


def _begin_learning(model: nn.Module, starts: Mapping[str, Rival], feeds: Sequence[Feed]) -> list[BaseMultiplier]:
    """Gives the layers tables that learn from their starts, and returns the start of each of the distinct tables."""
    fixed = {rival: rival.multiplier() for rival in starts.values()}
    _give_multipliers(model, {name: fixed[rival] for name, rival in starts.items()})
    circuits = list(users_by_table(model, starts))
    replace_tables(model, starts, [LearnedMultiplier(with_room_to_learn(circuit)) for circuit in circuits])
    build_tables_once(model)
    calibrate(model, feeds)
    return circuits


def _hand_over(result: nn.Module, model: nn.Module, names: Iterable[str]) -> dict[str, BaseMultiplier]:
    """Makes the user's model what the working copy has become, and returns its circuits."""
    layers = approximate_layers(result)
    circuits = {name: layers[name].multiplier for name in names}
    _give_multipliers(model, circuits)
    model.load_state_dict(result.state_dict())
    return circuits


def design(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    energy: float | None = None,
    area: float | None = None,
    share: bool = True,
    keep: str | Iterable[str] = (),
    unit: Unit | None = None,
    liberty: Liberty = None,
    epochs: int = 10,
    effort: float = 1.0,
    seed: int = 0,
    teacher: nn.Module | None = None,
    forward: Forward | None = None,
    **recipe_options: Any,
) -> Design:
    """Designs a circuit for a model within a budget, and retrains the model for it, in place.

    The best hand-made multiplier within the budget sets the widths. A table is learned from it, a search turns that
    into gates, and the other epochs retrain the weights. On an error the model is unchanged.

    A model that was converted with learned levels learns those instead, and gets the circuit of the most faithful small
    integers within the budget.

    Args:
        model: a float model, or a converted one, whose layers and options are then used.
        batches: as for `retrain`, like `epochs`, `teacher`, `forward` and any other option of that function.
        energy: the budget for the unit's energy, as a share of what exact 8x8 multipliers take in the same layers.
        area: a budget for the unit's area instead.
        share: if false, each layer gets the one of a few circuits that suits its sensitivity.
        keep: patterns for layers that keep their multiplier, which in a float model is exact 8x8.
        unit: as for `amnn.multipliers.cost`, like `liberty`.
        effort: as for `amnn.multipliers.realize`, like `seed`.
    """
    goal, budget_share = _goal_and_share(energy, area)
    check_epochs(epochs)
    check_positive("effort", effort)
    costs = unit_costs(goal, estimator_for(unit, liberty))
    batches = repeatable(batches)
    working_copy = copy.deepcopy(model)
    if not _is_converted(model):
        convert(working_copy, exact())
    teacher = teacher or frozen_copy(working_copy)
    feeds = list(islice(each_feed(working_copy, batches, forward), CALIBRATION_BATCHES))

    def train(student: nn.Module, epochs: int) -> list[float]:
        return retrain(student, batches, epochs=epochs, teacher=teacher, forward=forward, **recipe_options)

    layers = approximate_layers(working_copy)
    if any(layer.quant.block for layer in layers.values()):
        raise ValueError("design takes no block scales, since no table can be learned with those")
    survey = Survey(working_copy, feeds, keep, costs)
    limit = budget_share * survey.baseline
    if all(isinstance(layers[name].multiplier, LearnedLevels) for name in survey.open):
        starts_by_layer = {name: layers[name].multiplier.label for name in survey.open}
        result, cost, losses = design_levels(working_copy, survey, train, feeds[0], limit, epochs)
        return Design(_hand_over(result, model, survey.open), starts_by_layer, goal, cost, survey.baseline, losses)
    _check_layers(working_copy, survey.open)
    starts = (
        dict.fromkeys(survey.open, survey.best_within(budget_share)) if share else survey.for_each_layer(budget_share)
    )

    start_circuits = _begin_learning(working_copy, starts, feeds)
    table_epochs = max(1, round(_TABLE_SHARE * epochs))
    table_losses = train(working_copy, epochs=table_epochs)

    budget = unit_budget(goal, limit)
    for attempt in range(_ATTEMPTS):
        meter = Meter(budget, costs.estimator)
        circuits = circuits_for(
            working_copy, starts, feeds[0], start_circuits, meter, Effort(effort, seed), survey.layers
        )
        result = copy.deepcopy(working_copy)
        replace_tables(result, starts, circuits)
        losses = train(result, epochs=max(epochs - table_epochs, 1))
        cost = costs.mean(working_layers(result, feeds[0], starts).values())
        if cost <= limit:
            names = {name: rival.name for name, rival in starts.items()}
            return Design(_hand_over(result, model, starts), names, goal, cost, survey.baseline, table_losses + losses)
        budget = replace(budget, limit=_MARGIN ** (attempt + 1) * budget.limit * limit / cost)
    raise NoCircuit(
        f"after retraining, the last of {_ATTEMPTS} circuits still takes {cost / survey.baseline:.3f} of exact 8x8's "
        f"unit {goal}, and the budget is {budget_share:g}; raise it a little",
        circuits[0],
    )
