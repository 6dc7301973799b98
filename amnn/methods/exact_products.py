"""This module counts the products that a model computes in float, by the module that computes them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import flop_registry

from amnn.native.internals import TRILINEAR, TorchDispatchMode

# Those that torch's own counter leaves out.
_OTHER_PRODUCTS: dict[Any, Any] = {
    **dict.fromkeys([torch.ops.aten.mv, torch.ops.aten.dot, torch.ops.aten.vdot], lambda a, *_: a.numel()),
    torch.ops.aten.addmv: lambda _, matrix, *__: matrix.numel(),
    torch.ops.aten.addbmm: lambda _, a, b, *__: a.numel() * b.shape[-1],
    TRILINEAR: lambda a, weight, *_: len(a) * weight.numel(),
}


class _ProductCounter(TorchDispatchMode):
    """Adds every float product to the last of `running`."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts
        self.running = [""]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if "grouped_mm" in func.name():  # fused experts, in torch's operator or in Hugging Face's stand-in for it
            self.counts[self.running[-1]] += args[0].numel() * args[1].shape[-1]
        elif formula := flop_registry.get(func.overloadpacket):
            self.counts[self.running[-1]] += formula(*args, **(kwargs or {}), out_val=out) // 2
        elif count := _OTHER_PRODUCTS.get(func.overloadpacket):
            self.counts[self.running[-1]] += count(*args)
        return out


@contextmanager
def counting_exact(model: nn.Module, counts: Counter[str]) -> Iterator[None]:
    """Counts the float products inside the block, by the innermost module that is running.

    Fused attention and recurrent layers are turned off, since they would hide their products.
    """
    counter = _ProductCounter(counts)
    names = {module: name for name, module in model.named_modules()}

    def enter(module: nn.Module, _: Any) -> None:
        counter.running.append(names.get(module, counter.running[-1]))

    def leave(*_: Any) -> None:
        counter.running.pop()

    with ExitStack() as cleanup:
        cleanup.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        backend: Any
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):
            cleanup.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        cleanup.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
        cleanup.enter_context(nn.modules.module.register_module_forward_hook(leave))
        with torch.inference_mode(False), sdpa_kernel(SDPBackend.MATH), counter:
            yield
