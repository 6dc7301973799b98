"""This module changes a module's class in place, so that its parameters, hooks and references all stay."""

from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from amnn.conversion.own_forward import OwnForward
from amnn.conversion.watching import Watched
from amnn.fusion.combined_classes import combined_class
from amnn.nn.layers import WeightedLayer

_FORWARD_METHODS = "forward", "_conv_forward"
_STOCK_SUBCLASSES = "Conv2d", "NonDynamicallyQuantizableLinear"  # of torch and amnn, which add nothing that must stay


def base_named(module: nn.Module, name: str) -> type[nn.Module] | None:
    """Returns the class with this full name, if the module is one."""
    return next((base for base in type(module).__mro__ if f"{base.__module__}.{base.__name__}" == name), None)


def _stored_forwards(module: nn.Module) -> list[str]:
    """Returns the attributes that hold the class's `forward` bound to this module, as accelerate's hooks keep it."""
    forward = type(module).forward
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, MethodType) and value.__self__ is module and value.__func__ is forward
    ]


def set_class(module: nn.Module, new_class: type[nn.Module]) -> None:
    """Changes the module's class, also for whatever has stored the old class's `forward` in the module."""
    stored = _stored_forwards(module)
    module.__class__ = new_class
    for name in stored:
        vars(module)[name] = MethodType(new_class.forward, module)


def _hides_its_forward(module: nn.Module) -> bool:
    """Returns whether the module has a `forward` of its own, which may hold on to that of its old class."""
    return "forward" in vars(module) and not _stored_forwards(module)


def _call_watched(module: Watched, forward: Any, *arguments: Any, **options: Any) -> Any:
    return module.watched(forward, *arguments, **options)


def reclass(module: nn.Module, base: type[nn.Module], new: type[nn.Module]) -> None:
    """Puts `new` in front of `base` among the module's classes. What a subclass overrides stays in force."""
    if isinstance(module, new):
        return
    own_class = parametrize.type_before_parametrizations(module)
    overrides = any(getattr(own_class, name, None) is not getattr(base, name, None) for name in _FORWARD_METHODS)
    is_wrapped = _hides_its_forward(module)
    is_stock = own_class.__module__.startswith(("amnn.", "torch.")) and own_class.__name__ in _STOCK_SUBCLASSES
    bases = [new if issubclass(new, base) else combined_class(new, base)]
    if not (own_class is base or is_stock):
        bases.insert(0, own_class)
    if issubclass(new, WeightedLayer) and (is_wrapped or (overrides and not is_stock)):
        bases.insert(0, OwnForward)
    result = bases[0] if len(bases) == 1 else combined_class(*bases)
    if own_class is not type(module):  # torch keeps a parametrized module's properties in a class of its own
        result = type(type(module).__name__, (result,), dict(vars(type(module))))
    set_class(module, result)
    wrapper = vars(module).get("forward")
    if is_wrapped and isinstance(module, Watched) and getattr(wrapper, "func", None) is not _call_watched:
        vars(module)["forward"] = partial(_call_watched, module, wrapper)
