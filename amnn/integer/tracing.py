"""A model's graph, from `torch.export`, in which each approximate product is a single node."""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ..nn.approximate import Observed
from ..nn.description import without_input
from ..nn.running import evaluating, in_float, observing, run_example
from ..ops.registry import LIBRARY

IMAGES = 2  # in the traced batch; a size of 1 would hide which dimension is the batch

LIBRARY.define("marked_layer(Tensor x, Tensor out, Tensor? residual, int number) -> Tensor")
LIBRARY.impl("marked_layer", lambda x, out, residual, number: out.clone(), "CompositeExplicitAutograd")


class Traced(NamedTuple):
    module: Any
    calls: list[tuple[str, Observed]]  # of the approximate layers, in order

    def needed(self) -> list[fx.Node]:
        """The nodes between the input and the outputs, in order. A layer's float product is not among them."""
        varying: dict[fx.Node, None] = {}
        for node in self.module.graph.nodes:
            if node.op == "placeholder" or any(source in varying for source in sources(node)):
                varying[node] = None
        needed = {self.module.graph.output_node()}
        for node in reversed(varying):
            needed.update(sources(node) if node in needed else ())
        return [node for node in varying if node in needed]

    def constant(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return attrgetter(str(node.target))(self.module).detach()
        assert callable(node.target)
        return node.target(*fx.map_arg(node.args, self.constant), **fx.map_arg(node.kwargs, self.constant))


def sources(node: fx.Node) -> list[fx.Node]:
    return [n for n in node.all_input_nodes if operation(node) != "marked_layer" or n is not node.args[1]]


def operation(node: fx.Node) -> str:
    return getattr(node.target, "__name__", node.op).partition(".")[0]


def place(node: fx.Node) -> str:
    """The name of the innermost module."""
    return [("", ""), *(node.meta.get("nn_module_stack") or {}).values()][-1][0]


def traced(model: nn.Module, example: Tensor) -> Traced:
    x, calls, seen = example[:1].repeat_interleave(IMAGES, 0), list[tuple[str, Observed]](), list[str]()
    run_example(model, lambda own: own(x), lambda name, call: calls.append((name, without_input(call))))

    def mark(name: str, call: Observed, out: Tensor) -> Tensor:
        seen.append(name)
        return torch.ops.amnn.marked_layer(call.x, out, call.residual, len(seen) - 1)

    try:
        with evaluating(model), in_float(model), observing(model, mark):
            return Traced(torch.export.export(model, (x,), strict=False).run_decompositions({}).module(), calls)
    except Exception as error:  # tracing runs the user's code on fake tensors
        raise ValueError(f"torch.export cannot trace the model: {str(error).strip().splitlines()[0]}") from error
