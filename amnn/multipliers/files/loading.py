"""This module makes a multiplier of the right kind from a file and the user's hints."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from amnn.circuits.logic import Logic
from amnn.circuits.reading import ports
from amnn.circuits.reading.netlist import NeedsGates
from amnn.kernels.settings import code_range
from amnn.multipliers import files, wide
from amnn.multipliers.files import described
from amnn.multipliers.files.circuits import FoundGates, read_gates
from amnn.multipliers.files.text_rows import NoInteger, check_size
from amnn.multipliers.multiplier import Multiplier, formats_for, from_stored
from amnn.multipliers.numbers import number_circuits, number_tables
from amnn.multipliers.tables import MAX_BITS, MAX_NETLIST_BITS, MIN_BITS, checked_bits, checked_signed
from amnn.quantization.numbers.base import Numbers
from amnn.quantization.numbers.formats import FLOAT32, Floats
from amnn.quantization.numbers.names import NumbersLike, NumbersPair, numbers_from, numbers_pair, type_name

_SAMPLES = 4096  # on which a wide circuit's signs are inferred
_PRODUCT_LIKE = 0.7  # the least correlation with the exact product
_MOST_PRODUCT_BITS = 34  # a 16 x 16 product, and a last adder's carries
_LOWERINGS = 8  # of the operands' limits, until a narrow result holds all products


class Reading(NamedTuple):
    """The hints that say how to understand a file's operands and its result."""

    signed: Any = None
    bits: Any = None
    transpose: bool = False
    numbers: NumbersLike = None
    result: Any = None


def paths_of(path: str | PathLike[str] | Sequence[str | PathLike[str]]) -> list[Path]:
    """Returns the one file, or the several files of a design."""
    paths = [Path(file) for file in ([path] if isinstance(path, str | PathLike) else path)]
    if not paths:
        raise ValueError("the list of files is empty")
    return paths


def _gates_of(
    paths: Sequence[Path], hints: files.Hints, bits: tuple[int, int] | None, transpose: bool, is_mac: bool = False
) -> FoundGates:
    """Returns a design's gates, with the activation as the first operand."""
    hints = hints._replace(bits=(bits[1], bits[0]) if bits and transpose else bits)
    found = read_gates(paths, hints, ports.MAC if is_mac else ports.MULTIPLIER, is_mac)
    if min(found.bits) < MIN_BITS:
        raise ValueError(f"its operands have {found.bits} bits, but each needs at least {MIN_BITS}")
    if not transpose:
        return found
    first_bits, second_bits = found.bits
    logic = Logic(len(found.logic.inputs))
    weight = logic.inputs[:first_bits]
    activation = logic.inputs[first_bits : first_bits + second_bits]
    logic.outputs = found.logic.copy_into(logic, [*activation, *weight, *logic.inputs[first_bits + second_bits :]])
    return found._replace(
        logic=logic, bits=(second_bits, first_bits), is_declared_signed=found.is_declared_signed[::-1]
    )


def _signs_of(found: FoundGates, hint: Any) -> tuple[bool, ...]:
    """Returns the operands' signedness: that of the hint, or else the one under which the circuit multiplies."""
    generator = np.random.default_rng(0)
    indices = [generator.integers(1 << bits, size=_SAMPLES) for bits in found.bits]
    fits = {}
    for signs in product((False, True), repeat=2) if hint is None else [tuple(checked_signed(hint))]:
        x, w = (index + code_range(bits, sign)[0] for index, bits, sign in zip(indices, found.bits, signs, strict=True))
        operands = (w, found.bits[1]), (x, found.bits[0]), (x * 0, found.addend_bits)
        results = found.logic.results(*operands, signed=any(signs)).astype(np.float64)
        covariance = np.cov(results, x * w)
        fits[signs] = (
            covariance[0, 1] / max(math.sqrt(covariance[0, 0] * covariance[1, 1]), 1e-30),
            covariance[0, 1] / covariance[1, 1],
        )
    signs = max(fits, key=lambda signs: fits[signs][0])
    correlation, gain = fits[signs]
    if correlation < _PRODUCT_LIKE and hint is None:
        raise ValueError("it looks nothing like a product, signed or not; if it is one, pass signed=True or False")
    if correlation < _PRODUCT_LIKE:
        warnings.warn(f"read with signed={signs}, the circuit looks nothing like a product", stacklevel=5)
    elif not number_tables.is_plausible(gain):
        raise ValueError(f"its output is {gain:.3g} times the product. Is it an adder, or does it lack low bits?")
    return signs


def _wide_multiplier(paths: Sequence[Path], hints: files.Hints, reading: Reading) -> Multiplier:
    bits = None if reading.bits is None else checked_bits(reading.bits, MAX_NETLIST_BITS)
    found = _gates_of(paths, hints, bits, reading.transpose)
    if bits not in (None, found.bits):
        raise ValueError(f"its operands have {found.bits} bits, and not the {bits} that were passed")
    if len(found.logic.outputs) > _MOST_PRODUCT_BITS:
        raise ValueError(
            f"its output has {len(found.logic.outputs)} bits, but a product has at most {_MOST_PRODUCT_BITS}"
        )
    multiplier = wide.NetlistMultiplier(found.logic, found.bits, _signs_of(found, reading.signed))
    multiplier.published = found.published
    return multiplier


def _within_result(numbers: NumbersPair, result: Numbers, values_for: Callable[[], np.ndarray]) -> NumbersPair:
    """Returns the formats without the large values whose products the result's format cannot hold."""
    factor = min(math.sqrt(result.largest / (numbers[0].largest * numbers[1].largest)), 1)
    values = values_for()
    for _ in range(_LOWERINGS):
        limited = numbers[0].up_to(factor * numbers[0].largest), numbers[1].up_to(factor * numbers[1].largest)
        if np.isfinite(values[np.isfinite(number_tables.exact_products(limited))]).all():
            return limited
        factor *= 0.9
    raise ValueError(f"it gives codes that are no numbers in {result}, even for products that this format holds")


def _decoded_words(words: np.ndarray, result: Numbers) -> np.ndarray:
    if words.dtype.kind not in "iu" or words.min() < 0 or words.max() >= 1 << result.bits:
        raise ValueError(
            f"its values are not the bit patterns of {result}, which run from 0 to {(1 << result.bits) - 1}"
        )
    return result.values_of(words.astype(np.int64)) if isinstance(result, Floats) else result.values[words]


def _fraction_bits(words: np.ndarray, numbers: NumbersPair) -> int:
    """Returns where the point lies in a fixed-point result: at its end, or where the exact products have it."""
    gain = number_tables.gain_of(words.astype(np.float64), numbers)
    natural = sum(number_tables.fraction_bits_of(operand.values) for operand in numbers)
    fraction_bits = min((0, natural), key=lambda bits: abs(math.log2(abs(gain) + 1e-30) - bits))
    if not number_tables.is_plausible(gain / 2**fraction_bits):
        raise ValueError(
            f"read in fixed point, its results are not the products of {numbers[0]} and {numbers[1]}; "
            "say what its output's bits mean with result=, such as result='bfloat16'"
        )
    return fraction_bits


def _check_follows(multiplier: Multiplier, result: Numbers) -> Multiplier:
    """Returns the multiplier, unless its products show that a format was named wrongly."""
    assert multiplier.numbers is not None
    x, w = (np.resize(operand.ascending_codes(), _SAMPLES) for operand in multiplier.numbers)
    if not multiplier.has_table:  # the products of moderate values stay within any result's range
        x, w = (
            np.resize(np.flatnonzero(abs(abs(operand.values) - 2) < 1.9), _SAMPLES) for operand in multiplier.numbers
        )
    w = np.random.default_rng(0).permutation(w)
    exact = multiplier.numbers[0].values[x] * multiplier.numbers[1].values[w]
    if multiplier.has_table:
        values = multiplier.values.numpy()[x, w]
    else:
        values = multiplier.products(x, w).astype(np.uint32).view(np.float32).astype(np.float64)
    if not np.linalg.norm(values - exact) < np.linalg.norm(exact) * _PRODUCT_LIKE:
        raise ValueError(
            f"read as {result}, its results are not the products of {multiplier.numbers[0]} and "
            f"{multiplier.numbers[1]}; check the hints numbers= and result="
        )
    return multiplier


def _circuit_with_numbers(found: FoundGates, numbers: NumbersPair, result: Numbers | None) -> Multiplier:
    bits = tuple(operand.bits for operand in numbers)
    if found.bits != bits:
        raise ValueError(f"its inputs have {found.bits} bits, but {numbers[0]} and {numbers[1]} have {bits}")
    output_bits = len(found.logic.outputs)
    if result is not None and output_bits != result.bits:
        raise ValueError(f"its output has {output_bits} bits, but {result} has {result.bits}")
    if max(bits) > MAX_BITS:
        if not isinstance(result, Floats):
            raise ValueError("name the float format of its output with result=, such as result='bfloat16'")
        if result.exponent_bits < FLOAT32.exponent_bits:
            limit = math.sqrt(result.largest) * 0.9
            numbers = numbers[0].up_to(limit), numbers[1].up_to(limit)
        return _check_follows(number_circuits.from_encoded_result(found.logic, numbers, result), result)

    def words(signed: bool = False) -> np.ndarray:
        x, w = (np.arange(1 << width) for width in bits)
        return found.logic.results((w, bits[1]), (x[:, None], bits[0]), signed=signed)

    if result is None:
        fraction_bits = _fraction_bits(words(number_tables.has_negative_products(numbers)), numbers)
        return number_circuits.from_fixed_point(found.logic, numbers, fraction_bits)
    numbers = _within_result(numbers, result, lambda: _decoded_words(words(), result))
    return _check_follows(number_circuits.from_encoded_result(found.logic, numbers, result), result)


def _table_with_numbers(
    values: np.ndarray, numbers: NumbersPair, result: Numbers | None, transpose: bool
) -> Multiplier:
    number_tables.check_has_table(numbers)
    shape = tuple(1 << operand.bits for operand in numbers)
    file_shape = shape[::-1] if transpose else shape
    if values.shape not in (file_shape, (math.prod(shape),)):
        raise ValueError(f"it holds the shape {values.shape}, but {numbers[0]} and {numbers[1]} need {file_shape}")
    values = values.reshape(file_shape).T if transpose else values.reshape(shape)
    if result is not None:
        decoded = _decoded_words(values, result)
        return _check_follows(Multiplier(decoded, numbers=_within_result(numbers, result, lambda: decoded)), result)
    if values.dtype.kind == "f":
        return Multiplier(values, numbers=numbers)
    return Multiplier(values / 2 ** _fraction_bits(values, numbers), numbers=numbers)


def _own_file(paths: Sequence[Path], hints: files.Hints) -> Multiplier | None:
    """Returns the multiplier of a file in which amnn has described it, or None for any other file."""
    path = paths[0]
    suffix = path.suffix.lower()
    try:
        if suffix == ".npz" and (contents := described.read_npz(path)):
            return from_described(contents)
        stamp = described.stamp_of(path) if suffix in (".v", ".sv") else None
        if stamp is None:
            return None
        bits = stamp["bits"][0] + stamp.get("addend_bits", 0), stamp["bits"][1]
        logic = described.unchanged_logic(path, bits) or read_gates(paths, hints, ports.MAC).logic
        if len(logic.inputs) != sum(bits):
            raise ValueError(f"its first comment promises inputs of {bits} bits, which its module does not have")
        if stamp["class"] != "Multiplier":
            return wide.from_description(stamp, logic)
        multiplier = number_circuits.from_fixed_point(logic, numbers_pair(stamp["numbers"]), stamp["fraction_bits"])
        if stamp["is_bare"]:
            multiplier._body = None
        return multiplier
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"its description is damaged: {error!r}") from error


def from_described(contents: described.Described) -> Multiplier:
    """Returns the multiplier of a description and its table."""
    description = contents.description
    if not description.get("has_table", True):
        multiplier: Multiplier = wide.from_description(description)
    else:
        widths = {name: description[name] for name in ("output_bits", "numbers", "fraction_bits")}
        multiplier = Multiplier(contents.table, **widths)
        multiplier._body = description.get("netlist")
        if multiplier._body is not None:
            multiplier.logic()  # which refuses anything but amnn's own gates
    multiplier.published = description.get("published", {})
    return multiplier


def _check_agrees(multiplier: Multiplier, reading: Reading) -> None:
    """Refuses hints that contradict a file which describes itself."""
    contradicts = {
        "numbers": reading.numbers is not None and numbers_pair(reading.numbers) != multiplier.numbers,
        "bits": reading.bits is not None and checked_bits(reading.bits, MAX_NETLIST_BITS) != multiplier.bits,
        "signed": reading.signed is not None and checked_signed(reading.signed) != multiplier.signed,
        "result": reading.result is not None,
        "transpose": reading.transpose,
    }
    for hint, applies in contradicts.items():
        if applies:
            raise ValueError(f"the file says that it holds {multiplier.extra_repr()}, so leave out {hint}=")


def _with_numbers(paths: Sequence[Path], hints: files.Hints, reading: Reading, numbers: NumbersPair) -> Multiplier:
    result = None
    if reading.result is not None:
        result = FLOAT32 if type_name(reading.result) == FLOAT32.name else numbers_from(reading.result)
    if paths[0].suffix.lower() not in files.NETLISTS:
        try:
            values = files.read_table(paths, hints).values
        except NoInteger as error:
            raise ValueError(f"{error}; text may have rounded the products' values, so save those as .npy") from None
        return _table_with_numbers(values, numbers, result, reading.transpose)
    found = _gates_of(paths, hints, (numbers[0].bits, numbers[1].bits), reading.transpose)
    return _circuit_with_numbers(found, numbers, result)


def load(paths: Sequence[Path], hints: files.Hints, reading: Reading) -> Multiplier:
    """Does the work of `Multiplier.load`."""
    path = paths[0]
    numbers = formats_for(reading.numbers, reading.bits, reading.signed)
    with files.naming(path) as suffix:
        check_size(path)
        multiplier = _own_file(paths, hints)
        if multiplier is not None:
            _check_agrees(multiplier, reading)
        elif numbers is not None:
            multiplier = _with_numbers(paths, hints, reading, numbers)
        elif reading.result is not None:
            raise ValueError("result= needs numbers=, which says what the operands' bits mean")
    is_wide = suffix in files.NETLISTS and reading.bits is not None
    is_wide = is_wide and max(checked_bits(reading.bits, MAX_NETLIST_BITS)) > MAX_BITS
    if multiplier is None and not is_wide:
        with suppress(NeedsGates):
            return from_stored(files.read(paths, reading.signed, reading.bits, reading.transpose, hints), path.stem)
    if multiplier is None:
        with files.naming(path):
            multiplier = _wide_multiplier(paths, hints, reading)
    multiplier.name = path.stem
    return multiplier


def load_mac(paths: Sequence[Path], hints: files.Hints, reading: Reading) -> wide.Mac:
    """Does the work of `Mac.load`."""
    with files.naming(paths[0]) as suffix:
        check_size(paths[0])
        mac = _own_file(paths, hints)
        if mac is not None:
            _check_agrees(mac, reading)
        elif suffix in files.NETLISTS:
            found = _gates_of(paths, hints, None, reading.transpose, is_mac=True)
            output_bits = len(found.logic.outputs)
            if output_bits > ports.MAX_SUM_BITS:
                raise ValueError(f"its output has {output_bits} bits, but a sum has at most {ports.MAX_SUM_BITS}")
            mac = wide.Mac(found.logic, found.bits, _signs_of(found, reading.signed))
        if not isinstance(mac, wide.Mac):
            raise ValueError("it holds no multiply-accumulate unit, which is a netlist of Verilog or BLIF")
    mac.name = paths[0].stem
    return mac
