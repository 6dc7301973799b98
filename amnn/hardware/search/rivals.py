"""This module holds the hand-made multipliers that another circuit has to beat, ranked without any training."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby, islice, product
from typing import Any, NamedTuple

from torch import Tensor

from amnn.hardware.search.hulls import lower_hull
from amnn.multipliers import families
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.tables import MAX_BITS, MIN_BITS
from amnn.quantization.column_use import column_noise
from amnn.quantization.config import QuantConfig, code_formats
from amnn.quantization.weights import typical_shares

FAMILIES = "exact", "truncated", "inverting", "shifter"

_TWO_BIT_NOISE = 0.09  # of clipped and rounded activations, as a share of their power
_NOISE_PER_BIT = 0.35
_ROUNDING_HARM = 3.2  # after retraining, the activations' noise harms this much more than the weights'
_LEAST_GAIN = 0.97  # a larger multiplier must have at most this share of a smaller one's noise
_NEAR_TIES = 3
_NEAR = 0.8, 1.25  # as multiples of a cost


class Rival(NamedTuple):
    """A member of a family."""

    family: str
    bits: tuple[int, int]
    columns: int = 0  # that `truncated` or `inverting` drops
    fraction_bits: int = 0  # that `shifter` keeps
    zero: bool = True  # whether `shifter` has that level
    step: int = 1  # between its shifts

    @property
    def name(self) -> str:
        """The name in results, such as "truncated 5x2-1", "shifter 4x3+1" or "shifter 4x2 no zero"."""
        dropped = f"-{self.columns}" if self.columns else ""
        kept = f"+{self.fraction_bits}" if self.fraction_bits else ""
        zero = "" if self.zero else " no zero"
        step = "" if self.step == 1 else f" step {self.step}"
        return f"{self.family} {self.bits[0]}x{self.bits[1]}{dropped}{kept}{zero}{step}"

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of the family's function."""
        changed = {
            name: getattr(self, name) for name, usual in self._field_defaults.items() if getattr(self, name) != usual
        }
        return {"bits": list(self.bits), **changed}

    @property
    def size(self) -> int:
        """A count of partial products and outputs, which orders like members roughly as their costs do."""
        x_bits, w_bits = self.bits
        if self.family == "shifter":
            return 4 * x_bits + w_bits
        rows = w_bits - 1 if self.family == "inverting" else w_bits
        partial_products = sum(i + j >= self.columns for i in range(x_bits) for j in range(rows))
        return partial_products + x_bits + rows - self.columns

    def multiplier(self) -> Multiplier:
        """Returns a new multiplier."""
        return getattr(families, self.family)(**self.options)


def _members() -> Iterator[Rival]:
    widths = range(MIN_BITS, MAX_BITS + 1)
    for bits in product(widths, widths):
        yield Rival("exact", bits)
        yield from (Rival("truncated", bits, columns) for columns in range(1, sum(bits) - 1))
        yield from (Rival("inverting", bits, columns) for columns in range(bits[0]))
        for fraction_bits, zero, step in product(range(MAX_BITS), (True, False), (1, 2)):
            yield Rival("shifter", bits, 0, fraction_bits, zero, step)


def named(name: str) -> Rival:
    """Returns the rival of this name, in which underscores may stand for spaces."""
    for rival in _members():
        if rival.name == name.replace("_", " "):
            return rival
    raise ValueError(f"{name!r} is no name such as exact_4x2, truncated_5x2-1, shifter_4x3+1 or shifter_4x2_no_zero")


def _noise(rival: Rival, shares: Tensor | None) -> float:
    """Returns the share of error in a layer's output, from the table and from the activations' rounding."""
    multiplier = rival.multiplier()
    if shares is None:
        shares = typical_shares(code_formats(QuantConfig(), multiplier.table_format)[0])
    rounding = _TWO_BIT_NOISE * _NOISE_PER_BIT ** (rival.bits[0] - 2)
    return column_noise(multiplier.table, multiplier.table_format, shares) + _ROUNDING_HARM * rounding


def _is_worth_a_look(rival: Rival) -> bool:
    x_bits, w_bits = rival.bits
    if rival.family == "shifter":
        has_one_shift = not rival.zero and w_bits == 2
        return rival.fraction_bits <= 1 and w_bits <= min(x_bits, 5) and (rival.step == 1 or has_one_shift)
    if rival.family == "inverting" and rival.columns >= w_bits - 1:  # that only wastes bits of the activation
        return False
    return w_bits <= x_bits and rival.columns < x_bits


def _kind(rival: Rival) -> tuple[str, bool, int, int]:
    return rival.family, rival.zero, rival.fraction_bits, rival.step


@cache
def _ladders() -> list[list[Rival]]:
    """Returns a list for each kind of rival, in which every member is larger and less noisy than the one before."""
    ladders = []
    members = sorted(filter(_is_worth_a_look, _members()), key=lambda rival: (_kind(rival), rival.size))
    for _, of_one_kind in groupby(members, _kind):
        ladder: list[Rival] = []
        least_noise = math.inf
        for rival in of_one_kind:
            with suppress(ValueError):  # some options do not go together
                noise = _noise(rival, None)
                if noise < _LEAST_GAIN * least_noise:
                    ladder.append(rival)
                    least_noise = noise
        ladders.append(ladder)
    return [ladder for ladder in ladders if ladder]


class Rivals:
    """All rivals under one measure of cost. Costs take time, so each is measured only once it is needed.

    `shares_for` says how often each activation occurs at a number of bits, or gives None for typical activations.
    """

    def __init__(self, measure: Callable[[Multiplier], float], shares_for: Callable[[int], Tensor | None]) -> None:
        self.noise: Callable[[Rival], float] = cache(lambda rival: _noise(rival, shares_for(rival.bits[0])))
        self.cost: Callable[[Rival], float] = cache(lambda rival: measure(rival.multiplier()))

    def _fitting_count(self, ladder: list[Rival], limit: float) -> int:
        """Returns how many members fit. It begins with the small ones, which are quick to measure."""
        end = 1
        while end < len(ladder) and self.cost(ladder[end - 1]) <= limit:
            end = min(2 * end, len(ladder))
        return bisect_right(ladder, limit, lo=end // 2, hi=end, key=self.cost)

    def within(self, limit: float, family: str | None = None, zero: bool | None = None) -> Iterator[Rival]:
        """Yields the rivals that cost no more than the limit, with the least noise first."""
        ladders = [
            ladder for ladder in _ladders() if family in (None, ladder[0].family) and zero in (None, ladder[0].zero)
        ]
        fitting = [rival for ladder in ladders for rival in ladder[: self._fitting_count(ladder, limit)]]
        return (rival for rival in sorted(fitting, key=self.noise) if self.cost(rival) <= limit)

    def best_within(self, limit: float) -> Rival | None:
        """Returns the cheapest of the rivals within the limit that have about the least noise."""
        ranked = list(islice(self.within(limit), _NEAR_TIES))
        ties = [rival for rival in ranked if _LEAST_GAIN * self.noise(rival) <= self.noise(ranked[0])]
        return min(ties, key=self.cost, default=None)

    def cheapest(self, family: str | None = None) -> Rival:
        """Returns the cheapest rival."""
        return min((ladder[0] for ladder in _ladders() if family in (None, ladder[0].family)), key=self.cost)

    def best_around(self, limit: float) -> list[Rival]:
        """Returns the rivals near this cost that no line between two others beats in noise, cheapest first."""
        near = []
        for ladder in _ladders():
            first = max(self._fitting_count(ladder, _NEAR[0] * limit) - 1, 0)
            near += ladder[first : self._fitting_count(ladder, _NEAR[1] * limit) + 1]
        best = lower_hull(near, lambda rival: (self.cost(rival), self.noise(rival)))
        first = max(bisect_right(best, _NEAR[0] * limit, key=self.cost) - 1, 0)
        return best[first : bisect_right(best, _NEAR[1] * limit, key=self.cost) + 1]

    def bracket(self, limit: float) -> list[Rival]:
        """Returns the ends of the line through the best rivals at this cost. Beyond all rivals there is only one."""
        best = self.best_around(limit)
        fitting = bisect_right(best, limit, key=self.cost)
        return best[max(fitting - 1, 0) : fitting + 1]
