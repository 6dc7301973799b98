"""This module corrects a calibrated model's layers for their multiplier's errors, in forward passes alone."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amnn.deploy.description import without_input
from amnn.methods.compensation import TapCovariance, check_memory, nudge_for
from amnn.native.internals import tree_flatten
from amnn.nn.approximate import ApproximateLayer, Observed, approximate_layers
from amnn.nn.correction import Correction
from amnn.running.batches import Feed, Forward, each_feed
from amnn.running.modes import bypassed, evaluating, observing

Corrections = dict[str, Correction | None]

_LARGEST_GAIN = 8.0  # an output that needs more holds little but noise
_COMPARED_VALUES = 1 << 22  # of each output of each batch
_ROUNDING = 1e-4  # the relative error of a measured distance


class _Moments(NamedTuple):
    """The mean and the variance of each output channel, over some calls."""

    outputs: int = 0
    mean: Tensor = torch.zeros(())
    variance: Tensor = torch.zeros(())

    def including(self, out: Tensor) -> "_Moments":
        variance, mean = torch.var_mean(out.float(), (0, 2, 3), correction=0)
        new_outputs = out.numel() // out.shape[1]
        share = new_outputs / (self.outputs + new_outputs)
        moved = mean - self.mean
        joint_variance = (1 - share) * (self.variance + share * moved.square()) + share * variance
        return _Moments(self.outputs + new_outputs, self.mean + share * moved, joint_variance)


class _Distance(NamedTuple):
    """How far a model's outputs are from the float model's. The divergence takes their last axis for classes."""

    squared_error: float
    divergence: float

    def is_closer_than(self, other: "_Distance") -> bool:
        """Returns whether one measure is lower, and the other is no higher than rounding can make it."""
        is_no_further = all(ours <= theirs * (1 + _ROUNDING) for ours, theirs in zip(self, other, strict=True))
        return is_no_further and any(ours < theirs * (1 - _ROUNDING) for ours, theirs in zip(self, other, strict=True))


def _compared_rows(result: Any) -> list[Tensor]:
    """Returns each float tensor of a model's result as a matrix, with as many of its rows as are compared."""
    tensors = [x for x in tree_flatten(result)[0] if isinstance(x, Tensor) and x.is_floating_point() and x.numel() > 1]
    matrices = [tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors]
    return [matrix[:: math.ceil(matrix.numel() / _COMPARED_VALUES)].float().clone() for matrix in matrices]


class _Adaptation:
    """Holds what the float model does on the batches, and tries corrections against that."""

    def __init__(self, model: nn.Module, layers: dict[str, ApproximateLayer], feeds: Sequence[Feed]) -> None:
        self.model = model
        self.layers = layers
        self.feeds = feeds
        self.wanted_moments: list[dict[str, _Moments]] = []  # over each batch and those before it
        self.wanted_outputs: list[list[Tensor]] = []
        moments = dict.fromkeys(layers, _Moments())

        def observe(name: str, call: Observed, out: Tensor) -> None:
            if name in layers and out.numel():
                moments[name] = moments[name].including(out if call.residual is None else out - call.residual)

        for feed in feeds:
            with bypassed(model), observing(model, observe):
                self.wanted_outputs.append(self._outputs(feed))
            self.wanted_moments.append(dict(moments))
        if not any(layer_moments.outputs for layer_moments in moments.values()):
            raise ValueError("adaptation saw no data: the batches are empty, or never reach an approximate layer")
        for name, layer_moments in moments.items():
            if not layer_moments.mean.isfinite().all():
                raise layers[name].error("a batch gives NaN or infinite outputs, so nothing was adapted")

    def _outputs(self, feed: Feed) -> list[Tensor]:
        """Returns the model's outputs. If it returns no tensor, the output of its last product stands in."""
        last_output: list[Tensor] = []

        def remember(_: str, __: Observed, out: Tensor) -> None:
            last_output[:] = [out.movedim(1, -1)]

        with observing(self.model, remember):
            result = feed(self.model)
        return _compared_rows(result) or _compared_rows(last_output)

    def install(self, corrections: Corrections) -> None:
        for name, layer in self.layers.items():
            layer.set_correction(corrections.get(name))

    def distance(self, corrections: Corrections) -> _Distance:
        self.install(corrections)
        return self.present_distance()

    def present_distance(self) -> _Distance:
        squared_error = divergence = 0.0
        for feed, all_wanted in zip(self.feeds, self.wanted_outputs, strict=True):
            for output, wanted in zip(self._outputs(feed), all_wanted, strict=False):
                if output.shape != wanted.shape:  # as a detector's may be
                    squared_error += 1
                    continue
                output, wanted = (x.where(wanted.isfinite(), 0) for x in (output, wanted))
                squared_error += float((output - wanted).square().sum() / wanted.square().sum().clamp(min=1e-30))
                logarithms = output.log_softmax(1), wanted.log_softmax(1)
                divergence += float(nn.functional.kl_div(*logarithms, reduction="batchmean", log_target=True))
        return _Distance(*(math.inf if math.isnan(total) else total for total in (squared_error, divergence)))

    def fitted(self, nudges: Corrections, with_gain: bool) -> Corrections:
        """Returns corrections that give each output the float model's mean and, `with_gain`, its deviation.

        Each layer passes its output on as corrected so far, so one pass over the batches fits all layers.
        """
        self.install(nudges)
        moments = dict.fromkeys(self.layers, _Moments())
        corrections = dict(nudges)
        wanted: dict[str, _Moments] = {}

        def correct(name: str, call: Observed, out: Tensor) -> Tensor | None:
            if name not in self.layers or not (out.numel() and wanted[name].outputs):
                return None
            product = out if call.residual is None else out - call.residual
            moments[name] = moments[name].including(product)
            correction = corrections[name] = _correction(self.layers[name], moments[name], wanted[name], with_gain)
            product = torch.addcmul(correction.shift[:, None, None], product, correction.gain[:, None, None])
            return product.to(out.dtype) if call.residual is None else product.to(out.dtype) + call.residual

        for feed, wanted_so_far in zip(self.feeds, self.wanted_moments, strict=True):
            wanted.update(wanted_so_far)
            with observing(self.model, correct):
                feed(self.model)
        return corrections

    def nudges(self) -> Corrections:
        """Returns corrections that only move the weights, so that their rounding errors cancel."""
        self.install({})
        covariances: dict[str, TapCovariance] = {}

        def observe(name: str, call: Observed, _: Tensor) -> None:
            if name in self.layers and call.x.numel():
                call = self.layers[name].prepared(call)
                if name not in covariances:
                    covariances[name] = TapCovariance(call)
                covariances[name].add(call)

        with bypassed(self.model), observing(self.model, observe):
            for feed in self.feeds:
                feed(self.model)
        nudges = {name: nudge_for(self.layers[name], covariance) for name, covariance in covariances.items()}
        return {name: Correction(len(nudge), nudge.device, nudge) for name, nudge in nudges.items()}


def _correction(layer: ApproximateLayer, present: _Moments, wanted: _Moments, with_gain: bool) -> Correction:
    """Weights with one scale for the whole tensor get one gain, so that they keep one scale."""
    correction = Correction(len(present.mean), present.mean.device, getattr(layer.correction, "nudge", None))
    if with_gain:
        has_one_scale = layer.quant.granularity == "tensor"
        ratio = (
            wanted.variance.mean() / present.variance.mean() if has_one_scale else wanted.variance / present.variance
        )
        correction.gain.copy_(ratio.sqrt().nan_to_num(1, 1).clamp(1 / _LARGEST_GAIN, _LARGEST_GAIN))
    correction.shift.copy_(wanted.mean - correction.gain * present.mean)
    return correction


def _check_memory(model: nn.Module, layers: dict[str, ApproximateLayer], feeds: Sequence[Feed]) -> None:
    calls: dict[str, Observed] = {}

    def observe(name: str, call: Observed, _: Tensor) -> None:
        if name in layers:
            calls[name] = without_input(call)

    with bypassed(model), observing(model, observe):
        for feed in feeds[:1]:
            feed(model)
    check_memory(calls)


def retrained_layers(model: nn.Module) -> list[str]:
    """Returns the layers whose multiplier the weights have been trained for."""
    layers = approximate_layers(model)
    multipliers = {layer.multiplier for layer in layers.values() if layer.is_retrained()}
    return [name for name, layer in layers.items() if layer.multiplier in multipliers]


def distance_from_float(model: nn.Module, feeds: Sequence[Feed]) -> Callable[[nn.Module], float]:
    """Returns a metric for this very model: the relative squared error of its outputs on the batches, as it then is."""
    with evaluating(model):
        adaptation = _Adaptation(model, approximate_layers(model), feeds)
    return lambda _: adaptation.present_distance().squared_error


def adapt_layers(model: nn.Module, names: Collection[str], feeds: Sequence[Feed], compensate: bool = False) -> float:
    """Does what `adapt` does, for some layers, and returns a measure of how far the model then is from float.

    The other layers keep their corrections.
    """
    layers = {name: layer for name, layer in approximate_layers(model).items() if name in names and layer.outputs()}
    if not layers:
        return math.inf
    best: Corrections = {name: layer.correction for name, layer in layers.items()}
    corrections = best
    try:
        with torch.inference_mode(False), evaluating(model):  # later training saves the corrections
            if compensate:
                _check_memory(model, layers, feeds)
            adaptation = _Adaptation(model, layers, feeds)
            start = least = adaptation.distance(best)
            nudges = adaptation.nudges() if compensate else {}
            for with_gain in (True, False):
                candidate = adaptation.fitted(nudges, with_gain)
                distance = adaptation.distance(candidate)
                if distance.is_closer_than(start) and (least is start or math.prod(distance) < math.prod(least)):
                    best = candidate
                    least = distance
        corrections = best
    finally:
        for name, layer in layers.items():
            layer.set_correction(corrections.get(name))
    return math.prod(least)


def adapt(
    model: nn.Module, batches: Iterable[Any], *, forward: Forward | None = None, compensate: bool = False
) -> None:
    """Gives each output of a calibrated model's layers the mean, and if that helps the deviation, that it has in float.

    It takes forward passes alone. The correction is a gain on the weights' scale and a shift of the bias, so it costs
    the hardware nothing. It is kept only if it brings the model's outputs on the batches closer to the float model's.
    On an error the model is unchanged.

    Args:
        batches: as for `calibrate`, like `forward`. A few hundred images are enough.
        compensate: first chooses the weights' codes against each layer's inputs, so that their errors cancel. That is
            more accurate. It takes memory for each layer's taps squared, and stores a second copy of the weights.
    """
    retrained = retrained_layers(model)
    if retrained:
        warnings.warn(
            f"adapt leaves {len(retrained)} layers as they are, such as {retrained[0]!r}. Their weights have been "
            "trained for their multiplier, so what they give in float is no longer the float model's output",
            stacklevel=2,
        )
    names = [name for name in approximate_layers(model) if name not in retrained]
    adapt_layers(model, names, list(each_feed(model, batches, forward)), compensate)
