"""This benchmark checks the unit's figures against other tools, on the array that an export describes.

A small network is exported. Its array is mapped to the library's cells, passes the export's own bench in Icarus Verilog
with OpenSTA's delays, and is measured by OpenSTA. The figures that `amnn.report` gave before the export must agree.
"""

import argparse
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

import amnn
from amnn.circuits import yosys
from amnn.deploy.targets.bench import VerilogBench, unit_parameters
from amnn.deploy.targets.target import IntegerExport, Target
from amnn.deploy.targets.unit_sizes import UnitParts, layers_by_unit, widths_for
from amnn.hardware.cost.mapped_multipliers import circuit_of, library_of
from amnn.hardware.search.rivals import named
from amnn.hardware.unit.array import DATAFLOWS
from amnn.hardware.unit.estimate import MappedUnit
from amnn.hardware.unit.widths import Widths
from amnn.training.datasets import fashion_sample
from benchmarks.gate_level import array_of, measured

_TOLERANCES = {"area, µm² a lane": 0.05, "clock, ps": 0.10, "energy, fJ a product": 0.15}
_CHANNELS = 16


@dataclass
class _WidthsOfUnit(Target):
    """This target writes nothing, and remembers the widths of the unit of the export's second table."""

    widths: Widths | None = None

    def write(self, export: IntegerExport) -> None:
        self.widths = widths_for(layers_by_unit(export)[UnitParts(1, None)])


def _network(multiplier: amnn.Multiplier) -> tuple[nn.Module, Tensor]:
    """Returns a calibrated network, whose layer "3" has the multiplier and 64 positions, with an input."""
    torch.manual_seed(0)
    images = fashion_sample(device=torch.device("cpu"), validation=0.1, shift=0, flip=False).example(64)
    model = nn.Sequential(
        *(nn.Conv2d(1, _CHANNELS, 5, stride=3), nn.BatchNorm2d(_CHANNELS, momentum=1), nn.ReLU()),
        *(nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1), nn.BatchNorm2d(_CHANNELS, momentum=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64 * _CHANNELS, 10)),
    )
    nn.init.normal_(model.get_parameter("3.weight"))
    model(images)
    amnn.convert(model.eval(), amnn.multipliers.exact(8), overrides={"3": multiplier})
    amnn.calibrate(model, [images])
    return model, images


def _export(model: nn.Module, images: Tensor, unit: amnn.Unit, folder: Path) -> Widths:
    recorder = _WidthsOfUnit()
    amnn.export(amnn.integerize(model, [images]), folder, images[:1], unit=unit, targets=[VerilogBench(), recorder])
    assert recorder.widths is not None
    return recorder.widths


def _compare(name: str, unit: amnn.Unit, liberty: list[Path], sta: str) -> list[str]:
    """Prints the figures side by side, and returns the lines whose figures disagree."""
    multiplier = named(name).multiplier()
    model, images = _network(multiplier)
    layer = amnn.report(model, images[:1], unit=unit).layers["3"]
    estimate = amnn.multipliers.cost(multiplier, unit=unit, liberty=liberty, operands=layer.operands)
    library = library_of(liberty)
    with tempfile.TemporaryDirectory() as folder:
        widths = _export(model, images, unit, Path(folder))
        circuit = circuit_of(multiplier, library, yosys.TIME_LIMIT)
        mapped = MappedUnit(circuit, multiplier.bits, multiplier.signed.activation, unit, widths)
        array = array_of(mapped, unit_parameters(multiplier, unit, widths))
        tools = measured(array, Path(folder) / "bench" / "001", liberty, library, sta)
    estimates = estimate.unit_area_um2, estimate.clock_ps, estimate.unit_energy_fj
    references = tools.area_um2 / (unit.lanes * unit.array_size), tools.clock_ps, tools.energy_fj / layer.products
    failures = []
    for (title, tolerance), figure, reference in zip(_TOLERANCES.items(), estimates, references, strict=True):
        error = (figure or 0) / reference - 1
        line = f"{name}, {unit.dataflow}: {title}: {figure:.4g} against {reference:.4g} ({error:+.1%})"
        print(line, flush=True)
        if abs(error) > tolerance:
            failures.append(line)
    return failures


def _on_an_fpga() -> None:
    """Prints what one lane with its accumulator and its requantizer takes, around an exact 4x4 multiplier."""
    model, images = _network(amnn.multipliers.exact(4))
    with tempfile.TemporaryDirectory() as folder:
        _export(model, images, amnn.Unit(lanes=1, array_size=1), Path(folder))
        bench = Path(folder) / "bench"
        files = {"layer.vh": bench / "unit_1.vh", "datapath.v": bench / "datapath.v", "table.v": bench / "../table_1.v"}
        sources = {name: file.read_text() for name, file in files.items()}
    commands = ["read_verilog datapath.v table.v", "synth_xilinx -flatten -top datapath", "tee -o cells.txt stat"]
    (cells,) = yosys.run(sources, commands, ["cells.txt"])
    luts, dsps = (sum(map(int, re.findall(rf"(\d+) +{kind}", cells))) for kind in ("LUT", "DSP"))
    print(f"one 4x4 lane under synth_xilinx: {luts} LUTs and {dsps} DSPs")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.units", description=__doc__)
    parser.add_argument("liberty", type=Path, nargs="+", help="the files of one library, flip-flops included")
    parser.add_argument("--sta", default="sta", help="an OpenSTA that has the command read_vcd")
    parser.add_argument("--multipliers", nargs="*", default=["shifter_4x4", "exact_4x4", "truncated_8x8-6"])
    parser.add_argument("--dataflows", nargs="+", choices=DATAFLOWS, default=DATAFLOWS)
    options = parser.parse_args()
    failures = []
    for name in options.multipliers:
        for dataflow in options.dataflows:
            failures += _compare(name, amnn.Unit(dataflow=dataflow), options.liberty, options.sta)
    _on_an_fpga()
    if failures:
        sys.exit("\n".join(["These checks failed:", *failures]))


if __name__ == "__main__":
    main()
