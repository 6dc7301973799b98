"""This module runs a wide sum of partial products on the kernels for tables, and so on tensor cores.

Each partial product has one bit of each operand, so such a multiplier is the sum of a table for each pair of bytes.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from amnn.circuits.tap import Tap
from amnn.kernels.factorization import factorize
from amnn.kernels.product import integer_sums
from amnn.kernels.settings import NO_FACTORS, FactorLayout, Settings, TableFormat, code_range

_BYTE = 8


class _ByteTable(NamedTuple):
    x_shift: int
    w_shift: int
    entries: Tensor
    table_format: TableFormat
    planes: Tensor | None
    factors: FactorLayout


def _bit_values(bits: int, signed: bool, shift: int) -> Tensor:
    """Returns [byte of an index, bit], with what each bit of that byte is worth. An index has its sign bit inverted."""
    width = min(bits - shift, _BYTE)
    values = torch.arange(1 << _BYTE, device="cpu")[:, None] >> torch.arange(width, device="cpu") & 1
    if signed and shift + width == bits:
        values[:, -1] -= 1
    return values << torch.arange(width, device="cpu")


@lru_cache(maxsize=None)  # noqa: UP033 - a CUDA graph may hold these tensors' addresses for good
def _byte_tables(tap: Tap, device: torch.device) -> list[_ByteTable]:
    kept = torch.tensor(tap.kept, device="cpu")
    tables = []
    for x_shift, w_shift in product(range(0, tap.bits[0], _BYTE), range(0, tap.bits[1], _BYTE)):
        x_values = _bit_values(tap.bits[0], tap.signed[0], x_shift)
        w_values = _bit_values(tap.bits[1], tap.signed[1], w_shift)
        entries = (x_values @ kept[x_shift : x_shift + _BYTE, w_shift : w_shift + _BYTE] @ w_values.T).int()
        if entries.any():
            low, high = code_range(2 * _BYTE, signed=bool(entries.min() < 0))
            entries = entries.to(device)
            planes, factors = factorize(entries, 0, 0) or (None, NO_FACTORS)
            table_format = TableFormat(*entries.shape, low=low, high=high)  # type: ignore[misc]
            tables.append(_ByteTable(x_shift, w_shift, entries, table_format, planes, factors))
    return tables


def sums_by_bytes(tap: Tap, x: Tensor, w: Tensor, settings: Settings, total: Tensor) -> Tensor:
    """Adds the sums for padded NHWC and OHWI indices to the NCHW `total`, and returns that."""
    x_bytes = {shift: (x >> shift & 255).byte() for shift in range(0, tap.bits[0], _BYTE)}
    w_bytes = {shift: (w >> shift & 255).byte() for shift in range(0, tap.bits[1], _BYTE)}
    for table in _byte_tables(tap, x.device):
        operands = x_bytes[table.x_shift], w_bytes[table.w_shift], table.entries, table.table_format, settings.geometry
        sums = integer_sums(
            *operands, channels_last=True, kernel=settings.kernel, planes=table.planes, factors=table.factors
        )
        total.add_(sums, alpha=1 << (table.x_shift + table.w_shift))
    return total
