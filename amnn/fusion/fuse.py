"""This module holds `amnn.fuse`, which swaps in amnn's norms and merges each with what follows it."""

import operator
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from amnn.fusion import dataflow, modules
from amnn.fusion.combined_classes import combined_class
from amnn.fusion.functions import finish
from amnn.native.internals import has_hooks

Model = TypeVar("Model", bound=nn.Module)

_SWAPS: dict[type[nn.Module], type[modules.Fused]] = {
    nn.BatchNorm2d: modules.BatchNorm2d,
    nn.GroupNorm: modules.GroupNorm,
    nn.RMSNorm: modules.RMSNorm,
    nn.ReflectionPad2d: modules.ReflectionPad2d,
}
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys([nn.ReLU, nn.functional.relu, torch.relu, torch.relu_, "relu", "relu_"], "relu"),
    **dict.fromkeys([nn.SiLU, nn.functional.silu], "silu"),
}
_ADDITIONS = operator.add, operator.iadd, torch.add, "add", "add_"


def _activation_of(module: nn.Module | None) -> str | None:
    return None if module is None or has_hooks(module) else _ACTIVATIONS.get(type(module))


def _is_open(module: Any) -> bool:
    """Returns whether a norm can take over what follows it."""
    return isinstance(module, modules.Norm) and module.activation is None and not has_hooks(module)


def merged_norm(norm: Any, x: Tensor, residual: Any, activation: str | None) -> Tensor:
    """Runs a norm with what follows it, for a rewritten forward.

    Sums that broadcast, and norms that were replaced or hooked since, run apart.
    """
    if _is_open(norm) and (residual is None or (isinstance(residual, Tensor) and residual.shape == x.shape)):
        return norm.merged(x, residual, activation)
    return finish(norm(x), residual, activation)


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _merge(module: nn.Module, graph: fx.Graph, norm: fx.Node) -> bool:
    """Replaces a norm, the addition after it and the activation after that by one call."""
    chain = [norm]
    residual = None
    activation = None
    add = _only_user(norm)
    source = norm.args[0]
    if (
        add
        and add.op != "call_module"
        and add.target in _ADDITIONS
        and not add.kwargs
        and add.args[0] is not add.args[1]
    ):
        overwrites_other = add.args[0] is not norm and add.target in (operator.iadd, "add_")
        # The norm will run where the addition did, so nothing in between may be able to change its input.
        undisturbed = norm.next is add or (
            isinstance(source, fx.Node) and source.op == "call_module" and len(source.users) == 1
        )
        if undisturbed and not overwrites_other:
            chain = [norm, add]
            residual = add.args[1] if add.args[0] is norm else add.args[0]
    last = _only_user(chain[-1])
    if last and last.args and last.args[0] is chain[-1]:
        activation = (
            _activation_of(dataflow.called(module, last)) if last.op == "call_module" else _ACTIVATIONS.get(last.target)
        )
    if len(chain) == 1 and activation is None:
        return False
    with graph.inserting_after(chain[-1]):
        child = graph.get_attr(str(norm.target))
    with graph.inserting_after(child):
        call = graph.call_function(merged_norm, (child, source, residual, activation))
    chain += [last] if activation and last else []
    chain[-1].replace_all_uses_with(call)
    for node in reversed(chain):
        graph.erase_node(node)
    return True


def _rewritten_forward(module: nn.Module) -> Callable[..., Any] | None:
    graph = dataflow.trace(module)
    if graph is None:
        return None
    candidates = [node for node in graph.nodes if _is_open(dataflow.called(module, node))]
    if not [node for node in candidates if _merge(module, graph, node)]:
        return None
    code = graph.python_code("self")
    scope = dict(code.globals)
    exec(code.src, scope)  # fx has generated this source; fx.GraphModule runs it the same way
    return scope["forward"]


class _Rewritten(nn.Module):
    """Goes in front of a class whose forward has been rewritten. A copy rewrites its own."""

    _flow: Callable[..., Any] | None
    _unfused_class: Any

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return (self._flow or self._unfused_class.forward)(self, *arguments, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_flow": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._flow = _rewritten_forward(self)


def fuse(model: Model) -> Model:
    """Swaps in amnn's norms and padding, in place, and merges each norm with the addition and activation after it.

    Results stay the same within float tolerance, and so do the state_dict's keys. A swapped module runs amnn's kernels
    only where they beat torch's operators: in a CUDA graph, or on large tensors. Modules with hooks stay apart.
    """
    owners = dataflow.owner_counts(model)
    for module in model.modules():
        if type(module) in _SWAPS:
            module.__class__ = _SWAPS[type(module)]
        if isinstance(module, modules.Fused):
            module.only_where_faster = True
    for module in list(model.modules()):
        if dataflow.is_chain(module):
            for (_, norm), (name, after) in pairwise(list(module._modules.items())):
                if isinstance(norm, modules.Norm) and _is_open(norm) and owners[norm] == 1 and _activation_of(after):
                    norm.activation = _activation_of(after)
                    module._modules[name] = nn.Identity()
        elif any(map(_is_open, module.children())) and (forward := _rewritten_forward(module)):
            if not isinstance(module, _Rewritten):
                vars(module)["_unfused_class"] = type(module)
                module.__class__ = combined_class(_Rewritten, type(module))
            vars(module)["_flow"] = forward
    return model
