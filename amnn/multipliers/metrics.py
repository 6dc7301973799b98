"""This module measures a table's errors, as EvoApproxLib defines them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

SAMPLES = 1 << 22  # of a circuit that has too many inputs to try them all
SAMPLES_AT_ONCE = 1 << 16

_MOST_EXHAUSTIVE_BITS = 24  # of all inputs together


@dataclass(frozen=True)
class Metrics:
    """The error is the table less the exact product. Rates are fractions."""

    mae: float  # mean absolute error
    nmed: float  # mae / (2^output_bits - 1) or, with `numbers`, over the largest product
    wce: float  # largest absolute error
    mse: float  # mean squared error
    error_rate: float  # share of pairs with an error
    mre: float  # mean relative error, over pairs whose exact product is not 0
    bias: float  # mean error
    rank: int | None  # of the table, if there is one
    # If the inputs had to be sampled, this has the standard error of each mean. `wce` is then a lower bound.
    standard_errors: dict[str, float] | None = None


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


def sampled_codes(widths: Sequence[int], signs: Sequence[bool]) -> tuple[Iterator[list[np.ndarray]], bool]:
    """Returns chunks of codes for inputs of these widths, and whether those are all that there are."""
    is_whole = sum(widths) <= _MOST_EXHAUSTIVE_BITS
    count = 1 << sum(widths) if is_whole else SAMPLES

    def chunks() -> Iterator[list[np.ndarray]]:
        generator = np.random.default_rng(0)
        for first in range(0, count, SAMPLES_AT_ONCE):
            if is_whole:
                cases = np.arange(first, min(first + SAMPLES_AT_ONCE, count))
                indices = list(np.unravel_index(cases, [1 << width for width in widths]))
            else:
                indices = [generator.integers(1 << width, size=SAMPLES_AT_ONCE) for width in widths]
            yield [index - (1 << width >> 1) * sign for index, width, sign in zip(indices, widths, signs, strict=True)]

    return chunks(), is_whole


def measure_sample(chunks: Iterable[tuple[np.ndarray, np.ndarray]], full_scale: float, is_whole: bool) -> Metrics:
    """Returns the metrics of some results, each chunk of which comes with the exact ones."""
    names = "mae", "mse", "error_rate", "mre", "bias"
    moments = {name: np.zeros(3) for name in names}
    largest = 0
    for results, exact in chunks:
        errors = results - exact
        largest = max(largest, np.abs(errors).max().item())
        errors = errors.astype(np.float64)
        sizes = np.abs(errors)
        terms = sizes, sizes**2, np.sign(sizes), sizes[exact != 0] / np.abs(exact[exact != 0]), errors
        for name, values in zip(names, terms, strict=True):
            moments[name] += values.size, values.sum(), np.square(values).sum()
    means = {name: float(total / max(count, 1)) for name, (count, total, _) in moments.items()}
    standard_errors = {
        name: float(np.sqrt(max(squares / count - means[name] ** 2, 0) / count))
        for name, (count, _, squares) in moments.items()
        if not is_whole
    }
    return Metrics(
        **means, nmed=means["mae"] / full_scale, wce=largest, rank=None, standard_errors=standard_errors or None
    )


def measure_values(values: Tensor, exact: Tensor, weights: Any = None) -> Metrics:
    """Returns the metrics of a table of values. `exact` is NaN for codes that are never used."""
    is_used = exact.isfinite()
    exact = exact.nan_to_num(0)
    metrics = measure(values.where(is_used, 0), exact, 1, checked_weights(weights, exact.shape) * is_used)
    return replace(metrics, nmed=metrics.mae / float(exact.abs().max()))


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
        wce=int(largest) if largest.is_integer() and not fraction_bits else largest,
        mse=mean(error.square()),
        error_rate=mean(error != 0),
        mre=mean(size / exact.abs().where(exact != 0, 1), share * (exact != 0)),
        bias=mean(error),
        rank=table_rank(table),
    )
