"""The formats of `numbers=`, against ml_dtypes and against definitions that are written out here."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

import amnn
from amnn.kernels.numbers.stairs import Stairs, codes_for
from amnn.quantization.numbers.formats import FLOATS
from amnn.quantization.numbers.names import numbers_from, numbers_pair


def codes_of(numbers, values, device="cpu"):
    stairs = Stairs(*numbers_from(numbers).stairs().to(device))
    return codes_for(torch.tensor(values, dtype=torch.float32, device=device), stairs).cpu().numpy()


def around(values):
    """Returns the values, the ties between neighbours, and the floats just beside both."""
    ordered = np.sort(values[np.isfinite(values)])
    points = np.concatenate([ordered, (ordered[1:] + ordered[:-1]) / 2]).astype(np.float32)
    return np.concatenate([points, np.nextafter(points, np.float32(np.inf)), np.nextafter(points, np.float32(-np.inf))])


@pytest.mark.parametrize("name", FLOATS)
def test_floats_equal_ml_dtypes_on_all_codes_and_ties(backend_device, name):
    dtype = np.float16 if name == "float16" else getattr(ml_dtypes, name)
    numbers = numbers_from(dtype)
    words = np.uint8 if numbers.bits <= 8 else np.uint16
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << numbers.bits).astype(words).view(dtype).astype(np.float64)
    np.testing.assert_array_equal(numbers.values, np.where(np.isfinite(values), values, np.nan))
    largest = float(ml_dtypes.finfo(dtype).max)
    inputs = np.concatenate([around(values), np.float32([3.4e38, -3.4e38, 0.0, -0.0])])
    saturated = inputs.clip(-largest, largest).astype(dtype).view(words)
    np.testing.assert_array_equal(codes_of(name, inputs, backend_device), saturated)


def posit_code(value, bits, exponent_bits):
    """Writes the value's posit bits out in full, and rounds that string to the nearest even code."""
    if value == 0:
        return 0
    mantissa, scale = np.frexp(abs(float(value)))
    regime, exponent = divmod(int(scale) - 1, 1 << exponent_bits)
    digits = "1" * (regime + 1) + "0" if regime >= 0 else "0" * -regime + "1"
    digits += format(exponent + (1 << exponent_bits), "b")[1:] + format(int(mantissa * 2**25), "b")[1:]
    code = round(Fraction(int(digits, 2), 1 << (len(digits) - bits + 1)))
    code = min(max(code, 1), (1 << (bits - 1)) - 1)
    return code if value > 0 else (1 << bits) - code


@pytest.mark.parametrize(("bits", "exponent_bits"), [(4, 0), (6, 1), (8, 0), (8, 1), (8, 2)])
def test_posits_round_as_their_bits_do(bits, exponent_bits):
    name = f"posit{bits}_es{exponent_bits}"
    powers = 2.0 ** np.arange(-30, 30)
    inputs = np.concatenate([around(numbers_from(name).values), around(np.concatenate([powers, -powers]))])
    assert codes_of(name, inputs).tolist() == [posit_code(value, bits, exponent_bits) for value in inputs]


def test_logarithms_round_to_the_nearest_logarithm():
    inputs = 2 ** np.random.default_rng(0).uniform(0, 9, 1000)
    wanted = np.rint(4 * np.log2(inputs)).clip(0, 30) + 1
    np.testing.assert_array_equal(codes_of("log6_f2", inputs), wanted)
    np.testing.assert_array_equal(codes_of("log6_f2", -inputs), wanted + 32)
    assert codes_of("ulog3_f0", [-5, 0.5, 0.51, 1.41, 1.42, 1000]).tolist() == [0, 0, 1, 1, 2, 7]


def test_levels_keep_their_order_and_leave_spare_codes_unused():
    assert codes_of(amnn.Levels([4, -1, 0]), [-9, -0.6, -0.4, 1.9, 2.1, 9]).tolist() == [1, 1, 2, 2, 0, 0]
    assert codes_of("int4", [-9, -2.5, 0.5, 1.5, 9]).tolist() == [9, 14, 0, 2, 7]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: numbers_pair("fp8"), "unknown number format 'fp8'; choose from .*float8_e4m3fn"),
        (lambda: numbers_pair("float8_e8m0fnu"), "is for scales"),
        (lambda: numbers_pair("log8_f0"), r"reaches 2\^126"),
        (lambda: numbers_pair(["int8"] * 3), "numbers takes one value or"),
        (lambda: amnn.Levels([0, 1, float("nan")]), "must be finite"),
        (lambda: amnn.Levels([0, 1e39]), "must be finite"),
        (lambda: amnn.Levels([2, 2, 2]), "all equal to 2"),
        (lambda: amnn.Levels(range(257)), "2 to 256 levels"),
        (lambda: amnn.Levels([0, 1, 1], learned=True), "must all differ"),
        (lambda: amnn.multipliers.exact(4, numbers="int8"), "but bits is 4"),
        (lambda: amnn.multipliers.exact(signed=True, numbers="int8"), "does not go with signed="),
        (lambda: amnn.multipliers.l_mul("posit8_es1"), "multiplies floats"),
        (lambda: amnn.QuantConfig(block=32, ranges="token"), "take the place of ranges"),
        (lambda: amnn.QuantConfig(block=0), "block must be an integer"),
    ],
)
def test_bad_formats_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
