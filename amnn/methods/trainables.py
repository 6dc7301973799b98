"""This module holds `amnn.penalty` and `amnn.freeze`, which act on a model's trainable multipliers."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.trainable import TrainableMultiplier
from amnn.nn.approximate import approximate_layers
from amnn.running.modes import model_device

Model = TypeVar("Model", bound=nn.Module)


def trainable_multipliers(model: nn.Module) -> list[TrainableMultiplier]:
    """Returns each trainable multiplier once, however many layers share it."""
    return [module for module in model.modules() if isinstance(module, TrainableMultiplier)]


def penalty(model: nn.Module) -> Tensor:
    """Returns the sum of `penalty()` over the model's distinct trainable multipliers.

    Add a multiple of it to the loss.
    """
    terms = [multiplier.penalty() for multiplier in trainable_multipliers(model)]
    return sum(terms[1:], terms[0]) if terms else torch.zeros((), device=model_device(model))


def freeze(model: Model) -> Model:
    """Replaces each trainable multiplier by its fixed result, in place, and returns the model.

    Layers that shared one go on sharing, and keep their ranges and corrections. On an error the model is unchanged.
    """
    layers = approximate_layers(model).values()
    frozen: dict[Any, Any] = {multiplier: multiplier.freeze() for multiplier in trainable_multipliers(model)}
    for trainable, fixed in frozen.items():
        if not isinstance(fixed, BaseMultiplier) or fixed.table_format.shape != trainable.table_format.shape:
            raise TypeError(f"{type(trainable).__name__}.freeze must return a Multiplier of the same widths")
        if not type(trainable).freeze.__module__.startswith("amnn."):  # amnn's own have warned already
            trainable.warn_if_unmoved()
    for layer in layers:
        if layer.multiplier in frozen:
            layer.replace_frozen(frozen[layer.multiplier])
    return model
