"""What every module that multiplies through a table holds and does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.convolution import Settings, table_convolution
from ..multipliers.base import BaseMultiplier
from ..ops.choice import KERNELS
from ..ops.formats import Plan
from ..ops.geometry import Geometry, Padding, checked_output_shape
from ..ops.registry import make_plan
from ..quantization.config import QuantConfig, code_formats, weight_granularity
from ..quantization.ranges import ActivationRange

GRADIENTS = ("ste",)

# Gets the input (NCHW), the weight (OIHW) and the settings of a call, just before the product.
Listener = Callable[[Tensor, Tensor, Settings], None]


def check_options(multiplier: BaseMultiplier, quant: QuantConfig | None, gradient: str, kernel: str) -> None:
    if not isinstance(multiplier, BaseMultiplier):
        raise TypeError(
            f"multiplier must be an amnn.Multiplier or amnn.LearnedMultiplier, not {type(multiplier).__name__}"
        )
    if quant is not None and not isinstance(quant, QuantConfig):
        raise TypeError(f"quant must be an amnn.QuantConfig, not {type(quant).__name__}")
    if gradient not in GRADIENTS:
        raise ValueError(f"unknown gradient {gradient!r}; choose from {', '.join(GRADIENTS)}")
    if kernel not in KERNELS:
        raise ValueError(f"unknown kernel {kernel!r}; choose from {', '.join(KERNELS)}")
    code_formats(quant or QuantConfig(), multiplier.bits, multiplier.signed)


class ApproximateLayer(nn.Module):
    """Mixed into a torch layer that has a `weight`."""

    weight: Tensor
    multiplier: BaseMultiplier
    activation_range: ActivationRange

    _name = ""  # in the converted model, for error messages
    _listener: Listener | None = None

    def _attach(self, multiplier: BaseMultiplier, quant: QuantConfig | None, gradient: str, kernel: str) -> None:
        check_options(multiplier, quant, gradient, kernel)
        device = self.weight.device
        self.multiplier = multiplier if device.type == "meta" else multiplier.to(device)
        self.quant, self.gradient, self.kernel = quant or QuantConfig(), gradient, kernel
        self.activation_range = ActivationRange("cpu" if device.type == "meta" else device).train(self.training)

    def _geometry(self) -> tuple[Geometry, Padding]:
        return Geometry(), Padding()

    def _kernel_weight(self) -> Tensor:
        """The weight that is quantized, as OIHW."""
        return self.weight if self.weight.dim() == 4 else self.weight[:, :, None, None]

    def _settings(self, w_shape: Sequence[int], sliding: tuple[Geometry, Padding] | None = None) -> Settings:
        multiplier, quant = self.multiplier, self.quant
        codes = code_formats(quant, multiplier._bits, multiplier._signed)
        table = multiplier._table_format(quant.skip_zeros)
        plan = self.kernel, multiplier._factors()[1]
        return Settings(*(sliding or self._geometry()), *codes, weight_granularity(quant, w_shape), table, *plan)

    def _kernel_for(self, x: Tensor, weight: Tensor, settings: Settings) -> str:
        """For an NCHW input and an OIHW weight."""
        x_shape = x.shape[0], *settings.padding.padded(*x.shape[2:]), x.shape[1]
        w_shape = weight.shape[0], *weight.shape[2:], weight.shape[1]
        per_kernel = settings.granularity == "kernel" and weight.shape[1] > 1
        wanted = Plan(settings.kernel, *self.multiplier._factors()[:2])
        shapes = x_shape, w_shape, self.multiplier._entries().shape
        return make_plan(x.device, *shapes, settings.geometry, settings.table, per_kernel, wanted).kernel

    def _as_image(self, input: Tensor) -> Tensor:
        """The layer's input as NCHW."""
        raise NotImplementedError

    def kernel_for(self, input: Tensor) -> str:
        """The kernel that a call with this input would run. Setting the attribute `kernel` forces one."""
        weight = self._kernel_weight()
        return self._kernel_for(self._as_image(input), weight, self._settings(weight.shape))

    def _error(self, cause: object) -> ValueError:
        return ValueError(f"{type(self).__name__}{f' {self._name!r}' if self._name else ''}: {cause}")

    def _checked_entries(self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        """The table, once every tensor is known to be on the input's device."""
        entries = self.multiplier._entries()
        if not x.is_floating_point():
            raise ValueError(f"the input must hold floats, not {x.dtype}")
        if entries.device != x.device and not entries.is_floating_point():
            entries = entries.to(x.device)  # a fixed table may serve models on several devices
        others = weight, bias, residual, entries, self.activation_range.bounds
        for name, other in zip(
            ("weight", "bias", "residual", "learned table", "activation range"), others, strict=True
        ):
            if other is not None and other.device != x.device:
                raise ValueError(f"the input is on the device {x.device}, but the {name} is on {other.device}")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"the bias must have the shape {tuple(weight.shape[:1])}, not {tuple(bias.shape)}")
        return entries

    def _product(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None = None,
        sliding: tuple[Geometry, Padding] | None = None,
    ) -> Tensor:
        """The convolution of an NCHW input with an OIHW weight. While calibrating, it is exact."""
        ranges = self.activation_range
        try:
            settings = self._settings(weight.shape, sliding)
            geometry, padding = settings.geometry, settings.padding
            entries = self._checked_entries(x, weight, bias, residual)
            shape = checked_output_shape(x.shape, weight.shape, geometry, padding)
            if residual is not None and residual.shape != shape:
                raise ValueError(f"the residual must have the output's shape {shape}, not {tuple(residual.shape)}")
            if ranges.observer is not None:
                padded = padding.apply(x)
                ranges.observer(x, padded.numel() - x.numel() if padding.adds_zeros else 0)
                out = torch.conv2d(padded, weight, bias, geometry.stride, 0, geometry.dilation, geometry.groups)
                return out if residual is None else out + residual
            bounds = ranges.current(x, self.quant.momentum, padding.adds_zeros)
            if self._listener is not None:
                self._listener(x, weight, settings)
            planes, _, check = self.multiplier._factors()
            check = None if check is None else check.to(x.device)
            return table_convolution(x, weight, bias, entries, residual, bounds, planes, check, settings)
        except ValueError as error:
            raise self._error(error) from None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """A float layer's checkpoint keeps the multiplier and resets the range, which belonged to other weights."""
        own = {name: getattr(self, name) for name in ("multiplier", "activation_range")}
        keys = [key[len(prefix) :].split(".")[0] for key in state_dict if key.startswith(prefix)]
        if keys and not own.keys() & set(keys):
            self.activation_range.reset()
            for name, module in own.items():
                state_dict.update(module.state_dict(prefix=f"{prefix}{name}.", keep_vars=True))
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def approximate_layers(model: nn.Module) -> dict[str, ApproximateLayer]:
    """By name; an error if there is none."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, ApproximateLayer)}
    if not layers:
        raise ValueError("the model has no approximate layers; call amnn.convert(model, multiplier) first")
    return layers
