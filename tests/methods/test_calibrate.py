"""Ranges that are chosen by the measured error of each layer's output."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import amnn
from amnn.deploy.replay import checking_export
from amnn.methods.calibration.input_sample import InputSample
from amnn.multipliers import exact, inverting, truncated
from tests.cases import relative_error, small_model


def error_after(plain, x, multiplier, unseen, method="auto", **options):
    model = amnn.convert(copy.deepcopy(plain), multiplier, **options).eval()
    amnn.calibrate(model, x.chunk(2), method=method)
    return relative_error(model(unseen), plain(unseen)), model


@pytest.mark.parametrize(("signed", "negative_reach"), [(False, 1 / 4), (True, 1)])
def test_each_channel_of_a_depthwise_layer_fills_the_range(signed, negative_reach, device):
    sizes = torch.logspace(0, -2.5, 32, device=device)[:, None, None]
    plain = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, groups=32, bias=False)).to(device)
    plain[0].weight.data.fill_(1)  # which every grid holds exactly
    x, unseen = (torch.rand(2, 32, 32, 9, 9, device=device) * sizes).unbind()
    for images in (x, unseen):  # as after a hard swish, the quietest channel lies below zero
        images[:, -1] *= -1
    _, model = error_after(plain, x, exact(8, signed), unseen)

    # Rounding to a step leaves an error of step / sqrt(12) in each input, and a norm would make all channels alike.
    step = (1 + negative_reach) / 255
    errors = ((model(unseen) - plain(unseen)) / sizes).std((0, 2, 3)) / 3  # of nine taps
    assert errors[:-1].max() < 1.4 * step / 12**0.5


@pytest.mark.parametrize("signed", [False, True])
def test_channels_of_very_different_size_are_equalized(signed, device, tmp_path):
    sizes = torch.logspace(0, -2.5, 8, device=device)
    plain = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False)).to(device)
    plain[0].weight.data /= sizes[:, None, None, None]
    x, unseen = (torch.randn(2, 32, 8, 9, 9, device=device) * sizes[:, None, None]).unbind()
    by_rule, _ = error_after(plain, x, exact(8, signed), unseen, "minmax")
    measured, model = error_after(plain, x, exact(8, signed), unseen)
    assert measured < 0.2 * by_rule

    choices = amnn.report(model, x).layers["0"].choices
    assert choices.equalized and not choices.centred  # a shift would reach the padding
    assert "gain for each input channel" in str(amnn.report(model, x))
    (entry,) = json.loads(amnn.export(model, tmp_path, x[:1]).read_text())["layers"]
    assert entry["choices"]["equalized"] and entry["choices"]["hardware_needs"] == list(choices.hardware_needs)
    arrays = np.load(tmp_path / entry["arrays"])
    grid = entry["activation"]
    codes = np.rint(x[:1].cpu().numpy() * arrays["input_gain"][:, None, None] / np.float32(grid["scale"]))
    codes = (codes + grid["zero_point"]).clip(*((-128, 127) if signed else (0, 255)))
    assert np.array_equal(arrays["input_codes"][..., 1:-1, 1:-1], codes)
    with checking_export(model, tmp_path):
        model(unseen)
    assert relative_error(amnn.integerize(model, [x])(unseen), model(unseen)) < 0.1 * measured


@pytest.mark.parametrize("ranges", ["moving", "token"])
def test_channels_with_a_large_mean_are_centred(ranges):
    plain, means = nn.Sequential(nn.Linear(32, 200)), 30 * torch.randn(32)
    x, unseen = (torch.randn(2, 256, 32) + means).unbind()
    quant = amnn.QuantConfig(ranges=ranges)
    by_rule, _ = error_after(plain, x, exact(8, True), unseen, "minmax", quant=quant)
    measured, model = error_after(plain, x, exact(8, True), unseen, quant=quant)
    assert measured < 0.15 * by_rule and amnn.report(model, x).layers["0"].choices.centred
    gradients = [torch.autograd.grad(own(unseen).square().sum(), own[0].weight)[0] for own in (model, plain)]
    assert relative_error(*gradients) < 0.01


def test_a_channel_that_calibration_has_hardly_seen_is_not_amplified():
    plain, x = nn.Sequential(nn.Linear(256, 16)), torch.rand(64, 256) / 50
    x[torch.arange(64), torch.arange(64)] = 1  # each input has one loud channel of its own
    _, model = error_after(plain, x, exact(8), x)
    unseen = x.roll(128, 1)
    assert relative_error(model(unseen), plain(unseen)) < 0.03


def test_narrow_operands_are_clipped_and_wide_ones_keep_their_outliers():
    plain = nn.Sequential(nn.Linear(64, 16))
    nn.init.normal_(plain[0].weight)
    x = torch.randn(4096, 64)
    by_rule, _ = error_after(plain, x, exact(3, True), x, "minmax")
    measured, model = error_after(plain, x, exact(3, True), x)
    choices = amnn.report(model, x).layers["0"].choices
    assert measured < 0.7 * by_rule and choices.activation_range_kept < 0.7 and choices.weight_range_kept < 0.9

    x[::512, 7] = 100
    errors = [error_after(plain, x, exact(8, True), x, method)[0] for method in ("auto", "minmax", "percentile")]
    assert errors[0] <= errors[1] < 0.5 * errors[2]
    scores = amnn.screen(plain, {"m": exact(8, True)}, [x], lambda model: relative_error(model(x), plain(x)))["m"]
    assert max(scores.swapped, scores.adapted) <= errors[1]


def test_the_sample_estimates_sums_over_all_windows():
    layer, x = amnn.AMConv2d(2, 2, 3, padding=1, multiplier=exact()), torch.randn(16, 2, 32, 32).exp()
    calls = []
    with layer.register_product_hook(lambda _, call, __: calls.append(call)):
        for part in x.chunk(4):
            layer(part)
    sample = InputSample(calls[0], per_row=False)
    for call in calls:
        sample.add(call)
    values, counts = sample.windows()
    everything = nn.functional.unfold(x, 3, padding=1)
    assert float(counts.sum()) == pytest.approx(16 * 32 * 32, rel=0.1) and values.max() == x.max()
    for power in (1, 4):
        assert float(counts @ values.flatten(1).pow(power).sum(1)) == pytest.approx(
            float(everything.pow(power).sum()), rel=0.1
        )


def test_a_table_that_needs_the_table_scheme_gets_it_however_it_comes(tmp_path):
    plain, x = small_model().eval(), torch.randn(32, 3, 8, 8)
    own = inverting((4, 3))
    for name in ("m.npz", "m.csv", "m.npy"):
        own.save(tmp_path / name)
    loaded = [amnn.Multiplier.load(path, signed=False) for path in sorted(tmp_path.iterdir())]
    shuffled = amnn.Multiplier(exact(4).table[:, torch.randperm(16)])
    for multiplier in (own, *loaded, amnn.Multiplier(own.table), amnn.LearnedMultiplier(own), shuffled):
        error, model = error_after(plain, x, multiplier, x)
        assert model[0].quant.weight_scheme == "table" and error < 0.2
    model[0].multiplier = exact(4)
    assert model[0].quant.weight_scheme is None
    model[0].multiplier.load_state_dict(shuffled.state_dict())
    assert model[0].quant.weight_scheme == "table"
    assert not any(m.needs_table_scheme for m in (truncated(8, 10), truncated(4, 4), amnn.multipliers.mitchell(4)))


def test_screening_shows_the_multipliers_share_of_a_loss():
    plain, x = small_model().eval(), torch.randn(32, 3, 8, 8)
    candidates = {"exact": exact(4), "rough": truncated(4, 4)}
    scores = amnn.screen(plain, candidates, [x], lambda model: relative_error(model(x), plain(x)))
    rough = scores["rough"]
    assert (rough.exact_swapped, rough.exact_adapted) == (scores["exact"].swapped, scores["exact"].adapted)
    assert rough.float_score < 1e-6 < rough.exact_swapped < rough.swapped
    assert rough.swapped == pytest.approx(error_after(plain, x, truncated(4, 4), x)[0], rel=0.2)
