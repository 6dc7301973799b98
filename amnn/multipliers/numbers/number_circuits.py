"""This module builds the circuits of multipliers whose operands have `numbers`.

With operands of up to 8 bits, a circuit ends by aligning its product in fixed point, so that plain adders can sum it.
With wider ones it ends in a float32.
"""

from collections.abc import Callable

import numpy as np

from amnn.circuits import buses, floats
from amnn.circuits.buses import Bus
from amnn.circuits.floats import Scientific
from amnn.circuits.logic import Logic, from_words
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.numbers.number_tables import exact_products, fraction_bits_of, has_negative_products
from amnn.multipliers.tables import MAX_BITS
from amnn.multipliers.wide import NetlistMultiplier, array_logic
from amnn.quantization.numbers.base import Numbers
from amnn.quantization.numbers.formats import FLOAT32, FLOATS, Floats, Integers
from amnn.quantization.numbers.names import NumbersPair

# Builds the product from the activation's and the weight's bits.
Core = Callable[[Logic, Bus, Bus], Scientific]

_MOST_SIGNIFICAND_BITS = 8  # of a format that is decoded by a lookup and then multiplied
_MOST_DIAGRAM_BITS = 8  # of both operands; up to here a decision diagram is as good a circuit as any


def _fields(numbers: Numbers) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns the significand and the exponent of each code's magnitude, and their bias."""
    magnitudes = np.abs(np.nan_to_num(numbers.values))
    bias = fraction_bits_of(magnitudes)
    if magnitudes.max() * 2.0**bias < 1 << _MOST_SIGNIFICAND_BITS:
        return np.ldexp(magnitudes, bias).astype(np.int64), np.zeros(len(magnitudes), np.int64), bias
    mantissas, exponents = np.frexp(magnitudes)
    width = fraction_bits_of(mantissas)
    least = int(exponents[magnitudes > 0].min())
    return np.ldexp(mantissas, width).astype(np.int64), (exponents - least) * (magnitudes > 0), width - least


def decoded(logic: Logic, bus: Bus, numbers: Numbers, subnormals: bool = True) -> Scientific:
    """Returns what these bits are worth in this format."""
    if isinstance(numbers, Floats):
        return floats.unpacked_float(logic, bus, numbers.mantissa_bits, numbers.bias, subnormals)
    significands, exponents, bias = _fields(numbers)
    (sign,) = buses.looked_up(logic, (numbers.values < 0).tolist(), bus, 1)
    exponent, significand = (
        buses.looked_up(logic, field.tolist(), bus, int(field.max()).bit_length())
        for field in (exponents, significands)
    )
    return Scientific(sign, exponent, significand, bias)


def _words(logic: Logic, bus: Bus, numbers: NumbersPair, signed: bool = False) -> np.ndarray:
    """Makes the bus the logic's output, and returns its words for every pair of codes."""
    x, w = (np.arange(1 << operand.bits) for operand in numbers)
    logic.outputs = list(bus) or [0]
    return logic.results((w, numbers[1].bits), (x[:, None], numbers[0].bits), signed=signed)


def from_fixed_point(logic: Logic, numbers: NumbersPair, fraction_bits: int) -> Multiplier:
    """Returns the multiplier whose entries are the logic's outputs."""
    entries = _words(logic, logic.outputs, numbers, has_negative_products(numbers))
    multiplier = Multiplier(entries, output_bits=len(logic.outputs), numbers=numbers, fraction_bits=fraction_bits)
    multiplier._body = logic.body(numbers[1].bits)
    return multiplier


def from_core(core: Core, numbers: NumbersPair) -> Multiplier:
    """Returns the multiplier that gives the core's products."""
    bits = numbers[0].bits, numbers[1].bits
    logic = Logic(sum(bits))
    product = core(logic, logic.inputs[bits[1] :], logic.inputs[: bits[1]])
    if max(bits) > MAX_BITS:
        logic.outputs = floats.as_float32(logic, product)
        return NetlistMultiplier(logic, bits, numbers=numbers)
    is_used = np.isfinite(exact_products(numbers))
    significands = _words(logic, product.significand, numbers)[is_used]
    magnitudes = np.ldexp(significands, _words(logic, product.exponent, numbers)[is_used] - product.bias)
    fraction_bits = fraction_bits_of(magnitudes)
    is_signed = has_negative_products(numbers)
    width = max(int(magnitudes.max() * 2.0**fraction_bits).bit_length(), 1) + int(is_signed)
    logic.outputs = floats.aligned(logic, product, fraction_bits, width, is_signed)
    return from_fixed_point(logic, numbers, fraction_bits)


def from_encoded_result(circuit: Logic, numbers: NumbersPair, result: Numbers) -> Multiplier:
    """Returns the multiplier of a circuit whose output has the format `result`."""
    bits = numbers[0].bits, numbers[1].bits
    if max(bits) > MAX_BITS and result in (FLOAT32, FLOATS["bfloat16"]):  # these are a float32's top bits
        logic = Logic(sum(bits))
        logic.outputs = [*[0] * (FLOAT32.bits - result.bits), *circuit.copy_into(logic, logic.inputs)]
        return NetlistMultiplier(logic, bits, numbers=numbers)
    return from_core(lambda logic, x, w: decoded(logic, circuit.copy_into(logic, [*w, *x]), result), numbers)


def exact_for(numbers: NumbersPair) -> Multiplier:
    """Returns the multiplier of the true products, which are rounded to float32 only if they need more digits."""
    x_numbers, w_numbers = numbers
    bits = x_numbers.bits, w_numbers.bits
    if isinstance(x_numbers, Integers) and isinstance(w_numbers, Integers):
        everything = ((1,) * bits[1],) * bits[0]
        return from_fixed_point(array_logic(bits, (x_numbers.has_sign, w_numbers.has_sign), everything), numbers, 0)
    are_floats = [isinstance(operand, Floats) for operand in numbers]
    are_short = all(
        is_float or _fields(operand)[0].max() < 1 << _MOST_SIGNIFICAND_BITS
        for operand, is_float in zip(numbers, are_floats, strict=True)
    )

    def core(logic: Logic, x: Bus, w: Bus) -> Scientific:
        return floats.exact_product(logic, decoded(logic, x, x_numbers), decoded(logic, w, w_numbers))

    if max(bits) > MAX_BITS or all(are_floats) or (are_short and sum(bits) > _MOST_DIAGRAM_BITS):
        return from_core(core, numbers)
    multiplier = Multiplier(exact_products(numbers).astype(np.float32), numbers=numbers)
    if are_short:
        words = multiplier.products(*np.indices(multiplier.table_format.shape))
        multiplier._body = from_words(words, multiplier.output_bits).body(bits[1])
    return multiplier


def float_pair(family: str, numbers: NumbersPair) -> tuple[Floats, Floats]:
    """Returns the formats, which must be floats."""
    x_numbers, w_numbers = numbers
    if not (isinstance(x_numbers, Floats) and isinstance(w_numbers, Floats)):
        raise ValueError(f"{family} multiplies floats, not {x_numbers} and {w_numbers}")
    return x_numbers, w_numbers


def by_added_logarithms(numbers: tuple[Floats, Floats], added: float, subnormals: bool) -> Multiplier:
    """Returns the multiplier that adds two floats' exponents and mantissas, and `added`, as one number."""

    def core(logic: Logic, x: Bus, w: Bus) -> Scientific:
        operands = [decoded(logic, bus, operand, subnormals) for bus, operand in zip((x, w), numbers, strict=True)]
        if subnormals:
            operands = [floats.normalized(logic, operand) for operand in operands]
        return floats.added_logarithms(logic, operands[0], operands[1], added)

    return from_core(core, numbers)
