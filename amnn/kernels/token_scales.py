"""This module specifies token ranges, in which each row of an activation is divided by a scale of its own."""

import torch
from torch import Tensor

from amnn.kernels.settings import Settings


def scales_of(x: Tensor, settings: Settings) -> Tensor:
    """Returns each row's largest magnitude, in the shape that `Operand.scales` has."""
    sizes = x.detach().abs().float()
    by_group = settings.rows == "group"
    largest = sizes.unflatten(1, (settings.geometry.groups, -1)).amax(2) if by_group else sizes.amax((1, 2, 3), True)
    return largest.clamp(min=torch.finfo(torch.float32).tiny)


def divided(x: Tensor, scales: Tensor | None) -> Tensor:
    """Returns a layer's input with each row divided by its scale."""
    return x if scales is None else (x.unflatten(1, (scales.shape[1], -1)) / scales[:, :, None]).flatten(1, 2)


def scaled(x: Tensor, scales: Tensor | None) -> Tensor:
    """Returns a layer's input or output with each row multiplied by its scale."""
    return x if scales is None else (x.unflatten(1, (scales.shape[1], -1)) * scales[:, :, None]).flatten(1, 2)
