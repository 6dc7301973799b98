"""This module holds the integer form of each of torch's operations.

A rule gets the node's arguments, with a `Value` for each tensor.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx

from amnn.deploy.integer.arithmetic import Arithmetic, Value, plain
from amnn.deploy.integer.functions import tabulated
from amnn.deploy.integer.steps import (
    Add,
    Concatenate,
    Gather,
    MaxPool,
    Multiply,
    Pad,
    Reshape,
    Slice,
    SumPool,
    Transpose,
    WideMultiply,
)
from amnn.deploy.integer.tracing import IMAGES, operation

_PRODUCT_BITS = 32  # that the two factors of an exact product may have together
_ELEMENTWISE = "gelu silu mish elu selu celu softplus hardswish hardsigmoid leaky_relu sigmoid tanh threshold"
_FLOAT_PRODUCTS = "conv1d conv2d convolution linear"


def _pair(value: Sequence[int], axes: int, neutral: int) -> list[int]:
    """Returns a setting for the height and the width. With one pooled axis, the height gets the neutral value."""
    return [value[0] if axes == 2 else neutral, value[-1]]


class Rules:
    """The rules, as they apply to one node of the graph."""

    def __init__(self, steps: Arithmetic, node: fx.Node) -> None:
        self.steps = steps
        self.node = node

    @property
    def shape(self) -> list[int]:
        """The shape of the node's result."""
        result = self.node.meta["val"]
        return list((result if isinstance(result, Tensor) else result[0]).shape)

    @property
    def input_shape(self) -> list[int]:
        return list(self.node.all_input_nodes[0].meta["val"].shape)

    def _axis(self, dim: int) -> int:
        if dim % len(self.input_shape) == 0:
            raise ValueError(f"{operation(self.node)} along the batch has no integer form")
        return dim % len(self.input_shape)

    def same(self, x: Value, *_: Any, **__: Any) -> Value:
        return x

    def clamp(self, x: Value, min: float | None = None, max: float | None = None) -> Value:
        if isinstance(min, Tensor | Value) or isinstance(max, Tensor | Value):
            raise ValueError("a clamp between tensors has no integer form")
        x = self.steps.settled(x) if x.step < 0 else x
        limits = (-math.inf if min is None else min, math.inf if max is None else max)
        low, high = torch.tensor([x.low, x.high], dtype=torch.float64).clamp(*limits).tolist()
        return x._replace(low=low, high=high)

    def batch_norm(
        self, x: Value, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, eps: float
    ) -> list[Value]:
        gain = (variance.double() + eps).rsqrt() * (1 if weight is None else weight)
        shape = -1, *[1] * (len(self.input_shape) - 2)
        return [self.steps.affine(x, gain.view(shape), ((0 if bias is None else bias) - mean * gain).view(shape))]

    def _per_image(self, constant: Any) -> Any:
        if isinstance(constant, Tensor) and constant.dim() == len(self.shape):
            if (constant != constant[:1]).any():
                raise ValueError("a constant that differs within the batch has no integer form")
            return constant[0]
        return constant

    def add(self, a: Any, b: Any, alpha: float = 1) -> Value:
        if not isinstance(a, Value):
            return self.steps.affine(b, alpha, self._per_image(a))
        if not isinstance(b, Value):
            return self.steps.affine(a, 1, alpha * self._per_image(b))
        a, b = self.steps.together(a, b if alpha == 1 else self.steps.affine(b, alpha, 0))
        return plain(self.steps.add(Add, a.step, b.step), a.scale)

    def mul(self, a: Any, b: Any) -> Value:
        a, b = (a, b) if isinstance(a, Value) else (b, a)
        if not isinstance(b, Value):
            return self.steps.affine(a, self._per_image(b), 0)
        factor_bits = max(self.steps.precision.bits, _PRODUCT_BITS // 2)
        a = self.steps.settled(a, factor_bits)
        b = self.steps.settled(b, factor_bits)
        shift = self.steps.width_of(a) + self.steps.width_of(b) - _PRODUCT_BITS
        if shift > 0:
            return plain(self.steps.add(WideMultiply, a.step, b.step, shift=shift), a.scale * b.scale * 2**shift)
        return plain(self.steps.add(Multiply, a.step, b.step), a.scale * b.scale)

    def div(self, a: Value, b: Any, rounding_mode: str | None = None) -> Value:
        if isinstance(b, Value) or rounding_mode:
            raise ValueError("a division by an activation, or one that rounds, has no integer form")
        return self.mul(a, 1 / b)

    def lookup(self, x: Value, *arguments: Any, **options: Any) -> Value:
        def function(inputs: Tensor) -> Tensor:
            assert callable(self.node.target)
            values = self.node.target(inputs, *arguments, **options)
            if not (values.is_floating_point() and values.isfinite().all()):
                raise ValueError(f"{operation(self.node)} is not a finite number everywhere, so it has no integer form")
            return values

        return tabulated(self.steps, x, function)

    def _pooled_axes(self) -> range:
        """Returns the last one or two axes, as the operation's name says."""
        dimensions = len(self.input_shape)
        return range(self._axis(dimensions - (1 if "1d" in operation(self.node) else 2)), dimensions)

    def max_pool(
        self,
        x: Value,
        kernel: Any,
        stride: Any = (),
        padding: Any = (0,),
        dilation: Any = (1,),
        ceil_mode: bool = False,
    ) -> Value:
        """Adds a maximum pooling.

        The step takes images, so other tensors are reshaped for it.
        """
        axes = self._pooled_axes()
        kernel, stride, dilation = (_pair(values, len(axes), 1) for values in (kernel, stride or kernel, dilation))
        padding = _pair(padding, len(axes), 0)
        input_size = _pair(self.input_shape[axes[0] :], len(axes), 1)
        output_size = _pair(self.shape[axes[0] :], len(axes), 1)
        sizes = zip(output_size, input_size, kernel, stride, padding, dilation, strict=True)
        after = [max(0, (out - 1) * s + d * (k - 1) + 1 - size - p) for out, size, k, s, p, d in sizes]

        x = self.steps.settled(x)
        is_image = len(self.shape) == 4
        if not is_image:
            x = self.steps.moved(Reshape, x, shape=[-1, math.prod(self.shape[1 : axes[0]]), *input_size])
        if any(padding + after):
            lowest = -(1 << self.steps.width_of(x) - 1)
            x = self.steps.moved(Pad, x, before=[0, 0, *padding], after=[0, 0, *after], mode="constant", value=lowest)
        x = self.steps.moved(MaxPool, x, kernel=kernel, stride=stride, dilation=dilation)
        return x if is_image else self.steps.moved(Reshape, x, shape=[-1, *self.shape[1:]])

    def adaptive_max_pool(self, x: Value, _: Any) -> list[Any]:
        axes = self._pooled_axes()
        if any(self.input_shape[axis] % self.shape[axis] for axis in axes):
            raise ValueError("adaptive maximum pooling has an integer form only where its windows are equally large")
        return [self.max_pool(x, [self.input_shape[axis] // self.shape[axis] for axis in axes]), None]

    def _sums(self, x: Value, windows: dict[int, tuple[Tensor, Tensor]]) -> tuple[int, Tensor]:
        """Returns the step, and the scale that makes means of its sums."""
        counts = torch.ones((), dtype=torch.float64)
        for axis, (starts, ends) in windows.items():
            counts = counts * (ends - starts).view(-1, *[1] * (len(self.input_shape) - 1 - axis))
        most_bits = 32 - int(counts.max()).bit_length()
        if most_bits < 4:
            raise ValueError(f"a sum of {counts.max():.0f} values would overflow 32 bits")
        x = self.steps.settled(x, most_bits)
        step = x.step
        for axis, (starts, ends) in windows.items():
            step = self.steps.add(SumPool, step, axis=axis, starts=starts.int(), ends=ends.int())
        return step, x.scale / counts

    def _pooled(self, step: int, scale: Tensor) -> Value:
        return plain(step, scale.flatten()[0] if (scale == scale.flatten()[0]).all() else scale)

    def avg_pool(self, x: Value, kernel: Any, stride: Any = (), padding: Any = (0,), *others: Any) -> Value:
        axes = self._pooled_axes()
        windows = {}
        settings = (_pair(values, 2, 0)[-len(axes) :] for values in (kernel, stride or kernel, padding))
        for axis, size, step, before in zip(axes, *settings, strict=True):
            starts = torch.arange(self.shape[axis]) * step - before
            windows[axis] = starts.clamp(min=0), (starts + size).clamp(max=self.input_shape[axis])
        total, scale = self._sums(x, windows)
        ones = torch.ones(1, *self.input_shape[axes[0] :], dtype=torch.float64)
        assert callable(self.node.target)
        return self._pooled(total, scale * self.node.target(ones, kernel, stride, padding, *others)[0])

    def adaptive_avg_pool(self, x: Value, _: Any) -> Value:
        windows = {}
        for axis in self._pooled_axes():
            ends = torch.arange(self.shape[axis] + 1) * self.input_shape[axis]
            windows[axis] = ends[:-1] // self.shape[axis], -(-ends[1:] // self.shape[axis])
        return self._pooled(*self._sums(x, windows))

    def mean(self, x: Value, dims: Sequence[int] = (0,), keepdim: bool = False, dtype: Any = None) -> Value:
        windows = {self._axis(d): (torch.tensor([0]), torch.tensor([self.input_shape[d]])) for d in dims or (0,)}
        return self.reshape(self._pooled(*self._sums(x, windows)))

    def upsample(self, x: Value, *arguments: Any) -> Value:
        """Adds a nearest upsampling.

        torch's own function, applied to the positions, says which one each output repeats.
        """
        assert callable(self.node.target)
        sizes = self.input_shape[2:]
        positions = torch.arange(math.prod(sizes), dtype=torch.float32).view(1, 1, *sizes)
        sources = torch.unravel_index(self.node.target(positions, *arguments)[0, 0].long(), sizes)
        x = self.steps.settled(x)
        for axis, places in enumerate(sources):
            along_axis = places.movedim(axis, 0).reshape(places.shape[axis], -1)[:, 0]
            x = self.steps.moved(Gather, x, axis=axis + 2, places=along_axis.int().contiguous())
        return x

    def cat(self, parts: Sequence[Any], dim: int = 0) -> Value:
        if not all(isinstance(part, Value) for part in parts):
            raise ValueError("a concatenation with a constant has no integer form")
        return self.steps.moved(Concatenate, *self.steps.together(*parts), axis=self._axis(dim))

    def pad(self, x: Value, sides: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
        before, after = (
            [0] * (len(self.shape) - len(sizes)) + sizes[::-1] for sizes in (list(sides[::2]), list(sides[1::2]))
        )
        if mode != "constant" and (any(before[:2] + after[:2]) or len(self.shape) not in (3, 4)):
            raise ValueError(f"{mode} padding has an integer form only along the one or two axes after the channels")
        if before[0] or after[0]:
            self._axis(0)
        x = self.steps.settled(x)
        code = (value or 0) / float(x.scale)
        if not abs(code) < 1 << self.steps.width_of(x) - 1:
            raise ValueError(f"the padding value {value} lies outside the tensor's range")
        return self.steps.moved(Pad, x, before=before, after=after, mode=mode, value=round(code))

    def slice(self, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
        start, end, step = slice(start, end, step).indices(self.input_shape[dim])
        if (start, end, step) == (0, self.input_shape[dim], 1):
            return x
        return self.steps.moved(Slice, self.steps.settled(x), axis=self._axis(dim), start=start, end=end, step=step)

    def split(self, x: Value, _: Any, dim: int = 0) -> list[Value]:
        x = self.steps.settled(x)
        ends = torch.tensor([0, *(part.shape[dim] for part in self.node.meta["val"])]).cumsum(0)
        return [self.slice(x, dim, start, end) for start, end in pairwise(ends.tolist())]

    def reshape(self, x: Value, *_: Any) -> Value:
        """Adds a reshape.

        Where only sizes of 1 come or go, each channel's scale can go on waiting.
        """
        before = self.input_shape
        after = self.shape
        if not after or after[0] % IMAGES:
            raise ValueError("a reshape that merges the images of a batch has no integer form")
        stays = before[0] == after[0] and math.prod(after[1:]) == x.scale.numel() >= x.offset.numel()
        if stays and x.step >= 0:
            reshaped = x._replace(
                scale=x.scale.reshape(after[1:]), offset=x.offset.expand_as(x.scale).reshape(after[1:])
            )
            return reshaped._replace(step=self.steps.add(Reshape, x.step, shape=[-1, *after[1:]]))
        return self.steps.moved(Reshape, self.steps.settled(x), shape=[-1, *after[1:]])

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        return self.steps.moved(Transpose, self.steps.settled(x), order=[0, *map(self._axis, order[1:])])

    def transpose(self, x: Value, first: int, second: int) -> Value:
        order = list(range(len(self.shape)))
        order[first], order[second] = order[second], order[first]
        return self.permute(x, order)


_RULES: dict[str, Callable[..., Any]] = {
    "clone alias detach contiguous dropout feature_dropout": Rules.same,
    "relu": lambda rules, x: rules.clamp(x, 0),
    "relu6": lambda rules, x: rules.clamp(x, 0, 6),
    "hardtanh": lambda rules, x, low=-1, high=1: rules.clamp(x, low, high),
    "clamp clamp_min clip": Rules.clamp,
    "_native_batch_norm_legit_no_training": Rules.batch_norm,
    "add": Rules.add,
    "sub": lambda rules, a, b, alpha=1: rules.add(a, b, -alpha),
    "mul": Rules.mul,
    "div": Rules.div,
    "max_pool1d max_pool2d": Rules.max_pool,
    "adaptive_max_pool1d adaptive_max_pool2d": Rules.adaptive_max_pool,
    "upsample_nearest1d upsample_nearest2d _upsample_nearest_exact1d _upsample_nearest_exact2d": Rules.upsample,
    "avg_pool1d avg_pool2d": Rules.avg_pool,
    "adaptive_avg_pool1d adaptive_avg_pool2d": Rules.adaptive_avg_pool,
    "mean": Rules.mean,
    "cat concat concatenate": Rules.cat,
    "pad": Rules.pad,
    "constant_pad_nd": lambda rules, x, sides, value=0: rules.pad(x, sides, "constant", value),
    "slice": Rules.slice,
    "select": lambda rules, x, dim, index: rules.reshape(
        rules.steps.settled(rules.slice(x, dim, index, index + 1 or None))
    ),
    "split split_with_sizes chunk": Rules.split,
    "view _unsafe_view reshape flatten squeeze unsqueeze": Rules.reshape,
    "permute": Rules.permute,
    "transpose": Rules.transpose,
    "getitem": lambda _, results, position: results[position],
    _ELEMENTWISE: Rules.lookup,
}


def applied(steps: Arithmetic, node: fx.Node, arguments: Any, options: Any) -> Any:
    name = operation(node)
    rule = next((rule for names, rule in _RULES.items() if name in names.split()), None)
    if (
        rule is None
        and torch.Tag.pointwise in getattr(node.target, "tags", ())
        and node.all_input_nodes == [*node.args[:1]]
    ):
        rule = Rules.lookup if sum(isinstance(x, Value) for x in arguments) == 1 else None
    if rule is None:
        advice = ""
        if name in _FLOAT_PRODUCTS.split():
            advice = "; convert this layer too, for instance to exact(8) with overrides="
        raise ValueError(f"{name} has no integer form{advice}")
    rules = Rules(steps, node)
    try:
        inspect.signature(rule).bind(rules, *arguments, **options)
    except TypeError as error:
        raise ValueError(f"{name} has no integer form with these arguments: {error}") from error
    return rule(rules, *arguments, **options)
