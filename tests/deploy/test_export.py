import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from torch.nn.utils import prune

import amnn
from amnn.deploy.replay import checking_export
from amnn.multipliers import exact, truncated
from tests.cases import random_multiplier, small_model
from tests.replay import check_sums, layers, replay


@pytest.mark.parametrize("scheme", ["affine", "symmetric", "offset"])
@pytest.mark.parametrize("granularity", ["tensor", "channel", "kernel"])
@pytest.mark.parametrize("skip_zeros", [False, True])
def test_numpy_replays_every_layer(tmp_path, device, scheme, granularity, skip_zeros):
    quant = amnn.QuantConfig(scheme=scheme, granularity=granularity, skip_zeros=skip_zeros)
    lut = amnn.LearnedMultiplier(random_multiplier((5, 4), (False, True), 9))
    model = amnn.convert(small_model().to(device), lut, overrides={"6": truncated(signed=True)}, quant=quant)
    x, outputs = torch.randn(2, 3, 7, 8), {}
    amnn.calibrate(model, [x])
    for name in ("0", "3.0", "6"):
        model.get_submodule(name).register_forward_hook(lambda _, __, out, name=name: outputs.update({name: out.cpu()}))
    amnn.export(model, tmp_path, x)
    assert check_sums(tmp_path) == 3 and model.training
    with checking_export(model.eval(), tmp_path), torch.no_grad():
        model(x.to(device))
    for entry, arrays, stored in layers(tmp_path):
        expected = outputs[entry["name"]].numpy().flatten()
        np.testing.assert_allclose(
            replay(entry, arrays, stored)[1].flatten(), expected, atol=2e-5 * abs(expected).max()
        )


@pytest.mark.parametrize("granularity", ["channel", "kernel"])
@pytest.mark.parametrize("skip_zeros", [False, True])
def test_the_check_follows_strides_dilations_and_groups(tmp_path, granularity, skip_zeros):
    quant = amnn.QuantConfig(scheme="offset", granularity=granularity, skip_zeros=skip_zeros)
    conv = torch.nn.Conv2d(6, 9, (2, 3), stride=(3, 2), padding=(1, 2), dilation=(2, 3), groups=3)
    model = amnn.convert(torch.nn.Sequential(conv), random_multiplier((8, 4), (True, False), 12), quant=quant).eval()
    amnn.calibrate(model, [x := torch.randn(2, 6, 11, 12)])
    amnn.export(model, tmp_path)
    with checking_export(model, tmp_path):
        model(x)
        model[0].bias.data[-1] += 1
        with pytest.raises(ValueError, match="differ"):
            model(x)


@pytest.mark.parametrize("array", ["weight_codes", "weight_scale", "weight_offset", "bias"])
def test_one_wrong_value_in_the_export_is_found(tmp_path, array):
    model, x = amnn.convert(small_model(), exact(4)).eval(), torch.randn(2, 3, 8, 8)
    amnn.calibrate(model, [x])
    amnn.export(model, tmp_path)
    arrays = dict(np.load(tmp_path / "layers/001.npz"))
    arrays[array].flat[0] = arrays[array].flat[0] + 1 if arrays[array].flat[0] < 1 else 0
    np.savez(tmp_path / "layers/001.npz", **arrays)
    with pytest.raises(ValueError, match="'3.0': the export in .* differ"), checking_export(model, tmp_path):
        model(x)


def test_stored_version_replays():
    assert check_sums(Path(__file__).parents[1] / "fixtures" / "export_v1") == 3


@pytest.mark.parametrize(("signed", "bits"), [(False, 10), (True, 9)])
def test_accumulator_bits(tmp_path, signed, bits):
    linear = amnn.AMLinear(4, 1, multiplier=exact(4, signed))
    linear.weight.data.fill_(1)  # sums reach 4 * 15 * 15, or 4 * -8 * 7
    linear(torch.ones(4))
    assert json.loads(amnn.export(linear, tmp_path).read_text())["layers"][0]["accumulator_bits"] == bits


def test_each_distinct_table_once_and_a_new_export_replaces_the_old(tmp_path):
    model = amnn.convert(small_model(), exact(4), overrides={"6": exact(3)}, share=False)
    model(torch.randn(2, 3, 8, 8))
    (tmp_path / "notes.txt").write_text("mine")
    amnn.export(model, tmp_path)
    assert [amnn.Multiplier.load(path).bits for path in sorted(tmp_path.glob("*.npz"))] == [(4, 4), (3, 3)]
    manifest = amnn.export(amnn.convert(model, exact(5)), tmp_path).read_text()
    assert {path.name for path in tmp_path.iterdir()} == {
        "layers",
        "manifest.json",
        "norms",
        "notes.txt",
        "table_0.npz",
    }
    with pytest.raises(ValueError, match="'0'.*calibrate"):
        amnn.export(amnn.convert(small_model(), exact()), tmp_path)
    assert (tmp_path / "manifest.json").read_text() == manifest
    assert amnn.Multiplier.load(tmp_path / "table_0.npz").bits == (5, 5)


def test_a_foreign_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(ValueError, match="not from an amnn export"):
        amnn.export(amnn.convert(small_model(), exact()), tmp_path)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("hook", [lambda m: prune.l1_unstructured(m, "weight", 0.5), torch.nn.utils.weight_norm])
def test_weights_that_a_hook_computes_are_exported_as_trained(hook, tmp_path):
    model, x = torch.nn.Sequential(hook(torch.nn.Linear(8, 4))), torch.randn(5, 8)
    amnn.calibrate(amnn.convert(model, amnn.multipliers.exact()), x)
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    amnn.export(model, tmp_path / "without")
    amnn.export(model, tmp_path / "with", x)
    codes = [np.load(tmp_path / name / "layers/000.npz")["weight_codes"] for name in ("without", "with")]
    assert np.array_equal(*codes)


def test_the_check_fails_on_nan(tmp_path):
    model, x = amnn.convert(small_model(), exact(4)).eval(), torch.randn(2, 3, 8, 8)
    amnn.calibrate(model, [x])
    amnn.export(model, tmp_path)
    arrays = dict(np.load(tmp_path / "layers/002.npz"))
    arrays["bias"][0] = np.nan
    np.savez(tmp_path / "layers/002.npz", **arrays)
    with pytest.raises(ValueError, match="differ by up to nan"), checking_export(model, tmp_path):
        model(x)


def test_frozen_norms_are_written_and_other_tensors_named(tmp_path):
    class Gained(torch.nn.Linear):
        def __init__(self):
            super().__init__(6, 2)
            self.gain = torch.nn.Parameter(torch.ones(2))
            self.register_buffer("offset", torch.ones(2))

    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torchvision.ops.FrozenBatchNorm2d(4), Gained()).eval()
    model[1].running_mean.fill_(3.25)
    amnn.calibrate(amnn.convert(model, exact(4)), [torch.randn(2, 3, 8, 8)])
    with pytest.warns(UserWarning, match="leaves out these parameters: 2.gain, 2.offset$"):
        amnn.export(model, tmp_path)
    assert np.load(tmp_path / "norms/000.npz")["running_mean"].tolist() == [3.25] * 4
