"""This module times layers that run a netlist or have `numbers`, on the CPU and on a GPU."""

import copy
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

import amnn
from amnn.adders import lower_part_or, wrapping
from amnn.kernels.backends import cpu_backends, forced_backend
from amnn.multipliers import exact, l_mul, truncated

from .measure import Report, graph_milliseconds, milliseconds, peak_megabytes, require
from .workloads import Layer, full_rank

_REFERENCE_LAYER = Layer(128, 128, 16)
_CPU_BATCH = 4


def _circuits() -> Iterator[tuple[str, dict[str, Any]]]:
    yield (
        "8x8 less 6 columns, 28 bits with 9 ORs",
        {"multiplier": truncated(8, 6), "adder": lower_part_or(28, 9, False)},
    )
    yield "a bare 8x8 table, the same adder", {"multiplier": full_rank(), "adder": lower_part_or(28, 9, False)}
    yield (
        "16x16 less 12 columns, 44 bits with 16 ORs",
        {"multiplier": truncated(16, 12), "adder": lower_part_or(44, 16, False)},
    )
    yield "16x16, 44 bits", {"multiplier": exact(16), "adder": wrapping(44)}
    yield "16x16 less 12 columns, exact sums", {"multiplier": truncated(16, 12)}
    yield "bfloat16 L-Mul, float32 sums", {"multiplier": l_mul("bfloat16")}


def _formats() -> Iterator[tuple[str, dict[str, Any]]]:
    yield "int8", {"multiplier": exact(8, signed=True)}
    for block in (None, 32):
        quant = amnn.QuantConfig(block=block)
        prefix = "MX" if block else ""
        yield f"{prefix}FP4", {"multiplier": exact(numbers="float4_e2m1fn"), "quant": quant}
        yield f"{prefix}FP8", {"multiplier": exact(numbers="float8_e4m3fn"), "quant": quant}
        yield f"{prefix}FP8 L-Mul", {"multiplier": l_mul(), "quant": quant}


def _checked_layer(layer: Layer, device: str, options: dict[str, Any]) -> tuple[Any, torch.Tensor]:
    """Returns the converted layer and its input, once a corner of its output has equalled the reference's."""
    conv: Any = amnn.convert(layer.float_conv(device), **copy.deepcopy(options))
    conv = conv.to(memory_format=torch.channels_last)
    x = layer.input(device).contiguous(memory_format=torch.channels_last)
    found = conv(x)[:1, :, :2, :2]
    conv.eval().kernel = "reference"
    require(torch.equal(found, conv(x[:1, :, :3, :3])[:, :, :2, :2]), "the layer's output")
    conv.train().kernel = "auto"
    return conv, x


def _first_call_seconds(device: str, options: dict[str, Any]) -> float:
    """Returns the time of a first call whose kernel is in no cache, with amnn's own kernels built already."""
    amnn.AMLinear(8, 4, device=device, multiplier=exact())(torch.rand(4, 8, device=device))
    layer = amnn.AMLinear(8, 4, device=device, **copy.deepcopy(options))
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict("os.environ", AMNN_CACHE_DIR=folder):
        start = time.perf_counter()
        layer(torch.rand(4, 8, device=device))
        return time.perf_counter() - start


@torch.no_grad()
def on_one_core(report: Report, options: Namespace) -> None:
    """Times a whole forward pass of a reference layer, at a small batch and at ten times that."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for name in cpu_backends()[:1:-1]:
        with forced_backend(name):
            for title, parts in (*_circuits(), *_formats()):
                row: dict[str, Any] = {"first call, s": _first_call_seconds("cpu", parts)}
                times = []
                for batch in (_CPU_BATCH, 10 * _CPU_BATCH):
                    conv, x = _checked_layer(_REFERENCE_LAYER._replace(batch=batch), "cpu", parts)
                    times.append(milliseconds(partial(conv, x)))
                products = x[:, 0].numel() * conv.weight.numel()
                row |= {"kernel": conv.kernel_for(x), "1e9 products a second": products / times[1] / 1e6}
                report.add(f"{name}: {title}", {**row, "ten times the batch": times[1] / times[0]})
    torch.set_num_threads(threads)


def _time_and_memory(call: Callable[[], Any]) -> tuple[float, float]:
    peak = peak_megabytes(call)
    return graph_milliseconds(call), peak


@torch.no_grad()
def on_gpu(report: Report, options: Namespace) -> None:
    """Times a whole forward pass of a reference layer in a graph, and again at ten times its batch."""
    for title, parts in (*_circuits(), *_formats()):
        row: dict[str, Any] = {"first call, s": _first_call_seconds("cuda", parts)}
        figures = []
        for batch in (_REFERENCE_LAYER.batch, 10 * _REFERENCE_LAYER.batch):
            conv, x = _checked_layer(_REFERENCE_LAYER._replace(batch=batch), "cuda", parts)
            figures.append(_time_and_memory(partial(conv, x)))
        (small_time, small_memory), (large_time, large_memory) = figures
        row |= {"kernel": conv.kernel_for(x), "graph": small_time, "peak MB": small_memory}
        report.add(title, {**row, "ten times: time": large_time / small_time, "memory": large_memory / small_memory})
