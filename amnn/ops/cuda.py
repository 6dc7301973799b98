"""The operators of `reference` on the kernels in csrc/cuda. All work goes to the current stream; none waits for it."""

import ctypes
from struct import Struct, pack

import torch
from torch import Tensor

from .build import build, cuda_recipe
from .choice import Machine, choose_tiling, has_tensor_cores, work_of
from .formats import CodeFormat, Epilogue, Plan, TableFormat
from .geometry import Geometry, Padding
from .native import (
    DTYPES,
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

_DEVICE, _FACTORS = Struct("P3i0P"), Struct("P8i")
_PAIR_FLOATS = 2 * 1024  # kMaxPairs of ranges.cu


class CudaBackend:
    name = "cuda"

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self._index = index
        self._limits = properties.multi_processor_count, properties.shared_memory_per_block_optin
        self.machine = Machine("cuda", has_tensor_cores(properties.major), *self._limits)
        self._library = Library(build(cuda_recipe(properties.major, properties.minor)))

    def _device(self) -> bytes:
        return _DEVICE.pack(torch._C._cuda_getCurrentRawStream(self._index), self._index, *self._limits)

    def run(self, kernel: str, *arguments: Argument) -> None:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self.run(kernel, *arguments)
        if error := self._library.call(kernel, self._device(), *arguments):
            text = self._library.call("error_text", error, returns=ctypes.c_char_p).decode()
            raise RuntimeError(f"amnn's CUDA kernel {kernel} failed: {text}")

    def size(self, question: str, *arguments: Argument) -> int:
        return self._library.size(question, self._device(), *arguments)

    def fit_grids(self, values: Tensor, codes: CodeFormat, grids: Tensor) -> None:
        count, rows = values.numel(), grids.numel() // 4
        pairs = grids.new_empty(_PAIR_FLOATS) if rows == 1 and count > 2 else None
        self.run("fit_grids", values, DTYPES[values.dtype], count, rows, pack_codes(codes), pairs, grids)

    def track_range(
        self, values: Tensor, bounds: Tensor, shrink: Tensor, momentum: float, holds_zero: bool, seen: Tensor
    ) -> None:
        source, pairs = (values, DTYPES[values.dtype], values.numel()), seen.new_empty(_PAIR_FLOATS)
        self.run("track_range", *source, bounds, shrink, pack("f", momentum), holds_zero, pairs, seen)

    def quantize(
        self, x: Tensor, padding: Padding, codes: CodeFormat, grids: Tensor, index: Tensor, clipped: Tensor
    ) -> None:
        self.run("quantize", pack_image(x), pack_padding(padding), pack_codes(codes), pack_grids(grids), index, clipped)

    def dequantize(self, index: Tensor, crop: Padding, grids: Tensor, out: Tensor) -> None:
        self.run("dequantize", index, pack_padding(crop), pack_grids(grids), pack_image(out))

    def zero_clipped(self, grad: Tensor, clipped: Tensor) -> None:
        self.run("zero_clipped", pack_image(grad), clipped)

    def _slab_sums(self, operands: tuple[Argument, ...], rows: int, out: Tensor) -> Tensor:
        workspace = out.new_empty(self.size("slab_conv_bytes", operands[0], rows), dtype=torch.uint8)
        partials = out.new_empty((self.size("slab_conv_parts", operands[0], rows), out.numel()), dtype=torch.int32)
        self.run("slab_conv", *operands, workspace, partials)
        return partials

    def _factored_sums(
        self,
        operands: tuple[Argument, ...],
        x: Tensor,
        w: Tensor,
        geometry: Geometry,
        form: TableFormat,
        plan: Plan,
        out: Tensor,
    ) -> Tensor:
        from .tensor_cores import feature_sums  # Triton is slow to import, and not everywhere

        work, widths = work_of(x.shape, w.shape, geometry), plan.layout[1:]
        tiling = choose_tiling(work, widths, self.machine)
        run = work.groups * tiling.chunk * sum(tiling.chunks)
        x_features = x.new_empty(work.in_pixels * run, dtype=torch.int8)
        w_features = x_features.new_empty(work.outputs * work.taps * run)
        planes = 0 if plan.planes is None else plan.planes.data_ptr()
        factors = _FACTORS.pack(planes, *widths, *(chunks * tiling.chunk // 4 for chunks in tiling.chunks))
        self.run("expand", *operands, factors, x_features, w_features)

        # One-hot planes hold the entries less their centre.
        centre = 0 if planes else form.low + 128 if widths[-2] == 0 else 128 + (0 if form.low < 0 else 32768)
        partials = out.new_empty((tiling.parts, out.numel()), dtype=torch.int32)
        tiles = -(-work.pixels // tiling.pixels) * -(-work.outputs // tiling.outputs) * work.groups
        sizes = work.outputs, work.pixels, *x.shape[1:3], *out.shape[2:], w.shape[2], work.taps, *geometry
        steps = tiling.parts, *tiling.chunks, centre * work.taps * work.channels
        with torch.cuda.device(self._index):
            feature_sums[tiles, tiling.parts](
                x_features,
                w_features,
                partials,
                *sizes,
                *steps,
                *tiling[:3],
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )
        return partials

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
        shape, entries = pack_geometry(x, w, geometry, out), pack_table(table, form)
        ending = pack_epilogue(epilogue, out)
        if plan.kernel == "direct":
            workspace = x.new_empty(self.size("direct_conv_bytes", shape, ending))
            return self.run("direct_conv", shape, x, w, entries, ending, workspace)
        operands = shape, x, w, entries, epilogue.x_grid if epilogue else None
        if plan.kernel == "factored":
            partials = self._factored_sums(operands, x, w, geometry, form, plan, out)
        else:
            partials = self._slab_sums(operands, table.shape[0], out)
        outputs = out.shape[1]
        index_sums = x.new_empty(outputs + out.numel() // outputs * geometry.groups, dtype=torch.int64)
        self.run("finish", shape, x, w, entries, ending, partials, partials.shape[0], index_sums)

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
        workspace = x.new_empty(self.size("table_gradient_bytes", shape, table))
        operands = x, w, grad, DTYPES[grad.dtype], table, x_grid, pack_grids(w_grids), common
        self.run("table_gradient", shape, *operands, workspace, out)
