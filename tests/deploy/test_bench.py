import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from torch import nn

import amnn
from amnn.deploy.targets.bench import VerilogBench, unit_parameters
from amnn.deploy.targets.target import Target
from amnn.deploy.targets.unit_sizes import layers_by_unit, widths_for
from amnn.deploy.targets.zigzag import ZigZag
from amnn.hardware.cost.mapped_multipliers import circuit_of, library_of
from amnn.hardware.unit.estimate import MappedUnit
from amnn.multipliers import exact, shifter, truncated
from benchmarks.gate_level import array_of, run_bench
from tests.deploy.integer.test_integerize import bench, needs_icarus, trained
from tests.training.runs import ROOT
from tests.verilator import verilator_lint

pytest.importorskip("pyosys")

MEMORIES = """
operational_array: {dimensions: [D1, D2, D3]}
memories:
  register_file: {size: 64, operands: [I2], served_dimensions: []}
  dram: {size: 1000000, operands: [I1, I2, O], served_dimensions: [D1, D2, D3]}
"""


class Recorder(Target):
    def write(self, export):
        self.widths = widths_for(layers_by_unit(export)[0, None])


def integer_network(multiplier):
    layers = nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 6, 2, groups=2)
    model, x = trained(multiplier, nn.Sequential(*layers))
    return amnn.integerize(model, [x]), x


@needs_icarus
@pytest.mark.parametrize(
    ("multiplier", "dataflow"),
    [
        (shifter((4, 3)), "weight_stationary"),
        (exact(3), "output_stationary"),
        (truncated(3, 1, True), "weight_stationary"),
    ],
    ids=["shifter", "unsigned", "signed"],
)
def test_the_exported_array_and_the_one_that_is_costed_pass_the_same_bench(multiplier, dataflow, tmp_path):
    """No size of this unit divides the layers', so lanes and units stay idle and weights are loaded again."""
    unit = amnn.Unit(lanes=5, dataflow=dataflow, array_size=3, reuse=7)
    integer, x = integer_network(multiplier)
    recorder = Recorder()
    amnn.export(integer, tmp_path, x[:2], unit=unit, targets=[VerilogBench(), recorder])
    assert bench(tmp_path).stdout.count("PASS") == 2

    circuit = circuit_of(multiplier, library_of(None), 60)
    mapped = MappedUnit(circuit, multiplier.bits, multiplier.signed.activation, unit, recorder.widths)
    array = array_of(mapped, unit_parameters(multiplier, unit, recorder.widths))
    assert run_bench(array, tmp_path / "bench/000", {}) > 0
    assert sum(instance.cell.area for instance in array.instances) == pytest.approx(15 * sum(mapped.areas))


@pytest.mark.skipif(not shutil.which("verilator"), reason="needs Verilator")
def test_verilator_has_no_warning_under_its_default_flags(tmp_path):
    integer, x = integer_network(truncated(4, 2))
    amnn.export(integer, tmp_path, x[:1], targets=[VerilogBench()])
    assert verilator_lint(tmp_path) == (0, "")


def test_steps_between_layers_have_golden_vectors(tmp_path):
    def words(number):
        lines = (tmp_path / f"bench/step_{number:03d}.hex").read_text().splitlines()[1:]
        return torch.from_numpy(np.array([int(line, 16) for line in lines], np.uint32).view(np.int32))

    integer, x = integer_network(exact(4))
    steps = json.loads(amnn.export(integer, tmp_path, x[:2], targets=[VerilogBench()]).read_text())["steps"]
    (number,) = (number for number, step in enumerate(steps) if step["kind"] == "max_pool")
    before = words(steps[number]["inputs"][0]).view(2, 4, 2, 2, 2, 2)
    assert torch.equal(words(number), before.amax((3, 5)).flatten()) and before.any()


def test_zigzag_gets_the_layers_the_widths_and_the_units_figures(tmp_path):
    integer, x = integer_network(exact((4, 3)))
    (tmp_path / "memories.yaml").write_text(MEMORIES)
    target = ZigZag(tmp_path / "memories.yaml")
    amnn.export(integer, tmp_path / "out", x[:1], unit=amnn.Unit(lanes=4, array_size=2), targets=[target])
    workload, hardware, figures = (
        yaml.safe_load((tmp_path / f"out/targets/zigzag/unit_0/{name}.yaml").read_text())
        for name in ("workload", "hardware", "figures")
    )
    assert [layer["loop_sizes"] for layer in workload] == [[1, 1, 4, 3, 4, 4, 3, 3], [1, 2, 3, 2, 1, 1, 2, 2]]
    assert [workload[0]["operand_precision"][operand] for operand in "IW"] == [4, 3]
    assert hardware["operational_array"]["sizes"] == [2, 4] and "register_file" not in hardware["memories"]
    assert hardware["operational_array"]["unit_energy"] == pytest.approx(figures["unit_energy_fj"] / 1000)
    stored = yaml.safe_load((ROOT / "tests/fixtures/zigzag_workload_v1.yaml").read_text())
    assert [layer.keys() for layer in workload] == [layer.keys() for layer in stored]
    assert hardware["memories"]["dram"]["served_dimensions"] == ["D1", "D2"]

    (tmp_path / "memories.yaml").write_text(MEMORIES.replace("I1, I2, O", "I1, O"))
    with pytest.raises(ValueError, match=r"no memory that serves the whole array holds the operands \['I2'\]"):
        ZigZag(tmp_path / "memories.yaml")


@needs_icarus
def test_the_stored_files_of_a_bench_pass_in_todays_verilog(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/bench_v2", tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "amnn/deploy/targets/verilog", tmp_path / "bench", dirs_exist_ok=True)
    assert bench(tmp_path).stdout.count("PASS") == 1
