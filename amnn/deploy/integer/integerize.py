"""This module turns a converted model into one that computes in integers only."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn

from amnn.deploy.integer.arithmetic import Arithmetic, Precision, Value, plain
from amnn.deploy.integer.checking import CHECKED_IMAGES, Checker
from amnn.deploy.integer.fixed_point import MOST_SCALE_BITS
from amnn.deploy.integer.model import IntegerModel
from amnn.deploy.integer.operations import Rules, applied
from amnn.deploy.integer.steps import Dequantize
from amnn.deploy.integer.tracing import IMAGES, Traced, batch_dependent_node, operation, place, sources, traced
from amnn.hardware.unit.widths import SCALE_MARGIN
from amnn.native.internals import tree_flatten
from amnn.nn.approximate import approximate_layers
from amnn.running.batches import each_feed, structure
from amnn.running.modes import evaluating, in_float, model_device

_OUTPUT_HEADROOM_BITS = 2  # beyond the largest output that was seen
_PRECISIONS = (  # in the order in which they are tried
    Precision(bits=16, table_bits=12, splits_tails=False, scale_margin=SCALE_MARGIN, output_bits=16),
    Precision(bits=16, table_bits=16, splits_tails=False, scale_margin=SCALE_MARGIN + 4, output_bits=20),
    Precision(bits=20, table_bits=16, splits_tails=True, scale_margin=SCALE_MARGIN + 8, output_bits=24),
    Precision(bits=24, table_bits=16, splits_tails=True, scale_margin=MOST_SCALE_BITS, output_bits=28),
)


def _inputs(model: nn.Module, batches: Iterable[Any]) -> list[Tensor]:
    inputs = [feed.batch for feed in each_feed(model, batches)]
    others = [x for x in inputs if not (isinstance(x, Tensor) and x.is_floating_point())]
    if others:
        raise TypeError(f"integerize takes a model of one float tensor, but a batch gives it {structure(others[0])}")
    inputs = [x.detach().cpu().float() for x in inputs if len(x)]
    if not inputs:
        raise ValueError("integerize saw no data: the batches are empty")
    if len({x.shape[1:] for x in inputs}) > 1 or not all(x.isfinite().all() for x in inputs):
        raise ValueError("the batches must hold finite inputs of one shape")
    return inputs


def _with_checked_batch(inputs: list[Tensor]) -> list[Tensor]:
    """Puts a small batch in front, of whole traced batches, on which the steps are checked."""
    images = torch.cat(inputs[:CHECKED_IMAGES])
    count = min(CHECKED_IMAGES, len(images) + -len(images) % IMAGES)
    return [images[torch.arange(count) % len(images)], *inputs]


def _failure(place: str, cause: object) -> ValueError:
    return ValueError(f"cannot integerize {place or 'the forward of the model'}: {cause}")


def _check_batch_size(model: nn.Module, graph: Traced, images: Tensor) -> None:
    """Refuses a model whose result for an image depends on the batch.

    The graph is that of a batch of `IMAGES`, so the model must treat an image alike in any other batch.
    """
    images = images[torch.arange(2 * IMAGES) % len(images)]
    with evaluating(model), in_float(model):
        together, *apart = (tree_flatten(model(x))[0] for x in (images, *images.split(IMAGES)))
    for at_once, *parts in zip(together, *apart, strict=True):
        if not isinstance(at_once, Tensor):
            raise _failure("", f"it returns {at_once!r:.40} beside its tensors")
        joined = torch.cat([torch.atleast_1d(part) for part in parts]).double()
        if joined.shape != at_once.shape or (joined - at_once).norm() > 1e-2 * joined.norm():
            node = batch_dependent_node(graph, traced(model, images, 2 * IMAGES))
            subject = "its result" if node is None else operation(node)
            raise _failure("" if node is None else place(node), f"{subject} depends on the rest of the batch")


class _Build:
    """One attempt, in which each node has the precision that `levels` gives it.

    `coarse` then lists the nodes whose results were not precise enough, each with the name of the step that needs them.
    """

    def __init__(
        self, model: nn.Module, graph: Traced, steps: Arithmetic, precisions: list[Precision], levels: Counter[fx.Node]
    ) -> None:
        self.graph = graph
        self.steps = steps
        self.coarse: dict[fx.Node, str] = {}
        self._layers = approximate_layers(model)
        self._checker = Checker(graph, steps)
        self._values: dict[fx.Node, Any] = {}
        self._precisions = precisions
        self._levels = levels

        nodes = graph.needed()
        uses = Counter(source for node in nodes for source in sources(node))
        for node in nodes:
            steps.name = place(node)
            steps.precision = self._precision_of(node)
            try:
                result = self._result(node)
                is_shared = uses[node] > 1 and isinstance(result, Value)
                self._values[node] = steps.settled(result) if is_shared else result
            except ValueError as error:
                raise _failure(steps.name, error) from error
            uses.subtract(sources(node))
            self._forget_all_but([source for source in self._values if uses[source]])
        self.outputs: list[int] = self._values[nodes[-1]]

    def _precision_of(self, node: fx.Node) -> Precision:
        return self._precisions[self._levels[node]]

    def _forget_all_but(self, nodes: list[fx.Node]) -> None:
        values = [value for node in nodes for value in tree_flatten([self._values[node]], _is_value)[0]]
        live_steps = {value.step for value in values if isinstance(value, Value)} | {-1}
        self.steps.data = {step: data for step, data in self.steps.data.items() if step in live_steps}
        self._checker.floats = {node: self._checker.floats[node] for node in nodes}

    def _value_of(self, node: Any) -> Any:
        return self._values[node] if node in self._values else self.graph.constant(node)

    def _result(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            value = plain(-1, 1.0)
            self._checker.restart(node, value)
            return value
        if node.op == "output":
            return [self._output(source) for source in tree_flatten(node.args[0])[0]]
        if operation(node) == "marked_layer":
            return self._layer(node)
        result = applied(self.steps, node, *fx.map_arg((node.args, node.kwargs), self._value_of))
        if not self._checker.follow(node, result):
            self.coarse[node] = self.steps.name
        return result

    def _layer(self, node: fx.Node) -> Value:
        source: Any
        residual: Any
        source, _, residual, number = node.args
        self.steps.name, call = self.graph.calls[int(str(number))]
        layer = self._layers[self.steps.name]
        # The equalizer may round the input again. That has the input's precision, which is what a failed check widens.
        self.steps.precision = self._precision_of(source)
        value = self.steps.equalized(self._values[source], layer)
        self.steps.precision = self._precision_of(node)
        out = self.steps.layer(value, layer, layer.prepared(call))
        if not self._checker.reaches_layer(source, value, layer):
            self.coarse[source] = self.steps.name
        if not self.steps.wraps(self.steps.name):
            self._checker.check_layer(layer, call, out)
        if residual is None:
            self._checker.restart(node, out)
            return out
        added = self._checker.floats[residual] if residual in self._values else self.graph.constant(residual)
        self._checker.floats[node] = self.steps.floats(out) + added
        return Rules(self.steps, node).add(out, self._value_of(residual))

    def _output(self, source: Any) -> int:
        if not isinstance(self._values.get(source), Value):
            raise ValueError("an output that does not depend on the input has no integer form")
        value = self._values[source]
        bits = self._precision_of(source).output_bits + _OUTPUT_HEADROOM_BITS
        grid = self.steps.grid_for(value, bits=bits, headroom=1 << _OUTPUT_HEADROOM_BITS)
        value = self.steps.on_grid(value, grid)
        if not self._checker.reaches_output(source, value):
            self.coarse[source] = place(source) or "the model's output"
        return self.steps.add(Dequantize, value.step, scale=float(value.scale.float()))


def _is_value(candidate: Any) -> bool:
    return isinstance(candidate, Value)


def _since_last_layers(node: fx.Node, graph_nodes: set[fx.Node]) -> set[fx.Node]:
    """Returns the node and all that lead to it, back to the approximate layers."""
    visited = set()
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if node not in visited and node in graph_nodes:
            visited.add(node)
            waiting += sources(node)[1:] if operation(node) == "marked_layer" else sources(node)
    return visited


@torch.no_grad()
def integerize(
    model: nn.Module, batches: Iterable[Any], *, activation_bits: int | None = None, accumulator_bits: int | None = None
) -> IntegerModel:
    """Returns a module that quantizes its input once, computes in integers only, and scales its output once.

    The trained model does not change, and its weights' codes and its layers' ranges stay as they are. Each step is
    compared with the model, and widened if it is not precise enough. A step that stays off, or an operation with no
    integer form, is an error that names it. `amnn.export` writes the result with an ONNX graph and a test bench.

    Args:
        batches: as for `calibrate`. They give the other tensors their ranges; a hundred images are enough.
        activation_bits: of the tensors that go into additions, pooling and the like. By default each has 16, and up to
            24 where it needs them. Layers keep their own widths.
        accumulator_bits: sums of table entries wrap at this width. See the result's `narrowest_accumulators`.
    """
    if activation_bits not in (None, *range(4, 17)) or accumulator_bits not in (None, *range(2, 33)):
        raise ValueError(
            f"activation_bits is 4 to 16 and accumulator_bits 2 to 32, not {activation_bits} and {accumulator_bits}"
        )
    device = model_device(model)
    inputs = _with_checked_batch(_inputs(model, batches))
    if device.type != "cpu":
        model = copy.deepcopy(model).cpu()
    graph = traced(model, inputs[0])
    _check_batch_size(model, graph, inputs[0])

    precisions = [precision._replace(bits=activation_bits or precision.bits) for precision in _PRECISIONS]
    levels = Counter[fx.Node]()
    nodes = set(graph.needed())
    for data in (inputs[:1], inputs):  # most of the widening shows on the checked batch alone, which is quick
        while True:
            with evaluating(model):
                build = _Build(model, graph, Arithmetic(data, precisions[0], accumulator_bits), precisions, levels)
            causes = {cause for node in build.coarse for cause in _since_last_layers(node, nodes)}
            widened = [node for node in causes if levels[node] + 1 < len(precisions)]
            if not widened:
                break
            levels.update(widened)
    if build.coarse:
        name = next(iter(build.coarse.values()))
        cause = f"what reaches it differs from the model's values with tensors of {precisions[-1].bits} bits"
        if activation_bits is None:
            raise _failure(name, cause)
        warnings.warn(f"{name}: {cause}; without activation_bits they are widened as needed", stacklevel=2)
    integer = IntegerModel(build.steps.steps, build.outputs, inputs[0].shape[1:], build.steps.narrowest, graph.result)
    return integer.to(device).eval()
