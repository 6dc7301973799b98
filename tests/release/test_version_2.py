"""Files of the formats' second version, as the fixtures hold them."""

import json
import shutil

import pytest
import torch

import amnn
from amnn.deploy.replay import checking_export
from amnn.training.folders import checkpoints
from amnn.training.run import run
from amnn.training.studies import sweeps
from tests.release import earlier_models
from tests.training.runs import ROOT, configure, small_data

FIXTURES = ROOT / "tests/fixtures"


def test_a_pickled_model_and_its_export():
    model, x, expected = torch.load(FIXTURES / "pickled_v2.pt", weights_only=False)
    with checking_export(model, FIXTURES / "export_v2/layers_alone"):
        torch.testing.assert_close(model(x), expected)
    model.load_state_dict(model.state_dict())
    (model.train()(x).square().sum() + amnn.penalty(model)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_an_interrupted_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "run_v2", "run")
    job = json.loads((tmp_path / "run/job.json").read_text())["overrides"]
    stored = json.loads((tmp_path / "run/metrics.json").read_text())["accuracy"]
    assert sweeps.summarize(tmp_path)[0]["trained_mean"] == stored["trained"]
    assert checkpoints.read(tmp_path / "run/last.pt")["step"] == 8
    assert run(configure(*small_data(tmp_path), *job, "resume=true"))["accuracy"] == pytest.approx(stored, abs=2)
    assert "resuming retrain after step 8" in (tmp_path / "run/train.log").read_text()


@pytest.mark.parametrize("name", earlier_models.cases())
def test_a_state_gives_its_outputs_under_the_program_that_saved_it(name, tmp_path):
    make, options, x = earlier_models.cases()[name]
    stored = torch.load(FIXTURES / "states_v2.pt", weights_only=True)[name]
    model = amnn.convert(make().eval(), **options())
    model.load_state_dict(stored["state"])
    torch.testing.assert_close(model(x), stored["output"])
    amnn.save(model, tmp_path / "m.safetensors")
    assert torch.equal(amnn.load(make().eval(), tmp_path / "m.safetensors")(x), model(x))


def test_a_state_with_token_ranges_is_not_taken_for_one_with_moving_ranges():
    make, options, _ = earlier_models.cases()["token ranges"]
    model = amnn.convert(make(), **{**options(), "quant": amnn.QuantConfig(ranges="moving")})
    with pytest.raises(RuntimeError, match="ranges='token'"):
        model.load_state_dict(torch.load(FIXTURES / "states_v2.pt", weights_only=True)["token ranges"]["state"])
