"""One training step: eager, replayed from a CUDA graph, or compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..graphed import graphed
from . import ranks

Loss = Callable[[Tensor, Tensor], Tensor]

_TEMPERATURE = 4.0


def logits(output: Any) -> Tensor:
    """Some models add auxiliary outputs in training, and Hugging Face's return a record."""
    return output[0] if isinstance(output, tuple) else getattr(output, "logits", output)


def classification_loss(
    model: nn.Module,
    prepare: Callable[[Tensor], Tensor],
    bf16: bool,
    penalties: Sequence[tuple[float, Callable[[], Tensor]]] = (),
    teacher: tuple[float, nn.Module] | None = None,
) -> Loss:
    """`teacher` is a share of the loss, and a model whose softened outputs that share compares with."""

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            scores = logits(model(inputs := prepare(images))).float()
            total = nn.functional.cross_entropy(scores, labels)
            if teacher is not None:
                with torch.no_grad():
                    wanted = (logits(teacher[1](inputs)).float() / _TEMPERATURE).log_softmax(1)
                found = (scores / _TEMPERATURE).log_softmax(1)
                distance = nn.functional.kl_div(found, wanted, reduction="batchmean", log_target=True)
                total = (1 - teacher[0]) * total + teacher[0] * _TEMPERATURE**2 * distance
        for weight, penalty in penalties:
            total = total + weight * penalty()
        return total

    return loss


def resolve_execution(execution: str, device: torch.device) -> str:
    if execution == "graph" and device.type != "cuda":
        raise ValueError(f"execution=graph needs a CUDA device, but the device is {device}")
    if ranks.count() > 1 and execution not in ("auto", "eager"):
        raise ValueError(f"execution={execution} is for one process; use eager with torchrun")
    return execution if execution != "auto" else "graph" if device.type == "cuda" and ranks.count() == 1 else "eager"


class Step:
    """Called with a batch, it updates the parameters and returns the loss. It never waits for the device.

    A graph holds the forward and backward passes. The optimizers stay outside, so their rates remain plain numbers.
    """

    def __init__(self, loss: Loss, optimizers: Sequence[Optimizer], execution: str) -> None:
        self._loss = torch.compile(loss, fullgraph=True, dynamic=False) if execution == "compile" else loss
        self._optimizers = optimizers
        self._run = self._gradients if execution == "eager" else graphed(self._gradients)

    def _gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        loss = self._loss(images, labels)
        loss.backward()
        return loss.detach()

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        loss = self._run(images, labels)
        for optimizer in self._optimizers:
            optimizer.step()
        return loss
