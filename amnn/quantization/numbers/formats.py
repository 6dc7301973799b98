"""This module holds the formats that have a name: floats, posits, logarithmic numbers and integers."""

from dataclasses import dataclass

import numpy as np

from amnn.quantization.numbers.base import Numbers


@dataclass(frozen=True)
class Floats(Numbers):
    """A float with a sign, an exponent and a mantissa, and with subnormals.

    `specials` names the codes that are no numbers: "ieee" for the top exponent, "last" for the largest magnitude,
    "minus zero" for that code, or "none".
    """

    spelling: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: str

    @property
    def name(self) -> str:
        return self.spelling

    def values_of(self, codes: np.ndarray) -> np.ndarray:
        """Returns what these bit patterns are worth, and NaN for those that are no finite numbers."""
        sign_bit = 1 << (self.exponent_bits + self.mantissa_bits)
        magnitudes = codes % sign_bit
        exponents, mantissas = np.divmod(magnitudes, 1 << self.mantissa_bits)
        significands = np.where(exponents > 0, mantissas + (1 << self.mantissa_bits), mantissas)
        values = significands * 2.0 ** (np.maximum(exponents, 1) - self.bias - self.mantissa_bits)
        is_special = {
            "ieee": exponents == (1 << self.exponent_bits) - 1,
            "last": magnitudes == sign_bit - 1,
            "minus zero": codes == sign_bit,
            "none": False,
        }[self.specials]
        return np.where(is_special, np.nan, np.where(codes >= sign_bit, -values, values))

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def largest(self) -> float:
        if self is FLOAT32:  # whose values are too many to list
            return float(np.finfo(np.float32).max)
        return super().largest

    def _all_values(self) -> np.ndarray:
        return self.values_of(np.arange(1 << self.bits))


FLOAT32 = Floats("float32", 8, 23, 127, "ieee")  # only products have it
FLOATS = {
    floats.name: floats
    for floats in (
        Floats("float4_e2m1fn", 2, 1, 1, "none"),
        Floats("float6_e2m3fn", 2, 3, 1, "none"),
        Floats("float6_e3m2fn", 3, 2, 3, "none"),
        Floats("float8_e3m4", 3, 4, 3, "ieee"),
        Floats("float8_e4m3", 4, 3, 7, "ieee"),
        Floats("float8_e4m3fn", 4, 3, 7, "last"),
        Floats("float8_e4m3fnuz", 4, 3, 8, "minus zero"),
        Floats("float8_e4m3b11fnuz", 4, 3, 11, "minus zero"),
        Floats("float8_e5m2", 5, 2, 15, "ieee"),
        Floats("float8_e5m2fnuz", 5, 2, 16, "minus zero"),
        Floats("float16", 5, 10, 15, "ieee"),
        Floats("bfloat16", 8, 7, 127, "ieee"),
    )
}


def _posit_value(code: int, bits: int, exponent_bits: int) -> float:
    half = 1 << (bits - 1)
    if code % half == 0:
        return np.nan if code else 0.0
    if code > half:
        return -_posit_value(2 * half - code, bits, exponent_bits)
    digits = format(code, f"0{bits - 1}b")
    run = len(digits) - len(digits.lstrip(digits[0]))
    regime = run - 1 if digits[0] == "1" else -run
    rest = digits[run + 1 :].ljust(exponent_bits, "0")
    exponent = int("0" + rest[:exponent_bits], 2)
    fraction = rest[exponent_bits:]
    return int("1" + fraction, 2) * 2.0 ** ((regime << exponent_bits) + exponent - len(fraction))


@dataclass(frozen=True)
class Posits(Numbers):
    """A posit (Gustafson and Yonemoto, 2017). It rounds as its bits do, and rounds nothing but zero to zero."""

    width: int
    exponent_bits: int

    @property
    def name(self) -> str:
        return f"posit{self.width}_es{self.exponent_bits}"

    @property
    def full_scale(self) -> float:
        """Twice the end of its most precise regime, since near its largest value a posit has no fraction bits left."""
        return min(2.0 ** (1 + (1 << self.exponent_bits)), self.largest)

    def _all_values(self) -> np.ndarray:
        return np.array([_posit_value(code, self.width, self.exponent_bits) for code in range(1 << self.width)])

    def _boundaries(self, lower_codes: np.ndarray, upper_codes: np.ndarray) -> np.ndarray:
        one_bit_longer = Posits(self.width + 1, self.exponent_bits).values
        return np.where((lower_codes == 0) | (upper_codes == 0), 0, one_bit_longer[2 * lower_codes + 1])


@dataclass(frozen=True)
class Logarithms(Numbers):
    """A number whose magnitude's code k is worth 2^((k - 1) / 2^fraction_bits). The code 0 is worth zero."""

    width: int
    fraction_bits: int
    has_sign: bool

    @property
    def name(self) -> str:
        return f"{'' if self.has_sign else 'u'}log{self.width}_f{self.fraction_bits}"

    def _all_values(self) -> np.ndarray:
        codes = np.arange(1 << (self.width - 1 if self.has_sign else self.width))
        exponents, fractions = np.divmod(codes - 1, 1 << self.fraction_bits)
        significands = (2.0 ** (fractions / (1 << self.fraction_bits))).astype(np.float32)
        magnitudes = np.where(codes > 0, significands * 2.0**exponents, 0)
        return np.concatenate([magnitudes, -magnitudes]) if self.has_sign else magnitudes

    def _boundaries(self, lower_codes: np.ndarray, upper_codes: np.ndarray) -> np.ndarray:
        lower = self.values[lower_codes]
        upper = self.values[upper_codes]
        return np.where(lower * upper > 0, np.copysign(np.sqrt(lower * upper), lower), (lower + upper) / 2)


@dataclass(frozen=True)
class Integers(Numbers):
    """Integers without a zero point. Signed ones are in two's complement, and leave the most negative code unused."""

    width: int
    has_sign: bool

    @property
    def name(self) -> str:
        return f"{'' if self.has_sign else 'u'}int{self.width}"

    def _all_values(self) -> np.ndarray:
        codes = np.arange(1 << self.width, dtype=np.float64)
        half = len(codes) // 2
        return np.concatenate([codes[:half], [np.nan], codes[half + 1 :] - 2 * half]) if self.has_sign else codes
