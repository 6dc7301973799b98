"""What every module that multiplies through a table holds and does."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..functional.estimators import Estimator, GivenTables, Gradient, estimator_of
from ..functional.product import Quantized, call_for, float_product, quantized, settings_for, table_product
from ..multipliers.base import BaseMultiplier
from ..ops.choice import check_kernel
from ..ops.geometry import Sliding
from ..ops.rows import divided, scales_of
from ..ops.settings import Inputs, Motion, Settings
from ..quantization.config import QuantConfig, code_formats
from ..quantization.ranges import ActivationRange
from ..quantization.state import leave_meta
from ..quantization.weights import WeightRange
from ..storage import check_version
from .correction import Correction

PICKLE_VERSION = 2

_GradientTables = GivenTables  # pickles of version 1 name it here
_OPTIONS = "multiplier", "quant", "gradient", "kernel"


class Observed(NamedTuple):
    """One product as a convolution, with an NCHW input and an OIHW weight."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    active: Tensor | None  # for attention, the NHWC taps that are not masked
    settings: Settings
    scales: Tensor | None = None  # with token ranges, what each row of `x` has been divided by


def _with_divided_rows(call: Observed) -> Observed:
    """What hooks see under token ranges: a product with one range, whose rows are then multiplied by their scales."""
    scales = scales_of(call.x, call.settings)
    return call._replace(x=divided(call.x, scales), settings=call.settings._replace(rows="none"), scales=scales)


ProductHook = Callable[["ApproximateLayer", Observed, Tensor], Tensor | None]


def check_options(multiplier: BaseMultiplier, quant: QuantConfig | None, gradient: Gradient, kernel: str) -> None:
    if not isinstance(multiplier, BaseMultiplier):
        raise TypeError(
            f"multiplier must be an amnn.Multiplier or amnn.TrainableMultiplier, not {type(multiplier).__name__}"
        )
    if quant is not None and not isinstance(quant, QuantConfig):
        raise TypeError(f"quant must be an amnn.QuantConfig, not {type(quant).__name__}")
    estimator_of(gradient, multiplier.table_format.shape)
    check_kernel(kernel)
    if code_formats(quant or QuantConfig(), multiplier.table_format)[1].scheme_name == "table":
        multiplier.check_columns()


class ApproximateLayer(nn.Module):
    """Holds a multiplier, a quantizer for each operand and, after `amnn.adapt`, a correction.

    `multiplier`, `quant`, `gradient` and `kernel` can be assigned, and are checked as the constructor checks them.
    """

    multiplier: BaseMultiplier
    quant: QuantConfig
    kernel: str
    activation_range: ActivationRange
    weight_range: WeightRange
    correction: Correction | None

    label = ""  # its name in the converted model, for error messages
    is_bypassed = False
    export_kind = "linear"
    token_rows = "image"  # what has a scale of its own under token ranges
    may_be_unused = False  # since it was added on a guess about the model's code

    def configure(
        self,
        multiplier: BaseMultiplier,
        quant: QuantConfig | None,
        gradient: Gradient,
        kernel: str,
        device: torch.device,
    ) -> None:
        """Ranges that the layer has already are kept. A correction is dropped, since it was for another product."""
        check_options(multiplier, quant, gradient, kernel)
        quant, own = quant or QuantConfig(), torch.device("cpu") if device.type == "meta" else device
        if "activation_range" not in self._modules:
            self.activation_range, self._hooks = (
                ActivationRange(own).train(self.training),
                OrderedDict[int, ProductHook](),
            )
            self.weight_range = WeightRange().train(self.training)
        if multiplier is not self._modules.get("multiplier") or quant != vars(self).get("quant"):
            self.set_correction(None)
        super().__setattr__("multiplier", multiplier if device.type == "meta" else multiplier.to(device))
        vars(self).update(quant=quant, kernel=kernel)
        self._set_estimator(gradient, own)
        (x_codes, w_codes), learned = code_formats(quant, multiplier.table_format), quant.ranges == "learned"
        self.activation_range.set_per_row(quant.ranges == "token")
        self.activation_range.learn(int(learned), own)
        self.weight_range.learn(self.weight_rows() if learned else 0, own)
        self.weight_range.expect(x_codes if w_codes.scheme_name == "table" else None, own)

    def _set_estimator(self, gradient: Gradient, device: torch.device) -> None:
        estimator = estimator_of(gradient, self.multiplier.table_format.shape)
        self._modules.pop("_estimator", None)
        self._estimator: Estimator | None = estimator.to(device) if isinstance(estimator, nn.Module) else estimator
        vars(self)["_gradient"] = None if isinstance(estimator, nn.Module) else gradient

    @property
    def gradient(self) -> Gradient:
        """The estimator of the operands' gradients."""
        estimator = self._estimator
        return tuple(estimator.tables.clone()) if isinstance(estimator, GivenTables) else self._gradient or estimator  # type: ignore[return-value]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _OPTIONS or self._modules.get("multiplier") is None or self._modules["activation_range"] is None:
            return super().__setattr__(name, value)
        options = {option: value if option == name else getattr(self, option) for option in _OPTIONS}
        self.configure(**options, device=self.activation_range.bounds.device)

    def set_correction(self, correction: Correction | None) -> None:
        """None leaves no trace among the submodules."""
        self._modules.pop("correction", None)
        self.correction = correction

    def register_product_hook(self, hook: ProductHook) -> RemovableHandle:
        """Calls `hook(layer, call, output)` after each product. What it returns, unless None, replaces the output."""
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def outputs(self) -> int:
        """Their number, or 0 if it changes from call to call."""
        return 0

    def weight_rows(self) -> int:
        """How many ranges the weight has, if an output's kernels count as one."""
        return min(self.outputs(), 1) if self.quant.granularity == "tensor" else self.outputs()

    def sliding(self) -> Sequence[Any]:
        """The fields of `Sliding`."""
        return Sliding()

    def own_parameters(self) -> tuple[Tensor, Tensor | None] | None:
        """The OIHW weight and the bias, unless only a call tells what they are."""
        return None

    def after_product(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """For the export: the settings and arrays of what else the layer does."""
        return {}, {}

    def error(self, cause: object) -> ValueError:
        return ValueError(f"{type(self).__name__}{f' {self.label!r}' if self.label else ''}: {cause}")

    def describe(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Observed:
        """The product that a call with these tensors stands for."""
        weight, bias = (weight, bias) if self.correction is None else self.correction(weight, bias)
        return Observed(
            x, weight, bias, None, None, settings_for(self.multiplier, self.quant, self.kernel, self.sliding(), weight)
        )

    def _inputs(self, call: Observed, moves: bool) -> tuple[Inputs, Motion | None]:
        slots: Any = self._modules  # several times as fast as attributes
        table, ranges, quant = slots["multiplier"].for_kernels(call.x.device), slots["activation_range"], self.quant
        x = ranges.range_of(call.x, call.settings, quant) if moves else ranges.still(call.x)
        w = slots["weight_range"].range_of(call.weight, call.settings, quant)
        trained = x.values, w.values, call.bias, call.residual, table.entries, x.stretch, w.stretch
        return Inputs(*trained, x.bounds, w.bounds, w.shares, table.planes, table.check, call.active), x.motion

    def quantized(self, call: Observed) -> Quantized:
        """The operands of a call under the present ranges, which stay as they are."""
        return quantized(self._inputs(call, moves=False)[0], call.settings)

    def product(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None = None,
        sliding: Sequence[Any] | None = None,
        active: Tensor | None = None,
    ) -> Tensor:
        """The convolution of an NCHW input with an OIHW weight."""
        try:
            if self.correction is not None and not self.is_bypassed:
                weight, bias = self.correction(weight, bias)
            multiplier: Any = self._modules["multiplier"]
            rows = self.token_rows if self.quant.ranges == "token" else "none"
            call = call_for(x, weight, multiplier, self.quant, self.kernel, sliding or self.sliding(), rows)
            observed = Observed(x, weight, bias, residual, active, call.plan.settings)
            if self.is_bypassed:
                out = float_product(x, weight, bias, residual, observed.settings)
            else:
                out = table_product(call, *self._inputs(observed, rows == "none"), self._estimator)
            if self._hooks and rows != "none":
                observed = _with_divided_rows(observed)
            for hook in self._hooks.values():
                replacement = hook(self, observed, out)
                out = out if replacement is None else replacement
            return out
        except ValueError as error:
            raise self.error(error) from None

    def graph_key(self) -> tuple[Any, ...]:
        """What a CUDA graph of this module depends on, besides its tensors and submodules."""
        return self.quant, self.kernel, id(self._estimator), self.is_bypassed, *self._hooks

    def complete_float_state(self, state_dict: dict[str, Any], prefix: str) -> None:
        """A float layer's checkpoint keeps the multiplier and resets the ranges, which belonged to other weights."""
        own = {f"{prefix}{name}.": getattr(self, name) for name in ("multiplier", "activation_range", "weight_range")}
        if not any(key.startswith(tuple(own)) for key in state_dict):
            self.activation_range.reset()
            self.weight_range.reset()
            for start, module in own.items():
                state_dict.update(module.state_dict(prefix=start, keep_vars=True))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if any(key.startswith(prefix) for key in state_dict):
            if arguments[0].get("assign_to_params_buffers"):
                leave_meta(self)
            self.complete_float_state(state_dict, prefix)
            nudge = state_dict.get(f"{prefix}correction.nudge")
            if f"{prefix}correction.gain" not in state_dict:
                self.set_correction(None)
            elif self.correction is None or (self.correction.nudge is None) != (nudge is None):
                device = self.activation_range.bounds.device
                room = None if nudge is None else torch.empty_like(nudge, dtype=torch.float32, device=device)
                self.set_correction(Correction(self.outputs(), device, room))
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no product hooks, and is not bypassed."""
        return {**super().__getstate__(), "_hooks": OrderedDict(), "is_bypassed": False, "_pickled": PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.pop("_pickled", 1)
        check_version(version, PICKLE_VERSION, "the pickled layer")
        super().__setstate__(state)
        if version == 1:
            own = vars(self)
            own.update(label=own.pop("_name", ""), _hooks=OrderedDict(), correction=None)
            self.weight_range = WeightRange().train(self.training)
            if (tables := self._modules.pop("_own_gradients", None)) is not None:
                self._estimator = tables  # type: ignore[assignment]


def approximate_layers(model: nn.Module) -> dict[str, ApproximateLayer]:
    """By name; an error if there is none."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, ApproximateLayer)}
    if not layers:
        raise ValueError("the model has no approximate layers; call amnn.convert(model, multiplier) first")
    return layers
