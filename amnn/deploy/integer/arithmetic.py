"""This module builds the integer steps, and runs each one on the calibration batches as soon as it exists.

Scales, BatchNorms and ReLUs add no step. They wait in a `Value` until something needs plain integers, and then all go
into one requantization.
"""

import copy
import math
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from amnn.adders.taps import chained_tap
from amnn.deploy.description import described
from amnn.deploy.integer.fixed_point import MOST_SCALE_BITS, fraction_bits_for, room_for_fraction, scaling_for
from amnn.deploy.integer.steps import Layer, Pad, Quantize, Requantize, Reshape, Step, Threshold, entry_sums
from amnn.hardware.unit.widths import bits_for, dropped_bits, exact_sum_bits, has_signed_sums
from amnn.kernels.geometry import PAD_MODES
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.tables import MAX_BITS
from amnn.multipliers.trainable import TrainableMultiplier
from amnn.nn.approximate import ApproximateLayer, Observed

_HEADROOM = 2.0  # of a tensor's range over the largest value on the batches


class Value(NamedTuple):
    """A step's result, worth `clamp(scale * integers + offset, low, high)`.

    Scale and offset broadcast over the batch.
    """

    step: int
    scale: Tensor
    offset: Tensor
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_clamped(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)


class Precision(NamedTuple):
    """The widths that one operation works with."""

    bits: int  # of its tensors
    table_bits: int  # of the input of a function's table
    splits_tails: bool  # whether a function's straight ends are computed apart from its table
    scale_margin: int  # the bits that the multipliers of a layer's sums have beyond those of its activations
    output_bits: int  # of the model's outputs


class IntegerGrid(NamedTuple):
    """A code from `low` to `high` is worth `scale * (code - zero_point) + offset`."""

    scale: float
    low: int
    high: int
    zero_point: int = 0
    offset: float = 0.0


def plain(step: int, scale: float | Tensor) -> Value:
    return Value(step, torch.as_tensor(scale, dtype=torch.float64), torch.zeros((), dtype=torch.float64))


class Arithmetic:
    """Collects the steps. `name` and `precision` are those of the operation that is being built."""

    def __init__(self, batches: list[Tensor], precision: Precision, accumulator_bits: int | None) -> None:
        self.steps: list[Step] = []
        self.data = {-1: batches}  # each step's results on the batches
        self.name = ""
        self.precision = precision
        self.narrowest: dict[str, int] = {}
        self.last_layer_input: Value | None = None  # what the last layer's codes were made from, with its worth
        self.last_code_step = 0.0  # the least distance between the values of two of those codes
        self.scaling_error = 0.0  # in codes: what the last requantization's integers have changed on the first batch
        self._accumulator_bits = accumulator_bits
        self._scale_bits: dict[int, int] = {}  # of the steps whose results are a layer's sums
        self._tables: dict[BaseMultiplier, Multiplier] = {}
        self._widths: dict[int, int] = {}  # of the steps whose results are settled

    def _run(self, step: Step) -> int:
        self.data[len(self.steps)] = [
            step(*inputs) for inputs in zip(*(self.data[n] for n in step.inputs), strict=True)
        ]
        if isinstance(step, Reshape) and step.inputs[0] in self._scale_bits:
            self._scale_bits[len(self.steps)] = self._scale_bits[step.inputs[0]]
        self.steps.append(step)
        return len(self.steps) - 1

    def add(self, kind: type[Step], *inputs: int, **settings: Any) -> int:
        return self._run(kind(self.name, inputs, **settings))

    def moved(self, kind: type[Step], *inputs: Value, **settings: Any) -> Value:
        """Adds a step that only selects or rearranges values of one grid."""
        step = self.add(kind, *(value.step for value in inputs), **settings)
        self._widths[step] = max(self._widths.get(value.step, self.precision.bits) for value in inputs)
        return inputs[0]._replace(step=step)

    def wraps(self, name: str) -> bool:
        """Returns whether this layer's sums on the batches overflow the accumulator that the user asked for."""
        return self._accumulator_bits is not None and self.narrowest[name] > self._accumulator_bits

    def width_of(self, value: Value) -> int:
        """Returns the bits of a settled value."""
        return self._widths[value.step]

    def floats(self, value: Value, batch: int = 0) -> Tensor:
        """Returns what the value is worth on one of the batches, in float64."""
        return torch.addcmul(value.offset, self.data[value.step][batch], value.scale).clamp(value.low, value.high)

    def reach(self, value: Value) -> float:
        """Returns the value's largest magnitude on the batches."""
        ends = (torch.stack(torch.addcmul(value.offset, x, value.scale).aminmax()) for x in self.data[value.step])
        return max(float(pair.clamp(value.low, value.high).abs().max()) for pair in ends) or 1.0

    def grid_for(self, *values: Value, bits: int | None = None, headroom: float = _HEADROOM) -> IntegerGrid:
        highest = (1 << (bits or self.precision.bits) - 1) - 1
        return IntegerGrid(headroom * max(map(self.reach, values)) / highest, -highest, highest)

    def on_grid(self, value: Value, grid: IntegerGrid) -> Value:
        """Returns the codes. Only those of a grid without zero point or offset are worth what the result says."""
        self.scaling_error = 0.0
        if value.step < 0:
            return plain(self.add(Quantize, -1, **grid._asdict()), grid.scale)
        low, high = (
            round(min(max((end - grid.offset) / grid.scale + grid.zero_point, grid.low), grid.high))
            for end in (value.low, value.high)
        )
        gain, added = torch.broadcast_tensors(
            value.scale / grid.scale, (value.offset - grid.offset) / grid.scale + grid.zero_point
        )
        batches = self.data[value.step]
        reach = min(int(_HEADROOM * max(int(x.abs().max()) for x in batches)) + 1, 1 << 30)
        scaling = scaling_for(gain, added, reach, self._scale_bits.get(value.step, MOST_SCALE_BITS))
        wanted = torch.addcmul(added, batches[0], gain).clamp(low, high)
        reached = scaling.unrounded(batches[0]).clamp(low, high)
        # No input moves a dead channel by half a code, so only its code has to be right, and not the fraction of one.
        is_dead = gain.abs() * reach < 0.5
        errors = torch.where(is_dead, reached.round() - wanted.round(), reached - wanted)
        self.scaling_error = float(errors.square().mean().sqrt())
        arrays = {name: values.int() for name, values in scaling._asdict().items()}
        return plain(self.add(Requantize, value.step, low=low, high=high, **arrays), grid.scale)

    def settled(self, value: Value, most_bits: int = 31) -> Value:
        """Returns the value with one scale and nothing waiting, in the present precision or in `most_bits`."""
        is_plain = value.scale.dim() == 0 and value.scale > 0 and not value.offset.any() and not value.is_clamped
        if is_plain and self._widths.get(value.step, 32) <= most_bits:
            return value
        bits = min(self.precision.bits, most_bits)
        value = self.on_grid(value, self.grid_for(value, bits=bits))
        self._widths[value.step] = bits
        return value

    def together(self, *values: Value) -> list[Value]:
        """Returns the values on one common grid."""
        values = tuple(self.settled(value) if value.step < 0 else value for value in values)
        grid = self.grid_for(*values)
        return [self.on_grid(value, grid) for value in values]

    def affine(self, value: Value, gain: Any, shift: Any) -> Value:
        gain, shift = (torch.as_tensor(x, dtype=torch.float64) for x in (gain, shift))
        shape = torch.broadcast_shapes(value.scale.shape, gain.shape, shift.shape)
        # A layer's sums are requantized by output channel, so what varies in any other way has to come after that.
        varies_more = shape.numel() > value.scale.numel() and value.step not in self._widths
        keeps_clamp = value.low in (0, -math.inf) and value.high == math.inf and (gain > 0).all() and not shift.any()
        if (value.is_clamped and not keeps_clamp) or value.step < 0 or varies_more:
            value = self.settled(value)
        result = Value(value.step, value.scale * gain, value.offset * gain + shift, value.low, value.high)
        own_shape = self.data[value.step][0].shape
        return result if torch.broadcast_shapes(own_shape, shape) == own_shape else self.settled(result)

    def _table(self, multiplier: BaseMultiplier) -> Multiplier:
        if multiplier not in self._tables:
            # A subclass's own `freeze` may give another table than the one that the layers were trained with.
            self._tables[multiplier] = (
                TrainableMultiplier.freeze(multiplier)
                if isinstance(multiplier, TrainableMultiplier)
                else copy.deepcopy(cast(Multiplier, multiplier))
            )
        return self._tables[multiplier]

    def _codes_on_grid(self, value: Value, activation: dict[str, Any], call: Observed) -> tuple[int, int]:
        """Returns the step that gives a layer's input codes, and the code of 0.0."""
        codes = call.settings.x_codes
        zero = (0, activation["offset"]) if activation["scheme"] == "offset" else (activation["zero_point"], 0.0)
        step = self.on_grid(value, IntegerGrid(activation["scale"], codes.lowest, codes.highest, *zero)).step
        offset = torch.tensor(activation["offset"], dtype=torch.float64)
        self.last_layer_input = plain(step, activation["scale"])._replace(offset=offset)
        self.last_code_step = activation["scale"]
        return step, activation["zero_point"]

    def _codes_by_thresholds(self, value: Value, scale: float, arrays: dict[str, np.ndarray]) -> tuple[int, int]:
        """Does the same for an activation with `numbers`, which is put on a fine grid and then compared."""
        thresholds = torch.from_numpy(arrays["input_thresholds"]).double() * scale
        codes = torch.from_numpy(arrays["input_step_codes"])
        highest = (1 << (self.precision.bits - 1)) - 1
        grid = IntegerGrid(_HEADROOM * (float(thresholds.abs().max()) or scale) / highest, -highest, highest)
        self.last_layer_input = self.on_grid(value, grid)
        gaps = np.diff(np.unique(arrays["input_levels"][arrays["input_step_codes"]]))
        self.last_code_step = scale * float(gaps.min())
        self.scaling_error *= grid.scale / self.last_code_step
        on_grid = (thresholds / grid.scale).floor().int() - (thresholds.signbit() & (thresholds == 0)).int()
        step = self.add(Threshold, self.last_layer_input.step, thresholds=on_grid, codes=codes)
        return step, int(codes[(on_grid < 0).sum()])

    def _input_codes(
        self, value: Value, activation: dict[str, Any], arrays: dict[str, np.ndarray], call: Observed
    ) -> int:
        if call.settings.has_levels:
            step, zero_code = self._codes_by_thresholds(value, activation["scale"], arrays)
        else:
            step, zero_code = self._codes_on_grid(value, activation, call)
        padding = call.settings.padding
        sides = {"before": [0, 0, padding.top, padding.left], "after": [0, 0, padding.bottom, padding.right]}
        mode = PAD_MODES[padding.mode] if padding.mode else "constant"
        return self.add(Pad, step, **sides, mode=mode, value=zero_code) if any(padding.sides) else step

    def equalized(self, value: Value, layer: ApproximateLayer) -> Value:
        """Returns a layer's input after its equalizer, if it has one."""
        if layer.equalizer is None:
            return value
        if value.step < 0:  # so finely that the layer's own rounding is the only one that counts
            value = self.on_grid(value, self.grid_for(value, bits=MOST_SCALE_BITS))
            self._widths[value.step] = MOST_SCALE_BITS
        shift = 0 if layer.equalizer.shift is None else layer.equalizer.shift[:, None, None]
        return self.affine(value, layer.equalizer.gain[:, None, None], shift)

    def _note_narrowest(self, source: int, layer: Layer) -> None:
        """Notes the bits that the present layer's sums need on the batches."""
        parts = layer.table, layer.weight_codes, layer.geometry, layer.adder
        extremes = [entry_sums(x, *parts).aminmax() for x in self.data[source]]
        least = min(-1 if layer.sum_signed else 0, *(int(pair.min) for pair in extremes))
        most = max(0, *(int(pair.max) for pair in extremes))
        self.narrowest[self.name] = max(bits_for(least, most), self.narrowest.get(self.name, 0))

    def layer(self, value: Value, layer: ApproximateLayer, call: Observed) -> Value:
        """Adds the steps of an approximate layer for its `equalized` input, and returns its sums with their worth."""
        settings = call.settings
        _check_has_integer_form(layer, call)
        entry, arrays = described(layer, call)
        table = self._table(layer.multiplier)
        x_grid = entry["activation"]
        source = self._input_codes(value, x_grid, arrays, call)

        codes = torch.from_numpy(arrays.pop("weight_codes"))
        codes = codes if table.has_table else codes.int()
        scale, offset, bias = (
            torch.from_numpy(arrays[name]).double().view(-1, 1, 1).expand(len(codes), 1, 1)
            for name in ("weight_scale", "weight_offset", "bias")
        )
        zero_terms = offset / scale
        taps = codes[0].numel()
        tap = chained_tap(table, layer.adder)
        is_signed = has_signed_sums(table, tap)
        sign_bits = 1 if is_signed and tap is None and table.has_table else 0
        sum_bits = entry["accumulator_bits"] + sign_bits
        if tap is not None and self._accumulator_bits is not None:
            raise ValueError("its adder decides the width of its sums, so leave out accumulator_bits")
        step = Layer(
            self.name,
            [source],
            weight_codes=codes,
            zero_terms=torch.zeros_like(zero_terms, dtype=torch.int32),
            geometry=list(settings.geometry),
            fraction_bits=0,
            sum_bits=min(self._accumulator_bits or sum_bits, sum_bits),
            sum_signed=is_signed,
        )
        step.attach(table, layer.adder, entry, arrays)
        largest_code = max(settings.x_codes.highest, -settings.x_codes.lowest)
        if step.runs_netlist:  # twice what exact products would give, once the zero terms are in
            largest_sum = 2 * largest_code * (codes + zero_terms[..., None]).abs().sum((1, 2, 3)).max()
        else:
            step.sum_bits = min(step.sum_bits, 32)
            largest_sum = 2 ** (entry["accumulator_bits"] - sign_bits) + zero_terms.abs().max() * taps * largest_code
        if step.runs_netlist and (table.numbers is not None or table.needs_table_scheme):
            largest_sum = 2 ** exact_sum_bits(table, codes.flatten(1).int() - table.table_format.w_lowest) + largest_sum
        dropped = 0 if table.has_table else dropped_bits(table)
        room = room_for_fraction(largest_sum / 2**dropped, taps)
        self._note_narrowest(source, step)

        scale_bits = min(table.bits[0] + self.precision.scale_margin, MOST_SCALE_BITS)
        if settings.has_levels:  # thresholds resolve far more than a code's own bits
            scale_bits = min(MAX_BITS + self.precision.scale_margin, MOST_SCALE_BITS)
        checked = self.data[source][0]
        sums = step.sums(checked).double()
        step.fraction_bits = -dropped or fraction_bits_for(
            sums, step.activation_sums(checked).double(), zero_terms, scale_bits, room
        )
        step.zero_terms = (zero_terms * 2 ** max(step.fraction_bits, 0)).round().int()
        self._scale_bits[len(self.steps)] = scale_bits
        constant = bias + x_grid["offset"] * (scale * codes.sum((1, 2, 3))[:, None, None] + offset * taps)
        entry_unit = 2.0**-settings.datapath.fraction_bits
        return Value(self._run(step), x_grid["scale"] * scale * entry_unit / 2**step.fraction_bits, constant)


def _check_has_integer_form(layer: ApproximateLayer, call: Observed) -> None:
    multiplier = layer.multiplier
    obstacles = {
        "a block scale": layer.quant.block,
        f"{multiplier.extra_repr()}, whose products are wider than 16 bits,": (
            multiplier.numbers is not None and not multiplier.has_narrow_table
        ),
        "attention": layer.export_kind == "attention",
        "skip_zeros": layer.quant.skip_zeros,
        "a scale per kernel": call.settings.granularity == "kernel",
        "ranges='token'": layer.activation_range.per_row,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise ValueError(f"{obstacle} has no integer form")
