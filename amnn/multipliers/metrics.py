"""This module measures a table's errors, as EvoApproxLib defines them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Metrics:
    """The error is the table less the exact product. Rates are fractions."""

    mae: float  # mean absolute error
    nmed: float  # mae / (2^output_bits - 1)
    wce: float  # largest absolute error
    mse: float  # mean squared error
    error_rate: float  # share of pairs with an error
    mre: float  # mean relative error, over pairs whose exact product is not 0
    bias: float  # mean error
    rank: int  # of the table


def table_rank(table: Tensor) -> int:
    return int(np.linalg.matrix_rank(table.cpu().numpy().astype(np.float64)))


def checked_weights(weights: Any, shape: torch.Size) -> Tensor:
    """Returns how often each pair occurs, in float64. None stands for equally often."""
    share = (torch.ones(shape) if weights is None else torch.as_tensor(weights)).detach().cpu().double()
    if share.shape != shape:
        raise ValueError(f"weights must have the table's shape {tuple(shape)}, not {tuple(share.shape)}")
    if not (share.isfinite().all() and share.min() >= 0 and share.sum() > 0):
        raise ValueError("weights must be finite, not negative and not all zero")
    return share


def measure(table: Tensor, exact: Tensor, output_bits: int, weights: Any = None, fraction_bits: int = 0) -> Metrics:
    """Returns a table's metrics. `weights` says how often each pair occurs, and pairs that never do are left out."""
    error = table.cpu().double() / 2**fraction_bits - exact
    share = checked_weights(weights, error.shape)

    def mean(values: Tensor, counts: Tensor = share) -> float:
        return float((values * counts).sum() / counts.sum()) if counts.any() else 0.0

    size = error.abs()
    largest = float(size[share > 0].max())
    return Metrics(
        mae=mean(size),
        nmed=mean(size) / (2 ** (output_bits - fraction_bits) - 1),
        wce=largest if fraction_bits else int(largest),
        mse=mean(error.square()),
        error_rate=mean(error != 0),
        mre=mean(size / exact.abs().clamp(min=1), share * (exact != 0)),
        bias=mean(error),
        rank=table_rank(table),
    )
