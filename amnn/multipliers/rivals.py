"""The hand-made multipliers that a learned circuit has to beat, ranked without any training."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from ..hardware import yosys
from ..ops import columns
from ..quantization.config import QuantConfig, code_formats
from ..quantization.weights import typical_shares
from . import families
from .costing import Liberty, circuit_of, library_of
from .multiplier import Multiplier
from .tables import MAX_BITS, MIN_BITS

FAMILIES = "exact", "truncated", "inverting"

_ACTIVATION_WEIGHT = 5  # noise that depends on the activation harms this much more than the weights' rounding
_TWO_BIT_NOISE, _NOISE_PER_BIT = 0.09, 0.35  # of clipped and rounded activations, as shares of their power


class Rival(NamedTuple):
    family: str
    bits: tuple[int, int]
    columns: int = 0  # that `truncated` drops

    @property
    def name(self) -> str:
        return f"{self.family} {self.bits[0]}x{self.bits[1]}" + f"-{self.columns}" * bool(self.columns)

    @property
    def options(self) -> dict[str, Any]:
        return {"bits": list(self.bits), **({"columns": self.columns} if self.columns else {})}

    @property
    def partial_products(self) -> int:
        rows = self.bits[1] - (self.family == "inverting")
        return sum(i + j >= self.columns for i in range(self.bits[0]) for j in range(rows))

    def multiplier(self) -> Multiplier:
        return getattr(families, self.family)(**self.options)


def lane_area(multiplier: Multiplier, liberty: Liberty) -> float:
    return circuit_of(multiplier, library_of(liberty), yosys.TIME_LIMIT).lane_area


@cache
def noise(rival: Rival) -> float:
    """The share of error in a layer's output, for normal weights under the table scheme and typical activations."""
    multiplier = rival.multiplier()
    shares = typical_shares(code_formats(QuantConfig(), multiplier.table_format)[0])
    fitted = columns.fit(multiplier.table, multiplier.table_format, 0, shares)
    weights = torch.special.ndtri((torch.arange(128) + 0.5) / 128)[:, None, None]
    scales = torch.linspace(0.5, 4, 15)[:, None] / fitted.half.clamp(min=1e-3)
    errors = (
        (fitted.levels - fitted.centre) * scales - weights
    ).square() + _ACTIVATION_WEIGHT * fitted.noise * scales**2
    rounding = _TWO_BIT_NOISE * _NOISE_PER_BIT ** (rival.bits[0] - 2)
    return float(errors.amin(2).mean(0).min()) + _ACTIVATION_WEIGHT * rounding


def within(family: str, share: float, liberty: Liberty) -> Iterator[Rival]:
    """The family's members that take at most this share of exact 8x8's lane area, with the least noise first."""
    widths = [(x, w) for x in range(MIN_BITS, MAX_BITS + 1) for w in range(MIN_BITS, x + 1)]
    members = [Rival(family, b, c) for b in widths for c in (range(1, b[0]) if family == "truncated" else [0])]
    limit = share * lane_area(families.exact(), liberty)
    # No member is smaller than its share of the partial products.
    for rival in sorted((m for m in members if m.partial_products <= share * MAX_BITS**2), key=noise):
        if lane_area(rival.multiplier(), liberty) <= limit:
            yield rival
