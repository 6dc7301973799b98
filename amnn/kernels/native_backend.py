"""This module wraps a built library as the backend of one device."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from amnn.kernels.choice import Machine
from amnn.kernels.geometry import is_channels_last, memory_format
from amnn.native import structs
from amnn.native.binding import load
from amnn.native.build import BuildError, Recipe, cpu_recipe, cuda_compilers, cuda_recipe
from amnn.native.internals import current_gpu, current_stream
from amnn.native.structs import DTYPES

NO_FLOATS = structs.Floats()

_NVCC_ADVICE = (
    "In a clone of amnn, pip install '.[cuda]' brings an nvcc for drivers from 580 on and cards from the T4 on. "
    "For older ones, point CUDA_HOME at a CUDA 12 toolkit"
)


class NativeBackend:
    """Calls one library for one device. Its kernels read and write the float types in `dtypes`."""

    name: str
    machine: Machine
    recipe: Recipe
    library: Any
    dtypes: tuple[torch.dtype, ...]

    def device(self) -> Any:
        """Returns the `Device` record for a call from this thread."""
        raise NotImplementedError

    def run(self, command: str, *arguments: Any, library: Any = None) -> None:
        """Runs a command of its own library, or of a generated one."""
        getattr(library or self.library, command)(self.device(), *arguments)

    def ask(self, question: str, *arguments: Any) -> int:
        return getattr(self.library, question)(self.device(), *arguments)

    def dense(self, x: Tensor) -> Tensor:
        """Returns `x` as NCHW or NHWC without gaps, in a type that the kernels read."""
        if x.dtype not in self.dtypes:
            x = x.float()
        if x.is_contiguous(memory_format=torch.channels_last) or x.is_contiguous():
            return x
        return x.contiguous(memory_format=memory_format(is_channels_last(x)))


class CpuBackend(NativeBackend):
    dtypes = (torch.float32,)

    def __init__(self, isa: str) -> None:
        self.name = isa
        self.recipe = cpu_recipe(isa)
        self.library = load(self.recipe)
        self.machine = Machine("cpu", bool(self.ask("can_factor")))

    def device(self) -> Any:
        return structs.Device(threads=torch.get_num_threads())


@lru_cache(maxsize=256)
def _gpu_record(stream: int, index: int, multiprocessors: int, shared_bytes: int) -> Any:
    return structs.Device(stream, index, multiprocessors, shared_bytes)


class CudaBackend(NativeBackend):
    """All work goes to the current stream, and none waits for it."""

    name = "cuda"
    dtypes = torch.float32, torch.float16, torch.bfloat16

    def __init__(self, index: int, norms: bool = False) -> None:
        if torch.version.hip:
            raise BuildError("its GPU kernels are for NVIDIA's cards, and this torch is for ROCm")
        properties: Any = torch.cuda.get_device_properties(index)
        limits = properties.multi_processor_count, properties.shared_memory_per_block_optin
        self.index = index
        self.machine = Machine("cuda", properties.major >= 8, *limits)
        failures = []
        for self.compiler in cuda_compilers():
            try:
                self.recipe = cuda_recipe(self.compiler, properties.major, properties.minor, norms)
                self.library = load(self.recipe)
                self.library.error_text.restype = ctypes.c_char_p
                return self.run("probe")
            except (RuntimeError, OSError) as error:
                failures.append(f"with {self.compiler}: {error}")
        raise BuildError("\n".join([*(failures or ["found no nvcc"]), _NVCC_ADVICE]))

    def device(self) -> Any:
        machine = self.machine
        return _gpu_record(current_stream(self.index), self.index, machine.multiprocessors, machine.shared_bytes)

    def run(self, command: str, *arguments: Any, library: Any = None) -> None:
        if current_gpu() != self.index:
            with torch.cuda.device(self.index):
                return self.run(command, *arguments, library=library)
        error = getattr(library or self.library, command)(self.device(), *arguments)
        if error:
            raise RuntimeError(f"amnn's CUDA call {command} failed: {self.library.error_text(error).decode()}")


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def floats_of(x: Tensor | None) -> Any:
    """Returns the `Floats` of a dense tensor. One that is NCHW as well counts as NHWC."""
    if x is None:
        return NO_FLOATS
    return structs.Floats(x.data_ptr(), DTYPES[x.dtype], x.is_contiguous(memory_format=torch.channels_last))


def as_float32(tensors: Sequence[Tensor | None]) -> list[Any]:
    """Contiguous too. Keep the result until the call that gets the addresses has returned."""
    return [
        x if x is None or (x.dtype is torch.float32 and x.is_contiguous()) else x.float().contiguous() for x in tensors
    ]


def checked_entries(entries: Tensor, shape: tuple[int, int]) -> Tensor:
    if entries.shape != shape or entries.dtype not in (torch.int32, torch.float32):
        raise ValueError(f"the table must be int32 or float32 {shape}, not {entries.dtype} {tuple(entries.shape)}")
    return entries.contiguous()


def grids_of(grids: Tensor | None) -> Any:
    if grids is None:
        return structs.Grids()
    images, channels, _ = grids.shape
    return structs.Grids(grids.data_ptr(), channels if images > 1 else 0, channels > 1)
