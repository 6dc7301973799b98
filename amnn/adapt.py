"""`amnn.adapt`."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .bypassed import bypassed
from .nn.approximate import ApproximateLayer, Observed, approximate_layers
from .nn.batches import Feed, Forward, each_feed
from .nn.compensation import Inputs, nudge_for
from .nn.correction import Correction
from .nn.running import evaluating, observing

_LARGEST_GAIN = 8.0  # an output that needs more holds little but noise


class _Moments:
    """The mean and the variance of each output channel, over all calls so far."""

    def __init__(self) -> None:
        self.count, self.mean, self.variance = 0, torch.zeros(()), torch.zeros(())

    def add(self, out: Tensor) -> None:
        variance, mean = torch.var_mean(out.float(), (0, 2, 3), correction=0)
        count = out.numel() // out.shape[1]
        self.count += count
        share, moved = count / self.count, mean - self.mean
        self.mean = self.mean + share * moved
        self.variance = (1 - share) * (self.variance + share * moved.square()) + share * variance


def _correction(layer: ApproximateLayer, own: _Moments, wanted: _Moments) -> Correction:
    """Weights with one scale for the whole tensor get one gain, so that they keep one scale."""
    variances = [m.variance.mean() if layer.quant.granularity == "tensor" else m.variance for m in (own, wanted)]
    gain = (variances[1] / variances[0]).sqrt().nan_to_num(1, 1).clamp(1 / _LARGEST_GAIN, _LARGEST_GAIN)
    correction = Correction(len(own.mean), own.mean.device, getattr(layer.correction, "nudge", None))
    correction.gain.copy_(gain)
    correction.shift.copy_(wanted.mean - gain * own.mean)
    return correction


def _measure(model: nn.Module, layers: dict[str, ApproximateLayer], feeds: Iterable[Feed]) -> dict[str, Correction]:
    """Each batch runs in float and then approximately, where a layer passes on its output as corrected so far."""
    own, wanted, found = {name: _Moments() for name in layers}, {name: _Moments() for name in layers}, {}

    def in_float(name: str, call: Observed, out: Tensor) -> None:
        if name in layers and out.numel():
            wanted[name].add(out if call.residual is None else out - call.residual)

    def corrected(name: str, call: Observed, out: Tensor) -> Tensor | None:
        if name not in layers or not (out.numel() and wanted[name].count):
            return None
        own[name].add(product := out if call.residual is None else out - call.residual)
        found[name] = correction = _correction(layers[name], own[name], wanted[name])
        product = torch.addcmul(correction.shift[:, None, None], product, correction.gain[:, None, None]).to(out.dtype)
        return product if call.residual is None else product + call.residual

    with evaluating(model):
        for feed in feeds:
            with bypassed(model), observing(model, in_float):
                feed(model)
            with observing(model, corrected):
                feed(model)
    for name, correction in found.items():
        if not correction.shift.isfinite().all():
            raise layers[name].error("a batch gives NaN or infinite outputs, so nothing was adapted")
    if not found:
        raise ValueError("adaptation saw no data: the batches are empty, or never reach an approximate layer")
    return found


def _compensate(model: nn.Module, layers: dict[str, ApproximateLayer], feeds: Iterable[Feed]) -> None:
    inputs: dict[str, Inputs] = {}

    def observe(name: str, call: Observed, _: Tensor) -> None:
        if name in layers and call.x.numel():
            inputs[name] = inputs.get(name) or Inputs(call)
            inputs[name].add(call)

    with evaluating(model):
        with bypassed(model), observing(model, observe):
            for feed in feeds:
                feed(model)
        for name, seen in inputs.items():
            nudge = nudge_for(layers[name], seen)
            layers[name].set_correction(Correction(len(nudge), nudge.device, nudge))


def adapt_layers(model: nn.Module, names: Collection[str], feeds: Iterable[Feed], compensate: bool = False) -> None:
    """`adapt` for some layers. The others keep their corrections."""
    layers = {name: layer for name, layer in approximate_layers(model).items() if name in names and layer.outputs()}
    corrections = {name: layer.correction for name, layer in layers.items()}
    try:
        for layer in layers.values():
            layer.set_correction(None)
        with torch.inference_mode(False):  # later training saves the corrections for its backward pass
            if compensate:
                _compensate(model, layers, feeds := list(feeds))
            corrections |= _measure(model, layers, feeds) if layers else {}
    finally:
        for name, layer in layers.items():
            layer.set_correction(corrections[name])


def adapt(
    model: nn.Module, batches: Iterable[Any], *, forward: Forward | None = None, compensate: bool = False
) -> None:
    """Gives each output of a calibrated model's layers the mean and the deviation that it has in the float model.

    It takes forward passes alone. The correction is a gain on the weights' scale and a shift of the bias, so it costs
    the hardware nothing. It is in the `state_dict` and the export. On an error the model is unchanged.

    Args:
        batches: as for `calibrate`, like `forward`. A few hundred images are enough.
        compensate: first chooses the weights' codes against each layer's inputs, so that their errors cancel. That is
            more accurate. It takes memory for each layer's taps squared, and stores a second copy of the weights.
    """
    adapt_layers(model, approximate_layers(model), each_feed(model, batches, forward), compensate)
