"""This module holds `amnn.assign`, which chooses a multiplier for each layer within a budget."""

import copy
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from tqdm import tqdm

from amnn.hardware.cost.mapped_multipliers import Liberty, is_rom
from amnn.hardware.cost.models import ROM_REMARK, estimator_for
from amnn.hardware.unit.array import Unit
from amnn.methods.adapt import adapt_layers
from amnn.methods.retraining.recipe import logits
from amnn.methods.screen import Metric, Trial, is_usable
from amnn.methods.unit_costs import UnitCosts, unit_costs
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.families import exact, exact_like
from amnn.running.batches import Forward
from amnn.running.modes import bypassed

_RUINOUS = 1e9  # the damage of a multiplier that cannot be used
_FEWEST_INPUTS = 64
_ROUNDING = 1e-12
_ATTEMPTS = 3
_MARGIN = 0.995  # of the budget, in an attempt after one that went over it


class UniformChoice(NamedTuple):
    """One multiplier in all layers."""

    name: str
    cost: float
    loss: float


@dataclass(frozen=True)
class Assignment:
    """A multiplier for each layer, and how that compares with one for all."""

    layers: dict[str, str]  # the name of each layer's multiplier
    cost: float  # the mean over those layers' products
    damage: dict[str, dict[str, float]]  # by layer and multiplier: the loss that it adds there alone
    model: nn.Module  # a copy with these multipliers, calibrated and adapted
    roms: tuple[str, ...]  # the multipliers that amnn had to cost as ROMs, since they are bare tables
    loss: float  # of that model
    best_uniform: UniformChoice  # the best multiplier for all layers within the same budget


class _Outcome(NamedTuple):
    layers: dict[str, str]
    layer_costs: np.ndarray
    cost: float
    loss: float


def sensitivity(trial: Trial, multipliers: Mapping[str, BaseMultiplier], loss: Metric) -> dict[str, dict[str, float]]:
    """Returns the loss that each multiplier adds in each open layer, adapted, while the others are exact."""
    first = next(iter(multipliers.values()))
    plain = exact(8, first.signed) if first.is_plain else exact_like(first)
    usable = {
        name: copy.deepcopy(multiplier) for name, multiplier in multipliers.items() if is_usable(multiplier, name)
    }
    trial.use(dict.fromkeys(trial.open, plain), fitted=True)
    base = trial.score(loss)
    damage = {layer: dict.fromkeys(multipliers, _RUINOUS) for layer in trial.open}
    for layer, name in tqdm(list(product(trial.open, usable)), desc="sensitivity", leave=False, disable=None):
        trial.use({layer: usable[name]}, fitted=True)
        adapt_layers(trial.model, [layer], trial.inputs)
        added = trial.score(loss) - base
        damage[layer][name] = added if math.isfinite(added) else _RUINOUS
        trial.use({layer: plain}, fitted=True)
    return damage


def cheapest_damage(damage: np.ndarray, costs: np.ndarray, shares: np.ndarray, budget: float) -> np.ndarray:
    """Returns the position of a multiplier for each layer. Damages [layer, multiplier] are taken to add up.

    Starting from the least damage, it makes the change with the least damage per cost saved until the costs, weighted
    by the layers' `shares` of all products, fit. A last pass spends what that has left over. `costs` are by
    multiplier, or by layer and multiplier.
    """
    layers = np.arange(len(damage))
    weighted = shares[:, None] * costs

    def changes(choice: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        present_costs = weighted[layers, choice]
        return (
            damage - damage[layers, choice][:, None],
            weighted - present_costs[:, None],
            budget + _ROUNDING - present_costs.sum(),
        )

    choice = damage.argmin(1)
    harm, extra, spare = changes(choice)
    while spare < 0:
        rates = np.where(extra < 0, harm / np.maximum(-extra, 1e-300), np.inf)
        layer, position = np.unravel_index(rates.argmin(), rates.shape)
        choice[layer] = position
        harm, extra, spare = changes(choice)
    while True:
        harm, extra, spare = changes(choice)
        gains = np.where(extra <= spare, harm, 0)
        if gains.min() >= 0:
            return choice
        layer, position = np.unravel_index(gains.argmin(), gains.shape)
        choice[layer] = position


def _check_enough_data(trial: Trial, loss: Metric) -> None:
    """Raises a ValueError if the loss runs the model on too few inputs to tell one layer's damage from chance."""
    counts = []

    def count(_: nn.Module, __: Any, output: Any) -> None:
        scores = logits(output)
        if isinstance(scores, Tensor) and scores.dim():
            counts.append(scores.shape[:-1].numel() if scores.dim() == 3 else len(scores))

    with trial.model.register_forward_hook(count), bypassed(trial.model):
        trial.score(loss)
    if counts:
        check_validation_size(sum(counts))


def check_validation_size(count: int) -> None:
    """Raises a ValueError if this many inputs are too few for an assignment."""
    if count < _FEWEST_INPUTS:
        raise ValueError(
            f"the loss is measured on {count} inputs or tokens, so the choice would be mostly chance; "
            f"an assignment needs at least {_FEWEST_INPUTS} for validation, and several hundred are better"
        )


class _Chooser:
    """Tries assignments in a trial. A cost is the user's own figure for a multiplier, or else a measured one."""

    def __init__(
        self,
        trial: Trial,
        multipliers: Mapping[str, BaseMultiplier],
        loss: Metric,
        costs: Mapping[str, float] | UnitCosts,
    ) -> None:
        self._trial = trial
        self._multipliers = multipliers
        self._loss = loss
        self._costs = costs
        trial.use(dict.fromkeys(trial.open, exact()), fitted=False)
        working = trial.open_layers()
        products = np.array([working[layer].products if layer in working else 0 for layer in trial.open])
        self.shares = products / products.sum()

    def use(self, layers: dict[str, str]) -> _Outcome:
        """Gives the trial's layers these multipliers, adapts it, and measures it."""
        copies = {name: copy.deepcopy(self._multipliers[name]) for name in layers.values()}
        self._trial.forget_corrections()
        self._trial.use_adapted({layer: copies[name] for layer, name in layers.items()})
        if isinstance(self._costs, UnitCosts):
            working = self._trial.open_layers()
            by_layer = [self._costs.of_layer(working[layer]) if layer in working else 0.0 for layer in layers]
        else:
            by_layer = [self._costs[name] for name in layers.values()]
        loss = self._trial.score(self._loss)
        return _Outcome(
            layers, np.array(by_layer), float(self.shares @ by_layer), loss if math.isfinite(loss) else _RUINOUS
        )

    def mixed(self, damage: np.ndarray, prices: np.ndarray, names: Sequence[str], budget: float) -> _Outcome | None:
        """Returns the assignment with the least damage. Where that alters the operands' energy, it tries again."""
        allowed = budget
        for _ in range(_ATTEMPTS):
            choice = cheapest_damage(damage, prices, self.shares, max(allowed, self.shares @ prices.min(1)))
            outcome = self.use(
                {layer: names[position] for layer, position in zip(self._trial.open, choice, strict=True)}
            )
            if outcome.cost <= budget + _ROUNDING:
                return outcome
            expected = self.shares @ prices[np.arange(len(prices)), choice]
            allowed = _MARGIN * expected * budget / outcome.cost
        return None


def _check_budget(budget: float, least_cost: float) -> None:
    if not budget + _ROUNDING >= least_cost:
        raise ValueError(f"the budget {budget:g} is below the cheapest multiplier, which costs {least_cost:.3g}")


def assign(
    model: nn.Module,
    multipliers: Mapping[str, BaseMultiplier],
    batches: Iterable[Any],
    loss: Metric,
    costs: Mapping[str, float] | None = None,
    budget: float | None = None,
    *,
    goal: str = "energy",
    unit: Unit | None = None,
    liberty: Liberty = None,
    keep: str | Iterable[str] = (),
    method: str = "auto",
    percentile: float = 99.9,
    forward: Forward | None = None,
) -> Assignment:
    """Chooses a multiplier for each layer, for the least loss within a budget. The other arguments are `screen`'s.

    If one multiplier for all layers is at least as good within the budget, that is the result.

    Args:
        loss: gets a model in eval mode and returns a number that is lower for a better one. Use validation data.
        costs: of one product, in any unit, by the multiplier's name. One without a cost is measured but not chosen.
        budget: for the mean cost of a product, in the same unit.
        goal: without `costs`, the cost is the unit's "energy" in fJ, on each layer's own operands, or its "area" in
            µm². `unit` and `liberty` are as for `amnn.multipliers.cost`.
    """
    if budget is None:
        raise TypeError("assign needs a budget for the mean cost of a product")
    names = [name for name in multipliers if (costs is None or name in costs) and is_usable(multipliers[name], name)]
    if not names or (costs is not None and not all(math.isfinite(costs[name]) for name in names)):
        raise ValueError(f"costs must hold a finite number for some of the usable multipliers {list(multipliers)[:5]}")
    _check_budget(budget, 0 if costs is None else min(costs[name] for name in names))
    measure = unit_costs(goal, estimator_for(unit, liberty)) if costs is None else costs
    roms = tuple(name for name in names if costs is None and is_rom(multipliers[name]))
    if roms:
        warnings.warn(f"each of {list(roms)} is {ROM_REMARK}; load its netlist for its real cost", stacklevel=2)
    trial = Trial(model, batches, keep, method, percentile, forward)
    _check_enough_data(trial, loss)
    chooser = _Chooser(trial, multipliers, loss, measure)

    worth_trying = [name for name in names if costs is None or costs[name] <= budget + _ROUNDING]
    uniform = {name: chooser.use(dict.fromkeys(trial.open, name)) for name in worth_trying}
    _check_budget(budget, min(outcome.cost for outcome in uniform.values()))
    affordable = [name for name, outcome in uniform.items() if outcome.cost <= budget + _ROUNDING]
    best_name = min(affordable, key=lambda name: uniform[name].loss)

    trial.forget_corrections()
    damage = sensitivity(trial, multipliers, loss)
    by_layer = np.array([[damage[layer][name] for name in names] for layer in trial.open])
    prices = [uniform[name].layer_costs if costs is None else np.full(len(by_layer), costs[name]) for name in names]
    chosen = chooser.mixed(by_layer, np.stack(prices, 1), names, budget)
    if chosen is None or chosen.loss >= uniform[best_name].loss:
        chosen = chooser.use(uniform[best_name].layers)
    best_uniform = UniformChoice(best_name, uniform[best_name].cost, uniform[best_name].loss)
    return Assignment(chosen.layers, chosen.cost, damage, trial.model, roms, chosen.loss, best_uniform)
