"""Which kernel runs a convolution, and with which tiles. The rates were measured on an H100."""

from functools import lru_cache
from importlib.util import find_spec
from math import ceil
from typing import NamedTuple

from .settings import KERNELS, NARROW_DEPTH, FactorLayout

_SLAB_GROUP_OUTPUTS = 4  # in narrower groups most of a slab would go unread
_SLAB_CPU_PIXELS = 48  # with fewer pixels, filling a slab costs more than direct lookups
_CPU_WIDTH = 8  # planes that take as long as the slab kernel

# Per microsecond.
_SLAB_PRODUCTS = 12.4e6
_WRITTEN_FEATURES, _WRITTEN_SHORT_RUNS = 2e6, 0.6e6  # bytes; runs are short below 32 channels
_READ_FEATURES, _READ_SHORT_CHUNKS = 4.5e6, 2.3e6  # bytes, once for each tile of outputs


class Work(NamedTuple):
    """The size of a convolution; `channels` and `outputs` are those of one group."""

    in_pixels: int
    pixels: int
    groups: int
    channels: int
    outputs: int
    taps: int


class Machine(NamedTuple):
    """`kind` is "cuda", "cpu" or, without kernels, "reference"."""

    kind: str
    int8_products: bool = False  # tensor cores, or VNNI
    multiprocessors: int = 1
    shared_bytes: int = 0
    major: int = 0  # of the compute capability


class Tiling(NamedTuple):
    """For the factored kernel. `chunks` counts, for each level, the `chunk` bytes that one tap's features take."""

    pixels: int
    outputs: int
    chunk: int
    chunks: tuple[int, ...]
    parts: int
    warps: int
    stages: int


def check_kernel(name: str) -> None:
    if name not in KERNELS:
        raise ValueError(f"unknown kernel {name!r}; choose from {', '.join(KERNELS)}")


def has_tensor_cores(major: int) -> bool:
    return major >= 8 and find_spec("triton") is not None


@lru_cache(maxsize=4096)
def choose_tiling(work: Work, widths: tuple[int, ...], machine: Machine) -> Tiling:
    depths = [width * ceil(work.channels / 4) * 4 for width in widths]
    overhead = {128: 1.0, 64: 1.15, 32: 1.6}  # of shorter chunks, against the padding of longer ones
    chunk = min(overhead, key=lambda size: overhead[size] * size * sum(ceil(depth / size) for depth in depths))
    chunks = tuple(ceil(depth / chunk) for depth in depths)
    outputs = 128 if work.outputs > 64 else 64 if work.outputs > 32 else 32
    pixels = 128 if work.pixels > 64 else 64
    tiles = ceil(work.pixels / pixels) * ceil(work.outputs / outputs) * work.groups
    parts = max(1, min(2 * machine.multiprocessors // max(tiles, 1), work.taps * sum(chunks) // 16, 16))
    stages = max(2, min(3, machine.shared_bytes // ((pixels + outputs) * chunk)))
    warps = 8 if machine.major == 8 and pixels == outputs == 128 else 4  # with 4, that tile spills registers there
    return Tiling(pixels, outputs, chunk, chunks, parts, warps, stages)


def _factored_is_faster(work: Work, widths: tuple[int, ...], machine: Machine) -> bool:
    if machine.kind == "cpu":  # expanding costs about as much as multiplying with 32 outputs
        return sum(widths) * (1 + 32 * work.in_pixels / max(work.pixels * work.taps * work.outputs, 1)) <= _CPU_WIDTH
    tiling = choose_tiling(work, widths, machine)
    run = tiling.chunk * sum(tiling.chunks)
    written = (work.in_pixels + work.outputs * work.taps) * run
    read = ceil(work.pixels / tiling.pixels) * tiling.pixels * ceil(work.outputs / tiling.outputs) * work.taps * run
    factored = written / (_WRITTEN_FEATURES if work.channels >= 32 else _WRITTEN_SHORT_RUNS)
    factored += read / (_READ_FEATURES if tiling.chunk > 32 else _READ_SHORT_CHUNKS)
    slabs = ceil(work.outputs / 16) * ceil(work.channels / 4) * work.taps
    return factored < 64 * slabs * (work.pixels + 512 * ceil(work.pixels / 2048)) / _SLAB_PRODUCTS


def _obstacles(work: Work, per_kernel: bool, layout: FactorLayout, machine: Machine) -> dict[str, str]:
    """Why kernels cannot run."""
    if machine.kind == "reference":
        return dict.fromkeys(("factored", "slab", "direct"), "no kernels are built for this device")
    found, depth = {}, work.taps * work.channels
    if per_kernel:
        found = dict.fromkeys(
            ("factored", "slab") if machine.kind == "cuda" else ("factored",), "it takes no per-kernel scales"
        )
    if machine.kind == "cuda" and (work.taps if per_kernel else depth) > NARROW_DEPTH:
        found["direct"] = f"on a GPU it sums at most {NARROW_DEPTH} products with one scale"
    if not machine.int8_products:
        found["factored"] = "it needs Triton and a GPU of compute capability 8.0 or later, or a CPU with AVX-512 VNNI"
    elif not layout.planes:
        found["factored"] = "it needs a fixed table of low rank without skip_zeros or, on a GPU, an operand of 4 bits"
    elif max(layout.reach, 65535) * depth >= 2**31 or work.pixels >= 2**30:
        found["factored"] = "the layer is too large for its 32-bit sums"
    return found


@lru_cache(maxsize=4096)
def choose_kernel(work: Work, per_kernel: bool, layout: FactorLayout, machine: Machine, wanted: str) -> str:
    """The fastest kernel, or `wanted` if that one can run. `layout` is that of the table's factors."""
    check_kernel(wanted)
    obstacles = _obstacles(work, per_kernel, layout, machine)
    if wanted in obstacles:
        raise ValueError(f"the {wanted} kernel cannot run this layer: {obstacles[wanted]}; use kernel='auto'")
    if wanted != "auto":
        return wanted
    if work.outputs < _SLAB_GROUP_OUTPUTS or (machine.kind == "cpu" and work.pixels < _SLAB_CPU_PIXELS):
        order = ["direct", "slab"]
    elif "factored" not in obstacles and _factored_is_faster(work, layout.widths, machine):
        order = ["factored"]
    else:
        order = ["slab", "direct"]
    return next((kernel for kernel in order if kernel not in obstacles), "reference")
