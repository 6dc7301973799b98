"""This module maps `Logic` to a library's cells, or to an FPGA's lookup tables, for the least area."""

from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

from amnn.circuits import yosys
from amnn.circuits.logic import Logic
from amnn.hardware.cost.cells import MAX_INPUTS, Cell, FlipFlop, Library

LARGE = 2000  # gates. A larger circuit is a ROM in all but name, and gets only the first recipe

# The first keeps the adders as they are, and the others restructure the logic.
_RECIPES = (
    "strash",
    "strash; dc2; dc2",
    "strash; " + "dc2; resub -K 8 -N 2; dch; if -a -K 4; mfs2; strash; " * 3 + "dc2",
)
_LUT_RECIPES = "strash; if -a -K 6", "strash; dc2; dch; if -a -K 6; mfs2; lutpack"
_CONSTANTS = {"zero": "0", "one": "1"}


class Placed(NamedTuple):
    cell: Cell
    nets: dict[str, str]  # by pin


class Register(NamedTuple):
    """One flip-flop, with the nets on its pins."""

    flip_flop: FlipFlop
    clock: str
    data: str
    output: str


class Mapped(NamedTuple):
    """A circuit of a library's cells, which are in order. An output is a net, "0" or "1"."""

    inputs: list[str]
    cells: list[Placed]
    outputs: list[str]
    registers: Sequence[Register] = ()

    @property
    def area(self) -> float:
        gates = sum(placed.cell.area for placed in self.cells)
        return gates + sum(register.flip_flop.area for register in self.registers)


def _sum_of_minterms(truth: int, inputs: int) -> str:
    def minterm(pattern: int) -> str:
        return "*".join(f"x{number}" if pattern >> number & 1 else f"!x{number}" for number in range(inputs))

    return "+".join(minterm(pattern) for pattern in range(1 << inputs) if truth >> pattern & 1)


def _factored(truth: int, inputs: int) -> str:
    """Returns a formula that splits on one input at a time. ABC cannot read all the minterms of a wide cell."""
    if truth in (0, (1 << (1 << inputs)) - 1):
        return "CONST1" if truth else "CONST0"
    if_high, if_low = divmod(truth, 1 << (1 << (inputs - 1)))
    if if_high == if_low:
        return _factored(if_low, inputs - 1)
    terms = []
    for literal, half in ((f"x{inputs - 1}", if_high), (f"!x{inputs - 1}", if_low)):
        rest = _factored(half, inputs - 1)
        if rest != "CONST0":
            terms.append(literal if rest == "CONST1" else f"{literal}*({rest})")
    return "+".join(terms)


def _genlib(library: Library) -> str:
    """Cells and pins go by number. ABC takes two gates of one name for a cell with two outputs."""
    pin = "PIN * UNKNOWN 1 999 1 0 1 0"
    lines = ["GATE zero 0 y0=CONST0;", "GATE one 0 y0=CONST1;", f"GATE wire 0 y0=x0; {pin}"]
    for number, cell in enumerate(library.cells):
        count = len(cell.inputs)
        for position, output in enumerate(cell.outputs.values()):
            cover = _factored(output.truth, count) if count == MAX_INPUTS else _sum_of_minterms(output.truth, count)
            if cover not in ("", "x0", "CONST0", "CONST1"):
                lines.append(f"GATE c{number} {cell.area / library.inverter.area:.4f} y{position}={cover}; {pin}")
    return "\n".join([*lines, ""])


def _statements(blif: str) -> Iterator[list[str]]:
    return (line.split() for line in blif.replace("\\\n", " ").splitlines() if line.startswith("."))


def _read(blif: str, library: Library) -> Mapped:
    ports = {}
    same = {}
    cells = list[Placed]()
    for kind, *words in _statements(blif):
        if kind in (".inputs", ".outputs"):
            ports[kind] = words
        elif kind == ".barbuf":
            same[words[1]] = words[0]
        elif kind == ".gate":
            pins = dict(word.split("=") for word in words[1:])
            if words[0] in ("wire", *_CONSTANTS):
                same[pins["y0"]] = _CONSTANTS.get(words[0]) or pins["x0"]
                continue
            cell = library.cells[int(words[0][1:])]
            nets = {pin: pins[f"x{i}"] for i, pin in enumerate(cell.inputs)}
            nets |= {pin: pins.get(f"y{i}", f"open{len(cells)}") for i, pin in enumerate(cell.outputs)}
            cells.append(Placed(cell, nets))

    def source(net: str) -> str:
        return source(same[net]) if net in same else net

    cells = [Placed(cell, {pin: source(net) for pin, net in nets.items()}) for cell, nets in cells]
    drivers = {nets[pin]: number for number, (cell, nets) in enumerate(cells) for pin in cell.outputs}
    needs = {
        number: [drivers[nets[pin]] for pin in cell.inputs if nets[pin] in drivers]
        for number, (cell, nets) in enumerate(cells)
    }
    ordered = [cells[number] for number in TopologicalSorter(needs).static_order()]
    return Mapped(ports[".inputs"], ordered, [source(net) for net in ports[".outputs"]])


def _results(logic: Logic, recipes: list[str], inputs: dict[str, str], time_limit: float) -> list[str]:
    files = [f"{number}.blif" for number in range(len(recipes) if len(logic.gates()) <= LARGE else 1)]
    commands = [f"read_genlib {name}" for name in inputs]
    commands += [
        f"read_blif in.blif; {recipe}; write_blif {file}" for recipe, file in zip(recipes, files, strict=False)
    ]
    return yosys.run_abc({**inputs, "in.blif": logic.blif()}, commands, files, time_limit)


def mappings(logic: Logic, library: Library, time_limit: float, is_thorough: bool = True) -> list[Mapped]:
    """Returns each recipe's result, the smallest first. ABC's `emap` finds full and half adders.

    The last recipe takes most of the time, and runs only if the mapping `is_thorough`.
    """
    recipes = [f"{recipe}; emap -a" for recipe in (_RECIPES if is_thorough else _RECIPES[:-1])]
    mapped = (_read(text, library) for text in _results(logic, recipes, {"cells.genlib": _genlib(library)}, time_limit))
    return sorted(mapped, key=lambda result: round(result.area, 9))


def plain_mappings(circuits: Sequence[Logic], library: Library, time_limit: float) -> list[Mapped]:
    """Returns each circuit in cells, with its adders as they are. One run of ABC maps them all."""
    inputs = {f"in{number}.blif": logic.blif() for number, logic in enumerate(circuits)}
    files = [f"{number}.blif" for number in range(len(circuits))]
    commands = ["read_genlib cells.genlib"]
    commands += [f"read_blif in{file}; {_RECIPES[0]}; emap -a; write_blif {file}" for file in files]
    texts = yosys.run_abc({"cells.genlib": _genlib(library), **inputs}, commands, files, time_limit)
    return [_read(text, library) for text in texts]


def without_last_inverters(circuit: Mapped, inverter: Cell) -> tuple[Mapped, list[int]]:
    """Returns the circuit without its last inverters, and which outputs are now inverted."""
    (source,) = inverter.inputs
    (result,) = inverter.outputs
    before = {nets[result]: nets[source] for cell, nets in circuit.cells if cell is inverter}
    read = {nets[pin] for cell, nets in circuit.cells for pin in cell.inputs}
    gone = {net for net in before if net not in read}
    cells = [placed for placed in circuit.cells if placed.cell is not inverter or placed.nets[result] not in gone]
    outputs = [before[net] if net in gone else net for net in circuit.outputs]
    return Mapped(circuit.inputs, cells, outputs), [int(net in gone) for net in circuit.outputs]


def lut_count(logic: Logic, time_limit: float) -> int:
    """Returns the number of six-input lookup tables that the logic takes. Constants, wires and inverters take none."""
    texts = _results(logic, list(_LUT_RECIPES), {}, time_limit)
    return min(sum(kind == ".names" and len(words) > 2 for kind, *words in _statements(text)) for text in texts)
