"""Which backend serves a device, and which of its kernels a convolution."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from . import reference
from .build import BuildError
from .cpu import CpuBackend
from .cuda import CudaBackend
from .formats import NARROW_DEPTH

KERNELS = ("auto", "slab", "direct", "reference")

_CPU_BACKENDS = ("reference", "portable", "avx2", "avx512")
_SLAB_GROUP_OUTPUTS = 4  # in narrower groups most of a slab would go unread
_SLAB_CPU_PIXELS = 48  # with fewer pixels, filling a slab costs more than direct lookups

_forced = os.environ.get("AMNN_BACKEND") or "auto"


def cpu_backends() -> tuple[str, ...]:
    """The backends that this processor can run, slowest first."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    return _CPU_BACKENDS[: _CPU_BACKENDS.index(best if best in _CPU_BACKENDS else "portable") + 1]


@cache
def _load(device: torch.device, forced: str) -> Any:
    if forced not in ("auto", *cpu_backends()):
        raise ValueError(f"AMNN_BACKEND is {forced!r}; this machine runs auto, {', '.join(cpu_backends())}")
    try:
        if forced != "reference" and device.type == "cpu":
            return CpuBackend(cpu_backends()[-1] if forced == "auto" else forced)
        if forced != "reference" and device.type == "cuda":
            return CudaBackend(torch.cuda.current_device() if device.index is None else device.index)
    except (BuildError, OSError) as error:
        message = f"amnn runs its plain reference on {device}, which gives the same results far more slowly: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return reference


def backend_for(device: torch.device) -> Any:
    """An object with the functions of `reference`. The first call for a device builds its kernels."""
    return _load(device, _forced)


@contextmanager
def forced_backend(name: str) -> Iterator[None]:
    """What the variable AMNN_BACKEND does, for tests and benchmarks."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def choose_kernel(
    device: torch.device, w_shape: Sequence[int], groups: int, pixels: int, per_kernel: bool, wanted: str
) -> str:
    """The fastest kernel for OHWI weights of this shape, or `wanted` if that one can run."""
    outputs, height, width, channels = w_shape
    obstacles = {}
    if backend_for(device) is reference:
        obstacles = dict.fromkeys(("slab", "direct"), f"no kernels are built for {device}")
    elif device.type == "cuda":
        if per_kernel:
            obstacles["slab"] = "on a GPU it takes no per-kernel scales"
        if height * width * (1 if per_kernel else channels) > NARROW_DEPTH:
            obstacles["direct"] = f"on a GPU it sums at most {NARROW_DEPTH} products with one scale"
    if wanted in obstacles:
        raise ValueError(f"the {wanted} kernel cannot run this layer: {obstacles[wanted]}; use kernel='auto'")
    if wanted != "auto":
        return wanted
    narrow = outputs // groups < _SLAB_GROUP_OUTPUTS or (device.type == "cpu" and pixels < _SLAB_CPU_PIXELS)
    order = ("direct", "slab") if narrow else ("slab", "direct")
    return next((kernel for kernel in order if kernel not in obstacles), "reference")
