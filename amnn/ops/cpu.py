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
    epilogue_addresses,
    gradient_table,
    grids_of,
    image_of,
    is_nhwc,
    lowered,
    pack_epilogue,
    pack_geometry,
    pack_integers,
    pack_table,
    whole_table,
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
    # torch's own reductions are threaded and vectorized already.
    fit_grids = staticmethod(reference.fit_grids)
    track_range = staticmethod(reference.track_range)

    def __init__(self, isa: str) -> None:
        self.name = isa
        self._library = Library(build(cpu_recipe(isa)))
        self.machine = Machine("cpu", bool(self._library.size("can_factor")))

    def _run(self, kernel: str, *arguments: Argument) -> None:
        self._library.call(kernel, pack_integers([torch.get_num_threads()]), *arguments)

    def quantize(
        self, x: Tensor, padding: Padding, codes: CodeFormat, grids: Tensor, index: Tensor, clipped: Tensor
    ) -> None:
        x = x.float()
        self._run(
            "quantize", image_of(x), pack_integers(padding), pack_integers(codes), grids_of(grids), index, clipped
        )

    def dequantize(self, index: Tensor, crop: Padding, grids: Tensor, remap: Tensor | None, out: Tensor) -> None:
        with _as_float32(out) as wide:
            self._run("dequantize", index, pack_integers(crop), grids_of(grids), remap, image_of(wide))

    def zero_clipped(self, grad: Tensor, clipped: Tensor) -> None:
        self._run("zero_clipped", image_of(grad), clipped)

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
        shape, entries = pack_geometry(x.shape, w.shape, geometry), pack_table(table.dtype, table.shape, form)
        planes = plan.planes if plan.kernel == "factored" else None
        factors = pack("P4i", *lowered([planes]), *(plan.layout[1:] or (0,) * 4))
        with _as_float32(out) as wide:
            ending = pack_epilogue(wide.dtype, is_nhwc(wide), wide.shape, epilogue.w_grids.shape if epilogue else None)
            records = entries(table.data_ptr()), ending(*epilogue_addresses(epilogue, wide))
            self._run("table_conv", shape, x, w, *records, plan.kernel != "direct", factors)

    def table_gradient(
        self,
        x: Tensor,
        w: Tensor,
        grad: Tensor,
        geometry: Geometry,
        skip_zeros: bool,
        x_grid: Tensor | None,
        w_grids: Tensor | None,
        out: Tensor,
    ) -> None:
        shape, table = pack_geometry(x.shape, w.shape, geometry), gradient_table(out, skip_zeros)
        workspace = x.new_empty(self._library.size("table_gradient_bytes", shape))
        self._run("table_gradient", shape, x, w, grad.float(), table, x_grid, grids_of(w_grids), workspace, out)

    def pair_input_gradient(
        self,
        x: Tensor,
        w: Tensor,
        grad: Tensor,
        slopes: Tensor,
        w_grids: Tensor,
        geometry: Geometry,
        crop: Padding,
        out: Tensor,
    ) -> None:
        shape, padded = pack_geometry(x.shape, w.shape, geometry), out.new_empty(x.shape)
        self._run("pair_input_gradient", shape, x, w, grad.float(), whole_table(slopes), grids_of(w_grids), padded)
        out.copy_(padded.narrow(1, crop.top, out.shape[1]).narrow(2, crop.left, out.shape[2]))

    def pair_weight_gradient(
        self, x: Tensor, w: Tensor, grad: Tensor, values: Tensor, geometry: Geometry, out: Tensor
    ) -> None:
        self._run(
            "pair_weight_gradient",
            pack_geometry(x.shape, w.shape, geometry),
            x,
            w,
            grad.float(),
            whole_table(values),
            out,
        )
