"""This module defines what every module that multiplies through a table holds and does."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function
from torch.utils.hooks import RemovableHandle

from amnn.adders.adder import Adder
from amnn.adders.taps import datapath_for
from amnn.functional.estimators import Estimator, GivenTables, Gradient, description_of, estimator_of
from amnn.functional.low_rank import LowRank, low_rank_form
from amnn.functional.product import LayerCalls, Quantized, float_product, quantized, settings_for
from amnn.kernels.geometry import Sliding
from amnn.kernels.numbers.stairs import with_moved_knots
from amnn.kernels.settings import PLAIN_DATAPATH, Inputs, Motion, Settings
from amnn.kernels.token_scales import divided, scales_of
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.trainable import TrainableMultiplier
from amnn.native.internals import innermost_function_mode, is_sharded
from amnn.nn import layer_state
from amnn.nn.correction import Correction
from amnn.nn.options import check_options
from amnn.quantization.config import QuantConfig, code_formats
from amnn.quantization.equalizer import Equalizer
from amnn.quantization.ranges import ActivationRange
from amnn.quantization.state import leave_meta
from amnn.quantization.weights import WeightRange
from amnn.storage import migrations
from amnn.storage.files import check_version
from amnn.storage.packing import EXTRA_STATE, packed, unpacked

PICKLE_VERSION = 3
ARITHMETIC_VERSION = 3

_OPTIONS = "multiplier", "quant", "gradient", "kernel", "adder"


class Observed(NamedTuple):
    """One product as a convolution, with an NCHW input and an OIHW weight, as they are about to be quantized."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    active: Tensor | None  # for attention, the NHWC taps that are not masked
    settings: Settings
    scales: Tensor | None = None  # with token ranges, what each row of `x` has been divided by
    given_x: Tensor | None = None  # the input before it was equalized or divided
    sliding: Sequence[Any] | None = None  # the fields of `Sliding`


def _with_divided_rows(call: Observed) -> Observed:
    """Returns what hooks see under token ranges: a product with one range, whose rows are scaled afterwards."""
    scales = scales_of(call.x, call.settings)
    return call._replace(x=divided(call.x, scales), settings=call.settings._replace(rows="none"), scales=scales)


def is_watched_whole() -> bool:
    """Returns whether a watcher is running that wants to see a layer as one function of its input."""
    return getattr(innermost_function_mode(), "takes_layers_whole", False)


ProductHook = Callable[["ApproximateLayer", Observed, Tensor], Tensor | None]


class ApproximateLayer(nn.Module):
    """Holds a multiplier and a quantizer for each operand, and what `amnn.calibrate` and `amnn.adapt` add.

    `multiplier`, `quant`, `gradient`, `kernel` and `adder` can be assigned, and are checked as in the constructor.
    """

    multiplier: BaseMultiplier
    quant: QuantConfig  # with the choices that were left open made
    asked_quant: QuantConfig  # as the user gave it
    kernel: str
    activation_range: ActivationRange
    weight_range: WeightRange
    equalizer: Equalizer | None
    correction: Correction | None

    adder: Adder | None = None
    label = ""  # its name in the converted model, for error messages
    is_bypassed = False
    export_kind = "linear"
    token_rows = "image"  # what has a scale of its own under token ranges
    usual_ranges = "moving"  # if the user leaves them open
    may_be_unused = False  # since it was added on a guess about the model's code
    is_converted_by_default = False  # since `convert` was given no `kinds`
    shares_multiplier = True  # false if `convert` gave it a copy
    arithmetic_version = ARITHMETIC_VERSION  # lower while it holds the state of an earlier release
    _low_rank: LowRank | None = None  # no submodule, since it changes while torch goes through those to load a state
    _datapath = PLAIN_DATAPATH
    _agrees_with_other_ranks = False
    _load_errors: list[str] | None = None  # identifies the last call of `load_state_dict` that reached it

    def configure(
        self,
        multiplier: BaseMultiplier,
        quant: QuantConfig | None,
        gradient: Gradient,
        kernel: str,
        device: torch.device,
        adder: Adder | None = None,
    ) -> None:
        """Sets the layer's options. Its ranges stay, but what was fitted to another product is dropped."""
        check_options(multiplier, quant, gradient, kernel, adder)
        state_device = torch.device("cpu") if device.type == "meta" else device
        if "activation_range" not in self._modules:
            self.activation_range = ActivationRange(state_device).train(self.training)
            self.weight_range = WeightRange(state_device).train(self.training)
            self._hooks = OrderedDict[int, ProductHook]()
            self.set_equalizer(None)
        earlier_multiplier = self._modules.get("multiplier")
        super().__setattr__("multiplier", multiplier if device.type == "meta" else multiplier.to(device))
        if multiplier is not earlier_multiplier:
            if isinstance(earlier_multiplier, BaseMultiplier):
                earlier_multiplier.users.discard(self)
            multiplier.users.add(self)
        if multiplier is not earlier_multiplier or adder != self.adder:
            self._forget_table()
        if isinstance(multiplier, TrainableMultiplier):
            multiplier.note_start()
        vars(self).update(asked_quant=quant or QuantConfig(), kernel=kernel, adder=adder)
        self._set_estimator(gradient, state_device)
        self.use_quant(self._settled_quant())

    def _settled_quant(self) -> QuantConfig:
        return self.multiplier.settled(self.asked_quant, self.usual_ranges)

    def use_quant(self, quant: QuantConfig) -> None:
        """Gives the quantizers the tensors that these settled options need."""
        if quant != vars(self).get("quant"):
            self.set_correction(None)
            self.weight_range.clipping = None
        vars(self)["quant"] = quant
        device = self.activation_range.bounds.device
        x_codes, w_codes = code_formats(quant, self.multiplier.table_format)
        is_learned = quant.ranges == "learned"
        self.activation_range.set_kind(quant.ranges)
        numbers = self.multiplier.numbers
        has_thresholds = numbers is not None and numbers[0].has_thresholds
        self.activation_range.learn_knots(len(numbers[0].ascending_codes()) if numbers and has_thresholds else 0)
        self.activation_range.learn(int(is_learned), device)
        self.weight_range.learn(self.weight_rows() if is_learned else 0, device)
        self.weight_range.expect(x_codes if w_codes.scheme_name == "table" else None, device)

    def product_quant(self) -> QuantConfig:
        """Returns the options that the kernels get."""
        return self.quant

    def _forget_table(self) -> None:
        self.set_correction(None)
        self.weight_range.clipping = None
        self.note_float_weights()

    def expect_state(self, load_errors: list[str]) -> None:
        """Notes that the call of `load_state_dict` with this list of errors brings the layer's own state."""
        self._load_errors = load_errors

    def table_was_loaded(self, load_errors: list[str]) -> None:
        """Treats a table that was loaded into the multiplier as a new one, unless the layer's state came with it."""
        self._follow_multiplier()
        if load_errors is not self._load_errors:
            self._forget_table()
            self.use_quant(self._settled_quant())

    def replace_frozen(self, frozen: BaseMultiplier) -> None:
        """Takes the fixed result of its trainable multiplier, and keeps everything else."""
        self.multiplier.users.discard(self)
        super().__setattr__("multiplier", frozen.to(self.activation_range.bounds.device))
        frozen.users.add(self)
        self._follow_multiplier()

    def _main_parameter(self) -> Tensor | None:
        return max(self.parameters(recurse=False), key=Tensor.numel, default=None)

    def note_float_weights(self) -> None:
        """Remembers the present weights as those of the float model."""
        self.weight_range.note_float_weights(self._main_parameter())

    def is_retrained(self) -> bool:
        """Returns whether its weights have been trained since it got its multiplier."""
        return self.weight_range.differs_from_float_weights(self._main_parameter())

    def is_calibrated(self) -> bool:
        """Returns whether calibration or training has given it a range.

        That with which token ranges start does not count.
        """
        ranges = self.activation_range
        return bool(ranges.extremes.any()) if ranges.per_row else ranges.is_set()

    def has_folded_norm(self) -> bool:
        """Returns whether a BatchNorm is part of its weight and bias."""
        return False

    def gradient_description(self) -> Any:
        """Returns its `gradient` as plain values."""
        return description_of(self._estimator)

    def _set_estimator(self, gradient: Gradient, device: torch.device) -> None:
        estimator = estimator_of(gradient, self.multiplier.table_format.shape)
        self._modules.pop("_estimator", None)
        self._estimator: Estimator | None = estimator.to(device) if isinstance(estimator, nn.Module) else estimator
        vars(self)["_gradient"] = None if isinstance(estimator, nn.Module) else gradient
        self._follow_multiplier()

    def _follow_multiplier(self) -> None:
        """Works out the datapath, and any factors of per-pair gradients, for the present multiplier and options."""
        self._datapath = datapath_for(self.multiplier, self.adder, self.asked_quant.block)
        self._calls = LayerCalls()
        low_rank = low_rank_form(self._estimator, self.multiplier)
        vars(self)["_low_rank"] = None if low_rank is None else low_rank.to(self.activation_range.bounds.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._calls = LayerCalls()  # which would keep tensors alive on the device that the layer leaves
        if self._low_rank is not None:
            self._low_rank._apply(fn)
        return super()._apply(fn, recurse)

    @property
    def gradient(self) -> Gradient:
        """The estimator of the operands' gradients."""
        estimator = self._estimator
        return tuple(estimator.tables.clone()) if isinstance(estimator, GivenTables) else self._gradient or estimator  # type: ignore[return-value]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _OPTIONS or self._modules.get("multiplier") is None or self._modules["activation_range"] is None:
            return super().__setattr__(name, value)
        options = {option: value if option == name else getattr(self, option) for option in _OPTIONS}
        options["quant"] = value if name == "quant" else self.asked_quant
        self.configure(**options, device=self.activation_range.bounds.device)

    def set_correction(self, correction: Correction | None) -> None:
        """Sets the correction. None leaves no trace among the submodules."""
        self._modules.pop("correction", None)
        self.correction = correction

    def set_equalizer(self, equalizer: Equalizer | None) -> None:
        """Sets the equalizer. None leaves no trace among the submodules."""
        self._modules.pop("equalizer", None)
        self.equalizer = equalizer

    def register_product_hook(self, hook: ProductHook) -> RemovableHandle:
        """Calls `hook(layer, call, output)` after each product. What it returns, unless None, replaces the output."""
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def outputs(self) -> int:
        """Returns the number of its outputs, or 0 if that changes from call to call."""
        return 0

    def weight_rows(self) -> int:
        """Returns how many ranges the weight has, if an output's kernels count as one."""
        return min(self.outputs(), 1) if self.quant.granularity == "tensor" else self.outputs()

    def sliding(self) -> Sequence[Any]:
        """Returns the fields of `Sliding`."""
        return Sliding()

    def own_parameters(self) -> tuple[Tensor, Tensor | None] | None:
        """Returns the OIHW weight and the bias, unless only a call tells what they are."""
        return None

    def after_product(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Returns the settings and arrays of what else the layer does, for the export."""
        return {}, {}

    def error(self, cause: object) -> ValueError:
        return ValueError(f"{type(self).__name__}{f' {self.label!r}' if self.label else ''}: {cause}")

    def _prepared(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the operands and the bias after the equalizer and the correction."""
        if self.equalizer is not None:
            x = self.equalizer.inputs(x)
            weight, bias = self.equalizer.operands(weight, bias)
        if self.correction is not None:
            weight, bias = self.correction(weight, bias)
        return x, weight, bias

    def prepared(self, call: Observed) -> Observed:
        """Returns the approximate product that takes the place of a bypassed one."""
        x, weight, bias = self._prepared(call.x if call.given_x is None else call.given_x, call.weight, call.bias)
        if call.scales is None:
            return call._replace(x=x, weight=weight, bias=bias)
        settings = call.settings._replace(rows=self.token_rows)
        return _with_divided_rows(call._replace(x=x, weight=weight, bias=bias, settings=settings))

    def settings_for(self, weight: Tensor, sliding: Sequence[Any] | None = None) -> Settings:
        """Returns the settings of a product with this OIHW weight."""
        options = self.multiplier, self.product_quant(), self.kernel, sliding or self.sliding()
        return settings_for(*options, weight, datapath=self._datapath)

    def describe(self, x: Tensor | None, weight: Tensor, bias: Tensor | None) -> Observed:
        """Returns the product that a call with these tensors stands for. None stands for an empty batch."""
        settings = self.settings_for(weight)
        if x is None:
            x = weight.new_empty(0, weight.shape[1] * settings.geometry.groups, 1, 1)
        return self.prepared(Observed(x, weight, bias, None, None, settings))

    def _agree_with_other_ranks(self) -> None:
        """Takes the first rank's calibration.

        FSDP leaves buffers alone, so ranks that were calibrated on different batches would differ for good.
        """
        modules = [self.activation_range, self.weight_range, self.equalizer, self.correction]
        for buffer in (buffer for module in modules if module is not None for buffer in module.buffers()):
            torch.distributed.broadcast(buffer, 0)
        self._agrees_with_other_ranks = True

    def _inputs(self, call: Observed, moves: bool) -> tuple[Inputs, Motion | None]:
        slots: Any = self._modules  # several times as fast as attributes
        table = slots["multiplier"].for_kernels(call.x.device)
        ranges = slots["activation_range"]
        quant = self.quant
        x = ranges.range_of(call.x, call.settings, quant, is_sharded(self)) if moves else ranges.still(call.x)
        w = slots["weight_range"].range_of(call.weight, call.settings, quant)
        x_stairs = table.x_stairs
        if x_stairs is not None and ranges.knots is not None:
            x_stairs = with_moved_knots(x_stairs, ranges.knots)
        trained = (
            x.values,
            w.values,
            call.bias,
            call.residual,
            table.entries,
            x.stretch,
            w.stretch,
            x_stairs,
            table.w_stairs,
        )
        return Inputs(*trained, x.bounds, w.bounds, w.shares, table.planes, table.check, call.active), x.motion

    def inputs(self, call: Observed) -> Inputs:
        """Returns the tensors that the kernels get for a call, under the present ranges."""
        return self._inputs(call, moves=False)[0]

    def quantized(self, call: Observed) -> Quantized:
        """Returns the operands of a call under the present ranges, which stay as they are."""
        return quantized(self.inputs(call), call.settings)

    def product(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None = None,
        sliding: Sequence[Any] | None = None,
        active: Tensor | None = None,
    ) -> Tensor:
        """Returns the convolution of an NCHW input with an OIHW weight."""
        if is_watched_whole():
            return handle_torch_function(lambda x: self.product(x, weight, bias, residual, sliding, active), (), x)
        given_x = x
        sliding = sliding or self.sliding()
        try:
            if self.training and is_sharded(self) and not self._agrees_with_other_ranks:
                self._agree_with_other_ranks()
            multiplier: Any = self._modules["multiplier"]
            rows = self.token_rows if self.quant.ranges == "token" else "none"
            options = self.product_quant(), self.kernel, sliding, rows, self._datapath
            call = self._calls.call_for(x, weight, multiplier, *options)
            if not self.is_bypassed:
                x, weight, bias = self._prepared(x, weight, bias)
            observed = Observed(x, weight, bias, residual, active, call.plan.settings, None, given_x, sliding)
            if self.is_bypassed:
                out = float_product(x, weight, bias, residual, observed.settings)
            else:
                inputs, motion = self._inputs(observed, rows == "none")
                out = self._calls.product(call, inputs, motion, self._low_rank or self._estimator)
            if self._hooks and rows != "none":
                observed = _with_divided_rows(observed)
            for hook in self._hooks.values():
                replacement = hook(self, observed, out)
                out = out if replacement is None else replacement
            return out
        except ValueError as error:
            raise self.error(error) from None

    def graph_key(self) -> tuple[Any, ...]:
        """Returns what a CUDA graph of this module depends on, besides its tensors and submodules."""
        estimators = id(self._estimator), id(self._low_rank)
        return (
            self.quant,
            self.kernel,
            self._datapath,
            *estimators,
            self.is_bypassed,
            self.arithmetic_version,
            *self._hooks,
        )

    def get_extra_state(self) -> Tensor:
        return packed(layer_state.conversion_of(self))

    def set_extra_state(self, state: Tensor) -> None:
        self.arithmetic_version = unpacked(state)["arithmetic_version"]

    def complete_float_state(self, state_dict: dict[str, Any], prefix: str) -> bool:
        """Adds the layer's own keys to a float layer's checkpoint, and returns whether it was one.

        The multiplier stays. The ranges are reset, since they belonged to other weights.
        """
        children = {
            f"{prefix}{name}.": getattr(self, name) for name in ("multiplier", "activation_range", "weight_range")
        }
        if any(key.startswith(tuple(children)) for key in state_dict):
            return False
        self.activation_range.reset()
        self.weight_range.reset()
        self.arithmetic_version = ARITHMETIC_VERSION
        for child_prefix, child in children.items():
            state_dict.update(child.state_dict(prefix=child_prefix, keep_vars=True))
        state_dict[prefix + EXTRA_STATE] = self.get_extra_state()
        return True

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if not any(key.startswith(prefix) for key in state_dict):
            return super()._load_from_state_dict(state_dict, prefix, *arguments)
        metadata, *_, errors = arguments
        self.expect_state(errors)
        earlier_ranges = self.asked_quant.ranges if self.asked_quant.ranges == "token" else "moving"
        conflicts = layer_state.differences(self, state_dict, prefix, earlier_ranges)
        if conflicts:
            raise RuntimeError(f"cannot load the layer {prefix[:-1]!r}: {'; '.join(conflicts)}")
        if metadata.get("assign_to_params_buffers"):
            leave_meta(self)
        if layer_state.is_earlier_state(state_dict, prefix):
            layer_state.follow_earlier_state(self, state_dict, prefix, earlier_ranges)
        is_float = self.complete_float_state(state_dict, prefix)
        layer_state.make_room(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if is_float:
            self.note_float_weights()
        return None

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state of a copy, which has no product hooks and is not bypassed."""
        fresh = {"_hooks": OrderedDict(), "is_bypassed": False, "_load_errors": None, "_pickled": PICKLE_VERSION}
        made_anew = "_low_rank", "_datapath", "_calls"
        return {**{key: value for key, value in super().__getstate__().items() if key not in made_anew}, **fresh}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.pop("_pickled", 1)
        check_version(version, PICKLE_VERSION, "the pickled layer")
        if version < PICKLE_VERSION:
            weight_range = WeightRange(state["_modules"]["activation_range"].bounds.device).train(state["training"])
            migrations.upgrade_pickled_layer(state, version, weight_range)
        super().__setstate__(state)
        self.multiplier.users.add(self)
        self._follow_multiplier()


def approximate_layers(model: nn.Module) -> dict[str, ApproximateLayer]:
    """Returns the model's approximate layers by name, and raises an error if there is none."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, ApproximateLayer)}
    if not layers:
        raise ValueError("the model has no approximate layers; call amnn.convert(model, multiplier) first")
    return layers
