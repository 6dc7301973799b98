"""How well a table's columns serve the weights under the table scheme. `shares` are those of its rows."""

import torch
from torch import Tensor

from ..ops import columns
from .base import BaseMultiplier

ACTIVATION_WEIGHT = 5  # noise that depends on the activation harms this much more than the weights' rounding

_INNER_SPAN = 0.85  # of the levels' span


def column_noise(multiplier: BaseMultiplier, shares: Tensor) -> float:
    """The share of error that the table adds to a layer's output, for normal weights at their best scale."""
    fitted = columns.fit(multiplier.table, multiplier.table_format, 0, shares)
    weights = torch.special.ndtri((torch.arange(128) + 0.5) / 128)[:, None, None]
    scales = torch.linspace(0.5, 4, 15)[:, None] / fitted.half.clamp(min=1e-3)
    rounding, noise = ((fitted.levels - fitted.centre) * scales - weights).square(), fitted.noise * scales**2
    chosen = (rounding + noise).argmin(2, keepdim=True)  # as the scheme chooses
    return float((rounding + ACTIVATION_WEIGHT * noise).gather(2, chosen).mean(0).min())


def inner_columns(multiplier: BaseMultiplier, shares: Tensor) -> Tensor:
    """For each column its own index or, if its level is among the outermost, that of the nearest other level."""
    fitted = columns.fit(multiplier.table, multiplier.table_format, 0, shares)
    inner, own = (fitted.levels - fitted.centre).abs() <= _INNER_SPAN * fitted.half, torch.arange(len(fitted.levels))
    return own.where(inner, (fitted.levels[:, None] - fitted.levels).abs().where(inner, torch.inf).argmin(1))
