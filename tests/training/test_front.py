import json
from unittest import mock

import pytest

import amnn
from amnn.training import app, run
from tests.training.runs import ROOT, assert_same_end, command

pytest.importorskip("pyosys")

SMALL = "realize.effort=0.005", "retrain.epochs=3"


def test_each_budget_gets_a_verified_circuit_and_a_second_call_resumes(here, capsys):
    job = *SMALL, "front.budgets=[0.07]", "realize.rounds=1", "output_dir=o", "resume=true"
    command(*job, main=app.front_main)
    found, stored = (
        json.loads((f / name).read_text())
        for f, name in ((here, "o/front.json"), (ROOT, "tests/fixtures/front_v1.json"))
    )
    winner = found["budgets"][0]["winner"]
    assert found["version"] == stored["version"] and winner.keys() >= stored["budgets"][0]["winner"].keys()
    assert amnn.multipliers.cost(amnn.Multiplier.load(winner["verilog"][0])).baseline_ratio == pytest.approx(
        winner["share"]
    )
    rows = [line.split(",") for line in (here / "o/front.csv").read_text().splitlines()[1:]]
    assert {row[1] for row in rows} == {"exact", "truncated", "inverting", "learned"}
    assert winner["share"] <= 0.07 and winner["validation_loss"] == min(float(row[5]) for row in rows)
    assert ("a plain rival wins" in capsys.readouterr().out) == (winner["kind"] != "learned")
    command(*job, main=app.front_main)
    assert " epoch " not in capsys.readouterr().out and json.loads((here / "o/front.json").read_text()) == found


def test_a_budget_that_nothing_meets(here):
    with pytest.raises(SystemExit, match="nothing meets the budget 0.001"):
        command("front.budgets=[0.001]", main=app.front_main)


def test_a_run_that_stops_in_its_second_search_resumes_to_the_same_bits(here):
    job = *SMALL, "multiplier=inverting", "multiplier.bits=[3,2]", "realize.area_um2=1.2", "resume=true"
    command(*job, "output_dir=whole")
    searches = iter([run.circuits_for, mock.Mock(side_effect=OSError("stopped"))])
    with mock.patch.object(run, "circuits_for", lambda *a, **k: next(searches)(*a, **k)), pytest.raises(SystemExit):
        command(*job, "output_dir=parts")
    command(*job, "output_dir=parts")
    assert_same_end(here / "whole", here / "parts")
