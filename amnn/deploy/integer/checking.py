"""This module compares the integer steps with the model, operation by operation, as they are built.

Beside each integer value runs a float one, which torch's own operation computes. Both start afresh from each layer's
integer result, so a difference between them comes from the few steps since then.
"""

from typing import Any

import torch
from torch import Tensor, fx

from amnn.deploy.integer.arithmetic import Arithmetic, Value
from amnn.deploy.integer.tracing import IMAGES, Traced, operation
from amnn.nn.approximate import ApproximateLayer, Observed

CHECKED_IMAGES = 8

_WRONG = 0.25  # an operation whose result is this far from torch's does something else
_LAYER_TOLERANCE = 0.01
_CODE_TOLERANCE = 0.06  # of a layer's input, in codes. Its own rounding has an error of 0.29
_SCALING_TOLERANCE = 0.02  # of the requantization that gives those codes
_OUTPUT_TOLERANCE = 0.01  # as a share of each output channel's size
_SILENT_CHANNEL = 2.0**-18  # as a share of the loudest one


def _size(x: Tensor, dims: Any = None) -> Tensor:
    return x.square().mean(dims).sqrt()


class Checker:
    """Checks the steps on the first of the batches that they run on, which holds `CHECKED_IMAGES` at most."""

    def __init__(self, graph: Traced, steps: Arithmetic) -> None:
        self._graph = graph
        self._steps = steps
        self.floats: dict[fx.Node, Any] = {}

    def _by_torch(self, node: fx.Node) -> Any:
        """Runs the node on a traced batch at a time, since its arguments may hold that size."""
        assert callable(node.target)
        if operation(node) == "getitem":
            return node.target(self.floats[node.args[0]], node.args[1])  # type: ignore[index]
        traced_batches = len(self._steps.data[-1][0]) // IMAGES
        results = []
        for number in range(traced_batches):

            def argument(source: fx.Node, number: int = number) -> Any:
                if source in self.floats:
                    return self.floats[source].chunk(traced_batches)[number].clone()
                constant = self._graph.constant(source)
                return constant.double() if isinstance(constant, Tensor) and constant.is_floating_point() else constant

            results.append(node.target(*fx.map_arg(node.args, argument), **fx.map_arg(node.kwargs, argument)))
        if isinstance(results[0], Tensor):
            return torch.cat(results).double()
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def follow(self, node: fx.Node, result: Any) -> bool:
        """Computes the node's float value, and returns whether the integer one is roughly the same."""
        wanted = self.floats[node] = self._by_torch(node)
        if not isinstance(result, Value):
            return True
        integer_result = self._steps.floats(result)
        if integer_result.shape != wanted.shape:
            raise ValueError(f"{operation(node)} has no integer form for a tensor of this shape")
        return bool(_size(integer_result - wanted) <= _WRONG * _size(wanted))

    def restart(self, node: fx.Node, result: Value) -> None:
        """Takes the integer value for the float one."""
        self.floats[node] = self._steps.floats(result)

    def reaches_layer(self, source: fx.Node, value: Value, layer: ApproximateLayer) -> bool:
        """Returns whether the equalized input of the layer that was just built was precise enough for its codes."""
        wanted = self.floats[source]
        if layer.equalizer is not None:
            wanted = layer.equalizer.inputs(wanted)
        errors = self._steps.floats(value) - wanted
        is_scaled_well = self._steps.scaling_error <= _SCALING_TOLERANCE
        return is_scaled_well and bool(_size(errors) <= _CODE_TOLERANCE * self._steps.last_code_step)

    def check_layer(self, layer: ApproximateLayer, call: Observed, result: Value) -> None:
        """Raises a ValueError unless the layer itself gives this result for the same codes."""
        assert self._steps.last_layer_input is not None
        x = self._steps.floats(self._steps.last_layer_input).float()
        if layer.equalizer is not None:
            x = layer.equalizer.restored_inputs(x)
        wanted = layer.product(x, call.weight, call.bias, None, call.sliding).double()
        error = _size(self._steps.floats(result) - wanted)
        if not error <= _LAYER_TOLERANCE * _size(wanted) + 1e-30:
            raise ValueError(
                f"its integer result is {error / _size(wanted):.0%} off the layer's own. "
                "A product hook that changes the output has no integer form"
            )

    def reaches_output(self, source: fx.Node, value: Value) -> bool:
        """Returns whether each channel of an output is precise enough."""
        wanted = self.floats[source]
        dims = [dim for dim in range(wanted.dim()) if dim != 1]
        sizes = _size(wanted, dims)
        errors = _size(self._steps.floats(value) - wanted, dims)
        return bool((errors <= _OUTPUT_TOLERANCE * sizes.clamp(min=_SILENT_CHANNEL * sizes.max())).all())
