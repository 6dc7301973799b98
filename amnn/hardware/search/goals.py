"""This module defines what the gate search minimises, in the layout that csrc/gates/records.h describes.

Plainly, that is the mean squared difference from the target.

With *free columns* it is what is left once the `table` scheme has done its work. A column is a constant, a level times
the activation, and a residue. The constants, the table's scale and a shift of all levels cost nothing, so the error is
the squared tangent of the angle to the target, in an inner product of three parts: the residues, the levels about
their mean, and the residue that all columns share.
"""

from typing import Any

import numpy as np

from amnn.native import structs

_LEVEL_WEIGHT = 0.2  # retraining absorbs an error in the levels, and not the residues
_SHARED_WEIGHT = 8.0  # a shared residue adds up over a layer's taps, where the others cancel
_CHUNK = 256
_ROW_MULTIPLE = 8
_RAREST = 1e-3  # as a share of a uniform weight: a pair that was not seen may still occur


class Goal:
    """The error that a search minimises.

    `target` and `weights` are by the operands' bit patterns, and `activations` holds each row's value.
    """

    def __init__(self, target: np.ndarray, weights: np.ndarray, activations: np.ndarray, free_columns: bool) -> None:
        self.target = target.astype(np.float64)
        self.free_columns = free_columns
        self.inputs = target.size.bit_length() - 1
        self.weight_bits = target.shape[1].bit_length() - 1
        shares = weights / weights.sum() + _RAREST / weights.size
        self.shares = shares / shares.sum()
        self.rows, self.columns = self.shares.sum(1), self.shares.sum(0)
        centred = activations - self.rows @ activations
        self.levers = centred / np.sqrt(self.rows @ centred**2)

    def dual(self, table: np.ndarray) -> np.ndarray:
        """Returns the table whose sum of products with another is the two tables' inner product.

        Tables may be stacked.
        """
        if not self.free_columns:
            return self.shares * (table - (self.shares * table).sum((-2, -1), keepdims=True))
        levels = ((self.rows * self.levers) @ table)[..., None, :]
        residues = table - (self.rows @ table)[..., None, :] - self.levers[:, None] * levels
        spread = self.levers[:, None] * (levels - (levels @ self.columns)[..., None])
        parts = residues + _LEVEL_WEIGHT * spread + _SHARED_WEIGHT * (residues @ self.columns)[..., None]
        return np.outer(self.rows, self.columns) * parts

    def square(self, table: np.ndarray) -> float:
        return float((self.dual(table) * table).sum())

    def error(self, table: np.ndarray) -> float:
        if not self.free_columns:
            return float((self.shares * (table - self.target) ** 2).sum())
        along = float((self.dual(self.target) * table).sum())
        return max(self.square(table) * self.square(self.target) / along**2 - 1, 0) if along > 1e-9 else np.inf

    @property
    def useless(self) -> float:
        """An error from which on a circuit tells next to nothing about the target."""
        return 10.0 if self.free_columns else 0.9 * self.square(self.target) + 1e-9

    def record(self, bit_values: list[int]) -> Any:
        """Returns the struct for the native search, which keeps its arrays alive."""
        extra = -len(self.target) % _ROW_MULTIPLE

        def by_pair(table: np.ndarray) -> np.ndarray:
            flat = np.pad(table, ((0, extra), (0, 0))).T.flatten()
            return np.pad(flat, (0, -len(flat) % _CHUNK))

        patterns = by_pair(np.arange(self.target.size).reshape(self.target.shape)).reshape(-1, 1, _CHUNK)
        bits = patterns >> np.arange(self.inputs)[:, None] & 1
        size = self.square(self.target)
        target = self.dual(self.target) / np.sqrt(size) if self.free_columns else self.target
        rows = (np.pad(values, (0, extra)) for values in (self.rows, self.levers))
        floats = by_pair(target), by_pair(self.shares), bit_values, *rows, self.columns
        arrays: list[np.ndarray] = [
            np.packbits(bits, -1, "little"),
            *(np.ascontiguousarray(values, np.float32) for values in floats),
        ]
        shape = len(self.target) + extra, len(self.columns), self.free_columns
        floor = 1e-3 if self.free_columns else 1e-2
        record = structs.Goal(*(a.ctypes.data for a in arrays), *shape, _LEVEL_WEIGHT, _SHARED_WEIGHT, 1.0, floor)
        record.arrays = arrays
        return record
