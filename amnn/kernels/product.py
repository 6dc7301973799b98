"""This module runs a table convolution on indices: it chooses the kernel, sums the entries and bins the gradient."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amnn.kernels import reference
from amnn.kernels.backends import backend_for
from amnn.kernels.choice import Work, choose_kernel
from amnn.kernels.factorization import one_hot_layout
from amnn.kernels.geometry import Geometry, IndexShape, memory_format
from amnn.kernels.native_backend import NativeBackend, address, checked_entries, floats_of, grids_of
from amnn.kernels.settings import INT32_DEPTH, KERNELS, NO_FACTORS, FactorLayout, TableFormat, decoded_layout
from amnn.native import structs
from amnn.native.registry import operator


class Product(NamedTuple):
    """The shapes are those of padded activation indices and of weight indices. `kernel` is the one asked for."""

    x: IndexShape
    w: IndexShape
    geometry: Geometry
    table: TableFormat
    factors: FactorLayout = NO_FACTORS
    per_kernel: bool = False  # whether each input channel of an output has a weight grid of its own
    kernel: str = "auto"

    @property
    def out_size(self) -> tuple[int, int]:
        return self.geometry.output_size((self.x.height, self.x.width), (self.w.height, self.w.width))

    @property
    def out_shape(self) -> tuple[int, int, int, int]:
        """The output's shape, as NCHW."""
        return self.x.images, self.w.images, *self.out_size

    @property
    def work(self) -> Work:
        x = self.x
        w = self.w
        groups = self.geometry.groups
        height, width = self.out_size
        pixels = x.images * x.height * x.width, x.images * height * width
        return Work(*pixels, groups, w.channels, w.images // groups, w.height * w.width)

    def record(self) -> Any:
        """Returns the struct for native code, without the kernel, which `prepare` adds."""
        shape = structs.Geometry(*self.x, self.w.images, self.w.height, self.w.width, *self.geometry, *self.out_size)
        return structs.Product(shape, structs.Table(0, 0, *self.table), per_kernel=self.per_kernel)


def product_of(x: Tensor, w: Tensor, geometry: Sequence[int], table: TableFormat) -> Product:
    return Product(IndexShape(*x.shape), IndexShape(*w.shape), Geometry(*geometry), table)


class Choice(NamedTuple):
    """A kernel and, for the factored one, the factors' layout. Unless it reads planes it makes one-hot ones."""

    kernel: str
    layout: FactorLayout
    reads_planes: bool


def choose(product: Product, backend: Any) -> Choice:
    """Returns the kernel for the product. A table's own planes do not know which row `skip_zeros` replaces."""
    machine = backend.machine
    table_layout = NO_FACTORS if product.table.skip_zeros else product.factors
    one_hot = one_hot_layout(product.table) if machine.kind == "cuda" else NO_FACTORS
    reads_planes = table_layout.planes > 0 and (not one_hot.planes or table_layout.planes <= one_hot.planes)
    layout = table_layout if reads_planes else one_hot
    kernel = choose_kernel(product.work, product.per_kernel, layout, machine, product.kernel)
    return Choice(kernel, layout, reads_planes and kernel == "factored")


def prepare(product: Product, choice: Choice) -> Any:
    """Returns the whole record, for a native kernel."""
    record = product.record()
    record.kernel = KERNELS.index(choice.kernel)
    record.widths = choice.layout.widths
    record.centres = choice.layout.centres
    return record


def plane_bytes(choice: Choice) -> int:
    """Returns the size of the table's factors, or 0 if the kernel reads none."""
    return 2 * ceil(choice.layout.planes / 4) * structs.TABLE_SIDE * 4 if choice.reads_planes else 0


def checked_planes(planes: Tensor | None, choice: Choice) -> Tensor | None:
    if not choice.reads_planes:
        return None
    if planes is None or planes.dtype != torch.int8 or planes.numel() != plane_bytes(choice):
        raise ValueError(f"the table's factors do not have the layout {choice.layout}")
    return planes.contiguous()


@lru_cache(maxsize=4096)
def _plan(product: Product, backend: Any) -> tuple[Choice, Any, int]:
    choice = choose(product, backend)
    if choice.kernel == "reference":
        return choice, None, 0
    record = prepare(product, choice)
    return choice, record, backend.ask("product_bytes", record)


@operator(
    "(Tensor x, Tensor w, Tensor entries, Tensor? planes, SymInt[] geometry, int[] table, int[] factors, "
    "str kernel, bool channels_last) -> Tensor"
)
def table_sums(
    real: bool,
    x: Tensor,
    w: Tensor,
    entries: Tensor,
    planes: Tensor | None,
    geometry: Sequence[int],
    table: Sequence[int],
    factors: Sequence[int],
    kernel: str,
    channels_last: bool,
) -> Tensor:
    product = product_of(x, w, geometry, TableFormat(*table))
    product = product._replace(factors=decoded_layout(factors), kernel=kernel)
    dtype = torch.int32 if w.shape[1:].numel() <= INT32_DEPTH else torch.int64
    out = torch.empty(product.out_shape, dtype=dtype, device=x.device, memory_format=memory_format(channels_last))
    if not (real and out.numel()):
        return out
    backend = backend_for(x.device)
    x = x.contiguous()
    w = w.contiguous()
    choice, record, workspace_bytes = _plan(product, backend)
    entries = checked_entries(entries, product.table.shape)
    if choice.kernel == "reference":
        reference.table_conv(x, w, entries, product.geometry, product.table, None, out)
        return out
    planes = checked_planes(planes, choice)
    workspace = x.new_empty(workspace_bytes)
    table_record = structs.Entries(entries.data_ptr(), structs.DTYPES[entries.dtype])
    operands = x.data_ptr(), w.data_ptr(), table_record, address(planes)
    backend.run("integer_sums", record, *operands, floats_of(out), workspace.data_ptr())
    return out


def integer_sums(
    x: Tensor,
    w: Tensor,
    entries: Tensor,
    table: TableFormat,
    geometry: Geometry,
    *,
    channels_last: bool = False,
    kernel: str = "auto",
    planes: Tensor | None = None,
    factors: FactorLayout = NO_FACTORS,
) -> Tensor:
    """Returns the NCHW sums of entries for padded NHWC and OHWI indices, in int64 if int32 could overflow."""
    formats = list(geometry), list(table._replace(skip_zeros=0)), factors.encoded()
    return table_sums(x, w, entries, planes, *formats, kernel, channels_last)


def channels_last_floats(grad: Tensor, backend: NativeBackend) -> Tensor:
    return backend.dense(grad.contiguous(memory_format=torch.channels_last))


@operator(
    "(Tensor x, Tensor w, Tensor grad, int[] shape, SymInt[] geometry, Tensor? x_grid, Tensor? w_grids) -> Tensor"
)
def table_gradient(
    real: bool,
    x: Tensor,
    w: Tensor,
    grad: Tensor,
    shape: Sequence[int],
    geometry: Sequence[int],
    x_grid: Tensor | None,
    w_grids: Tensor | None,
) -> Tensor:
    """Returns the gradient of a table of this shape. A missing grid counts as a scale of 1."""
    out = x.new_zeros(tuple(shape), dtype=torch.float32)
    if not (real and grad.numel()):
        return out
    backend = backend_for(x.device)
    product = product_of(x, w, geometry, TableFormat(*shape))
    x = x.contiguous()
    w = w.contiguous()
    w_grids = None if w_grids is None else w_grids.contiguous()
    if backend is reference:
        reference.table_gradient(x, w, grad, product.geometry, False, x_grid, w_grids, out)
        return out
    record = product.record()
    grad = channels_last_floats(grad, backend)
    workspace = x.new_empty(backend.ask("table_gradient_bytes", record.shape, record.table))
    operands = x.data_ptr(), w.data_ptr(), floats_of(grad), record.table, address(x_grid), grids_of(w_grids)
    backend.run("table_gradient", record.shape, *operands, False, workspace.data_ptr(), out.data_ptr())
    return out
