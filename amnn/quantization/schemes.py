"""This module holds the schemes, which turn an operand's values into codes and say what the codes are worth.

Each is one subclass of `Scheme`, and a `QuantConfig` asks for it by its name. The classes here are the specification
of csrc/numerics.h. Any other scheme runs on the plain reference.
"""

from typing import ClassVar

import torch
from torch import Tensor

from amnn.kernels.settings import SCHEMES, CodeFormat, Grid


class Scheme:
    """The rule that gives one operand its codes. A subclass sets `name`, defines `fit`, and may define `positions`."""

    name: ClassVar[str]
    zero_is_exact: ClassVar[bool] = True  # whether one code is worth exactly 0.0

    def __init_subclass__(cls) -> None:
        """Registers the scheme under its name. A later class of that name replaces the user's earlier one."""
        names = [scheme.name for scheme in SCHEMES]
        if cls.name not in names:
            SCHEMES.append(cls())
        elif type(SCHEMES[names.index(cls.name)]).__module__ == __name__:
            raise TypeError(f"{cls.__name__} needs a name of its own, since {cls.name!r} is one of amnn's schemes")
        else:
            SCHEMES[names.index(cls.name)] = cls()

    @property
    def has_kernels(self) -> bool:
        """Whether the native kernels know this scheme."""
        return type(self).__module__ == __name__

    def fit(self, low: Tensor, high: Tensor, codes: CodeFormat) -> Grid:
        """Returns the grids that cover the ranges from `low` to `high`. A grid turns codes back into values."""
        raise NotImplementedError

    def positions(self, values: Tensor, grid: Grid, codes: CodeFormat) -> Tensor:
        """Returns the index that each value rounds to. One that lies outside the table is then clipped."""
        return (values / grid.scale).round() + grid.zero


def _scale(span: Tensor, steps: int) -> Tensor:
    scale = span / torch.full_like(span, steps)  # a GPU would multiply by the reciprocal of a Python number
    return scale.where(scale != 0, 1)


def grid_through_zero(scale: Tensor, zero: Tensor, codes: CodeFormat) -> Grid:
    """Returns the grid with this scale on which the index `zero` is worth exactly 0.0."""
    zero = zero.clamp(0, codes.highest - codes.lowest)
    shift = scale * (zero + codes.lowest)
    return Grid(scale, zero, -shift, shift - shift)


class Affine(Scheme):
    """The codes are spread evenly over the range, which is first widened to hold 0.0."""

    name = "affine"

    def fit(self, low: Tensor, high: Tensor, codes: CodeFormat) -> Grid:
        low = low.clamp(max=0)
        scale = _scale(high.clamp(min=0) - low, codes.highest - codes.lowest)
        return grid_through_zero(scale, -(low / scale).round(), codes)


class Symmetric(Scheme):
    """Code 0 is worth 0.0, and the highest code is worth the range's largest magnitude."""

    name = "symmetric"

    def fit(self, low: Tensor, high: Tensor, codes: CodeFormat) -> Grid:
        scale = _scale(torch.maximum(-low.clamp(max=0), high.clamp(min=0)), codes.highest)
        return grid_through_zero(scale, torch.full_like(scale, -codes.lowest), codes)


class Offset(Scheme):
    """The lowest and the highest code are worth exactly the ends of the range."""

    name = "offset"
    zero_is_exact = False

    def fit(self, low: Tensor, high: Tensor, codes: CodeFormat) -> Grid:
        has_width = low != high
        low = low.where(has_width, low.clamp(max=0))
        high = high.where(has_width, high.clamp(min=0))
        scale = _scale(high - low, codes.highest - codes.lowest)
        offset = low - scale * codes.lowest
        zero = ((-offset / scale).round() - codes.lowest).clamp(0, codes.highest - codes.lowest)
        return Grid(scale, zero, offset, scale * (zero + codes.lowest) + offset)

    def positions(self, values: Tensor, grid: Grid, codes: CodeFormat) -> Tensor:
        return ((values - grid.offset) / grid.scale).round() - codes.lowest


class TableColumns(Scheme):
    """A weight takes the table's column that serves it best. kernels/column_fit.py fits its grids and its codes."""

    name = "table"


class ByThresholds(Scheme):
    """The multiplier's `numbers` say what the codes are worth. kernels/numbers/stairs.py fits their scales."""

    name = "levels"
    zero_is_exact = False  # since a format may have no zero
