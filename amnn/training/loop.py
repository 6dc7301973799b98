"""Training and evaluation loops."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from tqdm import tqdm

from ..multipliers.base import BaseMultiplier
from ..running import evaluating
from . import checkpoints
from .config import Config
from .data import Data, Split, in_order, shuffled
from .monitor import Monitor
from .step import Step, classification_loss, resolve_execution

_REPORT_STEPS = 50  # reading the loss waits for the device
_WARM_UP_SHARE = 0.05


def accuracy(model: nn.Module, data: Data, split: Split, batch_size: int) -> float:
    """In percent."""
    correct = torch.zeros((), device=data.mean.device, dtype=torch.float64)
    with evaluating(model):
        for images, labels in split.batches(in_order(split, batch_size)):
            scores = model(data.normalized(images))
            correct += (scores.argmax(1) == labels).sum() + (scores * 0).sum()
    if not correct.isfinite():
        raise FloatingPointError("the model's outputs are NaN or infinite")
    return 100 * correct.item() / len(split)


def distinct_multipliers(model: nn.Module) -> dict[str, BaseMultiplier]:
    """Each under the name of the first layer that uses it."""
    modules = model.named_modules()
    return {name.removesuffix(".multiplier"): module for name, module in modules if isinstance(module, BaseMultiplier)}


def rate_factor(step: int, steps: int) -> float:
    """A short linear warm-up, then a cosine down to 0."""
    return min(1.0, (step + 1) / (_WARM_UP_SHARE * steps)) * (1 + math.cos(math.pi * step / steps)) / 2


class Trainer:
    """Runs the phases of one run and writes their checkpoints."""

    def __init__(self, config: Config, data: Data, monitor: Monitor, record: dict[str, Any]) -> None:
        self.config, self.data, self.monitor = config, data, monitor
        self._record, self._folder = record, Path(config.output_dir)

    def accuracy(self, model: nn.Module, split: Split) -> float:
        return accuracy(model, self.data, split, self.config.eval_batch_size)

    def save(self, name: str, model: nn.Module, **contents: Any) -> None:
        checkpoints.save(self._folder / name, {**self._record, "model": checkpoints.snapshot(model), **contents})

    def fit(self, phase: str, model: nn.Module, optimizers: Sequence[Optimizer], epochs: int) -> None:
        """Leaves the model at the epoch with the best validation accuracy."""
        config, data, device = self.config, self.data, self.data.mean.device
        loss = classification_loss(model, data.normalized, config.bf16)
        step = Step(loss, optimizers, resolve_execution(config.execution, device), device)
        groups = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
        epoch_steps = len(shuffled(data.train, config.batch_size, 0))
        steps, done = epochs * epoch_steps, 0
        best_accuracy, best = -1.0, None
        with tqdm(total=steps, desc=phase, unit="step", leave=False, disable=None) as bar:
            for epoch in range(epochs):
                seed = hash((config.seed, phase == "retrain", epoch))
                total, count = torch.zeros((), device=device), 0
                model.train()
                for images, labels in data.train.batches(shuffled(data.train, config.batch_size, seed), seed + 1):
                    for group, rate in groups:
                        group["lr"] = rate * rate_factor(done, steps)
                    total += step(images, labels)
                    done, count = done + 1, count + 1
                    bar.update()
                    if done % _REPORT_STEPS == 0 or done % epoch_steps == 0:
                        mean = total.item() / count
                        if not math.isfinite(mean):
                            raise FloatingPointError(
                                f"the loss is {mean} by step {done} of {phase}; lower the learning rates"
                            )
                        self.monitor.scalar(f"{phase}/loss", mean, done)
                        self.monitor.scalar(f"{phase}/lr", groups[0][0]["lr"], done)
                        bar.set_postfix(loss=f"{mean:.3f}")
                        total, count = torch.zeros((), device=device), 0
                score = self.accuracy(model, data.validation)
                self.monitor.scalar(f"{phase}/validation_accuracy", score, done)
                self.monitor.tables(distinct_multipliers(model), done)
                self.monitor.say(f"{phase} epoch {epoch + 1}/{epochs}: loss {mean:.3f}, validation {score:.2f}%")
                if score >= best_accuracy:
                    best_accuracy, best = score, checkpoints.snapshot(model)
                self.save("last.pt", model, phase=phase, step=done)
        if best is not None:
            model.load_state_dict(best)
