"""Running a model to look at it, without changing it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .nn.approximate import Observed, approximate_layers


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; afterwards every module is in the mode it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def model_device(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def run_example(model: nn.Module, example: Any, listener: Callable[[str, Observed], None]) -> None:
    """Evaluates a tensor, or a tuple of arguments, and tells `listener` of every approximate product."""
    layers, device = approximate_layers(model), model_device(model)
    arguments = example if isinstance(example, tuple) else (example,)
    try:
        for name, layer in layers.items():
            layer._listener = partial(listener, name)
        with evaluating(model):
            model(*(value.to(device) if isinstance(value, Tensor) else value for value in arguments))
    finally:
        for layer in layers.values():
            layer._listener = None
