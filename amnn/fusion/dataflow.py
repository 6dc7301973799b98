"""This module traces the data flow of one module's own `forward`, with its children as black boxes."""

import inspect
import operator
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import fx, nn


class _Proxy(fx.Proxy):
    """Keeps `a += b` in place, where fx would record `a + b`."""


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy("call_function", function, (self, other), {})


for _name in ("iadd", "isub", "imul", "itruediv"):
    setattr(_Proxy, f"__{_name}__", _in_place(getattr(operator, _name)))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


def is_chain(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def owner_counts(model: nn.Module) -> Counter[nn.Module | None]:
    """Counts in how many places of the model each module is a child."""
    return Counter(child for parent in model.modules() for child in parent._modules.values())


def trace(module: nn.Module) -> fx.Graph | None:
    """Returns the graph of the module's `forward`, or None if that has options, branches or sets state."""
    own_class = type(module)
    plain = getattr(module, "_unfused_class", own_class)
    parameters = list(inspect.signature(plain.forward).parameters.values())
    if "forward" in vars(module) or any(
        p.default is not p.empty or p.kind != p.POSITIONAL_OR_KEYWORD for p in parameters
    ):
        return None
    state = dict(vars(module))
    graphs = []
    try:
        module.__class__ = plain
        for training in (True, False):
            module.training = training
            graphs.append(_Tracer().trace(module))
            module.training = state["training"]
            if vars(module).keys() != state.keys() or any(vars(module)[key] is not state[key] for key in state):
                return None
    except Exception:  # tracing runs arbitrary code on proxies
        return None
    finally:
        module.__class__ = own_class
        vars(module).clear()
        vars(module).update(state)
    return graphs[0] if str(graphs[0]) == str(graphs[1]) else None


def called(module: nn.Module, node: Any) -> nn.Module | None:
    """Returns the child that a node calls with one argument."""
    if isinstance(node, fx.Node) and node.op == "call_module" and len(node.args) == 1 and not node.kwargs:
        return module.get_submodule(str(node.target))
    return None


def exclusive_pairs(model: nn.Module, second_kind: type[nn.Module]) -> list[tuple[nn.Module, nn.Module]]:
    """Modules whose output goes to a module of this kind and nowhere else, where neither serves any other purpose."""
    owners = owner_counts(model)
    pairs: list[tuple[nn.Module | None, nn.Module | None]] = []
    for parent in model.modules():
        if is_chain(parent):
            pairs += pairwise(parent._modules.values())
        elif any(isinstance(child, second_kind) for child in parent.children()) and (graph := trace(parent)):
            calls = Counter(node.target for node in graph.nodes if node.op == "call_module")
            for node in graph.nodes:
                first = node.args[0] if called(parent, node) is not None else None
                if (
                    isinstance(first, fx.Node)
                    and len(first.users) == 1
                    and calls[first.target] == calls[node.target] == 1
                ):
                    pairs.append((called(parent, first), called(parent, node)))
    return [(a, b) for a, b in pairs if a is not None and isinstance(b, second_kind) and owners[a] == owners[b] == 1]
