"""This module measures how well a table's columns serve the weights under the table scheme.

`shares` are those of its rows.
"""

import torch
from torch import Tensor

from amnn.kernels import column_fit
from amnn.kernels.settings import TableFormat

ACTIVATION_WEIGHT = 5  # noise that depends on the activation harms this much more than the weights' rounding

_INNER_SPAN = 0.85  # of the levels' span
_LEAST_SLOPE_SPAN = 1 / 256
_RUINOUS_ERROR = 0.25  # as a share of the weights' variance
_CLEAR_GAIN = 3  # the table scheme must leave this many times less error


def _slopes(table: Tensor) -> Tensor:
    """Returns how fast each column grows with the activation."""
    centred_rows = torch.arange(len(table), dtype=torch.float64, device="cpu") - (len(table) - 1) / 2
    return centred_rows @ table.cpu().double() / centred_rows.square().sum()


def common_slope(table: Tensor) -> float | None:
    """Returns the slope that all columns have, or None if they differ, so that weights have a choice."""
    slopes = _slopes(table)
    return float(slopes[0]) + 0 if slopes.max() - slopes.min() < _LEAST_SLOPE_SPAN else None


def column_noise(table: Tensor, table_format: TableFormat, shares: Tensor) -> float:
    """Returns the share of error that the table adds to a layer's output, for normal weights at their best scale."""
    fitted = column_fit.fit(table, table_format, 0, shares)
    weights = torch.special.ndtri((torch.arange(128) + 0.5) / 128)[:, None, None]
    scales = torch.linspace(0.5, 4, 15)[:, None] / fitted.half.clamp(min=1e-3)
    rounding = ((fitted.levels - fitted.centre) * scales - weights).square()
    noise = fitted.noise * scales**2
    chosen = (rounding + noise).argmin(2, keepdim=True)  # as the scheme chooses
    return float((rounding + ACTIVATION_WEIGHT * noise).gather(2, chosen).mean(0).min())


def is_product_by_columns_only(table: Tensor, table_format: TableFormat) -> bool:
    """Returns whether a uniform grid of weights would ruin a layer that the table scheme would serve."""
    with torch.device("cpu"):
        codes = torch.arange(table_format.columns, dtype=torch.float64) + table_format.w_lowest
        uniform_error = float((_slopes(table) - codes).square().mean() / codes.var(correction=0))
        if uniform_error < _RUINOUS_ERROR or common_slope(table) is not None:
            return False
        even_shares = torch.full((table_format.rows,), 1 / table_format.rows)
        noise = column_noise(table, table_format, even_shares)
    return noise < min(uniform_error / _CLEAR_GAIN, 0.5)


def inner_columns(table: Tensor, table_format: TableFormat, shares: Tensor) -> Tensor:
    """Returns each column's own index or, if its level is among the outermost, that of the nearest other level."""
    fitted = column_fit.fit(table, table_format, 0, shares)
    is_inner = (fitted.levels - fitted.centre).abs() <= _INNER_SPAN * fitted.half
    distances = (fitted.levels[:, None] - fitted.levels).abs().where(is_inner, torch.inf)
    return torch.arange(len(fitted.levels)).where(is_inner, distances.argmin(1))
