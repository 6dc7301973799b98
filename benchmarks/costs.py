"""This module checks the cost flow against OpenSTA, Icarus Verilog and published power, and times `realize`."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import amnn
from amnn.hardware.cost.activity import simulated, successive, ticks
from amnn.hardware.cost.cells import Library
from amnn.hardware.cost.flow import stimulus
from amnn.hardware.cost.mapped_multipliers import circuit_of, library_of
from amnn.hardware.cost.timing import Timed, surroundings
from amnn.multipliers import cost, drum, exact, inverting, mitchell, realize, truncated

_STEP_TICKS = 10**8
_TOLERANCE = 0.01  # of a figure, against the other tool's
_LEAST_CORRELATION = 0.95


def _output_of(files: dict[str, str], *commands: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            (Path(folder) / name).write_text(text)
        return "".join(
            subprocess.run(c, cwd=folder, capture_output=True, text=True, check=True).stdout for c in commands
        )


def opensta_delay(circuit: Timed, library: Library, liberty: Path) -> float:
    """Returns OpenSTA's delay in ps, with the same slew at the inputs and load on the outputs."""
    mapped = circuit.mapped
    (slew, load) = surroundings(library)
    outputs = sorted(set(mapped.outputs) - {"0", "1", *mapped.inputs})
    lines = [f"module m({', '.join(mapped.inputs + outputs)});", f"input {', '.join(mapped.inputs)};"]
    lines.append(f"output {', '.join(outputs)};")
    for number, (cell, nets) in enumerate(mapped.cells):
        lines.append(f"{cell.name} c{number} ({', '.join(f'.{pin}({net})' for pin, net in nets.items())});")
    script = f"""read_liberty {{{liberty.resolve()}}}; read_verilog m.v; link_design m
set_cmd_units -time ps -capacitance fF; set_input_transition {slew} [all_inputs]; set_load {load} [all_outputs]
report_checks -unconstrained -digits 3"""
    text = _output_of({"m.v": "\n".join([*lines, "endmodule\n"]), "m.tcl": script}, ["sta", "-exit", "m.tcl"])
    return float(re.findall(r"([\d.]+) +data arrival time", text)[0])


def icarus_transitions(circuit: Timed, inputs: np.ndarray) -> float:
    """Returns the transitions of all cells' outputs together, for one change of the operands."""
    names = {"0": "1'b0", "1": "1'b1", **{net: f"x[{i}]" for i, net in enumerate(circuit.mapped.inputs)}}
    lines = ["module m;", f"reg [{inputs.shape[1] - 1}:0] x;", "integer count;"]
    for node in circuit.nodes:
        address = ", ".join(names.get(net, net) for net in reversed(node.inputs))
        lines += [f"wire [63:0] {node.net}_t = 64'd{node.truth}; wire {node.net}; reg {node.net}_d;"]
        lines += [f"always @({address.replace(',', ' or')}) #0 {node.net}_d = {node.net}_t[{{{address}}}];"]
        lines += [f"assign #{ticks(node)} {node.net} = {node.net}_d;", f"always @({node.net}) count = count + 1;"]
    steps = [f"x = {len(row)}'b{''.join(map(str, row[::-1]))}; #{_STEP_TICKS};" for row in inputs]
    lines += ["initial begin #1;", steps[0], "count = 0;", *steps[1:], '$display("%0d", count); end', "endmodule"]
    text = _output_of({"m.v": "\n".join(lines)}, ["iverilog", "-o", "m", "m.v"], ["vvp", "m"])
    return int(text) / (len(inputs) - 1)


def own_transitions(circuit: Timed, inputs: np.ndarray) -> float:
    transitions = simulated(circuit, successive(inputs)).transitions
    return sum(transitions[node.net] for node in circuit.nodes)


def _agrees(figure: float, reference: float) -> bool:
    return abs(figure - reference) <= _TOLERANCE * reference


def _against_tools(liberty: Path | None) -> list[str]:
    """Returns what differs. OpenSTA needs a library's file, so amnn's own cells meet Icarus Verilog alone."""
    library = library_of(liberty)
    failures = []
    for multiplier in (exact(8), truncated(8, 6), exact(4, True), inverting((4, 3)), mitchell(6), drum(6, 3)):
        circuit = circuit_of(multiplier, library, 120).timed_alone
        inputs = stimulus(np.ones(multiplier.table.shape), 500)
        comparisons = {"transitions, Icarus": (own_transitions(circuit, inputs), icarus_transitions(circuit, inputs))}
        if liberty is not None:
            comparisons["delay in ps, OpenSTA"] = circuit.delay, opensta_delay(circuit, library, liberty)
        for name, (figure, reference) in comparisons.items():
            line = f"{multiplier.label:<32} {name}: {figure:.2f} against {reference:.2f}"
            print(line)
            if not _agrees(figure, reference):
                failures.append(line)
    return failures


def _against_published(files: list[Path]) -> list[str]:
    """Returns a failure unless the estimated energies rank the circuits as their published power does."""
    multipliers = [amnn.Multiplier.load(file) for file in files]
    figures = np.array([(cost(multiplier).energy_fj, multiplier.published["power_mw"]) for multiplier in multipliers])
    ranks = (figures[:, None] > figures).sum(1) + (figures[:, None] == figures).sum(1) / 2
    correlation = np.corrcoef(ranks.T)[0, 1]
    line = f"rank correlation with the published power of {len(files)} circuits: {correlation:.3f}"
    print(line)
    return [] if correlation >= _LEAST_CORRELATION else [line]


def _searches() -> None:
    for bits, rival in ((4, truncated(4, 3)), (8, truncated(8, 8))):
        area = cost(rival).area_um2 or 0
        errors = rival.metrics()
        print(f"{rival.label}: {area:.3g} µm², squared error {errors.mse - errors.bias**2:.4g} without its mean")
        for free_columns in (False, True):
            started = time.monotonic()
            found = realize(exact(bits), area, free_columns=free_columns)
            took = time.monotonic() - started
            error = "free columns" if free_columns else f"{found.metrics().mse:.4g}"
            print(f"  realized in {took:.0f} s: {cost(found).area_um2:.3g} µm², {error}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.add_argument(
        "--liberty", type=Path, nargs="*", default=[], help="libraries to compare with the two tools in"
    )
    parser.add_argument("--published", type=Path, nargs="*", default=[], help="EvoApproxLib's Verilog files")
    parser.add_argument("--searches", action="store_true")
    options = parser.parse_args()
    failures = [failure for liberty in options.liberty or [None] for failure in _against_tools(liberty)]
    if options.published:
        failures += _against_published(options.published)
    if options.searches:
        _searches()
    if failures:
        sys.exit("\n".join(["These checks failed:", *failures]))


if __name__ == "__main__":
    main()
