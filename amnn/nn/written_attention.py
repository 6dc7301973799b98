"""Attention that a module writes out itself: with `scaled_dot_product_attention`, or as products around a softmax.

Such a module is recognised by the names that its code uses. While it runs, torch's functions are watched: a product of
two activations gives the scores, and the next one after a softmax mixes the values.
"""

import dis
import inspect
import math
import threading
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..functional.attention import MASKED_BELOW, Product, attend, flat_columns, flat_rows, own_copy
from ..ops.internals import is_parameter_view
from .attention import AttentionBlock

_DEPTH = 3  # of the calls that are followed from a forward
_PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm", "einsum"}
_MASKINGS = {
    "add",
    "add_",
    "__add__",
    "__radd__",
    "__iadd__",
    "masked_fill",
    "masked_fill_",
    "where",
    "baddbmm",
    "__setitem__",
}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from ("matmul" for step in dis.get_instructions(code) if step.argrepr == "@" or "MATRIX" in step.opname)
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


@cache
def _used_names(owner: type) -> frozenset[str]:
    """By the class's forward, and by the methods and functions that it calls."""
    found: set[str] = set()
    functions = [vars(base)["forward"] for base in owner.__mro__ if "forward" in vars(base)]
    for _ in range(_DEPTH):
        called = []
        for function in map(inspect.unwrap, functions):
            if isinstance(function, FunctionType) and not function.__module__.startswith(("torch.", "amnn.nn")):
                names = set(_names(function.__code__))
                known = (inspect.getattr_static(owner, name, function.__globals__.get(name)) for name in names - found)
                called += [
                    getattr(each, "__func__", each) for each in known if isinstance(each, FunctionType | staticmethod)
                ]
                found |= names
        functions = called
    return frozenset(name.lower() for name in found)


def writes_attention(module: nn.Module) -> bool:
    kind: Any = type(module)
    names = _used_names(kind)
    has_softmax = "softmax" in names or any(isinstance(child, nn.Softmax) for child in module.children())
    return "scaled_dot_product_attention" in names or (has_softmax and bool(names & _PRODUCTS))


def _batched(product: Product, a: Tensor, b: Tensor, active: Tensor | None) -> Tensor:
    """`a @ b`."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if active is not None:  # values that no query sees must not widen a range
        b, active = b.where(active.any(-2)[..., None], 0), flat_rows(active, batch)
    return own_copy(product(flat_rows(a, batch), flat_columns(b.mT, batch), active)).view(
        *batch, a.shape[-2], b.shape[-1]
    )


def _einsum(product: Product, equation: str, a: Tensor, b: Tensor, active: Tensor | None) -> Tensor | None:
    """None unless it is a batch of matrix products."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    left, _, right = inputs.partition(",")
    batch, summed = ([c for c in left if c in right and (c in result) == kept] for kept in (True, False))
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]
    sizes = dict(zip(left + right, a.shape + b.shape, strict=False))
    is_plain = all(len(set(word)) == len(word) and "." not in word for word in (left, right, result))
    if not (arrow and is_plain and summed and {*rows, *columns} <= {*result}) or [sizes[c] for c in left] != list(
        a.shape
    ):
        return None

    def matrices(x: Tensor, word: str, *groups: list[str]) -> Tensor:
        ordered = x.permute([word.index(c) for group in groups for c in group])
        return ordered.reshape([math.prod(sizes[c] for c in group) for group in groups])

    mask = None if active is None else matrices(active, left, batch, rows, summed)
    out = _batched(product, matrices(a, left, batch, rows, summed), matrices(b, right, batch, summed, columns), mask)
    order = batch + rows + columns
    return out.view([sizes[c] for c in order]).permute([order.index(c) for c in result])


class _Running(threading.local):
    watcher: "_Watcher | None" = None  # only that of the innermost module acts


_running = _Running()


class _Watcher(TorchFunctionMode):
    def __init__(self, products: list[Product]) -> None:
        super().__init__()
        self.products, self.stage, self.may_be_masked = products, "scores", False
        self.active: Tensor | None = None

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        return own_copy(attend(query, key, value, self.products, attn_mask, dropout_p, is_causal, scale)[0])

    def _product(self, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """None leaves the call to torch."""
        first, operands = (args[0], args[1:]) if name in ("einsum", "baddbmm") and args else (None, args)
        operands = [*operands, *(kwargs[key] for key in ("batch1", "batch2", "other", "mat2") if key in kwargs)]
        is_activation = [isinstance(x, Tensor) and x.dim() > 1 and not is_parameter_view(x) for x in operands]
        if is_activation != [True, True] or "out" in kwargs or self.stage == "softmax":
            return None
        (a, b), mixes = operands, self.stage == "mix"
        active = self.active if mixes and self.active is not None and self.active.numel() == a.numel() else None
        arguments = self.products[mixes], a, b, None if active is None else active.reshape(a.shape)
        out = _einsum(arguments[0], str(first), *arguments[1:]) if name == "einsum" else _batched(*arguments)
        if out is None:
            return None
        self.stage, self.may_be_masked, self.active = "scores" if mixes else "softmax", name == "baddbmm", None
        if name == "baddbmm":
            out = out * kwargs.get("alpha", 1) + (beta * first if (beta := kwargs.get("beta", 1)) else 0)
        return out

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "") if _running.watcher is self else "", kwargs or {}
        if name == "scaled_dot_product_attention":
            return self._attention(*args, **kwargs)
        if name in _PRODUCTS and (out := self._product(name, args, kwargs)) is not None:
            return out
        if name == "softmax" and args:
            self.stage, self.active = "mix", ~(args[0] <= MASKED_BELOW / 2) if self.may_be_masked else None
        self.may_be_masked |= name in _MASKINGS
        return func(*args, **kwargs)


class WrittenAttention(AttentionBlock):
    """Goes in front of the module's own class."""

    PRODUCTS = ("am_scores", "am_mix")

    def forward(self, *arguments: Any, **options: Any) -> Any:
        outer, _running.watcher = _running.watcher, (watcher := _Watcher(self._products()))
        try:
            with watcher:
                return super().forward(*arguments, **options)
        finally:
            _running.watcher = outer
