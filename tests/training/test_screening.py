import csv
import subprocess
import sys

import numpy as np
import pytest

from amnn.multipliers import exact, truncated
from amnn.training.assignment import assign
from tests.training.runs import ROOT, quick_run, small_data


def command(entry, *arguments):
    program = f"from amnn.training.app import {entry}; {entry}()"
    return subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)], cwd=ROOT, check=True, capture_output=True, text=True
    ).stdout


def test_assignment_spares_the_sensitive_layer():
    damage, costs = np.array([[0, 5.0, 9], [0, 0.1, 0.2]]), np.array([1, 0.5, 0.1])
    assert [assign(damage, costs, np.array([0.5, 0.5]), budget).tolist() for budget in (1, 0.75, 0.6, 0.1)] == [
        [0, 0],
        [0, 1],
        [0, 2],
        [2, 2],
    ]
    with pytest.raises(ValueError, match="cheapest"):
        assign(damage, costs, np.array([0.5, 0.5]), 0.05)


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
    printed = command("screen_main", *common, *options, f"output_dir={out}")
    rows = {row["name"]: row for row in csv.DictReader((out / "screen.csv").read_text().splitlines())}
    assert float(rows["good"]["accuracy"]) > 20 + float(rows["bad"]["accuracy"]) and rows["fair"]["cost"] == "2.0"
    assert (out / "screen.png").exists() and len((out / "sensitivity.csv").read_text().splitlines()) == 5
    assert float(printed.split("This assignment costs ")[1].split()[0]) <= 0.7

    sweep = "retrain.epochs=1", "optimizer.lr=1e-3,1e-4", f"output_dir={tmp_path / 'sweep'}"
    command("main", "--multirun", "--config-dir", out, "experiment=assignment", *common, *sweep)
    assert all(str(out / "tables") in (tmp_path / f"sweep/{job}/config.yaml").read_text() for job in "01")
    assert all((tmp_path / f"sweep/{job}/metrics.json").exists() for job in "01")
