"""This module defines what all formats that `numbers=` takes have in common."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amnn.kernels.numbers.stairs import stairs_of

MOST_SCALED_BITS = 8  # a wider format holds a network's values as they are, so it gets no scale


@dataclass(frozen=True)
class Numbers:
    """A format, which says what each of an operand's bit patterns is worth. An operand's code is its bit pattern."""

    limit: float | None = field(default=None, kw_only=True)  # codes of a larger magnitude are never used

    @property
    def name(self) -> str:
        """What `numbers=` calls it."""
        raise NotImplementedError

    def _all_values(self) -> np.ndarray:
        """Returns each code's value in float64. A code that is no number has NaN or an infinity."""
        raise NotImplementedError

    def _boundaries(self, lower_codes: np.ndarray, upper_codes: np.ndarray) -> np.ndarray:
        """Returns the values at which rounding goes from each code to the next larger one."""
        values = self.values
        return (values[lower_codes] + values[upper_codes]) / 2

    def _rounds_up(self, lower_codes: np.ndarray, upper_codes: np.ndarray) -> np.ndarray:
        """Returns whether a value just on each boundary takes the larger code. Ties go to the even one."""
        return lower_codes % 2 > upper_codes % 2

    @property
    def values(self) -> np.ndarray:
        """Each code's value, and NaN for the codes that quantization never gives."""
        return _values(self).copy()

    @property
    def bits(self) -> int:
        """The width of a code."""
        return len(_values(self)).bit_length() - 1

    @property
    def largest(self) -> float:
        """The largest magnitude."""
        return float(np.nanmax(np.abs(_values(self))))

    @property
    def full_scale(self) -> float:
        """The value onto which a range's largest magnitude is scaled."""
        return self.largest

    @property
    def has_thresholds(self) -> bool:
        """Whether each layer learns where its activations go from one code to the next."""
        return False

    @property
    def kind(self) -> str:
        """What stays the same when a state with other levels or another limit is loaded."""
        return self.name

    def up_to(self, limit: float) -> "Numbers":
        """Returns the format without the codes of a larger magnitude."""
        return self if limit >= self.largest else replace(self, limit=limit)

    def ascending_codes(self) -> np.ndarray:
        """Returns the codes that are used, in the order of their values. Of codes with one value, the first is used."""
        values = self.values.astype(np.float32)
        patterns = values.view(np.int32)
        _, codes = np.unique(np.where(patterns < 0, patterns ^ 0x7FFFFFFF, patterns), return_index=True)
        return codes[np.isfinite(values[codes])]

    def thresholds(self) -> np.ndarray:
        """Returns the largest float32 that rounds to each of the ascending codes but the last."""
        codes = self.ascending_codes()
        lower_codes = codes[:-1]
        upper_codes = codes[1:]
        boundaries = self._boundaries(lower_codes, upper_codes)
        thresholds = boundaries.astype(np.float32)
        is_tie = thresholds == boundaries
        is_too_high = (thresholds > boundaries) | (is_tie & self._rounds_up(lower_codes, upper_codes))
        thresholds[is_too_high] = np.nextafter(thresholds[is_too_high], np.float32(-np.inf))
        values = self.values
        thresholds[values[lower_codes] == values[upper_codes]] = -0.0  # between the two zeros
        return thresholds

    def stairs(self) -> Tensor:
        """Returns the format as the kernels take it."""
        values = torch.from_numpy(self.values).float().nan_to_num(0)
        codes = torch.from_numpy(self.ascending_codes())
        full_scale = values.new_tensor(self.full_scale if self.bits <= MOST_SCALED_BITS else 0)
        return stairs_of(values, codes, values[codes], torch.from_numpy(self.thresholds()), full_scale)

    def description(self) -> Any:
        """Returns plain values from which `numbers_from` makes it again."""
        return self.name if self.limit is None else {"name": self.name, "limit": self.limit}

    def __str__(self) -> str:
        return self.name if self.limit is None else f"{self.name} up to {self.largest:g}"


@lru_cache(maxsize=256)
def _values(numbers: Numbers) -> np.ndarray:
    values = numbers._all_values()
    is_used = np.isfinite(values) if numbers.limit is None else np.abs(values) <= numbers.limit
    return np.where(is_used, values, np.nan)
