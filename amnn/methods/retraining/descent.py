"""This module takes the steps of a training: it sets the rates, updates the parameters and shows the progress."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

from amnn.running.graphed import graphed

SCHEDULES = "cosine", "thirds", "constant"

_WARM_UP_SHARE = 0.05


def rate_factor(schedule: str, step: int, steps: int) -> float:
    """Returns the share of the full rate: a short warm-up and a cosine down to 0, or halving after each third."""
    if schedule == "constant":
        return 1.0
    if schedule == "thirds":
        return 0.5 ** (3 * step // steps)
    warm_up = min(1.0, (step + 1) / (_WARM_UP_SHARE * steps))
    return warm_up * (1 + math.cos(math.pi * step / steps)) / 2


class Descent:
    """A training of a known number of steps. Use it in a `with` block, which closes its progress bar.

    `execution` is "eager", "graph" or "compile". A graph holds the forward and backward passes. The optimizers stay
    outside it, so their rates remain plain numbers. Without a `title` there is no progress bar.
    """

    def __init__(
        self,
        loss: Callable[..., Tensor],
        optimizers: Sequence[Optimizer],
        *,
        execution: str,
        schedule: str = "constant",
        steps: int = 0,
        title: str | None = None,
        steps_done: int = 0,
    ) -> None:
        self.steps_done = steps_done
        self._loss = torch.compile(loss, fullgraph=True, dynamic=False) if execution == "compile" else loss
        self._optimizers = optimizers
        self._schedule = schedule
        self._steps = steps
        self._full_rates = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
        self._find_gradients = self._gradients if execution == "eager" else graphed(self._gradients)
        self._bar = tqdm(
            total=steps, initial=steps_done, desc=title, unit="step", leave=False, disable=None if title else True
        )

    def __enter__(self) -> "Descent":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    @property
    def rate(self) -> float:
        """The present rate of the first group of parameters."""
        first_group, _ = self._full_rates[0]
        return first_group["lr"]

    def _gradients(self, *batch: Any) -> Tensor:
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        loss = self._loss(*batch)
        loss.backward()
        return loss.detach()

    def step(self, *batch: Any) -> Tensor:
        """Updates the parameters on one batch, and returns its loss. It never waits for the device."""
        factor = rate_factor(self._schedule, self.steps_done, self._steps)
        for group, full_rate in self._full_rates:
            group["lr"] = full_rate * factor
        loss = self._find_gradients(*batch)
        for optimizer in self._optimizers:
            optimizer.step()
        self.steps_done += 1
        self._bar.update()
        return loss

    def run_eagerly(self) -> None:
        """Takes all further steps without a graph."""
        self._find_gradients = self._gradients

    def show_loss(self, loss: float) -> None:
        """Writes a recent loss beside the progress bar."""
        self._bar.set_postfix(loss=f"{loss:.3f}")
