"""The integer network in standard ONNX operators.

ONNX has no convolution through a table. So a layer gathers each output pixel's operands, and a `Scan` over the output
channels looks their products up and adds them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..ops.settings import code_range
from .model import INTEGER_VERSION, IntegerModel, Step

try:
    from onnx import TensorProto, helper, numpy_helper
except ImportError as error:
    raise ImportError("an integer model's export needs ONNX: in a clone of amnn, run pip install '.[onnx]'") from error

_OPSET, _IR_VERSION = 19, 9
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Graph:
    """Has a method for each kind of step. `shape` is that of the step's first input, for one image."""

    def __init__(self) -> None:
        self.nodes, self.constants, self.prefix, self.shape = list[Any](), list[Any](), "", list[int]()
        self._count, self._tables = 0, dict[Any, str]()

    def _name(self, word: str) -> str:
        self._count += 1
        return f"{self.prefix}/{word}_{self._count}"

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        array = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value).astype(dtype)
        self.constants.append(numpy_helper.from_array(array, self._name("constant")))
        return self.constants[-1].name

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is no name is an int64 constant."""
        names, name = [x if isinstance(x, str) else self.constant(x) for x in inputs], self._name(kind)
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def _as(self, x: str, kind: int = TensorProto.INT32) -> str:
        return self.node("Cast", x, to=kind)

    def quantize(self, x: str, scale: float, offset: float, zero_point: int, low: int, high: int) -> str:
        scale_, offset_, zero, *ends = (self.constant(v, np.float32) for v in (scale, offset, zero_point, low, high))
        steps = self.node("Round", self.node("Div", self.node("Sub", x, offset_), scale_))
        return self._as(self.node("Clip", self.node("Add", steps, zero), *ends))

    def dequantize(self, x: str, scale: float) -> str:
        return self.node("Mul", self._as(x, TensorProto.FLOAT), self.constant(scale, np.float32))

    def requantize(self, x: str, bias: Any, multiplier: Any, shift: Any, offset: Any, low: int, high: int) -> str:
        """`Div` rounds towards zero, so the remainder is taken off first."""
        unit, x = 1 << shift.long(), self.node("Add", self._as(x, TensorProto.INT64), bias)
        x = self.node("Add", self.node("Mul", x, multiplier), unit >> 1)
        x = self.node("Div", self.node("Sub", x, self.node("Mod", x, unit)), unit)
        x = self.node("Add", x, offset) if offset.any() else x
        for comparison, end in (("Less", low), ("Greater", high)):
            x = self.node("Where", self.node(comparison, x, end), end, x)
        return self._as(x)

    def _windows(
        self, x: str, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
    ) -> tuple[str, list[int]]:
        """[N, C, tap row, tap column, H, W], and the output's size."""
        size: list[int] = []
        for axis, side, k, s, d in zip((2, 4), self.shape[2:], kernel, stride, dilation, strict=True):
            starts = np.arange(0, side - d * (k - 1), s)
            x, size = self.node("Gather", x, d * np.arange(k)[:, None] + starts, axis=axis), [*size, len(starts)]
        return self.node("Transpose", x, perm=[0, 1, 2, 4, 3, 5]), size

    def _entry_sums(self, rows: str, step: Step, codes: Any) -> str:
        """From the places of the activations' rows [N, group, tap, pixel], to [N, group, output, pixel]."""
        if step.table not in self._tables:
            self._tables[step.table] = self.constant(step.table.table.flatten(), np.int32)
        weights = self.constant(codes.int() - step.table.table_format.w_lowest, np.uint8)
        outer, self.nodes, column = self.nodes, [], self._name("weights")
        products = self.node("Gather", self._tables[step.table], self.node("Add", rows, self._as(column)))
        total = self.node("ReduceSum", products, [2], keepdims=0)
        taken, given = (
            [helper.make_tensor_value_info(*port, None)]
            for port in ((column, TensorProto.UINT8), (total, TensorProto.INT32))
        )
        body, self.nodes = helper.make_graph(self.nodes, self._name("output_channel"), taken, given), outer
        return self.node("Transpose", self.node("Scan", weights, body=body, num_scan_inputs=1), perm=[1, 2, 0, 3])

    def layer(
        self,
        x: str,
        step: Step,
        weight_codes: Any,
        zero_terms: Any,
        geometry: list[int],
        fraction_bits: int,
        sum_bits: int,
        sum_signed: bool,
    ) -> str:
        groups, form, int32 = geometry[4], step.table.table_format, lambda value: self.constant(value, np.int32)
        windows, size = self._windows(x, weight_codes.shape[2:], geometry[:2], geometry[2:4])
        taps = self.node("Reshape", windows, [0, groups, -1, size[0] * size[1]])
        rows = self.node("Mul", self.node("Sub", taps, int32(form.x_lowest)), int32(form.columns))
        out = self._entry_sums(
            rows, step, weight_codes.flatten(1).unflatten(0, (groups, -1)).transpose(0, 1)[..., None]
        )
        if sum_bits < step.entry["accumulator_bits"] + sum_signed:
            lowest, wide = code_range(sum_bits, sum_signed)[0], self._as(out, TensorProto.INT64)
            out = self._as(self.node("Add", self.node("Mod", self.node("Sub", wide, lowest), 1 << sum_bits), lowest))
        out = self.node("Mul", out, int32(1 << fraction_bits))
        if zero_terms.any():
            terms = self.node("Mul", self.node("ReduceSum", taps, [2]), int32(zero_terms.reshape(groups, -1, 1)))
            out = self.node("Add", out, terms)
        return self.node("Reshape", out, [0, -1, *size])

    def add(self, a: str, b: str) -> str:
        return self.node("Add", a, b)

    def multiply(self, a: str, b: str) -> str:
        return self.node("Mul", a, b)

    def lookup(self, x: str, entries: Any, low: int) -> str:
        return self.node("Gather", self.constant(entries, np.int32), self.node("Sub", x, self.constant(low, np.int32)))

    def max_pool(self, x: str, **window: Any) -> str:
        return self.node("ReduceMax", self._windows(x, **window)[0], [2, 3], keepdims=0)

    def sum_pool(self, x: str, axis: int, starts: Any, ends: Any) -> str:
        running = self.node("CumSum", self._as(x, TensorProto.INT64), axis)
        running = self.node("Pad", running, [1, 0], 0, [axis])
        return self._as(
            self.node("Sub", *(self.node("Gather", running, places, axis=axis) for places in (ends, starts)))
        )

    def concatenate(self, *parts: str, axis: int) -> str:
        return self.node("Concat", *parts, axis=axis)

    def pad(self, x: str, before: list[int], after: list[int], mode: str, value: int) -> str:
        return self.node("Pad", x, before + after, self.constant(value, np.int32), mode=_PAD_MODES[mode])

    def slice(self, x: str, axis: int, start: int, end: int, step: int) -> str:
        return self.node("Slice", x, [start], [end], [axis], [step])

    def gather(self, x: str, axis: int, places: Any) -> str:
        return self.node("Gather", x, places, axis=axis)

    def reshape(self, x: str, shape: list[int]) -> str:
        return self.node("Reshape", x, shape)

    def transpose(self, x: str, order: list[int]) -> str:
        return self.node("Transpose", x, perm=order)


def onnx_model(model: IntegerModel) -> Any:
    graph, names, outputs = _Graph(), {-1: "input"}, []
    values = model.with_every_value()(torch.zeros(1, *model.input_shape, device=model.version.device))
    for number, step in enumerate(model.steps):
        graph.prefix, graph.shape, own = (
            step.name or "model",
            values[step.inputs[0]].shape,
            [step] * (step.kind == "layer"),
        )
        names[number] = getattr(graph, step.kind)(
            *(names[n] for n in step.inputs), *own, **step.options, **step.arrays()
        )
    for position, number in enumerate(model.outputs):
        name, (rows, *shape) = f"output_{position}" if position else "output", values[number].shape
        graph.nodes.append(helper.make_node("Identity", [names[number]], [name], name))
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N" if rows == 1 else None, *shape]))
    inputs = [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["N", *model.input_shape])]
    return helper.make_model(
        helper.make_graph(graph.nodes, "network", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="amnn",
        model_version=INTEGER_VERSION,
    )
