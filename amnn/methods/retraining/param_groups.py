"""This module holds `amnn.param_groups`, which gives weights, ranges and tables their own learning rates."""

from typing import Any

from torch import nn

from amnn.multipliers.trainable import TrainableMultiplier
from amnn.quantization.quantizer import Quantizer


def check_not_negative(name: str, value: float | None) -> None:
    """Raises a ValueError that names the option, if its value is negative or NaN."""
    if value is not None and not value >= 0:
        raise ValueError(f"{name} must not be negative, but is {value}")


def param_groups(
    model: nn.Module, lr: float, *, table_lr: float | None = None, weight_decay: float | None = None
) -> list[dict[str, Any]]:
    """Returns optimizer groups for the parameters that require a gradient: the weights, learned ranges, learned tables.

    Ranges and tables get no weight decay. Ranges have the weights' rate, and tables a rate of their own. Its default
    suits Adam: a ten-thousandth of the table's output range, so 6.6 for 16 output bits and 0.026 for 8. Without
    `weight_decay` the optimizer's own applies.
    """
    for name, value in (("lr", lr), ("table_lr", table_lr), ("weight_decay", weight_decay)):
        check_not_negative(name, value)
    rates = {
        parameter: module.usual_rate if table_lr is None else table_lr
        for module in model.modules()
        if isinstance(module, TrainableMultiplier)
        for parameter in module.parameters()
        if parameter.requires_grad
    }
    ranges = {p: None for m in model.modules() if isinstance(m, Quantizer) for p in m.parameters() if p.requires_grad}
    weights = [p for p in model.parameters() if p.requires_grad and p not in rates and p not in ranges]
    decay = {} if weight_decay is None else {"weight_decay": weight_decay}
    groups: list[dict[str, Any]] = [{"params": weights, "lr": lr, **decay}] if weights else []
    groups += [{"params": list(ranges), "lr": lr, "weight_decay": 0.0}] if ranges else []
    for rate in dict.fromkeys(rates.values()):
        groups.append({"params": [p for p in rates if rates[p] == rate], "lr": rate, "weight_decay": 0.0})
    return groups
