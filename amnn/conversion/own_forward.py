"""This module serves a `forward` that passes a converted layer's weight to `F.linear` or a convolution."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amnn.conversion.watching import Watched, Watcher, active, used_names
from amnn.native.internals import base_of
from amnn.nn.layers import AMConv2d, AMLinear, WeightedLayer, sliding_of
from amnn.nn.other_layers import AMConv1d, sliding_1d
from amnn.storage.migrations import EARLIER_ARITHMETIC


def _conv2d(
    layer: Any,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    sliding = sliding_of(stride, padding, dilation, groups, "zeros")
    out = layer.product(layer.as_image(input), weight, bias, None, sliding)
    return out if input.dim() == 4 else out[0]


def _conv1d(
    layer: Any,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    return AMConv1d._conv_forward(layer, input, weight, bias, sliding_1d(stride, padding, dilation, groups, "zeros"))


def _linear(layer: Any, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    return layer.linear_forward(input, weight, bias)


# For each of torch's functions: the class of layer that can stand in for it, and how that layer does.
_STAND_INS: dict[str, tuple[type, Callable[..., Tensor]]] = {
    "conv2d": (AMConv2d, _conv2d),
    "conv1d": (AMConv1d, _conv1d),
    "linear": (AMLinear, _linear),
}


def _weight_among(args: Any, kwargs: dict[str, Any]) -> Tensor:
    return args[1] if len(args) > 1 else kwargs["weight"]


class _OwnWeightWatcher(Watcher):
    """Sends the first convolution or `F.linear` on a weight of the layer's shape through the layer's table."""

    kind = "own_weight"
    names = frozenset(_STAND_INS)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.approximate_calls = 0
        self.exact_calls = 0
        self.is_inside_product = False

    def intercept(self, name: str, args: Any, kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        if self.is_inside_product:
            return call()
        layer_class, stand_in = _STAND_INS[name]
        is_own_kind = isinstance(self.module, layer_class)
        fits = is_own_kind and _weight_among(args, kwargs).shape == self.module.weight.shape
        if self.approximate_calls or not fits:
            self.exact_calls += 1
            return call()
        self.watch_recomputations()
        return stand_in(self.module, *args, **kwargs)


class OwnForward(Watched):
    """Goes in front of a layer that has a `forward` of its own, which may call torch's functions directly."""

    def own_parameters(self) -> None:
        """Returns None, since such a forward may compute the weight that it uses."""

    def _watcher(self) -> Any:
        watcher = active.own_weight
        return watcher if watcher is not None and watcher.module is self else None

    def product(self, *arguments: Any) -> Tensor:
        watcher = self._watcher() or _OwnWeightWatcher(self)
        watcher.approximate_calls += 1
        watcher.is_inside_product = True
        try:
            return super().product(*arguments)  # type: ignore[misc]
        finally:
            watcher.is_inside_product = False

    def watched(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._watcher() is not None:
            return function(*arguments, **options)
        watcher = _OwnWeightWatcher(self)
        out = watcher.run(function, *arguments, **options)
        if (watcher.exact_calls or not watcher.approximate_calls) and not torch.compiler.is_compiling():
            part = "some of its products stay" if watcher.approximate_calls else "it stays"
            warnings.warn(f"{self.label} has a forward of its own, and {part} exact; see amnn.report", stacklevel=2)
        return out

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return OwnForward.watched(self, super().forward, *arguments, **options)


class _BorrowedWeightWatcher(Watcher):
    """Sends a product with the weight of a layer inside the module through that layer's table."""

    kind = "borrowed_weights"
    names = frozenset([*_STAND_INS, "matmul", "__matmul__"])

    def _owner(self, weight: Tensor, layer_class: type) -> Any:
        for layer in self.module.modules():
            if isinstance(layer, layer_class) and layer._parameters.get("weight") is weight:  # type: ignore[attr-defined]
                return None if layer.arithmetic_version == EARLIER_ARITHMETIC else layer  # type: ignore[attr-defined]
        return None

    def intercept(self, name: str, args: Any, kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        if name in _STAND_INS:
            layer_class, stand_in = _STAND_INS[name]
            layer = self._owner(_weight_among(args, kwargs), layer_class)
            if layer is not None:
                self.watch_recomputations()
                return stand_in(layer, *args, **kwargs)
        elif len(args) == 2 and not kwargs and args[1].dim() == 2:
            weight = base_of(args[1])
            is_transposed = args[1].shape == weight.shape[::-1] and args[1].stride() == weight.stride()[::-1]
            if is_transposed and (layer := self._owner(weight, AMLinear)) is not None:
                self.watch_recomputations()
                return _linear(layer, args[0], weight)
        return call()


class BorrowedWeights(Watched):
    """Goes in front of a module that may multiply with the weight of one of its layers, without calling that layer."""

    def watched(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return _BorrowedWeightWatcher(self).run(partial(super().watched, function), *arguments, **options)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return _BorrowedWeightWatcher(self).run(super().forward, *arguments, **options)


def may_borrow_weights(module: nn.Module) -> bool:
    """Returns whether the module holds converted layers, and its code names both a weight and a product."""
    module_class: Any = type(module)
    names = used_names(module_class)
    if "weight" not in names or isinstance(module, WeightedLayer):
        return False
    multiplies = bool(names & _STAND_INS.keys()) or ("matmul" in names and "softmax" not in names)
    return multiplies and any(isinstance(inner, WeightedLayer) for inner in module.modules())
