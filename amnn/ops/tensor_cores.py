"""An int8 convolution on tensor cores, over the features that csrc/cuda/expand.cu writes.

It is an implicit matrix product into partial int32 sums [part][pixel][output]. Levels run from the highest down, and
the sums are multiplied by 256 between them. Reading tiles from the L2 cache bounds the speed.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own.

import ctypes
from typing import Any

import torch
import triton
import triton.language as tl

from . import records
from .choice import Tiling, Work
from .internals import triton_function

# Sizes are in chunks of CHUNK bytes, so alignment is known without compiling a variant for each of their values.
_SIZES = [
    *("pixels", "height", "width", "out_h", "out_w", "kernel_w", "taps", "stride_h", "stride_w"),
    *("dilation_h", "dilation_w", "groups", "parts", "chunks_3", "chunks_2", "chunks_1", "chunks_0", "constant"),
]


@triton.jit(do_not_specialize=_SIZES)
def feature_sums(
    x, w, partials, group_outputs,
    pixels, height, width, out_h, out_w, kernel_w, taps, stride_h, stride_w,
    dilation_h, dilation_w, groups, parts, chunks_3, chunks_2, chunks_1, chunks_0, constant,
    PIXELS: tl.constexpr, OUTPUTS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    output_tiles = tl.cdiv(group_outputs, OUTPUTS)
    job, part = tl.program_id(0), tl.program_id(1)
    group = job // output_tiles % groups
    pixel = job // output_tiles // groups * PIXELS + tl.arange(0, PIXELS)
    output = job % output_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    run = chunks_3 + chunks_2 + chunks_1 + chunks_0

    inside = tl.minimum(pixel, pixels - 1)
    row = inside // out_w
    corner = ((row // out_h).to(tl.int64) * height + row % out_h * stride_h) * width + inside % out_w * stride_w
    kernel = (group * group_outputs + tl.minimum(output, group_outputs - 1)).to(tl.int64)
    x += ((corner * groups + group) * run * CHUNK)[:, None] + tl.arange(0, CHUNK)[None, :]
    w += (kernel * taps * run * CHUNK)[None, :] + tl.arange(0, CHUNK)[:, None]

    sums = tl.zeros((PIXELS, OUTPUTS), tl.int32)
    first = 0
    for level in range(4):
        chunks = tl.where(level < 2, tl.where(level == 0, chunks_3, chunks_2), tl.where(level == 2, chunks_1, chunks_0))
        steps = taps * chunks
        sums *= 256
        for step in range(steps * part // parts, steps * (part + 1) // parts):
            tap = step // chunks
            chunk = first + step - tap * chunks
            tap_h = tap // kernel_w
            moved = (tap_h * dilation_h).to(tl.int64) * width + (tap - tap_h * kernel_w) * dilation_w
            features = tl.load(x + (moved * groups * run + chunk) * CHUNK)
            sums = tl.dot(features, tl.load(w + (tap * run + chunk) * CHUNK), sums, out_dtype=tl.int32)
        first += chunks

    sums += tl.where(part == 0, constant, 0)
    rows = ((part.to(tl.int64) * pixels + pixel) * groups + group) * group_outputs
    stored = (pixel < pixels)[:, None] & (output < group_outputs)[None, :]
    tl.store(partials + rows[:, None] + output[None, :], sums, stored)


def compiled(work: Work, shape: Any, tiling: Tiling, constant: int) -> Any:
    """The `TensorCores` record with which csrc/cuda/product.cu launches the kernel on the current GPU.

    `shape` is a `Geometry` record, and `constant` is added to each sum.
    """
    blocks = triton.cdiv(work.pixels, tiling.pixels) * triton.cdiv(work.outputs, tiling.outputs) * work.groups
    sizes = {
        "group_outputs": work.outputs,
        "pixels": work.pixels,
        "taps": work.taps,
        "parts": tiling.parts,
        "constant": constant,
        **{f"chunks_{level}": chunks for level, chunks in zip((3, 2, 1, 0), tiling.chunks, strict=True)},
    }
    values = {name: sizes[name] if name in sizes else getattr(shape, name) for name in ("group_outputs", *_SIZES)}
    kernel = feature_sums.warmup(
        *(torch.int8, torch.int8, torch.int32, *values.values(), tiling.pixels, tiling.outputs, tiling.chunk),
        grid=(blocks, tiling.parts, 1),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    passed = [value for name, value in values.items() if kernel.src.signature[name] != "constexpr"]
    launch = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernel, ctypes.c_void_p).value
    block = 32 * kernel.metadata.num_warps, kernel.metadata.shared
    return records.TensorCores(
        launch, triton_function(kernel), blocks, tiling.parts, *block, len(passed), tuple(passed)
    )
