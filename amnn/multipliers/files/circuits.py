"""This module reads a netlist as gates: a multiplier or an adder of two inputs, or a whole multiply-accumulate unit."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from amnn.circuits.logic import Logic
from amnn.circuits.reading import gates, ports
from amnn.circuits.reading.netlist import without_state
from amnn.circuits.reading.ports import Bit, Bus
from amnn.multipliers.files.contents import Hints
from amnn.multipliers.files.netlists import design_of, in_own_words, plain_top, published_figures
from amnn.multipliers.files.text_rows import limited_text


class FoundGates(NamedTuple):
    """A circuit whose logic takes the file's second operand, then its first, and then any sum that comes in."""

    logic: Logic
    bits: tuple[int, int]
    is_declared_signed: tuple[bool, bool]
    addend_bits: int
    published: dict[str, float]


def _mac_ports(module: dict[str, Any], parts: list[dict[str, Any]], hints: Hints) -> tuple[list[Bus], list[Bit], str]:
    """Returns both operands and the sum that comes in, the next sum, and what to ask if that is undefined.

    The sum is the widest of three inputs, or the last of equally wide ones. With two inputs it is a register.
    """
    output = ports.product(module, hints.output)
    has_three_inputs = sum(len(bus.bits) > 1 for bus in ports.buses(module, "input").values()) >= 3
    accumulator = None if has_three_inputs else gates.cut_accumulator(module, output)
    clocks, question = without_state(module, parts)
    if accumulator is not None:
        shown, next_bits, own_clocks = accumulator
        return [*ports.operands(module, None, clocks | own_clocks), shown], next_bits, question
    named = ports.data_inputs(module, clocks)
    if len(named) != 3:
        raise ValueError(
            f"expected two operands and a sum, or two operands and an output that is a register, but the inputs are "
            f"{list(named)[:8]}; give any others their values with ties="
        )
    addend = max(reversed(named.values()), key=lambda bus: len(bus.bits))
    return [*(bus for bus in named.values() if bus is not addend), addend], output.bits, question


def read_gates(paths: Sequence[Path], hints: Hints, limits: ports.Limits, is_mac: bool = False) -> FoundGates:
    """Reads a design, which the first file names."""
    design, sources = design_of(paths)
    with in_own_words(sources):
        top = plain_top(design, paths[0], hints)
        if top is None:
            raise ValueError(f"cannot tell the top module among {design.unused()[:6]}; name it with top=")
        module, parts = design.gates(top, hints.parameters, hints.ties, limits)
        if is_mac:
            (first, second, *addend), output, question = _mac_ports(module, parts, hints)
        else:
            clocks, question = without_state(module, parts)
            first, second = ports.operands(module, hints.bits, clocks, limits.others)
            addend = []
            output = ports.product(module, hints.output).bits
        logic = gates.logic_between(module, [second, first, *addend], output, question)
    published = published_figures(limited_text(paths[0], counts=False))
    widths = len(first.bits), len(second.bits)
    return FoundGates(logic, widths, (first.signed, second.signed), sum(len(bus.bits) for bus in addend), published)
