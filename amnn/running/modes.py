"""This module runs a model to look at it, without changing it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from amnn.nn.approximate import ApproximateLayer, Observed, approximate_layers


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Gives the block eval mode without gradients. Afterwards every module is in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def model_device(model: nn.Module) -> torch.device:
    """Returns the device that the model's inputs belong on. Weights that are offloaded to `meta` do not count."""
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))


@contextmanager
def in_float(model: nn.Module) -> Iterator[None]:
    """Does what `amnn.bypassed` does, for a model that may have no approximate layer."""
    before = {layer: layer.is_bypassed for layer in model.modules() if isinstance(layer, ApproximateLayer)}
    try:
        for layer in before:
            layer.is_bypassed = True
        yield
    finally:
        for layer, was in before.items():
            layer.is_bypassed = was


def bypassed(model: nn.Module) -> AbstractContextManager[None]:
    """Makes the model's layers multiply in float inside the block. Ranges stand still and corrections do not apply."""
    approximate_layers(model)  # raises an error if there are none
    return in_float(model)


@contextmanager
def observing(model: nn.Module, observer: Callable[[str, Observed, Tensor], Tensor | None]) -> Iterator[None]:
    """Calls `observer` like a product hook, but with each approximate layer's name."""

    def hook(name: str, _: ApproximateLayer, call: Observed, out: Tensor) -> Tensor | None:
        return observer(name, call, out)

    with ExitStack() as hooks:
        for name, layer in approximate_layers(model).items():
            hooks.enter_context(layer.register_product_hook(partial(hook, name)))
        yield


def run_example(model: nn.Module, feed: Any, listener: Callable[[str, Observed], None]) -> None:
    """Evaluates one batch, and tells `listener` of every approximate product."""
    with observing(model, lambda name, call, _: listener(name, call)), evaluating(model):
        feed(model)
