"""This module decides which kernel runs a convolution. The rates were measured on an H100."""

from functools import lru_cache
from math import ceil
from typing import NamedTuple

from amnn.kernels.settings import KERNELS, NARROW_DEPTH, FactorLayout

_SLAB_GROUP_OUTPUTS = 4  # in narrower groups most of a slab would go unread
_SLAB_CPU_PIXELS = 48  # with fewer pixels, filling a slab costs more than direct lookups
_SCALED_TAPS = 128  # as in csrc/cuda/kernel_scales_conv.cu
_SLAB_SHARED_BYTES = 65536  # kSlabBytes of csrc/cuda/slab.cuh
_SCALES_SHARED_BYTES = 1152  # that a slab with per-kernel scales needs besides: kStaticBytes of kernel_scales_conv.cu
_CPU_WIDTH = 8  # planes that take as long as the slab kernel

# Per microsecond.
_SLAB_PRODUCTS = 12.4e6
_PLANE_PRODUCTS = 750e6
_PACK_LOOKUPS = 3.5e6  # each gives four planes of one activation


class Work(NamedTuple):
    """The size of a convolution; `channels` and `outputs` are those of one group."""

    in_pixels: int
    pixels: int
    groups: int
    channels: int
    outputs: int
    taps: int

    @property
    def index_bytes(self) -> int:
        """The bytes of the activations, whose windows are copied out unless a tap fills whole loads of 16 bytes."""
        unfolded = self.pixels * _padded(self.taps * self.channels, 64)
        return self.groups * (unfolded if self.channels % 16 else self.in_pixels * self.channels)


class Machine(NamedTuple):
    """A device as the choice of kernel sees it. `kind` is "cuda", "cpu" or, without kernels, "reference"."""

    kind: str
    int8_products: bool = False  # tensor cores, or VNNI
    multiprocessors: int = 1
    shared_bytes: int = 0


def check_kernel(name: str) -> None:
    if name not in KERNELS:
        raise ValueError(f"unknown kernel {name!r}; choose from {', '.join(KERNELS)}")


def _padded(size: int, unit: int) -> int:
    return ceil(size / unit) * unit


def _factored_is_faster(work: Work, widths: tuple[int, ...], machine: Machine) -> bool:
    if machine.kind == "cpu":  # expanding costs about as much as multiplying with 32 outputs
        return sum(widths) * (1 + 32 * work.in_pixels / max(work.pixels * work.taps * work.outputs, 1)) <= _CPU_WIDTH
    outputs = min(128, max(16, 1 << (work.outputs - 1).bit_length()))  # of a tile, as in csrc/cuda/factored_conv.cu
    lookups = _padded(work.pixels, 256) * _padded(work.taps * work.channels, 64) * ceil(work.outputs / outputs)
    factored = lookups * max(
        outputs * sum(widths) / _PLANE_PRODUCTS, sum(ceil(width / 4) for width in widths) / _PACK_LOOKUPS
    )
    slabs = ceil(work.outputs / 16) * ceil(work.channels / 4) * work.taps
    return factored < 64 * slabs * (work.pixels + 512 * ceil(work.pixels / 2048)) / _SLAB_PRODUCTS


def _obstacles(work: Work, per_kernel: bool, layout: FactorLayout, machine: Machine) -> dict[str, str]:
    """Returns the reason for each kernel that cannot run."""
    if machine.kind == "reference":
        return dict.fromkeys(("factored", "slab", "direct"), "no kernels are built for this device")
    obstacles = {}
    depth = work.taps * work.channels
    if per_kernel:
        obstacles["factored"] = "it takes no per-kernel scales"
        unfit = work.taps > _SCALED_TAPS or (work.groups > 1 and work.outputs % 4) or work.in_pixels >= 2**31
        if machine.kind == "cuda" and unfit:
            obstacles["slab"] = f"with per-kernel scales it takes up to {_SCALED_TAPS} taps, and groups of 4n outputs"
    slab_bytes = _SLAB_SHARED_BYTES + _SCALES_SHARED_BYTES if per_kernel else _SLAB_SHARED_BYTES
    if machine.kind == "cuda" and machine.shared_bytes < slab_bytes:
        obstacles["slab"] = f"it needs {slab_bytes} bytes of shared memory, and the card has {machine.shared_bytes}"
    if machine.kind == "cuda" and (work.taps if per_kernel else depth) > NARROW_DEPTH:
        obstacles["direct"] = f"on a GPU it sums at most {NARROW_DEPTH} products with one scale"
    if not machine.int8_products:
        obstacles["factored"] = "it needs a GPU of compute capability 8.0 or later, or a CPU with AVX-512 VNNI"
    elif not layout.planes:
        obstacles["factored"] = (
            "it needs a fixed table of low rank without skip_zeros or, on a GPU, an operand of 4 bits"
        )
    elif max(layout.reach, 65535) * depth >= 2**31 or work.pixels >= 2**30 or work.index_bytes >= 2**35:
        obstacles["factored"] = "the layer is too large for its 32-bit sums and positions"
    return obstacles


@lru_cache(maxsize=4096)
def choose_kernel(work: Work, per_kernel: bool, layout: FactorLayout, machine: Machine, wanted: str) -> str:
    """Returns the fastest kernel, or `wanted` if that one can run. `layout` is that of the table's factors."""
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
