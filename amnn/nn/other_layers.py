"""This module holds what `convert` makes of `Conv1d`, `ConvTranspose2d` and Hugging Face's linear `Conv1D`."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from amnn.kernels.geometry import Sliding
from amnn.nn.layers import WeightedLayer


def sliding_1d(stride: Any, padding: Any, dilation: Any, groups: int, mode: str) -> tuple[Any, ...]:
    """Returns the fields of `Sliding` for a convolution over images of one row."""

    def pair(first: int, value: Any) -> Any:
        return value if isinstance(value, str) else (first, value if isinstance(value, int) else value[0])

    return pair(1, stride), pair(0, padding), pair(1, dilation), groups, mode


class AMConv1d(WeightedLayer, nn.Conv1d):
    export_kind = "conv1d"

    def sliding(self) -> tuple[Any, ...]:
        return sliding_1d(self.stride, self.padding, self.dilation, self.groups, self.padding_mode)

    def as_image(self, input: Tensor) -> Tensor:
        if input.dim() not in (2, 3):
            raise self.error(f"expected an input of 2 (unbatched) or 3 dimensions, got {tuple(input.shape)}")
        return input[:, :, None] if input.dim() == 3 else input[None, :, None]

    def as_kernel(self, weight: Tensor) -> Tensor:
        return weight[:, :, None]

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None, sliding: Any = None) -> Tensor:
        out = self.product(self.as_image(input), self.as_kernel(weight), bias, None, sliding)[:, :, 0]
        return out if input.dim() == 3 else out[0]


class AMConvTranspose2d(WeightedLayer, nn.ConvTranspose2d):
    """Multiplies each input pixel with every tap, as a 1x1 convolution, and adds the results up where they overlap.

    So no inserted zero and no padding is ever an operand. Each tap of an output counts as an output of the product.
    """

    export_kind = "conv_transpose"

    def sliding(self) -> Sliding:
        return Sliding(groups=self.groups)

    def outputs(self) -> int:
        return self.weight[0].numel() * self.groups

    def as_image(self, input: Tensor) -> Tensor:
        if input.dim() not in (3, 4):
            raise self.error(f"expected an input of 3 (unbatched) or 4 dimensions, got {tuple(input.shape)}")
        return input if input.dim() == 4 else input[None]

    def as_kernel(self, weight: Tensor) -> Tensor:
        return weight.flatten(1).unflatten(0, (self.groups, -1)).mT.flatten(0, 1)[:, :, None, None]

    def own_parameters(self) -> tuple[Tensor, None]:
        return self.as_kernel(self.weight), None

    def after_product(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        names = "kernel_size", "stride", "padding", "output_padding", "dilation"
        arrays = {} if self.bias is None else {"overlap_bias": self.bias}
        return {"overlap": {name: list(getattr(self, name)) for name in names}}, arrays

    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        x = self.as_image(input)
        kernel = self.kernel_size
        stride = self.stride
        dilation = self.dilation
        taps = self.product(x, self.as_kernel(self.weight), None).flatten(2)
        unpadded_size = [
            (n - 1) * s + d * (k - 1) + 1 for n, s, d, k in zip(x.shape[2:], stride, dilation, kernel, strict=True)
        ]
        top, left = self.padding
        extra = self._output_padding(input, output_size, stride, self.padding, kernel, 2, dilation)
        out = F.pad(
            F.fold(taps, tuple(unpadded_size), kernel, dilation, 0, stride),
            (-left, extra[1] - left, -top, extra[0] - top),
        )
        out = out if self.bias is None else out + self.bias[:, None, None].to(out.dtype)
        return out if input.dim() == 4 else out[0]


class AMTransposedLinear(WeightedLayer):
    """A linear layer whose weight is [input, output]."""

    bias: Tensor

    def outputs(self) -> int:
        return self.weight.shape[1]

    def as_image(self, input: Tensor) -> Tensor:
        return input.reshape(-1, input.shape[-1], 1, 1)

    def as_kernel(self, weight: Tensor) -> Tensor:
        return weight.T[:, :, None, None]

    def forward(self, x: Tensor) -> Tensor:
        return self.product(self.as_image(x), self.as_kernel(self.weight), self.bias).reshape(
            *x.shape[:-1], self.outputs()
        )
