"""This module times the norm and padding kernels beside eager torch, `torch.compile` and a plain copy."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import amnn

from .measure import Report, graph_milliseconds, milliseconds, require


class Case(NamedTuple):
    kind: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    channels_last: bool = False

    def __str__(self) -> str:
        layout = " NHWC" if self.channels_last else ""
        return f"{self.kind} {'x'.join(map(str, self.shape))} {str(self.dtype).removeprefix('torch.')}{layout}"


def cases() -> Iterator[Case]:
    """Tensors of 512 MB, far past the L2 cache."""
    for dtype, batch in ((torch.float32, 128), (torch.bfloat16, 256)):
        yield Case("RMSNorm", dtype, (batch * 256, 4096))
        for kind in ("pad", "GroupNorm+SiLU", "BatchNorm+add+ReLU"):
            yield from (Case(kind, dtype, (batch, 256, 64, 64), last) for last in (False, True))


def _functions(case: Case) -> tuple[Callable[..., Tensor], Callable[..., Tensor], list[Tensor]]:
    """Returns amnn's function and torch's, which share these parameters."""
    own: Any
    if case.kind == "pad":
        return amnn.nn.ReflectionPad2d((1, 1, 2, 0)), lambda x: F.pad(x, (1, 1, 2, 0), "reflect"), []
    if case.kind == "RMSNorm":
        own = amnn.nn.RMSNorm(case.shape[-1], 1e-5, device="cuda", dtype=case.dtype)
        return own, partial(nn.RMSNorm.forward, own), [*own.parameters()]
    if case.kind == "GroupNorm+SiLU":
        own = amnn.nn.GroupNorm(32, case.shape[1], activation="silu", device="cuda", dtype=case.dtype)
        return own, lambda x: F.silu(nn.GroupNorm.forward(own, x)), [*own.parameters()]
    own = amnn.nn.BatchNorm2d(case.shape[1], activation="relu", device="cuda")
    return (
        lambda x, r: own(x, residual=r),
        lambda x, r: nn.BatchNorm2d.forward(own, x).add_(r).relu_(),
        [*own.parameters()],
    )


def measure(case: Case, compiled: bool) -> Iterator[tuple[str, dict[str, float]]]:
    """Returns device time, from a CUDA graph, and then the time as called, which includes the host.

    A graph replays a copy more slowly than a call runs it, so "copy called" is the one to compare with.
    """
    own, eager, parameters = _functions(case)
    order = torch.channels_last if case.channels_last else torch.contiguous_format
    count = 2 if "add" in case.kind else 1
    inputs = [
        torch.randn(case.shape, device="cuda", dtype=case.dtype).to(memory_format=order).requires_grad_()
        for _ in range(count)
    ]
    grad = torch.randn_like(own(*inputs).detach())
    torch._dynamo.reset()
    versions = {"amnn": own, "eager": eager, **({"compile": torch.compile(eager, dynamic=False)} if compiled else {})}

    def both_passes(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        out = function(*inputs)
        return out.detach(), *torch.autograd.grad(out, [*inputs, *parameters], grad)

    for found, expected in zip(both_passes(own), both_passes(eager), strict=True):
        require((found - expected).float().norm() < 0.05 * expected.float().norm(), str(case))
    copy = partial(torch.empty_like(inputs[0]).copy_, inputs[0].detach())
    for title, calls in (
        ("forward", {"copy": copy, **{name: partial(f, *inputs) for name, f in versions.items()}}),
        ("both passes", {name: partial(both_passes, f) for name, f in versions.items()}),
    ):
        row = {name: graph_milliseconds(*[call] * 4) for name, call in calls.items()}
        yield (
            title,
            row | {f"{name} called": milliseconds(call, budget=0.1) for name, call in calls.items()},
        )


def _report(report: Report, chosen: Iterable[Case], compiled: bool) -> None:
    for case in chosen:
        for title, row in measure(case, compiled):
            report.add(f"{case}, {title}", row)


def run(report: Report, options: Namespace) -> None:
    _report(report, cases(), options.compile)


def run_small(report: Report, options: Namespace) -> None:
    """Tensors that stay in the L2 cache, where the host decides the time of a call."""
    kinds = "RMSNorm", "pad", "GroupNorm+SiLU", "BatchNorm+add+ReLU"
    _report(report, (Case(kind, torch.float32, (32, 64, 32, 32)) for kind in kinds), options.compile)
