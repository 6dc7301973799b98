"""Token ranges in plain PyTorch: each row of an activation is divided by a scale of its own."""

import torch
from torch import Tensor

from amnn.kernels.settings import Settings


def scales_of(x: Tensor, settings: Settings) -> Tensor:
    """Each row's largest magnitude, in the shape that `Operand.scales` has."""
    sizes = x.detach().abs().float()
    by_group = settings.rows == "group"
    found = sizes.unflatten(1, (settings.geometry.groups, -1)).amax(2) if by_group else sizes.amax((1, 2, 3), True)
    return found.clamp(min=torch.finfo(torch.float32).tiny)


def divided(x: Tensor, scales: Tensor | None) -> Tensor:
    """Of a layer's input."""
    return x if scales is None else (x.unflatten(1, (scales.shape[1], -1)) / scales[:, :, None]).flatten(1, 2)


def scaled(x: Tensor, scales: Tensor | None) -> Tensor:
    """Of a layer's input or output."""
    return x if scales is None else (x.unflatten(1, (scales.shape[1], -1)) * scales[:, :, None]).flatten(1, 2)
