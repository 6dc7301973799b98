"""`amnn.calibrate`."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .nn.approximate import approximate_layers
from .quantization.config import code_formats
from .quantization.statistics import METHODS, Statistics
from .running import evaluating, model_device


def _input_of(batch: Any) -> Tensor:
    x = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if not isinstance(x, Tensor):
        raise TypeError(f"a calibration batch is a tensor or an (input, label) pair, not {type(x).__name__}")
    return x


def calibrate(model: nn.Module, batches: Iterable[Any], *, method: str = "minmax", percentile: float = 99.9) -> None:
    """Sets every approximate layer's activation range from what the float model computes on `batches`.

    The model runs in eval mode with exact products. Nothing but the ranges changes, and on an error not even those.

    Args:
        batches: tensors or (input, label) pairs, read once and moved to the model's device. A tensor is one batch.
        method: "minmax", "percentile" or "mse" (the least squared quantization error).
        percentile: with that method, each end of the range leaves out 100 - percentile percent of the values.
    """
    if method not in METHODS:
        raise ValueError(f"unknown calibration method {method!r}; choose from {', '.join(METHODS)}")
    if not 50 < percentile <= 100:
        raise ValueError(f"percentile must be above 50 and at most 100, not {percentile}")
    layers, device = approximate_layers(model), model_device(model)
    statistics = {name: Statistics(histogram=method != "minmax") for name in layers}
    try:
        for name, layer in layers.items():
            layer.activation_range.observer = statistics[name].add
        with evaluating(model):
            for batch in [batches] if isinstance(batches, Tensor) else batches:
                model(_input_of(batch).to(device))
    finally:
        for layer in layers.values():
            layer.activation_range.observer = None

    unseen = [name for name in layers if not statistics[name].extremes]
    if len(unseen) == len(layers):
        raise ValueError("calibration saw no data: the batches are empty, or never reach an approximate layer")
    if unseen:
        warnings.warn(f"these layers did not run in eval mode, so they were not calibrated: {unseen}", stacklevel=2)
    for name, layer in layers.items():
        if name not in unseen:
            codes = code_formats(layer.quant, layer.multiplier.bits, layer.multiplier.signed)[0]
            layer.activation_range.set(*statistics[name].choose(method, percentile, codes))
