"""This module turns what a user passes as `numbers=` into formats."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from amnn.quantization.config import operand_pair
from amnn.quantization.numbers.base import MOST_SCALED_BITS, Numbers
from amnn.quantization.numbers.formats import FLOATS, Integers, Logarithms, Posits
from amnn.quantization.numbers.levels import Levels

NumbersLike = Any  # a name, a type of torch or ml_dtypes, a `Levels`, or an (activation, weight) pair of those
NumbersPair = tuple[Numbers, Numbers]

_MOST_OCTAVES = 48  # on either side of 1, so that float32 holds any product of two values, and any scale
_CHOICES = (
    f"{', '.join(FLOATS)}, posits such as posit8_es1, logarithms such as log6_f2 or ulog4_f0, "
    "integers such as int8 or uint4, or amnn.Levels"
)


def _named(name: str) -> Numbers:
    if name in FLOATS:
        return FLOATS[name]
    if name == "float8_e8m0fnu":
        raise ValueError(f"{name} has no zero and no sign, and is for scales; QuantConfig(block=32) gives those")
    posit = re.fullmatch(r"posit([3-8])_es([0-3])", name)
    if posit:
        return Posits(int(posit[1]), int(posit[2]))
    logarithm = re.fullmatch(r"(u?)log([2-8])_f([0-7])", name)
    if logarithm:
        return Logarithms(int(logarithm[2]), int(logarithm[3]), has_sign=not logarithm[1])
    integer = re.fullmatch(r"(u?)int([2-8])", name)
    if integer:
        return Integers(int(integer[2]), has_sign=not integer[1])
    raise ValueError(f"unknown number format {name[:40]!r}; choose from {_CHOICES}")


def type_name(value: Any) -> str:
    """Returns the name of a string, or of a type of torch, NumPy or ml_dtypes."""
    return getattr(value, "__name__", str(value)).removeprefix("torch.")


def numbers_from(value: Any) -> Numbers:
    """Returns one operand's format, from its name, its type or its `description()`."""
    if isinstance(value, Numbers):
        return value
    if not isinstance(value, Mapping):
        return _named(type_name(value))
    if "levels" in value and value.keys() <= {"levels", "learned", "thresholds", "limit"}:
        return Levels(**value)
    if value.keys() == {"name", "limit"}:
        return _named(value["name"]).up_to(value["limit"])
    raise ValueError(f"a format's keys are levels, learned and thresholds, not {list(value)}")


def numbers_pair(numbers: NumbersLike) -> NumbersPair:
    """Returns the checked formats of the activation and the weight."""
    activation, weight = map(numbers_from, operand_pair("numbers", numbers))
    for operand in (activation, weight):
        magnitudes = np.abs(operand.values)
        octaves = np.abs(np.log2(magnitudes[magnitudes > 0])).max()
        if operand.bits <= MOST_SCALED_BITS and octaves > _MOST_OCTAVES:
            raise ValueError(f"{operand} reaches 2^{octaves:.0f}, but values lie within 2^±{_MOST_OCTAVES}")
    return activation, weight


def described_pair(numbers: NumbersPair | None) -> list[Any] | None:
    """Returns the formats as plain values, which `numbers_pair` takes."""
    return None if numbers is None else [operand.description() for operand in numbers]
