"""Calls into a built library. Records are packed as the structs of csrc/interface.h and passed by reference.

A record that holds addresses is packed in two steps, so that its sizes need packing only once: `pack_*` returns a
function of the addresses.
"""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from struct import Struct, pack
from typing import Any

import torch
from torch import Tensor

from .formats import Epilogue, TableFormat
from .geometry import Geometry

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int32: 3, torch.int64: 4}

_ADDRESS, _ADDRESSES = Struct("P").pack, Struct("5P").pack

Argument = Tensor | bytes | int | None


class Library:
    """Every argument of an exported function is 64 bits wide: a pointer, a reference or an int64."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._functions: dict[str, Any] = {}

    def function(self, name: str, arguments: int, returns: Any = ctypes.c_int) -> Any:
        function = self._functions.get(name)
        if function is None:
            function = getattr(self._library, name)
            function.argtypes, function.restype = [ctypes.c_void_p] * arguments, returns
            self._functions[name] = function
        return function

    def call(self, name: str, *arguments: Argument, returns: Any = None) -> Any:
        return self.function(name, len(arguments), returns)(*lowered(arguments))

    def size(self, name: str, *arguments: Argument) -> int:
        return self.call(name, *arguments, returns=ctypes.c_int64)


def lowered(arguments: Sequence[Argument]) -> list[Any]:
    """Tensors as their addresses."""
    return [value.data_ptr() if isinstance(value, Tensor) else value or 0 for value in arguments]


def pack_integers(values: Sequence[int]) -> bytes:
    return pack(f"{len(values)}i", *values)


def _after_address(*values: int) -> Callable[[int], bytes]:
    rest = pack_integers(values)
    return lambda address: _ADDRESS(address) + rest


def pack_geometry(x: Sequence[int], w: Sequence[int], geometry: Geometry) -> bytes:
    return pack_integers((*x, *w[:3], *geometry, *geometry.output_shape(x, w)[2:]))


def pack_image(dtype: torch.dtype, channels_last: bool, shape: Sequence[int]) -> Callable[[int], bytes]:
    return _after_address(DTYPES[dtype], channels_last, *shape)


def pack_grids(shape: Sequence[int] | None) -> Callable[[int], bytes]:
    images, channels = shape[:2] if shape else (1, 1)
    return _after_address(channels if images > 1 else 0, channels > 1)


def pack_table(dtype: torch.dtype, shape: Sequence[int], form: TableFormat) -> Callable[[int], bytes]:
    return _after_address(DTYPES[dtype], *shape, *form)


def pack_epilogue(
    dtype: torch.dtype, channels_last: bool, shape: Sequence[int], grids: Sequence[int] | None
) -> Callable[..., bytes]:
    """The function takes what `epilogue_addresses` returns."""
    image, strides = pack_image(dtype, channels_last, shape), pack_grids(grids)(0)[8:]
    return lambda out, *addresses: image(out) + _ADDRESSES(*addresses) + strides


def epilogue_addresses(epilogue: Epilogue | None, out: Tensor) -> list[int]:
    x_grid, w_grids, bias, residual, check = epilogue or (None,) * 5
    return lowered((out, residual, bias, check, x_grid, w_grids))


def is_nhwc(x: Tensor) -> bool:
    """Of a dense tensor; one that is NCHW as well counts as NHWC."""
    return x.is_contiguous(memory_format=torch.channels_last)


def image_of(x: Tensor) -> bytes:
    return pack_image(x.dtype, is_nhwc(x), x.shape)(x.data_ptr())


def grids_of(grids: Tensor | None) -> bytes:
    return pack_grids(None)(0) if grids is None else pack_grids(grids.shape)(grids.data_ptr())


def gradient_table(out: Tensor, skip_zeros: bool) -> bytes:
    """The table that a gradient of this shape belongs to."""
    return pack_table(out.dtype, out.shape, TableFormat(0, 0, 0, 0, skip_zeros))(0)


def whole_table(values: Tensor) -> Tensor:
    """256 x 256, so that no byte can index outside it."""
    return torch.nn.functional.pad(values, (0, 256 - values.shape[1], 0, 256 - values.shape[0])).contiguous()
