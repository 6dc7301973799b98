"""The integer network: a list of steps, and what each kind of step computes."""

import copy
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..multipliers import Multiplier
from ..ops.geometry import Geometry
from ..ops.internals import tree_map_only
from ..ops.product import integer_sums
from ..ops.settings import TableFormat, code_range
from ..quantization.state import FixedDtypeModule
from ..storage import check_version

INTEGER_VERSION = 2


class Step(FixedDtypeModule):
    """`inputs` are the numbers of earlier steps, and -1 is the network's input. Arrays broadcast over the batch."""

    table: Multiplier  # these three are a layer's
    entry: dict[str, Any]
    description: dict[str, np.ndarray]

    def __init__(self, kind: str, name: str, inputs: Sequence[int], **settings: Any) -> None:
        super().__init__()
        self.kind, self.name, self.inputs = kind, name, list(inputs)
        self.options = {key: value for key, value in settings.items() if not isinstance(value, Tensor)}
        for key in [key for key in settings if key not in self.options]:
            self.register_buffer(key, settings[key])

    def arrays(self) -> dict[str, Tensor]:
        return dict(self.named_buffers(recurse=False))

    def get_extra_state(self) -> Tensor:
        """The options hold scales and limits, so they belong in a state_dict."""
        return torch.tensor(list(json.dumps(self.options).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self.options = json.loads(bytes(state.tolist()))

    def forward(self, *inputs: Tensor) -> Tensor:
        if len(devices := {tensor.device for tensor in (*inputs, *self.arrays().values())}) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"the step {self.name!r} and its input are on the devices {found}; move them to one")
        own = [self.table] if self.kind == "layer" else []
        return _KINDS[self.kind](*inputs, *own, **self.options, **self.arrays())

    def extra_repr(self) -> str:
        return f"{self.kind} of {self.inputs}, {self.name}"


def _quantize(x: Tensor, scale: float, offset: float, zero_point: int, low: int, high: int) -> Tensor:
    x = x.float()
    if not x.isfinite().all():
        raise ValueError("the input has NaN or infinite values")
    return (((x - offset) / x.new_tensor(scale)).round() + zero_point).clamp(low, high).int()


def _requantize(
    x: Tensor, bias: Tensor, multiplier: Tensor, shift: Tensor, offset: Tensor, low: int, high: int
) -> Tensor:
    """Halves round up."""
    scaled = (x.long() + bias).mul_(multiplier).add_(1 << shift.long() >> 1).bitwise_right_shift_(shift)
    return scaled.add_(offset).clamp_(low, high).int()


def entry_sums(x: Tensor, table: Multiplier, weight_codes: Tensor, geometry: Sequence[int]) -> Tensor:
    form, own = table.table_format, table.for_kernels(x.device)
    a, b = (
        (codes.int() - lowest).byte().permute(0, 2, 3, 1)
        for codes, lowest in ((x, form.x_lowest), (weight_codes, form.w_lowest))
    )
    return integer_sums(a, b, own.entries, form, Geometry(*geometry), planes=own.planes, factors=table.factor_layout)


def wrapped(sums: Tensor, bits: int, signed: bool) -> Tensor:
    lowest, highest = code_range(bits, signed)
    return ((sums.long() - lowest & highest - lowest) + lowest).int()


def _layer(
    x: Tensor,
    table: Multiplier,
    weight_codes: Tensor,
    zero_terms: Tensor,
    geometry: Sequence[int],
    fraction_bits: int,
    sum_bits: int,
    sum_signed: bool,
) -> Tensor:
    out = wrapped(entry_sums(x, table, weight_codes, geometry), sum_bits, sum_signed) << fraction_bits
    if not zero_terms.any():
        return out
    form, groups = table.table_format, geometry[-1]
    codes = torch.arange(form.x_lowest, form.x_lowest + form.rows, dtype=torch.int32, device=x.device)
    taps = torch.zeros_like(weight_codes[:groups], dtype=torch.uint8).permute(0, 2, 3, 1)
    adding = codes[:, None].repeat(1, 4), TableFormat(form.rows, 4, low=-128, high=255), Geometry(*geometry)
    x_sums = integer_sums((x - form.x_lowest).byte().permute(0, 2, 3, 1), taps, *adding)
    return out + zero_terms * x_sums.repeat_interleave(len(weight_codes) // groups, 1)


def _pad(x: Tensor, before: list[int], after: list[int], mode: str, value: int) -> Tensor:
    sides = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    return F.pad(x, sides, value=value) if mode == "constant" else F.pad(x, sides[: 2 * x.dim() - 4], mode)


def _max_pool(x: Tensor, kernel: list[int], stride: list[int], dilation: list[int]) -> Tensor:
    for dim, size, step, gap in zip((2, 3), kernel, stride, dilation, strict=True):
        x = x.unfold(dim, gap * (size - 1) + 1, step)[..., ::gap].amax(-1)
    return x


def _sum_pool(x: Tensor, axis: int, starts: Tensor, ends: Tensor) -> Tensor:
    running = F.pad(x.cumsum(axis), [0, 0] * (x.dim() - 1 - axis) + [1, 0])
    return (running.index_select(axis, ends) - running.index_select(axis, starts)).int()


_KINDS: dict[str, Callable[..., Tensor]] = {
    "quantize": _quantize,
    "layer": _layer,
    "requantize": _requantize,
    "add": torch.add,
    "multiply": torch.mul,
    "lookup": lambda x, entries, low: entries[x - low],
    "max_pool": _max_pool,
    "sum_pool": _sum_pool,
    "concatenate": lambda *parts, axis: torch.cat(parts, axis),
    "pad": _pad,
    "slice": lambda x, axis, start, end, step: x[(slice(None),) * axis + (slice(start, end, step),)],
    "gather": lambda x, axis, places: x.index_select(axis, places),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, order: x.permute(order),
    "dequantize": lambda x, scale: x.float() * scale,
}


class IntegerModel(nn.Module):
    """What `amnn.integerize` returns. Between its first step and its last, every tensor is int32.

    `narrowest_accumulators` has, for each layer, the bits that its sums of table entries needed on the batches.
    """

    version: Tensor
    result: Any = None  # what the model returns, with each tensor's position among the `outputs` in its place

    def __init__(
        self,
        steps: Sequence[Step],
        outputs: Sequence[int],
        input_shape: Sequence[int],
        narrowest: dict[str, int],
        result: Any,
    ) -> None:
        super().__init__()
        self.result = result
        self.steps: Any = nn.ModuleList(steps)
        self.outputs, self.input_shape, self.narrowest_accumulators = list(outputs), list(input_shape), narrowest
        self.register_buffer("version", torch.tensor(INTEGER_VERSION))
        self._keeps_all = False

    def with_every_value(self) -> "IntegerModel":
        """A view whose result is a dictionary of every step's."""
        view = copy.copy(self)
        view._keeps_all = True
        return view

    def forward(self, x: Tensor) -> Any:
        if list(x.shape[1:]) != self.input_shape:
            raise ValueError(
                f"the model was integerized for inputs of shape {['N', *self.input_shape]}, not {list(x.shape)}"
            )
        values, last_use = {-1: x}, {source: n for n, step in enumerate(self.steps) for source in step.inputs}
        for number, step in enumerate(self.steps):
            values[number] = step(*(values[source] for source in step.inputs))
            for source in () if self._keeps_all else set(step.inputs):
                if last_use[source] == number:
                    del values[source]
        results = tuple(values[number] for number in self.outputs)
        if self._keeps_all:
            return values
        if self.result is None:  # in models of version 1
            return results[0] if len(results) == 1 else results
        return tree_map_only(int, results.__getitem__, self.result)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        check_version(int(state_dict.get(f"{prefix}version", INTEGER_VERSION)), INTEGER_VERSION, "the integer model")
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        check_version(int(self.version), INTEGER_VERSION, "the integer model")
