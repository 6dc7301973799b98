"""This module holds `amnn.retrain`, which runs the retraining recipe on a converted model."""

import copy
import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amnn.methods.calibration.calibrate import calibrate
from amnn.methods.retraining import recipe
from amnn.methods.retraining.descent import SCHEDULES, Descent
from amnn.methods.retraining.param_groups import check_not_negative
from amnn.methods.trainables import penalty
from amnn.native.internals import tree_flatten
from amnn.nn.approximate import approximate_layers
from amnn.running.batches import Feed, Forward, each_feed, moved_to, structure
from amnn.running.graphed import CaptureError
from amnn.running.modes import evaluating, in_float, model_device

CALIBRATION_BATCHES = 8


class _Objective:
    """The recipe's loss on any kind of batch."""

    def __init__(self, model: nn.Module, teacher: nn.Module | None, distillation: float, penalty_weight: float) -> None:
        self._model = model
        self._teacher = teacher
        self._distillation = distillation
        self._penalty_weight = penalty_weight

    def on_scores(self, forward: Forward, inputs: Any, labels: Tensor | None) -> Tensor:
        """Returns the loss of a model that scores classes or tokens."""
        feed = Feed(inputs, forward)
        scores = _scores_of(feed(self._model))
        float_scores = None
        if self._teacher is not None:
            with torch.no_grad():
                float_scores = _scores_of(feed(self._teacher))
        elif labels is None:
            raise ValueError("with distillation=0 every batch must be a pair of an input and its class numbers")

        has_classes_last = scores.dim() == 3  # as a language model's scores have
        if has_classes_last:
            scores = scores.mT
            float_scores = None if float_scores is None else float_scores.mT
        if labels is not None and labels.shape != (len(scores), *scores.shape[2:]):
            raise ValueError(f"labels of the shape {[*labels.shape]} do not fit scores of the shape {[*scores.shape]}")
        return recipe.recipe_loss(scores, labels, float_scores, self._distillation)

    def on_values(self, forward: Forward, inputs: Any, labels: Tensor | None) -> Tensor:
        """Returns the squared distance from the float model's outputs, as a share of their size."""
        assert self._teacher is not None
        feed = Feed(inputs, forward)
        with torch.no_grad():
            wanted = _float_tensors(feed(self._teacher))
        pairs = zip(_float_tensors(feed(self._model)), wanted, strict=True)
        errors = [F.mse_loss(output, theirs) / theirs.square().mean().clamp(min=1e-30) for output, theirs in pairs]
        return torch.stack(errors).sum()

    def with_penalty(self, loss: Any, *lesson: Any) -> Tensor:
        total = loss(*lesson)
        return total + self._penalty_weight * penalty(self._model) if self._penalty_weight else total


def _float_tensors(output: Any) -> list[Tensor]:
    leaves, _ = tree_flatten(output)
    tensors = [leaf.float() for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not tensors:
        raise TypeError(f"the model must return float tensors, not {structure(output)}; pass forward= to pick them")
    return tensors


def _has_scores(output: Any) -> bool:
    """Returns whether the output can be a score for each of several classes. With three axes, those come last."""
    scores = recipe.logits(output)
    return isinstance(scores, Tensor) and scores.dim() >= 2 and scores.shape[-1 if scores.dim() == 3 else 1] >= 2


def _scores_of(output: Any) -> Tensor:
    if not _has_scores(output):
        raise ValueError(
            f"the model gives {structure(output)}, which is not a score for each class; "
            "pass outputs='values', or a forward= that returns the scores"
        )
    return recipe.logits(output).float()


def _kind_of_outputs(model: nn.Module, batch: Any, forward: Forward | None) -> str:
    """Returns "values" if the batch has float targets or the model gives no scores, and otherwise "scores"."""
    target = batch[1] if isinstance(batch, tuple | list) and len(batch) == 2 else None
    feed = next(each_feed(model, [batch], forward))
    has_float_targets = isinstance(target, Tensor) and target.is_floating_point() and feed.batch is batch[0]
    with evaluating(model), in_float(model):
        return "scores" if _has_scores(feed(model)) and not has_float_targets else "values"


def _labels_of(batch: Any, feed: Feed) -> Tensor | None:
    """Returns the class numbers of an (input, label) pair, unless the model takes them as an input."""
    if not isinstance(batch, tuple | list) or len(batch) != 2 or not isinstance(batch[1], Tensor):
        return None
    return None if batch[1].is_floating_point() or feed.batch is batch else batch[1].long()


def _lessons(model: nn.Module, batches: Iterable[Any], forward: Forward | None) -> Iterator[tuple[Any, ...]]:
    """Yields each batch as the arguments of the loss, on the model's device."""
    device = model_device(model)
    last_batch: list[Any] = []

    def remembered() -> Iterator[Any]:
        for batch in batches:
            last_batch[:] = [batch]
            yield batch

    for feed in each_feed(model, remembered(), forward):
        labels = _labels_of(last_batch[0], feed)
        yield feed.forward, moved_to(feed.batch, device), moved_to(labels, device)


def check_epochs(epochs: int) -> None:
    """Raises a ValueError unless this is a number of epochs."""
    if not isinstance(epochs, int) or epochs < 1:
        raise ValueError(f"epochs must be a positive integer, not {epochs!r}")


def _check_options(epochs: int, distillation: float, schedule: str, outputs: str | None) -> None:
    check_epochs(epochs)
    if not 0 <= distillation <= 1:
        raise ValueError(f"distillation is a share of the loss, not {distillation}")
    if schedule not in SCHEDULES:
        raise ValueError(f"unknown schedule {schedule!r}; choose from {', '.join(SCHEDULES)}")
    if outputs not in (None, "scores", "values"):
        raise ValueError(f"outputs is 'scores' or 'values', not {outputs!r}")


def repeatable(batches: Iterable[Any]) -> Collection[Any]:
    """Returns batches that have a length and can be read once for each epoch."""
    if isinstance(batches, Tensor | Mapping):
        return [batches]
    try:
        count = len(batches)  # type: ignore[arg-type]
    except TypeError:
        batches = list(batches)
        count = len(batches)
    if not count:
        raise ValueError("retraining saw no data: the batches are empty")
    return list(batches) if isinstance(batches, Iterator) else batches  # type: ignore[return-value]


def frozen_copy(model: nn.Module) -> nn.Module:
    """Returns a copy that multiplies in float, stays in eval mode and is never trained."""
    if any(layer.is_retrained() for layer in approximate_layers(model).values()):
        raise ValueError(
            "the weights have been retrained already, so they are no longer the float model's; pass it as teacher="
        )
    teacher = copy.deepcopy(model).eval().requires_grad_(False)
    for layer in approximate_layers(teacher).values():
        layer.is_bypassed = True
    return teacher


@contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    """Gives the block training mode and gradients. `evaluating` puts every module's own mode back afterwards."""
    with evaluating(model), torch.inference_mode(False), torch.enable_grad():
        model.train()
        try:
            yield
        finally:
            model.zero_grad()
            model.eval()


def retrain(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    epochs: int = 5,
    lr: float = 1e-3,
    range_lr: float = 2e-3,
    table_lr: float | None = None,
    distillation: float = 0.9,
    teacher: nn.Module | None = None,
    schedule: str = "cosine",
    penalty_weight: float = 0.0,
    outputs: str | None = None,
    forward: Forward | None = None,
) -> list[float]:
    """Retrains a converted model for its multipliers, in place, and returns each epoch's mean loss.

    This is the recipe that train.py runs. Layers get the table scheme and learned ranges where those were left open,
    and are calibrated if they need it. Adam then trains the model to give the float model's outputs. On a GPU the steps
    run from a CUDA graph, if the model allows that. If the model ends up worse on the first batches than it began, or
    the loss stops being finite, it is put back as it was after calibration.

    Args:
        batches: as for `calibrate`, like `forward`. A list or a DataLoader is read once in each epoch, and any other
            iterable is first read into a list. The class numbers of (input, label) pairs are used, and are optional.
        lr: the weights' learning rate. Large pretrained models need about a tenth of the default.
        range_lr: the rate of learned ranges. `table_lr` is that of learned tables, as for `param_groups`.
        distillation: the share of the loss that compares with the float model, where there are labels.
        teacher: the float model. By default it is a copy of the model as it is now, which multiplies in float.
        schedule: "cosine", with a short warm-up, "thirds", which halves the rates twice, or "constant".
        penalty_weight: the weight of `amnn.penalty(model)` in the loss.
        outputs: "scores" for a model that scores classes or tokens, or "values" for any other, such as a regression.
            By default it is "values" if the batches have float targets, or if the outputs cannot be scores.
    """
    _check_options(epochs, distillation, schedule, outputs)
    layers = approximate_layers(model).values()
    for name, rate in (("lr", lr), ("range_lr", range_lr), ("table_lr", table_lr)):
        check_not_negative(name, rate)
    batches = repeatable(batches)
    outputs = outputs or _kind_of_outputs(model, next(iter(batches)), forward)
    if outputs == "values" and not distillation:
        raise ValueError("outputs='values' compares with the float model, so distillation must not be 0")
    if teacher is None and distillation:
        teacher = frozen_copy(model)
    objective = _Objective(model, teacher if distillation else None, distillation, penalty_weight)
    loss = objective.on_scores if outputs == "scores" else objective.on_values
    first_lessons = list(islice(_lessons(model, batches, forward), CALIBRATION_BATCHES))
    with evaluating(model), in_float(model):
        loss(*first_lessons[0])  # so that a batch which does not fit is refused before anything changes

    has_changed = recipe.use_recipe_quantization(model)
    if has_changed or not all(layer.is_calibrated() for layer in layers if not layer.may_be_unused):
        calibrate(model, [Feed(inputs, run) for run, inputs, _ in first_lessons])

    def first_loss() -> float:
        with evaluating(model):
            return sum(float(objective.with_penalty(loss, *lesson)) for lesson in first_lessons)

    with evaluating(teacher or model), _training(model):
        start_loss = first_loss()
        start_state = copy.deepcopy(model.state_dict())
        adam = partial(torch.optim.Adam, lr=lr, **recipe.fused_where_possible(model))
        descent = Descent(
            partial(objective.with_penalty, loss),
            recipe.recipe_optimizers(model, adam, range_lr, table_lr),
            schedule=schedule,
            steps=epochs * len(batches),
            execution="graph",
            title="retraining",
        )
        epoch_losses = []
        with descent:
            for epoch in range(1, epochs + 1):
                losses = [_step(descent, lesson) for lesson in _lessons(model, batches, forward)]
                epoch_losses.append(float(torch.stack(losses).mean()))
                descent.show_loss(epoch_losses[-1])
                if not math.isfinite(epoch_losses[-1]):
                    model.load_state_dict(start_state)
                    raise FloatingPointError(f"the loss is {epoch_losses[-1]} in epoch {epoch}; lower the rates")
        if not first_loss() <= start_loss:
            model.load_state_dict(start_state)
            warnings.warn("retraining only harmed the model, so it is as it was; try a lower lr", stacklevel=2)
    return epoch_losses


def _step(descent: Descent, lesson: tuple[Any, ...]) -> Tensor:
    """Takes one step. A model that no graph can hold, such as one that branches on its data, runs eagerly."""
    leaves, _ = tree_flatten(lesson[1:])
    if not all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves):
        descent.run_eagerly()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "amnn.graphed captures nothing")  # batches may well differ in shape
            return descent.step(*lesson)
    except CaptureError:
        descent.run_eagerly()
        return descent.step(*lesson)
