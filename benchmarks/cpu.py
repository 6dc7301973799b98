"""This module times the CPU kernels beside the float convolution: 64 channels, 32 px, batch 32."""

from argparse import Namespace
from functools import partial

import torch

from amnn.functional import lut_conv2d, table_gradient
from amnn.kernels.backends import backend_for, cpu_backends, forced_backend
from amnn.multipliers import exact, truncated

from .measure import Report, milliseconds, require
from .workloads import Layer, full_rank, indices


def run(report: Report, options: Namespace) -> None:
    layer = Layer(64, 64, 32, 32)
    table = full_rank().table
    x = layer.input("cpu")
    weight = layer.float_conv("cpu").weight.detach()
    (a, b) = indices(x, weight)
    grad = torch.randn_like(x)
    with forced_backend("reference"):
        sums = lut_conv2d(a[:1], b, table, padding=1)
        expected = table_gradient(a[:1], b, grad[:1], table.shape, padding=1)
    for name in reversed(cpu_backends()[1:]):
        for layout, order in (("NCHW", torch.contiguous_format), ("channels-last", torch.channels_last)):
            x, a, grad = (t.contiguous(memory_format=order) for t in (x, a, grad))
            with forced_backend(name):
                require(torch.equal(lut_conv2d(a, b, table, padding=1)[:1], sums), f"{name} sums")
                found = table_gradient(a[:1], b, grad[:1], table.shape, padding=1)
                require((found - expected).norm() < 1e-4 * expected.norm(), f"{name} table gradient")
                base = milliseconds(partial(torch.conv2d, x, weight, padding=1), budget=0.5)
                forward = milliseconds(partial(lut_conv2d, a, b, table, padding=1), budget=0.5)
                gradient = milliseconds(partial(table_gradient, a, b, grad, table.shape, padding=1), budget=0.5)
            times = {"float": base, "lut_conv2d": forward, "table_gradient": gradient}
            report.add(
                f"{name}, {layout}", {**times, "forward/float": forward / base, "gradient/float": gradient / base}
            )
    for name, multiplier in (("truncated(8, 8)", truncated()), ("exact 7-bit", exact(7))):
        if backend_for(x.device).machine.int8_products:
            operands = a >> (8 - multiplier.bits[0]), b >> (8 - multiplier.bits[1]), multiplier
            calls = {
                kernel: partial(lut_conv2d, *operands, padding=1, kernel=kernel) for kernel in ("slab", "factored")
            }
            require(torch.equal(calls["slab"](), calls["factored"]()), name)
            report.add(name, {kernel: milliseconds(call, budget=0.5) for kernel, call in calls.items()})
