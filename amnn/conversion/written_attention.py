"""This module converts attention that a module writes out itself, with torch's function or as products and a softmax.

Such a module is recognised by the names that its code uses. While it runs, torch's functions are watched. A product
with the result of a softmax mixes values, and any other product of two activations gives scores.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amnn.conversion.watching import Watched, Watcher, used_names
from amnn.functional.attention import (
    Product,
    attention_output,
    exact_product,
    flat_columns,
    flat_rows,
    own_copy,
    wide_product,
)
from amnn.kernels.plans.attention_plan import MASKED_BELOW
from amnn.native.internals import base_of
from amnn.nn.attention import AttentionBlock
from amnn.storage.migrations import EARLIER_ARITHMETIC

_PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm", "einsum"}
_MASKINGS = {"add", "add_", "__add__", "__radd__", "__iadd__", "masked_fill", "masked_fill_", "where", "__setitem__"}
_KEYWORD_OPERANDS = "input", "batch1", "batch2", "other", "mat2"

# Just the masked probabilities are 0, so the mask survives whatever the model does to them before the second product.
_LEAST_PROBABILITY = 2.0**-24  # which float16 still holds


def writes_attention(module: nn.Module) -> bool:
    """Returns whether the module's code names torch's attention, or both a softmax and a product."""
    module_class: Any = type(module)
    names = used_names(module_class)
    has_softmax = "softmax" in names or any(isinstance(child, nn.Softmax) for child in module.children())
    return "scaled_dot_product_attention" in names or (has_softmax and bool(names & _PRODUCTS))


def _batched(product: Product, a: Tensor, b: Tensor, active: Tensor | None) -> Tensor:
    """Returns `a @ b`, computed by the product."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if active is not None:  # values that no query sees must not widen a range
        b = b.where(active.any(-2)[..., None], 0)
        active = flat_rows(active, batch)
    return own_copy(product(flat_rows(a, batch), flat_columns(b.mT, batch), active)).view(
        *batch, a.shape[-2], b.shape[-1]
    )


def _einsum(product: Product, equation: str, a: Tensor, b: Tensor, active: Tensor | None) -> Tensor | None:
    """Returns the result of the equation, or None unless it is a batch of matrix products."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    left, _, right = inputs.partition(",")
    batch, summed = ([c for c in left if c in right and (c in result) == kept] for kept in (True, False))
    rows = [c for c in left if c not in right]
    columns = [c for c in right if c not in left]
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


def _swapped(equation: str) -> str:
    """Returns the equation for the two operands in the other order."""
    inputs, arrow, result = equation.partition("->")
    return ",".join(inputs.split(",")[::-1]) + arrow + result


def _is_outer_product(equation: str | None, a: Tensor) -> bool:
    """Returns whether nothing is summed, as where a rotary embedding multiplies positions with frequencies."""
    if equation is None:
        return a.shape[-1] == 1
    inputs, _, result = equation.replace(" ", "").partition("->")
    return all(size == 1 or letter in result for letter, size in zip(inputs.split(",")[0], a.shape, strict=False))


class _AttentionWatcher(Watcher):
    kind = "attention"
    names = frozenset(["scaled_dot_product_attention", "softmax", *_PRODUCTS, *_MASKINGS])
    takes_layers_whole = True  # it sees a layer's product as one function of its input, and not each step inside

    def __init__(self, module: Any, may_be_masked: bool = False, starts_with_mix: bool = False) -> None:
        super().__init__(module)
        self.products = module._products()
        self.may_be_masked = may_be_masked  # since something has been added to the scores, or has replaced some
        self.starts_with_mix = starts_with_mix  # since the softmax came before the part that is being repeated
        self.awaits_softmax = False
        self.probabilities: list[Tensor] = []  # the results of softmaxes, and what has been made of them
        self.is_earlier = any(getattr(part, "arithmetic_version", None) == EARLIER_ARITHMETIC for part in self.products)

    def successor(self) -> Callable[[], Watcher]:
        return partial(_AttentionWatcher, self.module, self.may_be_masked, bool(self.probabilities))

    def _is_probability(self, value: Any) -> bool:
        return any(value is known for known in self.probabilities)

    def _is_activation(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or value.dim() < 2 or not value.is_floating_point():
            return False
        return not isinstance(base_of(value), nn.Parameter)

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
        self.watch_recomputations()
        return attention_output(query, key, value, self.products, attn_mask, dropout_p, is_causal, scale, enable_gqa)

    def _softmax(self, scores: Tensor, probabilities: Tensor) -> Tensor:
        self.watch_recomputations()
        self.awaits_softmax = False
        mix = self.products[1]
        if self.may_be_masked and mix is not exact_product and not mix.is_bypassed:
            is_masked = scores <= MASKED_BELOW / 2
            probabilities = probabilities.clamp(min=_LEAST_PROBABILITY).masked_fill(is_masked, 0)
        self.probabilities.append(probabilities)
        self.sees_everything = True  # to follow what is made of them
        return probabilities

    def _mix(self, equation: str | None, a: Tensor, b: Tensor) -> Tensor | None:
        """Returns the second product, in which the probabilities are the row operand wherever they stand."""
        is_swapped = self._is_probability(b) and not self._is_probability(a) and not self.is_earlier
        if is_swapped:
            a, b = (b.mT, a.mT) if equation is None else (b, a)
        active = a != 0 if self.may_be_masked else None
        if equation is not None:
            return _einsum(self.products[1], _swapped(equation) if is_swapped else equation, a, b, active)
        out = _batched(self.products[1], a, b, active)
        return own_copy(out.mT) if is_swapped else out

    def _scores(self, equation: str | None, a: Tensor, b: Tensor, is_scaled_after: bool) -> Tensor | None:
        is_constant = any(base_of(x) is buffer for x in (a, b) for buffer in self.module.buffers())
        if is_constant or _is_outer_product(equation, a) or (self.is_earlier and self.awaits_softmax):
            return None
        if not self.awaits_softmax and not self.probabilities:
            self.may_be_masked = False
        self.awaits_softmax = True
        product = partial(wide_product, self.products[0]) if is_scaled_after else self.products[0]
        return _batched(product, a, b, None) if equation is None else _einsum(product, equation, a, b, None)

    def _product(self, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Returns None to leave the call to torch."""
        operands = [*args, *(kwargs[key] for key in _KEYWORD_OPERANDS if key in kwargs)]
        equation = str(operands.pop(0)) if name == "einsum" else None
        added = operands.pop(0) if name == "baddbmm" else None
        if len(operands) != 2 or not all(map(self._is_activation, operands)) or "out" in kwargs:
            return None
        self.watch_recomputations()
        a, b = operands
        if self._is_probability(a) or self._is_probability(b) or (self.starts_with_mix and not self.probabilities):
            out = self._mix(equation, a, b)
            self.starts_with_mix = False
        else:
            out = self._scores(equation, a, b, is_scaled_after=added is not None)
        if out is None or added is None:
            return out
        self.may_be_masked = True
        beta = kwargs.get("beta", 1)
        return (out * kwargs.get("alpha", 1) + (beta * added if beta else 0)).to(added.dtype)

    def intercept(self, name: str, args: Any, kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        if name == "scaled_dot_product_attention":
            return self._attention(*args, **kwargs)
        if name in _PRODUCTS:
            out = self._product(name, args, kwargs)
            return call() if out is None else out
        if name == "softmax":
            return self._softmax(args[0] if args else kwargs["input"], call())
        if name in _MASKINGS:
            self.may_be_masked = True
        out = call()
        if self.probabilities and name not in ("type_as", "to"):
            inputs = [item for value in args for item in (value if isinstance(value, list | tuple) else [value])]
        else:
            inputs = args[:1]  # the other arguments only lend their type
        if any(map(self._is_probability, inputs)):
            results = out if isinstance(out, list | tuple) else [out]
            self.probabilities += [result for result in results if isinstance(result, Tensor)]
        return out


class WrittenAttention(Watched, AttentionBlock):
    """Goes in front of the class of a module that writes its attention out."""

    PRODUCTS = ("am_scores", "am_mix")

    def _watching(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if all(product is exact_product for product in self._products()):
            return function(*arguments, **options)
        return _AttentionWatcher(self).run(function, *arguments, **options)

    def watched(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self._watching(partial(super().watched, function), *arguments, **options)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self._watching(super().forward, *arguments, **options)


class MaxVitAttention(WrittenAttention):
    """torchvision's MaxViT writes its attention out too. Its products have the kind and the names of torch's own."""

    REPLACES = "torchvision.models.maxvit.RelativePositionalMultiHeadAttention"
    PRODUCTS = AttentionBlock.PRODUCTS
