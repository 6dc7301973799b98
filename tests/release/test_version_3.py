"""Files of the newest version of each format, as the fixtures hold them."""

import json
import shutil

import pytest
import torch

import amnn
from amnn.deploy.replay import checking_export
from amnn.training.results import METRICS_VERSION
from amnn.training.run import run
from amnn.training.studies.sweeps import record_job, summarize
from tests import replay
from tests.release import present_models
from tests.training.runs import ROOT, configure, small_data

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def stored():
    return torch.load(FIXTURES / "pickled_v3.pt", weights_only=False)


def test_a_pickled_model_and_its_export(stored):
    assert stored["pickled"][0].equalizer is not None
    with checking_export(stored["pickled"], FIXTURES / "export_v3"):
        torch.testing.assert_close(stored["pickled"](stored["input"]), stored["output"])
    assert replay.check_sums(FIXTURES / "export_v3") == 3


def test_a_state_and_a_saved_model(stored):
    by_hand = present_models.converted(present_models.float_model())
    by_hand.load_state_dict(torch.load(FIXTURES / "state_v3.pt", weights_only=True))
    by_file = amnn.load(present_models.float_model(), FIXTURES / "model_v1.safetensors")
    for model in (by_hand, by_file):
        torch.testing.assert_close(model(stored["input"]), stored["output"])


def test_an_integer_model(stored):
    integer = torch.load(FIXTURES / "integer_v2.pt", weights_only=False)
    assert torch.equal(integer["pickled"](stored["input"]), integer["output"])
    rebuilt = amnn.integerize(stored["pickled"], [1.1 * stored["input"]])
    rebuilt.load_state_dict(integer["state"])
    assert torch.equal(rebuilt(stored["input"]), integer["output"])


def test_an_interrupted_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "run_v3", "run")
    job = json.loads((tmp_path / "run/expected.json").read_text())
    accuracy = run(configure(*small_data(tmp_path), *job["overrides"], "resume=true"))["accuracy"]
    assert accuracy == pytest.approx(job["accuracy"], abs=2)
    assert "resuming retrain after step 8" in (tmp_path / "run/train.log").read_text()


def test_a_sweep_sums_up_stored_metrics(tmp_path):
    (tmp_path / "0").mkdir()
    record_job(tmp_path / "0", ["seed=0"], None)
    shutil.copyfile(FIXTURES / "metrics_v2.json", tmp_path / "0/metrics.json")
    stored = json.loads((FIXTURES / "metrics_v2.json").read_text())
    (row,) = summarize(tmp_path)
    assert stored["version"] == METRICS_VERSION
    assert (row["trained_mean"], row["baseline_cost"]) == (stored["accuracy"]["trained"], stored["baseline_cost"])
