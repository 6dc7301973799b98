"""This module has one class for each kind of step in an integer network. docs/hardware.md describes them all.

A step's annotated fields are all that it holds. Those that are tensors are its arrays, and the others are its settings.
"""

import inspect
import json
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from amnn.adders.adder import Adder
from amnn.adders.taps import datapath_for
from amnn.functional.product import settings_for
from amnn.kernels.geometry import Geometry, Sliding
from amnn.kernels.product import integer_sums
from amnn.kernels.settings import code_range
from amnn.kernels.sliced.sums import tap_sums
from amnn.kernels.sliced.values import window_sums
from amnn.multipliers.multiplier import Multiplier
from amnn.quantization.config import QuantConfig
from amnn.quantization.state import FixedDtypeModule
from amnn.storage import migrations


class Step(FixedDtypeModule):
    """One step of an integer network. `inputs` are the numbers of earlier steps, and -1 is the network's input."""

    kind: ClassVar[str]  # its name in the manifest

    def __init__(self, name: str, inputs: Sequence[int], **fields: Any) -> None:
        super().__init__()
        if fields.keys() != self._field_types().keys():
            raise TypeError(f"{type(self).__name__} takes {list(self._field_types())}, not {list(fields)}")
        self.name = name
        self.inputs = list(inputs)
        for key, value in fields.items():
            if isinstance(value, Tensor):
                self.register_buffer(key, value)
            else:
                setattr(self, key, value)

    @classmethod
    def _field_types(cls) -> dict[str, Any]:
        return inspect.get_annotations(cls)

    def arrays(self) -> dict[str, Tensor]:
        """Returns its tensors, which broadcast over the batch."""
        return dict(self.named_buffers(recurse=False))

    def settings(self) -> dict[str, Any]:
        """Returns its plain values."""
        return {key: getattr(self, key) for key, kind in self._field_types().items() if kind is not Tensor}

    def compute(self, *inputs: Tensor) -> Tensor:
        """Returns the step's result."""
        raise NotImplementedError

    def forward(self, *inputs: Tensor) -> Tensor:
        devices = {tensor.device for tensor in (*inputs, *self._buffers.values()) if tensor is not None}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"the step {self.name!r} and its input are on the devices {names}; move them to one")
        return self.compute(*inputs)

    def get_extra_state(self) -> Tensor:
        """Returns the settings, which hold scales and limits and so belong in a state_dict."""
        return torch.tensor(list(json.dumps(self.settings()).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        settings = json.loads(bytes(state.tolist()))
        vars(self).update({key: settings[key] for key in self.settings()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind = migrations.upgrade_pickled_step(state)
        super().__setstate__(state)
        if kind is not None:
            self.__class__ = next(step_class for step_class in Step.__subclasses__() if step_class.kind == kind)

    def extra_repr(self) -> str:
        return f"of {self.inputs}, {self.name}"


class Quantize(Step):
    """This step rounds the float input to codes. Halves round to even."""

    kind = "quantize"
    scale: float
    low: int
    high: int
    zero_point: int
    offset: float

    def compute(self, *inputs: Tensor) -> Tensor:
        x = inputs[0].float()
        if not x.isfinite().all():
            raise ValueError("the input has NaN or infinite values")
        codes = ((x - self.offset) / x.new_tensor(self.scale)).round() + self.zero_point
        return codes.clamp(self.low, self.high).int()


def _nhwc_indices(codes: Tensor, lowest: int, table: Multiplier) -> Tensor:
    indices = (codes.int() - lowest).permute(0, 2, 3, 1)
    return indices.byte() if table.has_table else indices


def entry_sums(
    x: Tensor, table: Multiplier, weight_codes: Tensor, geometry: Sequence[int], adder: Adder | None = None
) -> Tensor:
    """Returns the sums of the products of padded NCHW codes and OIHW weight codes."""
    table_format = table.table_format
    tensors = table.for_kernels(x.device)
    indices = _nhwc_indices(x, table_format.x_lowest, table), _nhwc_indices(weight_codes, table_format.w_lowest, table)
    datapath = datapath_for(table, adder, None)
    if not datapath.tap:
        factors: Any = {"planes": tensors.planes, "factors": table.factor_layout}
        return integer_sums(*indices, tensors.entries, table_format, Geometry(*geometry), **factors)
    settings = settings_for(table, table.settled(QuantConfig()), "auto", Sliding(), weight_codes, datapath=datapath)
    return tap_sums(*indices, tensors.entries, None, settings._replace(geometry=Geometry(*geometry)))


class Layer(Step):
    """This step is a convolution through a multiplier. `entry` and `description` are what an export says of it."""

    kind = "layer"
    weight_codes: Tensor
    zero_terms: Tensor
    geometry: list[int]
    fraction_bits: int
    sum_bits: int
    sum_signed: bool

    adder = None  # an `Adder`, unless the sums are exact

    def attach(self, table: Multiplier, adder: Any, entry: dict[str, Any], description: dict[str, np.ndarray]) -> None:
        """Gives the step its multiplier and its adder, and the entry and the arrays of its layer."""
        self.table = table
        self.adder = adder
        self.entry = entry
        self.description = description

    @property
    def runs_netlist(self) -> bool:
        """Whether its sums come from gates, and not from a table and exact additions."""
        return self.adder is not None or not self.table.has_table

    def sums(self, x: Tensor) -> Tensor:
        """Returns the sums as an accumulator of `sum_bits` holds them. Those of a netlist are int64."""
        lowest, highest = code_range(self.sum_bits, self.sum_signed)
        sums = entry_sums(x, self.table, self.weight_codes, self.geometry, self.adder).long()
        sums = ((sums - lowest) & (highest - lowest)) + lowest
        return sums if self.runs_netlist else sums.int()

    def activation_sums(self, x: Tensor) -> Tensor:
        """Returns the sum of the input codes under each output, in the type of its `sums`."""
        geometry = Geometry(*self.geometry)
        sums = window_sums(x.permute(0, 2, 3, 1), self.weight_codes.shape[2:], geometry).permute(0, 3, 1, 2)
        sums = sums if self.runs_netlist else sums.int()
        return sums.repeat_interleave(len(self.weight_codes) // geometry.groups, 1)

    def compute(self, *inputs: Tensor) -> Tensor:
        out = self.sums(inputs[0]) << max(self.fraction_bits, 0)
        if self.zero_terms.any():
            out = out + self.zero_terms * self.activation_sums(inputs[0])
        return (out >> -self.fraction_bits if self.fraction_bits < 0 else out).int().contiguous()


class Threshold(Step):
    """This step counts the ascending `thresholds` below each integer, and looks that count up in `codes`."""

    kind = "threshold"
    thresholds: Tensor
    codes: Tensor

    def compute(self, *inputs: Tensor) -> Tensor:
        return self.codes[torch.bucketize(inputs[0].contiguous(), self.thresholds)]


class Requantize(Step):
    """This step moves integers to another grid. Halves round up."""

    kind = "requantize"
    low: int
    high: int
    bias: Tensor
    multiplier: Tensor
    shift: Tensor
    offset: Tensor

    def compute(self, *inputs: Tensor) -> Tensor:
        half = (1 << self.shift.long()) >> 1
        scaled = (inputs[0].long() + self.bias).mul_(self.multiplier).add_(half).bitwise_right_shift_(self.shift)
        return scaled.add_(self.offset).clamp_(self.low, self.high).int()


class Add(Step):
    """This step adds two tensors of one grid."""

    kind = "add"

    def compute(self, *inputs: Tensor) -> Tensor:
        return torch.add(*inputs)


class Multiply(Step):
    """This step multiplies two tensors exactly."""

    kind = "multiply"

    def compute(self, *inputs: Tensor) -> Tensor:
        return torch.mul(*inputs)


class WideMultiply(Step):
    """This step multiplies two tensors in 64 bits, and shifts the product until it fits 32. Halves round up."""

    kind = "wide_multiply"
    shift: int

    def compute(self, *inputs: Tensor) -> Tensor:
        a, b = inputs
        half = 1 << (self.shift - 1)
        return ((a.long() * b + half) >> self.shift).int()


class Lookup(Step):
    """This step applies a function's table, whose first entry is for the input `low`."""

    kind = "lookup"
    entries: Tensor
    low: int

    def compute(self, *inputs: Tensor) -> Tensor:
        return self.entries[inputs[0] - self.low]


class MaxPool(Step):
    """This step takes the maximum of each window of padded images."""

    kind = "max_pool"
    kernel: list[int]
    stride: list[int]
    dilation: list[int]

    def compute(self, *inputs: Tensor) -> Tensor:
        x = inputs[0]
        for dim, size, stride, gap in zip((2, 3), self.kernel, self.stride, self.dilation, strict=True):
            x = x.unfold(dim, gap * (size - 1) + 1, stride)[..., ::gap].amax(-1)
        return x


class SumPool(Step):
    """This step adds up the positions from each of `starts` to just before its end, along one axis."""

    kind = "sum_pool"
    axis: int
    starts: Tensor
    ends: Tensor

    def compute(self, *inputs: Tensor) -> Tensor:
        later_axes = inputs[0].dim() - 1 - self.axis
        running = F.pad(inputs[0].cumsum(self.axis), [0, 0] * later_axes + [1, 0])
        return (running.index_select(self.axis, self.ends) - running.index_select(self.axis, self.starts)).int()


class Concatenate(Step):
    """This step joins tensors of one grid along an axis."""

    kind = "concatenate"
    axis: int

    def compute(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, self.axis)


class Pad(Step):
    """This step adds a border. `before` and `after` have a size for each axis, and `mode` is that of torch."""

    kind = "pad"
    before: list[int]
    after: list[int]
    mode: str
    value: int

    def compute(self, *inputs: Tensor) -> Tensor:
        x = inputs[0]
        sides = [side for pair in zip(self.before[::-1], self.after[::-1], strict=True) for side in pair]
        if self.mode == "constant":
            return F.pad(x, sides, value=self.value)
        return F.pad(x, sides[: 2 * x.dim() - 4], self.mode)


class Slice(Step):
    """This step takes `start:end:step` along an axis."""

    kind = "slice"
    axis: int
    start: int
    end: int
    step: int

    def compute(self, *inputs: Tensor) -> Tensor:
        earlier_axes = (slice(None),) * self.axis
        return inputs[0][(*earlier_axes, slice(self.start, self.end, self.step))]


class Gather(Step):
    """This step takes the positions in `places` along an axis."""

    kind = "gather"
    axis: int
    places: Tensor

    def compute(self, *inputs: Tensor) -> Tensor:
        return inputs[0].index_select(self.axis, self.places)


class Reshape(Step):
    """This step gives a tensor another shape, in which -1 stands for the batch."""

    kind = "reshape"
    shape: list[int]

    def compute(self, *inputs: Tensor) -> Tensor:
        return inputs[0].reshape(self.shape)


class Transpose(Step):
    """This step puts the axes into another order."""

    kind = "transpose"
    order: list[int]

    def compute(self, *inputs: Tensor) -> Tensor:
        return inputs[0].permute(self.order)


class Dequantize(Step):
    """This step turns an output into floats."""

    kind = "dequantize"
    scale: float

    def compute(self, *inputs: Tensor) -> Tensor:
        return inputs[0].float() * self.scale
