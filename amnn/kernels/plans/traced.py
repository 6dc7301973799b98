"""This module holds a plan's passes as operators, for whatever traces or transforms a model.

Each operator runs the real plan.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amnn.kernels.backends import backend_for
from amnn.kernels.plans.plan import Output, Plan, Shapes, Started, Unfinished, Wanted
from amnn.kernels.plans.planning import plan_for
from amnn.kernels.settings import Inputs, decoded
from amnn.native.registry import operator

_SHAPES = "SymInt[] x_shape, SymInt[] w_shape, SymInt[] settings"
_REQUIRED = "x", "weight", "entries", "x_bounds"


def _plan(real: bool, like: Tensor, x_shape: Sequence[int], w_shape: Sequence[int], settings: Sequence[int]) -> Plan:
    shapes = Shapes(tuple(x_shape), tuple(w_shape), decoded(settings))
    return plan_for(shapes, backend_for(like.device)) if real else Plan(shapes, None)


def _or_empty(tensors: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """Returns the tensor, or an empty one for None, which an operator cannot return."""
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)


@operator(
    "("
    + "".join(f"Tensor{'' if name in _REQUIRED else '?'} {name}, " for name in Inputs._fields)
    + "SymInt[] settings, ScalarType dtype, bool channels_last, bool straight_through) -> (Tensor, Tensor)"
)
def layer_forward(real: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Returns the output and the saved bytes. `straight_through` says that an exported program may differentiate it."""
    *tensors, settings, dtype, channels_last, _ = arguments
    inputs = Inputs(*tensors)
    output = Output(dtype, channels_last)
    plan = _plan(real, inputs.x, inputs.x.shape, inputs.weight.shape, settings)
    saved = inputs.x.new_zeros(plan.layout.size, dtype=torch.uint8)
    return plan.forward(inputs, None, output, saved) if real else plan.new_output(saved, output), saved


@operator(
    f"(Tensor saved, Tensor grad, Tensor? x_levels, Tensor? w_levels, bool[] wanted, {_SHAPES})"
    " -> (Tensor, Tensor, Tensor)"
)
def start_backward(
    real: bool,
    saved: Tensor,
    grad: Tensor,
    x_levels: Tensor | None,
    w_levels: Tensor | None,
    flags: Sequence[bool],
    *shapes: Any,
) -> tuple[Tensor, ...]:
    plan = _plan(real, saved, *shapes)
    wanted = Wanted(*flags)
    if real:
        return _or_empty(plan.start_backward(saved, grad, wanted, x_levels, w_levels), grad)
    table_grad = grad.new_empty(plan.settings.table.shape, dtype=torch.float32) if wanted.table else None
    return _or_empty((*plan.new_values(grad, wanted, grad.dtype), table_grad), grad)


@operator(
    "(Tensor saved, Tensor(a!)? x_grad, Tensor? x, Tensor? x_stretch, Tensor(b!)? w_grad, Tensor? weight, "
    f"Tensor? w_stretch, {_SHAPES}) -> (Tensor, Tensor)"
)
def finish_backward(real: bool, saved: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    x_grad, x, x_stretch, w_grad, weight, w_stretch, *shapes = arguments
    if real:
        operands = Unfinished(x_grad, x, x_stretch), Unfinished(w_grad, weight, w_stretch)
        return _or_empty(_plan(real, saved, *shapes).finish_backward(saved, *operands), saved)
    grads = [
        None if stretch is None else stretch.new_empty(stretch.shape, dtype=torch.float32)
        for stretch in (x_stretch, w_stretch)
    ]
    return _or_empty(grads, saved)


class TracedPlan(Plan):
    """Has the shapes of a plan, and leaves its backward pass to the operators."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__(shapes, None)

    def _arguments(self) -> tuple[list[int], ...]:
        return list(self.shapes.x), list(self.shapes.w), self.settings.encoded()

    def start_backward(
        self, saved: Tensor, grad: Tensor, wanted: Wanted, x_levels: Tensor | None, w_levels: Tensor | None
    ) -> Started:
        x, w, table = start_backward(saved, grad, x_levels, w_levels, list(wanted), *self._arguments())
        return Started(x if wanted.x else None, w if wanted.w else None, table if wanted.table else None)

    def finish_backward(self, saved: Tensor, x: Unfinished, w: Unfinished) -> tuple[Tensor | None, Tensor | None]:
        for_x, for_w = finish_backward(saved, *x, *w, *self._arguments())
        return None if x.stretch is None else for_x, None if w.stretch is None else for_w
