"""`amnn.integerize`."""

import copy
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn

from .integer.arithmetic import INT32, Arithmetic, Value, plain
from .integer.model import IntegerModel
from .integer.operations import Rules, applied
from .integer.tracing import Traced, operation, place, sources, traced
from .nn.approximate import ApproximateLayer, approximate_layers
from .nn.batches import each_feed, structure
from .nn.running import model_device

_OUTPUT_BITS = 21  # for the outputs that were seen; larger ones still have room in 32


def _inputs(model: nn.Module, batches: Iterable[Any]) -> list[Tensor]:
    inputs = [feed.batch for feed in each_feed(model, batches)]
    if others := [x for x in inputs if not (isinstance(x, Tensor) and x.is_floating_point())]:
        raise TypeError(f"integerize takes a model of one float tensor, but a batch gives it {structure(others[0])}")
    if not (inputs := [x.detach().cpu().float() for x in inputs if len(x)]):
        raise ValueError("integerize saw no data: the batches are empty")
    if len({x.shape[1:] for x in inputs}) > 1 or not all(x.isfinite().all() for x in inputs):
        raise ValueError("the batches must hold finite inputs of one shape")
    return inputs


def _output(steps: Arithmetic, value: Any) -> int:
    if not isinstance(value, Value):
        raise ValueError("an output that does not depend on the input has no integer form")
    value = steps.on_grid(value, steps.grid_for(value, bits=_OUTPUT_BITS, headroom=1)._replace(low=-INT32, high=INT32))
    return steps.add("dequantize", value.step, scale=float(value.scale.float()))


def _result(
    layers: dict[str, ApproximateLayer], graph: Traced, steps: Arithmetic, node: fx.Node, values: dict[fx.Node, Any]
) -> Any:
    def value_of(source: Any) -> Any:
        return values[source] if source in values else graph.constant(source)

    if node.op == "placeholder":
        return plain(-1, 1.0)
    if operation(node) != "marked_layer":
        arguments: Any = fx.map_arg(node.args, value_of)
        options = fx.map_arg(node.kwargs, value_of)
        return (
            [_output(steps, x) for x in arguments[0]]
            if node.op == "output"
            else applied(steps, node, arguments, options)
        )
    x, _, residual, number = node.args
    steps.name, call = graph.calls[int(str(number))]
    out = steps.layer(value_of(x), layers[steps.name], call)
    return out if residual is None else Rules(steps, node).add(out, value_of(residual))


@torch.no_grad()
def integerize(
    model: nn.Module, batches: Iterable[Any], *, activation_bits: int = 16, accumulator_bits: int | None = None
) -> IntegerModel:
    """A module that quantizes its input once, computes in integers only, and scales its output once.

    The trained model does not change, and its weights' codes and its layers' ranges stay as they are. `amnn.export`
    writes the result with an ONNX graph and a test bench. An operation with no integer form is an error that names it.

    Args:
        batches: as for `calibrate`. They give the other tensors their ranges; a hundred images are enough.
        activation_bits: of the tensors that go into additions, pooling and the like. Layers keep their own widths.
        accumulator_bits: sums of table entries wrap at this width. See the result's `narrowest_accumulators`.
    """
    if activation_bits not in range(4, 17) or accumulator_bits not in (None, *range(2, 33)):
        raise ValueError(
            f"activation_bits is 4 to 16 and accumulator_bits 2 to 32, not {activation_bits} and {accumulator_bits}"
        )
    device, inputs = model_device(model), _inputs(model, batches)
    model = model if device.type == "cpu" else copy.deepcopy(model).cpu()
    graph, steps = traced(model, inputs[0]), Arithmetic(inputs, activation_bits, accumulator_bits)
    layers, nodes, values = approximate_layers(model), graph.needed(), dict[fx.Node, Any]()
    uses = Counter(source for node in nodes for source in sources(node))
    for node in nodes:
        steps.name = place(node)
        try:
            result = _result(layers, graph, steps, node, values)
            values[node] = steps.settled(result) if uses[node] > 1 and isinstance(result, Value) else result
        except ValueError as error:
            raise ValueError(f"cannot integerize {steps.name or 'the forward of the model'}: {error}") from error
        uses.subtract(sources(node))
        held = [value for source, value in values.items() if uses[source]]
        live = {x.step for value in held for x in (value if isinstance(value, list) else [value])}
        steps.data = {step: data for step, data in steps.data.items() if step in live}
    return IntegerModel(steps.steps, values[nodes[-1]], inputs[0].shape[1:], steps.narrowest).to(device).eval()
