"""This module computes a layer's sums through a `Tap`, on a kernel that is generated from its gates.

A sum starts at 0 and takes its taps in the order of the weight's own axes: channel, kernel row, kernel column.
"""

import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from amnn.circuits.tap import Tap, tap_at
from amnn.kernels import reference
from amnn.kernels.backends import backend_for
from amnn.kernels.geometry import Geometry
from amnn.kernels.native_backend import NativeBackend, address
from amnn.kernels.product import Product, product_of
from amnn.kernels.settings import Settings
from amnn.kernels.sliced.byte_tables import sums_by_bytes
from amnn.kernels.sliced.source import circuit_source
from amnn.native import structs
from amnn.native.binding import load
from amnn.native.build import BuildError, sliced_recipe

EXACT_SUM_MARGIN = 20  # the bits that amnn's own adder has beyond a product's

_CODES_AT_ONCE = 1 << 27  # of all taps at all pixels; this bounds the workspace
_REFERENCE_PRODUCTS_AT_ONCE = 1 << 21


@cache
def _library(tap: Tap, is_masked: bool, backend: Any) -> Any:
    """Returns the generated kernel's library, or None if the plain reference has to run."""
    if backend is reference:
        return None
    try:
        return load(sliced_recipe(backend.recipe, circuit_source(tap, is_masked)))
    except (BuildError, OSError) as error:
        message = f"amnn runs its plain reference for a netlist, which gives the same results far more slowly: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None


def _is_by_bytes(tap: Tap, is_masked: bool) -> bool:
    return tap.kept is not None and tap.is_sum_exact and not is_masked


def tap_kernel(settings: Settings, device: torch.device) -> str:
    """Returns the name of the kernel that a layer with a tap runs."""
    if settings.kernel == "reference" or backend_for(device) is reference:
        return "reference"
    return "byte tables" if _is_by_bytes(tap_at(settings.datapath.tap), bool(settings.table.skip_zeros)) else "sliced"


def _places(product: Product, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns where in padded NCHW activations each pixel's first tap lies, and each group's taps from there."""
    x = product.x
    geometry = product.geometry
    height, width = product.out_size

    def grid(*axes: tuple[int, int]) -> Tensor:
        places = torch.zeros((), dtype=torch.int32, device=device)
        for count, stride in axes:
            places = places[..., None] + torch.arange(count, dtype=torch.int32, device=device) * stride
        return places.flatten()

    plane = x.height * x.width
    corners = grid((x.images, x.channels * plane), (height, geometry.stride_h * x.width), (width, geometry.stride_w))
    kernel_axes = (product.w.height, geometry.dilation_h * x.width), (product.w.width, geometry.dilation_w)
    return corners, grid((x.channels, plane), *kernel_axes)


def _nchw(nhwc: Tensor, dtype: torch.dtype) -> Tensor:
    return nhwc.permute(0, 3, 1, 2).to(dtype).contiguous()


def _reference_sums(
    tap: Tap, x: Tensor, w: Tensor, table: Tensor | None, active: Tensor | None, product: Product
) -> Tensor:
    """Returns the sums as [output, pixel]."""
    corners, tap_offsets = (places.numpy() for places in _places(product, torch.device("cpu")))
    groups = product.geometry.groups
    rows = _nchw(x, torch.int32).cpu().numpy().ravel()
    mask = None if active is None else _nchw(active, torch.uint8).cpu().numpy().ravel()
    columns = _nchw(w, torch.int32).cpu().numpy().reshape(groups, len(w) // groups, -1).transpose(2, 0, 1)[..., None]
    entries = None if table is None else table.cpu().numpy()
    pixels_at_once = max(1, _REFERENCE_PRODUCTS_AT_ONCE // w.numel())
    sums = []
    for first in range(0, len(corners), pixels_at_once):
        places = tap_offsets.reshape(groups, -1).T[:, :, None, None] + corners[first : first + pixels_at_once]
        products = tap.products(rows[places], columns, entries)
        is_active = None if mask is None else np.broadcast_to(mask[places], products.shape).reshape(len(products), -1)
        sums.append(tap.running_sums(products.reshape(len(products), -1), is_active)[-1].reshape(len(w), -1))
    return torch.from_numpy(np.concatenate(sums, 1)).to(x.device)


def _native_sums(
    tap: Tap,
    x: Tensor,
    w: Tensor,
    table: Tensor | None,
    active: Tensor | None,
    product: Product,
    backend: NativeBackend,
) -> Tensor:
    """Returns the sums as [output, pixel]."""
    library = _library(tap, active is not None, backend)
    tile_pixels = library.tile_pixels(backend.device())
    corners, tap_offsets = _places(product, x.device)
    pixels = len(corners)
    corners = F.pad(corners, (0, -pixels % tile_pixels))
    if table is None:
        x = x ^ (int(tap.signed[0]) << (tap.bits[0] - 1))
        w = w ^ (int(tap.signed[1]) << (tap.bits[1] - 1))
    else:
        table = F.pad(table.T, (0, structs.TABLE_SIDE - len(table))).to(torch.int16).contiguous()
    mask = None if active is None else _nchw(active, torch.uint8)
    planes = corners.new_empty(len(corners) // 32 * len(tap_offsets) * library.planes_per_tap(backend.device()))
    out = x.new_empty(len(w), len(corners), dtype=torch.float32 if tap.adder is None else torch.int64)
    tensors = _nchw(x, torch.int16), mask, corners, tap_offsets, _nchw(w, torch.int32), table, planes, out
    sizes = pixels, product.geometry.groups, len(w), w[0].numel()
    backend.run("sliced_sums", structs.SlicedProduct(*map(address, tensors), *sizes), library=library)
    return out[:, :pixels]


def tap_sums(x: Tensor, w: Tensor, entries: Tensor, active: Tensor | None, settings: Settings) -> Tensor:
    """Returns the NCHW sums for padded NHWC and OHWI indices, as the hardware holds them: int64, or else float32."""
    tap = tap_at(settings.datapath.tap)
    geometry = Geometry(*settings.geometry)
    _, outputs, height, width = product_of(x, w, geometry, settings.table).out_shape
    taps = w[0].numel()
    if tap.is_sum_exact and taps > 1 << EXACT_SUM_MARGIN:
        raise ValueError(f"a sum through a netlist has at most {1 << EXACT_SUM_MARGIN} taps, not {taps}")
    if x.shape[1:].numel() >= 1 << 31:
        raise ValueError(f"an input to a netlist has fewer than 2^31 values in each image, not {x.shape[1:].numel()}")
    if not len(x) or _is_by_bytes(tap, active is not None):
        total = x.new_zeros(len(x), height, width, outputs, dtype=torch.int64).permute(0, 3, 1, 2)
        return sums_by_bytes(tap, x, w, settings, total) if len(x) else total

    table = reference.integer_entries(entries, settings.table, None) if tap.multiplier is None else None
    backend: Any = reference if settings.kernel == "reference" else backend_for(x.device)
    has_kernel = _library(tap, active is not None, backend) is not None
    images = max(1, _CODES_AT_ONCE // max(height * width * taps * geometry.groups, x[0].numel()))
    parts = []
    for first in range(0, len(x), images):
        part = x[first : first + images]
        mask = None if active is None else active[first : first + images]
        operands = tap, part, w, table, mask, product_of(part, w, geometry, settings.table)
        parts.append(_native_sums(*operands, backend) if has_kernel else _reference_sums(*operands))
    sums = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    return sums.unflatten(1, (len(x), height, width)).transpose(0, 1)
