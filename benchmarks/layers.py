"""This module times whole-layer forward passes in training mode, and the table gradient, on a GPU."""

import copy
from argparse import Namespace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import amnn
from amnn.cli.plots import Point, scatter
from amnn.functional import lut_conv2d, table_gradient

from . import peer
from .measure import Report, geometric_means, graph_milliseconds, milliseconds, require
from .workloads import OTHER_LAYERS, REFERENCE_LAYERS, Layer, full_rank, indices

_ROTATED_BYTES = 100e6  # inputs are taken in turn, so that they do not stay in the L2 cache


@cache
def _operands(layer: Layer) -> tuple[nn.Conv2d, list[Tensor]]:
    count = min(16, 1 + int(_ROTATED_BYTES / layer.input().nbytes))
    return layer.float_conv(), [layer.input().contiguous(memory_format=torch.channels_last) for _ in range(count)]


def _forward(layer: Layer, multiplier: amnn.Multiplier) -> dict[str, Any]:
    plain, inputs = _operands(layer)
    quant = amnn.QuantConfig(granularity=layer.granularity)
    conv: Any = amnn.convert(copy.deepcopy(plain).to(memory_format=torch.channels_last), multiplier, quant=quant)
    found = conv(inputs[0])[-1:]
    conv.eval().kernel = "reference"
    require(torch.equal(found, conv(inputs[0][-1:])), f"{layer}")
    conv.train().kernel = "auto"
    calls = [partial(conv, x) for x in inputs]
    row = {"kernel": conv.kernel_for(inputs[0]), "eager": milliseconds(*calls), "graph": graph_milliseconds(*calls)}
    other = peer.converted(plain, multiplier)
    if other is not None:
        row["ApproxTorch"] = milliseconds(partial(other, inputs[0].contiguous()), budget=0.02)
        row["speed-up"] = row["ApproxTorch"] / row["eager"]
    return row


def _gradient(layer: Layer, side: int) -> dict[str, Any]:
    plain, inputs = _operands(layer)
    (x, w) = indices(inputs[0], plain.weight.detach())
    grad = torch.randn_like(plain(inputs[0]))
    x = x // (256 // side)
    w = w // (256 // side)
    sliding: Any = {"stride": layer.stride, "padding": layer.kernel // 2, "groups": layer.groups}
    gradient = partial(table_gradient, x, w, grad, (side, side), **sliding)
    # The sums are linear in the table, so <gradient, T> = <grad, sums(T)> for any T.
    table = torch.randint(-100, 100, (side, side), device="cuda")
    found = gradient().double() * table
    terms = grad.double() * lut_conv2d(x, w, table, **sliding)
    require((found.sum() - terms.sum()).abs() < 1e-4 * terms.norm(), f"table gradient of {layer}")
    return {"eager": milliseconds(gradient)}


def _float(layer: Layer) -> dict[str, Any]:
    plain, inputs = _operands(layer)
    calls = [partial(copy.deepcopy(plain).to(memory_format=torch.channels_last), x) for x in inputs]
    return {"eager": milliseconds(*calls), "graph": graph_milliseconds(*calls)}


def _compare(report: Report, layers: dict[str, Layer], mean: bool) -> None:
    for title, measure in (
        ("float", _float),
        ("truncated", partial(_forward, multiplier=amnn.multipliers.truncated(8, 8))),
        ("full rank", partial(_forward, multiplier=full_rank())),
        ("table gradient, 4x4", partial(_gradient, side=16)),
        ("table gradient, 8x8", partial(_gradient, side=256)),
    ):
        rows = []
        for name, layer in layers.items():
            rows.append(measure(layer))
            report.add(f"{title}: {name}", rows[-1])
        if mean:
            report.add(f"{title}: geometric mean", geometric_means(rows))
    _operands.cache_clear()


def reference_layers(report: Report, options: Namespace) -> None:
    _compare(report, REFERENCE_LAYERS, mean=True)


def other_shapes(report: Report, options: Namespace) -> None:
    _compare(report, OTHER_LAYERS, mean=False)


def _check_kernels(name: str, multiplier: amnn.Multiplier) -> None:
    x, w = (torch.randint(256, shape, dtype=torch.uint8, device="cuda") for shape in ((4, 128, 9, 9), (128, 128, 3, 3)))
    expected = lut_conv2d(x, w, multiplier, kernel="reference")
    for kernel in ("slab", "direct", "factored")[: 3 if multiplier.factor_layout.planes else 2]:
        require(torch.equal(lut_conv2d(x, w, multiplier, kernel=kernel), expected), f"{name} on the {kernel} kernel")


def plot_against_rank(rows: list[dict[str, Any]], path: Path) -> None:
    series: dict[str, list[Point]] = {}
    for row in rows:
        if "rank" in row:
            kind = f"{row['kernel']} kernel"
            series.setdefault(kind, []).append(Point("", row["rank"], row["graph"]))
    scatter(series, path, xlabel="rank of the table", ylabel="forward pass in a CUDA graph, ms", xscale="log")


def real_tables(report: Report, options: Namespace) -> None:
    """Times real tables.

    Each row is a geometric mean over the reference layers. Exact and all-zero tables are only checked.
    """
    rows = []
    tables = np.load(options.tables)
    for name, table in tables.items():
        multiplier = amnn.Multiplier(table, signed=bool(table.min() < 0))
        _check_kernels(name, multiplier)
        metrics = multiplier.metrics()
        if metrics.wce and metrics.rank:
            layers = [_forward(layer, multiplier) for layer in REFERENCE_LAYERS.values()]
            rows.append(geometric_means(layers))
            kernel = " or ".join(sorted({layer["kernel"] for layer in layers}))
            width = multiplier.factor_layout.planes or None
            report.add(name, {"rank": metrics.rank, "width": width, "kernel": kernel, **rows[-1]})
    report.add(f"geometric mean of {len(rows)}", {**geometric_means(rows), "identical on all kernels": len(tables)})
    if options.plot:
        plot_against_rank(report.rows, options.plot)
    _operands.cache_clear()
