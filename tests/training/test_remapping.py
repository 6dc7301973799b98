import copy

import pytest
import torch
from torch import nn

import amnn
from amnn.multipliers import exact, truncated
from amnn.nn.remapping import best_indices, remapped_weights
from amnn.training import checkpoints
from amnn.training.loop import Trainer
from tests.training.runs import assert_same_end, quick_run

FIXED = "retrain.learn=weights", "multiplier.bits=8", "multiplier.columns=8", "retrain.remap=grid"


@pytest.mark.parametrize("signed", [False, True, (False, True)])
def test_a_spoiled_column_is_avoided_and_no_other(signed):
    table = exact(5, signed).table
    assert best_indices(amnn.Multiplier(table, signed=signed)).tolist() == list(range(32))
    table[1::2, 20] += 90
    best = best_indices(amnn.Multiplier(table, signed=signed))
    assert (best != torch.arange(32)).nonzero().tolist() == [[20]] and best[20] in (19, 21)


@pytest.mark.parametrize("granularity", ["tensor", "channel", "kernel"])
@pytest.mark.parametrize(("signed", "scheme"), [(False, "affine"), (False, "offset"), (True, "symmetric")])
def test_remapped_weights_stay_in_an_ordinary_model(device, granularity, signed, scheme):
    plain = nn.Sequential(nn.Conv2d(8, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(96, 5))
    plain, x = plain.to(device, memory_format=torch.channels_last), torch.randn(4, 8, 6, 6, device=device).relu()
    options = {"multiplier": truncated(8, 8, signed), "quant": amnn.QuantConfig(scheme=scheme, granularity=granularity)}
    model = amnn.convert(copy.deepcopy(plain), **options)
    amnn.calibrate(model, [x])
    before = model.eval()(x)
    with remapped_weights(model):
        inside = model(x)
        inside.square().sum().backward()
        assert torch.equal(model[0].weight, plain[0].weight) and model[0].weight.grad.any()
    fresh = amnn.convert(copy.deepcopy(plain), **options).eval()
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(x), inside) and not torch.equal(inside, before)


def test_only_the_chosen_codes_and_the_extremes_are_left():
    layer = amnn.AMLinear(600, 4, multiplier=truncated(8, 8))
    layer(x := torch.rand(2, 600))
    with remapped_weights(layer):
        pass
    used = amnn.report(layer, x, pairs=True).layers[""].pairs.sum(0).nonzero().flatten()
    chosen = {*best_indices(layer.multiplier).tolist()}
    assert len(chosen) < 128 and len(used) > 50 and {*used.tolist()} <= chosen | {0, 254, 255}


def test_tied_and_folded_weights_are_left_alone():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3))
    model[3].weight = model[2].weight
    before = copy.deepcopy(amnn.convert(model, truncated(8, 8), fold_bn=True).state_dict())
    with remapped_weights(model):
        pass
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def interrupted_run(folder, monkeypatch, *overrides):
    """Stops after the first epoch of retraining."""
    checkpoint = Trainer._checkpoint

    def stopping(trainer, model, optimizers, progress):
        checkpoint(trainer, model, optimizers, progress)
        if progress.phase == "retrain" and progress.step:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_checkpoint", stopping)
        quick_run(folder, *overrides)


def test_a_remapping_run_resumes_to_the_same_bits(tmp_path, monkeypatch):
    overrides = *FIXED, "retrain.epochs=2"
    accuracy = quick_run(tmp_path, *overrides, name="whole")["accuracy"]
    interrupted_run(tmp_path, monkeypatch, *overrides)
    assert quick_run(tmp_path, *overrides, "resume=true")["accuracy"] == accuracy
    assert_same_end(tmp_path / "whole", tmp_path / "run")
    latent, final = (checkpoints.read(tmp_path / "run" / name)["model"] for name in ("last.pt", "best.pt"))
    assert len(final["classifier.weight"][0].unique()) < 0.8 * len(latent["classifier.weight"][0].unique())


def test_a_checkpoint_from_before_remapping_resumes_without_it(tmp_path, monkeypatch):
    overrides = *FIXED, "retrain.epochs=2"
    quick_run(tmp_path, *overrides, "retrain.remap=false", name="whole")
    interrupted_run(tmp_path, monkeypatch, *overrides, "retrain.remap=false")
    saved = checkpoints.read(tmp_path / "run/last.pt")
    del saved["config"]["retrain"]["remap"]
    checkpoints.save(tmp_path / "run/last.pt", saved)
    quick_run(tmp_path, *overrides, "retrain.remap=true", "resume=true")
    assert_same_end(tmp_path / "whole", tmp_path / "run")


def test_remapping_compiles(device):
    torch._dynamo.reset()
    layer, x = amnn.AMConv2d(4, 4, 3, multiplier=truncated(8, 8), device=device), torch.rand(2, 4, 5, 5, device=device)
    layer(x)
    with remapped_weights(layer.eval()):
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
