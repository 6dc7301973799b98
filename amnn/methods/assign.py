"""This module holds `amnn.assign`, which chooses a multiplier for each layer within a budget."""

import copy
import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from torch import nn
from tqdm import tqdm

from amnn.hardware.cost.mapped_multipliers import is_rom, lane_area
from amnn.hardware.cost.models import ROM_REMARK
from amnn.methods.adapt import adapt_layers
from amnn.methods.report import report
from amnn.methods.screen import Metric, Trial, is_usable
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.families import exact
from amnn.running.batches import Forward

_RUINOUS = 1e9  # the damage of a multiplier that cannot be used


@dataclass(frozen=True)
class Assignment:
    layers: dict[str, str]  # the name of each layer's multiplier
    cost: float  # the mean over those layers' products
    damage: dict[str, dict[str, float]]  # by layer and multiplier: the loss that it adds there alone
    model: nn.Module  # a copy with these multipliers, calibrated and adapted
    roms: tuple[str, ...] = ()  # the multipliers that amnn had to cost as ROMs, since they are bare tables


def sensitivity(trial: Trial, multipliers: Mapping[str, BaseMultiplier], loss: Metric) -> dict[str, dict[str, float]]:
    """Returns the loss that each multiplier adds in each open layer, adapted, while the others are exact in 8 bits."""
    plain = exact(8, next(iter(multipliers.values())).signed)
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
    by the layers' `shares` of all products, fit. A last pass spends what that has left over.
    """
    layers = np.arange(len(damage))
    weighted = shares[:, None] * costs

    def changes(choice: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        present_costs = weighted[layers, choice]
        return (
            damage - damage[layers, choice][:, None],
            weighted - present_costs[:, None],
            budget + 1e-12 - present_costs.sum(),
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


def assign(
    model: nn.Module,
    multipliers: Mapping[str, BaseMultiplier],
    batches: Iterable[Any],
    loss: Metric,
    costs: Mapping[str, float] | None = None,
    budget: float | None = None,
    *,
    keep: str | Iterable[str] = (),
    method: str = "auto",
    percentile: float = 99.9,
    forward: Forward | None = None,
) -> Assignment:
    """Chooses a multiplier for each layer, for the least loss within a budget. The other arguments are `screen`'s.

    Args:
        loss: gets a model in eval mode and returns a number that is lower for a better one. Use validation data.
        costs: of one product, in any unit, by the multiplier's name. One without a cost is measured but not chosen.
            By default each costs its lane's area, in µm².
        budget: for the mean cost of a product, in the same unit.
    """
    if budget is None:
        raise TypeError("assign needs a budget for the mean cost of a product")
    roms: tuple[str, ...] = ()
    if costs is None:
        costs = {name: lane_area(multiplier) for name, multiplier in multipliers.items()}
        roms = tuple(name for name, multiplier in multipliers.items() if is_rom(multiplier))
    if roms:
        warnings.warn(f"each of {list(roms)} is {ROM_REMARK}; load its netlist for its real cost", stacklevel=2)
    names = [name for name in multipliers if name in costs and is_usable(multipliers[name], name)]
    prices = np.array([costs[name] for name in names], dtype=float)
    if not names or not np.isfinite(prices).all():
        raise ValueError(f"costs must hold a finite number for some of the usable multipliers {list(multipliers)[:5]}")
    if not budget >= prices.min():
        raise ValueError(f"the budget {budget:g} is below the cheapest multiplier, which costs {prices.min():.3g}")
    trial = Trial(model, batches, keep, method, percentile, forward)
    damage = sensitivity(trial, multipliers, loss)
    counted = report(trial.model, trial.inputs[0]).layers
    products = np.array([counted[layer].products if layer in counted else 0 for layer in trial.open])
    shares = products / products.sum()
    by_layer = [[damage[layer][name] for name in names] for layer in trial.open]
    choice = cheapest_damage(np.array(by_layer), prices, shares, budget)
    layers = {layer: names[position] for layer, position in zip(trial.open, choice, strict=True)}
    copies = {name: copy.deepcopy(multipliers[name]) for name in layers.values()}
    trial.use_adapted({layer: copies[name] for layer, name in layers.items()})
    return Assignment(layers, float(shares @ prices[choice]), damage, trial.model, roms)
