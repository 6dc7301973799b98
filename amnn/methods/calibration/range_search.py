"""This module chooses a layer's clipping and equalizer by the error that they leave in its output."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from amnn.functional.product import float_product, inputs_for, new_call, quantized, table_product
from amnn.kernels.geometry import Geometry, Padding
from amnn.kernels.reference import dequantize
from amnn.kernels.settings import SCALE, Inputs
from amnn.methods.calibration.input_sample import InputSample
from amnn.native.structs import TABLE_SIDE
from amnn.nn.approximate import ApproximateLayer, Observed
from amnn.quantization.equalizer import Equalizer
from amnn.quantization.statistics import index_shares, shrink_for

Bounds = tuple[float, float]

_MEASURED_OUTPUTS = 96
_VALUES_FOR_SHARES = 1 << 14
_WEIGHT_GAINS = [2 ** (-step / 6) for step in range(19)]
_COARSE_STEP = 2**-0.5  # from one clipping of the inputs to the next
_COARSE_STEPS = 11
_LEAST_SPREAD = 1e-3  # as a share of the largest channel's, so that a silent channel is not blown up
_QUIET_OUTPUT = 0.05  # added to each output's variance, as a share of their mean
_QUIET_DEPTHWISE_OUTPUT = 1e-4  # such an output is quiet because its input is, and a norm makes it as loud as any
_NEGATIVE_REACHES = 1, 1 / 2, 1 / 4, 1 / 8  # of a range that all channels fill, as a share of its positive reach
# An output's mean error counts this many times, since pooling and later sums do not average it out. Learned ranges
# are only the start of a training that removes it, so there it counts once.
_MEAN_WEIGHT = 11
_STACKED_WEIGHTS = 1 << 22  # up to this many are quantized in one call, under several clippings

# A choice that is less plain must leave at most this share of the error, since a sample can mislead.
_CLIPPING_GAIN = 0.9
_EQUALIZING_GAIN = 0.7
_NEGLIGIBLE_ERROR = 1e-4  # as a share of the output's variance


class Setting(NamedTuple):
    """All that calibration sets in one layer."""

    equalizer: Equalizer | None
    bounds: Bounds
    shrink: Bounds = (1.0, 1.0)
    extremes: Bounds = (0.0, 0.0)  # of the equalized input
    shares: Tensor | None = None
    weight_stretch: Tensor | None = None


def least_error_stretch(inputs: Inputs, call: Observed, tap_weights: Tensor | float = 1.0) -> Tensor:
    """Returns the stretch of each weight range that leaves the least squared error in the weights.

    Under the table scheme that error includes the noise of the columns that the weights take.
    """
    weight = inputs.weight
    has_one_range = call.settings.granularity == "tensor"
    ranges = 1 if has_one_range else len(weight)
    candidates = torch.tensor([1 - 1 / gain for gain in _WEIGHT_GAINS], device=weight.device)
    errors = []
    for stretches in candidates.split(1 if has_one_range else max(1, _STACKED_WEIGHTS // weight.numel())):
        copies = weight.repeat(len(stretches), 1, 1, 1)
        stacked = inputs._replace(weight=copies, w_stretch=stretches.repeat_interleave(ranges))
        _, w, columns = quantized(stacked, call.settings)
        squares = (dequantize(w, None, None if columns is None else columns.levels) - copies).square()
        if columns is not None:
            squares += columns.noise[w.indices.permute(0, 3, 1, 2).long()] * w.grids[:, :, None, None, SCALE].square()
        squares = squares.unflatten(0, (len(stretches), -1)) * tap_weights
        errors.append(squares.reshape(len(stretches), ranges, -1).sum(2).nan_to_num(torch.inf))
    return candidates[torch.cat(errors).argmin(0)]


class _Bench:
    """Runs some of a layer's outputs on the sampled windows."""

    def __init__(self, layer: ApproximateLayer, call: Observed, sample: InputSample) -> None:
        self.sample = sample
        self.per_row = layer.activation_range.per_row
        self.x, self.counts = sample.windows()
        self.whole_weight = call.weight.detach().float()

        groups = call.settings.geometry.groups
        settings = layer.settings_for(self.whole_weight)
        self.settings = settings._replace(
            geometry=Geometry(groups=groups), padding=Padding(), rows="image" if self.per_row else "none"
        )
        step = 1 if groups > 1 or settings.granularity == "tensor" else -(-len(call.weight) // _MEASURED_OUTPUTS)
        self.weight = self.whole_weight[::step].contiguous()
        has_own_scales = settings.granularity != "tensor" and not self.per_row
        self.is_depthwise = groups > 1 and call.weight.shape[1] == 1 and has_own_scales
        self.table = layer.multiplier.for_kernels(self.x.device)
        is_learned = layer.quant.ranges == "learned"
        self.mean_weight = 1 if is_learned else _MEAN_WEIGHT
        self.weight_clipping_gain = 1 if is_learned else _CLIPPING_GAIN
        is_unbiased = layer.multiplier.is_exact() or settings.chooses_columns
        self.has_own_mean_error = layer.adder is not None or not is_unbiased

        self.wanted = float_product(self.x, self.weight, None, None, self.settings).flatten(1)
        if self.per_row:  # a norm follows, so a large token counts no more than a small one
            sizes = self.wanted.square().mean(1)
            self.counts = 1 / (sizes + 0.1 * sizes.median() + 1e-30)
        self.counts = self.counts / self.counts.sum()
        variances = self.counts @ (self.wanted - self.counts @ self.wanted).square()
        if self.per_row:
            variances = variances.mean().expand_as(variances)
        quiet_share = _QUIET_DEPTHWISE_OUTPUT if self.is_depthwise else _QUIET_OUTPUT
        self.output_weights = 1 / (variances + quiet_share * variances.mean() + 1e-30) / len(variances)

    def mean_by_channel(self, x: Tensor) -> Tensor:
        return self.counts @ x.mean((2, 3))

    def inputs(self, x: Tensor, weight: Tensor, bias: Tensor | None, bounds: Bounds, shares: Tensor | None) -> Inputs:
        if shares is not None:
            shares = torch.nn.functional.pad(shares, (0, TABLE_SIDE - len(shares))).to(x.device, torch.float32)
        return inputs_for(self.table, x, weight, x.new_tensor(bounds), bias=bias, shares=shares)


class _Trial:
    """One equalizer, with the best clipping that has been found for it."""

    def __init__(self, bench: _Bench, equalizer: Equalizer | None, of_half: bool = False) -> None:
        self.bench = bench
        self.equalizer = equalizer
        self.x = bench.x
        self.weight = bench.weight
        self.bias = None
        lows, highs = bench.sample.extremes(of_half)
        if equalizer is not None:
            self.x = equalizer.inputs(bench.x)
            self.weight, self.bias = equalizer.operands(bench.weight, None)
            lows, highs = (equalizer.inputs(ends[..., None, None]).flatten(1) for ends in (lows, highs))
        self.call_extremes = list(zip(lows.amin(1).tolist(), highs.amax(1).tolist(), strict=True))
        low = min(extremes[0] for extremes in self.call_extremes)
        high = max(extremes[1] for extremes in self.call_extremes)
        self.extremes = (-float(low < 0), float(high > 0 or low >= 0)) if bench.per_row else (low, high)
        self.middle = 0.0 if bench.per_row else float(bench.mean_by_channel(self.x).mean())
        self._call = new_call(self.x, self.weight, bench.settings)
        self._distribution = self._sampled_values() if bench.settings.chooses_columns else None

        self.kept = 1.0  # the share of the inputs' range that is not clipped
        self.stretch: Tensor | None = None
        self.error = self._error(self.kept, None)

    def _sampled_values(self) -> tuple[Tensor, Tensor]:
        x = self.x.flatten(1)
        counts = self.bench.counts
        if self.bench.per_row:
            x = x / x.abs().amax(1, keepdim=True).clamp(min=1e-30)
            counts = torch.ones_like(counts)
        generator = torch.Generator().manual_seed(0)
        positions = torch.randint(x.numel(), (_VALUES_FOR_SHARES,), generator=generator, device="cpu").to(x.device)
        return x.flatten()[positions].cpu().double(), counts[positions // x.shape[1]].cpu().double()

    def bounds(self, kept: float) -> Bounds:
        """Clips the longer side of the range first."""
        low, high = self.extremes
        reach = kept * max(high - self.middle, self.middle - low)
        return self.extremes if kept == 1 else (max(low, self.middle - reach), min(high, self.middle + reach))

    def shares(self, kept: float) -> Tensor | None:
        if self._distribution is None:
            return None
        return index_shares(*self._distribution, self.bounds(kept), self.bench.settings.x_codes)

    def _inputs(self, weight: Tensor, kept: float) -> Inputs:
        return self.bench.inputs(self.x, weight, self.bias, self.bounds(kept), self.shares(kept))

    def _error(self, kept: float, stretch: Tensor | None) -> float:
        """Returns the mean squared error of the outputs, each as a share of its variance.

        On a uniform grid, the multiplier's own mean error is left out. `adapt` and retraining remove that for nothing,
        whereas clipping would have to be ruinous to hide it.
        """
        bench = self.bench
        inputs = self._inputs(self.weight, kept)._replace(w_stretch=stretch)
        errors = table_product(self._call, inputs, None, None).flatten(1) - bench.wanted
        means = bench.counts @ errors
        variances = bench.counts @ (errors - means).square()
        if bench.has_own_mean_error:
            x, w, _ = quantized(inputs, bench.settings)
            mean_x = (bench.counts @ dequantize(x, None, None).flatten(1)).view(1, *self.x.shape[1:])
            exact_means = float_product(mean_x, dequantize(w, None, None), self.bias, None, bench.settings)
            means = exact_means.flatten() - bench.counts @ bench.wanted
        return float(((variances + bench.mean_weight * means.square()) @ bench.output_weights).nan_to_num(torch.inf))

    def clip_inputs(self, finely: bool) -> None:
        """Clips more and more for as long as that may still pay."""
        errors = {1.0: self.error if self.kept == 1 else self._error(1.0, self.stretch)}
        for step in range(1, _COARSE_STEPS):
            error = errors[_COARSE_STEP**step] = self._error(_COARSE_STEP**step, self.stretch)
            if error > 1.5 * min(errors.values()):
                break
        best = min(errors, key=errors.__getitem__)
        for kept in (best * _COARSE_STEP**0.5, best / _COARSE_STEP**0.5) if finely else ():
            if kept < 1:
                errors[kept] = self._error(kept, self.stretch)
        best = min(errors, key=errors.__getitem__)
        self.kept = best if errors[best] < _CLIPPING_GAIN * errors[1.0] else 1.0
        self.error = errors[self.kept]

    def stretch_for(self, weight: Tensor) -> Tensor:
        """Returns the weights' best clipping, for which a weight counts by the power of the input that it meets."""
        powers = self.bench.mean_by_channel(self.x.square()).view(-1, weight.shape[1])
        tap_weights = powers.repeat_interleave(len(weight) // len(powers), 0)[..., None, None]
        inputs = self._inputs(weight, self.kept)._replace(x=self.x[:0], bias=None)
        return least_error_stretch(inputs, Observed(self.x, weight, None, None, None, self.bench.settings), tap_weights)

    def clip_weights(self) -> None:
        stretch = self.stretch_for(self.weight)
        error = self._error(self.kept, stretch)
        if error < self.bench.weight_clipping_gain * self.error:
            self.stretch = stretch
            self.error = error

    def setting(self) -> Setting:
        bounds = self.bounds(self.kept)
        stretch = self.stretch
        if stretch is not None and len(self.weight) < len(self.bench.whole_weight):
            weight = self.bench.whole_weight
            stretch = self.stretch_for(weight if self.equalizer is None else self.equalizer.operands(weight, None)[0])
        shrink = (1.0, 1.0) if self.kept == 1 or self.bench.per_row else shrink_for(bounds, self.call_extremes)
        return Setting(self.equalizer, bounds, shrink, self.extremes, self.shares(self.kept), stretch)


def _relative(values: Tensor) -> Tensor:
    return (values / values.max()).nan_to_num(1).clamp(min=_LEAST_SPREAD)


def _balancing_equalizer(bench: _Bench, centres: bool, of_half: bool) -> Equalizer:
    """Balances each channel's spread against its largest weight, as SmoothQuant does (Xiao et al., 2023)."""
    centre = bench.mean_by_channel(bench.x) if centres else bench.x.new_zeros(bench.x.shape[1])
    if bench.per_row:
        spreads = bench.mean_by_channel((bench.x - centre[:, None, None]).square()).sqrt()
    else:
        lows, highs = bench.sample.extremes(of_half)
        spreads = torch.maximum(highs.amax(0) - centre, centre - lows.amin(0))
    sizes = bench.whole_weight.abs().amax((2, 3))
    if bench.settings.granularity != "tensor":  # each output has a scale of its own
        sizes = sizes / sizes.amax(1, keepdim=True).clamp(min=1e-30)
    sizes = sizes.unflatten(0, (bench.settings.geometry.groups, -1)).amax(1).flatten()
    gain = (_relative(sizes) / _relative(spreads)).sqrt()
    gain = gain / gain.min()
    return Equalizer(gain, -centre * gain if centres else None)


def _filling_equalizer(bench: _Bench, negative_reach: float, of_half: bool) -> Equalizer:
    """Stretches each channel until it meets an end of the range from -negative_reach to 1.

    That costs a depthwise layer's weights nothing, since each output's own scale takes up its channel's gain.
    """
    lows, highs = bench.sample.extremes(of_half)
    spreads = torch.maximum(highs.amax(0), -lows.amin(0) / negative_reach)
    return Equalizer(1 / _relative(spreads))


def _candidates(bench: _Bench, may_centre: bool, has_negatives: bool) -> list[Callable[[bool], Equalizer]]:
    """Returns the ways to equalize, the plainest first. Each is told whether to fit itself to half of the images."""
    candidates: list[Callable[[bool], Equalizer]] = [partial(_balancing_equalizer, bench, False)]
    if bench.is_depthwise:
        reaches = _NEGATIVE_REACHES if has_negatives else _NEGATIVE_REACHES[:1]
        candidates += [partial(_filling_equalizer, bench, reach) for reach in reaches]
    if may_centre:
        candidates.append(partial(_balancing_equalizer, bench, True))
    return candidates


def _best_equalizer(bench: _Bench, may_centre: bool) -> Equalizer | None:
    """Returns the equalizer that lowers the error most, if any does.

    Each candidate is fitted to half of the images, since one that suits just those may clip a rare channel.
    """
    plain = _Trial(bench, None, of_half=True)
    plain.clip_inputs(finely=False)
    bar = _EQUALIZING_GAIN * plain.error
    best = None
    for candidate in _candidates(bench, may_centre, has_negatives=plain.extremes[0] < 0):
        trial = _Trial(bench, candidate(True), of_half=True)
        trial.clip_inputs(finely=False)
        if trial.error < bar:
            best = candidate(False)
            bar = _CLIPPING_GAIN * trial.error
    return best


@torch.no_grad()
def best_setting(layer: ApproximateLayer, call: Observed, sample: InputSample) -> Setting:
    """Returns the setting with the least output error for the layer's present multiplier and options."""
    with torch.autocast(call.weight.device.type, enabled=False):
        bench = _Bench(layer, call, sample)
        best = _Trial(bench, None)
        if best.error < _NEGLIGIBLE_ERROR:
            return best.setting()
        best.clip_inputs(finely=False)

        # A shift would turn the zeros of a ReLU, of padding or of skipped taps into other values.
        may_centre = best.extremes[0] < 0 and not call.settings.padding.adds_zeros and not layer.quant.skip_zeros
        equalizer = _best_equalizer(bench, may_centre) if best.error > _NEGLIGIBLE_ERROR else None
        if equalizer is not None:
            equalized = _Trial(bench, equalizer)
            equalized.clip_inputs(finely=False)
            if equalized.error < _EQUALIZING_GAIN * best.error:
                best = equalized
        best.clip_weights()
        best.clip_inputs(finely=True)
        return best.setting()
