"""This module holds `amnn.Levels`, a format whose values are the user's own or are learned."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from amnn.quantization.numbers.base import MOST_SCALED_BITS, Numbers

_FEWEST_CODES = 4
_SHOWN_LEVELS = 16


@dataclass(frozen=True, init=False)
class Levels(Numbers):
    """A number format in which the code `i` is worth `levels[i]`, times the operand's scale.

    Args:
        levels: 2 to 256 finite numbers. Only their ratios matter, and they may come in any order.
        learned: whether training moves them. Their order, their signs and a level of 0 stay as they are.
        thresholds: whether each layer learns where its activations go from one level to the next. By default it does
            if the levels are learned. Otherwise a value takes the nearest level.
    """

    levels: tuple[float, ...]
    learned: bool
    thresholds_are_learned: bool

    def __init__(
        self,
        levels: Iterable[float],
        learned: bool = False,
        thresholds: bool | None = None,
        *,
        limit: float | None = None,
    ) -> None:
        values = _checked(levels)
        if learned and len(set(values)) < len(values):
            raise ValueError(f"levels that are learned must all differ, but they are {list(values)}")
        thresholds = learned if thresholds is None else thresholds
        vars(self).update(levels=values, learned=bool(learned), thresholds_are_learned=bool(thresholds), limit=limit)

    @property
    def name(self) -> str:
        shown = ", ".join(f"{level:.4g}" for level in self.levels[:_SHOWN_LEVELS])
        return f"levels({shown}{', ...' if len(self.levels) > _SHOWN_LEVELS else ''})"

    @property
    def has_thresholds(self) -> bool:
        return self.thresholds_are_learned

    @property
    def kind(self) -> str:
        return f"{len(set(self.levels))} levels{' with thresholds' if self.has_thresholds else ''}"

    def _all_values(self) -> np.ndarray:
        codes = max(_FEWEST_CODES, 1 << (len(self.levels) - 1).bit_length())
        return np.pad(self.levels, (0, codes - len(self.levels)), constant_values=np.nan)

    def up_to(self, limit: float) -> Numbers:
        return self if limit >= self.largest else Levels(self.levels, self.learned, self.has_thresholds, limit=limit)

    def description(self) -> Any:
        plain = {"levels": list(self.levels), "learned": self.learned, "thresholds": self.has_thresholds}
        return plain if self.limit is None else {**plain, "limit": self.limit}


def _checked(levels: Iterable[float]) -> tuple[float, ...]:
    """Returns the levels as float32 holds them."""
    try:
        given = [float(level) for level in levels]
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"levels are a list of numbers, not {levels!r:.60}") from error
    if not 2 <= len(given) <= 1 << MOST_SCALED_BITS:
        raise ValueError(f"a format has 2 to {1 << MOST_SCALED_BITS} levels, not {len(given)}")
    with np.errstate(over="ignore"):
        values = np.array(given, np.float32) + np.float32(0)
    if not np.isfinite(values).all():
        raise ValueError(f"levels must be finite in float32, but one is {given[np.isfinite(values).argmin()]}")
    if values.min() == values.max():
        raise ValueError(f"the levels are all equal to {values[0]:g}, so they cannot tell two values apart")
    return tuple(values.tolist())
