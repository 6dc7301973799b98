"""This module simulates a module of simple gates on every pair of inputs at once, a bit per pair."""

import re
from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from amnn.circuits.reading import ports
from amnn.circuits.reading.cells import Cell, bits_of, gate_cell
from amnn.circuits.reading.design import Design
from amnn.circuits.reading.ports import Bit
from amnn.circuits.reading.sources import Sources

MAX_TABLE_BITS = 8  # of an operand
MAX_OUTPUT_BITS = 16

_SPARE_BITS = 2  # above the product, such as a last adder's carry

# In Verilog, and as a function of the inputs A, B and S.
_GATES: dict[str, tuple[str, Any]] = {
    "$_BUF_": ("{A}", lambda A: A),
    "$_NOT_": ("~{A}", lambda A: ~A),
    "$_AND_": ("{A} & {B}", lambda A, B: A & B),
    "$_OR_": ("{A} | {B}", lambda A, B: A | B),
    "$_XOR_": ("{A} ^ {B}", lambda A, B: A ^ B),
    "$_XNOR_": ("~({A} ^ {B})", lambda A, B: ~(A ^ B)),
    "$_MUX_": ("{S} ? {B} : {A}", lambda A, B, S: A & ~S | B & S),
}
_STATEFUL = re.compile(r"dff|latch|^\$_?(ff|sr)_?$", re.IGNORECASE)
REGISTERS = "$_DFF_P_", "$_DFF_N_"
_LATCH = re.compile(r"\$_DLATCH_(?P<opens>[NP])((?P<resets>[NP])(?P<value>[01]))?_")


class NeedsGates(ValueError):
    """The module's operands are too wide for a table."""


class Netlist(NamedTuple):
    """A simulated module.

    `words[a, b]` is the output's bit pattern for the inputs' bit patterns. `body` is None for a ROM.
    """

    words: np.ndarray
    output_bits: int
    signed: tuple[bool, bool]  # as the ports are declared
    body: str | None  # Verilog statements that drive `o` from `a` and `b`
    first_bit: int  # the number that the output's lowest bit is declared with


def _place(cell: dict[str, Any]) -> str:
    match = re.search(r"(design|part\d+)\.v:(\d+)", cell.get("attributes", {}).get("src", ""))
    return "" if match is None else f"line {match[2]}: " if match[1] == "design" else f"{match[0]}: "


def _refuse_state(cells: Any) -> None:
    for cell in cells:
        clocked = cell["type"].startswith("$mem") and any(
            int(cell["parameters"].get(name, "0") or "0", 2) for name in ("WR_PORTS", "RD_CLK_ENABLE")
        )
        if clocked or (cell["type"].startswith("$") and _STATEFUL.search(cell["type"].partition("\\")[0])):
            raise ValueError(
                f"{_place(cell)}the netlist has a latch or a memory, or is clocked by more than one plain input"
            )


def _refuse_shorts(module: dict[str, Any]) -> None:
    """Refuses a wire with two drivers.

    Every assignment must still be a buffer: once Yosys merges the wires, one driver silently wins.
    """
    driven = {bit for port in module["ports"].values() if port["direction"] == "input" for bit in port["bits"]}
    for cell in module["cells"].values():
        for bit in (bit for bit in bits_of(cell, "output") if isinstance(bit, int)):
            if bit in driven:
                name, net = next((name, net) for name, net in module["netnames"].items() if bit in net["bits"])
                raise ValueError(f"{_place(net)}the wire {name} has more than one driver")
            driven.add(bit)


def in_order(module: dict[str, Any], kinds: Collection[str]) -> list[dict[str, Any]]:
    """Returns the cells, each after those that drive it. All must be of these kinds."""
    cells = {name: cell for name, cell in module["cells"].items() if cell["type"] != "$scopeinfo"}
    _refuse_state(cells.values())
    driver: dict[Bit, str] = {}
    for name, cell in cells.items():
        if cell["type"] not in kinds:
            raise ValueError(f"{_place(cell)}cannot simulate a cell of the type {cell['type']}")
        driver |= dict.fromkeys(bits_of(cell, "output"), name)
    needs = {name: [driver[bit] for bit in bits_of(cell, "input") if bit in driver] for name, cell in cells.items()}
    try:
        return [cells[name] for name in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        looped = {bit for bit, name in driver.items() if name in error.args[1]}
        wires = [name for name, net in module["netnames"].items() if not net["hide_name"] and looped & {*net["bits"]}]
        raise ValueError(
            f"{_place(cells[error.args[1][0]])}the netlist has a loop through {wires[:4]}, "
            "so its output depends on the past"
        ) from None


def rom_of(cell: dict[str, Any], unknown: int) -> tuple[np.ndarray, int, int]:
    """Returns a memory's bits [word, bit], the width of its addresses, and the first one. A last word is unknown."""
    width, address_bits, offset = (int(cell["parameters"][name], 2) for name in ("WIDTH", "ABITS", "OFFSET"))
    digits = re.sub("[xz]", str(unknown), cell["parameters"]["INIT"])[::-1] + str(unknown) * width
    return (np.frombuffer(digits.encode(), np.uint8) == ord("1")).reshape(-1, width), address_bits, offset


def _simulate(cells: list[dict[str, Any]], a: list[Bit], b: list[Bit], out: list[Bit], unknown: int) -> np.ndarray:
    """Simulates the module. Undriven and undefined values count as `unknown`."""
    pairs = np.arange(1 << (len(a) + len(b)))
    values: dict[Bit, np.ndarray] = {bit: np.packbits(pairs >> i & 1) for i, bit in enumerate(b + a)}
    values |= {str(level): np.packbits(pairs * 0 + level) for level in (0, 1)}

    def read(bit: Bit) -> np.ndarray:
        return values.get(bit, values[str(unknown)])

    def word(bits: list[Bit]) -> np.ndarray:
        return sum(
            (np.unpackbits(read(bit), count=len(pairs)).astype(np.int64) << i for i, bit in enumerate(bits)), pairs * 0
        )

    for cell in cells:
        pins = cell["connections"]
        if cell["type"] in _GATES:
            values[pins["Y"][0]] = _GATES[cell["type"]][1](
                **{pin: read(bits[0]) for pin, bits in pins.items() if pin != "Y"}
            )
            continue
        rom, address_bits, offset = rom_of(cell, unknown)
        width = rom.shape[1]
        for port in range(len(pins["RD_DATA"]) // width):
            address = word(pins["RD_ADDR"][port * address_bits : (port + 1) * address_bits]) - offset
            address[(address < 0) | (address >= len(rom))] = -1
            values |= {
                bit: np.packbits(rom[:, i][address])
                for i, bit in enumerate(pins["RD_DATA"][port * width : (port + 1) * width])
            }
    return word(out).reshape(1 << len(a), -1)


def _body(cells: list[dict[str, Any]], a: list[Bit], b: list[Bit], out: list[Bit]) -> str | None:
    if any(cell["type"] not in _GATES for cell in cells):
        return None
    names: dict[Bit, str] = {"1": "1'b1"} | {
        bit: f"{bus}[{i}]" for bus, bits in (("a", a), ("b", b)) for i, bit in enumerate(bits)
    }
    lines = []
    for number, cell in enumerate(cells):
        inputs = {pin: names.get(bits[0], "1'b0") for pin, bits in cell["connections"].items()}
        lines.append(f"wire n{number} = {_GATES[cell['type']][0].format(**inputs)};")
        names[cell["connections"]["Y"][0]] = f"n{number}"
    return "\n".join([*lines, "assign o = {" + ", ".join(names.get(bit, "1'b0") for bit in reversed(out)) + "};"])


def _clocks(module: dict[str, Any]) -> set[Bit]:
    """Turns the registers on a clock pin into wires, which gives the value once the pipeline has filled."""
    pins = {bus.bits[0] for bus in ports.buses(module, "input").values() if len(bus.bits) == 1}
    registers = [c for c in module["cells"].values() if c["type"] in REGISTERS and c["connections"]["C"][0] in pins]
    clocks = {cell["connections"]["C"][0] for cell in registers}
    for cell in registers:
        wires = cell["connections"]
        cell.update(gate_cell("$_BUF_", wires["Q"][0], wires["D"][0]))
    return clocks


def _multiplexer(select: Bit, level: str, chosen: Bit, other: Bit, out: Bit) -> Cell:
    """Returns a cell that gives `chosen` while `select` is high, for the level "P", or low, for "N"."""
    if_low, if_high = (other, chosen) if level == "P" else (chosen, other)
    return gate_cell("$_MUX_", out, if_low, if_high, select)


def _open_latches(module: dict[str, Any]) -> bool:
    """Turns each latch into its input, which is undefined while the latch is shut, and returns whether there was one.

    An `if` chain without an `else` is a latch to Yosys, even if it covers every case and so is never shut.
    """
    latches = {name: match for name, cell in module["cells"].items() if (match := _LATCH.fullmatch(cell["type"]))}
    for number, (name, latch) in enumerate(latches.items()):
        cell = module["cells"][name]
        pins = {pin: bit for pin, (bit,) in cell["connections"].items()}
        held = -1 - number if latch["resets"] else pins["Q"]  # Yosys numbers its own nets from 2 up
        cell.update(_multiplexer(pins["E"], latch["opens"], pins["D"], "x", held))
        if latch["resets"]:
            module["cells"][f"{name} reset"] = _multiplexer(pins["R"], latch["resets"], latch["value"], held, pins["Q"])
    return bool(latches)


def without_state(module: dict[str, Any], parts: list[dict[str, Any]]) -> tuple[set[Bit], str]:
    """Makes the flat module plain logic. Returns its clocks, and what to ask if its output is undefined."""
    for part in parts:
        _refuse_shorts(part)
    clocks = _clocks(module)
    has_latches = _open_latches(module)
    _refuse_state(module["cells"].values())
    return (
        clocks,
        "does an `if` or a `case` leave those out, so that it is a latch?" if has_latches else "is a wire undriven?",
    )


def simulated(
    module: dict[str, Any], parts: list[dict[str, Any]], bits: tuple[int, int] | None = None, output: str | None = None
) -> Netlist:
    """Simulates what `Design.gates` returns. The first input is the activation."""
    clocks, question = without_state(module, parts)
    a, b = ports.operands(module, bits, clocks)
    if max(len(a.bits), len(b.bits)) > MAX_TABLE_BITS:
        raise NeedsGates(f"its operands have {len(a.bits)} and {len(b.bits)} bits, which is too many for a table")
    out = ports.product(module, output)
    if len(out.bits) > MAX_OUTPUT_BITS + _SPARE_BITS:
        raise ValueError(f"its output has {len(out.bits)} bits, but a product has at most {MAX_OUTPUT_BITS}")
    cells = in_order(module, (*_GATES, "$mem_v2"))
    words = _simulate(cells, a.bits, b.bits, out.bits, 0)
    undefined = np.argwhere(words != _simulate(cells, a.bits, b.bits, out.bits, 1))
    if undefined.size:
        raise ValueError(f"the output is undefined for the inputs {tuple(undefined[0].tolist())}; {question}")
    spare = words >> MAX_OUTPUT_BITS
    kept = out.bits[:MAX_OUTPUT_BITS]
    if spare.any() and (spare != spare.max() * (words >> MAX_OUTPUT_BITS - 1 & 1)).any():  # nor the sign, repeated
        raise ValueError(f"its output uses {len(out.bits)} bits, but a product has at most {MAX_OUTPUT_BITS}")
    body = _body(cells, a.bits, b.bits, kept)
    return Netlist(words % (1 << MAX_OUTPUT_BITS), len(kept), (a.signed, b.signed), body, out.first)


def words_of_module(text: str) -> np.ndarray:
    """Returns the output words of Verilog that amnn has written."""
    sources = Sources(lambda _: text)
    sources.add(Path("design.v"))
    design = Design(sources)
    return simulated(*design.gates(design.unused()[0], {}, {})).words
