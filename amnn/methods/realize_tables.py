"""This module turns a model's tables into circuits, for the operands that the model gives them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from amnn.hardware.cost.mapped_multipliers import is_rom
from amnn.hardware.search.budgets import Meter
from amnn.hardware.search.circuit_search import NEAR_TIE
from amnn.hardware.search.realizing import Effort, NoCircuit, circuit_within
from amnn.hardware.unit.operands import row_shares, with_chosen_columns
from amnn.methods.report import LayerReport, report
from amnn.methods.unit_costs import calls_of
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.multiplier import Multiplier
from amnn.nn.approximate import approximate_layers
from amnn.quantization.column_use import column_noise

_CLEAR_SAVING = 0.985  # a circuit that is only as good as the start must cost less than this share of it
_MOST_FREE_PAIRS = 1 << 11  # a search that chooses the levels itself finds nothing better for a larger table


def users_by_table(model: nn.Module, names: Collection[str]) -> dict[BaseMultiplier, list[str]]:
    """Returns the distinct multipliers of these layers, each with the names of the layers that use it."""
    users: dict[BaseMultiplier, list[str]] = {}
    for name, layer in approximate_layers(model).items():
        if name in names:
            users.setdefault(layer.multiplier, []).append(name)
    return users


def replace_tables(model: nn.Module, names: Collection[str], replacements: Sequence[BaseMultiplier]) -> None:
    """Gives the layers the replacements for their multipliers, which are in the order of `users_by_table`."""
    layers = approximate_layers(model)
    for users, replacement in zip(users_by_table(model, names).values(), replacements, strict=True):
        for name in users:
            layers[name].multiplier = replacement


@dataclass(frozen=True, eq=False)
class _Job:
    """One table that is to become a circuit."""

    table: BaseMultiplier
    start: BaseMultiplier
    products: int
    meter: Meter

    def circuit(self, limit: float, effort: Effort) -> Multiplier:
        """Returns the circuit. Under the table scheme, that is the least noisy of the start and two searches' results.

        One search follows the table, and the other chooses the levels itself.
        """
        meter = replace(self.meter, budget=replace(self.meter.budget, limit=limit))
        if not meter.chooses_columns or meter.weights is None or self.table.table.numel() > _MOST_FREE_PAIRS:
            return circuit_within(self.table, meter, effort, self.start)
        circuits = []
        if isinstance(self.start, Multiplier) and not is_rom(self.start) and meter.measure(self.start) <= limit:
            circuits.append(self.start)
        for free_levels in (False, True):
            try:
                circuits.append(circuit_within(self.table, meter, effort.halved(), self.start, free_levels))
            except NoCircuit:
                if free_levels and not circuits:
                    raise
        shares = meter.weights.sum(1) / meter.weights.sum()
        noises = [column_noise(circuit.table, circuit.table_format, shares) for circuit in circuits]
        ties = [circuit for circuit, noise in zip(circuits, noises, strict=True) if noise <= NEAR_TIE * min(noises)]
        cheapest = min(ties, key=meter.measure)
        is_start_as_good = ties[0] is self.start and meter.measure(cheapest) > _CLEAR_SAVING * meter.measure(self.start)
        return ties[0] if is_start_as_good else cheapest


def _job(table: BaseMultiplier, start: BaseMultiplier, layers: Sequence[LayerReport], meter: Meter) -> _Job:
    counts = [layer.pairs for layer in layers if layer.products and layer.pairs is not None]
    weights = torch.stack(counts).sum(0).cpu() if counts else None
    meter = replace(meter, weights=weights, operands=calls_of(layers))
    return _Job(table, start, sum(layer.products for layer in layers), meter)


def _with_settled_ranges(job: _Job, wide_layers: Sequence[LayerReport]) -> _Job:
    """Returns the job with the activations that its layers will have once their learned ranges have settled.

    Those are the float model's, clipped where that leaves the least error. Early in retraining the ranges are wider,
    and the energy is up to a fifth lower.
    """
    if job.meter.weights is None or not job.meter.chooses_columns or job.table.signed:
        return job
    calls = with_chosen_columns(calls_of(wide_layers), job.start)
    weights = torch.outer(row_shares(calls), job.meter.weights.sum(0).double())
    return replace(job, meter=replace(job.meter, weights=weights, operands=calls))


def _sharing_the_budget(jobs: Sequence[_Job], limit: float, effort: Effort) -> list[Multiplier]:
    """Returns circuits whose mean cost is within the limit.

    Each gets a part in proportion to what its start costs, and what it leaves over goes to those with more products.
    """
    start_costs = {job: job.meter.measure(job.start) for job in jobs}
    left = limit * sum(job.products for job in jobs)
    circuits: dict[_Job, Multiplier] = {}
    for job in sorted(jobs, key=lambda job: job.products):
        wanted = sum(other.products * cost for other, cost in start_costs.items() if other not in circuits)
        circuits[job] = job.circuit(start_costs[job] * left / wanted if job.products else limit, effort)
        left -= job.products * job.meter.measure(circuits[job])
    return [circuits[job] for job in jobs]


def circuits_for(
    model: nn.Module,
    names: Collection[str],
    example: Any,
    starts: Sequence[BaseMultiplier],
    meter: Meter,
    effort: Effort,
    wide_layers: Mapping[str, LayerReport],
) -> list[Multiplier]:
    """Returns a circuit for each distinct table of these layers. `starts` has a netlist to begin from for each.

    The meter has the budget. One for the unit limits the mean over the layers' products, and any other limits each
    circuit. `wide_layers` are those of the float model on exact 8x8 multipliers, or are empty.
    """
    seen = report(model, example, pairs=True).layers
    layers = approximate_layers(model)
    jobs = []
    for (table, users), start in zip(users_by_table(model, names).items(), starts, strict=True):
        has_table_scheme = all(layers[name].weight_range.shares is not None for name in users)
        reports = [seen[name] for name in users if name in seen]
        job = _job(table, start, reports, replace(meter, chooses_columns=has_table_scheme))
        learning = [name for name in users if name in wide_layers and layers[name].quant.ranges == "learned"]
        jobs.append(_with_settled_ranges(job, [wide_layers[name] for name in learning]) if learning == users else job)
    if meter.budget.is_for_unit and len(jobs) > 1:
        return _sharing_the_budget(jobs, meter.budget.limit, effort)
    return [job.circuit(meter.budget.limit, effort) for job in jobs]
