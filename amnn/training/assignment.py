"""Chooses a multiplier for each layer under a cost budget."""

import numpy as np


def assign(damage: np.ndarray, costs: np.ndarray, shares: np.ndarray, budget: float) -> np.ndarray:
    """For each layer, the position of a multiplier. Damages [layer, multiplier] are taken to add up.

    Starting from the least damage, it makes the change with the least damage per cost saved until the costs, weighted
    by the layers' `shares` of all products, fit. A last pass spends what that has left over.
    """
    if costs.min() > budget:
        raise ValueError(f"screen.budget={budget:g} is below the cheapest multiplier, which costs {costs.min():.3g}")
    layers, weighted = np.arange(len(damage)), shares[:, None] * costs

    def changes(choice: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        own = weighted[layers, choice]
        return damage - damage[layers, choice][:, None], weighted - own[:, None], budget + 1e-12 - own.sum()

    choice = damage.argmin(1)
    while (found := changes(choice))[2] < 0:
        rates = np.where(found[1] < 0, found[0] / np.maximum(-found[1], 1e-300), np.inf)
        layer, position = np.unravel_index(rates.argmin(), rates.shape)
        choice[layer] = position
    while True:
        harm, extra, spare = changes(choice)
        gains = np.where(extra <= spare, harm, 0)
        if gains.min() >= 0:
            return choice
        layer, position = np.unravel_index(gains.argmin(), gains.shape)
        choice[layer] = position
