"""This module puts a mapped array through other tools: OpenSTA times it, and Icarus Verilog runs an export's bench."""

import re
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from amnn.hardware.cost.cells import Cell, FlipFlop, Library
from amnn.hardware.cost.mapping import Mapped
from amnn.hardware.cost.timing import surroundings
from amnn.hardware.unit.estimate import MappedUnit
from amnn.hardware.unit.netlist import SHARED

_PERIOD_PS = 10_000  # the bench's, with its time unit taken as a femtosecond
_CLOCKS = "clock", "weight_clock", "output_clock"


class Instance(NamedTuple):
    """One cell of the array."""

    name: str
    cell: Cell | FlipFlop
    nets: dict[str, str]  # by pin


class Array(NamedTuple):
    """The module `datapath` in a library's cells."""

    inputs: dict[str, int]  # each port's width
    outputs: dict[str, int]
    instances: list[Instance]


def _instances(circuit: Mapped, net_for: Callable[[str], str]) -> Iterator[Instance]:
    """Yields the circuit's cells, each named after the net that it drives."""

    def instance(cell: Cell | FlipFlop, output: str, nets: dict[str, str]) -> Instance:
        outer = {pin: f"1'b{net}" if net in "01" else net_for(net) for pin, net in nets.items()}
        return Instance("cell_" + re.sub(r"\W", "_", net_for(output)), cell, outer)

    for cell, nets in circuit.cells:
        yield instance(cell, nets[next(iter(cell.outputs))], nets)
    for flip_flop, clock, data, output in circuit.registers:
        yield instance(flip_flop, output, dict(zip(flip_flop.pins, (clock, data, output), strict=True)))


def array_of(mapped: MappedUnit, parameters: dict[str, int]) -> Array:
    """Returns the whole array with the ports of datapath.v, whose parameters these are."""
    units = parameters["ARRAY_SIZE"]
    sum_bits = parameters["SUM_BITS"]
    activation_sum_bits = parameters["ACTIVATION_SUM_BITS"]
    inputs = dict.fromkeys([*_CLOCKS, "first"], 1) | {
        "x_in": parameters["LANES"] * parameters["X_BITS"],
        "w_in": units * parameters["LANES"] * parameters["W_BITS"],
        "sums_in": units * sum_bits,
        "activation_sum_in": activation_sum_bits,
        "finished_sum": sum_bits,
        "finished_activation_sum": activation_sum_bits,
        "zero_term": parameters["ZERO_TERM_BITS"],
        "bias": parameters["CORRECTED_BITS"],
        "multiplier": parameters["SCALE_BITS"],
        "shift": parameters["SHIFT_BITS"],
        **dict.fromkeys(["offset", "low", "high"], parameters["OUT_BITS"]),
    }
    outputs = {"sums": units * sum_bits, "activation_sum": activation_sum_bits, "out": parameters["OUT_BITS"]}
    widths = inputs | outputs
    ports_of_units = {"w_in": "w_in", "sum_in": "sums_in", "sum": "sums"}

    def net_in(unit: int | None) -> Callable[[str], str]:
        def net_for(net: str) -> str:
            name, _, bit = net.removeprefix(SHARED).rpartition("_")
            if net in _CLOCKS:
                return f"{net}[0]"
            if unit is not None and name in ports_of_units:
                port = ports_of_units[name]
                return f"{port}[{unit * widths[port] // units + int(bit)}]"
            if name in widths:
                return f"{name}[{bit}]"
            return net if unit is None or net.startswith(SHARED) else f"unit{unit}_{net}"

        return net_for

    instances = [*_instances(mapped.requantizer.netlist, net_in(None))]
    for unit in range(units):
        instances += _instances(mapped.netlist, net_in(unit))
    return Array(inputs, outputs, list({instance.name: instance for instance in instances}.values()))


def _verilog(array: Array, delays: dict[tuple[str, str], int] | None = None) -> str:
    """Returns the netlist. With `delays`, by instance and pin, it is one for the models of `_model`."""
    lines = [f"module datapath({', '.join([*array.inputs, *array.outputs])});"]
    lines += [f"input [{width - 1}:0] {name};" for name, width in array.inputs.items()]
    lines += [f"output [{width - 1}:0] {name};" for name, width in array.outputs.items()]
    nets = {net for instance in array.instances for net in instance.nets.values() if net.isidentifier()}
    lines += [f"wire {net};" for net in sorted(nets)]
    for name, cell, pins in array.instances:
        timed_pins = cell.pins[2:] if isinstance(cell, FlipFlop) else cell.outputs
        timing = "" if delays is None else f"#({', '.join(str(delays.get((name, pin), 0)) for pin in timed_pins)})"
        lines.append(f"{cell.name} {timing} {name} ({', '.join(f'.{pin}({net})' for pin, net in pins.items())});")
    return "\n".join([*lines, "endmodule", ""])


def _model(cell: Cell | FlipFlop) -> str:
    """Returns a cell's Verilog model, with a parameter for each output's inertial delay."""
    if isinstance(cell, FlipFlop):
        clock, data, output = cell.pins
        return f"""module {cell.name}(input {clock}, input {data}, output {output}); parameter DELAY = 1; reg taken = 0;
always @(posedge {clock}) taken <= {data};
assign #DELAY {output} = {"~" if cell.is_inverting else ""}taken; endmodule"""
    ports = [*(f"input {pin}" for pin in cell.inputs), *(f"output {pin}" for pin in cell.outputs)]
    lines = [f"module {cell.name}({', '.join(ports)});"]
    for pin, function in cell.outputs.items():
        lines.append(f"parameter {pin}_DELAY = 1; wire [63:0] {pin}_table = 64'd{function.truth};")
        lines.append(f"assign #{pin}_DELAY {pin} = {pin}_table[{{{', '.join(reversed(cell.inputs))}}}];")
    return "\n".join([*lines, "endmodule"])


def _delays_in(sdf: str) -> dict[tuple[str, str], int]:
    """Returns the mean of OpenSTA's delays from the inputs to each output, in femtoseconds."""
    delays = defaultdict[tuple[str, str], list[float]](list)
    for name, text in re.findall(r"\(INSTANCE (\w+)\)(.*?)(?=\(CELL\b|\Z)", sdf, re.DOTALL):
        paths = re.findall(r"\(IOPATH (\w+) (\w+) (.*)", text)
        outputs = {output for _, output, _ in paths}
        for source, output, values in paths:
            if source not in outputs:
                delays[name, output] += map(float, re.findall(r"([-\d.]+)\)", values))
    return {key: max(round(1000 * fmean(values)), 1) for key, values in delays.items()}


class Measured(NamedTuple):
    """What the tools say about a whole array."""

    area_um2: float
    clock_ps: float
    energy_fj: float  # of the whole run of the bench, without leakage


def _output_of(command: Sequence[str], folder: Path) -> str:
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if ended.returncode or "Error" in ended.stdout:
        raise SystemExit(f"{command[0]} failed:\n{ended.stdout[-2000:]}{ended.stderr[-2000:]}")
    return ended.stdout


def run_bench(array: Array, layer_folder: Path, delays: dict[tuple[str, str], int]) -> int:
    """Runs a layer's bench on the array in place of datapath.v, and writes run.vcd. Returns the time that passed."""
    cells = {instance.cell.name: instance.cell for instance in array.instances}
    recorder = 'module recorder; initial begin $dumpfile("run.vcd"); $dumpvars(0, testbench.tested); end'
    ending = 'always @(negedge testbench.output_clock) $display("time %0d", $time); endmodule'
    sources = ["`timescale 1fs/1fs", *map(_model, cells.values()), _verilog(array, delays), recorder, ending, ""]
    (layer_folder / "timed.v").write_text("\n".join(sources))
    tables = [str(file) for file in layer_folder.parents[1].glob("table_*.v")]
    compiler = ["iverilog", "-I", ".", "-s", "testbench", "-s", "recorder", "-o", "run", "timed.v", "../testbench.v"]
    _output_of([*compiler, *tables], layer_folder)
    printed = _output_of(["vvp", "-N", "run"], layer_folder)
    if "PASS" not in printed:
        raise SystemExit(f"the mapped array failed the bench: {printed[-500:]}")
    return int(re.findall(r"time (\d+)", printed)[-1])


def measured(array: Array, layer_folder: Path, liberty: Sequence[Path], library: Library, sta: str) -> Measured:
    """Measures the array while it passes the bench of the layer in this folder, whose Verilog it replaces."""
    slew, load = surroundings(library)
    (layer_folder / "array.v").write_text(_verilog(array))
    preamble = [
        *(f"read_liberty {{{file.resolve()}}}" for file in liberty),
        "read_verilog array.v; link_design datapath; set_cmd_units -time ps -capacitance fF",
        f"set_input_transition {slew} [all_inputs]; set_load {load} [all_outputs]",
    ]

    def opensta(*commands: str) -> str:
        (layer_folder / "script.tcl").write_text("\n".join([*preamble, *commands]))
        return _output_of([sta, "-no_splash", "-exit", "script.tcl"], layer_folder)

    timing = opensta(
        *(f"create_clock -name {clock} -period {_PERIOD_PS} [get_ports {clock}]" for clock in _CLOCKS),
        f"set_clock_transition {slew} [all_clocks]; set_input_delay 0 -clock clock [all_inputs -no_clocks]",
        "set area 0; foreach cell [get_cells *] {set area [expr $area + [get_property [$cell liberty_cell] area]]}",
        'puts "area $area"; report_worst_slack -digits 3; write_sdf -digits 3 delays.sdf',
    )
    area = float(re.findall(r"area (\S+)", timing)[0])
    slack = float(re.findall(r"worst slack (?:max )?(\S+)", timing)[0])

    femtoseconds = run_bench(array, layer_folder, _delays_in((layer_folder / "delays.sdf").read_text()))

    # This clock is on no pin, since OpenSTA would take such a pin to tick all the time, whatever the simulation says.
    power = opensta(
        f"create_clock -name virtual -period {_PERIOD_PS}",
        "read_vcd -scope testbench/tested run.vcd; report_power -digits 6",
    )
    internal_watts, switching_watts = re.findall(r"Total +(\S+) +(\S+)", power)[-1]
    return Measured(area, _PERIOD_PS - slack, (float(internal_watts) + float(switching_watts)) * femtoseconds)
