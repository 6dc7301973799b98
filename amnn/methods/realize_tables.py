"""This module turns a model's tables into circuits, weighing each pair by how often the model meets it."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from amnn.hardware.search.realizing import NoCircuit, realize
from amnn.methods.report import report
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.multiplier import Multiplier
from amnn.nn.approximate import approximate_layers
from amnn.quantization.column_use import column_noise, inner_columns

_FEWEST_COLUMNS = 4  # that are worth a search of their own
_SPARE_WEIGHT = 0.03  # of a column that repeats another: with more, short searches stay with adders


def _users(model: nn.Module, names: Collection[str]) -> dict[BaseMultiplier, list[str]]:
    users: dict[BaseMultiplier, list[str]] = {}
    for name, layer in approximate_layers(model).items():
        if name in names:
            users.setdefault(layer.multiplier, []).append(name)
    return users


def count_tables(model: nn.Module, names: Collection[str]) -> int:
    return len(_users(model, names))


def _with_spare_columns(table: BaseMultiplier, weights: Tensor, **options: Any) -> Multiplier:
    """Returns the less noisy of two circuits: one for all columns, and one without the outermost levels.

    Such a circuit can shift, say, where the other would have to add. Were those columns left to chance instead, the
    largest weights would choose them for their level, noise and all.
    """
    shares = weights.sum(1) / weights.sum()
    circuits = [realize(table, weights=weights, **options)]
    inner = inner_columns(table.table, table.table_format, shares)
    if len(inner.unique()) >= _FEWEST_COLUMNS:
        repeated = Multiplier(table.table.cpu()[:, inner], table.signed, output_bits=table.output_bits)
        importance = torch.where(inner == torch.arange(len(inner)), 1, _SPARE_WEIGHT)
        with suppress(NoCircuit):
            circuits.append(realize(repeated, weights=weights * importance, **options))
    return min(circuits, key=lambda circuit: column_noise(circuit.table, circuit.table_format, shares))


def circuits_for(
    model: nn.Module, names: Collection[str], example: Any, starts: Sequence[Multiplier], **options: Any
) -> list[Multiplier]:
    """Returns a circuit for each distinct table of these layers.

    `starts` are earlier ones, and `options` go to `realize`.
    """
    seen = report(model, example, pairs=True).layers
    layers = approximate_layers(model)
    circuits = []
    for number, (table, users) in enumerate(_users(model, names).items()):
        counts = [pairs for name in users if name in seen and (pairs := seen[name].pairs) is not None]
        weights = torch.stack(counts).sum(0).cpu() if counts else None
        free_columns = all(layers[name].weight_range.shares is not None for name in users)
        if free_columns and weights is not None and not starts:
            circuits.append(_with_spare_columns(table, weights, free_columns=True, **options))
        else:
            start = starts[number] if starts else None
            circuits.append(realize(table, weights=weights, free_columns=free_columns, start=start, **options))
    return circuits


def replace_tables(model: nn.Module, names: Collection[str], replacements: Sequence[BaseMultiplier]) -> None:
    """Gives the layers the replacements for their tables, which are in the order of `circuits_for`."""
    layers = approximate_layers(model)
    for users, replacement in zip(_users(model, names).values(), replacements, strict=True):
        for name in users:
            layers[name].multiplier = replacement
