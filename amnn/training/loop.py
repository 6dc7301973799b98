"""This module runs a run's epochs, with their evaluations and checkpoints."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from amnn.methods.retraining.descent import Descent
from amnn.methods.retraining.recipe import divergence, logits
from amnn.multipliers.base import BaseMultiplier
from amnn.running.modes import evaluating
from amnn.training import ranks, signals
from amnn.training.config import Config
from amnn.training.data.splits import Batch, Data, Split, in_order, shuffled
from amnn.training.folders import checkpoints
from amnn.training.losses import Loss, resolve_execution
from amnn.training.monitor import Monitor

_SEEDED_PHASES = "pretrain", "circuit", "retrain"

_REPORT_STEPS = 50  # reading the loss waits for the device


def phases(config: Config) -> list[str]:
    """Returns all the phases that a run may have, in order."""
    return ["pretrain", "circuit", *(f"table{number + 1}" for number in range(config.realize.rounds)), "retrain"]


def mean_loss(model: nn.Module, data: Data, split: Split, batch_size: int) -> float:
    """Returns the mean cross-entropy."""
    total = torch.zeros((), device=data.mean.device)
    with evaluating(model):
        for images, labels in split.batches(in_order(split, batch_size)):
            total += nn.functional.cross_entropy(logits(model(data.normalized(images))), labels, reduction="sum")
    return total.item() / len(split)


def mean_divergence(model: nn.Module, float_model: nn.Module, data: Data, split: Split, batch_size: int) -> float:
    """Returns the mean divergence from the float model's scores, as the recipe measures it."""
    total = torch.zeros((), device=data.mean.device)
    with evaluating(model), evaluating(float_model):
        for images, _ in split.batches(in_order(split, batch_size)):
            inputs = data.normalized(images)
            total += len(inputs) * divergence(logits(model(inputs)).float(), logits(float_model(inputs)).float())
    return total.item() / len(split)


def accuracy(model: nn.Module, data: Data, split: Split, batch_size: int) -> float:
    """Returns the accuracy in percent. Ranks take turns with the batches, so each image counts once."""
    correct = torch.zeros((), device=data.mean.device)
    with evaluating(model):
        for images, labels in split.batches(in_order(split, batch_size)[ranks.own() :: ranks.count()]):
            scores = logits(model(data.normalized(images)))
            correct += (scores.argmax(1) == labels).sum() + (scores * 0).sum()
    if not ranks.summed(correct).isfinite():
        raise FloatingPointError("the model's outputs are NaN or infinite")
    return 100 * correct.item() / len(split)


def distinct_multipliers(model: nn.Module) -> dict[str, BaseMultiplier]:
    """Returns each multiplier under the name of the first layer that uses it."""
    modules = model.named_modules()
    return {name.removesuffix(".multiplier"): module for name, module in modules if isinstance(module, BaseMultiplier)}


@dataclass
class Progress:
    """Where a phase stands. The schedule and the order of the data follow from the step."""

    phase: str
    step: int = 0
    best_accuracy: float = -1.0
    best: checkpoints.State = field(default_factory=dict)
    start_accuracy: float = -1.0  # on the validation set, before any retraining
    start_loss: float = math.inf


class Trainer:
    """Runs the phases of one run and writes their checkpoints.

    `resumed` is the checkpoint to go on from, and `inputs` are the fingerprints of what the run has read.
    """

    def __init__(
        self, config: Config, data: Data, monitor: Monitor, resumed: dict[str, Any] | None, inputs: dict[str, str]
    ) -> None:
        self.config = config
        self.data = data
        self.monitor = monitor
        self._resumed = resumed
        self.scores: dict[str, float] = dict(resumed["accuracy"]) if resumed else {}
        self._origin = {"kept": resumed["kept"] if resumed else {}, "inputs": inputs}
        self._device = data.mean.device

    def accuracy(self, model: nn.Module, split: Split) -> float:
        return accuracy(model, self.data, split, self.config.eval_batch_size)

    def save(self, name: str, model: nn.Module, **contents: Any) -> None:
        state = checkpoints.snapshot(model)
        spoiled = [key for key, value in state.items() if value.isnan().any()]
        if spoiled:
            raise FloatingPointError(
                f"{spoiled[0]} has become NaN; lower the learning rates. last.pt is still the last good state"
            )
        with ranks.failing_together():
            if ranks.own() == 0:
                record = {"config": asdict(self.config), **self._origin, "accuracy": self.scores, "model": state}
                checkpoints.save(Path(self.config.output_dir) / name, record | contents)

    def _checkpoint(self, model: nn.Module, optimizers: Sequence[Optimizer], progress: Progress) -> None:
        ranks.agree_on_buffers(model)
        random = ranks.gathered(checkpoints.random_state(self._device))
        self.save(
            "last.pt",
            model,
            **vars(progress),
            optimizers=[optimizer.state_dict() for optimizer in optimizers],
            random=random,
        )

    def _start(self, phase: str, model: nn.Module, optimizers: Sequence[Optimizer]) -> Progress:
        saved = self._resumed
        self._resumed = None
        if saved is None:
            progress = Progress(phase)
            self._checkpoint(model, optimizers, progress)
            return progress
        try:
            model.load_state_dict(saved["model"])
            for optimizer, state in zip(optimizers, saved["optimizers"], strict=True):
                optimizer.load_state_dict({**state, "param_groups": optimizer.state_dict()["param_groups"]})
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"last.pt does not fit this configuration: {str(error)[:600]}") from error
        checkpoints.set_random_state(saved["random"][ranks.own()], self._device)
        self.monitor.say(f"resuming {phase} after step {saved['step']}")
        return Progress(**{key.name: saved[key.name] for key in fields(Progress) if key.name in saved})

    def _mean_loss(self, losses: list[torch.Tensor], progress: Progress) -> float:
        mean = ranks.summed(torch.stack(losses).mean()).item() / ranks.count()
        losses.clear()
        if not math.isfinite(mean):
            raise FloatingPointError(
                f"the loss is {mean} by step {progress.step} of {progress.phase}; lower the learning rates. "
                "last.pt is still the last good state"
            )
        self.monitor.scalar(f"{progress.phase}/loss", mean, progress.step)
        return mean

    def _validation_loss(self, model: nn.Module, loss: Loss) -> float:
        split = self.data.validation
        with evaluating(model):
            batches = split.batches(in_order(split, self.config.eval_batch_size))
            return sum(loss(inputs, labels).item() * len(labels) for inputs, labels in batches) / len(split)

    def _enter_start(self, model: nn.Module, loss: Loss, progress: Progress) -> None:
        """Makes the model as it is the best so far, so that retraining cannot leave it worse than it found it."""
        progress.start_accuracy = self.accuracy(model, self.data.validation)
        progress.start_loss = self._validation_loss(model, loss)
        progress.best = checkpoints.snapshot(model)

    def _beats_start(self, model: nn.Module, loss: Loss, score: float, progress: Progress) -> bool:
        """Returns whether the model is better than it was before retraining.

        Accuracy on a small validation set is noisy, so it counts alone only if it is two standard errors higher.
        """
        if progress.start_loss == math.inf:
            return True
        standard_error = math.sqrt(
            progress.start_accuracy * (100 - progress.start_accuracy) / len(self.data.validation)
        )
        is_more_accurate = score > progress.start_accuracy + 2 * standard_error
        return is_more_accurate or self._validation_loss(model, loss) <= progress.start_loss

    def _validate(self, model: nn.Module, loss: Loss, progress: Progress) -> float:
        ranks.agree_on_buffers(model)
        score = self.accuracy(model, self.data.validation)
        self.monitor.scalar(f"{progress.phase}/validation_accuracy", score, progress.step)
        self.monitor.tables(distinct_multipliers(model), progress.step)
        keeps_best = self.config.keep == "best" and progress.phase in ("pretrain", "retrain")
        if keeps_best and score >= progress.best_accuracy and self._beats_start(model, loss, score, progress):
            progress.best_accuracy = score
            progress.best = checkpoints.snapshot(model)
        return score

    def fit(
        self,
        phase: str,
        model: nn.Module,
        loss: Loss,
        validation_loss: Loss,
        optimizers: Sequence[Optimizer],
        epochs: int,
        schedule: str,
    ) -> None:
        """Trains for one phase. With `keep=best`, the model is left at the epoch with the best validation accuracy."""
        config = self.config
        progress = self._start(phase, model, optimizers)
        if phase == "retrain" and config.keep == "best" and epochs and not progress.step:
            self._enter_start(model, validation_loss, progress)
        epoch_steps = len(shuffled(self.data.train, config.batch_size, 0))
        descent = Descent(
            loss,
            optimizers,
            schedule=schedule,
            steps=epochs * epoch_steps,
            execution=resolve_execution(config.execution, self._device),
            title=phase if ranks.own() == 0 else None,
            steps_done=progress.step,
        )
        losses = []
        with descent, signals.deferred():
            for epoch in range(progress.step // epoch_steps, epochs):
                model.train()
                for inputs, labels in self._rest_of_epoch(phase, epoch, progress.step % epoch_steps):
                    losses.append(descent.step(inputs, labels))
                    progress.step += 1
                    ends_epoch = progress.step % epoch_steps == 0
                    reports = progress.step % _REPORT_STEPS == 0
                    stop_signal = _stop_signal(may_wait=ends_epoch or reports)
                    saves = ends_epoch or stop_signal or progress.step % config.checkpoint_steps == 0
                    if saves or reports:
                        mean = self._mean_loss(losses, progress)
                        descent.show_loss(mean)
                        self.monitor.scalar(f"{phase}/lr", descent.rate, progress.step)
                    if ends_epoch:
                        score = self._validate(model, validation_loss, progress)
                        self.monitor.say(
                            f"{phase} epoch {epoch + 1}/{epochs}: loss {mean:.3f}, validation {score:.2f}%"
                        )
                    if saves:
                        self._checkpoint(model, optimizers, progress)
                    if stop_signal:
                        raise signals.Interrupted(stop_signal)
        if progress.best:
            model.load_state_dict(progress.best)
            if progress.best_accuracy < 0:
                self.monitor.say(
                    "retraining did not improve on the model as swapped in, so that is kept; try a lower optimizer.lr"
                )

    def _rest_of_epoch(self, phase: str, epoch: int, steps_done: int) -> Iterator[Batch]:
        """Returns this rank's batches of an epoch, from a step on."""
        phase_number = [*_SEEDED_PHASES, *phases(self.config)].index(phase)
        seed = hash((self.config.seed, phase_number, epoch))
        order = shuffled(self.data.train, self.config.batch_size, seed)[steps_done:]
        return self.data.train.batches(ranks.share_of(order), seed + 1)


def _stop_signal(may_wait: bool) -> int:
    """Returns the signal that asked any rank to stop, or 0. Several ranks ask one another only where they may wait."""
    if ranks.are_joined() and not may_wait:
        return 0
    return max(ranks.gathered(signals.received()))
