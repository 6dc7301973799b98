"""This module finds exact int8 factors of a table, with which a layer becomes an ordinary integer convolution.

A table is written as the sum of 256^level * outer(u, v) over a number of planes (u, v), its width. Partial products
depend on few bits of an operand, so the search starts from the table's expansion in products of one operand's bits,
and shortens that by integer row reduction. A result is used only after it has reproduced the table in integers.

The product of two unsigned bytes takes four planes, and that of two signed ones a single plane. So such codes may be
centred, and the kernels then add the difference, which needs only the sums of either operand's codes.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from amnn.kernels.settings import NO_FACTORS, FactorLayout, TableFormat
from amnn.native.structs import FACTOR_BYTES

MAX_WIDTH = 48  # wider factors lose to the slab kernel on every layer
ONE_HOT_SIDE = 16  # up to here a table's own rows or columns serve as factors, so it needs no plan

_CENTRE = 128
_ROUNDS = 40
_LARGEST = 2**24  # factors that grow past this could never be narrow

Plane = tuple[int, np.ndarray, np.ndarray]  # level, u, v


class Factors(NamedTuple):
    """A table's factors. `planes` is int8 [operand, plane / 4, 256, 4], with the highest byte first."""

    planes: Tensor
    layout: FactorLayout


class _Candidate(NamedTuple):
    planes: list[Plane]
    centres: tuple[int, int] = (0, 0)


def _bit_expansion(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns u and v with table = u @ v, where column s of u says whether an index has all the bits of s."""
    v = table.copy()
    indices = np.arange(len(table))
    for bit in (1 << n for n in range(len(table).bit_length() - 1)):
        upper = indices[indices & bit != 0]
        v[upper] -= v[upper - bit]
    subsets = np.flatnonzero(v.any(1))
    return (indices[:, None] & subsets == subsets).astype(np.int64), v[subsets]


def _reduce(u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Subtracts from each row of v multiples of shorter ones until none gets shorter; u keeps the product."""
    given, u, v = (u, v), u.astype(np.float64), v.astype(np.float64)  # exact below _LARGEST, and far faster
    for _ in range(_ROUNDS):
        progress = False
        for pivot in np.square(v).sum(1).argsort(kind="stable"):
            overlap = v @ v[pivot]
            multiples = np.rint(overlap / max(overlap[pivot], 1))
            multiples[pivot] = 0
            rows = np.flatnonzero(multiples)
            if rows.size:
                v[rows] -= multiples[rows, None] * v[pivot]
                u[:, pivot] += u[:, rows] @ multiples[rows]
                progress = True
        kept = v.any(1) & u.any(0)
        u = u[:, kept]
        v = v[kept]
        if np.abs(u).max(initial=0) > _LARGEST:
            return given
        if not progress:
            break
    return u.astype(np.int64), v.astype(np.int64)


def _digits(values: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Returns the non-zero base-256 digits, each from -128 to 127, with their levels."""
    digits = []
    level = 0
    while values.any():
        values, digit = np.divmod(values + 128, 256)
        if (digit != 128).any():
            digits.append((level, digit - 128))
        level += 1
    return digits


def planes_of_outer(u: np.ndarray, v: np.ndarray) -> list[Plane]:
    """Returns outer(u, v) in the fewest int8 planes, over the ways to share out its common factor and its sign."""
    u_common = int(np.gcd.reduce(u))
    v_common = int(np.gcd.reduce(v))
    common = u_common * v_common
    u = u // u_common
    v = v // v_common
    twos = [1 << n for n in range((common & -common).bit_length())]
    options = [
        (_digits(u * share), _digits(v * (common // share)))
        for size in {*twos, *(common // two for two in twos)}
        for share in (size, -size)
    ]
    left, right = min(options, key=lambda pair: (len(pair[0]) * len(pair[1]), pair[0][-1][0] + pair[1][-1][0]))
    return [(i + j, a, b) for i, a in left for j, b in right]


def _merged(planes: list[Plane]) -> list[Plane]:
    """Planes of one level that agree on one side become one, where the other sides' sum still fits."""
    result: list[Plane] = []
    for level, u, v in planes:
        for position, (other, a, b) in enumerate(result):
            joint = (a, b + v) if np.array_equal(a, u) else (a + u, b) if np.array_equal(b, v) else None
            if other == level and joint and all(side.min() >= -128 and side.max() <= 127 for side in joint):
                result[position] = (level, *joint)
                break
        else:
            result.append((level, u, v))
    return result


def _expansions(table: np.ndarray) -> Iterator[list[Plane]]:
    """Returns factors of the table, expanded in the bits of either operand."""
    for swap in (False, True):
        u, v = _reduce(*_bit_expansion(table.T if swap else table))
        for a, b in ((u, v), tuple(side.T for side in _reduce(v.T, u.T)[::-1])):
            if len(b) <= MAX_WIDTH:
                pairs = zip(b, a.T, strict=True) if swap else zip(a.T, b, strict=True)
                yield [plane for pair in pairs for plane in planes_of_outer(*pair)]


def _candidates(table: np.ndarray, x: np.ndarray, w: np.ndarray, may_centre: bool) -> Iterator[_Candidate]:
    """Returns factors of the table, and those of its error together with the product of the codes."""
    if table.any() and not (table % 256).any():
        for planes, _ in _candidates(table // 256, x, w, may_centre=False):
            yield _Candidate([(level + 1, u, v) for level, u, v in planes])
    for planes in _expansions(table):
        yield _Candidate(_merged(planes))
    x_centre, w_centre = (_CENTRE if may_centre and codes[-1] >= _CENTRE else 0 for codes in (x, w))
    for planes in _expansions(table - np.outer(x, w)):
        yield _Candidate(_merged(planes_of_outer(x, w) + planes))
        if x_centre or w_centre:
            yield _Candidate(_merged(planes_of_outer(x - x_centre, w - w_centre) + planes), (x_centre, w_centre))


def _cost(candidate: _Candidate) -> tuple[int, int, bool]:
    """Returns a key by which faster factors come first."""
    return len(candidate.planes), len({plane[0] for plane in candidate.planes}), any(candidate.centres)


def packed_planes(planes: list[Plane]) -> np.ndarray:
    """Returns the planes as the kernels read them, which is int8 [operand, plane / 4, 256, 4]."""
    stored = np.zeros((2, -(-len(planes) // 4), 256, 4), np.int8)
    for number, (_, u, v) in enumerate(planes):
        stored[0, number // 4, : len(u), number % 4] = u
        stored[1, number // 4, : len(v), number % 4] = v
    return stored


@lru_cache(maxsize=256)
def _plan(
    entries: bytes, rows: int, x_lowest: int, w_lowest: int, may_centre: bool
) -> tuple[np.ndarray, FactorLayout] | None:
    table = np.frombuffer(entries, np.int32).reshape(rows, -1).astype(np.int64)
    if np.linalg.matrix_rank(table.astype(np.float64)) > MAX_WIDTH:
        return None
    x = np.arange(rows) + x_lowest
    w = np.arange(table.shape[1]) + w_lowest
    usable = [
        candidate
        for candidate in _candidates(table, x, w, may_centre)
        if len(candidate.planes) <= MAX_WIDTH and all(plane[0] < FACTOR_BYTES for plane in candidate.planes)
    ]
    if not usable:
        return None
    planes, centres = min(usable, key=_cost)
    planes = sorted(planes, key=lambda plane: -plane[0]) or [(0, np.zeros(rows, int), np.zeros(table.shape[1], int))]
    stored = packed_planes(planes)
    by_index = stored.transpose(0, 2, 1, 3).reshape(2, 256, -1)[..., : len(planes)].astype(np.int64)
    levels = np.array([plane[0] for plane in planes])
    u = by_index[0, :rows] << 8 * levels
    v = by_index[1, : table.shape[1]].T
    if not np.array_equal(u @ v + np.outer(x, w) - np.outer(x - centres[0], w - centres[1]), table):
        return None
    reach = min(int((np.abs(u) @ np.abs(v)).max()), 2**31 - 1)
    widths = (int((levels == level).sum()) for level in reversed(range(FACTOR_BYTES)))
    return stored, FactorLayout(reach, tuple(widths), centres)


def factorize(table: Tensor, x_lowest: int, w_lowest: int, may_centre: bool = True) -> Factors | None:
    """Returns the factors of an int32 table on its device, or None if none of at most `MAX_WIDTH` planes were found."""
    plan = _plan(table.cpu().numpy().tobytes(), len(table), x_lowest, w_lowest, may_centre)
    if plan is None:
        return None
    planes, layout = plan
    return Factors(torch.tensor(planes, device=table.device), layout)


def one_hot_layout(table: TableFormat) -> FactorLayout:
    """Returns the layout of a narrow table that kernels factor by themselves, from whatever it holds then.

    The narrow operand becomes one-hot, and the other one its entries: in one byte if they fit, or else in two.
    """
    side = min(table.shape)
    span = table.high - table.low
    if side > ONE_HOT_SIDE:
        return NO_FACTORS
    one_byte = span < 256 and (not table.skip_zeros or table.rows * table.columns <= span + 1)
    return FactorLayout(128, (0, 0, 0, side)) if one_byte else FactorLayout(257 * 128, (0, 0, side, side))
