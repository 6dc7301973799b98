"""Reads combinational Verilog or BLIF as simple gates, and simulates every pair of inputs at once, a bit per pair."""

import json
import re
from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np

from . import yosys
from .verilog import without_comments

MAX_OPERAND_BITS, MAX_OUTPUT_BITS = 8, 16

Bit = int | str  # a net, or one of "0", "1", "x" and "z"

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
_READS_FILES = re.compile(r"`include|\$readmem|\$system|\$fopen")


class Netlist(NamedTuple):
    """`words[a, b]` is the output's bit pattern for the inputs' bit patterns. `body` is None for a ROM."""

    words: np.ndarray
    output_bits: int
    signed: tuple[bool, bool]  # as the ports are declared
    body: str | None  # Verilog statements that drive `o` from `a` and `b`


def _place(cell: dict[str, Any]) -> str:
    lines = re.findall(r"design\.\w+:(\d+)", cell.get("attributes", {}).get("src", ""))
    return f"line {lines[0]}: " if lines else ""


def _top(modules: dict[str, Any], stem: str) -> str:
    """The one module that no other uses; among several, the file's namesake or else the one with the most ports."""
    used = {cell["type"] for module in modules.values() for cell in module["cells"].values()}
    used |= {name.split("\\")[1] for name in used if name.startswith("$paramod")}
    free = [name for name in modules if name not in used and not name.startswith("$")]
    sizes = {name: sum(len(port["bits"]) for port in modules[name]["ports"].values()) for name in free}
    best = [stem] if stem in free else [name for name in free if sizes[name] == max(sizes.values())]
    if len(best) != 1:
        raise ValueError(f"cannot tell the top module among {best[:6]}; name the file after it")
    return best[0]


def _buses(module: dict[str, Any], direction: str) -> list[list[Bit]]:
    """Single-bit ports such as a0, a1, ... count as one bus."""
    buses: dict[str, list[tuple[int, list[Bit]]]] = {}
    for name, port in module["ports"].items():
        if port["direction"] == direction:
            numbered = re.fullmatch(r"(.*?)[_[]?(\d+)[]_]?", name) if len(port["bits"]) == 1 else None
            buses.setdefault(numbered[1] if numbered else name, []).append(
                (int(numbered[2]) if numbered else 0, port["bits"])
            )
    return [[bit for _, bits in sorted(parts, key=lambda part: part[0]) for bit in bits] for parts in buses.values()]


def _ports(module: dict[str, Any], bits: tuple[int, int] | None) -> tuple[list[Bit], list[Bit], list[Bit]]:
    inputs, outputs = _buses(module, "input"), _buses(module, "output")
    if len(inputs) == 1 and bits is not None and sum(bits) == len(inputs[0]):
        inputs = [inputs[0][: bits[0]], inputs[0][bits[0] :]]
    if len(inputs) != 2 or len(outputs) != 1:
        advice = "; pass bits= to split one run of inputs" if len(inputs) == 1 else ""
        raise ValueError(f"expected two inputs and one output, found the ports {list(module['ports'])[:8]}{advice}")
    if max(map(len, inputs)) > MAX_OPERAND_BITS or len(outputs[0]) > MAX_OUTPUT_BITS:
        raise ValueError(
            f"its ports have {len(inputs[0])}, {len(inputs[1])} and {len(outputs[0])} bits, but operands have "
            f"at most {MAX_OPERAND_BITS} bits and the output {MAX_OUTPUT_BITS}"
        )
    return inputs[0], inputs[1], outputs[0]


def _pins(cell: dict[str, Any], direction: str) -> dict[str, list[Bit]]:
    return {pin: bits for pin, bits in cell["connections"].items() if cell["port_directions"][pin] == direction}


def _refuse_state(cells: Any) -> None:
    for cell in cells:
        clocked = cell["type"].startswith("$mem") and any(
            int(cell["parameters"].get(name, "0") or "0", 2) for name in ("WR_PORTS", "RD_CLK_ENABLE")
        )
        if clocked or (cell["type"].startswith("$") and _STATEFUL.search(cell["type"].partition("\\")[0])):
            raise ValueError(
                f"{_place(cell)}the netlist is clocked or has a latch; only combinational ones have a table"
            )


def _refuse_shorts(module: dict[str, Any]) -> None:
    """Every assignment must still be a buffer: once Yosys merges the wires, one driver silently wins."""
    driven = {bit for port in module["ports"].values() if port["direction"] == "input" for bit in port["bits"]}
    for cell in module["cells"].values():
        for bit in (bit for bits in _pins(cell, "output").values() for bit in bits if isinstance(bit, int)):
            if bit in driven:
                name, net = next((name, net) for name, net in module["netnames"].items() if bit in net["bits"])
                raise ValueError(f"{_place(net)}the wire {name} has more than one driver")
            driven.add(bit)


def in_order(module: dict[str, Any], kinds: Collection[str]) -> list[dict[str, Any]]:
    """The cells, each after those that drive it. All must be of these kinds."""
    cells = {name: cell for name, cell in module["cells"].items() if cell["type"] != "$scopeinfo"}
    _refuse_state(cells.values())
    driver: dict[Bit, str] = {}
    for name, cell in cells.items():
        if cell["type"] not in kinds:
            raise ValueError(f"{_place(cell)}cannot simulate a cell of the type {cell['type']}")
        driver |= {bit: name for bits in _pins(cell, "output").values() for bit in bits}
    needs = {
        n: [driver[b] for bits in _pins(c, "input").values() for b in bits if b in driver] for n, c in cells.items()
    }
    try:
        return [cells[name] for name in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        looped = {bit for bit, name in driver.items() if name in error.args[1]}
        wires = [name for name, net in module["netnames"].items() if not net["hide_name"] and looped & {*net["bits"]}]
        raise ValueError(
            f"{_place(cells[error.args[1][0]])}the netlist has a combinational loop, through {wires[:4]}"
        ) from None


def _simulate(cells: list[dict[str, Any]], a: list[Bit], b: list[Bit], out: list[Bit], unknown: int) -> np.ndarray:
    """Undriven and undefined values count as `unknown`."""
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
        width, address_bits, offset = (int(cell["parameters"][name], 2) for name in ("WIDTH", "ABITS", "OFFSET"))
        digits = re.sub("[xz]", str(unknown), cell["parameters"]["INIT"])[::-1] + str(unknown) * width
        rom = (np.frombuffer(digits.encode(), np.uint8) == ord("1")).reshape(-1, width)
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


def read(text: str, language: str, stem: str = "", bits: tuple[int, int] | None = None) -> Netlist:
    """`language` is "v", "sv" or "blif". The first input is the activation."""
    code = without_comments(text)
    if language != "blif" and (found := _READS_FILES.search(code)):
        line = code.count("\n", 0, found.start()) + 1
        raise ValueError(f"line {line}: {found[0]} reaches outside the file; put the whole design into it")
    for name, cover in (("$false", ""), ("$true", "1\n")) if language == "blif" else ():
        if not re.search(rf"(?m)^\.names\s+{re.escape(name)}\s*$", text):  # Yosys can leave its constants undefined
            text = re.sub(r"(?m)^\.end\b", f".names {name}\n{cover}.end", text)
    files = {f"design.{language}": text}
    reader = {"v": "read_verilog -noblackbox", "sv": "read_verilog -sv -noblackbox", "blif": "read_blif -wideports"}[
        language
    ]
    start = [f"{reader} design.{language}", "hierarchy -check", "proc -noopt"]
    # A first look at the ports refuses a wide design before it is expanded into gates.
    look = ["insbuf", "write_json wires.json", "opt_expr -keepdc", "opt_clean", "write_json out.json"]
    wires, modules = (json.loads(out)["modules"] for out in yosys.run(files, start + look, ["wires.json", "out.json"]))
    if not modules:
        raise ValueError("found no module")
    top = _top(modules, stem)
    _refuse_state(modules[top]["cells"].values())
    _ports(modules[top], bits)
    for buffered in wires.values():
        _refuse_shorts(buffered)
    lowering = ["opt_expr -keepdc", "flatten", "memory_collect", "techmap", "opt_expr -keepdc", "opt_clean"]
    module = json.loads(yosys.run(files, [*start, *lowering, "write_json out.json"], ["out.json"])[0])["modules"][top]
    cells, ports = in_order(module, (*_GATES, "$mem_v2")), _ports(module, bits)
    words = _simulate(cells, *ports, 0)
    if (undefined := np.argwhere(words != _simulate(cells, *ports, 1))).size:
        raise ValueError(f"the output is undefined for the inputs {tuple(undefined[0].tolist())}; is a wire undriven?")
    signed = [bool(port.get("signed")) for port in module["ports"].values() if port["direction"] == "input"]
    return Netlist(words, len(ports[2]), (signed[0], signed[-1]), _body(cells, *ports))
