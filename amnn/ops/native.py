"""Calls into a built library. Records are packed as the structs of csrc/interface.h and passed by reference."""

import ctypes
from pathlib import Path
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from .formats import CodeFormat, Epilogue, TableFormat
from .geometry import Geometry, Padding

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int32: 3, torch.int64: 4}

_IMAGE, _GEOMETRY, _PADDING, _CODES = Struct("P6i"), Struct("14i"), Struct("5i"), Struct("3i")
_GRIDS, _TABLE, _POINTERS = Struct("P2i"), Struct("P8i"), Struct("4P")

Argument = Tensor | bytes | int | None


class Library:
    """Every argument of an exported function is 64 bits wide: a pointer, a reference or an int64."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._functions: dict[str, Any] = {}

    def call(self, name: str, *arguments: Argument, returns: Any = ctypes.c_int) -> Any:
        function = self._functions.get(name)
        if function is None:
            function = getattr(self._library, name)
            function.argtypes, function.restype = [ctypes.c_void_p] * len(arguments), returns
            self._functions[name] = function
        return function(*[value.data_ptr() if isinstance(value, Tensor) else value for value in arguments])

    def size(self, name: str, *arguments: Argument) -> int:
        return self.call(name, *arguments, returns=ctypes.c_int64)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def pack_image(x: Tensor) -> bytes:
    """`x` is dense, as NCHW or NHWC. Where it is both, it counts as NHWC."""
    channels_last = x.is_contiguous(memory_format=torch.channels_last)
    return _IMAGE.pack(x.data_ptr(), DTYPES[x.dtype], channels_last, *x.shape)


def pack_geometry(x: Tensor, w: Tensor, geometry: Geometry, out: Tensor) -> bytes:
    return _GEOMETRY.pack(*x.shape, *w.shape[:3], *geometry, *out.shape[2:])


def pack_padding(padding: Padding) -> bytes:
    return _PADDING.pack(*padding)


def pack_codes(codes: CodeFormat) -> bytes:
    return _CODES.pack(*codes)


def pack_grids(grids: Tensor | None) -> bytes:
    images, channels = (1, 1) if grids is None else grids.shape[:2]
    return _GRIDS.pack(_address(grids), channels if images > 1 else 0, channels > 1)


def pack_table(table: Tensor, form: TableFormat) -> bytes:
    return _TABLE.pack(table.data_ptr(), DTYPES[table.dtype], *table.shape, *form)


def pack_epilogue(epilogue: Epilogue | None, out: Tensor) -> bytes:
    x_grid, w_grids, bias, residual, check = epilogue or (None,) * 5
    pointers = _POINTERS.pack(_address(residual), _address(bias), _address(check), _address(x_grid))
    return pack_image(out) + pointers + pack_grids(w_grids)
