"""What every module that multiplies through a table holds and does."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..functional.convolution import Call, output_dtype, output_is_channels_last, table_convolution
from ..functional.estimators import Gradient, resolve_gradient
from ..functional.prepared import may_skip_dispatcher, prepare
from ..functional.settings import Inputs, Settings, make_settings
from ..multipliers.base import BaseMultiplier
from ..ops import backends
from ..ops.choice import check_kernel
from ..ops.formats import Plan
from ..ops.geometry import checked_output_shape
from ..ops.registry import make_plan
from ..quantization.config import QuantConfig, code_formats
from ..quantization.ranges import ActivationRange
from ..quantization.state import FixedDtypeModule


class Observed(NamedTuple):
    """One product as a convolution: NCHW and OIHW operands and, for attention, the NHWC taps that are not masked."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    active: Tensor | None
    settings: Settings


# Checked calls on a GPU, by everything that the checks depend on. Layers of the same shape share an entry.
_known_calls: dict[tuple[Any, ...], Call] = {}
_MAX_KNOWN_CALLS = 4096


def check_options(multiplier: BaseMultiplier, quant: QuantConfig | None, gradient: Gradient, kernel: str) -> None:
    if not isinstance(multiplier, BaseMultiplier):
        raise TypeError(
            f"multiplier must be an amnn.Multiplier or amnn.LearnedMultiplier, not {type(multiplier).__name__}"
        )
    if quant is not None and not isinstance(quant, QuantConfig):
        raise TypeError(f"quant must be an amnn.QuantConfig, not {type(quant).__name__}")
    resolve_gradient(gradient, [1 << bits for bits in multiplier.bits])
    check_kernel(kernel)
    code_formats(quant or QuantConfig(), multiplier.bits, multiplier.signed)


class _GradientTables(FixedDtypeModule):
    """The user's dT/dx and dT/dw. Like the other options of a layer, they are not in its state_dict."""

    tables: Tensor

    def __init__(self, tables: Tensor) -> None:
        super().__init__()
        self._register_constant("tables", tables)


class ApproximateLayer(nn.Module):
    """Holds a multiplier and the range of its row operand."""

    multiplier: BaseMultiplier
    activation_range: ActivationRange

    _name = ""  # in the converted model, for error messages
    _listener: Callable[[Observed], None] | None = None
    _remap: Callable[[Tensor, Settings], Tensor] | None = None  # of the weight, before it is quantized

    def _attach(
        self,
        multiplier: BaseMultiplier,
        quant: QuantConfig | None,
        gradient: Gradient,
        kernel: str,
        device: torch.device,
    ) -> None:
        """A range that the layer has already is kept."""
        check_options(multiplier, quant, gradient, kernel)
        self.multiplier = multiplier if device.type == "meta" else multiplier.to(device)
        self.quant, self.gradient, self.kernel = quant or QuantConfig(), gradient, kernel
        if not hasattr(self, "activation_range"):
            self.activation_range = ActivationRange("cpu" if device.type == "meta" else device).train(self.training)

    @property
    def gradient(self) -> Gradient:
        """The estimator of the operands' gradients. It can be assigned."""
        return self._gradient if self._own_gradients is None else tuple(self._own_gradients.tables.clone())

    @gradient.setter
    def gradient(self, gradient: Gradient) -> None:
        self._estimator, tables = resolve_gradient(gradient, [1 << bits for bits in self.multiplier.bits])
        self._gradient = gradient if tables is None else "tables"
        vars(self).pop("_own_gradients", None), self._modules.pop("_own_gradients", None)
        self._own_gradients = None if tables is None else _GradientTables(tables).to(self.multiplier.format.device)

    def _sliding(self) -> tuple[Any, ...]:
        """The stride, padding, dilation, groups and padding mode, as `nn.Conv2d` holds them."""
        return 1, 0, 1, 1, "zeros"

    def _own_parameters(self) -> tuple[Tensor, Tensor | None] | None:
        """The OIHW weight that is quantized and the bias, unless only a call tells what they are."""
        return None

    def _settings(self, w_shape: Sequence[int], sliding: tuple[Any, ...] | None = None) -> Settings:
        return make_settings(self.multiplier, self.quant, self.kernel, w_shape, sliding or self._sliding())

    def _kernel_for(self, x: Tensor, weight: Tensor, settings: Settings) -> str:
        """For an NCHW input and an OIHW weight."""
        x_shape = x.shape[0], *settings.padding.padded(*x.shape[2:]), x.shape[1]
        w_shape = weight.shape[0], *weight.shape[2:], weight.shape[1]
        per_kernel = settings.granularity == "kernel" and weight.shape[1] > 1
        wanted = Plan(settings.kernel, *self.multiplier._factors()[:2])
        shapes = x_shape, w_shape, self.multiplier._entries().shape
        return make_plan(x.device, *shapes, settings.geometry, settings.table, per_kernel, wanted).kernel

    def _error(self, cause: object) -> ValueError:
        return ValueError(f"{type(self).__name__}{f' {self._name!r}' if self._name else ''}: {cause}")

    def _checked_call(self, inputs: Inputs, sliding: tuple[Any, ...], dtype: torch.dtype) -> Call:
        x, weight, bias, entries, residual, bounds = inputs[:6]
        if not x.is_floating_point():
            raise ValueError(f"the input must hold floats, not {x.dtype}")
        others = {"weight": weight, "bias": bias, "residual": residual, "table": entries, "activation range": bounds}
        for name, other in others.items():
            if other is not None and other.device != x.device:
                raise ValueError(f"the input is on the device {x.device}, but the {name} is on {other.device}")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"the bias must have the shape {tuple(weight.shape[:1])}, not {tuple(bias.shape)}")
        settings = self._settings(weight.shape, sliding)
        shape = checked_output_shape(x.shape, weight.shape, settings.geometry, settings.padding)
        if residual is not None and residual.shape != shape:
            raise ValueError(f"the residual must have the output's shape {shape}, not {tuple(residual.shape)}")
        return Call(settings, dtype, output_is_channels_last(x, weight))

    def _call(
        self, inputs: Inputs, sliding: tuple[Any, ...], multiplier: BaseMultiplier, layout: tuple[int, ...]
    ) -> Call:
        dtype = output_dtype(inputs.x)
        if not (inputs.x.is_cuda and may_skip_dispatcher(inputs.x, inputs.weight)):
            return self._checked_call(inputs, sliding, dtype)
        tensors = [t if t is None else (t.shape, t.stride(), t.dtype, t.get_device()) for t in inputs[:-1]]
        options = self.quant, self.kernel, multiplier._signed, multiplier._output_bits, layout, backends.forced()
        key = *tensors, sliding, dtype, options
        call = _known_calls.get(key)
        if call is None:
            call = self._checked_call(inputs, sliding, dtype)
            if len(_known_calls) >= _MAX_KNOWN_CALLS:
                _known_calls.clear()
            call = _known_calls[key] = call._replace(prepared=prepare(inputs, *call[:3]))
        return call if call.prepared is None or call.prepared.backend.is_current() else call._replace(prepared=None)

    def _product(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None = None,
        sliding: tuple[Any, ...] | None = None,
    ) -> Tensor:
        """The convolution of an NCHW input with an OIHW weight. While calibrating, it is exact."""
        ranges, multiplier = self.activation_range, self.multiplier
        entries, planes, layout, check = multiplier._operands(x.device)
        try:
            if self._remap is not None:
                weight = self._remap(weight, self._settings(weight.shape, sliding))
            inputs = Inputs(x, weight, bias, entries, residual, ranges.bounds, planes, check)
            call = self._call(inputs, sliding or self._sliding(), multiplier, layout)
            geometry, padding = call.settings[:2]
            if ranges.observer is not None:
                padded = padding.apply(x)
                ranges.observer(x, padded.numel() - x.numel() if padding.adds_zeros else 0)
                out = torch.conv2d(padded, weight, bias, geometry.stride, 0, geometry.dilation, geometry.groups)
                return out if residual is None else out + residual
            track = None if call.prepared is None else call.prepared.track_range
            bounds = ranges.current(x, self.quant.momentum, padding.adds_zeros, track)
            if self._listener is not None:
                self._listener(Observed(x, weight, bias, None, call.settings))
            tables = None if self._own_gradients is None else self._own_gradients.tables.to(x.device)
            return table_convolution(
                Inputs(x, weight, bias, entries, residual, bounds, planes, check), call, self._estimator, tables
            )
        except ValueError as error:
            raise self._error(error) from None

    def _complete_float_state(self, state_dict: dict[str, Any], prefix: str) -> None:
        """A float layer's checkpoint keeps the multiplier and resets the range, which belonged to other weights."""
        own = {f"{prefix}{name}.": getattr(self, name) for name in ("multiplier", "activation_range")}
        if not any(key.startswith(tuple(own)) for key in state_dict):
            self.activation_range.reset()
            for start, module in own.items():
                state_dict.update(module.state_dict(prefix=start, keep_vars=True))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if any(key.startswith(prefix) for key in state_dict):
            self._complete_float_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def approximate_layers(model: nn.Module) -> dict[str, ApproximateLayer]:
    """By name; an error if there is none."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, ApproximateLayer)}
    if not layers:
        raise ValueError("the model has no approximate layers; call amnn.convert(model, multiplier) first")
    return layers
