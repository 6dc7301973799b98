"""This module holds a model's graph, from `torch.export`, in which each approximate product is a single node."""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from amnn.deploy.description import without_input
from amnn.native.internals import tree_flatten, tree_unflatten
from amnn.native.registry import LIBRARY
from amnn.nn.approximate import Observed
from amnn.running.modes import evaluating, in_float, observing

IMAGES = 2  # in the traced batch; a size of 1 would hide which dimension is the batch

LIBRARY.define("marked_layer(Tensor x, Tensor out, Tensor? residual, int number) -> Tensor")
LIBRARY.impl("marked_layer", lambda x, out, residual, number: out.clone(), "CompositeExplicitAutograd")


class Traced(NamedTuple):
    module: Any
    calls: list[tuple[str, Observed]]  # of the approximate layers, in order, with the parameters that they were given
    result: Any  # what the model returns, with each tensor's position among the graph's outputs in its place

    def needed(self) -> list[fx.Node]:
        """Returns the nodes between the input and the outputs, in order. A layer's float product is not among them."""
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
    """Returns the name of the innermost module."""
    return [("", ""), *(node.meta.get("nn_module_stack") or {}).values()][-1][0]


def traced(model: nn.Module, example: Tensor, images: int = IMAGES) -> Traced:
    """Traces the model on a batch of this size."""
    x = example[:1].repeat_interleave(images, 0)
    calls: list[tuple[str, Observed]] = []
    marked: list[str] = []

    def note(name: str, call: Observed, _: Tensor) -> None:
        calls.append((name, without_input(call)))

    def mark(name: str, call: Observed, out: Tensor) -> Tensor:
        marked.append(name)
        return torch.ops.amnn.marked_layer(call.given_x, out, call.residual, len(marked) - 1)

    with evaluating(model), in_float(model):
        with observing(model, note):
            outputs, structure = tree_flatten(model(x))
        try:
            with observing(model, mark):
                module = torch.export.export(model, (x,), strict=False).run_decompositions({}).module()
        except Exception as error:  # tracing runs the user's code on fake tensors
            raise ValueError(f"torch.export cannot trace the model: {str(error).strip().splitlines()[0]}") from error
    return Traced(module, calls, tree_unflatten(list(range(len(outputs))), structure))


def batch_dependent_node(graph: Traced, larger: Traced) -> fx.Node | None:
    """Returns the first node that does something else in the trace of a larger batch, but for reshaping it."""
    for node, twin in zip(graph.needed(), larger.needed(), strict=False):
        if operation(node) != operation(twin):
            return node
        results = [tree_flatten(version.meta.get("val"))[0] for version in (node, twin)]
        for result, twin_result in zip(*results, strict=False):
            if isinstance(result, Tensor) and (
                result.shape[1:] != twin_result.shape[1:] or result.shape == twin_result.shape
            ):
                return node
        if not any(word in operation(node) for word in ("view", "reshape", "slice", "marked_layer", "output")):
            constants = [
                [value for value in tree_flatten((version.args, version.kwargs))[0] if not isinstance(value, fx.Node)]
                for version in (node, twin)
            ]
            if constants[0] != constants[1]:
                return node
    return None
