"""This module defines what the gate search minimises, in the layout that csrc/gates/records.h describes.

Plainly, that is the mean squared difference from the target.

With *free columns* it is what is left once the `table` scheme has done its work. A column is a constant, a level times
the activation, and a residue. The constants, the table's scale and a shift of all levels cost nothing, so the error is
the squared tangent of the angle to the target, in an inner product of three parts: the residues, the levels about
their mean, and the residue that all columns share.

With *free levels* the target only gives the search its starts. The error is then the noise that the table adds to a
layer's output when normal weights choose among its columns, so the search also decides how the weights are encoded.
"""

from typing import Any

import numpy as np
import torch

from amnn.kernels.settings import TableFormat
from amnn.native import structs
from amnn.quantization.column_use import CAUTIOUS_RESIDUE_HARM, RETRAINED_RESIDUE_HARM, column_noise, normal_quantiles

_LEVEL_WEIGHT = 1 / CAUTIOUS_RESIDUE_HARM  # retraining absorbs an error in the levels, and not the residues
_SHARED_WEIGHT = 8.0  # a shared residue adds up over a layer's taps, where the others cancel
CHUNK = 256  # the pairs that the native search simulates at a time
_NORMAL_WEIGHTS = 64  # as in csrc/gates/levels.h
_ROW_MULTIPLE = 8
_RAREST = 1e-3  # as a share of a uniform weight: a pair that was not seen may still occur


def packed_inputs(patterns: np.ndarray, inputs: int) -> np.ndarray:
    """Returns input patterns as [chunk, input, byte], with a bit for each pattern."""
    bits = patterns.reshape(-1, 1, CHUNK) >> np.arange(inputs)[:, None] & 1
    return np.packbits(bits, -1, "little")


class Goal:
    """The error that a search minimises.

    `target` and `weights` are by the operands' bit patterns, and `activations` holds each row's value.
    """

    free_levels = False

    def __init__(self, target: np.ndarray, weights: np.ndarray, activations: np.ndarray, free_columns: bool) -> None:
        self.target = target.astype(np.float64)
        self.free_columns = free_columns
        self.inputs = target.size.bit_length() - 1
        self.weight_bits = target.shape[1].bit_length() - 1
        shares = weights / weights.sum() + _RAREST / weights.size
        self.shares = shares / shares.sum()
        self.rows, self.columns = self.shares.sum(1), self.shares.sum(0)
        self.activations = activations
        centred = activations - self.rows @ activations
        self.variance = float(self.rows @ centred**2)
        self.levers = centred / np.sqrt(self.variance)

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

    @property
    def error_floor(self) -> float:
        """An error below which a circuit gains little more."""
        return 1e-3 if self.free_columns else 1e-2

    def record(self, bit_values: list[int]) -> Any:
        """Returns the struct for the native search, which keeps its arrays alive."""
        extra = -len(self.target) % _ROW_MULTIPLE

        def by_pair(table: np.ndarray) -> np.ndarray:
            flat = np.pad(table, ((0, extra), (0, 0))).T.flatten()
            return np.pad(flat, (0, -len(flat) % CHUNK))

        patterns = by_pair(np.arange(self.target.size).reshape(self.target.shape))
        target = self.dual(self.target) / np.sqrt(self.square(self.target)) if self.free_columns else self.target
        floats = {
            "target": by_pair(target),
            "weights": by_pair(self.shares),
            "bit_values": np.array(bit_values),
            "row_shares": np.pad(self.rows, (0, extra)),
            "row_levers": np.pad(self.levers, (0, extra)),
            "column_shares": self.columns,
            "normal_weights": normal_quantiles(_NORMAL_WEIGHTS).numpy(),
        }
        arrays = {name: np.ascontiguousarray(values, np.float32) for name, values in floats.items()}
        arrays["inputs"] = packed_inputs(patterns, self.inputs)
        record = structs.Goal(
            **{name: array.ctypes.data for name, array in arrays.items()},
            rows=len(self.target) + extra,
            columns=len(self.columns),
            free_columns=self.free_columns,
            free_levels=self.free_levels,
            level_weight=_LEVEL_WEIGHT,
            shared_weight=_SHARED_WEIGHT,
            residue_harm=RETRAINED_RESIDUE_HARM,
            target_square=1.0,
            error_floor=self.error_floor,
            activation_variance=self.variance,
        )
        record.arrays = arrays
        return record


class FreeLevels(Goal):
    """The goal of a search that chooses the levels itself."""

    free_levels = True

    def __init__(self, target: np.ndarray, weights: np.ndarray, activations: np.ndarray) -> None:
        super().__init__(target, weights, activations, free_columns=True)

    def error(self, table: np.ndarray) -> float:
        ascending = self.activations.argsort()
        entries = torch.from_numpy(table[ascending])
        return column_noise(entries, TableFormat(*table.shape), torch.from_numpy(self.rows[ascending]))

    @property
    def useless(self) -> float:
        return 0.9

    @property
    def error_floor(self) -> float:
        return 0.02
