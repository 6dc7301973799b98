"""Multipliers that follow from a definition."""

import torch
from torch import Tensor

from .multiplier import Multiplier
from .tables import BitsLike, SignedLike, checked_bits, checked_signed


def exact(bits: BitsLike = 8, signed: SignedLike = False) -> Multiplier:
    """The true product."""
    return Multiplier.from_function(torch.mul, bits, signed)


def truncated(bits: BitsLike = 8, columns: int = 8, signed: SignedLike = False) -> Multiplier:
    """Drops the partial products x_i * w_j with i + j < `columns`. A sign bit has a negative weight."""
    widths, signs = checked_bits(bits), checked_signed(signed)
    if not isinstance(columns, int) or not 0 <= columns <= sum(widths):
        raise ValueError(f"columns must be an integer from 0 to {sum(widths)}, not {columns!r}")

    def term(code: Tensor, operand: int, bit: int) -> Tensor:
        value = code & (1 << bit)
        return -value if signs[operand] and bit == widths[operand] - 1 else value

    def product(x: Tensor, w: Tensor) -> Tensor:
        kept = [(i, j) for i in range(widths[0]) for j in range(widths[1]) if i + j >= columns]
        return sum((term(x, 0, i) * term(w, 1, j) for i, j in kept), torch.zeros_like(x))

    return Multiplier.from_function(product, widths, signs)
