"""This module checks what makes an array a table: its shape, its entries and their width."""

import warnings
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from amnn.kernels.settings import code_range
from amnn.quantization.config import operand_pair

MIN_BITS = 2
MAX_BITS = 8  # of a table's operand
MAX_NETLIST_BITS = 16
MAX_OUTPUT_BITS = 16

BitsLike = int | Sequence[int]
SignedLike = bool | Sequence[bool]


class Signedness(NamedTuple):
    """Whether each operand is signed. The pair is true if the product is signed."""

    activation: bool
    weight: bool

    def __bool__(self) -> bool:
        return self.activation or self.weight


def checked_signed(signed: SignedLike) -> Signedness:
    pair = operand_pair("signed", signed)
    if any(value not in (False, True) for value in pair):
        raise ValueError(f"signed must be True, False or an (activation, weight) pair of them, not {signed!r}")
    return Signedness(bool(pair[0]), bool(pair[1]))


def checked_bits(bits: BitsLike, most: int = MAX_BITS) -> tuple[int, int]:
    pair = operand_pair("bits", bits)
    if any(not isinstance(value, Integral) or not MIN_BITS <= int(value) <= most for value in pair):
        raise ValueError(f"an operand has {MIN_BITS} to {most} bits, but bits is {bits!r}")
    return int(pair[0]), int(pair[1])


def bits_of_shape(shape: Sequence[int]) -> tuple[int, int]:
    sides = [1 << bits for bits in range(MIN_BITS, MAX_BITS + 1)]
    if len(shape) != 2 or any(side not in sides for side in shape):
        raise ValueError(
            f"a table has the shape (2^activation bits, 2^weight bits) with {MIN_BITS} to {MAX_BITS} bits each, "
            f"so two sides from {sides}; found the shape {tuple(shape)}"
        )
    return int(shape[0]).bit_length() - 1, int(shape[1]).bit_length() - 1


def operand_codes(bits: Sequence[int], signed: Sequence[bool]) -> tuple[Tensor, Tensor]:
    """Returns the activation and the weight of every entry, as int64 tensors of the table's shape."""
    x, w = (torch.arange(1 << n, device="cpu") + code_range(n, s)[0] for n, s in zip(bits, signed, strict=True))
    rows, columns = torch.meshgrid(x, w, indexing="ij")
    return rows.clone(), columns.clone()


def tabulated(function: Callable[[Any, Any], Any], x: Tensor, w: Tensor) -> Any:
    """Returns the function of each pair of these operands.

    Python's numbers come first, since `x >>= 1` and `(x > 0) + (w > 0)` mean something else for tensors.
    """
    try:
        all_products = np.asarray(function(x.clone(), w.clone()))
        refusal = None
    except Exception as error:  # a model for integers can refuse tensors in any way
        all_products = None
        refusal = error
    values = []
    try:
        for pair in zip(x.flatten().tolist(), w.flatten().tolist(), strict=True):
            value = function(*pair)
            values.append(value.item() if isinstance(value, Tensor | np.ndarray) else value)
    except Exception as error:
        if refusal is not None:
            raise ValueError(
                f"the function fails for {pair}, with {error!r}, and for tensors, with {refusal!r}"
            ) from error
        return all_products
    table = np.reshape(values, x.shape)
    if all_products is not None and not np.array_equal(all_products, table):
        warnings.warn(
            "the function gives tensors another result than integers; the table is for integers", stacklevel=3
        )
    return table


def bit_values(bits: int, signed: bool) -> Tensor:
    """Returns [index, bit], with 0 or 1, and -1 for a set sign bit, so that a code is the sum of value * 2^bit."""
    values = (torch.arange(1 << bits)[:, None] + code_range(bits, signed)[0]) >> torch.arange(bits) & 1
    values[:, -1] *= -1 if signed else 1
    return values


def integer_entries(table: Any) -> Tensor:
    """Returns a checked int32 copy on the CPU."""
    if isinstance(table, Tensor):
        table = table.detach().cpu()
        table = (table.double() if table.is_floating_point() else table).numpy()
    try:
        array = np.asarray(table)
    except ValueError as error:
        raise ValueError(f"a table is a rectangular array of integers: {error}") from error
    if array.dtype.kind not in "iuf":
        raise ValueError(f"a table holds integers of at most {MAX_OUTPUT_BITS} bits, not values of type {array.dtype}")
    bits_of_shape(array.shape)
    values = array.astype(np.float64)
    for problem, has_problem in (
        ("is not finite", ~np.isfinite(values)),
        ("is not an integer", values != np.rint(values)),
        (f"does not fit {MAX_OUTPUT_BITS} bits", np.abs(values) >= 1 << MAX_OUTPUT_BITS),
    ):
        if has_problem.any():
            row, column = np.argwhere(has_problem)[0]
            raise ValueError(f"the table's entry [{row}, {column}] = {array[row, column]} {problem}")
    return torch.from_numpy(np.ascontiguousarray(values, dtype=np.int32))


def checked_output_bits(table: Tensor, signed: Signedness, output_bits: int | None) -> int:
    """Returns `output_bits`, or by default the sum of the operands' widths, and more if the entries need it."""
    if output_bits is not None and not (isinstance(output_bits, Integral) and 1 <= output_bits <= MAX_OUTPUT_BITS):
        raise ValueError(f"output_bits must be an integer from 1 to {MAX_OUTPUT_BITS}, not {output_bits!r}")
    least = int(table.min())
    most = int(table.max())
    if least < 0 and not signed:
        raise ValueError(f"the table holds {least}, but both operands are unsigned; is it a signed=True multiplier?")
    widths = [int(output_bits)] if output_bits else range(sum(bits_of_shape(table.shape)), MAX_OUTPUT_BITS + 1)
    for width in widths:
        low, high = code_range(width, bool(signed))
        if low <= least and most <= high:
            return width
    raise ValueError(
        f"the table's entries run from {least} to {most}, but {'a signed' if signed else 'an unsigned'} "
        f"output of {width} bits holds only {low} to {high}"
    )
