"""This module finds the line through the best of some choices that each have a cost and a loss."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Choice = TypeVar("Choice")


def lower_hull(choices: Iterable[Choice], point_of: Callable[[Choice], tuple[float, float]]) -> list[Choice]:
    """Returns the choices that neither a cheaper one nor a line between two others beats, cheapest first."""

    def slope(left: Choice, right: Choice) -> float:
        left_cost, left_loss = point_of(left)
        right_cost, right_loss = point_of(right)
        return (right_loss - left_loss) / (right_cost - left_cost)

    hull: list[Choice] = []
    for choice in sorted(choices, key=point_of):
        if hull and point_of(choice)[1] >= point_of(hull[-1])[1]:
            continue
        while len(hull) > 1 and slope(hull[-2], hull[-1]) >= slope(hull[-1], choice):
            hull.pop()
        hull.append(choice)
    return hull
