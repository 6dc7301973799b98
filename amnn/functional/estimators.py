"""Estimates of dT/dx and dT/dw. They are made from the table at each backward pass, so none is ever stale."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from ..multipliers import formats


@dataclass(frozen=True)
class Slope:
    """The least-squares slope along one operand, for each code of the other.

    With `weighted`, codes count as often as they occur among this call's activations, or in the layer's weights.
    """

    weighted: bool = False


@dataclass(frozen=True)
class Difference:
    """The central difference after a moving average (Meng et al., DATE 2025).

    Within `half_width` of either end it is (max - min) / 2^bits. The default is a sixteenth of the operand's codes.
    """

    half_width: int | None = None

    def __post_init__(self) -> None:
        if self.half_width is not None and (not isinstance(self.half_width, int) or self.half_width < 0):
            raise ValueError(f"half_width must be an integer of at least 0, not {self.half_width!r}")


# A name, one of the above, or the user's own tables of dT/dx and dT/dw.
Gradient = str | Slope | Difference | Sequence[Any]
Estimator = Slope | Difference | None

_NAMED: dict[str, Estimator] = {
    "ste": None,
    "slope": Slope(),
    "weighted_slope": Slope(True),
    "difference": Difference(),
}


def load_tables(path: str | PathLike[str]) -> tuple[Tensor, Tensor]:
    """dT/dx and dT/dw from an AppMult file, which stores them times 16."""
    x, w = (torch.tensor(table, dtype=torch.float32) for table in formats.read_gradients(path))
    return x, w


def resolve_gradient(gradient: Gradient, shape: Sequence[int]) -> tuple[Estimator, Tensor | None]:
    """An estimator, or the user's two tables stacked."""
    if isinstance(gradient, Slope | Difference):
        return gradient, None
    if isinstance(gradient, str) and gradient in _NAMED:
        return _NAMED[gradient], None
    if isinstance(gradient, str) or not hasattr(gradient, "__len__") or len(gradient) != 2:
        raise ValueError(f"unknown gradient {gradient!r:.40}; choose from {', '.join(_NAMED)}, or pass two tables")
    tables = [torch.as_tensor(table).detach().float().cpu() for table in gradient]
    if any(table.shape != tuple(shape) or not table.isfinite().all() for table in tables):
        raise ValueError(
            f"gradient tables must be finite and of the multiplier's shape {tuple(shape)}, "
            f"not {[tuple(t.shape) for t in tables]}"
        )
    return None, torch.stack(tables)


def slopes(table: Tensor, occurring: Tensor | None, fallback: Tensor) -> Tensor:
    """Of each column along the rows. `occurring` holds row indices; where they are all equal, `fallback` applies."""
    rows = len(table)
    counts = table.new_ones(rows)
    if occurring is not None and occurring.numel():
        counts = torch.histc(occurring.int() if occurring.is_cuda else occurring.float(), rows, 0, rows).float()
    position = torch.arange(rows, device=table.device)
    centred = position - (position * (counts / counts.sum())).sum()
    spread = (counts * centred.square()).sum()
    found = ((counts * centred)[:, None] * (table - table[:1])).sum(0) / spread
    return found.where(counts.count_nonzero() > 1, fallback)


def differences(table: Tensor, half_width: int | None) -> Tensor:
    """Along the rows. All but four of the two averages' terms cancel."""
    rows = len(table)
    half = rows // 16 if half_width is None else half_width
    ends, inner = ((table.amax(0) - table.amin(0)) / rows).expand_as(table), rows - 2 * half - 2
    if inner <= 0:
        return ends
    middle = (table[-inner:] + table[-inner - 1 : -1] - table[1 : inner + 1] - table[:inner]) / (2 * (2 * half + 1))
    return torch.cat([ends[: half + 1], middle, ends[: half + 1]])
