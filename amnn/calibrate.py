"""`amnn.calibrate`."""

import warnings
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .bypassed import bypassed
from .nn.approximate import ApproximateLayer, Observed, approximate_layers
from .nn.batches import Forward, each_feed
from .nn.running import evaluating, observing
from .ops.reference import dequantize
from .ops.settings import SCALE, CodeFormat
from .quantization.statistics import METHODS, Statistics

_CLIPPING_GAINS = [2 ** (-step / 6) for step in range(19)]


def _weight_errors(layer: ApproximateLayer, call: Observed, rows: int) -> Tensor:
    """The squared error of each row's weights. Under the table scheme it includes the noise of their columns."""
    _, w, columns = layer.quantized(call)
    errors = (dequantize(w, None, None if columns is None else columns.levels) - call.weight).square()
    if columns is not None:
        errors += columns.noise[w.indices.permute(0, 3, 1, 2).long()] * w.grids[:, :, None, None, SCALE].square()
    return errors.reshape(rows, -1).sum(1).nan_to_num(torch.inf)


@torch.no_grad()
def _start_clipping(layer: ApproximateLayer, call: Observed) -> None:
    if (stretch := layer.weight_range.stretch) is None:
        return
    candidates, errors = stretch.new_tensor([1 - 1 / gain for gain in _CLIPPING_GAINS]), []
    for candidate in candidates:
        stretch.fill_(candidate)
        errors.append(_weight_errors(layer, call, len(stretch)))
    stretch.copy_(candidates[torch.stack(errors).argmin(0)])


class Calibration:
    """What the float model's layers see on some batches. It can set their ranges again for other multipliers."""

    def __init__(
        self, model: nn.Module, batches: Iterable[Any], histograms: bool, forward: Forward | None = None
    ) -> None:
        layers = approximate_layers(model)
        self._statistics = {name: Statistics(histograms) for name in layers}
        self._calls: dict[str, Observed] = {}
        self._ranges = cache(self._find_range)
        for feed in each_feed(model, batches, forward):
            with observing(model, self._observe), bypassed(model), evaluating(model):
                feed(model)
        if not self._calls:
            raise ValueError("calibration saw no data: the batches are empty, or never reach an approximate layer")
        self.unseen = [name for name, layer in layers.items() if name not in self._calls and not layer.may_be_unused]

    def _observe(self, name: str, call: Observed, _: Tensor) -> None:
        x, padding = call.x, call.settings.padding
        if x.numel():
            height, width = padding.padded(x.shape[2], x.shape[3])
            self._statistics[name].add(
                x, x.shape[0] * x.shape[1] * height * width - x.numel() if padding.adds_zeros else 0
            )
            self._calls[name] = call._replace(
                x=x.new_empty(0, *x.shape[1:]), bias=None, residual=None, active=None, scales=None
            )

    def _find_range(
        self, name: str, method: str, percentile: float, codes: CodeFormat, learned: bool
    ) -> tuple[tuple[float, float], tuple[float, float]]:
        bounds, shrink = self._statistics[name].choose(method, percentile, codes)
        return self._statistics[name].least_error(*bounds, codes) if learned else bounds, shrink

    def apply(self, name: str, layer: ApproximateLayer, method: str, percentile: float) -> None:
        """Sets the ranges of the layer of this name, or of a copy of it, for its present multiplier."""
        if (seen := self._calls.get(name)) is None:
            return
        settings = layer.describe(seen.x, seen.weight, None).settings
        call = seen._replace(settings=settings._replace(geometry=seen.settings.geometry, padding=seen.settings.padding))
        bounds, shrink = self._ranges(
            name, method, percentile, settings.x_codes, layer.activation_range.stretch is not None
        )
        if layer.activation_range.per_row:
            low, high = self._ranges(name, "minmax", percentile, settings.x_codes, False)[0]
            bounds, shrink = (-float(low < 0), float(high > 0 or low >= 0)), (1.0, 1.0)
        layer.activation_range.set(bounds, shrink)
        if settings.chooses_columns:
            layer.weight_range.set_shares(self._statistics[name].shares(bounds, settings.x_codes))
        _start_clipping(layer, call)


def check_method(method: str, percentile: float) -> None:
    if method not in METHODS:
        raise ValueError(f"unknown calibration method {method!r}; choose from {', '.join(METHODS)}")
    if not 50 < percentile <= 100:
        raise ValueError(f"percentile must be above 50 and at most 100, not {percentile}")


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    method: str = "minmax",
    percentile: float = 99.9,
    forward: Forward | None = None,
) -> None:
    """Sets every approximate layer's ranges from what the float model computes on `batches`.

    The model runs in eval mode with exact products. Nothing but the ranges changes, and on an error not even those.
    Learned ranges start, within what `method` gives, where the squared error is least; so does the weights' clipping.

    Args:
        batches: read once and moved to the model's device. Each is a tensor, an (input, label) pair, a pair of
            several inputs and a label, a mapping of keyword arguments or a list of images. A tensor or a mapping is
            one batch.
        forward: for any other batch; `forward(model, batch)` runs the model.
        method: "minmax", "percentile" or "mse" (the least squared quantization error).
        percentile: with that method, each end of the range leaves out 100 - percentile percent of the values.
    """
    check_method(method, percentile)
    layers = approximate_layers(model)
    fitted = any(x.activation_range.stretch is not None or x.weight_range.shares is not None for x in layers.values())
    calibration = Calibration(model, batches, histograms=fitted or method != "minmax", forward=forward)
    if calibration.unseen:
        warnings.warn(
            f"these layers did not run in eval mode, so they were not calibrated: {calibration.unseen}", stacklevel=2
        )
    for name, layer in layers.items():
        calibration.apply(name, layer, method, percentile)
