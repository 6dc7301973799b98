"""This module joins a multiplier and an adder into the circuit that a layer runs for each tap."""

from dataclasses import replace
from functools import cache
from typing import Any

from amnn.adders.adder import USUAL_WIDE_SUM_BITS, Adder, around_circuit
from amnn.adders.families import wrapping
from amnn.circuits.buses import extended
from amnn.circuits.logic import Logic, from_body
from amnn.circuits.tap import KeptProducts, Tap, registered, tap_at
from amnn.kernels.settings import PLAIN_DATAPATH, Datapath
from amnn.kernels.sliced.sums import EXACT_SUM_MARGIN
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.table_gates import gates_of_table
from amnn.multipliers.tables import MAX_OUTPUT_BITS
from amnn.multipliers.wide import NetlistMultiplier

Bits = tuple[int, int]
Signs = tuple[bool, bool]


def check_adder(adder: Adder | None, multiplier: BaseMultiplier, block: int | None) -> None:
    """Raises an error unless the adder can take this multiplier's products."""
    if adder is None:
        return
    if not isinstance(adder, Adder):
        raise TypeError(f"adder must be an amnn.Adder, not {type(adder).__name__}")
    if multiplier.addend_bits:
        raise ValueError(f"{multiplier.label} is a whole multiply-accumulate unit, so it takes no other adder")
    if block or (multiplier.numbers is not None and not multiplier.has_narrow_table):
        raise ValueError(
            f"with numbers, an adder takes fixed-point products of up to {MAX_OUTPUT_BITS} bits and no block scales, "
            f"but {multiplier.label} is {multiplier.extra_repr()}{' with blocks' if block else ''}"
        )


def _adding(adder: Adder, product_bits: int, signed: bool) -> Logic:
    logic = Logic(product_bits + adder.bits)
    logic.outputs = adder.add(logic, logic.inputs[product_bits:], logic.inputs[:product_bits], signed)
    return logic


@cache
def _table_tap(bits: Bits, signed: Signs, product_bits: int, is_signed: bool, adder: Adder) -> int:
    return registered(
        Tap(bits, signed, None, product_bits, _adding(adder, product_bits, is_signed), adder.bits, is_signed)
    )


@cache
def _float_tap(body: str, bits: Bits) -> int:
    logic = from_body(body, bits)
    return registered(Tap(bits, (False, False), logic, len(logic.outputs), None, len(logic.outputs), False))


@cache
def _netlist_tap(body: str, bits: Bits, signed: Signs, kept: KeptProducts | None, adder: Adder | None) -> int:
    logic = from_body(body, bits)
    product_bits = len(logic.outputs)
    summing = adder or wrapping(product_bits + EXACT_SUM_MARGIN)
    adding = _adding(summing, product_bits, any(signed))
    return registered(Tap(bits, signed, logic, product_bits, adding, summing.bits, any(signed), adder is None, kept))


@cache
def _mac_tap(body: str, bits: Bits, signed: Signs, addend_bits: int) -> int:
    """Returns the tap of a whole unit. If its output is wider than the sum that it takes, the rest is added exactly."""
    circuit = from_body(body, (bits[0] + addend_bits, bits[1]))
    operand_bits = sum(bits)
    wires = Logic(operand_bits)
    wires.outputs = list(wires.inputs)
    output_bits = len(circuit.outputs)
    has_carry = output_bits > addend_bits
    sum_bits = max(USUAL_WIDE_SUM_BITS, output_bits) if has_carry else output_bits
    logic = Logic(operand_bits + sum_bits)
    total = logic.inputs[operand_bits:]
    addend = extended(total, addend_bits, any(signed))
    result = circuit.copy_into(logic, [*logic.inputs[:operand_bits], *addend])
    logic.outputs = (
        around_circuit(logic, [(total, addend_bits)], result, any(signed), sum_bits) if has_carry else result
    )
    return registered(Tap(bits, signed, wires, operand_bits, logic, sum_bits, any(signed)))


def _tap_number(multiplier: BaseMultiplier, adder: Adder | None) -> int:
    signed = multiplier.signed.activation, multiplier.signed.weight
    if not isinstance(multiplier, NetlistMultiplier):
        if adder is None:
            return 0
        return _table_tap(multiplier.bits, signed, multiplier.output_bits, multiplier.is_product_signed, adder)
    if multiplier.numbers is not None:
        return _float_tap(multiplier._body, multiplier.bits)
    if multiplier.addend_bits:
        return _mac_tap(multiplier._body, multiplier.bits, signed, multiplier.addend_bits)
    return _netlist_tap(multiplier._body, multiplier.bits, signed, multiplier.kept_products(), adder)


_GATE_TAPS: dict[tuple[Any, ...], int] = {}


def _with_gates_for_table(tap_number: int, multiplier: BaseMultiplier) -> int:
    """Returns a tap that gives the same sums, and that has gates in place of a fixed table where those are faster."""
    key = tap_number, multiplier.circuit_identity()
    if key not in _GATE_TAPS:
        gates = gates_of_table(multiplier)
        _GATE_TAPS[key] = tap_number if gates is None else registered(replace(tap_at(tap_number), multiplier=gates))
    return _GATE_TAPS[key]


def datapath_for(multiplier: BaseMultiplier, adder: Adder | None, block: int | None) -> Datapath:
    """Returns what the kernels must know of a layer with these parts."""
    if multiplier.is_plain and adder is None:
        return PLAIN_DATAPATH
    tap = _tap_number(multiplier, adder)
    if tap and multiplier.has_table and multiplier.is_fixed:
        tap = _with_gates_for_table(tap, multiplier)
    if multiplier.numbers is None or not multiplier.has_table:
        return Datapath(tap=tap)
    sign_bits = 0 if multiplier.is_product_signed else 1
    entry_bits = multiplier.output_bits + sign_bits
    x_numbers = multiplier.numbers[0]
    holds_zero = not x_numbers.has_thresholds and 0 in x_numbers.values[x_numbers.ascending_codes()]
    flags = int(multiplier.has_short_rows), int(holds_zero)
    return Datapath(entry_bits, multiplier.fraction_bits, block or 0, tap, *flags)


def chained_tap(multiplier: BaseMultiplier, adder: Adder | None) -> Tap | None:
    """Returns the tap if sums go through the user's adder or whole unit, or are the float32 sums of a netlist."""
    has_float_products = multiplier.numbers is not None and not multiplier.has_table
    if adder is None and not multiplier.addend_bits and not has_float_products:
        return None
    return tap_at(_tap_number(multiplier, adder))
