"""This module holds the approximate multipliers that exist only for floats or for logarithmic numbers."""

from amnn.circuits import buses, floats
from amnn.circuits.buses import Bus
from amnn.circuits.floats import Scientific
from amnn.circuits.logic import Logic
from amnn.multipliers.families import check_integer, family
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.numbers.number_circuits import by_added_logarithms, decoded, float_pair, from_core
from amnn.quantization.numbers.formats import Logarithms
from amnn.quantization.numbers.names import NumbersLike, numbers_pair

_MOST_PRECISION = 16


@family
def l_mul(numbers: NumbersLike = "float8_e4m3fn", subnormals: bool = True) -> Multiplier:
    """Returns L-Mul (Luo and Sun, 2024), which is Mitchell's multiplier with a constant for the mantissas' product.

    The constant is 2^-m for m mantissa bits up to 3, 2^-3 for 4, and 2^-4 for more. A carry goes into the exponent.

    Args:
        subnormals: whether those are first normalized. Otherwise they count as zero, which saves gates.
    """
    formats = float_pair("l_mul", numbers_pair(numbers))
    mantissa_bits = max(operand.mantissa_bits for operand in formats)
    places = min(mantissa_bits, 3) if mantissa_bits <= 4 else 4
    return by_added_logarithms(formats, 2.0**-places, subnormals)


@family
def truncated_mantissa(numbers: NumbersLike = "float8_e4m3fn", kept: int = 2) -> Multiplier:
    """Returns a float multiplier that cuts each mantissa to its top `kept` bits, and multiplies those exactly."""
    formats = float_pair("truncated_mantissa", numbers_pair(numbers))
    check_integer("kept", kept, 0, max(operand.mantissa_bits for operand in formats))

    def core(logic: Logic, x: Bus, w: Bus) -> Scientific:
        x_cut, w_cut = (
            floats.with_significand_bits(decoded(logic, bus, operand), min(kept, operand.mantissa_bits) + 1)
            for bus, operand in zip((x, w), formats, strict=True)
        )
        return floats.exact_product(logic, x_cut, w_cut)

    return from_core(core, formats)


@family
def logarithmic(numbers: NumbersLike = "log6_f2", precision: int = 4) -> Multiplier:
    """Returns a multiplier that adds two logarithms, and looks the power of the sum's fraction up.

    Args:
        precision: the fraction bits of that power, which is rounded to the nearest.
    """
    x_numbers, w_numbers = numbers_pair(numbers)
    if not (isinstance(x_numbers, Logarithms) and isinstance(w_numbers, Logarithms)):
        raise ValueError(f"logarithmic multiplies formats such as log6_f2, not {x_numbers} and {w_numbers}")
    check_integer("precision", precision, 0, _MOST_PRECISION)
    formats = x_numbers, w_numbers
    fraction_bits = max(operand.fraction_bits for operand in formats)

    def core(logic: Logic, x: Bus, w: Bus) -> Scientific:
        sign = 0
        is_nonzero = 1
        logarithms = []
        first_codes = 0  # the code 1 is worth 2^0
        for bus, operand in zip((x, w), formats, strict=True):
            magnitude = bus[:-1] if operand.has_sign else bus
            sign = logic.differ(sign, bus[-1] if operand.has_sign else 0)
            is_nonzero = logic.both(is_nonzero, buses.any_set(logic, magnitude))
            finer = fraction_bits - operand.fraction_bits
            logarithms.append([*[0] * finer, *magnitude])
            first_codes += 1 << finer
        width = max(fraction_bits, *map(len, logarithms)) + 1
        total = buses.total_of(logic, logarithms, width, -first_codes)
        powers = [round(2 ** (step / 2**fraction_bits + precision)) for step in range(1 << fraction_bits)]
        power = buses.looked_up(logic, powers, total[:fraction_bits], max(powers).bit_length())
        return Scientific(sign, total[fraction_bits:], [logic.both(bit, is_nonzero) for bit in power], precision)

    return from_core(core, formats)
