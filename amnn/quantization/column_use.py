"""This module measures how well a table's columns serve the weights under the table scheme.

`shares` are those of its rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from amnn.kernels import column_fit
from amnn.kernels.settings import TableFormat

# Noise that depends on the activation harms this much more than the weights' rounding does.
RETRAINED_RESIDUE_HARM = 2  # fitted to the divergences of retrained networks
CAUTIOUS_RESIDUE_HARM = 5  # for decisions that must also hold without retraining

_LEAST_SLOPE_SPAN = 1 / 256
_RUINOUS_ERROR = 0.25  # as a share of the weights' variance
_CLEAR_GAIN = 3  # the table scheme must leave this many times less error

# These decide whether a table's rows are uneven. Noise and unevenness are shares of a variance.
_LEAST_DISTINCT_ROWS = 0.8
_ROUNDING = 1e-4
_MOST_NOISE = 0.02
_LEAST_UNEVENNESS = 0.02  # of a clean product. The levels 0, 1, 2 and 4 have 0.034
_LEAST_NOISY_UNEVENNESS = 0.15


def _slopes(table: Tensor) -> Tensor:
    """Returns how fast each column grows with the activation."""
    centred_rows = torch.arange(len(table), dtype=torch.float64, device="cpu") - (len(table) - 1) / 2
    return centred_rows @ table.cpu().double() / centred_rows.square().sum()


def common_slope(table: Tensor) -> float | None:
    """Returns the slope that all columns have, or None if they differ, so that weights have a choice."""
    slopes = _slopes(table)
    return float(slopes[0]) + 0 if slopes.max() - slopes.min() < _LEAST_SLOPE_SPAN else None


def normal_quantiles(count: int) -> Tensor:
    """Returns values that each stand for an equal share of a standard normal distribution."""
    return torch.special.ndtri((torch.arange(count) + 0.5) / count)


class ColumnUse(NamedTuple):
    """What normal weights, at their best scale, make of a table's columns."""

    noise: float  # the share of error that the table adds to a layer's output
    shares: Tensor  # of the weights that choose each column
    centre: float  # the slope that stands for a weight of 0


def column_use(
    table: Tensor, table_format: TableFormat, shares: Tensor, residue_harm: float = RETRAINED_RESIDUE_HARM
) -> ColumnUse:
    """Returns how normal weights use the table, for activations whose indices have these shares."""
    fitted = column_fit.fit(table, table_format, 0, shares)
    weights = normal_quantiles(128)[:, None, None]
    scales = torch.linspace(0.5, 4, 15)[:, None] / fitted.half.clamp(min=1e-3)
    rounding = ((fitted.levels - fitted.centre) * scales - weights).square()
    noise = fitted.noise * scales**2
    chosen = (rounding + noise).argmin(2, keepdim=True)  # as the scheme chooses
    least_noise, best_scale = (rounding + residue_harm * noise).gather(2, chosen).mean(0).flatten().min(0)
    counts = torch.bincount(chosen[:, best_scale, 0], minlength=table_format.columns)
    return ColumnUse(float(least_noise), counts / counts.sum(), float(fitted.centre) + table_format.w_lowest)


def column_noise(table: Tensor, table_format: TableFormat, shares: Tensor) -> float:
    """Returns the share of error that the table adds to a layer's output, for normal weights at their best scale."""
    return column_use(table, table_format, shares).noise


def is_product_by_columns_only(table: Tensor, table_format: TableFormat) -> bool:
    """Returns whether a uniform grid of weights would ruin a layer that the table scheme would serve."""
    with torch.device("cpu"):
        codes = torch.arange(table_format.columns, dtype=torch.float64) + table_format.w_lowest
        uniform_error = float((_slopes(table) - codes).square().mean() / codes.var(correction=0))
        if uniform_error < _RUINOUS_ERROR or common_slope(table) is not None:
            return False
        even_shares = torch.full((table_format.rows,), 1 / table_format.rows)
        noise = column_use(table, table_format, even_shares, CAUTIOUS_RESIDUE_HARM).noise
    return noise < min(uniform_error / _CLEAR_GAIN, 0.5)


def uneven_rows(table: Tensor) -> Tensor | None:
    """Returns the value that each row stands for, if the table is a product of values that are plainly uneven.

    A coarse multiplier of integers is no such table: it is no clean product, or many of its rows are equal.
    """
    entries = table.cpu().double()
    left, sizes, _ = torch.linalg.svd(entries - entries.mean(1, keepdim=True), full_matrices=False)
    if not sizes[0] > 0:
        return None
    values = left[:, 0] / left[:, 0].abs().max()
    noise = float(sizes[1:].square().sum() / sizes.square().sum())
    rows = torch.arange(len(values), dtype=torch.float64, device="cpu")
    unevenness = 1 - float(torch.corrcoef(torch.stack([rows, values]))[0, 1].nan_to_num(1) ** 2)
    are_distinct = len(entries.unique(dim=0)) >= _LEAST_DISTINCT_ROWS * len(entries)
    least_unevenness = _LEAST_UNEVENNESS if noise < _ROUNDING else _LEAST_NOISY_UNEVENNESS
    if not are_distinct or noise > _MOST_NOISE or unevenness < least_unevenness:
        return None
    return values * values[values.abs().argmax()]
