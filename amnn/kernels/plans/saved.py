"""This module lays out the one buffer of bytes in which a layer keeps its quantized operands for the backward pass."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amnn.kernels.geometry import IndexShape, Padding
from amnn.kernels.settings import ZERO, CodeFormat, Settings
from amnn.native import structs

_ALIGNMENT = 256
_STAIR_ROWS = 5  # of `Stairs`, whose first row is the levels


class Operand(NamedTuple):
    """A quantized operand: padded NHWC indices, a bit for each unpadded value that was clipped, and the grids.

    Under token ranges, `scales` is NCHW with one channel for each group, or with one value for each image.
    """

    indices: Tensor
    clipped: Tensor
    grids: Tensor
    scales: Tensor | None = None
    levels: Tensor | None = None  # under `numbers`, what each index is worth before any scale
    blocks: "Blocks | None" = None

    def is_zero(self) -> Tensor:
        """Returns where an activation has the code of 0.0."""
        if self.levels is None:
            return self.indices == self.grids[0, 0, ZERO]
        return (self.levels == 0)[self.indices.int()]


class Blocks(NamedTuple):
    """A power-of-two scale for each run of `size` channels, as padded [N, H, W, group, block]."""

    scales: Tensor
    size: int

    def by_channel(self, channels: int) -> Tensor:
        """Returns each value's scale, as NCHW."""
        by_group = self.scales.repeat_interleave(self.size, 4)[..., : channels // self.scales.shape[3]]
        return by_group.flatten(3).permute(0, 3, 1, 2)


class Columns(NamedTuple):
    """A table's columns as lines in the activation. The struct of that name in csrc/interface.h explains the fields."""

    levels: Tensor
    noise: Tensor
    at_zero: Tensor
    levers: Tensor
    centre: Tensor
    half: Tensor
    choices: Tensor

    def centred(self, table_grad: Tensor) -> Tensor:
        """Returns a table's gradient without what would only move the columns' constants."""
        return table_grad - self.levers[: len(table_grad), None] * table_grad.sum(0)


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

    Rows have scales if `row_groups` is given: 0 for whole images, or else the number of groups at each pixel. With a
    `block` size, the channels of each of the `groups` have scales too.
    """

    def __init__(
        self,
        shape: Sequence[int],
        padding: Padding,
        codes: CodeFormat,
        granularity: str,
        start: int,
        row_groups: int | None = None,
        block: int = 0,
        groups: int = 1,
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
        code_count = codes.highest - codes.lowest + 1
        self._index_type = torch.uint8 if code_count <= structs.TABLE_SIDE else torch.int32
        self._index_bytes = prod(self.index_shape) * self._index_type.itemsize
        self._clipped = self._indices + _aligned(self._index_bytes)
        self._scales = self._clipped + _aligned(prod(self.clipped_shape))
        self._row_groups = row_groups or 0
        self._scales_shape = (images, height, width, row_groups) if row_groups else (images, 1, 1, 1)
        self._rows = None if row_groups is None else prod(self._scales_shape)
        self._levels = self._scales + _aligned(4 * (self._rows or 0))
        self._level_count = code_count if codes.scheme_name == "levels" else 0
        self._stair_rows = _STAIR_ROWS if code_count <= structs.TABLE_SIDE else 1
        self._blocks = self._levels + _aligned(4 * self._stair_rows * self._level_count)
        self._block = block
        self._blocks_shape = *self.index_shape[:3], groups, -(-channels // (groups * block)) if block else 0
        self.end = self._blocks + _aligned(4 * prod(self._blocks_shape))

    def record(self) -> Any:
        counts = self.grid_images, self.grid_channels, self._rows or 0, self._row_groups
        blocks = self._block, self._blocks_shape[3]
        places = self._indices, self._clipped, self._grids, self._scales, self._levels, self._blocks
        return structs.Operand(*self.shape, self.padding, self.codes, *counts, *blocks, *places)

    def scales(self, saved: Tensor) -> Tensor | None:
        if self._rows is None:
            return None
        return (
            saved.narrow(0, self._scales, 4 * self._rows)
            .view(torch.float32)
            .view(self._scales_shape)
            .permute(0, 3, 1, 2)
        )

    def stairs(self, saved: Tensor) -> Tensor:
        """Returns where the kernels read the number format of an operand of up to 8 bits."""
        floats = saved.narrow(0, self._levels, 4 * self._stair_rows * self._level_count).view(torch.float32)
        return floats.view(self._stair_rows, self._level_count)

    def grids(self, saved: Tensor) -> Tensor:
        floats = saved.narrow(0, self._grids, 16 * self.grid_images * self.grid_channels).view(torch.float32)
        return floats.view(self.grid_images, self.grid_channels, 4)

    def within(self, saved: Tensor) -> Operand:
        levels = None
        if self._level_count:
            levels = saved.narrow(0, self._levels, 4 * self._level_count).view(torch.float32)
        blocks = None
        if self._block:
            block_scales = saved.narrow(0, self._blocks, 4 * prod(self._blocks_shape)).view(torch.float32)
            blocks = Blocks(block_scales.view(self._blocks_shape), self._block)
        return Operand(
            saved.narrow(0, self._indices, self._index_bytes).view(self._index_type).view(*self.index_shape),
            saved.narrow(0, self._clipped, prod(self.clipped_shape)).view(self.clipped_shape),
            self.grids(saved),
            self.scales(saved),
            levels,
            blocks,
        )


class SavedLayout:
    """The table's columns come first if the weights choose among them, then the weight, then the input."""

    def __init__(self, x_shape: Sequence[int], w_shape: Sequence[int], settings: Settings) -> None:
        start = _aligned(_COLUMN_BYTES) if settings.chooses_columns else 0
        block = settings.datapath.block
        groups = settings.geometry.groups
        self.w = OperandLayout(w_shape, Padding(), settings.w_codes, settings.granularity, start, None, block)
        row_groups = {"none": None, "image": 0, "group": groups}[settings.rows]
        self.x = OperandLayout(
            x_shape, settings.padding, settings.x_codes, "tensor", self.w.end, row_groups, block, groups
        )
        self.size = self.x.end
        self._has_columns = settings.chooses_columns

    def columns(self, saved: Tensor) -> Columns | None:
        if not self._has_columns:
            return None
        return Columns(*[saved.narrow(0, start, size).view(dtype) for start, size, dtype in _COLUMN_FIELDS])
