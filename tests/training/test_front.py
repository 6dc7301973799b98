import csv
import json
import shutil
import statistics
from unittest import mock

import pytest
import torch
from torch import nn

import amnn
from amnn.hardware.cost.mapped_multipliers import is_rom
from amnn.hardware.cost.models import estimator_for
from amnn.methods.hand_made import Survey
from amnn.methods.unit_costs import UnitCosts
from amnn.training import app, run
from amnn.training.config import Front
from amnn.training.studies.front import contenders
from amnn.training.studies.front.standings import stored_entries
from tests.training.runs import ROOT, assert_same_end, command

pytest.importorskip("pyosys")

SMALL = "realize.effort=0.005", "retrain.epochs=3"
FRONT = "realize.effort=0.002", "realize.rounds=1", "hardware.unit.lanes=4", "output_dir=o", "resume=true"


def test_a_file_meets_its_rivals_over_seeds(here, capsys, few_rivals):
    amnn.multipliers.truncated((3, 2), 1).save("=my 3.2.v")
    job = *FRONT, "front.budgets=[0.3,0.001]", "front.files=['=my 3.2.v']", "front.seeds=2", "front.starts=0"
    command(*job, main=app.front_main)
    printed = capsys.readouterr().out
    front = json.loads((here / "o/front.json").read_text())
    stored = json.loads((ROOT / "tests/fixtures/front_v2.json").read_text())
    rows = {row["name"]: row for row in front["contenders"]}
    assert front["version"] == stored["version"] and rows["exact 2x2"].keys() == stored["contenders"][0].keys()
    assert {row["kind"] for row in rows.values()} == {"yours", "exact", "shifter"}
    assert "'=my 3.2" in [row["name"] for row in csv.DictReader((here / "o/front.csv").read_text().splitlines())]

    runs = [json.loads((here / f"o/exact_2x2{seed}/metrics.json").read_text()) for seed in ("", ".seed1")]
    divergences = [metrics["divergence"]["test"] for metrics in runs]
    assert rows["exact 2x2"]["test_divergence"] == pytest.approx(statistics.mean(divergences))
    assert rows["exact 2x2"]["test_divergence_margin"] == pytest.approx(
        12.706 * abs(divergences[0] - divergences[1]) / 2, rel=1e-3
    )
    assert "=my 3.2: its divergence is" in printed and "nothing meets the budget 0.001" in printed
    impossible, possible = front["budgets"]
    within = [row["validation_divergence"] for row in rows.values() if row["share"] <= 0.3]
    assert impossible["winner"] is None and possible["winner"]["validation_divergence"] == min(within)
    assert all((here / f"o/{name}").exists() for name in ("front.png", "front.pdf", "front_area.pdf"))

    with pytest.raises(SystemExit, match="does not match.*retrain.epochs was 1 and is 2"):
        command(*job, "retrain.epochs=2", main=app.front_main)
    amnn.multipliers.exact((3, 2)).save("=my 3.2.v")
    with pytest.raises(SystemExit, match="=my 3.2 has changed since it entered"):
        command(*job, main=app.front_main)


def test_learned_circuits_resume_and_a_front_of_version_1_keeps_its_winners(here, capsys, few_rivals):
    (here / "o").mkdir()
    shutil.copyfile(ROOT / "tests/fixtures/front_v1.json", here / "o/front.json")
    (earlier,) = stored_entries(here / "o")
    assert (earlier["goal"], earlier["winner"]["name"]) == ("lane area", "inverting 2x2")
    job = *FRONT, "front.goal=area", "front.per_layer=[0.25]", "front.seeds=1"
    command(*job, main=app.front_main)
    front = json.loads((here / "o/front.json").read_text())
    assert front["budgets"][1] == earlier and "one seed cannot tell" in capsys.readouterr().out
    rows = {row["kind"]: row for row in front["contenders"]}
    assert rows["learned per layer"]["share"] <= 0.25 and rows["hand-made per layer"]["share"] <= 0.25
    assert not is_rom(amnn.Multiplier.load(rows["learned per layer"]["verilog"][0]))

    command(*FRONT, "front.goal=area", "front.seeds=1", main=app.front_main)
    assert " epoch " not in capsys.readouterr().out and json.loads((here / "o/front.json").read_text()) == front


def test_a_budget_that_nothing_meets(here, few_rivals):
    with pytest.raises(SystemExit, match="nothing meets the budget 0.001: the cheapest multiplier"):
        command(*FRONT, "front.budgets=[0.001]", main=app.front_main)
    with pytest.raises(SystemExit, match="no circuit within 0.1 fJ.*That circuit is run/circuits/closest.v"):
        command("multiplier=exact", "multiplier.bits=2", "realize.energy_fj=0.1", *FRONT[:3], "output_dir=run")
    assert amnn.Multiplier.load("run/circuits/closest.v").bits == (2, 2)


def test_a_run_that_stops_in_its_second_search_resumes_to_the_same_bits(here):
    job = *SMALL, "multiplier=inverting", "multiplier.bits=[3,2]", "realize.area_um2=1.2", "resume=true"
    command(*job, "output_dir=whole")
    searches = iter([run.circuits_for, mock.Mock(side_effect=OSError("stopped"))])
    with mock.patch.object(run, "circuits_for", lambda *a, **k: next(searches)(*a, **k)), pytest.raises(SystemExit):
        command(*job, "output_dir=parts")
    command(*job, "output_dir=parts")
    assert_same_end(here / "whole", here / "parts")


def test_a_budget_gets_a_learned_circuit_and_the_best_of_each_family(few_rivals):
    survey = Survey(
        nn.Sequential(nn.Linear(16, 8)), [torch.rand(16, 16)], (), UnitCosts("area", estimator_for(amnn.Unit(lanes=4)))
    )
    options = Front([0.5], "area", [], [], seeds=1, rivals=1, starts=1, per_layer=[], jobs=1)
    learned, *rivals = contenders.for_budget(survey, 0.5, options)
    assert (learned.name, learned.kind) == ("learned from shifter 4x4 at 50% area", "learned")
    assert 0.49 < learned.budget["unit_area_um2"] / survey.baseline <= 0.5
    assert {rival.name for rival in rivals} == {"exact 2x2", "shifter 4x4"}
