"""This module adds up the entries of a table whose operands have `numbers`. Entries may be wider than 16 bits.

A sum is an exact integer wherever 64 bits hold it, and otherwise float32 in the order of the weight's own axes. With
block scales each block is summed like that. Its sum is rounded to float32, multiplied by the product of its two scales,
and added to a float32 total, in the order of block, kernel row and kernel column.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from amnn.kernels import reference
from amnn.kernels.backends import backend_for
from amnn.kernels.native_backend import address
from amnn.kernels.numbers.block_sums import run_block_kernel, suits_block_kernel
from amnn.kernels.numbers.limbs import joined, limbs_of
from amnn.kernels.numbers.wide_factors import MOST_ENTRY_BITS
from amnn.kernels.plans.saved import Operand
from amnn.kernels.product import Product, product_of
from amnn.kernels.settings import Settings
from amnn.native import structs

_PRODUCTS_AT_ONCE = 1 << 22


def part_type(settings: Settings, taps: int) -> torch.dtype:
    """Returns the type in which a block's entries are added up, or without blocks all `taps` of a sum."""
    datapath = settings.datapath
    bits = datapath.entry_bits + ((datapath.block or taps) - 1).bit_length()
    if datapath.block and bits <= 32:
        return torch.int32
    return torch.int64 if bits <= 64 else torch.float32


def runs_in_limbs(settings: Settings, taps: int, is_masked: bool) -> bool:
    """Returns whether the table is summed in limbs."""
    is_plain = not settings.datapath.block and not is_masked and part_type(settings, taps) == torch.int64
    return is_plain and settings.datapath.entry_bits <= MOST_ENTRY_BITS


def _reference_sums(x: Operand, w: Operand, table: Tensor, active: Tensor | None, product: Product) -> Tensor:
    """Returns the sums as [pixel, group, output]. It is the specification of csrc/wide.h."""
    geometry = product.geometry
    rows = x.indices.long() if active is None else x.indices.long().where(active, len(table))
    table = F.pad(table, (0, 0, 0, 1))  # a row of zeros for the taps that are not active

    def in_order(total: Tensor, terms: Tensor) -> Tensor:
        if not terms.is_floating_point():
            return total + terms.sum(-1)
        for term in terms.unbind(-1):
            total = total + term
        return total

    total = table.new_zeros(())
    if x.blocks is None or w.blocks is None:
        per_channel = product.work.pixels * product.w.images * product.work.taps
        for _, a, b in reference.windows(rows, w.indices, geometry, max(1, _PRODUCTS_AT_ONCE // per_channel)):
            total = in_order(total, table[a, b].flatten(-2))
        return total
    scale_bits = [blocks.scales.flatten(3).view(torch.int32) for blocks in (x.blocks, w.blocks)]
    both = zip(
        reference.windows(rows, w.indices, geometry, x.blocks.size),
        reference.windows(scale_bits[0], scale_bits[1], geometry, 1),
        strict=True,
    )
    total = total.float()
    for (_, a, b), (_, *block_scales) in both:
        x_scales, w_scales = (bits[..., 0, :].int().view(torch.float32) for bits in block_scales)
        parts = in_order(table.new_zeros(()), table[a, b].mT)
        total = in_order(total, parts.float() * (x_scales * w_scales))
    return total


def entry_sums(
    x: Operand, w: Operand, entries: Tensor, planes: Tensor | None, active: Tensor | None, settings: Settings
) -> Tensor:
    """Returns the NCHW sums of the entries of the active taps: exact integers, or else float32."""
    taps = w.indices[0].numel()
    if settings.table.skip_zeros:
        assert x.levels is not None
        entries = entries.where(x.levels[:, None] != 0, 0)
        planes = None
    if runs_in_limbs(settings, taps, active is not None):
        return joined(limbs_of(x.indices, w.indices, entries, planes, settings))

    if entries.dtype == torch.float32:
        entries = reference.integer_entries(entries, settings.table, None)
    table = entries.to(part_type(settings, taps)).contiguous()
    product = product_of(x.indices, w.indices, settings.geometry, settings.table)
    images, outputs, height, width = product.out_shape
    out = table.new_empty(images, height, width, outputs, dtype=table.dtype if x.blocks is None else torch.float32)
    backend: Any = reference if settings.kernel == "reference" else backend_for(x.indices.device)
    if out.numel() and backend is reference:
        out.copy_(_reference_sums(x, w, table, active, product).view(out.shape))
    elif out.numel():
        mask = None if active is None else active.contiguous()
        x_blocks, w_blocks = (None if operand.blocks is None else operand.blocks.scales for operand in (x, w))
        tensors = x.indices, w.indices, mask, table, x_blocks, w_blocks, out
        sizes = structs.DTYPES[table.dtype], *table.shape, settings.datapath.block
        record = structs.WideProduct(product.record().shape, *map(address, tensors), *sizes)
        if planes is not None and suits_block_kernel(product.work, settings, backend.machine):
            run_block_kernel(backend, record, planes, settings)
        else:
            backend.run("wide_sums", record)
    return out.permute(0, 3, 1, 2)
