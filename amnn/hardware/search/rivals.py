"""This module holds the hand-made multipliers that a learned circuit has to beat, ranked without any training."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from amnn.hardware.cost.mapped_multipliers import Liberty, lane_area
from amnn.multipliers import families
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.tables import MAX_BITS, MIN_BITS
from amnn.quantization.column_use import ACTIVATION_WEIGHT, column_noise
from amnn.quantization.config import QuantConfig, code_formats
from amnn.quantization.weights import typical_shares

FAMILIES = "exact", "truncated", "inverting"

_TWO_BIT_NOISE, _NOISE_PER_BIT = 0.09, 0.35  # of clipped and rounded activations, as shares of their power


class Rival(NamedTuple):
    family: str
    bits: tuple[int, int]
    columns: int = 0  # that `truncated` drops

    @property
    def name(self) -> str:
        name = f"{self.family} {self.bits[0]}x{self.bits[1]}"
        return f"{name}-{self.columns}" if self.columns else name

    @property
    def options(self) -> dict[str, Any]:
        return {"bits": list(self.bits), **({"columns": self.columns} if self.columns else {})}

    @property
    def partial_products(self) -> int:
        rows = self.bits[1] - 1 if self.family == "inverting" else self.bits[1]
        return sum(i + j >= self.columns for i in range(self.bits[0]) for j in range(rows))

    def multiplier(self) -> Multiplier:
        return getattr(families, self.family)(**self.options)


@cache
def noise(rival: Rival) -> float:
    """Returns the share of error in a layer's output, for typical activations and their rounding."""
    multiplier = rival.multiplier()
    shares = typical_shares(code_formats(QuantConfig(), multiplier.table_format)[0])
    rounding = _TWO_BIT_NOISE * _NOISE_PER_BIT ** (rival.bits[0] - 2)
    return column_noise(multiplier.table, multiplier.table_format, shares) + ACTIVATION_WEIGHT * rounding


def within(family: str, share: float, liberty: Liberty) -> Iterator[Rival]:
    """Yields the family's members within this share of exact 8x8's lane area, with the least noise first."""
    widths = [(x, w) for x in range(MIN_BITS, MAX_BITS + 1) for w in range(MIN_BITS, x + 1)]
    members = [Rival(family, b, c) for b in widths for c in (range(1, b[0]) if family == "truncated" else [0])]
    limit = share * lane_area(families.exact(), liberty)
    # No member is smaller than its share of the partial products.
    for rival in sorted((m for m in members if m.partial_products <= share * MAX_BITS**2), key=noise):
        if lane_area(rival.multiplier(), liberty) <= limit:
            yield rival
