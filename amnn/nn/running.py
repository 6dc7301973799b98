"""Running a model to look at it, without changing it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .approximate import ApproximateLayer, Observed, approximate_layers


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


def each_input(model: nn.Module, batches: Iterable[Any]) -> Iterator[Tensor]:
    """On the model's device, from tensors or (input, label) pairs. A tensor is one batch."""
    device = model_device(model)
    for batch in [batches] if isinstance(batches, Tensor) else batches:
        x = batch[0] if isinstance(batch, tuple | list) and batch else batch
        if not isinstance(x, Tensor):
            raise TypeError(f"a batch is a tensor or an (input, label) pair, not {type(x).__name__}")
        yield x.to(device)


@contextmanager
def observing(model: nn.Module, observer: Callable[[str, Observed, Tensor], Tensor | None]) -> Iterator[None]:
    """Calls `observer` like a product hook, but with each approximate layer's name."""
    names = {layer: name for name, layer in approximate_layers(model).items()}

    def hook(layer: ApproximateLayer, call: Observed, out: Tensor) -> Tensor | None:
        return observer(names[layer], call, out)

    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_product_hook(hook))
        yield


def run_example(model: nn.Module, example: Any, listener: Callable[[str, Observed], None]) -> None:
    """Evaluates a tensor, or a tuple of arguments, and tells `listener` of every approximate product."""
    arguments, device = example if isinstance(example, tuple) else (example,), model_device(model)
    with observing(model, lambda name, call, _: listener(name, call)), evaluating(model):
        model(*(value.to(device) if isinstance(value, Tensor) else value for value in arguments))
