"""This target writes the integer network in standard ONNX operators.

ONNX has no convolution through a table. So a layer gathers each output pixel's operands, and a `Scan` over the output
channels looks their products up and adds them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from amnn.deploy.integer import steps
from amnn.deploy.integer.model import INTEGER_VERSION, IntegerModel
from amnn.deploy.targets.target import IntegerExport, Target
from amnn.kernels.geometry import Geometry
from amnn.kernels.settings import code_range

try:
    from onnx import TensorProto, helper, numpy_helper
except ImportError as error:
    raise ImportError("an integer model's export needs ONNX: in a clone of amnn, run pip install '.[onnx]'") from error

_OPSET = 19
_IR_VERSION = 9
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Graph:
    """An ONNX graph under construction. It has a method for each kind of step, which returns the result's name."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.prefix = ""  # of the present step's names
        self.input_shape: Sequence[int] = ()  # of the present step's first input, for one image
        self._names_made = 0
        self._tables: dict[Any, str] = {}

    def _name(self, word: str) -> str:
        self._names_made += 1
        return f"{self.prefix}/{word}_{self._names_made}"

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        array = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value).astype(dtype)
        self.constants.append(numpy_helper.from_array(array, self._name("constant")))
        return self.constants[-1].name

    def _int32(self, value: Any) -> str:
        return self.constant(value, np.int32)

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node. An input that is no name becomes an int64 constant."""
        input_names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = self._name(operator)
        self.nodes.append(helper.make_node(operator, input_names, [name], name, **attributes))
        return name

    def _cast(self, x: str, element_type: int = TensorProto.INT32) -> str:
        return self.node("Cast", x, to=element_type)

    def quantize(self, step: steps.Quantize, x: str) -> str:
        values = step.scale, step.offset, step.zero_point, step.low, step.high
        scale, offset, zero_point, low, high = (self.constant(value, np.float32) for value in values)
        rounded = self.node("Round", self.node("Div", self.node("Sub", x, offset), scale))
        return self._cast(self.node("Clip", self.node("Add", rounded, zero_point), low, high))

    def dequantize(self, step: steps.Dequantize, x: str) -> str:
        return self.node("Mul", self._cast(x, TensorProto.FLOAT), self.constant(step.scale, np.float32))

    def _rounded_quotient(self, x: str, unit: torch.Tensor | int) -> str:
        """Divides int64 values by powers of two. Halves round up."""
        x = self.node("Add", x, unit >> 1)
        x = self.node("Sub", x, self.node("Mod", x, unit))  # since `Div` rounds towards zero
        return self.node("Div", x, unit)

    def requantize(self, step: steps.Requantize, x: str) -> str:
        x = self.node("Add", self._cast(x, TensorProto.INT64), step.bias)
        x = self._rounded_quotient(self.node("Mul", x, step.multiplier), 1 << step.shift.long())
        if step.offset.any():
            x = self.node("Add", x, step.offset)
        for comparison, end in (("Less", step.low), ("Greater", step.high)):
            x = self.node("Where", self.node(comparison, x, end), end, x)
        return self._cast(x)

    def _windows(
        self, x: str, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
    ) -> tuple[str, list[int]]:
        """Returns the windows as [N, C, tap row, tap column, H, W], and the output's size."""
        output_size = []
        for axis, side, taps, stride, gap in zip((2, 4), self.input_shape[2:], kernel, strides, dilations, strict=True):
            starts = np.arange(0, side - gap * (taps - 1), stride)
            x = self.node("Gather", x, gap * np.arange(taps)[:, None] + starts, axis=axis)
            output_size.append(len(starts))
        return self.node("Transpose", x, perm=[0, 1, 2, 4, 3, 5]), output_size

    def _entry_sums(self, step: steps.Layer, row_starts: str, weight_codes: torch.Tensor) -> str:
        """Returns the sums [N, group, output, pixel], given the start of each activation's row in the flat table."""
        if step.table not in self._tables:
            self._tables[step.table] = self._int32(step.table.table.flatten())
        weights = self.constant(weight_codes.int() - step.table.table_format.w_lowest, np.uint8)
        outer_nodes = self.nodes
        self.nodes = []
        columns = self._name("weights")
        products = self.node("Gather", self._tables[step.table], self.node("Add", row_starts, self._cast(columns)))
        total = self.node("ReduceSum", products, [2], keepdims=0)
        body_input = helper.make_tensor_value_info(columns, TensorProto.UINT8, None)
        body_output = helper.make_tensor_value_info(total, TensorProto.INT32, None)
        body = helper.make_graph(self.nodes, self._name("output_channel"), [body_input], [body_output])
        self.nodes = outer_nodes
        return self.node("Transpose", self.node("Scan", weights, body=body, num_scan_inputs=1), perm=[1, 2, 0, 3])

    def _wrapped(self, step: steps.Layer, sums: str) -> str:
        sign_bits = 1 if step.sum_signed else 0
        if step.sum_bits >= step.entry["accumulator_bits"] + sign_bits:
            return sums
        lowest, _ = code_range(step.sum_bits, step.sum_signed)
        above_lowest = self.node("Sub", self._cast(sums, TensorProto.INT64), lowest)
        return self._cast(self.node("Add", self.node("Mod", above_lowest, 1 << step.sum_bits), lowest))

    def layer(self, step: steps.Layer, x: str) -> str:
        geometry = Geometry(*step.geometry)
        table_format = step.table.table_format
        windows, size = self._windows(x, step.weight_codes.shape[2:], geometry.stride, geometry.dilation)
        taps = self.node("Reshape", windows, [0, geometry.groups, -1, size[0] * size[1]])
        rows = self.node("Sub", taps, self._int32(table_format.x_lowest))
        row_starts = self.node("Mul", rows, self._int32(table_format.columns))
        weight_codes = step.weight_codes.flatten(1).unflatten(0, (geometry.groups, -1)).transpose(0, 1)[..., None]
        out = self._wrapped(step, self._entry_sums(step, row_starts, weight_codes))
        out = self.node("Mul", out, self._int32(1 << step.fraction_bits))
        if step.zero_terms.any():
            input_sums = self.node("ReduceSum", taps, [2])
            zero_terms = self._int32(step.zero_terms.reshape(geometry.groups, -1, 1))
            out = self.node("Add", out, self.node("Mul", input_sums, zero_terms))
        return self.node("Reshape", out, [0, -1, *size])

    def threshold(self, step: steps.Threshold, x: str) -> str:
        is_above = self.node("Greater", self.node("Unsqueeze", x, [-1]), self._int32(step.thresholds))
        return self.node(
            "Gather", self._int32(step.codes), self.node("ReduceSum", self._cast(is_above), [-1], keepdims=0)
        )

    def add(self, step: steps.Add, a: str, b: str) -> str:
        return self.node("Add", a, b)

    def multiply(self, step: steps.Multiply, a: str, b: str) -> str:
        return self.node("Mul", a, b)

    def wide_multiply(self, step: steps.WideMultiply, a: str, b: str) -> str:
        product = self.node("Mul", self._cast(a, TensorProto.INT64), self._cast(b, TensorProto.INT64))
        return self._cast(self._rounded_quotient(product, 1 << step.shift))

    def lookup(self, step: steps.Lookup, x: str) -> str:
        return self.node("Gather", self._int32(step.entries), self.node("Sub", x, self._int32(step.low)))

    def max_pool(self, step: steps.MaxPool, x: str) -> str:
        windows, _ = self._windows(x, step.kernel, step.stride, step.dilation)
        return self.node("ReduceMax", windows, [2, 3], keepdims=0)

    def sum_pool(self, step: steps.SumPool, x: str) -> str:
        running = self.node("CumSum", self._cast(x, TensorProto.INT64), step.axis)
        running = self.node("Pad", running, [1, 0], 0, [step.axis])
        at_ends = self.node("Gather", running, step.ends, axis=step.axis)
        at_starts = self.node("Gather", running, step.starts, axis=step.axis)
        return self._cast(self.node("Sub", at_ends, at_starts))

    def concatenate(self, step: steps.Concatenate, *parts: str) -> str:
        return self.node("Concat", *parts, axis=step.axis)

    def pad(self, step: steps.Pad, x: str) -> str:
        return self.node("Pad", x, step.before + step.after, self._int32(step.value), mode=_PAD_MODES[step.mode])

    def slice(self, step: steps.Slice, x: str) -> str:
        return self.node("Slice", x, [step.start], [step.end], [step.axis], [step.step])

    def gather(self, step: steps.Gather, x: str) -> str:
        return self.node("Gather", x, step.places, axis=step.axis)

    def reshape(self, step: steps.Reshape, x: str) -> str:
        return self.node("Reshape", x, step.shape)

    def transpose(self, step: steps.Transpose, x: str) -> str:
        return self.node("Transpose", x, perm=step.order)


class OnnxGraph(Target):
    """The whole network as model.onnx."""

    def check(self, model: IntegerModel) -> None:
        for step in model.steps:
            if isinstance(step, steps.Layer) and step.runs_netlist:
                part = step.table.label if step.adder is None else f"the adder {step.adder.label}"
                raise ValueError(f"ONNX has no form for {part}, which the layer {step.name!r} runs as a netlist")

    def write(self, export: IntegerExport) -> None:
        model = export.model
        results = model.with_every_value()(torch.zeros(1, *model.input_shape, device=model.version.device))
        graph = _Graph()
        names = {-1: "input"}
        for number, step in enumerate(model.steps):
            graph.prefix = step.name or "model"
            graph.input_shape = results[step.inputs[0]].shape
            add_step = getattr(graph, step.kind)
            names[number] = add_step(step, *(names[source] for source in step.inputs))

        outputs = []
        for position, number in enumerate(model.outputs):
            name = f"output_{position}" if position else "output"
            rows, *shape = results[number].shape
            graph.nodes.append(helper.make_node("Identity", [names[number]], [name], name))
            outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N" if rows == 1 else None, *shape]))
        inputs = [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["N", *model.input_shape])]
        onnx_model = helper.make_model(
            helper.make_graph(graph.nodes, "network", inputs, outputs, graph.constants),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="amnn",
            model_version=INTEGER_VERSION,
        )
        (export.folder / "model.onnx").write_bytes(onnx_model.SerializeToString())
