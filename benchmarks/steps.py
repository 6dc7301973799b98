"""Whole SGD steps with every convolution approximate, run by train.py's own `Step`."""

import copy
import gc
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torchvision
from torch import nn

import amnn
from amnn.multipliers import truncated
from amnn.multipliers.base import BaseMultiplier
from amnn.training import models, setup
from amnn.training.step import Step, classification_loss

from . import peer
from .measure import Report, milliseconds, require
from .workloads import full_rank

_SGD = {"_target_": "torch.optim.SGD", "lr": 1e-3, "momentum": 0.9}


def step_times(
    model: nn.Module, shape: Sequence[int], executions: Sequence[str], bf16: bool = False, is_peer: bool = False
) -> dict[str, float]:
    """The time under each execution, and the peak memory of the eager one. `model` is on the CPU and stays there.

    ApproxTorch works in NCHW, and its loss is not checked: with fresh scales it is not finite on MobileNetV2.
    """
    row, order = {}, torch.contiguous_format if is_peer else torch.channels_last
    for execution in executions:
        gc.collect()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        own = copy.deepcopy(model).to("cuda", memory_format=order)  # type: ignore[call-overload]
        images = torch.randn(*shape, device="cuda").contiguous(memory_format=order)
        loss = classification_loss(own, lambda x: x, bf16)
        step = Step(loss, setup.optimizers(own, "optimizer", _SGD), execution, images.device)
        call = partial(step, images, torch.randint(10, (len(images),), device="cuda"))
        row[execution] = milliseconds(call, budget=0.25)
        require(is_peer or call().isfinite(), f"the loss under {execution}")
        if execution == "eager":
            row["peak MB"] = (torch.cuda.max_memory_allocated() - before) / 2**20
        del own, images, loss, step, call
    return row


def approximate(model: nn.Module, multiplier: BaseMultiplier, **options: Any) -> nn.Module:
    return amnn.convert(copy.deepcopy(model), copy.deepcopy(multiplier), kinds=["conv"], **options)


def _peer_steps(report: Report, name: str, model: nn.Module, shape: Sequence[int]) -> None:
    for qtype, multiplier in (("int8", truncated(8, 8, signed=True)), ("uint8", truncated(8, 8))):
        if (other := peer.converted(model, multiplier, qtype)) is not None:
            report.add(f"{name}ApproxTorch {qtype}", step_times(other.cpu(), shape, ["eager"], is_peer=True))


def reference_steps(report: Report, options: Namespace) -> None:
    """A CIFAR ResNet-18 at batch 128."""
    model, shape, both = models.resnet18(3, 10), (128, 3, 32, 32), ["eager", "graph"]
    low_rank, compiled = approximate(model, truncated(8, 8)), ["compile"] * options.compile
    report.add("float", step_times(model, shape, both + compiled))
    report.add("truncated", step_times(low_rank, shape, both + compiled))
    fused = amnn.fuse(copy.deepcopy(low_rank))
    report.add("truncated, fused", step_times(fused, shape, both))
    report.add("float, fused", step_times(amnn.fuse(copy.deepcopy(model)), shape, both))
    report.add("full rank", step_times(approximate(model, full_rank()), shape, both))
    for gradient in ("slope", "difference"):
        report.add(
            f"truncated, {gradient}", step_times(approximate(model, truncated(8, 8), gradient=gradient), shape, both)
        )
    for bits, columns in ((8, 8), (4, 3)):
        learned = approximate(model, amnn.LearnedMultiplier(truncated(bits, columns)))
        report.add(f"learned {bits}x{bits}", step_times(learned, shape, both))
    report.add("float, bf16", step_times(model, shape, both, bf16=True))
    report.add("truncated, bf16", step_times(low_rank, shape, both, bf16=True))
    report.add("truncated, bf16, fused", step_times(fused, shape, both, bf16=True))
    _peer_steps(report, "", model, shape)


def other_networks(report: Report, options: Namespace) -> None:
    for name, model, shape in (
        ("ResNet-20", models.resnet20(3, 10), (128, 3, 32, 32)),
        ("MobileNetV2", torchvision.models.mobilenet_v2(), (64, 3, 224, 224)),
        ("ResNet-50", torchvision.models.resnet50(), (64, 3, 224, 224)),
    ):
        report.add(f"{name}: float", step_times(model, shape, ["eager", "graph"]))
        for title, multiplier in (("truncated", truncated(8, 8)), ("full rank", full_rank())):
            report.add(f"{name}: {title}", step_times(approximate(model, multiplier), shape, ["eager", "graph"]))
        _peer_steps(report, f"{name}: ", model, shape)


def scaling(report: Report, options: Namespace) -> None:
    """The reference step at ten times the batch."""
    model = models.resnet18(3, 10)
    for name, multiplier in (("truncated", truncated(8, 8)), ("learned 8x8", amnn.LearnedMultiplier(full_rank()))):
        small, large = (
            step_times(approximate(model, multiplier), (n, 3, 32, 32), ["eager", "graph"]) for n in (128, 1280)
        )
        report.add(f"{name}: 1280 over 128", {key: large[key] / small[key] for key in small})
