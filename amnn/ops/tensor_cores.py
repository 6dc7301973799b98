"""An int8 convolution on tensor cores, over the features that csrc/cuda/expand.cu writes.

It is an implicit matrix product into partial int32 sums [part][pixel][output]. Levels run from the highest down, and
the sums are multiplied by 256 between them. Reading tiles from the L2 cache bounds the speed.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own.

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from .choice import Tiling, Work
from .geometry import Geometry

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


def prepare(work: Work, sizes: Sequence[int], geometry: Geometry, tiling: Tiling, constant: int) -> Callable[..., None]:
    """Compiles for the current device. The result takes a stream and the addresses of both features and the sums.

    `sizes` are the input's height and width, the output's, and the kernel's width. `constant` is added to each sum.
    """
    grid = (
        triton.cdiv(work.pixels, tiling.pixels) * triton.cdiv(work.outputs, tiling.outputs) * work.groups,
        tiling.parts,
        1,
    )
    values = (
        work.outputs,
        work.pixels,
        *sizes,
        work.taps,
        *geometry,
        tiling.parts,
        *tiling.chunks,
        constant,
        *tiling[:3],
    )
    options = {"grid": grid, "num_warps": tiling.warps, "num_stages": tiling.stages}
    kernel = feature_sums.warmup(torch.int8, torch.int8, torch.int32, *values, **options)[grid]
    return lambda stream, *addresses: kernel(*addresses, *values, stream=stream)
