"""This module lays out the one buffer of bytes in which a layer keeps its quantized operands for the backward pass."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amnn.kernels.geometry import IndexShape, Padding
from amnn.kernels.settings import CodeFormat, Settings
from amnn.native import structs

_ALIGNMENT = 256


class Operand(NamedTuple):
    """A quantized operand: padded NHWC indices, a bit for each unpadded value that was clipped, and the grids.

    Under token ranges, `scales` is NCHW with one channel for each group, or with one value for each image.
    """

    indices: Tensor
    clipped: Tensor
    grids: Tensor
    scales: Tensor | None = None


class Columns(NamedTuple):
    """A table's columns as lines in the activation. The struct of that name in csrc/interface.h explains the fields."""

    levels: Tensor
    noise: Tensor
    at_zero: Tensor
    levers: Tensor
    centre: Tensor
    half: Tensor
    choices: Tensor


_COLUMN_TYPES = {"at_zero": torch.int32, "choices": torch.uint8}
_COLUMN_FIELDS = [
    (getattr(structs.Columns, name).offset, getattr(structs.Columns, name).size, _COLUMN_TYPES.get(name, torch.float32))
    for name in Columns._fields
]
_COLUMN_BYTES = ctypes.sizeof(structs.Columns)


def _aligned(size: int) -> int:
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


class OperandLayout:
    """Where the parts of one operand lie, from `start` to `end`. `shape` is NCHW or OIHW.

    Rows have scales if `row_groups` is given: 0 for whole images, or else the number of groups at each pixel.
    """

    def __init__(
        self,
        shape: Sequence[int],
        padding: Padding,
        codes: CodeFormat,
        granularity: str,
        start: int,
        row_groups: int | None = None,
    ) -> None:
        images, channels, height, width = shape
        self.shape = (images, channels, height, width)
        self.padding = padding
        self.codes = codes
        self.index_shape = IndexShape(images, *padding.padded(height, width), channels)
        self.clipped_shape = images, height, width, (channels + 7) // 8
        self.grid_images = 1 if granularity == "tensor" else images
        self.grid_channels = channels if granularity == "kernel" else 1
        self._grids = start
        self._indices = self._grids + _aligned(16 * self.grid_images * self.grid_channels)
        self._clipped = self._indices + _aligned(prod(self.index_shape))
        self._scales = self._clipped + _aligned(prod(self.clipped_shape))
        self._row_groups = row_groups or 0
        self._scales_shape = (images, height, width, row_groups) if row_groups else (images, 1, 1, 1)
        self._rows = None if row_groups is None else prod(self._scales_shape)
        self.end = self._scales + _aligned(4 * (self._rows or 0))

    def record(self) -> Any:
        counts = self.grid_images, self.grid_channels, self._rows or 0, self._row_groups
        places = self._indices, self._clipped, self._grids, self._scales
        return structs.Operand(*self.shape, self.padding, self.codes, *counts, *places)

    def scales(self, saved: Tensor) -> Tensor | None:
        if self._rows is None:
            return None
        return (
            saved.narrow(0, self._scales, 4 * self._rows)
            .view(torch.float32)
            .view(self._scales_shape)
            .permute(0, 3, 1, 2)
        )

    def within(self, saved: Tensor) -> Operand:
        grids = saved.narrow(0, self._grids, 16 * self.grid_images * self.grid_channels).view(torch.float32)
        return Operand(
            saved.narrow(0, self._indices, prod(self.index_shape)).view(*self.index_shape),
            saved.narrow(0, self._clipped, prod(self.clipped_shape)).view(self.clipped_shape),
            grids.view(self.grid_images, self.grid_channels, 4),
            self.scales(saved),
        )


class SavedLayout:
    """The table's columns come first if the weights choose among them, then the weight, then the input."""

    def __init__(self, x_shape: Sequence[int], w_shape: Sequence[int], settings: Settings) -> None:
        start = _aligned(_COLUMN_BYTES) if settings.chooses_columns else 0
        self.w = OperandLayout(w_shape, Padding(), settings.w_codes, settings.granularity, start)
        row_groups = {"none": None, "image": 0, "group": settings.geometry.groups}[settings.rows]
        self.x = OperandLayout(x_shape, settings.padding, settings.x_codes, "tensor", self.w.end, row_groups)
        self.size = self.x.end
        self._has_columns = settings.chooses_columns

    def columns(self, saved: Tensor) -> Columns | None:
        if not self._has_columns:
            return None
        return Columns(*[saved.narrow(0, start, size).view(dtype) for start, size, dtype in _COLUMN_FIELDS])
