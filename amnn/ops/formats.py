"""What operators need to know about codes and tables, and the records that they exchange."""

from typing import NamedTuple

import torch

SCHEMES = ("affine", "symmetric", "offset")
GRANULARITIES = ("tensor", "channel", "kernel")

# A grid is four float32 values, with value = scale * (index - zero) + residual. `zero` is the index of 0.0 and
# `residual` its value, or NaN if the operand was not finite. `offset` is the value of code 0.
# An operand's grids have the shape [1 or N, 1 or C, 4].
SCALE, ZERO, OFFSET, RESIDUAL = range(4)

INT32_DEPTH = 32768  # entries of 16 bits that an int32 can sum
NARROW_DEPTH = 8192  # up to here an int32 also holds the zero-point terms


class CodeFormat(NamedTuple):
    """`scheme` is a position in `SCHEMES`."""

    lowest: int
    highest: int
    scheme: int


class TableFormat(NamedTuple):
    """The codes of row 0 and column 0, and the output range to which entries are rounded and clamped."""

    x_lowest: int
    w_lowest: int
    low: int
    high: int
    skip_zeros: int = 0


class Epilogue(NamedTuple):
    """What turns integer sums into a layer's output. The output is NaN unless `check` is finite."""

    x_grid: torch.Tensor
    w_grids: torch.Tensor
    bias: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    check: torch.Tensor | None = None


class Plan(NamedTuple):
    """A kernel and, for the factored one, the fields of `Factors`. Without planes it makes one-hot ones."""

    kernel: str
    planes: torch.Tensor | None
    layout: tuple[int, ...]


def grid_shape(shape: torch.Size, granularity: str) -> tuple[int, int, int]:
    return (1 if granularity == "tensor" else shape[0]), (shape[1] if granularity == "kernel" else 1), 4


def code_range(bits: int, signed: bool) -> tuple[int, int]:
    """The lowest and the highest integer of this width."""
    lowest = -(1 << (bits - 1)) if signed else 0
    return lowest, lowest + (1 << bits) - 1
