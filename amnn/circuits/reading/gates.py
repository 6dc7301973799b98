"""This module turns a flat module into `Logic`, for circuits that no table can hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from amnn.circuits import yosys
from amnn.circuits.logic import Logic
from amnn.circuits.reading import ports
from amnn.circuits.reading.netlist import REGISTERS, in_order, rom_of
from amnn.circuits.reading.ports import Bit, Bus
from amnn.circuits.reading.size import check_gate_count

_MAX_ROM_ADDRESS_BITS = 16

GATES: dict[str, Any] = {
    "$_BUF_": lambda logic, A: A,
    "$_NOT_": lambda logic, A: A ^ 1,
    "$_AND_": lambda logic, A, B: logic.both(A, B),
    "$_OR_": lambda logic, A, B: logic.either(A, B),
    "$_XOR_": lambda logic, A, B: logic.differ(A, B),
    "$_XNOR_": lambda logic, A, B: logic.differ(A, B) ^ 1,
    "$_MUX_": lambda logic, A, B, S: logic.choose(S, A, B),
}


def _read_rom(logic: Logic, cell: dict[str, Any], address: Sequence[int], unknown: int) -> list[int]:
    rom, address_bits, offset = rom_of(cell, unknown)
    if address_bits > _MAX_ROM_ADDRESS_BITS:
        raise ValueError(f"a ROM has up to {_MAX_ROM_ADDRESS_BITS} address bits, not {address_bits}")
    places = np.arange(1 << address_bits) - offset
    words = rom[np.where((places >= 0) & (places < len(rom)), places, -1)]
    truths = [int.from_bytes(np.packbits(bits, bitorder="little").tobytes(), "little") for bits in words.T]
    starts = range(0, len(address), address_bits)
    return [logic.function(truth, address[start : start + address_bits]) for start in starts for truth in truths]


def _logic(cells: list[dict[str, Any]], inputs: Sequence[Bit], outputs: Sequence[Bit], unknown: int) -> Logic:
    """Returns the logic in which undriven and undefined values count as `unknown`."""
    logic = Logic(len(inputs))
    literals: dict[Bit, int] = {**dict(zip(inputs, logic.inputs, strict=True)), "0": 0, "1": 1}
    for cell in cells:
        wires = cell["connections"]
        pins = {pin: [literals.get(bit, unknown) for bit in bits] for pin, bits in wires.items()}
        if cell["type"] in GATES:
            literals[wires["Y"][0]] = GATES[cell["type"]](logic, **{pin: pins[pin][0] for pin in pins if pin != "Y"})
        else:
            literals.update(zip(wires["RD_DATA"], _read_rom(logic, cell, pins["RD_ADDR"], unknown), strict=True))
    logic.outputs = [literals.get(bit, unknown) for bit in outputs]
    return logic


def are_equivalent(first: Logic, second: Logic) -> bool:
    """Returns whether ABC proves that two circuits give the same outputs for all inputs."""
    files = {"first.blif": first.blif(), "second.blif": second.blif()}
    if files["first.blif"] == files["second.blif"]:
        return True
    commands = ["miter first.blif second.blif", "iprove", "write_status status"]
    (status,) = yosys.run_abc(files, commands, ["status"], yosys.TIME_LIMIT)
    return "UNSAT" in status


def logic_between(
    module: dict[str, Any], inputs: Sequence[Bus], output: Sequence[Bit], question: str, is_limited: bool = True
) -> Logic:
    """Returns the logic from these buses, the lowest first, to the output. `question` goes into an error."""
    cells = in_order(module, (*GATES, "$mem_v2"))
    input_bits = [bit for bus in inputs for bit in bus.bits]
    logic = _logic(cells, input_bits, output, 0)
    if is_limited:
        check_gate_count(len(logic.gates()))
    if not are_equivalent(logic, _logic(cells, input_bits, output, 1)):
        raise ValueError(f"the output is undefined for some inputs; {question}")
    return logic


def cut_accumulator(module: dict[str, Any], output: Bus) -> tuple[Bus, list[Bit], set[Bit]] | None:
    """Removes the register that shows the output. Returns what it showed, what it took next, and its clocks.

    A module whose output is not that of a register stays as it is, and gives None.
    """
    registers = {
        cell["connections"]["Q"][0]: name for name, cell in module["cells"].items() if cell["type"] in REGISTERS
    }
    wires = [bit for bit in output.bits if isinstance(bit, int)]
    if not wires or any(bit not in registers for bit in wires):
        return None
    pins = {bit: module["cells"].pop(registers[bit])["connections"] for bit in dict.fromkeys(wires)}
    next_bits = [pins[bit]["D"][0] if bit in pins else bit for bit in output.bits]
    clocks = {register["C"][0] for register in pins.values()}
    if not clocks <= {bit for bus in ports.buses(module, "input").values() for bit in bus.bits}:
        raise ValueError("its accumulator is not clocked by a plain input")
    return output, next_bits, clocks
