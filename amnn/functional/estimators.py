"""This module estimates dT/dx and dT/dw, which take the place of the operands in the backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amnn.multipliers import files
from amnn.quantization.state import FixedDtypeModule


class Codes(NamedTuple):
    """One operand of a call: the code of each of the table's rows or columns, and the indices that occurred."""

    codes: Tensor
    indices: Tensor


class Estimator:
    """The base of what a layer takes as its `gradient`."""

    @property
    def follows_table_alone(self) -> bool:
        """Whether it gives values for each pair that stay the same for as long as the table does."""
        return False

    def estimate(self, table: Tensor, activation: Codes, weight: Codes) -> tuple[Tensor, Tensor]:
        """Returns dT/dx and dT/dw of a float table, each in a shape that broadcasts to the table's.

        If dT/dx is one row and dT/dw one column, the backward pass is an ordinary convolution. Any other shapes take
        amnn's far slower kernels for pairs. It is called in every backward pass, so no estimate is ever stale.
        """
        raise NotImplementedError


def _slopes(table: Tensor, occurring: Tensor | None, fallback: Tensor) -> Tensor:
    """Returns each column's slope along the rows.

    Where the row indices in `occurring` are all equal, `fallback` applies.
    """
    rows = len(table)
    counts = table.new_ones(rows)
    if occurring is not None and occurring.numel():
        counts = torch.histc(occurring.int() if occurring.is_cuda else occurring.float(), rows, 0, rows).float()
    position = torch.arange(rows, device=table.device)
    centred = position - (position * (counts / counts.sum())).sum()
    spread = (counts * centred.square()).sum()
    column_slopes = ((counts * centred)[:, None] * (table - table[:1])).sum(0) / spread
    return column_slopes.where(counts.count_nonzero() > 1, fallback)


@dataclass(frozen=True)
class Slope(Estimator):
    """The least-squares slope along one operand, for each code of the other.

    With `weighted`, codes count as often as they occur among this call's activations, or in the layer's weights.
    """

    weighted: bool = False

    def estimate(self, table: Tensor, activation: Codes, weight: Codes) -> tuple[Tensor, Tensor]:
        by_x = _slopes(table, activation.indices if self.weighted else None, weight.codes)
        return by_x, _slopes(table.T, weight.indices if self.weighted else None, activation.codes)[:, None]


@dataclass(frozen=True)
class Difference(Estimator):
    """The central difference after a moving average (Meng et al., DATE 2025).

    Within `half_width` of either end it is (max - min) / 2^bits. The default is a sixteenth of the operand's codes.
    """

    half_width: int | None = None

    def __post_init__(self) -> None:
        if self.half_width is not None and (not isinstance(self.half_width, int) or self.half_width < 0):
            raise ValueError(f"half_width must be an integer of at least 0, not {self.half_width!r}")

    @property
    def follows_table_alone(self) -> bool:
        return type(self) is Difference

    def _along_rows(self, table: Tensor) -> Tensor:
        """Returns the difference of two moving averages along the rows. All but four of their terms cancel."""
        rows = len(table)
        half = rows // 16 if self.half_width is None else self.half_width
        ends = ((table.amax(0) - table.amin(0)) / rows).expand_as(table)
        inner = rows - 2 * half - 2
        if inner <= 0:
            return ends
        middle = (table[-inner:] + table[-inner - 1 : -1] - table[1 : inner + 1] - table[:inner]) / (2 * (2 * half + 1))
        return torch.cat([ends[: half + 1], middle, ends[: half + 1]])

    def estimate(self, table: Tensor, activation: Codes, weight: Codes) -> tuple[Tensor, Tensor]:
        return self._along_rows(table), self._along_rows(table.T).T


class GivenTables(FixedDtypeModule, Estimator):
    """The user's dT/dx and dT/dw. Like the other options of a layer, they are not in its state_dict."""

    tables: Tensor

    def __init__(self, tables: Tensor) -> None:
        super().__init__()
        self.register_constant("tables", tables)

    @property
    def follows_table_alone(self) -> bool:
        return True

    def estimate(self, table: Tensor, activation: Codes, weight: Codes) -> tuple[Tensor, Tensor]:
        by_x, by_w = self.tables.to(table.device)
        return by_x, by_w


# A name, an estimator, or the user's own tables of dT/dx and dT/dw.
Gradient = str | Estimator | Sequence[Any]

_NAMED: dict[str, Estimator | None] = {
    "ste": None,
    "slope": Slope(),
    "weighted_slope": Slope(True),
    "difference": Difference(),
}


def description_of(estimator: Estimator | None) -> Any:
    """Returns an estimator's name, or {"half_width": n} for a `Difference`, or else the name of its class."""
    for name, named in _NAMED.items():
        if named == estimator:
            return name
    return {"half_width": estimator.half_width} if type(estimator) is Difference else type(estimator).__name__


def gradient_from(description: Any) -> Gradient | None:
    """Returns the gradient that `description_of` described, or None if it was the user's own."""
    if isinstance(description, dict):
        return Difference(description["half_width"])
    return description if description in _NAMED else None


def load_tables(path: str | PathLike[str]) -> tuple[Tensor, Tensor]:
    """Returns dT/dx and dT/dw from an AppMult file, which stores them times 16."""
    x, w = (torch.tensor(table, dtype=torch.float32) for table in files.read_gradients(path))
    return x, w


def estimator_of(gradient: Gradient, shape: Sequence[int]) -> Estimator | None:
    """Returns the estimator for a table of this shape, or None for the straight-through gradient."""
    if isinstance(gradient, Estimator):
        if type(gradient).estimate is Estimator.estimate:
            raise TypeError(f"{type(gradient).__name__} must define estimate(table, activation, weight)")
        return gradient
    if isinstance(gradient, str) and gradient in _NAMED:
        return _NAMED[gradient]
    if isinstance(gradient, str) or not hasattr(gradient, "__len__") or len(gradient) != 2:
        raise ValueError(
            f"unknown gradient {gradient!r:.40}; choose from {', '.join(_NAMED)}, "
            "or pass an amnn.gradients.Estimator or two tables"
        )
    tables = [torch.as_tensor(table).detach().float().cpu() for table in gradient]
    if any(table.shape != tuple(shape) or not table.isfinite().all() for table in tables):
        raise ValueError(
            f"gradient tables must be finite and of the multiplier's shape {tuple(shape)}, "
            f"not {[tuple(t.shape) for t in tables]}"
        )
    return GivenTables(torch.stack(tables))
