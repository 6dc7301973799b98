"""The operators `torch.ops.amnn.*`: their schemas, their outputs and the call to a backend.

Each function here allocates its outputs and fills them unless it runs as the operator's fake. Callers have checked
shapes and devices; the records of `formats` and `geometry` cross the schema as lists of integers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import reference
from .backends import backend_for
from .choice import choose_kernel, work_of
from .factorization import one_hot_layout
from .formats import CodeFormat, Epilogue, Plan, TableFormat, grid_shape
from .geometry import Geometry, Padding, is_channels_last, memory_format

# `torch.library.custom_op` would cost several times as much per call, and a layer makes up to eight calls.
_library = torch.library.Library("amnn", "FRAGMENT")


def operator(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function whose first argument says whether tensors hold data."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__
        _library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
        _library.impl(name, partial(function, True), "CompositeExplicitAutograd")
        torch.library.register_fake(f"amnn::{name}", lambda *arguments: function(False, *arguments), lib=_library)
        return getattr(torch.ops.amnn, name).default

    return register


def dense(x: Tensor) -> Tensor:
    """`x` as NCHW or NHWC without gaps, in a float type that kernels read."""
    x = x.float() if x.dtype == torch.float64 else x
    return x.contiguous(memory_format=memory_format(is_channels_last(x)))


def _flat(x: Tensor) -> Tensor:
    """The values of a dense tensor in the order of their memory."""
    return x.as_strided((x.numel(),), (1,))


@operator("(Tensor x, Tensor(a!) bounds, Tensor shrink, float momentum, bool holds_zero) -> Tensor")
def track_range(real: bool, x: Tensor, bounds: Tensor, shrink: Tensor, momentum: float, holds_zero: bool) -> Tensor:
    """Moves the range `bounds`. Returns it, followed by the extremes of `x`."""
    seen = bounds.new_empty(4)
    if real:
        backend_for(x.device).track_range(_flat(dense(x)), bounds, shrink, momentum, holds_zero, seen)
    return seen


@operator("(Tensor x, Tensor? bounds, str granularity, int[] codes, int[] padding) -> (Tensor, Tensor, Tensor)")
def quantize(
    real: bool, x: Tensor, bounds: Tensor | None, granularity: str, codes: Sequence[int], padding: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Padded NHWC indices, the bits of clipped values, and the grids: of the first two `bounds`, or else of `x`."""
    (batch, channels, height, width), pad = x.shape, Padding(*padding)
    index = x.new_empty((batch, *pad.padded(height, width), channels), dtype=torch.uint8)
    clipped = index.new_empty((batch, height, width, (channels + 7) // 8))
    grids = x.new_empty(grid_shape(x.shape, granularity), dtype=torch.float32)
    if real:
        backend, form, x = backend_for(x.device), CodeFormat(*codes), dense(x)
        values = _flat(x.contiguous() if granularity == "kernel" else x) if bounds is None else bounds[:2].contiguous()
        backend.fit_grids(values, form, grids)
        if batch:
            backend.quantize(x, pad, form, grids, index, clipped)
    return index, clipped, grids


@operator("(Tensor index, Tensor grids, int[] crop, ScalarType dtype, bool channels_last, Tensor? remap) -> Tensor")
def dequantize(
    real: bool,
    index: Tensor,
    grids: Tensor,
    crop: Sequence[int],
    dtype: torch.dtype,
    channels_last: bool,
    remap: Tensor | None,
) -> Tensor:
    """The values of NHWC indices, less a border, with the shape NCHW. `remap` replaces each index first."""
    (batch, height, width, channels), pad = index.shape, Padding(*crop)
    shape = batch, channels, height - pad.top - pad.bottom, width - pad.left - pad.right
    out = torch.empty(shape, dtype=dtype, device=index.device, memory_format=memory_format(channels_last))
    if real and batch:
        remap = None if remap is None else torch.nn.functional.pad(remap.float(), (0, 256 - len(remap)))
        backend_for(index.device).dequantize(index.contiguous(), pad, grids.contiguous(), remap, out)
    return out


@operator("(Tensor(a!) grad, Tensor clipped) -> ()")
def zero_clipped(real: bool, grad: Tensor, clipped: Tensor) -> None:
    if real and grad.numel():
        work = dense(grad)
        backend_for(grad.device).zero_clipped(work, clipped.contiguous())
        if work is not grad:
            grad.copy_(work)


def make_plan(
    device: torch.device,
    x: Sequence[int],
    w: Sequence[int],
    table: Sequence[int],
    geometry: Geometry,
    form: TableFormat,
    per_kernel: bool,
    wanted: Plan,
) -> Plan:
    """How to run a convolution of these shapes. Planned factors do not know which row `skip_zeros` replaces."""
    machine, planes = backend_for(device).machine, wanted.planes
    layout = (
        one_hot_layout(tuple(table), form.low, form.high, bool(form.skip_zeros)) if machine.kind == "cuda" else None
    )
    if planes is not None and not form.skip_zeros and (layout is None or sum(wanted.layout[1:]) <= sum(layout[1:])):
        planes, layout = planes.to(device).contiguous(), wanted.layout
    else:
        planes = None
    kernel = choose_kernel(work_of(x, w, geometry), per_kernel, layout, machine, wanted.kernel)
    return Plan(kernel, planes, layout or ())


@operator(
    "(Tensor x, Tensor w, Tensor table, int[] geometry, int[] form, Tensor? x_grid, Tensor? w_grids, Tensor? bias, "
    "Tensor? residual, Tensor? check, ScalarType dtype, bool channels_last, str kernel, Tensor? planes, "
    "int[] layout) -> Tensor"
)
def table_conv(
    real: bool,
    x: Tensor,
    w: Tensor,
    table: Tensor,
    geometry: Sequence[int],
    form: Sequence[int],
    x_grid: Tensor | None,
    w_grids: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    check: Tensor | None,
    dtype: torch.dtype,
    channels_last: bool,
    kernel: str,
    planes: Tensor | None,
    layout: Sequence[int],
) -> Tensor:
    """A layer's output from padded NHWC and OHWI indices; without grids, its integer sums.

    `planes` and `layout` are the table's `Factors`, if it has any.
    """
    sliding, order = Geometry(*geometry), memory_format(channels_last)
    out = torch.empty(sliding.output_shape(x.shape, w.shape), dtype=dtype, device=x.device, memory_format=order)
    if not (real and out.numel()):
        return out
    epilogue = None
    if x_grid is not None and w_grids is not None:
        bias = None if bias is None else bias.float().contiguous()
        residual = None if residual is None else residual.to(dtype).contiguous(memory_format=order)
        epilogue = Epilogue(x_grid.contiguous(), w_grids.contiguous(), bias, residual, check)
    per_kernel = w_grids is not None and w_grids.shape[1] > 1
    entries, wanted = TableFormat(*form), Plan(kernel, planes, tuple(layout))
    plan = make_plan(x.device, x.shape, w.shape, table.shape, sliding, entries, per_kernel, wanted)
    arguments = x.contiguous(), w.contiguous(), table.contiguous(), sliding, entries, epilogue, out
    if plan.kernel == "reference":
        reference.table_conv(*arguments)
    else:
        backend_for(x.device).table_conv(*arguments, plan)
    return out


@operator(
    "(Tensor x, Tensor w, Tensor grad, int[] shape, int[] geometry, bool skip_zeros, Tensor? x_grid, "
    "Tensor? w_grids) -> Tensor"
)
def table_gradient(
    real: bool,
    x: Tensor,
    w: Tensor,
    grad: Tensor,
    shape: Sequence[int],
    geometry: Sequence[int],
    skip_zeros: bool,
    x_grid: Tensor | None,
    w_grids: Tensor | None,
) -> Tensor:
    """The gradient of a table of this shape. A missing grid counts as a scale of 1."""
    if not (real and grad.numel()):
        return x.new_zeros(tuple(shape), dtype=torch.float32)
    out = x.new_empty(tuple(shape), dtype=torch.float32)
    grad = dense(grad.contiguous(memory_format=torch.channels_last))
    w_grids = None if w_grids is None else w_grids.contiguous()
    backend_for(x.device).table_gradient(
        x.contiguous(), w.contiguous(), grad, Geometry(*geometry), skip_zeros, x_grid, w_grids, out
    )
    return out


def _pair_operands(x: Tensor, w: Tensor, grad: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return x.contiguous(), w.contiguous(), dense(grad.contiguous(memory_format=torch.channels_last)), table.float()


@operator("(Tensor x, Tensor w, Tensor grad, Tensor slopes, Tensor w_grids, int[] geometry, int[] crop) -> Tensor")
def pair_input_gradient(
    real: bool,
    x: Tensor,
    w: Tensor,
    grad: Tensor,
    slopes: Tensor,
    w_grids: Tensor,
    geometry: Sequence[int],
    crop: Sequence[int],
) -> Tensor:
    """The NHWC gradient of the padded input less a border, where `slopes` holds dT/dx for each pair."""
    pad = Padding(*crop)
    shape = x.shape[0], x.shape[1] - pad.top - pad.bottom, x.shape[2] - pad.left - pad.right, x.shape[3]
    out = x.new_empty(shape, dtype=torch.float32)
    if real and out.numel():
        backend_for(x.device).pair_input_gradient(
            *_pair_operands(x, w, grad, slopes), w_grids.contiguous(), Geometry(*geometry), pad, out
        )
    return out


@operator("(Tensor x, Tensor w, Tensor grad, Tensor values, int[] geometry) -> Tensor")
def pair_weight_gradient(
    real: bool, x: Tensor, w: Tensor, grad: Tensor, values: Tensor, geometry: Sequence[int]
) -> Tensor:
    """For each OHWI weight, the sum over its taps of `grad` times the value of their pair."""
    out = x.new_zeros(w.shape, dtype=torch.float32)
    if real and grad.numel():
        backend_for(x.device).pair_weight_gradient(*_pair_operands(x, w, grad, values), Geometry(*geometry), out)
    return out
