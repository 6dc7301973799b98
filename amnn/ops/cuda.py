"""The operators of `reference` on the kernels in csrc/cuda. All work goes to the current stream; none waits for it."""

import ctypes
from functools import lru_cache, partial
from struct import Struct, pack
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .build import build, cuda_recipe
from .choice import Machine, has_tensor_cores
from .formats import OFFSET, SCALE, CodeFormat, Epilogue, Plan, TableFormat
from .geometry import Geometry, Padding
from .launches import Convolution, ConvolutionLaunch
from .native import (
    DTYPES,
    Argument,
    Library,
    epilogue_addresses,
    gradient_table,
    grids_of,
    image_of,
    is_nhwc,
    lowered,
    pack_geometry,
    pack_integers,
    whole_table,
)

PAIR_FLOATS = 2 * 1024  # kMaxPairs of ranges.cu

_DEVICE = Struct("P3i0P").pack


class CudaBackend:
    name = "cuda"

    def __init__(self, index: int, fused: bool = False) -> None:
        properties: Any = torch.cuda.get_device_properties(index)
        limits = properties.multi_processor_count, properties.shared_memory_per_block_optin
        self.index, self._facts = index, (index, *limits)
        self.machine = Machine("cuda", has_tensor_cores(properties.major), *limits)
        self._library = Library(build(cuda_recipe(properties.major, properties.minor, fused)))
        self.convolution = lru_cache(maxsize=4096)(partial(ConvolutionLaunch, self))

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.index)

    def is_current(self) -> bool:
        return torch._C._cuda_getDevice() == self.index

    def launch(self, kernel: str, stream: int, *arguments: bytes | int) -> None:
        """The caller has made this device the current one."""
        if error := self._library.function(kernel, 1 + len(arguments))(_DEVICE(stream, *self._facts), *arguments):
            text = self._library.call("error_text", error, returns=ctypes.c_char_p).decode()
            raise RuntimeError(f"amnn's CUDA kernel {kernel} failed: {text}")

    def run(self, kernel: str, *arguments: Argument) -> None:
        if self.is_current():
            return self.launch(kernel, self.stream(), *lowered(arguments))
        with torch.cuda.device(self.index):
            self.run(kernel, *arguments)

    def size(self, question: str, *arguments: Argument) -> int:
        return self._library.size(question, _DEVICE(0, *self._facts), *arguments)

    def fit_grids(self, values: Tensor, codes: CodeFormat, grids: Tensor) -> None:
        source, pairs = (values, DTYPES[values.dtype], values.numel()), grids.new_empty(PAIR_FLOATS)
        self.run("fit_grids", *source, grids.numel() // 4, pack_integers(codes), pairs, grids)

    def track_range(
        self, values: Tensor, bounds: Tensor, shrink: Tensor, momentum: float, holds_zero: bool, seen: Tensor
    ) -> None:
        source, pairs = (values, DTYPES[values.dtype], values.numel()), seen.new_empty(PAIR_FLOATS)
        self.run("track_range", *source, bounds, shrink, pack("f", momentum), holds_zero, pairs, seen)

    def quantize(
        self, x: Tensor, padding: Padding, codes: CodeFormat, grids: Tensor, index: Tensor, clipped: Tensor
    ) -> None:
        self.run("quantize", image_of(x), pack_integers(padding), pack_integers(codes), grids_of(grids), index, clipped)

    def dequantize(self, index: Tensor, crop: Padding, grids: Tensor, remap: Tensor | None, out: Tensor) -> None:
        self.run("dequantize", index, pack_integers(crop), grids_of(grids), remap, image_of(out))

    def zero_clipped(self, grad: Tensor, clipped: Tensor) -> None:
        self.run("zero_clipped", image_of(grad), clipped)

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
        result = epilogue.w_grids.shape if epilogue else None, out.dtype, is_nhwc(out)
        choice = plan.kernel, plan.layout, plan.planes is not None
        with torch.cuda.device(self.index):
            launch = self.convolution(
                Convolution(x.shape, w.shape, geometry, table.shape, table.dtype, form, *result, *choice)
            )
            workspace = x.new_empty(launch.workspace_bytes)
            x_at, w_at, entries, planes, memory = lowered((x, w, table, plan.planes, workspace))
            launch(self.stream(), x_at, w_at, entries, planes, epilogue_addresses(epilogue, out), memory)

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
        workspace = x.new_empty(self.size("table_gradient_bytes", shape, table))
        self.run(
            "table_gradient", shape, x, w, grad, DTYPES[grad.dtype], table, x_grid, grids_of(w_grids), workspace, out
        )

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
        """Lays the operands out as pair_gradient.cu describes."""
        (outputs, _, _, channels), (low, high) = w.shape, slopes.aminmax()
        step = ((high - low) / 65535).clamp(min=1e-30)
        fixed = whole_table(((slopes.T - low) / step).round().int()).to(torch.uint16)
        scale, offset = (w_grids[..., field].expand(outputs, -1) for field in (SCALE, OFFSET))
        coefficients, per_kernel = (
            torch.stack([scale * step, scale * (low + 32768 * step) + offset], 2),
            w_grids.shape[1] > 1,
        )
        coefficients = pad(coefficients, (0, 0, 0, -channels % 4)) if per_kernel else coefficients
        words = pad(w, (0, -channels % 4)).view(geometry.groups, outputs // geometry.groups, -1, (channels + 3) // 4, 4)
        # The gradient gets zeros wherever a tap could reach past it.
        sides = list(zip(w.shape[1:3], geometry.dilation, geometry.stride, x.shape[1:3], grad.shape[2:], strict=True))
        before = [((kernel - 1) * dilation) // stride for kernel, dilation, stride, _, _ in sides]
        after = [size // stride + 2 - own for _, _, stride, size, own in sides]
        planes = pad(grad.transpose(0, 1).float(), (before[1], after[1], before[0], after[0])).contiguous()
        region = pack_integers((crop.top, crop.left, *out.shape[1:3], *before, *planes.shape[2:]))
        tensors = x, words.permute(0, 3, 2, 1, 4).contiguous(), planes, fixed, coefficients, out
        self.run(
            "pair_input_gradient",
            pack_geometry(x.shape, w.shape, geometry),
            region,
            pack("6P", *lowered(tensors)),
            per_kernel,
        )

    def pair_weight_gradient(
        self, x: Tensor, w: Tensor, grad: Tensor, values: Tensor, geometry: Geometry, out: Tensor
    ) -> None:
        shape, table = pack_geometry(x.shape, w.shape, geometry), gradient_table(values, False)
        workspace = x.new_empty(self.size("table_gradient_bytes", shape, table))
        parts = out.new_empty(self.size("pair_weight_gradient_parts", shape, table), *out.shape)
        self.run(
            "pair_weight_gradient",
            shape,
            x,
            w,
            grad,
            DTYPES[grad.dtype],
            table,
            values.T.contiguous(),
            workspace,
            parts,
        )
        torch.sum(parts, 0, out=out)
