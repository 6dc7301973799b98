"""Changing a module's class in place, so that it keeps its parameters, its hooks and every reference to it."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from .layers import WeightedLayer, sliding_of
from .other_layers import AMConv1d, sliding_1d


def _blank(*bases: type) -> Any:
    return object.__new__(derived_class(*bases))


_classes: dict[tuple[type, ...], type] = {}


def derived_class(*bases: type) -> type:
    """A class with these bases that can be pickled, though no module holds it."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, bases, self.__getstate__()

    name = next((base for base in bases if not base.__module__.startswith("amnn.nn")), bases[-1]).__name__
    if bases not in _classes:
        _classes[bases] = type(name, bases, {"__reduce_ex__": reduce, "__module__": __name__})
    return _classes[bases]


def base_named(module: nn.Module, name: str) -> type[nn.Module] | None:
    """The class with this full name, if the module is one."""
    return next((base for base in type(module).__mro__ if f"{base.__module__}.{base.__name__}" == name), None)


class _Redirect(TorchFunctionMode):
    """Sends the first convolution or `F.linear` on a weight of the layer's shape through the layer's table."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer, self.approximate, self.exact, self.inside = layer, 0, 0, False

    def _conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        sliding = sliding_of(stride, padding, dilation, groups, "zeros")
        out = self.layer.product(self.layer.as_image(input), weight, bias, None, sliding)
        return out if input.dim() == 4 else out[0]

    def _conv1d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        return AMConv1d._conv_forward(
            self.layer, input, weight, bias, sliding_1d(stride, padding, dilation, groups, "zeros")
        )

    def _linear(self, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        return self.layer.linear_forward(input, weight, bias)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.inside or not (func is torch.conv2d or func is torch.conv1d or func is nn.functional.linear):
            return func(*args, **kwargs)
        weight = args[1] if len(args) > 1 else kwargs["weight"]
        if self.approximate or weight.shape != self.layer.weight.shape:
            self.exact += 1
            return func(*args, **kwargs)
        own = self._conv2d if func is torch.conv2d else self._conv1d if func is torch.conv1d else self._linear
        return own(*args, **kwargs)


class OwnForward(nn.Module):
    """Goes in front of a subclass that has a `forward` of its own, which may call torch's functions directly."""

    def own_parameters(self) -> None:
        """Such a forward may compute the weight that it uses."""

    def product(self: Any, *arguments: Any) -> Tensor:
        mode = self.__dict__.get("_redirect") or _Redirect(self)
        mode.approximate, mode.inside = mode.approximate + 1, True
        out = super().product(*arguments)  # type: ignore[misc]
        mode.inside = False
        return out

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        mode = self._redirect = _Redirect(self)
        try:
            with mode:
                out = super().forward(*arguments, **options)
        finally:
            self._redirect = None
        if (mode.exact or not mode.approximate) and not torch.compiler.is_compiling():
            part = "some of its products stay" if mode.approximate else "it stays"
            warnings.warn(f"{self.label} has a forward of its own, and {part} exact; see amnn.report", stacklevel=2)
        return out


def reclass(module: nn.Module, base: type[nn.Module], new: type[nn.Module]) -> None:
    """Puts `new` in front of `base` among the module's classes. What a subclass overrides stays in force."""
    if isinstance(module, new):
        return
    own = parametrize.type_before_parametrizations(module)
    overrides = any(getattr(own, name, None) is not getattr(base, name, None) for name in ("forward", "_conv_forward"))
    replacement = new if issubclass(new, base) else derived_class(new, base)
    if own is base or (
        own.__module__.startswith(("amnn.", "torch.")) and own.__name__ in ("Conv2d", "NonDynamicallyQuantizableLinear")
    ):
        result = replacement
    else:
        front = [OwnForward] if overrides and issubclass(new, WeightedLayer) else []
        result = derived_class(*front, own, replacement)
    if own is not type(module):  # torch keeps a parametrized module's properties in a class of its own
        result = type(type(module).__name__, (result,), dict(vars(type(module))))
    module.__class__ = result
