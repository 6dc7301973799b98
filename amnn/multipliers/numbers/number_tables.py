"""This module turns the products of two formats' values into a table's entries, which are in fixed point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from amnn.kernels.settings import code_range
from amnn.multipliers.tables import MAX_BITS, MAX_OUTPUT_BITS, tabulated
from amnn.quantization.numbers.names import NumbersPair

MAX_ENTRY_BITS = 100  # so that float32 holds any sum of them

_LEAST_GAIN = 0.3


class Entries(NamedTuple):
    """Whole numbers, each worth 2^-fraction_bits. They are int32 if they fit 16 bits, and otherwise float64."""

    table: Tensor
    fraction_bits: int
    output_bits: int


def has_negative_products(numbers: NumbersPair) -> bool:
    """Returns whether either format has negative values, so that the products are in two's complement."""
    return any(np.nanmin(operand.values) < 0 for operand in numbers)


def exact_products(numbers: NumbersPair) -> np.ndarray:
    """Returns the true product of each pair of codes, and NaN where either code is never used."""
    return np.outer(numbers[0].values, numbers[1].values)


def fraction_bits_of(values: np.ndarray) -> int:
    """Returns the fewest fraction bits that hold all finite ones of these values exactly."""
    mantissas, exponents = np.frexp(values[np.isfinite(values) & (values != 0)])
    significands = np.ldexp(mantissas, 53).astype(np.int64)
    lowest_ones = np.log2(significands & -significands).astype(np.int64) + exponents - 53
    return -int(lowest_ones.min(initial=0))


def gain_of(values: np.ndarray, numbers: NumbersPair) -> float:
    """Returns the factor by which these products are larger than the true ones, on the whole."""
    exact = exact_products(numbers)
    is_used = np.isfinite(exact)
    return float(values[is_used] @ exact[is_used] / (exact[is_used] @ exact[is_used]))


def is_plausible(gain: float) -> bool:
    """Returns whether products of this gain can be those of an approximate multiplier."""
    return _LEAST_GAIN < gain < 1 / _LEAST_GAIN


def check_has_table(numbers: NumbersPair) -> None:
    """Raises a ValueError unless a table can hold the products of these formats."""
    for operand in numbers:
        if operand.bits > MAX_BITS:
            raise ValueError(f"{operand} has {operand.bits} bits, but a table's operands have at most {MAX_BITS}")


def values_of_function(function: Callable[[Any, Any], Any], numbers: NumbersPair) -> np.ndarray:
    """Returns the function of each pair of values that are used, rounded to float32."""
    check_has_table(numbers)
    rows, columns = (np.isfinite(operand.values) for operand in numbers)
    x, w = np.meshgrid(numbers[0].values[rows], numbers[1].values[columns], indexing="ij")
    values = np.zeros((len(rows), len(columns)))
    with np.errstate(over="ignore"):
        values[np.ix_(rows, columns)] = np.float32(tabulated(function, torch.from_numpy(x), torch.from_numpy(w)))
    return values


def entries_of(table: Any, numbers: NumbersPair, fraction_bits: int | None, output_bits: int | None) -> Entries:
    """Returns the checked entries of a table of values or, with `fraction_bits`, of one that holds entries already."""
    check_has_table(numbers)
    values = np.array(table.detach().cpu().double().numpy() if isinstance(table, Tensor) else table, np.float64)
    is_used = np.isfinite(exact_products(numbers))
    if values.shape != is_used.shape:
        raise ValueError(f"{numbers[0]} and {numbers[1]} need a table of the shape {is_used.shape}, not {values.shape}")
    if not np.isfinite(values[is_used]).all():
        row, column = np.argwhere(is_used & ~np.isfinite(values))[0]
        raise ValueError(f"the product of {numbers[0].values[row]:g} and {numbers[1].values[column]:g} is not finite")
    if fraction_bits is None:
        values[~is_used] = 0
        gain = gain_of(values, numbers)
        if not is_plausible(gain):
            raise ValueError(f"its products are {gain + 0:.3g} times those of {numbers[0]} and {numbers[1]}")
        fraction_bits = fraction_bits_of(values)
        values = np.ldexp(values, fraction_bits)
    if not np.isfinite(values).all() or (values != np.rint(values)).any():
        raise ValueError("with fraction_bits, a table's entries are whole numbers")

    is_signed = has_negative_products(numbers)
    least = int(values.min())
    most = int(values.max())
    if least < 0 and not is_signed:
        raise ValueError(f"the table has negative products, but {numbers[0]} and {numbers[1]} have no negative values")
    if output_bits is None:
        output_bits = max(most, -least - 1, 1).bit_length() + int(is_signed)
    if output_bits > MAX_ENTRY_BITS:
        raise ValueError(f"its products span {output_bits} bits, but at most {MAX_ENTRY_BITS} are possible")
    low, high = code_range(output_bits, is_signed)
    if least < low or most > high:
        raise ValueError(f"the table's entries run from {least} to {most}, which does not fit {output_bits} bits")
    entries = torch.from_numpy(np.ascontiguousarray(values + 0))
    return Entries(entries.int() if output_bits <= MAX_OUTPUT_BITS else entries, fraction_bits, output_bits)
