"""This module decides which backend serves a device."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from amnn.kernels import reference
from amnn.kernels.native_backend import CpuBackend, CudaBackend
from amnn.native.build import BuildError

_CPU_BACKENDS = ("reference", "portable", "avx2", "avx512")

_forced = os.environ.get("AMNN_BACKEND") or "auto"


def cpu_backends() -> tuple[str, ...]:
    """Returns the backends that this processor can run, slowest first."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    return _CPU_BACKENDS[: _CPU_BACKENDS.index(best if best in _CPU_BACKENDS else "portable") + 1]


@cache
def _load(device: torch.device, forced: str, norms: bool) -> Any:
    if forced not in ("auto", *cpu_backends()):
        raise ValueError(f"AMNN_BACKEND is {forced!r}; this machine runs auto, {', '.join(cpu_backends())}")
    try:
        if forced != "reference" and device.type == "cpu":
            return CpuBackend(cpu_backends()[-1] if forced == "auto" else forced)
        if forced != "reference" and device.type == "cuda":
            return CudaBackend(torch.cuda.current_device() if device.index is None else device.index, norms)
    except (BuildError, OSError) as error:
        message = f"amnn runs its plain reference on {device}, which gives the same results far more slowly: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return reference


def backend_for(device: torch.device, norms: bool = False) -> Any:
    """Returns a `NativeBackend`, or else the module `reference`. The first call for a device builds its kernels.

    With `norms`, a CUDA backend holds the kernels of the norms and the padding instead.
    """
    return _load(device, _forced, norms)


def runs_gpu_kernels(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is on a GPU whose kernels have been built."""
    return tensor.is_cuda and backend_for(tensor.device) is not reference


def forced() -> str:
    return _forced


@contextmanager
def forced_backend(name: str) -> Iterator[None]:
    """Does what the variable AMNN_BACKEND does inside the block, for tests and benchmarks."""
    global _forced
    previous = _forced
    _forced = name
    try:
        yield
    finally:
        _forced = previous
