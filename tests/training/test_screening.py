import csv
import json
import shlex
import subprocess
import sys

import pytest

from amnn.multipliers import cost, drum, exact, truncated
from tests.training.runs import ROOT, quick_run, small_data


def command(entry, *arguments):
    program = f"from amnn.training.app import {entry}; {entry}()"
    return subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)], cwd=ROOT, check=True, capture_output=True, text=True
    ).stdout


def test_screening_writes_an_assignment_that_a_sweep_retrains(tmp_path):
    quick_run(tmp_path, "pretrain.epochs=6", "retrain.epochs=0")
    for name, multiplier in {"good": exact(), "fair": truncated(8, 7), "bad": truncated(8, 14)}.items():
        multiplier.save(tmp_path / "tables" / f"{name}.csv")
    (tmp_path / "power.csv").write_text("good,4\nfair,2\nbad,1\n")
    common, out = [*small_data(tmp_path), f"model.weights={tmp_path / 'run/float.pt'}", "device=cpu"], tmp_path / "out"
    options = (
        f"screen.multipliers={tmp_path / 'tables'}",
        f"hardware.power={tmp_path / 'power.csv'}",
        "screen.budget=0.7",
    )
    printed = command("screen_main", *common, *options, "data.validation=0.25", f"output_dir={out}")
    assert "validation loss" in printed
    rows = {row["name"]: row for row in csv.DictReader((out / "screen.csv").read_text().splitlines())}
    assert float(rows["good"]["accuracy"]) > 20 + float(rows["bad"]["accuracy"]) and rows["fair"]["cost"] == "2.0"
    assert (out / "screen.png").exists() and len((out / "sensitivity.csv").read_text().splitlines()) == 5
    assert float(printed.split("This assignment costs ")[1].split()[0]) <= 0.7

    assert (
        float(rows["fair"]["adapted_accuracy"]) > float(rows["good"]["accuracy"]) - 3 and (out / "screen.pdf").exists()
    )

    sweep = "--multirun", "retrain.epochs=1", "seed=0,1", "optimizer.lr=1e-3,-1", f"output_dir={tmp_path / 'sweep'}"
    python, *words = shlex.split(printed.split("To retrain it, run: ")[1])
    ended = subprocess.run(
        [python, *words, *sweep[1:], sweep[0]], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert "2 job(s) failed" in ended.stderr and ended.returncode == 1
    good, failed = csv.DictReader((tmp_path / "sweep/sweep.csv").read_text().splitlines())
    runs = [json.loads((tmp_path / f"sweep/{job}/metrics.json").read_text()) for job in "02"]
    assert [run["seed"] for run in runs] == [0, 1] and (good["seeds"], failed["failed"]) == ("2", "2")
    assert float(good["trained_mean"]) == pytest.approx(sum(run["accuracy"]["trained"] for run in runs) / 2)
    assert {*good["multiplier"].split(" + ")} <= {"good", "fair", "bad"} and (tmp_path / "sweep/sweep.pdf").exists()


def test_a_saved_multiplier_keeps_its_circuit_and_figures(tmp_path):
    pytest.importorskip("pyosys")
    (own := drum(5, 3)).published["power_mw"] = 0.25
    own.save(tmp_path / "mine.npz")
    loaded = own.load(tmp_path / "mine.npz")
    assert (loaded.name, loaded.published, cost(loaded)) == ("mine", {"power_mw": 0.25}, cost(own))
