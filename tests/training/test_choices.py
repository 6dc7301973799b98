"""A run keeps what the user chose, and no command mixes its results with those of other settings."""

import csv
import json
from unittest import mock

import pytest
import torch

import amnn
from amnn.multipliers import drum, exact
from amnn.training import app, models
from amnn.training.folders import checkpoints
from amnn.training.studies.front import competition
from tests.training.runs import command, configure, quick_run


@pytest.mark.parametrize(
    ("overrides", "learn", "learn_overrides"),
    [
        ((), "both", False),
        (("experiment=small_circuit",), "both", False),
        (("multiplier=truncated",), "weights", False),
        (("multiplier.columns=2",), "weights", False),
        (("multiplier=drum", "retrain.learn=both"), "both", True),
    ],
)
def test_what_is_learned_by_default(overrides, learn, learn_overrides):
    retrain = configure(*overrides).retrain
    assert (retrain.learn, retrain.learn_overrides) == (learn, learn_overrides)


def test_a_chosen_circuit_stays_that_circuit_beside_the_exact_one(tmp_path):
    (mine := drum(4, kept=2)).save(tmp_path / "mine.npz")
    metrics = quick_run(tmp_path, "multiplier=file", f"multiplier.path={tmp_path / 'mine.npz'}")
    assert amnn.Multiplier.load(tmp_path / "run/luts/table_0.npz").circuit_identity() == mine.circuit_identity()
    reference = quick_run(tmp_path, "multiplier=exact", "multiplier.bits=4", name="exact")
    assert metrics["accuracy"]["exact"] == reference["accuracy"]["swapped"]


def test_a_finer_table_has_the_errors_of_its_start(tmp_path):
    options = "multiplier=exact", "multiplier.bits=3", "retrain.learn=both", "retrain.epochs=0"
    with pytest.warns(UserWarning, match="has not moved"):
        (table,) = quick_run(tmp_path, *options)["tables"].values()
    exported = amnn.Multiplier.load(tmp_path / "run/luts/table_0.npz")
    assert table["mae"] == exported.metrics().wce == 0 and exported.table.max() == 4 * 49


def test_retraining_that_only_harms_is_not_kept(tmp_path):
    accuracy = quick_run(tmp_path, "multiplier=exact", "pretrain.epochs=4", "optimizer.lr=3")["accuracy"]
    assert accuracy["trained"] == accuracy["swapped"] == pytest.approx(accuracy["float"], abs=1)


def test_overwriting_leaves_none_of_the_earlier_results(tmp_path, device):
    quick_run(tmp_path, "hardware.integer=true", f"device={device}")
    (tmp_path / "run/integer/notes.txt").write_text("mine")
    quick_run(tmp_path, "multiplier=exact", "overwrite=true")
    assert [path.name for path in (tmp_path / "run/integer").rglob("*")] == ["notes.txt"]
    (tmp_path / "run/last.pt").unlink()
    with pytest.raises(ValueError, match="earlier run.*no last.pt"):
        quick_run(tmp_path, "resume=true")


def test_resuming_notices_other_statistics_and_another_cell_library(here):
    state = models.small_cnn(1, 10, 4).state_dict()
    torch.save(state, "w.pt")
    command("model.weights=w.pt", "output_dir=o")
    state["features.1.running_mean"] += 1
    torch.save(state, "w.pt")
    with pytest.raises(SystemExit, match="files of model.weights have changed"):
        command("model.weights=w.pt", "output_dir=o", "resume=true")

    pytest.importorskip("pyosys")
    job = "multiplier=inverting", "multiplier.bits=[3,2]", "realize.area_um2=1.3", "realize.effort=0.002"
    command(*job, "output_dir=p")
    (here / "other.lib").write_text("library(other) {}")
    with pytest.raises(SystemExit, match="files of hardware.liberty have changed"):
        command(*job, "output_dir=p", "resume=true", "hardware.liberty=other.lib")


def test_a_second_sweep_does_not_replace_the_first(here):
    command("seed=0,1", "output_dir=o", "--multirun")
    before = {path: path.read_bytes() for path in [here / "o/sweep.csv", *here.glob("o/*/job.json")]}
    with pytest.raises(SystemExit, match="earlier sweep"):
        command("seed=2,3", "output_dir=o", "--multirun")
    with pytest.raises(SystemExit, match="its table stays"):
        command("seed=2,3", "output_dir=o", "resume=true", "--multirun")
    assert len(before) == 3 and all(path.read_bytes() == data for path, data in before.items())


def test_screening_marks_a_bare_table_and_replaces_all_of_an_earlier_one(here):
    pytest.importorskip("pyosys")
    for name, multiplier in {"exact.npz": exact(4), "netlist.npz": drum(4, 2), "bare.csv": drum(4, 2)}.items():
        multiplier.save(here / "t" / name)
    job = "pretrain.epochs=0", "screen.multipliers=t", "hardware.unit.lanes=4", "output_dir=o"
    with pytest.raises(SystemExit, match="measured on 15 inputs"):
        command(*job, "screen.budget=1", main=app.screen_main)
    command(*job, "screen.budget=1", "data.validation=0.25", main=app.screen_main)
    rows = {row["name"]: row for row in csv.DictReader((here / "o/screen.csv").read_text().splitlines())}
    assert {name: row["costed_as"] for name, row in rows.items()} == {"bare": "ROM", "exact": "", "netlist": ""}
    assert rows["exact"]["cost_unit"] == "estimated unit energy, fJ"
    assert float(rows["netlist"]["cost"]) < float(rows["bare"]["cost"])
    assert rows["bare"]["exact_accuracy"] == rows["exact"]["accuracy"]
    command(*job, "overwrite=true", main=app.screen_main)
    assert {path.name for path in (here / "o").glob("[!.]*")} == {"screen.csv", "screen.png", "screen.pdf"}


def test_a_front_names_winners_only_when_it_is_whole_and_keeps_them(here, few_rivals):
    pytest.importorskip("pyosys")

    def compete(budgets, *more):
        job = "retrain.epochs=0", "front.starts=0", "front.seeds=1", "hardware.unit.lanes=4", "output_dir=o"
        command(*job, f"front.budgets={budgets}", *more, main=app.front_main)
        return {
            entry["budget"]: entry["winner"] for entry in json.loads((here / "o/front.json").read_text())["budgets"]
        }

    runs = iter([competition.run, mock.Mock(side_effect=OSError("stopped"))])
    with (
        mock.patch.object(competition, "run", lambda config: next(runs)(config)),
        pytest.raises(SystemExit, match="stopped"),
    ):
        compete([0.4])
    assert not list(here.glob("o/front.*"))
    first = compete([0.4], "resume=true")
    for more, message in [((), "holds an earlier run"), (("resume=true", "seed=1"), "seed was 0 and is 1")]:
        with pytest.raises(SystemExit, match=message):
            compete([0.3], *more)
    both = compete([0.3], "resume=true")
    assert both.keys() == {0.3, 0.4} and both[0.4] == first[0.4]
    weights = [checkpoints.read(path)["model"]["classifier.weight"] for path in here.glob("o/*/float.pt")]
    assert len(weights) >= 3 and all(torch.equal(weights[0], other) for other in weights)
