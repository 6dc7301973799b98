"""A layer's forward pass on a GPU for a call whose shapes it has met before.

The kernels take a tenth of a millisecond, and checking arguments and dispatching four operators would take several
times that. This runs the same kernels with everything worked out once but the addresses.
"""

from struct import pack
from typing import Any

import torch
from torch import Tensor

from ..ops.backends import backend_for
from ..ops.cuda import PAIR_FLOATS, CudaBackend
from ..ops.formats import CodeFormat, Plan, grid_shape
from ..ops.geometry import Padding, memory_format
from ..ops.launches import Convolution
from ..ops.native import DTYPES, is_nhwc, pack_grids, pack_image, pack_integers
from ..ops.registry import dense, make_plan
from .settings import Inputs, Settings

_PLAIN = Tensor, torch.nn.Parameter


def may_skip_dispatcher(x: Tensor, weight: Tensor) -> bool:
    """Whatever traces, transforms or subclasses tensors must see the registered operators."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in _PLAIN
        and type(weight) in _PLAIN
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._get_tracing_state()
    )


class _Quantization:
    def __init__(self, like: Tensor, granularity: str, codes: CodeFormat, padding: Padding) -> None:
        batch, channels, height, width = like.shape
        self.index_shape = batch, *padding.padded(height, width), channels
        self.clipped_shape = batch, height, width, (channels + 7) // 8
        self.grid_shape = grid_shape(like.shape, granularity)
        self.values, self.rows = (DTYPES[like.dtype], like.numel()), self.grid_shape[0] * self.grid_shape[1]
        self._image, self._grids = pack_image(like.dtype, is_nhwc(like), like.shape), pack_grids(self.grid_shape)
        self._padding, self._codes, self._device = pack_integers(padding), pack_integers(codes), like.device

    def __call__(self, launch: Any, stream: int, x: int, source: tuple[int, ...], pairs: int) -> tuple[Tensor, ...]:
        """`source` is the address, type and number of the values that the grids are fitted to."""
        index = torch.empty(self.index_shape, dtype=torch.uint8, device=self._device)
        clipped = torch.empty(self.clipped_shape, dtype=torch.uint8, device=self._device)
        grids = torch.empty(self.grid_shape, dtype=torch.float32, device=self._device)
        launch("fit_grids", stream, *source, self.rows, self._codes, pairs, address := grids.data_ptr())
        formats = self._padding, self._codes, self._grids(address)
        launch("quantize", stream, self._image(x), *formats, index.data_ptr(), clipped.data_ptr())
        return index, clipped, grids


class PreparedForward:
    """For tensors with the shapes, strides, types and devices of `inputs`."""

    def __init__(
        self, backend: CudaBackend, inputs: Inputs, settings: Settings, dtype: torch.dtype, channels_last: bool
    ) -> None:
        self.backend, self._device, table = backend, inputs.x.device, inputs.entries
        self._x = _Quantization(inputs.x, "tensor", settings.x_codes, settings.padding)
        self._w = _Quantization(inputs.weight, settings.granularity, settings.w_codes, Padding())
        shapes, grids = (self._x.index_shape, self._w.index_shape), self._w.grid_shape
        wanted = Plan(settings.kernel, inputs.planes, settings.factor_layout)
        plan = make_plan(self._device, *shapes, table.shape, settings.geometry, settings.table, grids[1] > 1, wanted)
        self.usable = plan.kernel != "reference"
        if self.usable:
            entries = table.shape, table.dtype, settings.table
            choice = plan.kernel, plan.layout, plan.planes is not None
            conv = Convolution._make((*shapes, settings.geometry, *entries, grids, dtype, channels_last, *choice))
            with torch.cuda.device(backend.index):
                self._convolution = backend.convolution(conv)
        self._dtype, self._order = dtype, memory_format(channels_last)

    def track_range(self, x: Tensor, bounds: Tensor, shrink: Tensor, momentum: float, holds_zero: bool) -> Tensor:
        """Like the operator."""
        seen, pairs = (torch.empty(size, dtype=torch.float32, device=self._device) for size in (4, PAIR_FLOATS))
        state = bounds.data_ptr(), shrink.data_ptr(), pack("f", momentum), holds_zero, pairs.data_ptr()
        self.backend.launch(
            "track_range", self.backend.stream(), x.data_ptr(), *self._x.values, *state, seen.data_ptr()
        )
        return seen

    def __call__(self, inputs: Inputs, check: Tensor | None) -> tuple[Tensor, ...]:
        """The output, then the fields of both quantized operands."""
        launch, stream, convolution = self.backend.launch, self.backend.stream(), self._convolution
        x, weight, bias, entries, residual, bounds, planes, verdict = [
            0 if tensor is None else tensor.data_ptr() for tensor in (*inputs[:-1], check)
        ]
        memory = torch.empty(max(convolution.workspace_bytes, 4 * PAIR_FLOATS), dtype=torch.uint8, device=self._device)
        workspace = memory.data_ptr()
        qx = self._x(launch, stream, x, (bounds, DTYPES[torch.float32], 2), workspace)
        qw = self._w(launch, stream, weight, (weight, *self._w.values), workspace)
        out = torch.empty(convolution.out_shape, dtype=self._dtype, device=self._device, memory_format=self._order)
        ending = out.data_ptr(), residual, bias, verdict, qx[2].data_ptr(), qw[2].data_ptr()
        convolution(stream, qx[0].data_ptr(), qw[0].data_ptr(), entries, planes, ending, workspace)
        return out, *qx, *qw


def prepare(inputs: Inputs, settings: Settings, dtype: torch.dtype, channels_last: bool) -> PreparedForward | None:
    """None if the call needs anything but the kernels: a copy, a cast or a correction."""
    x, weight, bias, entries, residual = inputs[:5]
    backend = backend_for(x.device)
    ready = (
        isinstance(backend, CudaBackend)
        and x.numel() > 0
        and not settings.skips_inexact_zero
        and all(tensor is None or tensor.device == x.device for tensor in inputs)
        and dense(x) is x
        and dense(weight) is weight
        and (settings.granularity != "kernel" or weight.is_contiguous())
        and entries.is_contiguous()
        and (bias is None or (bias.dtype == torch.float32 and bias.is_contiguous()))
        and (
            residual is None
            or (residual.dtype == dtype and residual.is_contiguous(memory_format=memory_format(channels_last)))
        )
    )
    prepared = PreparedForward(backend, inputs, settings, dtype, channels_last) if ready else None
    return prepared if prepared and prepared.usable else None
