"""This module sets a converted model's ranges from what the float model computes on some batches."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from amnn.deploy.description import without_input
from amnn.functional.product import inputs_for
from amnn.kernels.numbers.stairs import Stairs
from amnn.methods.calibration.input_sample import InputSample
from amnn.methods.calibration.range_search import Setting, best_setting, least_error_stretch
from amnn.native.internals import is_sharded
from amnn.native.structs import TABLE_SIDE
from amnn.nn.approximate import ApproximateLayer, Observed, approximate_layers
from amnn.quantization.equalizer import Equalizer
from amnn.quantization.numbers.base import MOST_SCALED_BITS
from amnn.quantization.statistics import METHODS, Statistics
from amnn.running.batches import Forward, each_feed
from amnn.running.modes import bypassed, evaluating, observing


def _is_measured(layer: ApproximateLayer, call: Observed) -> bool:
    """Returns whether sampled windows can stand for the layer: its weights stay, and no scale spans windows."""
    is_one_window = call.x.shape[2:] == (1, 1) and not any(call.settings.padding.sides)
    return layer.export_kind != "attention" and (is_one_window or not layer.activation_range.per_row)


class Calibration:
    """What the float model's layers see on some batches. It can set their ranges again for other multipliers.

    With `for_any_options`, it also keeps what layers need once they are given the table scheme or learned ranges.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        method: str,
        percentile: float,
        forward: Forward | None = None,
        for_any_options: bool = False,
    ) -> None:
        check_method(method, percentile)
        self._method = method
        self._percentile = percentile
        self._for_any_options = for_any_options
        self._layers = approximate_layers(model)
        self._statistics: dict[str, Statistics] = {}
        self._samples: dict[str, InputSample] = {}
        self._calls: dict[str, Observed] = {}
        for feed in each_feed(model, batches, forward):
            with observing(model, self._observe), bypassed(model), evaluating(model):
                feed(model)
        if not self._calls:
            raise ValueError("calibration saw no data: the batches are empty, or never reach an approximate layer")
        self.unseen = [name for name, layer in self._layers.items() if not (name in self._calls or layer.may_be_unused)]

    def _start_observing(self, name: str, call: Observed) -> None:
        layer = self._layers[name]
        is_measured = self._method == "auto" and _is_measured(layer, call)
        if is_measured:
            self._samples[name] = InputSample(call, layer.activation_range.per_row)
        clips = not layer.activation_range.per_row and (self._method != "minmax" or layer.quant.ranges == "learned")
        needs_histogram = (clips or call.settings.chooses_columns) and not is_measured
        self._statistics[name] = Statistics(needs_histogram or self._for_any_options)
        # FSDP frees a weight after the call.
        weight = call.weight.detach().clone() if is_sharded(layer) else call.weight.detach()
        self._calls[name] = without_input(call._replace(weight=weight, bias=None))

    def _observe(self, name: str, call: Observed, _: Tensor) -> None:
        x = call.x
        padding = call.settings.padding
        if not x.numel():
            return
        if name not in self._calls:
            self._start_observing(name, call)
        height, width = padding.padded(x.shape[2], x.shape[3])
        padding_zeros = x.shape[0] * x.shape[1] * height * width - x.numel() if padding.adds_zeros else 0
        self._statistics[name].add(x, padding_zeros)
        if name in self._samples:
            self._samples[name].add(call)

    def _setting_by_rule(self, name: str, layer: ApproximateLayer, method: str) -> Setting:
        """Returns the setting that follows from the distribution of the inputs and of the weights alone."""
        statistics = self._statistics[name]
        seen = self._calls[name]
        settings = layer.settings_for(seen.weight)._replace(
            geometry=seen.settings.geometry, padding=seen.settings.padding
        )
        table = layer.multiplier.for_kernels(seen.x.device)
        codes = settings.x_codes if table.x_stairs is None else Stairs(*table.x_stairs.cpu())
        extremes, shrink = statistics.choose("minmax", self._percentile, codes)
        if layer.activation_range.per_row:
            low, high = extremes
            bounds = extremes = (-float(low < 0), float(high > 0 or low >= 0))
        else:
            bounds, shrink = statistics.choose(method, self._percentile, codes)
        if layer.quant.ranges == "learned":
            bounds = statistics.least_error(*bounds, codes)
        shares = statistics.shares(bounds, settings.x_codes) if settings.chooses_columns else None
        if layer.weight_range.stretch is None:
            return Setting(None, bounds, shrink, extremes, shares)
        inputs = inputs_for(table, seen.x, seen.weight, seen.x.new_tensor(bounds).float())
        if shares is not None:
            inputs = inputs._replace(
                shares=nn.functional.pad(shares, (0, TABLE_SIDE - len(shares))).to(inputs.x_bounds)
            )
        stretch = least_error_stretch(inputs, seen._replace(settings=settings))
        return Setting(None, bounds, shrink, extremes, shares, stretch)

    def setting_for(self, name: str, layer: ApproximateLayer, rule: str | None = None) -> Setting | None:
        """Returns the setting for the layer's present multiplier and options, or None if the layer did not run.

        A `rule` takes the place of the measurement in a layer that has one range.
        """
        if name not in self._calls:
            return None
        numbers = layer.multiplier.numbers
        if layer.quant.block or (numbers is not None and min(operand.bits for operand in numbers) > MOST_SCALED_BITS):
            return self._setting_by_rule(name, layer, "minmax")  # these formats make no use of a range
        with _naming(layer), torch.inference_mode(False), torch.no_grad():  # later training saves an equalizer's gain
            if name not in self._samples:
                return self._setting_by_rule(name, layer, "mse" if self._method == "auto" else self._method)
            if rule is not None and not layer.activation_range.per_row:
                return self._setting_by_rule(name, layer, rule)
            return best_setting(layer, self._calls[name], self._samples[name])

    def with_all_tensors(self, name: str, layer: ApproximateLayer, setting: Setting) -> Setting:
        """Returns a setting that does the same, but has every tensor that a measured choice can have."""
        if name not in self._samples:
            return setting
        ones = torch.ones_like(self._samples[name].lows[0])
        equalizer = setting.equalizer or Equalizer(ones)
        equalizer = Equalizer(equalizer.gain, 0 * ones if equalizer.shift is None else equalizer.shift)
        stretch = ones.new_zeros(layer.weight_rows()) if setting.weight_stretch is None else setting.weight_stretch
        return setting._replace(equalizer=equalizer, weight_stretch=stretch)


@contextmanager
def _naming(layer: ApproximateLayer) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise layer.error(error) from None


def apply_setting(layer: ApproximateLayer, setting: Setting | None) -> None:
    """Gives the layer what calibration has chosen for it. A nudge of its weights goes if their grid changes."""
    if setting is None:
        return
    if not layer.activation_range.is_set():  # nothing can have been trained through the table yet
        layer.note_float_weights()
    if layer.correction is not None and (layer.equalizer is not None or setting.equalizer is not None):
        layer.correction.nudge = None
    with torch.inference_mode(False), torch.no_grad():
        layer.set_equalizer(copy.deepcopy(setting.equalizer))
        layer.weight_range.set_clipping(None if setting.weight_stretch is None else setting.weight_stretch.clone())
    layer.activation_range.set(setting.bounds, setting.shrink, setting.extremes)
    layer.weight_range.set_shares(setting.shares)


def check_method(method: str, percentile: float) -> None:
    """Raises a ValueError unless these are options of `calibrate`."""
    if method not in METHODS:
        raise ValueError(f"unknown calibration method {method!r}; choose from {', '.join(METHODS)}")
    if not 50 < percentile <= 100:
        raise ValueError(f"percentile must be above 50 and at most 100, not {percentile}")


def calibrate_layers(model: nn.Module, calibration: Calibration, ranks_may_differ: bool) -> None:
    """Sets all layers' ranges. If other ranks may choose differently, all get tensors that can hold any choice."""
    if calibration.unseen:
        warnings.warn(
            f"these layers did not run in eval mode, so they were not calibrated: {calibration.unseen}", stacklevel=3
        )
    layers = approximate_layers(model)
    settings = {name: calibration.setting_for(name, layer) for name, layer in layers.items()}
    for name, layer in layers.items():
        setting = settings[name]
        if ranks_may_differ and setting is not None:
            setting = calibration.with_all_tensors(name, layer, setting)
        apply_setting(layer, setting)


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    method: str = "auto",
    percentile: float = 99.9,
    forward: Forward | None = None,
) -> None:
    """Sets every approximate layer's ranges from what the float model computes on `batches`.

    The model runs in eval mode with exact products. Its weights do not change, and on an error nothing does.

    Args:
        batches: read once and moved to the model's device. Each is a tensor, an (input, label) pair, a pair of
            several inputs and a label, a mapping of keyword arguments or a list of images. A tensor or a mapping is
            one batch.
        forward: for any other batch; `forward(model, batch)` runs the model.
        method: "auto" clips each layer's operands, and equalizes or centres its input channels, where that lowers the
            measured error of its output. "minmax", "percentile" and "mse" apply one rule to every layer's inputs.
        percentile: with that method, each end of the range leaves out 100 - percentile percent of the values.
    """
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    calibration = Calibration(model, batches, method, percentile, forward)
    calibrate_layers(model, calibration, ranks_may_differ=is_distributed and torch.distributed.get_world_size() > 1)
