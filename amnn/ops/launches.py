"""A GPU convolution of given shapes with everything worked out but the addresses."""

from collections.abc import Sequence
from struct import Struct
from typing import TYPE_CHECKING, NamedTuple

import torch

from .choice import choose_tiling, work_of
from .formats import TableFormat
from .geometry import Geometry
from .native import pack_epilogue, pack_geometry, pack_table

if TYPE_CHECKING:
    from .cuda import CudaBackend

_FACTORS = Struct("P8i")


class Convolution(NamedTuple):
    """Shapes are those of padded NHWC and OHWI indices. Without a shape of weight grids, integer sums come out."""

    x: Sequence[int]
    w: Sequence[int]
    geometry: Geometry
    table: Sequence[int]
    table_dtype: torch.dtype
    form: TableFormat
    grids: Sequence[int] | None
    dtype: torch.dtype
    channels_last: bool
    kernel: str
    layout: tuple[int, ...]
    planned: bool  # whether factors come as planes; if not, they are one-hot


class ConvolutionLaunch:
    """Needs `workspace_bytes` of memory for each call."""

    def __init__(self, backend: "CudaBackend", conv: Convolution) -> None:
        self._backend, self._conv, self.workspace_bytes = backend, conv, 0
        self._work = work = work_of(conv.x, conv.w, conv.geometry)
        self.out_shape = conv.geometry.output_shape(conv.x, conv.w)
        self._shape = pack_geometry(conv.x, conv.w, conv.geometry)
        self._table = pack_table(conv.table_dtype, conv.table, conv.form)
        self._epilogue = pack_epilogue(conv.dtype, conv.channels_last, self.out_shape, conv.grids)
        if conv.kernel == "direct":
            self._take(backend.size("direct_conv_bytes", self._shape, self._epilogue(0, 0, 0, 0, 0, 0)))
            return
        if conv.kernel == "factored":
            self._prepare_factored()
        else:
            self._take(backend.size("slab_conv_bytes", self._shape, conv.table[0]))
            self._parts = backend.size("slab_conv_parts", self._shape, conv.table[0])
        self._partials = self._take(4 * self._parts * work.pixels * conv.w[0])
        self._index_sums = self._take(8 * (conv.w[0] + work.pixels * work.groups))

    def _take(self, size: int) -> int:
        start = self.workspace_bytes
        self.workspace_bytes += -(-size // 256) * 256
        return start

    def _prepare_factored(self) -> None:
        from .tensor_cores import prepare  # Triton is slow to import, and not everywhere

        conv, work, widths = self._conv, self._work, self._conv.layout[1:]
        tiling = choose_tiling(work, widths, self._backend.machine)
        run = work.groups * tiling.chunk * sum(tiling.chunks)
        self._take(work.in_pixels * run)
        self._w_features, self._parts = self._take(work.outputs * work.taps * run), tiling.parts
        self._levels = *widths, *(chunks * tiling.chunk // 4 for chunks in tiling.chunks)
        # One-hot planes hold the entries less the centre of one byte, or of two.
        centre = 128 + (conv.form.low if widths[-2] == 0 else 0 if conv.form.low < 0 else 32768)
        sizes = *conv.x[1:3], *self.out_shape[2:], conv.w[2]
        constant = 0 if conv.planned else centre * work.taps * work.channels
        self._multiply = prepare(work, sizes, conv.geometry, tiling, constant)

    def __call__(
        self, stream: int, x: int, w: int, entries: int, planes: int, ending: Sequence[int], workspace: int
    ) -> None:
        """`ending` holds the addresses of the output, residual, bias, check, activation grid and weight grids."""
        run, kernel, x_grid = self._backend.launch, self._conv.kernel, ending[4]
        shape, table, epilogue = self._shape, self._table(entries), self._epilogue(*ending)
        if kernel == "direct":
            return run("direct_conv", stream, shape, x, w, table, epilogue, workspace)
        partials = workspace + self._partials
        if kernel == "factored":
            factors = _FACTORS.pack(planes if self._conv.planned else 0, *self._levels)
            run("expand", stream, shape, x, w, table, x_grid, factors, workspace, workspace + self._w_features)
            self._multiply(stream, workspace, workspace + self._w_features, partials)
        else:
            run("slab_conv", stream, shape, x, w, table, x_grid, workspace, partials)
        run("finish", stream, shape, x, w, table, epilogue, partials, self._parts, workspace + self._index_sums)
