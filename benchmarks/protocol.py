"""Retrains many copies of one float model side by side, in a plain loop on amnn's public names.

The recipe is that of `experiment=resnet20_narrow`. On a GPU each copy has a stream of its own, since one small network
does not fill the device, and copies with the same seed share their batches and their teacher's outputs.
"""

import argparse
import copy
import statistics
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import amnn
from amnn.multipliers.families import finer
from amnn.training.checkpoints import load_weights
from amnn.training.data import Data, in_order, shuffled
from amnn.training.datasets import from_npz
from amnn.training.loop import accuracy, rate_factor
from amnn.training.models import resnet20

BATCH, TEMPERATURE, DISTILLATION = 128, 4.0, 0.9


class Recipe(NamedTuple):
    ends: tuple[str, ...] = ("conv1", "linear")  # the stem and the classifier, which stay on exact 8-bit
    epochs: int = 10
    lr: float = 2e-3


class Contender(NamedTuple):
    multiplier: Any
    seed: int = 0
    table_lr: float | None = None
    options: Mapping[str, Any] = {}  # for `amnn.convert`


class Result(NamedTuple):
    model: nn.Module
    test: float
    divergence: float  # from the float model's outputs, on the validation images


def _softened(scores: Tensor) -> Tensor:
    return (scores / TEMPERATURE).log_softmax(1)


class _Student:
    def __init__(self, teacher: nn.Module, data: Data, contender: Contender, recipe: Recipe) -> None:
        quant, device = amnn.QuantConfig(scheme=(None, "table"), ranges="learned"), data.mean.device
        overrides = {**dict.fromkeys(recipe.ends, amnn.multipliers.exact()), **contender.options.get("overrides", {})}
        options: dict[str, Any] = {"quant": quant, **contender.options, "overrides": overrides}
        self.model = amnn.convert(copy.deepcopy(teacher), copy.deepcopy(contender.multiplier), **options).train()
        order = shuffled(data.train, BATCH, contender.seed)[:8]
        amnn.calibrate(self.model, (data.normalized(x) for x, _ in data.train.batches(order)))
        groups = amnn.param_groups(self.model, recipe.lr, table_lr=contender.table_lr)
        self.rates, on_gpu = [group["lr"] for group in groups], device.type == "cuda"
        for number, group in enumerate(groups):
            group.update(lr=torch.zeros((), device=device), eps=1e-15 if number else 1e-8)
        self.optimizer = torch.optim.Adam(groups, fused=True, capturable=on_gpu)
        self.stream, self.step = torch.cuda.Stream() if on_gpu else None, amnn.graphed(self._step)

    def _step(self, images: Tensor, labels: Tensor, wanted: Tensor, factor: Tensor) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            torch.mul(factor, rate, out=group["lr"])
        self.optimizer.zero_grad()
        scores = self.model(images)
        distance = F.kl_div(_softened(scores), wanted, reduction="batchmean", log_target=True)
        ((1 - DISTILLATION) * F.cross_entropy(scores, labels) + DISTILLATION * TEMPERATURE**2 * distance).backward()
        self.optimizer.step()

    def on_its_stream(self) -> AbstractContextManager[Any]:
        if self.stream is None:
            return nullcontext()
        self.stream.wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(self.stream)


@torch.no_grad()
def _divergence(model: nn.Module, teacher: nn.Module, data: Data) -> float:
    inputs = [data.normalized(x) for x, _ in data.validation.batches(in_order(data.validation, 250))]
    found, wanted = (_softened(torch.cat([own.eval()(x) for x in inputs])) for own in (model, teacher))
    return F.kl_div(found, wanted, reduction="batchmean", log_target=True).item()


def retrain(teacher: nn.Module, data: Data, contenders: Mapping[Any, Contender], recipe: Recipe) -> dict[Any, Result]:
    students = {name: _Student(teacher.eval(), data, contender, recipe) for name, contender in contenders.items()}
    seeds, epoch_steps = sorted({c.seed for c in contenders.values()}), len(shuffled(data.train, BATCH, 0))
    steps = recipe.epochs * epoch_steps
    factors = torch.tensor([rate_factor("cosine", step, steps) for step in range(steps)], device=data.mean.device)

    @amnn.graphed
    @torch.no_grad()
    def lesson(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (inputs := data.normalized(images)), labels, _softened(teacher(inputs))

    for epoch in range(recipe.epochs):
        draws = [hash((seed, epoch)) for seed in seeds]
        sources = [data.train.batches(shuffled(data.train, BATCH, draw), draw + 1) for draw in draws]
        for step, batches in enumerate(zip(*sources, strict=True), epoch * epoch_steps):
            lessons = {seed: lesson(*batch) for seed, batch in zip(seeds, batches, strict=True)}
            for name, student in students.items():
                with student.on_its_stream():
                    student.step(*lessons[contenders[name].seed], factors[step])
                    for tensor in lessons[contenders[name].seed] if student.stream else ():
                        tensor.record_stream(torch.cuda.current_stream())
        print(f"epoch {epoch + 1} of {recipe.epochs}", flush=True)
    if data.mean.is_cuda:
        torch.cuda.synchronize()
    return {
        name: Result(s.model, accuracy(s.model, data, data.test, 500), _divergence(s.model, teacher, data))
        for name, s in students.items()
    }


def _multiplier(name: str, table_bits: int = 8) -> Any:
    kind, _, bits = name.partition(":")
    if kind not in ("exact", "inverting", "learned"):
        return amnn.Multiplier.load(name)
    widths: Any = tuple(map(int, bits.split("x")))
    fixed = (amnn.multipliers.inverting if kind == "inverting" else amnn.multipliers.exact)(widths)
    return amnn.LearnedMultiplier(finer(fixed, max(table_bits - fixed.output_bits, 0))) if kind == "learned" else fixed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.protocol", description=__doc__)
    parser.add_argument("data", help="CIFAR-10 as an .npz")
    parser.add_argument("weights", type=Path, help="of the float ResNet-20")
    parser.add_argument("multipliers", nargs="+", help="files, or names such as exact:3x3, inverting:4x2, learned:2x2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=Recipe().epochs)
    parser.add_argument("--table-bits", type=int, default=8, help="the least output bits of a learned table")
    parser.add_argument("--table-lr", type=float)
    options, device = parser.parse_args(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    data = from_npz(options.data, device=device, validation=0.02, shift=4, flip=True)
    teacher = resnet20(3, data.classes)
    load_weights(teacher, options.weights)
    seeds = range(options.seeds)
    contenders = {
        (name, seed): Contender(_multiplier(name, options.table_bits), seed, options.table_lr)
        for name in options.multipliers
        for seed in seeds
    }
    results = retrain(teacher.to(device).to(memory_format=data.layout), data, contenders, Recipe(epochs=options.epochs))
    for name in options.multipliers:
        scores = [results[name, seed].test for seed in seeds]
        divergence = statistics.mean(results[name, seed].divergence for seed in seeds)
        print(
            f"{name}: {statistics.mean(scores):.2f}% from {[round(s, 2) for s in scores]}, divergence {divergence:.4f}"
        )


if __name__ == "__main__":
    main()
