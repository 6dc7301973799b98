"""This module watches torch's functions while a module's own `forward` runs, to send some of them through a table."""

import dis
import inspect
import threading
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from amnn.fusion.combined_classes import OWN_LAYER_PACKAGES
from amnn.native.internals import wrap_recomputations

_CALL_DEPTH = 3  # of the calls that are followed from a forward


class _Active(threading.local):
    """Holds this thread's innermost watcher of each kind. Only that one acts."""

    attention: "Watcher | None" = None
    own_weight: "Watcher | None" = None
    borrowed_weights: "Watcher | None" = None


active = _Active()


class Watcher(TorchFunctionMode):
    """Watches one call of one module."""

    kind: str  # its attribute of `active`
    names: frozenset[str]  # of the functions that it intercepts
    sees_everything = False  # whether it intercepts all others too

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module
        self._frame: FrameType | None = None

    def run(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls the function and watches it."""
        outer = getattr(active, self.kind)
        setattr(active, self.kind, self)
        if not torch.compiler.is_compiling():
            self._frame = inspect.currentframe()
        try:
            with self:
                return function(*arguments, **options)
        finally:
            self._frame = None
            setattr(active, self.kind, outer)

    def intercept(self, name: str, args: Any, kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        """Returns the result of torch's function of this name. `call` runs that function itself."""
        raise NotImplementedError

    def successor(self) -> Callable[[], "Watcher"]:
        """Returns what makes a watcher for the repeat of a checkpoint that is running now."""
        kind = type(self)
        module = self.module
        return lambda: kind(module)

    def watch_recomputations(self) -> None:
        """Makes the activation checkpoints inside the forward multiply in their repeats as they do now."""

        def watched(function: Any) -> Any:
            if self.kind in getattr(function, "watched_kinds", ()):
                return function
            make_watcher = self.successor()

            def repeat(*arguments: Any, **options: Any) -> Any:
                return make_watcher().run(function, *arguments, **options)

            vars(repeat)["watched_kinds"] = (*getattr(function, "watched_kinds", ()), self.kind)
            return repeat

        if self._frame is not None:
            wrap_recomputations(self._frame, watched)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if (name not in self.names and not self.sees_everything) or getattr(active, self.kind) is not self:
            return func(*args, **kwargs)
        return self.intercept(name, args, kwargs, lambda: func(*args, **kwargs))


class Watched(nn.Module):
    """The base of classes that go in front of a module's own class, to watch its `forward`."""

    passes_arguments_on = True  # so the combined class shows the signature of the module's own `forward`

    def watched(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls a function that stands for the module's `forward` under all of the module's watchers."""
        return function(*arguments, **options)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    if any(step.argrepr == "@" or "MATRIX" in step.opname for step in dis.get_instructions(code)):
        yield "matmul"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


@cache
def used_names(owner: type) -> frozenset[str]:
    """Returns the names, in lower case, that a class's `forward` and the methods and functions that it calls use."""
    seen_names: set[str] = set()
    functions = [vars(base)["forward"] for base in owner.__mro__ if "forward" in vars(base)]
    for _ in range(_CALL_DEPTH):
        called = []
        for function in map(inspect.unwrap, functions):
            if not isinstance(function, FunctionType) or function.__module__.startswith(
                ("torch.", *OWN_LAYER_PACKAGES)
            ):
                continue
            names = set(_names_in(function.__code__))
            for name in names - seen_names:
                target = inspect.getattr_static(owner, name, function.__globals__.get(name))
                if isinstance(target, FunctionType | staticmethod):
                    called.append(getattr(target, "__func__", target))
            seen_names |= names
        functions = called
    return frozenset(name.lower() for name in seen_names)
