"""This module finds the structure of a table whose entries are wider than 16 bits.

A float multiplier's table is a small table of mantissas times powers of two, so its rows are multiples of only a few.
Each of those few is one outer product, which base-256 digits turn into int8 planes. Sums of 64 bits need the planes of
each level to be summed by themselves.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from amnn.kernels.factorization import MAX_WIDTH, Factors, Plane, packed_planes, planes_of_outer
from amnn.kernels.settings import FactorLayout

MOST_ENTRY_BITS = 48  # of a table that is summed in limbs; with more, the kernel for wide entries is faster

_MOST_MULTIPLES = 16  # rows of which all others are multiples; more would give too many planes
_SHORT_BITS = 31


def _planes_by_rows(table: np.ndarray) -> list[Plane] | None:
    leading = np.take_along_axis(table, np.abs(table).argmax(1)[:, None], 1)[:, 0]
    multiples = np.gcd.reduce(table, 1) * np.sign(leading)
    rows, kinds = np.unique(table // np.where(multiples, multiples, 1)[:, None], axis=0, return_inverse=True)
    if len(rows) > _MOST_MULTIPLES + 1:
        return None
    outers = [(multiples * (kinds.ravel() == kind), row) for kind, row in enumerate(rows) if row.any()]
    return [plane for outer in outers for plane in planes_of_outer(*outer)]


@lru_cache(maxsize=64)
def _plan(entries: bytes, row_count: int) -> tuple[np.ndarray, FactorLayout] | None:
    table = np.frombuffer(entries, np.int64).reshape(row_count, -1)
    by_columns = [(level, u, v) for level, v, u in _planes_by_rows(table.T) or ()]
    planes = min(filter(None, (_planes_by_rows(table), by_columns)), key=len, default=None)
    if planes is None or not np.array_equal(sum(np.outer(u, v) << 8 * level for level, u, v in planes), table):
        return None
    levels = [[plane for plane in planes if plane[0] == level] for level in range(max(p[0] for p in planes), -1, -1)]
    if max(map(len, levels)) > MAX_WIDTH:
        return None
    reach = max(int(np.max(sum(np.abs(np.outer(u, v)) for _, u, v in level))) for level in levels)
    stored = np.concatenate([packed_planes(level).reshape(-1, 256, 4) for level in levels])
    return stored, FactorLayout(reach, tuple(map(len, levels)))


def wide_factors(table: Tensor) -> Factors | None:
    """Returns the factors of a table of whole numbers, or None if it has too many.

    The layout has a width for each level from the highest down, and the reach of the largest. The planes are those of
    one level after the other, and each level's are laid out as a narrow table's.
    """
    plan = _plan(table.cpu().long().numpy().tobytes(), len(table))
    return None if plan is None else Factors(torch.tensor(plan[0], device=table.device)[None], plan[1])


def has_short_rows(table: Tensor) -> bool:
    """Returns whether each row is 32-bit integers times a power of two."""
    entries = table.cpu().numpy()
    _, bits = np.frexp(np.abs(entries).max(1, keepdims=True))
    return not np.fmod(entries, 2.0 ** (bits - _SHORT_BITS).clip(0)).any()
