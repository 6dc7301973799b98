"""This module makes every use of torch's private interfaces. tests/native/test_internals.py checks each of them."""

import inspect
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.prune import BasePruningMethod
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_map_only", "tree_unflatten"]

TRILINEAR = torch.ops.aten._trilinear  # the operator behind nn.Bilinear

_PLAIN = frozenset([Tensor, nn.Parameter, type(None), bool, int, float, str, list, tuple, torch.dtype])


def are_plain_types(values: Iterable[Any]) -> bool:
    """Returns whether no tensor among them is of a subclass."""
    return _PLAIN.issuperset(map(type, values))


def is_plain(x: Tensor, *others: Any) -> bool:
    """Returns whether kernels may run on these at once.

    What traces, transforms or subclasses tensors must see operators.
    """
    return not (
        torch.compiler.is_compiling()
        or type(x) not in _PLAIN
        or (others and not are_plain_types(others))
        or x.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def holds_data(x: Tensor) -> bool:
    """Returns whether a tensor's values can be read now and kept, unlike those of one that is being traced."""
    return not (
        torch.compiler.is_compiling()
        or type(x) not in _PLAIN
        or x.is_meta
        or torch._C._functorch.is_functorch_wrapped_tensor(x)
    )


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns `function.apply` without its Python checks, for arguments of which `is_plain` holds."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def quick_call(operator: Any) -> Callable[..., Any]:
    """Returns an operator's overload without its wrapper in Python."""
    return operator._op


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def current_stream(gpu: int) -> int:
    """Returns the address of the CUDA stream."""
    return torch._C._cuda_getCurrentRawStream(gpu)


def innermost_function_mode() -> Any:
    """Returns the `TorchFunctionMode` that sees torch's functions first, or None. In compiled code it is None."""
    if torch.compiler.is_compiling() or not torch._C._is_torch_function_mode_enabled():
        return None
    return torch.overrides._get_current_function_mode()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_sharded(module: nn.Module) -> bool:
    """Returns whether either version of FSDP manages the module."""
    return "_is_fsdp_managed_module" in module.__dict__


def parallel_group(sharded: bool = False) -> Any:
    """Returns the group of the `DistributedDataParallel` that is running, all ranks for a sharded layer, or None."""
    parallel = DistributedDataParallel._active_ddp_module
    if parallel is not None:
        return parallel.process_group
    return torch.distributed.group.WORLD if sharded else None


def wrap_recomputations(outermost: FrameType, wrap: Callable[[Any], Any]) -> None:
    """Wraps the functions that activation checkpoints will repeat, for those that were begun inside a stack frame.

    A reentrant checkpoint keeps its function in its context. The other kind keeps it in a paused generator.
    """
    frame = inspect.currentframe()
    while frame is not None and frame is not outermost:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            context = frame.f_locals["ctx"]
            if hasattr(context, "run_function"):
                context.run_function = wrap(context.run_function)
        elif frame.f_code.co_filename == torch.utils.checkpoint.__file__ and "gen" in frame.f_locals:
            checkpoint = frame.f_locals["gen"].gi_frame.f_locals.get("new_frame")
            if checkpoint is not None:
                checkpoint.recompute_fn = wrap(checkpoint.recompute_fn)
        frame = frame.f_back


def version_of(x: Tensor) -> int:
    """Counts the changes in place that autograd knows of."""
    return 0 if x.is_inference() else x._version


def base_of(x: Tensor) -> Tensor:
    """Returns the tensor of which `x` is a view, or else `x`."""
    return x if x._base is None else x._base


def collects_gradient(x: Tensor) -> bool:
    """Returns whether it is a leaf that needs one.

    `is_leaf` alone raises for a `no_grad` view whose base has changed.
    """
    return x.requires_grad and not (x._base is not None and x._base.requires_grad) and x.is_leaf


def refresh_weights(module: nn.Module) -> None:
    """Runs the hooks with which pruning and the older weight norms compute a weight before each call."""
    for hook in module._forward_pre_hooks.values():
        if type(hook).__module__.startswith("torch.nn.utils.") or isinstance(hook, BasePruningMethod):
            hook(module, ())


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )
