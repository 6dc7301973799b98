"""This module holds multipliers that follow from a published definition.

Array multipliers drop partial products; signed ones give the sign bit a negative weight. DRUM, Mitchell's and
Kulkarni's are defined on magnitudes, so their signed forms multiply magnitudes and restore the sign.
"""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor

from amnn.circuits import verilog
from amnn.circuits.adders import summed
from amnn.circuits.logic import Logic
from amnn.circuits.lowering import lowered
from amnn.circuits.yosys import TIME_LIMIT
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.learned_levels import LearnedLevels, has_learned_levels
from amnn.multipliers.multiplier import Multiplier, formats_for
from amnn.multipliers.numbers import number_circuits
from amnn.multipliers.tables import (
    MAX_BITS,
    MAX_NETLIST_BITS,
    MAX_OUTPUT_BITS,
    BitsLike,
    SignedLike,
    bit_values,
    checked_bits,
    checked_signed,
    operand_codes,
)
from amnn.multipliers.wide import NetlistMultiplier, array_logic
from amnn.quantization.numbers.names import NumbersLike, numbers_pair

Arguments = ParamSpec("Arguments")


def _goes_without_saying(name: str, value: Any, default: Any, arguments: Mapping[str, Any]) -> bool:
    is_settled = name == "bits" and arguments.get("numbers") is not None
    return is_settled or (value is default and (value is None or isinstance(value, bool)) and name != "zero")


def _shown(name: str, value: Any) -> str:
    if isinstance(value, BaseMultiplier):
        return value.label
    if name == "numbers":
        return f"numbers={' x '.join(dict.fromkeys(map(str, numbers_pair(value))))}"
    return f"{name}={tuple(value) if isinstance(value, list) else value}"


def family(function: Callable[Arguments, Multiplier]) -> Callable[Arguments, Multiplier]:
    """Makes the function's multipliers remember the call, which then names them in results."""

    @wraps(function)
    def labelled(*arguments: Arguments.args, **options: Arguments.kwargs) -> Multiplier:
        multiplier = function(*arguments, **options)
        signature = inspect.signature(function)
        call = signature.bind(*arguments, **options)
        call.apply_defaults()
        words = [
            _shown(name, value)
            for name, value in call.arguments.items()
            if not _goes_without_saying(name, value, signature.parameters[name].default, call.arguments)
        ]
        multiplier._origin = f"{function.__name__}({', '.join(words)})"
        return multiplier

    return labelled


def check_integer(name: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r}")


def _array(bits: tuple[int, int], signed: SignedLike, keep: Callable[[int, int], bool]) -> Multiplier:
    if max(bits) > MAX_BITS:
        is_kept = tuple(tuple(int(keep(i, j)) for j in range(bits[1])) for i in range(bits[0]))
        return NetlistMultiplier(array_logic(bits, checked_signed(signed), is_kept), bits, signed)
    x, w = (bit_values(n, s) for n, s in zip(bits, checked_signed(signed), strict=True))
    kept = torch.tensor([[int(keep(i, j)) << (i + j) for j in range(bits[1])] for i in range(bits[0])])
    return Multiplier(x @ kept @ w.T, signed)


@family
def exact(bits: BitsLike = 8, signed: SignedLike = False, *, numbers: NumbersLike = None) -> Multiplier:
    """Returns the multiplier that gives the true product. With levels that are learned, it is a trainable one."""
    formats = formats_for(numbers, bits, signed)
    if formats is not None:
        return LearnedLevels(formats) if has_learned_levels(formats) else number_circuits.exact_for(formats)  # type: ignore[return-value]
    widths = checked_bits(bits, MAX_NETLIST_BITS)
    if max(widths) > MAX_BITS:
        return _array(widths, signed, lambda i, j: True)
    return Multiplier(torch.mul(*operand_codes(widths, checked_signed(signed))), signed)


@lru_cache(maxsize=32)
def _exact_of(bits: tuple[int, int], signed: tuple[bool, ...], numbers: NumbersLike) -> Multiplier:
    return exact(bits, signed, numbers=numbers)


def exact_like(multiplier: BaseMultiplier) -> Multiplier:
    """Returns the fixed and exact multiplier of the same operands."""
    return copy.deepcopy(_exact_of(multiplier.bits, tuple(multiplier.signed), multiplier.present_numbers()))


@family
def truncated(bits: BitsLike = 8, columns: int = 8, signed: SignedLike = False) -> Multiplier:
    """Drops the partial products x_i * w_j with i + j < `columns`."""
    return broken_array(bits, 0, columns, signed)


@family
def broken_array(bits: BitsLike = 8, rows: int = 0, columns: int = 0, signed: SignedLike = False) -> Multiplier:
    """Returns the multiplier of Mahdiani et al. (2010).

    It lacks the products x_i * w_j with j < `rows` or i + j < `columns`.
    """
    widths = checked_bits(bits, MAX_NETLIST_BITS)
    check_integer("rows", rows, 0, widths[1])
    check_integer("columns", columns, 0, sum(widths))
    return _array(widths, signed, lambda i, j: j >= rows and i + j >= columns)


@family
def perforated(bits: BitsLike = 8, rows: int = 2, first: int = 0, signed: SignedLike = False) -> Multiplier:
    """Zervakis et al., 2016: drops the `rows` successive rows x * w_j from j = `first` on."""
    widths = checked_bits(bits, MAX_NETLIST_BITS)
    check_integer("first", first, 0, widths[1] - 1)
    check_integer("rows", rows, 0, widths[1] - first)
    return _array(widths, signed, lambda i, j: not first <= j < first + rows)


def _truncated_inverting(bits: tuple[int, int], columns: int, output_bits: int) -> Logic:
    logic = Logic(sum(bits))
    *magnitude, sign = logic.inputs[: bits[1]]
    inverted = [logic.differ(bit, sign) for bit in logic.inputs[bits[1] :]]
    terms = [
        (logic.both(x_bit, w_bit), 1 << place - columns)
        for row, w_bit in enumerate(magnitude)
        for place, x_bit in enumerate(inverted, row)
        if place >= columns
    ]
    logic.outputs = summed(logic, terms, output_bits)
    return logic


@family
def inverting(bits: BitsLike = (4, 2), columns: int = 0) -> Multiplier:
    """Returns a multiplier in which the weight's top bit inverts the activation, and its other bits multiply that.

    Under the `table` scheme that is a signed weight, since the constant of the ones' complement goes into the bias.

    Args:
        columns: the lowest columns of partial products that are dropped. The output starts above them.
    """
    n, m = widths = checked_bits(bits)
    check_integer("columns", columns, 0, n - 1)
    x, w = operand_codes(widths, (False, False))
    inverted = x ^ (w >> (m - 1)) * ((1 << n) - 1)
    table = sum((inverted << row >> columns) * (w >> row & 1) for row in range(m - 1))
    multiplier = Multiplier(table, output_bits=n + m - 1 - (m == 2) - columns)
    if columns:
        multiplier._body = _truncated_inverting(widths, columns, multiplier.output_bits).body(m)
    else:
        multiplier._body = f"wire [{n - 1}:0] y = a ^ {{{n}{{b[{m - 1}]}}}};\nassign o = y * b[{m - 2}:0];"
    multiplier._is_for_table_scheme = True
    return multiplier


@family
def shifter(bits: BitsLike = (5, 3), zero: bool = True, step: int = 1, fraction_bits: int = 0) -> Multiplier:
    """Returns a multiplier without adders, whose weight chooses a sign and how far the activation shifts to the right.

    The weight's top bit inverts the product, as in `inverting`. Its levels are among those of Li et al. (2020).

    Args:
        zero: each of the weight's other bits selects one shift, so three bits give the levels 0, ±1/2 and ±1. Shifts
            that are selected together are ANDed. Without `zero` those bits count the shifts, so two give ±1/2 and ±1.
        step: the places between one shift and the next.
        fraction_bits: the product keeps this many of the bits that are shifted out.
    """
    x_bits, w_bits = widths = checked_bits(bits)
    check_integer("step", step, 1, MAX_BITS)
    shifts = w_bits - 1 if zero else 1 << (w_bits - 1)
    longest = (shifts - 1) * step
    if longest >= MAX_BITS:
        raise ValueError(f"a shifter shifts by less than {MAX_BITS} places, but {w_bits} weight bits give {longest}")
    check_integer("fraction_bits", fraction_bits, 0, longest)
    width = x_bits + longest
    ones = (1 << width) - 1
    x, w = operand_codes(widths, (False, False))
    if zero:
        shifted = torch.full_like(x * w, ones)
        for number in range(shifts):
            shifted &= ~((w >> number & 1) * (x ^ ((1 << x_bits) - 1)) << number * step)
        parts = [f"~(b[{number}] ? inverse << {number * step} : 0)" for number in range(shifts)]
        lines = [f"wire [{x_bits - 1}:0] inverse = ~a;", f"wire [{width - 1}:0] y = {' & '.join(parts)};"]
    else:
        shifted = x << w % shifts * step
        choices = "".join(f"b[{w_bits - 2}:0] == {number} ? a << {number * step} : " for number in range(1, shifts))
        lines = [f"wire [{width - 1}:0] y = {choices}a;"]
    dropped = longest - fraction_bits
    multiplier = Multiplier((shifted ^ (w >> (w_bits - 1)) * ones) >> dropped, output_bits=width - dropped)
    lines.append(f"assign o = y[{width - 1}:{dropped}] ^ {{{width - dropped}{{b[{w_bits - 1}]}}}};")
    multiplier._body = "\n".join(lines)
    multiplier._is_for_table_scheme = True
    return multiplier


def _on_magnitudes(
    bits: tuple[int, int],
    signed: SignedLike,
    function: Callable[[Tensor, Tensor], Tensor],
    statements: str | None,
    width: int,
) -> Multiplier:
    """Returns a multiplier that works on magnitudes.

    `statements` are Verilog that drives `p`, of `width` bits, from the magnitudes `x` and `w`.
    """
    signs = checked_signed(signed)
    body = None
    if statements is not None:
        tops = [f"{port}[{n - 1}]" if s else None for port, n, s in zip("ab", bits, signs, strict=True)]
        lines = [
            f"wire [{n - 1}:0] {name} = {f'{top} ? -{port} : ' if top else ''}{port};"
            for name, port, n, top in zip("xw", "ab", bits, tops, strict=True)
        ]
        sign = f"{' ^ '.join(top for top in tops if top)} ? -p : " if signs else ""
        body = "\n".join([*lines, f"wire [{width - 1}:0] p;", statements, f"assign o = {sign}p;"])
    if body is not None and max(bits) > MAX_BITS:
        output_bits = width + 1 if signs.activation != signs.weight else width  # an estimate may be too large
        logic = lowered(verilog.module("m_0", body, bits, signs, output_bits), TIME_LIMIT)
        return NetlistMultiplier(logic, bits, signs)
    x, w = operand_codes(bits, signs)
    table = function(x.abs(), w.abs()) * torch.where((x < 0) ^ (w < 0), -1, 1)
    if signs and table.abs().max() >= 1 << 15:
        raise ValueError(
            f"with its sign the product of up to {int(table.abs().max())} does not fit 16 bits; "
            "use a narrower or a signed multiplier"
        )
    multiplier = Multiplier(table, signs)
    multiplier._body = body
    return multiplier


def _leading_one(value: Tensor) -> Tensor:
    return value.clamp(min=1).double().log2().floor().long()


def _position_bits(widths: tuple[int, int]) -> int:
    return 3 if max(widths) <= MAX_BITS else 4


def _leading_one_wire(name: str, bits: int, top_bits: int, skipped: int = 0) -> str:
    """Declares `<name>_top`: the position of the leading one, less `skipped`, and at least 0."""
    choices = "".join(f"{name}[{bit}] ? {top_bits}'d{bit - skipped} : " for bit in range(bits - 1, skipped, -1))
    return f"wire [{top_bits - 1}:0] {name}_top = {choices}{top_bits}'d0;"


@family
def drum(bits: BitsLike = 8, kept: int = 4, signed: SignedLike = False) -> Multiplier:
    """Returns DRUM (Hashemi et al., 2015). It multiplies `kept` leading bits, the last set if any were cut."""
    widths = checked_bits(bits, MAX_NETLIST_BITS)
    check_integer("kept", kept, 2, max(widths))

    def shortened(value: Tensor) -> Tensor:
        shift = (_leading_one(value) + 1 - kept).clamp(min=0)
        return (value >> shift | (shift > 0)) << shift

    lines = [
        f"{_leading_one_wire(n, width, _position_bits(widths), kept - 1)}\n"
        f"wire [{kept - 1}:0] {n}_kept = ({n} >> {n}_top) | ({n}_top != 0);"
        for n, width in zip("xw", widths, strict=True)
    ]
    lines += [f"wire [{2 * kept - 1}:0] core = x_kept * w_kept;", "assign p = core << ({1'b0, x_top} + w_top);"]
    return _on_magnitudes(widths, signed, lambda x, w: shortened(x) * shortened(w), "\n".join(lines), sum(widths))


@family
def mitchell(
    bits: BitsLike = 8, signed: SignedLike = False, *, numbers: NumbersLike = None, subnormals: bool = True
) -> Multiplier:
    """Returns the multiplier of Mitchell (1962), which adds logarithms that are linear between powers of two.

    With `numbers` it adds two floats' exponents and mantissas. It normalizes `subnormals`, or takes them for zero.
    """
    formats = formats_for(numbers, bits, signed)
    if formats is not None:
        return number_circuits.by_added_logarithms(number_circuits.float_pair("mitchell", formats), 0, subnormals)
    widths = checked_bits(bits, MAX_NETLIST_BITS)
    point = max(widths) - 1
    top_bits = _position_bits(widths)

    def product(x: Tensor, w: Tensor) -> Tensor:
        i = _leading_one(x)
        j = _leading_one(w)
        power = 1 << (i + j)
        fractions = ((x - (1 << i)) << j) + ((w - (1 << j)) << i)
        return torch.where(fractions < power, power + fractions, 2 * fractions) * (x * w != 0)

    lines = [
        f"{_leading_one_wire(n, width, top_bits)}\n"
        f"wire [{point - 1}:0] {n}_fraction = {n} << ({top_bits}'d{point} - {n}_top);"
        for n, width in zip("xw", widths, strict=True)
    ]
    lines += [
        f"wire [{point + top_bits}:0] sum = {{x_top, x_fraction}} + {{w_top, w_fraction}};",
        f"wire [{point + sum(widths) - 1}:0] scaled = {{1'b1, sum[{point - 1}:0]}} << sum[{point + top_bits}:{point}];",
        f"assign p = x == 0 || w == 0 ? 0 : scaled >> {point};",
    ]
    return _on_magnitudes(widths, signed, product, "\n".join(lines), sum(widths))


@family
def kulkarni(bits: BitsLike = 8, signed: SignedLike = False) -> Multiplier:
    """Returns the multiplier of Kulkarni et al. (2011), which is built of 2 x 2-bit blocks that give 7 for 3 * 3."""
    widths = checked_bits(bits, MAX_NETLIST_BITS)
    blocks = [(i, j) for i in range(0, widths[0], 2) for j in range(0, widths[1], 2)]

    def product(x: Tensor, w: Tensor) -> Tensor:
        return torch.stack([((x >> i & 3) * (w >> j & 3)).clamp(max=7) << (i + j) for i, j in blocks]).sum(0)

    lines = [f"wire [{width}:0] {name}e = {name};" for name, width in zip("xw", widths, strict=True)]
    lines += [
        f"wire [2:0] p{i}_{j} = {{xe[{i + 1}] & we[{j + 1}], "
        f"xe[{i + 1}] & we[{j}] | xe[{i}] & we[{j + 1}], xe[{i}] & we[{j}]}};"
        for i, j in blocks
    ]
    lines.append("assign p = " + " + ".join(f"(p{i}_{j} << {i + j})" for i, j in blocks) + ";")
    return _on_magnitudes(widths, signed, product, "\n".join(lines), sum(widths))


@family
def finer(start: BaseMultiplier, bits: int) -> Multiplier:
    """Returns the same table with more output bits below its own.

    Only the table scheme makes up for its larger scale.
    """
    check_integer("bits", bits, 0, MAX_OUTPUT_BITS - start.output_bits)
    if start.numbers is not None:
        widths: Any = {"output_bits": start.output_bits + bits, "fraction_bits": start.fraction_bits + bits}
        return Multiplier(start.table << bits, numbers=start.present_numbers(), **widths)
    multiplier = Multiplier(start.table << bits, start.signed, output_bits=start.output_bits + bits)
    multiplier._is_for_table_scheme = True
    multiplier.fraction_bits = start.fraction_bits + bits
    return multiplier


def with_room_to_learn(start: BaseMultiplier, output_bits: int = 8) -> BaseMultiplier:
    """Returns the table with at least this many output bits, so that training can move its entries in small steps."""
    extra_bits = output_bits - start.output_bits
    return finer(start, extra_bits) if extra_bits > 0 else start


@family
def sign_magnitude(unsigned: BaseMultiplier) -> Multiplier:
    """Returns a signed multiplier, one bit wider, that passes magnitudes through `unsigned` and restores the sign.

    The most negative code has no magnitude in so few bits, and counts as the next one. An 8-bit operand stays 8 bits
    wide, so it uses the core's magnitudes up to 128.
    """
    unsigned.require_plain("sign_magnitude")
    if unsigned.signed:
        raise ValueError(f"sign_magnitude wraps an unsigned multiplier, not {unsigned.extra_repr()}")
    table = unsigned.table.cpu().long()
    bits = unsigned.bits
    width = unsigned.output_bits
    body = unsigned.stored().body or verilog.partial_products(table.numpy(), width)
    if body is not None:
        lines = [
            f"wire [{n - 1}:0] m{p} = " + (f"{m}[{n}] ? {{{n}{{1'b1}}}} : " if n < MAX_BITS else "") + f"{m};"
            for p, m, n in zip("ab", "xw", bits, strict=True)
        ]
        inner = re.sub(r"(?<!')\b(?!wire\b|assign\b)[a-z]\w*", r"m\g<0>", body)
        body = "\n".join([*lines, f"wire [{width - 1}:0] mo;", inner, "assign p = mo;"])

    def product(x: Tensor, w: Tensor) -> Tensor:
        return table[x.clamp(max=len(table) - 1), w.clamp(max=table.shape[1] - 1)]

    return _on_magnitudes((min(bits[0] + 1, MAX_BITS), min(bits[1] + 1, MAX_BITS)), True, product, body, width)
