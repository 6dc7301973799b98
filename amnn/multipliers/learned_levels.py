"""This module holds an exact multiplier whose operands' levels are trained."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from amnn.kernels.numbers.stairs import stairs_of
from amnn.multipliers.base import KernelTable
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.numbers.number_circuits import exact_for
from amnn.multipliers.numbers.number_tables import check_has_table
from amnn.multipliers.tables import MAX_OUTPUT_BITS
from amnn.multipliers.trainable import TrainableMultiplier
from amnn.quantization.numbers.base import Numbers
from amnn.quantization.numbers.levels import Levels
from amnn.quantization.numbers.names import NumbersPair
from amnn.quantization.state import FixedDtypeModule

USUAL_TOLERANCE = 0.15  # how far rounding may move a level, as a share of its way to a neighbour or 0

# Rounding may move a typical output's mean weight by this share of the largest level, if no retraining follows. That
# error adds up over the taps: a share of 0.002 costs a ResNet-20 up to a point, and 0.01 costs it twenty.
_FROZEN_DRIFT = 1e-3
_LARGEST_INTEGER = 127
_USUAL_RATE = 2e-3


def _is_learned(numbers: Numbers) -> bool:
    return isinstance(numbers, Levels) and numbers.learned


def has_learned_levels(numbers: NumbersPair) -> bool:
    """Returns whether either operand's levels are to be trained."""
    return any(map(_is_learned, numbers))


def as_small_integers(numbers: Levels, tolerance: float, usage: np.ndarray | None = None) -> Levels:
    """Returns the smallest integers that have the levels' ratios within the tolerance, or else the closest ones.

    With the weights' `usage`, which `LearnedLevels.freeze` explains, they also keep each output's mean weight.
    """
    levels = np.array(numbers.levels)
    distances = np.abs(levels[:, None] - np.append(levels, 0))
    gaps = np.where(distances > 0, distances, np.inf).min(1)
    errors = {}
    for largest in np.arange(1, _LARGEST_INTEGER + 0.25, 0.5):
        integers = np.rint(levels * largest / numbers.largest)
        is_alike = len(set(integers)) == len(levels) and (np.sign(integers) == np.sign(levels)).all()
        if is_alike:
            moved = integers * numbers.largest / np.abs(integers).max()
            moves = moved - levels
            drift = 0 if usage is None else math.sqrt(abs(moves @ usage @ moves)) / numbers.largest
            errors[tuple(integers)] = max((np.abs(moves) / gaps).max() / tolerance, drift / _FROZEN_DRIFT)
    if not errors:
        raise ValueError(f"no integers up to {_LARGEST_INTEGER} can tell the levels {numbers} apart")
    close_enough = (integers for integers, error in errors.items() if error <= 1)
    return Levels(next(close_enough, min(errors, key=errors.__getitem__)), thresholds=numbers.has_thresholds)


class _OperandLevels(FixedDtypeModule):
    """One operand's levels.

    Its methods take `gaps`, the logarithm of the factor by which each level's distance from its inner neighbour has
    grown. Those are None for levels that are not learned.
    """

    _codes: Tensor
    _start: Tensor
    _spans: Tensor

    def __init__(self, numbers: Numbers) -> None:
        super().__init__()
        codes = torch.from_numpy(numbers.ascending_codes())
        start = torch.from_numpy(numbers.values).float().nan_to_num(0)
        self._largest = numbers.largest
        self.register_constant("_codes", codes)
        self.register_constant("_start", start)
        # A level is the sum of the gaps between zero and itself. Column j has the gap just inside of level j.
        levels = start[codes]
        lies_within = (levels.sign() == levels[:, None].sign()) & (levels.abs() <= levels[:, None].abs())
        inner = torch.where(lies_within & (levels != levels[:, None]), levels.abs(), 0).amax(1)
        self.register_constant("_spans", lies_within * (levels - inner * levels.sign()))

    def forward(self, gaps: Tensor | None) -> Tensor:
        """Returns each code's value. The largest magnitude stays, since the operand's scale would undo any change."""
        if gaps is None:
            return self._start
        levels = (self._spans * gaps.exp()).sum(1)
        return self._start.index_copy(0, self._codes, levels * (self._largest / levels.abs().max()))

    def stairs(self, gaps: Tensor | None, fixed: Tensor | None) -> Tensor | None:
        if gaps is None:
            return fixed
        values = self(gaps)
        return stairs_of(values, self._codes, values[self._codes], None, values.abs().max())

    def present(self, gaps: Tensor | None, start: Numbers) -> Numbers:
        if not isinstance(start, Levels) or gaps is None:
            return start
        return Levels(self(gaps).tolist()[: len(start.levels)], thresholds=start.has_thresholds)


class LearnedLevels(TrainableMultiplier):
    """The exact products of levels that are trained. `amnn.multipliers.exact` returns one for learned `Levels`.

    Its table has 16 bits. `freeze()` rounds the levels to small integers, and gives the circuit of their products.
    """

    numbers: NumbersPair
    x_gaps: nn.Parameter | None
    w_gaps: nn.Parameter | None

    def __init__(self, numbers: NumbersPair) -> None:
        check_has_table(numbers)
        super().__init__((numbers[0].bits, numbers[1].bits), output_bits=MAX_OUTPUT_BITS, numbers=numbers)
        self.activation = _OperandLevels(numbers[0])
        self.weight = _OperandLevels(numbers[1])
        for name, operand in zip(("x_gaps", "w_gaps"), numbers, strict=True):
            gaps = nn.Parameter(torch.zeros(len(operand.ascending_codes()))) if _is_learned(operand) else None
            self.register_parameter(name, gaps)
        largest_product = numbers[0].largest * numbers[1].largest
        self.fraction_bits = math.floor(math.log2(self.table_format.high / largest_product))
        self.note_start()

    @property
    def usual_rate(self) -> float:
        return _USUAL_RATE

    def forward(self) -> Tensor:
        return torch.outer(self.activation(self.x_gaps), self.weight(self.w_gaps)) * 2.0**self.fraction_bits

    def _build(self) -> KernelTable:
        x_stairs = self.activation.stairs(self.x_gaps, self._x_stairs)
        return super()._build()._replace(x_stairs=x_stairs, w_stairs=self.weight.stairs(self.w_gaps, self._w_stairs))

    def present_numbers(self) -> NumbersPair:
        return self.activation.present(self.x_gaps, self.numbers[0]), self.weight.present(self.w_gaps, self.numbers[1])

    def is_exact(self) -> bool:
        """Returns True, although its table rounds the products to 16 bits."""
        return True

    def rounded(self, tolerance: float, weight_usage: np.ndarray | None = None) -> Multiplier:
        """Returns the exact multiplier of the smallest integers within this tolerance of the learned levels."""
        x_numbers, w_numbers = (
            as_small_integers(present, tolerance, usage)
            if isinstance(present, Levels) and _is_learned(start)
            else present
            for present, start, usage in zip(self.present_numbers(), self.numbers, (None, weight_usage), strict=True)
        )
        fixed = exact_for((x_numbers, w_numbers)).to(self.format.device)
        fixed._origin = f"exact(numbers={x_numbers} x {w_numbers})"
        return fixed

    def freeze(self, weight_usage: np.ndarray | None = None) -> Multiplier:
        """Rounds the levels so that the mean weight of each output stays.

        Each code has some share of an output's weights. `weight_usage[i, j]` is the mean, over the outputs, of the
        product of the shares of the codes i and j. By default all shares are equal.
        """
        self.warn_if_unmoved()
        count = len(self.numbers[1].ascending_codes())
        usage = np.full((count, count), count**-2) if weight_usage is None else weight_usage[:count, :count]
        return self.rounded(USUAL_TOLERANCE, usage)

    def options(self) -> dict[str, Any]:
        return {"numbers": [operand.description() for operand in self.numbers]}
