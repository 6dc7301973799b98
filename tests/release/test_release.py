"""What commit 253ba8c released keeps working. The fixtures were written by that commit."""

import json
import shutil

import pytest
import torch

import amnn
from amnn.training.folders import checkpoints
from amnn.training.run import run
from tests.release import results
from tests.training.runs import ROOT, configure, small_data

FIXTURES = ROOT / "tests/fixtures"
RELEASED = json.loads((FIXTURES / "release_v1.json").read_text())


def test_outputs_have_the_same_bits_and_gradients_agree(backend_device):
    for name, (digest, gradients) in results.results(backend_device).items():
        assert digest == RELEASED["results"][name][0], name
        for found, released in zip(gradients, RELEASED["results"][name][1], strict=True):
            assert found == pytest.approx(released, abs=2e-4 * released[0]), name


@pytest.mark.parametrize("name", ["convolutions", "fused and folded", "attention"])
def test_a_pickled_model_opens_trains_and_exports(tmp_path, name):
    model, x, expected = torch.load(FIXTURES / "pickled_v1.pt", weights_only=False)[name]
    torch.testing.assert_close(model(x), expected)
    amnn.export(model, tmp_path, x)
    model.load_state_dict(model.state_dict())
    model.train()(x).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.fixture
def resuming(tmp_path, monkeypatch):
    """The overrides that resume a copy of the released run, which was moving its weights on a uniform grid."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "run_v1", "run")
    return *small_data(tmp_path), "data.path=small.npz", *RELEASED["run"]["overrides"], "resume=true"


def test_an_interrupted_run_goes_on_from_its_state(tmp_path, resuming):
    released = RELEASED["run"]["accuracy"]
    for _ in range(2):  # the second time from this release's checkpoint
        accuracy = run(configure(*resuming))["accuracy"]
        assert (accuracy["float"], accuracy["swapped"]) == (released["float"], released["swapped"])
        assert accuracy["trained"] > released["trained"] - 2
    log = (tmp_path / "run/train.log").read_text()
    assert "resuming retrain after step 8" in log and "table scheme" not in log and "learned ranges" not in log
    found = checkpoints.read(tmp_path / "run/best.pt")["model"]
    expected = checkpoints.read(FIXTURES / "checkpoint_v1_end.pt")["model"]
    assert found.keys() >= expected.keys()
    torch.testing.assert_close(found["classifier.bias"], expected["classifier.bias"], rtol=0, atol=0.02)


def test_a_finished_run_keeps_its_moved_weights(tmp_path, resuming):
    last = checkpoints.read(tmp_path / "run/last.pt")
    torch.save({**last, "step": 16}, tmp_path / "run/last.pt")
    shutil.copyfile(FIXTURES / "checkpoint_v1_end.pt", tmp_path / "run/best.pt")
    for _ in range(2):
        assert run(configure(*resuming))["accuracy"] == pytest.approx(RELEASED["run"]["accuracy"])
    found = checkpoints.read(tmp_path / "run/best.pt")["model"]
    expected = checkpoints.read(FIXTURES / "checkpoint_v1_end.pt")["model"]
    assert torch.equal(found["classifier.weight"], expected["classifier.weight"])
