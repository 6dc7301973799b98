"""This module holds the geometry of a convolution, as one value."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

PAD_MODES = ("zeros", "reflect", "replicate", "circular")

Size2d = int | Sequence[int]


class Padding(NamedTuple):
    """Sizes in the order of `torch.nn.functional.pad`; `mode` is a position in `PAD_MODES`."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0
    mode: int = 0

    @property
    def sides(self) -> tuple[int, int, int, int]:
        return self.left, self.right, self.top, self.bottom

    @property
    def is_like_torch(self) -> bool:
        """Whether torch's convolution can supply it itself, since it is zeros and the same on opposite sides."""
        return self.mode == 0 and self.left == self.right and self.top == self.bottom

    @property
    def adds_zeros(self) -> bool:
        return self.mode == 0 and self.left + self.right + self.top + self.bottom > 0

    def padded(self, height: int, width: int) -> tuple[int, int]:
        return height + self.top + self.bottom, width + self.left + self.right

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(x, self.sides, PAD_MODES[self.mode] if self.mode else "constant")

    def check(self, height: int, width: int) -> None:
        mode = PAD_MODES[self.mode]
        spare = min(height - max(self.top, self.bottom), width - max(self.left, self.right))
        if (mode == "reflect" and spare < 1) or (mode == "circular" and spare < 0):
            limit = "smaller than" if mode == "reflect" else "at most"
            raise ValueError(
                f"{mode} padding {self.sides} (left, right, top, bottom) must be {limit} "
                f"the input's side, but the input is {height} x {width}"
            )


class IndexShape(NamedTuple):
    """The shape of NHWC indices. A weight's images are its outputs, and its channels those of one group."""

    images: int
    height: int
    width: int
    channels: int


class Geometry(NamedTuple):
    """How a kernel slides over an input that is already padded."""

    stride_h: int = 1
    stride_w: int = 1
    dilation_h: int = 1
    dilation_w: int = 1
    groups: int = 1

    @property
    def stride(self) -> tuple[int, int]:
        return self.stride_h, self.stride_w

    @property
    def dilation(self) -> tuple[int, int]:
        return self.dilation_h, self.dilation_w

    def output_size(self, size: Sequence[int], kernel: Sequence[int]) -> tuple[int, int]:
        return (
            (size[0] - self.dilation_h * (kernel[0] - 1) - 1) // self.stride_h + 1,
            (size[1] - self.dilation_w * (kernel[1] - 1) - 1) // self.stride_w + 1,
        )


def _pair(name: str, value: Size2d, least: int) -> tuple[int, int]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, 2) or any(int(v) != v or v < least for v in values):
        raise ValueError(f"{name} must be one or two integers of at least {least}, not {value!r}")
    return int(values[0]), int(values[-1])


class Sliding(NamedTuple):
    """Arguments of `torch.nn.Conv2d`."""

    stride: Size2d = 1
    padding: str | Size2d = 0
    dilation: Size2d = 1
    groups: int = 1
    padding_mode: str = "zeros"


def resolve(kernel: Sequence[int], sliding: Sliding) -> tuple[Geometry, Padding]:
    stride, padding, dilation, groups, mode = sliding
    if groups < 1:
        raise ValueError(f"groups must be at least 1, not {groups}")
    geometry = Geometry(*_pair("stride", stride, 1), *_pair("dilation", dilation, 1), groups)
    if not isinstance(padding, str):
        height, width = (2 * side for side in _pair("padding", padding, 0))
    elif padding == "valid":
        height = width = 0
    elif padding == "same" and geometry.stride == (1, 1):
        height = geometry.dilation_h * (kernel[0] - 1)
        width = geometry.dilation_w * (kernel[1] - 1)
    else:
        raise ValueError(f"padding must be integers, 'valid', or 'same' with stride 1; got {padding!r}")
    return geometry, Padding(width // 2, width - width // 2, height // 2, height - height // 2, PAD_MODES.index(mode))


def checked_output_shape(
    x: Sequence[int], w: Sequence[int], geometry: Geometry, padding: Padding
) -> tuple[int, int, int, int]:
    """Returns the NCHW output shape for an NCHW input and OIHW weights, or raises an error if there is none."""
    if min(w) < 1 or w[0] % geometry.groups:
        raise ValueError(f"weights of shape {tuple(w)} do not divide into {geometry.groups} non-empty groups")
    if x[1] != w[1] * geometry.groups:
        raise ValueError(f"expected {w[1] * geometry.groups} input channels, got {x[1]} (input {tuple(x)})")
    padding.check(x[2], x[3])
    size = geometry.output_size(padding.padded(x[2], x[3]), w[2:])
    if min(*size, x[2], x[3]) < 1:
        raise ValueError(
            f"an input of {x[2]} x {x[3]} with padding {padding.sides} is too small "
            f"for a {w[2]} x {w[3]} kernel with dilation {geometry.dilation}"
        )
    return x[0], w[0], *size


def is_channels_last(x: torch.Tensor) -> bool:
    """Returns whether channels are the fastest dimension. As in torch, strides decide where a size of 1 allows both."""
    _, channel, _, column = x.stride()
    return channel <= column and column >= x.shape[1] > 1


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, int, int, int]:
    """Returns the strides of an NCHW tensor without gaps."""
    _, channels, height, width = shape
    if channels_last:
        return channels * height * width, 1, width * channels, channels
    return channels * height * width, height * width, width, 1
