"""This module computes the operands' gradients from a table with a value for each pair of indices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from amnn.kernels import reference
from amnn.kernels.backends import backend_for, runs_gpu_kernels
from amnn.kernels.geometry import Padding
from amnn.kernels.native_backend import floats_of, grids_of
from amnn.kernels.product import Product, channels_last_floats, product_of
from amnn.kernels.settings import OFFSET, SCALE, TableFormat
from amnn.native import structs
from amnn.native.registry import operator
from amnn.native.structs import TABLE_SIDE


def _whole(values: Tensor) -> Tensor:
    """Returns the table padded to 256 x 256, so that no byte can index outside it."""
    return pad(values, (0, TABLE_SIDE - values.shape[1], 0, TABLE_SIDE - values.shape[0])).contiguous()


def _input_gradient_on_gpu(
    backend: Any, product: Product, tensors: Sequence[Tensor], w_grids: Tensor, crop: Padding, out: Tensor
) -> None:
    """Lays the operands out as pair_gradient.cu describes."""
    x, w, grad, slopes = tensors
    geometry = product.geometry
    outputs = product.w.images
    channels = product.w.channels
    low, high = slopes.aminmax()
    step = ((high - low) / 65535).clamp(min=1e-30)
    fixed = _whole(((slopes.T - low) / step).round().int()).to(torch.uint16)
    scale, offset = (w_grids[..., field].expand(outputs, -1) for field in (SCALE, OFFSET))
    coefficients = torch.stack([scale * step, scale * (low + 32768 * step) + offset], 2)
    per_kernel = w_grids.shape[1] > 1
    coefficients = pad(coefficients, (0, 0, 0, -channels % 4)) if per_kernel else coefficients
    words = pad(w, (0, -channels % 4)).view(geometry.groups, outputs // geometry.groups, -1, (channels + 3) // 4, 4)
    # The gradient gets zeros wherever a tap could reach past it.
    kernel = (product.w.height, product.w.width)
    size = (product.x.height, product.x.width)
    sides = list(zip(kernel, geometry.dilation, geometry.stride, size, product.out_size, strict=True))
    top, left = (((taps - 1) * dilation) // stride for taps, dilation, stride, _, _ in sides)
    bottom, right = (side // stride + 2 - near_side for _, _, stride, side, near_side in sides)
    planes = pad(grad.transpose(0, 1).float(), (left, right, top, bottom)).contiguous()
    region = structs.Region(crop.top, crop.left, *out.shape[1:3], top, left, *planes.shape[2:])
    operands = x, words.permute(0, 3, 2, 1, 4).contiguous(), planes, fixed, coefficients, out
    addresses = structs.PairOperands(*map(Tensor.data_ptr, operands))
    backend.run("pair_input_gradient", product.record().shape, region, addresses, per_kernel)


@operator("(Tensor x, Tensor w, Tensor grad, Tensor slopes, Tensor w_grids, int[] geometry, int[] crop) -> Tensor")
def pair_input_gradient(
    real: bool,
    x: Tensor,
    w: Tensor,
    grad: Tensor,
    slopes: Tensor,
    w_grids: Tensor,
    geometry: Sequence[int],
    crop: Sequence[int],
) -> Tensor:
    """Returns the NHWC gradient of the padded input less a border, where `slopes` holds dT/dx for each pair."""
    border = Padding(*crop)
    images, height, width, channels = x.shape
    shape = images, height - border.top - border.bottom, width - border.left - border.right, channels
    out = x.new_empty(shape, dtype=torch.float32)
    if not (real and out.numel()):
        return out
    backend = backend_for(x.device)
    product = product_of(x, w, geometry, TableFormat(*slopes.shape))
    x = x.contiguous()
    w = w.contiguous()
    slopes = slopes.float()
    w_grids = w_grids.contiguous()
    if backend is reference:
        reference.pair_input_gradient(x, w, grad, slopes, w_grids, product.geometry, border, out)
    elif x.is_cuda:
        _input_gradient_on_gpu(backend, product, (x, w, grad, slopes), w_grids, border, out)
    else:
        operands = (x, w, channels_last_floats(grad, backend), _whole(slopes))
        padded = out.new_empty(x.shape)
        addresses = *map(Tensor.data_ptr, operands), grids_of(w_grids), padded.data_ptr()
        backend.run("pair_input_gradient", product.record().shape, *addresses)
        out.copy_(padded.narrow(1, border.top, out.shape[1]).narrow(2, border.left, out.shape[2]))
    return out


@operator("(Tensor x, Tensor w, Tensor grad, Tensor values, int[] geometry) -> Tensor")
def pair_weight_gradient(
    real: bool, x: Tensor, w: Tensor, grad: Tensor, values: Tensor, geometry: Sequence[int]
) -> Tensor:
    """Returns, for each OHWI weight, the sum over its taps of `grad` times the value of their pair."""
    out = x.new_zeros(w.shape, dtype=torch.float32)
    if not (real and grad.numel()):
        return out
    backend = backend_for(x.device)
    product = product_of(x, w, geometry, TableFormat(*values.shape))
    x = x.contiguous()
    w = w.contiguous()
    values = values.float()
    if backend is reference:
        reference.pair_weight_gradient(x, w, grad, values, product.geometry, out)
        return out
    record = product.record()
    grad = channels_last_floats(grad, backend)
    if not x.is_cuda:
        operands = x, w, grad, _whole(values), out
        backend.run("pair_weight_gradient", record.shape, *map(Tensor.data_ptr, operands))
        return out
    workspace = x.new_empty(backend.ask("table_gradient_bytes", record.shape, record.table))
    by_column = values.T.contiguous()
    parts = out.new_empty(backend.ask("pair_weight_gradient_parts", record.shape, record.table), *out.shape)
    others = map(Tensor.data_ptr, (by_column, workspace, parts))
    backend.run(
        "pair_weight_gradient", record.shape, x.data_ptr(), w.data_ptr(), floats_of(grad), record.table, *others
    )
    return torch.sum(parts, 0, out=out)


def _flat(values: Tensor) -> Any:
    return structs.Floats(values.data_ptr(), structs.DTYPES[values.dtype])


def _has_factor_kernels(indices: Tensor, dtype: torch.dtype) -> bool:
    return runs_gpu_kernels(indices) and dtype in structs.DTYPES


@operator("(Tensor indices, Tensor factors, ScalarType dtype) -> Tensor")
def spread_factors(real: bool, indices: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns each index's row of the float32 `factors`, along a new last dimension."""
    if real and not _has_factor_kernels(indices, dtype):
        return embedding(indices.int(), factors.to(dtype))
    stack = indices.new_empty(*indices.shape, factors.shape[1], dtype=dtype)
    if real:
        indices = indices.contiguous()
        factors = factors.contiguous()
        operands = indices.data_ptr(), indices.numel(), factors.data_ptr(), factors.shape[1]
        backend_for(indices.device).run("spread_factors", *operands, _flat(stack))
    return stack


@operator("(Tensor indices, Tensor factors, Tensor stack, ScalarType dtype) -> Tensor")
def weigh_by_factors(real: bool, indices: Tensor, factors: Tensor, stack: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the dot products of each index's row of the float32 `factors` with the last dimension of the stack."""
    out = stack.new_empty(indices.shape, dtype=dtype)
    if real and not _has_factor_kernels(indices, stack.dtype):
        out.copy_(torch.einsum("...r,...r", embedding(indices.int(), factors.to(dtype)), stack.to(dtype)))
    elif real:
        indices, factors, stack = (tensor.contiguous() for tensor in (indices, factors, stack))
        operands = indices.data_ptr(), indices.numel(), factors.data_ptr(), factors.shape[1]
        backend_for(indices.device).run("weigh_by_factors", *operands, _flat(stack), _flat(out))
    return out
