"""This module holds drop-in replacements for torch's convolution and linear layers."""

from typing import Any

from torch import Tensor, nn
from torch.overrides import handle_torch_function

from amnn.adders.adder import Adder
from amnn.functional.estimators import Gradient
from amnn.functional.product import kernel_of
from amnn.multipliers.base import BaseMultiplier
from amnn.nn.approximate import ApproximateLayer, is_watched_whole
from amnn.quantization.config import QuantConfig


def sliding_of(*arguments: Any) -> tuple[Any, ...]:
    """Returns the fields of `Sliding` as a value that can be hashed."""
    return tuple(tuple(x) if type(x) is list else x for x in arguments) if list in map(type, arguments) else arguments


class WeightedLayer(ApproximateLayer):
    """A layer that owns its weight."""

    weight: Tensor
    bias: Any  # a tensor or None, which torch's own layers declare in different ways

    def as_image(self, input: Tensor) -> Tensor:
        """Returns the layer's input as NCHW."""
        raise NotImplementedError

    def as_kernel(self, weight: Tensor) -> Tensor:
        """Returns the layer's weight as OIHW."""
        return weight if weight.dim() == 4 else weight[:, :, None, None]

    def own_parameters(self) -> tuple[Tensor, Tensor | None] | None:
        return self.as_kernel(self.weight), self.bias

    def kernel_for(self, input: Tensor) -> str:
        """Returns the kernel that a call with this input would run. Setting the attribute `kernel` forces one."""
        weight = self.as_kernel(self.weight)
        return kernel_of(self.as_image(input), weight, self.settings_for(weight))

    def outputs(self) -> int:
        return len(self.weight)


class AMConv2d(WeightedLayer, nn.Conv2d):
    """An `nn.Conv2d` that multiplies quantized operands through a table.

    Args:
        multiplier: the table. Layers that are given the same object share it.
        quant: how operands are quantized.
        gradient: "ste", "slope", "weighted_slope", "difference", an object of `amnn.gradients`, or two tables.
        kernel: "auto" picks the fastest; the others give the same integers.
        adder: takes each product into its sum. By default sums are exact.
    """

    export_kind = "conv"
    _folded: tuple[Any, ...] = ()  # a BatchNorm, in a tuple because it is no submodule of this layer

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        multiplier: BaseMultiplier,
        quant: QuantConfig | None = None,
        gradient: Gradient = "ste",
        kernel: str = "auto",
        adder: Adder | None = None,
    ) -> None:
        sliding = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *sliding, bias, padding_mode, device, dtype)
        self.configure(multiplier, quant, gradient, kernel, self.weight.device, adder)

    def sliding(self) -> tuple[Any, ...]:
        return sliding_of(self.stride, self.padding, self.dilation, self.groups, self.padding_mode)

    def has_folded_norm(self) -> bool:
        return bool(self._folded)

    def _fold(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        for norm in self._folded:
            gain = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
            shift = -norm.running_mean if bias is None else bias - norm.running_mean
            weight = weight * gain[:, None, None, None]
            bias = shift * gain + (0 if norm.bias is None else norm.bias)
        return weight, bias

    def own_parameters(self) -> tuple[Tensor, Tensor | None] | None:
        return self._fold(self.weight, self.bias)

    def _conv_forward(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None
    ) -> Tensor:
        weight, bias = self._fold(weight, bias)
        if input.dim() == 3:
            return self.product(input[None], weight, bias, None if residual is None else residual[None])[0]
        return self.product(self.as_image(input), weight, bias, residual)

    def as_image(self, input: Tensor) -> Tensor:
        if input.dim() not in (3, 4):
            raise self.error(f"expected an input of 3 (unbatched) or 4 dimensions, got {tuple(input.shape)}")
        return input if input.dim() == 4 else input[None]

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        """Returns the convolution. `residual`, of the output's shape, is added in the same pass as the bias."""
        return self._conv_forward(input, self.weight, self.bias, residual)


class AMLinear(WeightedLayer, nn.Linear):
    """An `nn.Linear` that multiplies quantized operands through a table. The options are those of `AMConv2d`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        multiplier: BaseMultiplier,
        quant: QuantConfig | None = None,
        gradient: Gradient = "ste",
        kernel: str = "auto",
        adder: Adder | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.configure(multiplier, quant, gradient, kernel, self.weight.device, adder)

    def as_image(self, input: Tensor) -> Tensor:
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise self.error(
                f"expected {self.in_features} input features (channels), got the shape {tuple(input.shape)}"
            )
        return input.reshape(-1, self.in_features, 1, 1)

    def linear_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if is_watched_whole():
            return handle_torch_function(lambda x: self.linear_forward(x, weight, bias), (), input)
        outputs, features = weight.shape
        out = self.product(self.as_image(input), weight.view(outputs, features, 1, 1), bias)
        return out.reshape(*input.shape[:-1], outputs)

    def forward(self, input: Tensor) -> Tensor:
        return self.linear_forward(input, self.weight, self.bias)
