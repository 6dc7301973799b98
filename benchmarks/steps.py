"""This module times whole SGD steps, as train.py runs them and in a user's own loop."""

import copy
import gc
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torchvision
from torch import nn

import amnn
from amnn.methods.retraining.descent import Descent
from amnn.multipliers import exact, l_mul, truncated
from amnn.multipliers.base import BaseMultiplier
from amnn.nn.approximate import ApproximateLayer
from amnn.training import models, setup
from amnn.training.losses import classification_loss

from . import peer
from .measure import Report, milliseconds, require, times_in_turns
from .workloads import full_rank

_SGD = {"_target_": "torch.optim.SGD", "lr": 1e-3, "momentum": 0.9}
_LOOPS = "loop", "graphed loop", "graph"
_CHECKED_STEPS = 5  # the last ones are replayed


def _check_forward(model: nn.Module, image: torch.Tensor) -> None:
    """Checks that the kernels give the bits of the plain reference, through the whole model."""
    layers = [module for module in model.modules() if isinstance(module, ApproximateLayer)]
    with torch.no_grad():
        found = model.eval()(image)
        for layer in layers:
            layer.kernel = "reference"
        require(found.isfinite().all() and torch.equal(found, model(image)), "the model's output")


def _own_loop(model: nn.Module, bf16: bool, graphed: bool) -> Callable[..., torch.Tensor]:
    """Returns a step as a user writes it, with public names alone."""
    optimizer = torch.optim.SGD(amnn.param_groups(model, 1e-3), momentum=0.9)

    def gradients(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        return loss.detach()

    run = amnn.graphed(gradients) if graphed else gradients

    def step(*batch: torch.Tensor) -> torch.Tensor:
        loss = run(*batch)
        optimizer.step()
        return loss

    return step


def step_times(
    model: nn.Module, shape: Sequence[int], executions: Sequence[str], bf16: bool = False, is_peer: bool = False
) -> dict[str, float]:
    """Returns the time under each execution, and the peak memory of the eager one.

    `model` is on the CPU and stays there.

    An execution is one of train.py's, or a user's "loop" or "graphed loop". The first one's output must equal the
    reference's, and the first losses of the others must follow its own. ApproxTorch works in NCHW and is not checked:
    with fresh scales its loss is not finite on MobileNetV2.
    """
    row = {}
    order = torch.contiguous_format if is_peer else torch.channels_last
    expected = None
    for execution in executions:
        gc.collect()
        torch.manual_seed(0)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        own = copy.deepcopy(model).to("cuda", memory_format=order)  # type: ignore[call-overload]
        images = torch.randn(*shape, device="cuda").contiguous(memory_format=order)
        if execution.endswith("loop"):
            step = _own_loop(own, bf16, graphed=execution != "loop")
        else:
            loss = classification_loss(own, lambda x: x, bf16)
            step = Descent(loss, setup.optimizers(own, "optimizer", _SGD), execution=execution).step
        call = partial(step, images, torch.randint(10, (len(images),), device="cuda"))
        losses = torch.stack([call() for _ in range(_CHECKED_STEPS)])
        row[execution] = milliseconds(call, budget=0.25)
        if execution == "eager":
            row["peak MB"] = (torch.cuda.max_memory_allocated() - before) / 2**20
        if expected is None and not is_peer:
            expected = losses
            _check_forward(own, images[:1])
        require(expected is None or torch.allclose(losses, expected, rtol=0.05), f"the losses under {execution}")
        del own, images, step, call
    return row


def plain_loop_times(
    float_model: nn.Module, model: nn.Module, shape: Sequence[int], bf16: bool = False
) -> dict[str, float]:
    """Returns the times of two models' plain loops, which the host bounds, and their ratio."""
    images = torch.randn(*shape, device="cuda").contiguous(memory_format=torch.channels_last)
    labels = torch.randint(10, (len(images),), device="cuda")
    calls = []
    for original in (float_model, model):
        copied = copy.deepcopy(original).to("cuda", memory_format=torch.channels_last)  # type: ignore[call-overload]
        calls.append(partial(_own_loop(copied, bf16, graphed=False), images, labels))
    return times_in_turns(*calls)


def approximate(model: nn.Module, multiplier: BaseMultiplier, **options: Any) -> nn.Module:
    return amnn.convert(copy.deepcopy(model), copy.deepcopy(multiplier), kinds=["conv"], **options)


def _peer_steps(report: Report, name: str, model: nn.Module, shape: Sequence[int]) -> None:
    for qtype, multiplier in (("int8", truncated(8, 8, signed=True)), ("uint8", truncated(8, 8))):
        other = peer.converted(model, multiplier, qtype)
        if other is not None:
            report.add(f"{name}ApproxTorch {qtype}", step_times(other.cpu(), shape, ["eager"], is_peer=True))


def reference_steps(report: Report, options: Namespace) -> None:
    """Times a CIFAR ResNet-18 at batch 128."""
    model = models.resnet18(3, 10)
    shape = (128, 3, 32, 32)
    both = ["eager", "graph"]
    low_rank = approximate(model, truncated(8, 8))
    compiled = ["compile"] * options.compile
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


def format_steps(report: Report, options: Namespace) -> None:
    """Times the reference step with operands that have `numbers`."""
    model = models.resnet18(3, 10)
    shape = (128, 3, 32, 32)
    report.add("float", step_times(model, shape, ["graph"]))
    noise = torch.Generator().manual_seed(0)
    any_table = amnn.Multiplier.from_function(
        lambda x, w: x * w * (1 + torch.randint(8, x.shape, generator=noise) / 64), numbers="float8_e4m3fn"
    )
    for name, multiplier in (("FP4", exact(numbers="float4_e2m1fn")), ("FP8 L-Mul", l_mul()), ("any FP8", any_table)):
        report.add(name, step_times(approximate(model, multiplier), shape, ["graph"]))


def own_loops(report: Report, options: Namespace) -> None:
    """Times a plain loop beside float's, and beside its own time in a graph."""
    small = models.resnet18(3, 10)
    best = amnn.QuantConfig(scheme=(None, "table"), ranges="learned")
    report.add("float", step_times(small, (128, 3, 32, 32), _LOOPS))
    for name, converted in (
        ("truncated", approximate(small, truncated(8, 8))),
        ("truncated, table scheme, learned ranges", approximate(small, truncated(8, 8), quant=best)),
        ("full rank", approximate(small, full_rank())),
        ("learned 4x4", approximate(small, amnn.LearnedMultiplier(truncated(4, 3)))),
        ("learned 8x8", approximate(small, amnn.LearnedMultiplier(truncated(8, 8)))),
        ("LearnedCircuit(8)", approximate(small, amnn.LearnedCircuit(8, budget=1500))),
    ):
        report.add(name, step_times(converted, (128, 3, 32, 32), _LOOPS))
        if name.startswith("truncated"):
            report.add(f"{name}, in turns", plain_loop_times(small, converted, (128, 3, 32, 32)))


def large_loops(report: Report, options: Namespace) -> None:
    """Times the same loops for three larger networks, at batch 64 in bf16."""
    for name, make in (
        ("MobileNetV2", torchvision.models.mobilenet_v2),
        ("ResNet-50", torchvision.models.resnet50),
        ("ViT-B/16", torchvision.models.vit_b_16),
    ):
        model = make()
        report.add(f"{name}, bf16: float", step_times(model, (64, 3, 224, 224), _LOOPS, bf16=True))
        converted = amnn.convert(copy.deepcopy(model), truncated(8, 8))
        report.add(f"{name}, bf16: truncated", step_times(converted, (64, 3, 224, 224), _LOOPS, bf16=True))
        report.add(f"{name}, bf16: in turns", plain_loop_times(model, converted, (64, 3, 224, 224), bf16=True))


def transformer_steps(report: Report, options: Namespace) -> None:
    """Times ViT-B/16 at batch 64 in bf16, with and without attention's own products, under both kinds of ranges."""
    model = torchvision.models.vit_b_16()
    shape = (64, 3, 224, 224)
    report.add("float", step_times(model, shape, ["graph"], bf16=True))
    for title, kinds in (("linear layers", ["conv", "linear"]), ("with attention", ["conv", "linear", "attention"])):
        for ranges in ("moving", "token"):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "attention's own two products stay exact")
                converted = amnn.convert(
                    copy.deepcopy(model), truncated(8, 8), kinds=kinds, quant=amnn.QuantConfig(ranges=ranges)
                )
            report.add(f"{title}, {ranges} ranges", step_times(converted, shape, ["graph"], bf16=True))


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
    """Times the reference step at ten times the batch."""
    model = models.resnet18(3, 10)
    for name, multiplier in (("truncated", truncated(8, 8)), ("learned 8x8", amnn.LearnedMultiplier(full_rank()))):
        small, large = (
            step_times(approximate(model, multiplier), (n, 3, 32, 32), ["eager", "graph"]) for n in (128, 1280)
        )
        report.add(f"{name}: 1280 over 128", {key: large[key] / small[key] for key in small})
