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


def test_an_interrupted_run_goes_on_with_its_own_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "run_v1", "run")
    overrides = *small_data(tmp_path), "data.path=small.npz", *RELEASED["run"]["overrides"], "resume=true"
    for _ in range(2):  # the second time from this release's checkpoint
        accuracy = run(configure(*overrides))["accuracy"]
        assert accuracy == pytest.approx(RELEASED["run"]["accuracy"], abs=2)
    assert "resuming retrain after step 8" in (tmp_path / "run/train.log").read_text()
    found, expected = (
        checkpoints.read(p)["model"] for p in (tmp_path / "run/best.pt", FIXTURES / "checkpoint_v1_end.pt")
    )
    assert found.keys() >= expected.keys()
    torch.testing.assert_close(found["classifier.weight"], expected["classifier.weight"], rtol=0, atol=0.02)
