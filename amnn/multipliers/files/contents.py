"""This module defines what readers return and writers receive."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from amnn.multipliers.tables import Signedness

MAX_FILE_BYTES = 16 << 20


class Stored(NamedTuple):
    """A whole multiplier. `table` is int32, on the CPU."""

    table: Tensor
    signed: Signedness
    output_bits: int
    body: str | None = None  # Verilog statements, where the structure is known
    published: dict[str, float] | None = None
    is_for_table_scheme: bool = False  # its maker says so, whatever the entries look like
    fraction_bits: int = 0  # output bits that lie below the product's unit


class Hints(NamedTuple):
    """What the user says of a file, before any transposition."""

    bits: tuple[int, int] | None = None
    top: str | None = None
    parameters: Mapping[str, int] = {}
    ties: Mapping[str, int] = {}
    output: str | None = None  # the product's port, column or array


@dataclass
class Found:
    """A file's numbers, and what it says about them. None stands for what it leaves open."""

    values: np.ndarray  # a matrix, or its rows in one run
    signed: tuple[bool | None, bool | None] = (None, None)  # unless the order is certain, a stated operand ascends
    output_bits: int | None = None
    by_bit_pattern: bool = False  # whether this format usually lists a signed operand as 0, 1, ..., -2, -1
    order_is_certain: bool = False  # whether it always does
    word_bits: int | None = None  # if values are words of this width, in two's complement for a signed multiplier
    is_own: bool = False  # amnn wrote it, so it may look nothing like a product
    body: str | None = None
    published: dict[str, float] | None = None
    is_for_table_scheme: bool = False
    fraction_bits: int = 0
