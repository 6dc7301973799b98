"""train.py and the other commands, with number formats, wide multipliers, adders and whole MACs."""

import csv
import json
import os
import signal

import numpy as np
import pytest

import amnn
from amnn.cli import lut
from amnn.training import app, loop, signals
from tests.training.runs import assert_same_end, command, quick_run

MAC = """module mac(input clock, reset, input signed [5:0] a, b, output reg signed [19:0] sum);
  always @(posedge clock) sum <= reset ? 0 : sum + (a * b | 1);
endmodule"""


@pytest.fixture
def mac(tmp_path):
    pytest.importorskip("pyosys")
    (tmp_path / "mac.v").write_text(MAC)
    return tmp_path / "mac.v"


def first_layer(folder):
    manifest = json.loads((folder / "run/luts/manifest.json").read_text())
    return manifest["layers"][0], manifest


@pytest.mark.parametrize(
    ("overrides", "multiplier", "block", "adder"),
    [
        ("multiplier=l_mul quant.block=4", "l_mul(numbers=float8_e4m3fn)", 4, None),
        ("multiplier=exact multiplier.numbers=posit6_es1", "exact(numbers=posit6_es1)", None, None),
        ("multiplier=truncated multiplier.bits=12 adder=saturating", "truncated(bits=12", None, "saturating(bits=32)"),
        ("adder=lower_part_or adder.lower=1", "truncated(bits=4", None, "lower_part_or(bits=32, lower=1, carry=True)"),
    ],
)
def test_a_run_exports_the_arithmetic_that_it_was_given(tmp_path, device, overrides, multiplier, block, adder):
    accuracy = quick_run(tmp_path, *overrides.split(), f"device={device}")["accuracy"]
    layer, manifest = first_layer(tmp_path)
    assert accuracy["exported"] == accuracy["trained"]
    assert multiplier in layer["multiplier"] and layer.get("block") == block
    assert [entry["name"] for entry in manifest.get("adders", [])] == ([adder] if adder else [])


def test_a_run_with_a_whole_mac_ends_in_an_integer_network(tmp_path, mac):
    overrides = "multiplier=mac", f"multiplier.path={mac}", "+multiplier.ties.reset=0", "hardware.integer=true"
    with pytest.warns(UserWarning, match="no model.onnx"):
        accuracy = quick_run(tmp_path, *overrides)["accuracy"]
    assert accuracy["exported"] == accuracy["trained"] == pytest.approx(accuracy["integer"], abs=2)
    assert first_layer(tmp_path)[0]["accumulator_bits"] == 20


def test_levels_are_learned_and_an_interrupted_run_ends_alike(tmp_path, monkeypatch):
    overrides = "multiplier=levels", "retrain.epochs=2", "retrain.table_lr=0.05", "keep=last"
    quick_run(tmp_path, *overrides, name="whole")
    steps = []
    original = loop.Descent.step

    def step(self, *batch):
        steps.append(1)
        if len(steps) == 14:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, *batch)

    monkeypatch.setattr(loop.Descent, "step", step)
    with pytest.raises(signals.Interrupted):
        quick_run(tmp_path, *overrides)
    quick_run(tmp_path, *overrides, "resume=true")
    assert "resuming circuit after step 6" in (tmp_path / "run/train.log").read_text()
    assert_same_end(tmp_path / "whole", tmp_path / "run")
    assert first_layer(tmp_path)[0]["activation"]["numbers"]["levels"] != [0, 1, 2, 3, 4, 6, 8, 12]


def test_what_cannot_be_learned_is_refused_before_any_training(tmp_path):
    with pytest.raises(ValueError, match="a learned table has operands of up to 8 bits"):
        quick_run(tmp_path, "multiplier=exact", "multiplier.bits=16", "retrain.learn=both")
    assert not (tmp_path / "run/float.pt").exists()


def test_screening_and_its_assignment_take_formats_and_wide_multipliers(here):
    quick_run(here, "pretrain.epochs=6", "retrain.epochs=0")
    (here / "files").mkdir()
    amnn.multipliers.exact(numbers="float4_e2m1fn").save("files/fp4.npz")
    amnn.multipliers.truncated(12, 6, signed=True).save("files/wide.npz")
    (here / "power.csv").write_text("fp4,1\nwide,10\n")
    options = "screen.multipliers=files", "hardware.power=power.csv", "screen.budget=0.6", "data.validation=0.3"
    command(*options, "model.weights=run/float.pt", "output_dir=out", main=app.screen_main)
    rows = {row["name"]: row for row in csv.DictReader((here / "out/screen.csv").read_text().splitlines())}
    assert rows.keys() == {"fp4", "wide"}
    assert float(rows["wide"]["accuracy"]) == pytest.approx(float(rows["wide"]["float_accuracy"]), abs=1)


def test_amnn_lut_describes_a_mac_an_adder_and_a_format(tmp_path, mac, capsys):
    lut.main(["info", str(mac), "--kind", "mac", "--ties", "reset=0"])
    assert "int6 x int6 + 20 bits -> 20 bits" in capsys.readouterr().out

    (tmp_path / "add.v").write_text("module add(input [5:0] s, p, output [6:0] o); assign o = s + (p | 3); endmodule")
    lut.main(["info", str(tmp_path / "add.v"), "--kind", "adder"])
    assert "MAE 1.5 " in " ".join(capsys.readouterr().out.split())

    wanted = amnn.multipliers.exact(numbers="float4_e2m1fn").values
    np.savetxt(tmp_path / "fp4.csv", wanted, delimiter=",")
    with pytest.raises(SystemExit, match="not an integer.*save those as .npy"):
        lut.main(["info", str(tmp_path / "fp4.csv"), "--numbers", "float4_e2m1fn"])
    np.save(tmp_path / "fp4.npy", wanted)
    lut.main(["convert", str(tmp_path / "fp4.npy"), str(tmp_path / "fp4.npz"), "--numbers", "float4_e2m1fn"])
    assert amnn.Multiplier.load(tmp_path / "fp4.npz").values.equal(wanted)
