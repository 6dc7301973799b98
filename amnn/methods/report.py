"""This module holds `amnn.report`, which says what a model multiplies, how, and at what cost."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from amnn.adders.adder import Adder
from amnn.adders.families import wrapping
from amnn.adders.taps import chained_tap, datapath_for
from amnn.circuits.reading.ports import MAX_SUM_BITS
from amnn.conversion.own_forward import OwnForward
from amnn.deploy.choices import Choices, choices_of
from amnn.functional.product import kernel_of
from amnn.hardware.cost.models import ROM_REMARK, Cost, cost
from amnn.hardware.unit.array import Traffic, Unit, checked_unit, traffic_of
from amnn.hardware.unit.operands import Operands, on_one_unit, sampled, shape_of
from amnn.hardware.unit.widths import typical_widths
from amnn.kernels.masked import active_taps
from amnn.kernels.plans.saved import Operand
from amnn.kernels.settings import OFFSET, SCALE, Settings, code_range
from amnn.kernels.sliced.sums import tap_sums
from amnn.kernels.sliced.values import window_sums
from amnn.methods.exact_products import counting_exact
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.families import exact_like
from amnn.nn.approximate import ApproximateLayer, Observed, approximate_layers
from amnn.running.batches import Forward, example_feed
from amnn.running.modes import run_example

_SCALE_BITS = 8  # of a block's scale


@dataclass
class LayerReport:
    """What one layer multiplies. Its counts are for the whole example input."""

    multiplier: BaseMultiplier
    kernel: str
    choices: Choices
    products: int = 0  # through the table; masked and skipped taps are not counted
    scalings: int = 0  # exact multiplications that apply scales and offsets to the sums
    pairs: Tensor | None = None  # int64, of the table's shape: how often each (x, w) pair occurred
    cost: Cost | None = None  # of one multiplier
    adder: Adder | None = None
    sums: int = 0
    overflows: int = 0  # the sums whose exact value lies outside the range of its adder
    weight_bits: int = 0  # that its weights' codes take; attention has none to store
    input_bits: int = 0  # that the codes of its largest input take
    traffic: Traffic = Traffic()  # noqa: RUF009, since it is immutable
    operands: list[Operands] = field(default_factory=list, repr=False, compare=False)  # a sample of each call


def _parts_of(layer: LayerReport) -> str:
    adder = "" if layer.adder is None else f", summed by {layer.adder.label}"
    label = layer.multiplier.label
    widths = f"{layer.multiplier.output_bits} bits" if "numbers=" in label else layer.multiplier.extra_repr()
    return f"{label}, {widths}{adder}"


@dataclass
class Report:
    """What a model multiplies. `layers` are the approximate ones, and `exact` counts the products in float."""

    layers: dict[str, LayerReport] = field(default_factory=dict)
    exact: dict[str, int] = field(default_factory=dict)

    @property
    def approximate_products(self) -> int:
        return sum(layer.products for layer in self.layers.values())

    @property
    def exact_products(self) -> int:
        return sum(self.exact.values())

    @property
    def scalings(self) -> int:
        return sum(layer.scalings for layer in self.layers.values())

    @property
    def overflows(self) -> int:
        return sum(layer.overflows for layer in self.layers.values())

    @property
    def approximate_share(self) -> float:
        return self.approximate_products / max(self.approximate_products + self.exact_products, 1)

    @property
    def relative_cost(self) -> float | None:
        """The layers' costs as shares of an exact multiplier's, weighted by their products; None if not costed."""
        costed = [(layer.cost.ratio, layer.products) for layer in self.layers.values() if layer.cost]
        return (
            sum(ratio * products for ratio, products in costed) / max(self.approximate_products, 1) if costed else None
        )

    @property
    def baseline_cost(self) -> float | None:
        """The same as shares of one baseline's cost, which is exact 8x8 unless the costs' options name another."""
        costed = [(layer.cost.baseline_ratio if layer.cost else None, layer.products) for layer in self.layers.values()]
        if not costed or any(ratio is None for ratio, _ in costed):
            return None
        return sum((ratio or 0) * products for ratio, products in costed) / max(self.approximate_products, 1)

    @property
    def energy_fj(self) -> float | None:
        """The units' energy for the example's approximate products; None unless every layer has an estimate."""
        costed = [(layer.cost and layer.cost.unit_energy_fj, layer.products) for layer in self.layers.values()]
        if not costed or any(energy is None for energy, _ in costed):
            return None
        return sum((energy or 0) * products for energy, products in costed)

    @property
    def stored_bits(self) -> int:
        """The bits of all weights' codes, and of the codes of the largest input of a layer."""
        weights = sum(layer.weight_bits for layer in self.layers.values())
        return weights + max((layer.input_bits for layer in self.layers.values()), default=0)

    @property
    def moved_bits(self) -> int:
        """The bits of operands and sums that travel between the array and its memories."""
        return sum(sum(layer.traffic) for layer in self.layers.values())

    @property
    def has_rom(self) -> bool:
        """Whether any of the costs is that of a bare table, as a ROM."""
        return any(layer.cost is not None and layer.cost.is_rom for layer in self.layers.values())

    def summary(self) -> str:
        lines = [
            f"{self.approximate_products:,} approximate products ({100 * self.approximate_share:.2f}%), "
            f"{self.exact_products:,} exact ones, and {self.scalings:,} exact multiplications by scales and offsets"
        ]
        lines.append(f"Their operands take {self.stored_bits:,} bits to store, and {self.moved_bits:,} bits are moved")
        overflowing = [name for name, layer in self.layers.items() if layer.overflows]
        if overflowing:
            sums = sum(layer.sums for layer in self.layers.values())
            lines.append(f"{self.overflows:,} of {sums:,} sums overflow their adder, first in {overflowing[0]}")
        needs = Counter(need for layer in self.layers.values() for need in layer.choices.hardware_needs)
        lines += [f"In {count} of {len(self.layers)} layers the hardware needs {need}" for need, count in needs.items()]
        circuits = {
            (layer.multiplier.circuit_identity(), layer.adder): (name, layer.cost)
            for name, layer in reversed(self.layers.items())
        }
        lines += [
            f"Multiplier of {name}: {circuit_cost}"
            for name, circuit_cost in reversed(circuits.values())
            if circuit_cost
        ]
        if self.relative_cost is not None:
            lines.append(
                f"Weighted by products, that is {100 * self.relative_cost:.1f}% of the cost of exact multipliers of "
                f"the same widths{f' (with {ROM_REMARK})' if self.has_rom else ''}"
            )
        if self.baseline_cost is not None:
            lines.append(f"Against the baseline multiplier it is {100 * self.baseline_cost:.1f}%")
        if self.energy_fj is not None:
            lines.append(f"In the units, these products take about {self.energy_fj / 1e6:.4g} nJ")
        return "\n".join(lines)

    def __str__(self) -> str:
        rows = [("layer", "multiplier", "quantization", "kernel", "products")]
        rows += [(name, _parts_of(r), str(r.choices), r.kernel, f"{r.products:,}") for name, r in self.layers.items()]
        rows += [(name or "(model)", "exact", "none", "torch", f"{count:,}") for name, count in self.exact.items()]
        widths = [max(len(row[column]) for row in rows) for column in range(5)]
        lines = ["  ".join([*map(str.ljust, row[:4], widths), row[4].rjust(widths[4])]) for row in rows]
        return "\n".join([*lines, self.summary()])


def _pair_counts(x: Tensor, w: Tensor, active: Tensor | None, call: Observed, shape: tuple[int, int]) -> Tensor:
    """Returns a histogram of each tap's activations, times one of the weights that they meet."""
    geometry, rows = call.settings.geometry, shape[0] + 1  # the last row takes the inactive taps
    x = x.long() if active is None else x.long().where(active, shape[0])
    height, width = geometry.output_size(x.shape[1:3], w.shape[1:3])
    channels = torch.arange(x.shape[3], device=x.device)
    counts = torch.zeros(rows, shape[1], dtype=torch.float64)
    for i in range(w.shape[1]):
        for j in range(w.shape[2]):
            seen = x[:, i * geometry.dilation_h :: geometry.stride_h, j * geometry.dilation_w :: geometry.stride_w]
            met = w[:, i, j].unflatten(0, (geometry.groups, -1)).transpose(0, 1).flatten(1)
            a, b = (
                torch.bincount((values + channels * side).flatten(), minlength=len(channels) * side)
                .view(-1, side)
                .cpu()  # MPS has no float64
                .double()
                for values, side in ((seen[:, :height, :width], rows), (met, shape[1]))
            )
            counts += a.T @ b
    return counts[:-1].long()


def _operands(layer: ApproximateLayer, x: Operand, w: Operand, call: Observed, products: int) -> Operands:
    geometry = call.settings.geometry
    zero_terms = (w.grids[..., OFFSET] / w.grids[..., SCALE]).nan_to_num(0, 0, 0).mean(1)
    multiplier = layer.multiplier
    tap = chained_tap(multiplier, layer.adder)
    widths = typical_widths(multiplier, w.indices.flatten(1), zero_terms, tap, call.settings.datapath.block)
    shape = shape_of(x.indices.shape, w.indices.shape, geometry)
    samples = sampled(x.indices, w.indices, geometry, zero_terms)
    return Operands(*samples, multiplier.bits, shape, products, widths, layer.adder)


def _overflows(layer: ApproximateLayer, x: Operand, w: Operand, active: Tensor | None, settings: Settings) -> int:
    """Returns the number of sums that the layer's adder could not hold even if it were exact."""
    tap = chained_tap(layer.multiplier, layer.adder)
    if tap is None or tap.adder is None:
        return 0
    multiplier = exact_like(layer.multiplier) if layer.multiplier.addend_bits else layer.multiplier
    exact_sums = settings._replace(datapath=datapath_for(multiplier, wrapping(MAX_SUM_BITS), None))
    sums = tap_sums(x.indices, w.indices, multiplier.for_kernels(x.indices.device).entries, active, exact_sums)
    lowest, highest = code_range(tap.sum_bits, tap.is_sum_signed)
    return int(((sums < lowest) | (sums > highest)).sum())


def _add_call(entry: LayerReport, layer: ApproximateLayer, call: Observed, pairs: bool, unit: Unit) -> None:
    settings = call.settings
    x, w, _ = layer.quantized(call)
    shape = shape_of(x.indices.shape, w.indices.shape, settings.geometry)
    products = shape.sums * shape.taps
    active = active_taps(x, call.active, settings)
    if active is not None:
        products = int(window_sums(active, w.indices.shape[1:3], settings.geometry).sum()) * shape.outputs
    if pairs and layer.multiplier.has_table:
        counts = _pair_counts(x.indices, w.indices, active, call, settings.table.shape)
        entry.pairs = counts if entry.pairs is None else entry.pairs + counts
    entry.products += products
    entry.sums += shape.sums
    entry.overflows += _overflows(layer, x, w, active, settings)

    # Each sum is scaled, and the activations' sum is multiplied by the weights' offset if there is one.
    per_sum = 1 if settings.w_codes.scheme_name in ("symmetric", "levels") else 2
    if call.scales is not None:
        per_sum += 1
    if layer.equalizer is not None and call.given_x is not None:
        entry.scalings += call.given_x.numel()
    entry.scalings += shape.sums * per_sum * (call.weight.shape[1] if settings.granularity == "kernel" else 1)

    x_bits, w_bits = layer.multiplier.bits
    x_scale_bits, w_scale_bits = (
        0 if part.blocks is None else _SCALE_BITS * part.blocks.scales.numel() for part in (x, w)
    )
    entry.input_bits = max(entry.input_bits, call.x.numel() * x_bits + x_scale_bits)
    if layer.export_kind != "attention":
        entry.weight_bits = call.weight.numel() * w_bits + w_scale_bits
    if products:
        operands = _operands(layer, x, w, call, products)
        if chained_tap(layer.multiplier, layer.adder) is not None:
            unit = unit.with_one_lane()
        entry.operands.append(operands)
        entry.traffic = entry.traffic.plus(traffic_of(shape, unit, (x_bits, w_bits), operands.widths.sum_bits))


def _share_units(result: Report) -> None:
    """Gives the layers that have the same circuit one unit, which is wide enough for them all."""
    users: dict[Any, list[LayerReport]] = {}
    for entry in result.layers.values():
        if entry.operands:
            users.setdefault((entry.multiplier.circuit_identity(), entry.adder, entry.choices.block), []).append(entry)
    for entries in users.values():
        widened = iter(on_one_unit([call for entry in entries for call in entry.operands]))
        for entry in entries:
            entry.operands = [next(widened) for _ in entry.operands]


def _add_costs(result: Report, options: Mapping[str, Any]) -> None:
    for entry in result.layers.values():
        weights = entry.pairs if entry.products else None
        entry.cost = cost(entry.multiplier, **{"weights": weights, "operands": entry.operands, **options})


def report(
    model: nn.Module,
    example_input: Any,
    *,
    pairs: bool = False,
    costs: bool | Mapping[str, Any] = False,
    unit: Unit | None = None,
    forward: Forward | None = None,
) -> Report:
    """Returns what a calibrated model multiplies on this input, and how. Print the result for a table.

    Args:
        example_input: a batch as for `calibrate`, like `forward`, or a tuple of the model's arguments. The model runs
            in eval mode and does not change.
        pairs: also count how often each (x, w) pair occurs, which `Multiplier.metrics` takes as `weights`.
        costs: also estimate each multiplier's cost; a dictionary holds the options of `amnn.multipliers.cost`.
            Each layer's unit energy is for its own operands, in their order.
        unit: the unit that the costs and the moved bits are for, by default `amnn.Unit()`.
    """
    cost_options = {} if isinstance(costs, bool) else dict(costs)
    chosen_unit = checked_unit(cost_options.setdefault("unit", unit))
    layers = approximate_layers(model)
    result = Report()
    exact_counts = Counter[str]()

    def record(name: str, call: Observed) -> None:
        layer = layers[name]
        if name not in result.layers:
            result.layers[name] = LayerReport(
                layer.multiplier, kernel_of(call.x, call.weight, call.settings), choices_of(layer), adder=layer.adder
            )
        _add_call(result.layers[name], layer, call, pairs, chosen_unit)

    feed = example_feed(model, example_input, forward)
    with counting_exact(model, exact_counts):
        run_example(model, feed, record)
    wholly_approximate = {name for name, layer in layers.items() if not isinstance(layer, OwnForward)}
    result.exact = {name: count for name, count in exact_counts.items() if count and name not in wholly_approximate}
    _share_units(result)
    if costs is not False:
        _add_costs(result, cost_options)
    return result
