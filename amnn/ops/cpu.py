"""The operators of `reference` on the kernels in csrc/cpu."""

from collections.abc import Iterator
from contextlib import contextmanager
from struct import pack

import torch
from torch import Tensor

from . import reference
from .build import build, cpu_recipe
from .choice import Machine
from .formats import CodeFormat, Epilogue, Plan, TableFormat
from .geometry import Geometry, Padding
from .native import (
    Argument,
    Library,
    pack_codes,
    pack_epilogue,
    pack_geometry,
    pack_grids,
    pack_image,
    pack_padding,
    pack_table,
)


@contextmanager
def _as_float32(out: Tensor) -> Iterator[Tensor]:
    """The kernels know one float type."""
    if out.dtype == torch.float32 or not out.is_floating_point():
        yield out
    else:
        wide = torch.empty_like(out, dtype=torch.float32)
        yield wide
        out.copy_(wide)


class CpuBackend:
    machine = Machine("cpu")

    # torch's own reductions are threaded and vectorized already.
    fit_grids = staticmethod(reference.fit_grids)
    track_range = staticmethod(reference.track_range)

    def __init__(self, isa: str) -> None:
        self.name = isa
        self._library = Library(build(cpu_recipe(isa)))

    def _run(self, kernel: str, *arguments: Argument) -> None:
        self._library.call(kernel, pack("i", torch.get_num_threads()), *arguments, returns=None)

    def quantize(
        self, x: Tensor, padding: Padding, codes: CodeFormat, grids: Tensor, index: Tensor, clipped: Tensor
    ) -> None:
        x = x.float()
        self._run(
            "quantize", pack_image(x), pack_padding(padding), pack_codes(codes), pack_grids(grids), index, clipped
        )

    def dequantize(self, index: Tensor, crop: Padding, grids: Tensor, out: Tensor) -> None:
        with _as_float32(out) as wide:
            self._run("dequantize", index, pack_padding(crop), pack_grids(grids), pack_image(wide))

    def zero_clipped(self, grad: Tensor, clipped: Tensor) -> None:
        self._run("zero_clipped", pack_image(grad), clipped)

    def table_conv(
        self,
        x: Tensor,
        w: Tensor,
        table: Tensor,
        geometry: Geometry,
        form: TableFormat,
        epilogue: Epilogue | None,
        out: Tensor,
        plan: Plan,
    ) -> None:
        if epilogue and epilogue.residual is not None:
            epilogue = epilogue._replace(residual=epilogue.residual.float())
        with _as_float32(out) as wide:
            shape, ending = pack_geometry(x, w, geometry, out), pack_epilogue(epilogue, wide)
            self._run("table_conv", shape, x, w, pack_table(table, form), ending, plan.kernel == "slab")

    def table_gradient(
        self,
        x: Tensor,
        w: Tensor,
        grad: Tensor,
        geometry: Geometry,
        skip_zeros: bool,
        x_grid: Tensor | None,
        w_grids: Tensor | None,
        common: int,
        out: Tensor,
    ) -> None:
        shape, table = pack_geometry(x, w, geometry, grad), pack_table(out, TableFormat(0, 0, 0, 0, skip_zeros))
        workspace = x.new_empty(self._library.size("table_gradient_bytes", shape))
        self._run("table_gradient", shape, x, w, grad.float(), table, x_grid, pack_grids(w_grids), workspace, out)
