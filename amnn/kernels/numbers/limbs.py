"""This module sums a table of up to 48 bits exactly, in limbs that the kernels for narrower tables can make."""

from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amnn.kernels.backends import backend_for
from amnn.kernels.choice import choose_kernel
from amnn.kernels.factorization import ONE_HOT_SIDE
from amnn.kernels.product import Product, choose, integer_sums, product_of
from amnn.kernels.settings import NO_FACTORS, FactorLayout, Settings, TableFormat, code_range

_SLICE_BITS = 16  # of the entries that the kernels for integer tables take
_WIDE_SLAB_PIXELS = 1024  # with fewer, most of that kernel's tile is empty


class Limb(NamedTuple):
    """NCHW integers that lie channels-last in memory. Moved up by their shifts, all limbs add up to the sums."""

    sums: Tensor
    shift: int


def _slice_format(settings: Settings, is_top: bool) -> TableFormat:
    low, high = code_range(_SLICE_BITS, signed=is_top)
    return settings.table._replace(low=low, high=high)


def _one_level(reach: int, width: int) -> FactorLayout:
    return FactorLayout(reach, (0, 0, 0, width))


def _has_usable_factors(settings: Settings) -> bool:
    return settings.factors.planes > 0 and not settings.table.skip_zeros and min(settings.table.shape) > ONE_HOT_SIDE


def limb_kernel(product: Product, settings: Settings, backend: Any) -> str:
    """Returns the name of the kernel that makes the limbs."""
    if settings.table.is_narrow:
        return choose(product, backend).kernel
    slices = ceil(settings.datapath.entry_bits / _SLICE_BITS)
    work = product.work
    machine = backend.machine
    factors = settings.factors
    if _has_usable_factors(settings):
        for_each_slice = _one_level(factors.reach, ceil(factors.planes / slices))
        if choose_kernel(work, False, for_each_slice, machine, settings.kernel) == "factored":
            return "factored"
    kernel = choose(product._replace(factors=NO_FACTORS, table=_slice_format(settings, False)), backend).kernel
    suits_wide_slab = machine.kind == "cuda" and settings.datapath.has_short_rows and work.channels % 4 == 0
    is_large = work.pixels >= _WIDE_SLAB_PIXELS and work.in_pixels < 2**31
    if kernel == "slab" and settings.kernel == "auto" and slices > 2 and suits_wide_slab and is_large:
        return "wide slab"
    return kernel


def _by_levels(x: Tensor, w: Tensor, planes: Tensor, settings: Settings) -> list[Limb]:
    widths = settings.factors.widths
    unread_entries = x.new_empty(settings.table.shape, dtype=torch.int32)
    limbs = []
    for position, level_planes in enumerate(planes.split([2 * ceil(width / 4) for width in widths])):
        if widths[position]:
            factors = _one_level(settings.factors.reach, widths[position])
            options: Any = {"channels_last": True, "kernel": "factored", "planes": level_planes, "factors": factors}
            sums = integer_sums(x, w, unread_entries, settings.table, settings.geometry, **options)
            limbs.append(Limb(sums, 8 * (len(widths) - 1 - position)))
    return limbs


def _by_slices(x: Tensor, w: Tensor, entries: Tensor, settings: Settings) -> list[Limb]:
    whole = entries.long()
    limbs: list[Limb] = []
    for shift in reversed(range(0, settings.datapath.entry_bits, _SLICE_BITS)):
        table = _slice_format(settings, is_top=not limbs)
        part = whole >> shift & table.high if limbs else whole >> shift
        sums = integer_sums(x, w, part.int(), table, settings.geometry, channels_last=True, kernel=settings.kernel)
        limbs.append(Limb(sums, shift))
    return limbs


def _by_wide_slab(x: Tensor, w: Tensor, entries: Tensor, product: Product, entry_bits: int) -> Limb:
    backend = backend_for(x.device)
    shape = product.record().shape
    out = torch.empty(product.out_shape, dtype=torch.int64, device=x.device, memory_format=torch.channels_last)
    workspace = x.new_empty(backend.ask("wide_slab_bytes", shape, entry_bits))
    entries = entries.contiguous()
    operands = x.data_ptr(), w.data_ptr(), entries.data_ptr(), *entries.shape, entry_bits
    backend.run("wide_slab", shape, *operands, out.data_ptr(), workspace.data_ptr())
    return Limb(out, 0)


def limbs_of(x: Tensor, w: Tensor, entries: Tensor, planes: Tensor | None, settings: Settings) -> list[Limb]:
    """Returns the limbs of the sums of entries, for contiguous padded NHWC and OHWI indices."""
    if entries.dtype != torch.float64:
        factors = NO_FACTORS if planes is None else settings.factors
        options: Any = {"channels_last": True, "kernel": settings.kernel, "planes": planes, "factors": factors}
        return [Limb(integer_sums(x, w, entries, settings.table, settings.geometry, **options), 0)]
    product = product_of(x, w, settings.geometry, settings.table)._replace(kernel=settings.kernel)
    kernel = limb_kernel(product, settings, backend_for(x.device))
    if kernel == "factored" and _has_usable_factors(settings):  # or else a narrow operand becomes one-hot
        assert planes is not None
        return _by_levels(x, w, planes, settings)
    if kernel == "wide slab":
        return [_by_wide_slab(x, w, entries, product, settings.datapath.entry_bits)]
    return _by_slices(x, w, entries, settings)


def joined(limbs: list[Limb]) -> Tensor:
    """Returns the sums. The limbs come with the highest first."""
    total, shift = limbs[0]
    for limb in limbs[1:]:
        total = torch.add(limb.sums, total.long(), alpha=1 << shift - limb.shift)
        shift = limb.shift
    return total.long() << shift if shift else total
