"""This module holds the parts of the retraining recipe: its quantization, its loss and its optimizers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from amnn.methods.retraining.param_groups import param_groups
from amnn.multipliers.base import BaseMultiplier
from amnn.nn.approximate import approximate_layers
from amnn.quantization.quantizer import Quantizer

TEMPERATURE = 4.0  # by which both models' scores are divided before they are compared

_FEW_LEVELS_BITS = 6  # up to here, an operand with `numbers` gains from a learned range
_TABLE_EPSILON = 1e-15  # of Adam, since a table's gradients are tiny


def use_recipe_quantization(model: nn.Module, expects_other_tables: bool = False) -> bool:
    """Gives layers the table scheme and learned ranges where the user left those open, and returns whether any changed.

    Wide exact multipliers gain nothing from either, unless they are only the start of a search for other tables.
    """
    layers = approximate_layers(model).values()
    multipliers = {layer.multiplier for layer in layers}
    gains = expects_other_tables or any(multiplier.gains_from_table_scheme() for multiplier in multipliers)
    suits_gradients = all(isinstance(layer.gradient, str) and layer.gradient == "ste" for layer in layers)
    has_changed = False
    for layer in layers:
        quant = layer.asked_quant
        is_open = quant.weight_scheme is None and not quant.skip_zeros
        if gains and suits_gradients and is_open and layer.multiplier.is_plain:
            quant = quant.with_weight_scheme("table")
        has_few_levels = layer.multiplier.numbers is not None and min(layer.multiplier.bits) <= _FEW_LEVELS_BITS
        has_open_range = quant.ranges is None and layer.quant.ranges == "moving"
        if has_open_range and (quant.weight_scheme == "table" or has_few_levels):
            quant = replace(quant, ranges="learned")
        if quant != layer.asked_quant:
            before = layer.quant
            layer.quant = quant
            has_changed = has_changed or layer.quant != before
    return has_changed


def logits(output: Any) -> Tensor:
    """Returns a model's scores. Some models add auxiliary outputs in training, and Hugging Face's return a record."""
    return output[0] if isinstance(output, tuple) else getattr(output, "logits", output)


def _softened(scores: Tensor) -> Tensor:
    return (scores / TEMPERATURE).log_softmax(1)


def divergence(scores: Tensor, float_scores: Tensor) -> Tensor:
    """Returns the mean Kullback-Leibler divergence from the float model's softened scores, whose axis 1 has classes."""
    wanted = _softened(float_scores)
    mean = F.kl_div(_softened(scores), wanted, reduction="batchmean", log_target=True)
    positions = scores.shape[2:].numel()
    return mean if positions == 1 else mean / positions


def recipe_loss(scores: Tensor, labels: Tensor | None, float_scores: Tensor | None, distillation: float) -> Tensor:
    """Returns the loss, of which the share `distillation` compares with the float model and the rest with labels."""
    if labels is None:
        assert float_scores is not None
        return TEMPERATURE**2 * divergence(scores, float_scores)
    label_loss = F.cross_entropy(scores, labels)
    if float_scores is None:
        return label_loss
    distance = divergence(scores, float_scores)
    return (1 - distillation) * label_loss + distillation * TEMPERATURE**2 * distance


def fused_where_possible(model: nn.Module) -> dict[str, Any]:
    """Returns the option that makes an optimizer's step one kernel on a GPU."""
    return {"fused": True} if next(model.parameters()).is_cuda else {}


def recipe_optimizers(
    model: nn.Module,
    optimizer_for_weights: Callable[[list[nn.Parameter]], Optimizer],
    range_lr: float,
    table_lr: float | None,
) -> list[Optimizer]:
    """Returns an optimizer for the weights, and Adam for ranges and tables, whose gradients vary in size."""
    holders = [module for module in model.modules() if isinstance(module, BaseMultiplier | Quantizer)]
    ranges_and_tables = {parameter for holder in holders for parameter in holder.parameters()}
    weights = [weight for weight in model.parameters() if weight.requires_grad and weight not in ranges_and_tables]
    optimizers = [optimizer_for_weights(weights)] if weights else []
    all_groups = param_groups(model, range_lr, table_lr=table_lr)
    groups = [group for group in all_groups if group["params"][0] in ranges_and_tables]
    if groups:
        optimizers.append(torch.optim.Adam(groups, eps=_TABLE_EPSILON, **fused_where_possible(model)))
    return optimizers
