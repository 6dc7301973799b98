"""This module finds the unit that an integer network needs for each of its multipliers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amnn.adders.taps import chained_tap
from amnn.deploy.integer.steps import Layer, Pad, Requantize, Threshold
from amnn.deploy.targets.target import IntegerExport
from amnn.hardware.unit.array import Unit
from amnn.hardware.unit.operands import Operands, sampled, shape_of
from amnn.hardware.unit.widths import Widths, activation_sum_bits, bits_for, widest
from amnn.kernels.geometry import Geometry
from amnn.kernels.settings import code_range


class UnitLayer(NamedTuple):
    """A layer with the requantization of its sums, which together are the work of a unit."""

    number: int  # among the manifest's layers
    layer: Layer
    requantization: Requantize
    last_step: int  # the number of the requantization's step
    comparison: Threshold | None  # the step that gives its input's codes, if those have `numbers`

    def by_channel(self, values: Tensor) -> Tensor:
        """Returns one of its arrays with a value for each output channel."""
        return values.flatten().expand(len(self.layer.weight_codes)).cpu().long()


def _requantization_after(steps: Any, number: int) -> int:
    """Returns the number of the step that requantizes a layer's sums. Only reshapes come between the two."""
    while not isinstance(steps[number], Requantize):
        number = next(later for later, step in enumerate(steps) if step.inputs == [number])
    return number


class UnitParts(NamedTuple):
    """The numbers of a unit's table and of any adder in the manifest."""

    table: int
    adder: int | None

    @property
    def name(self) -> str:
        return f"unit_{self.table}" if self.adder is None else f"unit_{self.table}_{self.adder}"


def unit_for(users: Sequence[UnitLayer], asked: Unit) -> Unit:
    """Returns the unit that these layers run on."""
    layer = users[0].layer
    return asked if chained_tap(layer.table, layer.adder) is None else asked.with_one_lane()


def layers_by_unit(export: IntegerExport) -> dict[UnitParts, list[UnitLayer]]:
    """Returns the layers that use each pair of a multiplier and an adder."""
    steps = export.model.steps
    table_files = [table["file"] for table in export.manifest["tables"]]
    users: dict[UnitParts, list[UnitLayer]] = {}
    for step_number, step in enumerate(steps):
        if isinstance(step, Layer):
            number = export.manifest["steps"][step_number]["layer"]
            last_step = _requantization_after(steps, step_number)
            entry = export.manifest["layers"][number]
            source = steps[step.inputs[0]]
            source = steps[source.inputs[0]] if isinstance(source, Pad) else source
            user = UnitLayer(
                number, step, steps[last_step], last_step, source if isinstance(source, Threshold) else None
            )
            users.setdefault(UnitParts(table_files.index(entry["table"]), entry["adder"]), []).append(user)
    return users


def _signed_bits(*values: Tensor) -> int:
    joined = torch.cat([part.flatten() for part in values])
    return bits_for(min(int(joined.min()), -1), max(int(joined.max()), 0))


def _corrected_range(user: UnitLayer) -> tuple[Tensor, Tensor]:
    """Returns the least and the greatest value of each channel's sum with its zero term and its bias, for any input."""
    layer = user.layer
    if layer.runs_netlist:  # no table shows how far its products can go
        reach = torch.tensor(1 << 31)
        return user.by_channel(user.requantization.bias) - reach, user.by_channel(user.requantization.bias) + reach - 1
    table_format = layer.table.table_format
    table = layer.table.table.cpu().long()
    codes = torch.arange(table_format.rows) + table_format.x_lowest
    zero_terms = user.by_channel(layer.zero_terms)
    columns = layer.weight_codes.flatten(1).cpu().long() - table_format.w_lowest
    if layer.sum_bits < layer.entry["accumulator_bits"] + layer.sum_signed:  # the sums may wrap to any value
        from_codes = zero_terms[:, None] * codes[[0, -1]] * columns.shape[1]
        lowest, highest = code_range(layer.sum_bits, layer.sum_signed)
        least = (lowest << layer.fraction_bits) + from_codes.amin(1)
        most = (highest << layer.fraction_bits) + from_codes.amax(1)
    else:
        distinct_terms, term_of_channel = zero_terms.unique(return_inverse=True)
        ends = [((table << layer.fraction_bits) + term * codes[:, None]).aminmax(dim=0) for term in distinct_terms]
        least, most = (torch.stack(end)[term_of_channel].gather(1, columns).sum(1) for end in zip(*ends, strict=True))
    bias = user.by_channel(user.requantization.bias)
    return least + bias, most + bias


def _widths_of(user: UnitLayer, fraction_bits: int) -> Widths:
    """Returns what one layer needs in a unit with this many fraction bits."""
    layer = user.layer
    requantization = user.requantization
    finer = fraction_bits - layer.fraction_bits
    shifts = user.by_channel(requantization.shift) + finer
    taps = layer.weight_codes[0].numel()
    limits = torch.tensor([requantization.low, requantization.high])
    if user.comparison is not None:
        limits = torch.cat([limits, user.comparison.thresholds.cpu() - 1, user.comparison.thresholds.cpu() + 1])
    return Widths(
        sum_bits=layer.sum_bits,
        sum_signed=layer.sum_signed,
        activation_sum_bits=activation_sum_bits(layer.table.table_format, taps) if layer.zero_terms.any() else 0,
        fraction_bits=fraction_bits,
        zero_term_bits=_signed_bits(user.by_channel(layer.zero_terms) << finer),
        corrected_bits=_signed_bits(*_corrected_range(user)) + finer,
        scale_bits=_signed_bits(user.by_channel(requantization.multiplier)),
        out_bits=_signed_bits(user.by_channel(requantization.offset), limits),
        most_shift=int(shifts.max()),
        least_shift=int(shifts.min()),
        levels=0 if user.comparison is None else len(user.comparison.codes),
    )


def widths_for(users: Sequence[UnitLayer]) -> Widths:
    """Returns the widths of the narrowest unit that gives these layers' results for every input."""
    fraction_bits = max(user.layer.fraction_bits for user in users)
    return widest(_widths_of(user, fraction_bits) for user in users)


def operands_of(user: UnitLayer, results: dict[int, Tensor], widths: Widths) -> Operands:
    """Returns a sample of the layer's operands, from each step's results on the example."""
    layer = user.layer
    table_format = layer.table.table_format
    geometry = Geometry(*layer.geometry)
    x = (results[layer.inputs[0]] - table_format.x_lowest).permute(0, 2, 3, 1)
    w = (layer.weight_codes.int() - table_format.w_lowest).permute(0, 2, 3, 1)
    zero_terms = layer.zero_terms.flatten() / 2 ** max(layer.fraction_bits, 0)
    shape = shape_of(x.shape, w.shape, geometry)
    return Operands(
        *sampled(x, w, geometry, zero_terms), layer.table.bits, shape, shape.sums * shape.taps, widths, layer.adder
    )
