"""This module builds the loss of a run, and chooses how its steps are executed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from amnn.methods.retraining.recipe import logits, recipe_loss
from amnn.training import ranks

Loss = Callable[[Tensor, Tensor], Tensor]


class Teacher(NamedTuple):
    """The float model, and the share of the loss that compares with it."""

    model: nn.Module
    share: float


def classification_loss(
    model: nn.Module,
    prepare: Callable[[Tensor], Tensor],
    bf16: bool,
    penalties: Sequence[tuple[float, Callable[[], Tensor]]] = (),
    teacher: Teacher | None = None,
) -> Loss:
    """Returns the recipe's loss as a function of a batch's raw inputs and labels. Penalties come with weights."""

    def loss(raw_inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(raw_inputs.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            inputs = prepare(raw_inputs)
            scores = logits(model(inputs)).float()
            if teacher is None:
                total = recipe_loss(scores, labels, None, 0)
            else:
                with torch.no_grad():
                    float_scores = logits(teacher.model(inputs)).float()
                total = recipe_loss(scores, labels, float_scores, teacher.share)
        for weight, penalty in penalties:
            total = total + weight * penalty()
        return total

    return loss


def resolve_execution(execution: str, device: torch.device) -> str:
    """Returns "eager", "graph" or "compile" for the config key `execution`."""
    if execution == "graph" and device.type != "cuda":
        raise ValueError(f"execution=graph needs a CUDA device, but the device is {device}")
    if ranks.count() > 1 and execution not in ("auto", "eager"):
        raise ValueError(f"execution={execution} is for one process; use eager with torchrun")
    if execution != "auto":
        return execution
    return "graph" if device.type == "cuda" and ranks.count() == 1 else "eager"
