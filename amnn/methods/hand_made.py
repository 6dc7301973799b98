"""This module chooses hand-made multipliers for a model under a budget, as rivals and as the starts of a design."""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from amnn.hardware.search.rivals import Rival, Rivals
from amnn.hardware.unit.operands import row_shares, with_activation_bits, with_chosen_columns
from amnn.methods.adapt import distance_from_float
from amnn.methods.assign import cheapest_damage, sensitivity
from amnn.methods.screen import Trial
from amnn.methods.unit_costs import UnitCosts, calls_of
from amnn.multipliers.families import exact
from amnn.running.batches import Forward

_PROBES = 2  # the number of the noisiest candidates with which a layer's sensitivity is measured
_SPENT_SHARE = 0.98  # of a budget, since retraining moves the energy a little


class Survey:
    """A copy of a model on exact 8x8 multipliers. Its cost is the baseline, and its operands price other multipliers.

    The layers that match `keep` stay as they are, and are not counted.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        keep: str | Iterable[str],
        costs: UnitCosts,
        forward: Forward | None = None,
    ) -> None:
        self._trial = Trial(model, batches, keep, "auto", 99.9, forward)
        self._trial.use(dict.fromkeys(self._trial.open, exact()), fitted=False)
        self.layers = self._trial.open_layers()
        self._weights_by_probes: dict[tuple[Rival, ...], np.ndarray] = {}
        self.costs = costs
        self.rivals = Rivals(partial(costs.in_place_of, self.layers.values()), cache(self._row_shares))

    def _row_shares(self, bits: int) -> Tensor:
        return row_shares([with_activation_bits(call, bits) for call in calls_of(self.layers.values())])

    @property
    def open(self) -> list[str]:
        """The names of the layers whose multiplier is to be chosen."""
        return self._trial.open

    @cached_property
    def baseline(self) -> float:
        """The mean cost of a product in the open layers."""
        return self.costs.mean(self.layers.values())

    def best_within(self, share: float) -> Rival:
        """Returns the best rival within this share of the baseline, or raises a ValueError that names the least."""
        best = self.rivals.best_within(_SPENT_SHARE * share * self.baseline)
        if best is None:
            cheapest = self.rivals.cheapest()
            least = self.rivals.cost(cheapest)
            raise ValueError(
                f"nothing meets the budget {share:g}: the cheapest multiplier, {cheapest.name}, takes "
                f"{least / self.baseline:.3f} of exact 8x8's unit {self.costs.goal} ({self.costs.describe(least)}), "
                f"and needs a budget of {least / self.baseline / _SPENT_SHARE + 0.0005:.3f}"
            )
        return best

    def _layer_costs(self, rival: Rival) -> list[float]:
        multiplier = rival.multiplier()
        calls = iter(with_chosen_columns(calls_of(self.layers.values()), multiplier))
        by_layer = [[next(calls) for _ in layer.operands] for layer in self.layers.values()]
        return [self.costs.estimator.figure(self.costs.goal, multiplier, layer_calls) for layer_calls in by_layer]

    def _sensitivities(self, probes: Sequence[Rival]) -> np.ndarray:
        """Returns how far each layer's noise moves the model's outputs, without retraining."""
        key = tuple(probes)
        if key not in self._weights_by_probes:
            loss = distance_from_float(self._trial.model, self._trial.inputs)
            damage = sensitivity(self._trial, {rival.name: rival.multiplier() for rival in probes}, loss)
            self._weights_by_probes[key] = np.array([max(sum(damage[name].values()), 0) for name in self.layers])
        return self._weights_by_probes[key]

    def for_each_layer(self, share: float) -> dict[str, Rival]:
        """Returns a rival for each open layer, with a mean cost within this share of the baseline.

        After retraining, a layer's damage is close to its sensitivity before retraining times its multiplier's noise.
        """
        uniform = self.best_within(share)
        limit = _SPENT_SHARE * share * self.baseline
        candidates = self.rivals.best_around(limit)
        damage = np.outer(self._sensitivities(candidates[:_PROBES]), [self.rivals.noise(rival) for rival in candidates])
        prices = np.array([self._layer_costs(rival) for rival in candidates]).T
        products = np.array([layer.products for layer in self.layers.values()])
        shares = products / products.sum()
        choice = cheapest_damage(damage, prices, shares, max(limit, shares @ prices.min(1)))
        chosen = {name: candidates[position] for name, position in zip(self.layers, choice, strict=True)}
        return {name: chosen.get(name, uniform) for name in self.open}
