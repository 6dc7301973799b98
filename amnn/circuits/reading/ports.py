"""This module finds which ports are the operands and the product, in modules in the form of Yosys' JSON."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

MAX_OPERAND_BITS = 16
MAX_SUM_BITS = 60

Bit = int | str  # a net, or one of "0", "1", "x" and "z"


class Bus(NamedTuple):
    bits: list[Bit]
    first: int  # the number that its lowest bit is declared with
    signed: bool


class Limits(NamedTuple):
    """The most bits of a design's widest input, and of each of its others."""

    widest: int
    others: int


MULTIPLIER = Limits(2 * MAX_OPERAND_BITS, MAX_OPERAND_BITS)  # both operands may come in one run
MAC = Limits(MAX_SUM_BITS, MAX_OPERAND_BITS)
ADDER = Limits(MAX_SUM_BITS, MAX_SUM_BITS)


def buses(module: dict[str, Any], direction: str) -> dict[str, Bus]:
    """Returns the module's buses. Single-bit ports such as a0, a1, ... count as one bus."""
    parts: dict[str, list[Bus]] = {}
    for name, port in module["ports"].items():
        if port["direction"] == direction:
            numbered = re.fullmatch(r"(.*?)[_[]?(\d+)[]_]?", name) if len(port["bits"]) == 1 else None
            first = int(numbered[2]) if numbered else port.get("offset", 0)
            parts.setdefault(numbered[1] if numbered else name, []).append(
                Bus(port["bits"], first, bool(port.get("signed")))
            )
    ordered = {name: sorted(pieces, key=lambda bus: bus.first) for name, pieces in parts.items()}
    return {
        name: pieces[0]._replace(bits=[bit for bus in pieces for bit in bus.bits]) for name, pieces in ordered.items()
    }


def check_widths(module: dict[str, Any], ties: Collection[str], limits: Limits) -> None:
    """Refuses a wide design before it is expanded into gates."""
    widths = [len(bus.bits) for name, bus in buses(module, "input").items() if name not in ties]
    if sorted([0, 0, *widths])[-2] > limits.others or max(widths, default=0) > limits.widest:
        names = list(module.get("parameter_default_values", ()))
        advice = f"; set its parameters {names} with parameters=" if names else ""
        raise ValueError(f"its inputs have {widths} bits, but operands have at most {limits.others} bits{advice}")


def data_inputs(module: dict[str, Any], clocks: Collection[Bit]) -> dict[str, Bus]:
    """Returns the inputs that are no clocks."""
    return {name: bus for name, bus in buses(module, "input").items() if not {*bus.bits} <= {*clocks}}


def operands(
    module: dict[str, Any], bits: tuple[int, int] | None, clocks: Collection[Bit], most_bits: int = MAX_OPERAND_BITS
) -> tuple[Bus, Bus]:
    named = data_inputs(module, clocks)
    inputs = list(named.values())
    if len(inputs) == 1 and bits is not None and sum(bits) == len(inputs[0].bits):
        inputs = [inputs[0]._replace(bits=part) for part in (inputs[0].bits[: bits[0]], inputs[0].bits[bits[0] :])]
    if len(inputs) != 2:
        spare = sorted(named, key=lambda name: len(named[name].bits))[:-2]
        advice = f"give {spare} their values with ties=" if spare else "pass bits= to split one run of inputs"
        if len(inputs) == 3 and min(len(bus.bits) for bus in inputs) > 2:
            advice += ", or read a multiplier with its adder by amnn.Mac.load"
        raise ValueError(f"expected two inputs, found {list(named)[:8]}; {advice}")
    width = max(len(bus.bits) for bus in inputs)
    if width > most_bits:
        raise ValueError(f"an input has {width} bits, but operands have at most {most_bits} bits")
    return inputs[0], inputs[1]


def product(module: dict[str, Any], name: str | None) -> Bus:
    outputs = buses(module, "output")
    if (name is None and len(outputs) != 1) or (name is not None and name not in outputs):
        raise ValueError(f"its outputs are {list(outputs)[:8]}; name the product among them with output=")
    return outputs[name or next(iter(outputs))]
