"""This module turns a model's tables into circuits, for the operands that the model gives them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from amnn.hardware.search.budgets import Budget, Meter
from amnn.hardware.search.realizing import Effort, NoCircuit, circuit_within
from amnn.hardware.unit.estimate import Estimator
from amnn.methods.report import LayerReport, report
from amnn.methods.unit_costs import calls_of
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.multiplier import Multiplier
from amnn.nn.approximate import approximate_layers
from amnn.quantization.column_use import column_noise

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


@dataclass
class _Job:
    """One table that is to become a circuit."""

    table: BaseMultiplier
    start: BaseMultiplier
    products: int
    meter: Meter

    def circuit(self, limit: float, effort: Effort) -> Multiplier:
        """Returns the circuit. Under the table scheme, one that follows the table competes with one of free levels."""
        meter = replace(self.meter, budget=replace(self.meter.budget, limit=limit))
        if not meter.chooses_columns or meter.weights is None or self.table.table.numel() > _MOST_FREE_PAIRS:
            return circuit_within(self.table, meter, effort, self.start)
        circuits = []
        failures = []
        for free_levels in (False, True):
            try:
                circuits.append(circuit_within(self.table, meter, effort.halved(), self.start, free_levels))
            except NoCircuit as failure:
                failures.append(failure)
        if not circuits:
            raise failures[0]
        shares = meter.weights.sum(1) / meter.weights.sum()
        return min(circuits, key=lambda circuit: column_noise(circuit.table, circuit.table_format, shares))


def _meter(budget: Budget, estimator: Estimator, layers: Sequence[LayerReport], has_table_scheme: bool) -> Meter:
    counts = [layer.pairs for layer in layers if layer.products and layer.pairs is not None]
    weights = torch.stack(counts).sum(0).cpu() if counts else None
    return Meter(budget, estimator, weights, calls_of(layers), has_table_scheme)


def _sharing_the_budget(jobs: Sequence[_Job], limit: float, effort: Effort) -> list[Multiplier]:
    """Returns circuits whose mean cost is within the limit.

    Each gets a part in proportion to what its start costs, and what it leaves over goes to the later ones.
    """
    start_costs = [job.meter.measure(job.start) for job in jobs]
    left = limit * sum(job.products for job in jobs)
    circuits = []
    for number, job in enumerate(jobs):
        wanted = sum(later.products * cost for later, cost in zip(jobs[number:], start_costs[number:], strict=True))
        circuits.append(job.circuit(start_costs[number] * left / wanted if job.products else limit, effort))
        left -= job.products * job.meter.measure(circuits[-1])
    return circuits


def circuits_for(
    model: nn.Module,
    names: Collection[str],
    example: Any,
    starts: Sequence[BaseMultiplier],
    budget: Budget,
    estimator: Estimator,
    effort: Effort,
) -> list[Multiplier]:
    """Returns a circuit for each distinct table of these layers. `starts` has a netlist to begin from for each.

    A budget for the unit limits the mean over the layers' products. Any other limits each circuit.
    """
    seen = report(model, example, pairs=True).layers
    layers = approximate_layers(model)
    jobs = []
    for (table, users), start in zip(users_by_table(model, names).items(), starts, strict=True):
        reports = [seen[name] for name in users if name in seen]
        has_table_scheme = all(layers[name].weight_range.shares is not None for name in users)
        meter = _meter(budget, estimator, reports, has_table_scheme)
        jobs.append(_Job(table, start, sum(layer.products for layer in reports), meter))
    if budget.is_for_unit and len(jobs) > 1:
        return _sharing_the_budget(jobs, budget.limit, effort)
    return [job.circuit(budget.limit, effort) for job in jobs]
