"""Turns the tables that a model's layers use into circuits, weighing each pair by how often the model meets it."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import nn

from .multipliers import Multiplier, realize
from .multipliers.base import BaseMultiplier
from .nn.approximate import approximate_layers
from .report import report


def _users(model: nn.Module, names: Collection[str]) -> dict[BaseMultiplier, list[str]]:
    users: dict[BaseMultiplier, list[str]] = {}
    for name, layer in approximate_layers(model).items():
        if name in names:
            users.setdefault(layer.multiplier, []).append(name)
    return users


def count_tables(model: nn.Module, names: Collection[str]) -> int:
    return len(_users(model, names))


def circuits_for(
    model: nn.Module, names: Collection[str], example: Any, starts: Sequence[Multiplier], **options: Any
) -> list[Multiplier]:
    """One for each distinct table of these layers. `starts` are earlier results, and `options` are `realize`'s."""
    seen, layers, found = report(model, example, pairs=True).layers, approximate_layers(model), []
    for number, (table, users) in enumerate(_users(model, names).items()):
        counts = [pairs for name in users if name in seen and (pairs := seen[name].pairs) is not None]
        own: dict[str, Any] = {
            "weights": sum(counts) if counts else None,
            "free_columns": all(layers[name].weight_range.shares is not None for name in users),
            "start": starts[number] if starts else None,
        }
        found.append(realize(table, **own, **options))
    return found


def replace_tables(model: nn.Module, names: Collection[str], replacements: Sequence[BaseMultiplier]) -> None:
    """In the order of `circuits_for`."""
    layers = approximate_layers(model)
    for users, replacement in zip(_users(model, names).values(), replacements, strict=True):
        for name in users:
            layers[name].multiplier = replacement
