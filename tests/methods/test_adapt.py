"""Adaptation, screening and assignment, without a gradient step."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import amnn
from amnn.cli.plots import Point, chart, pareto_front
from amnn.deploy.replay import checking_export
from amnn.methods.assign import cheapest_damage
from amnn.multipliers import exact, truncated
from tests.cases import relative_error, small_model


def models(device="cpu", **options):
    plain, x = small_model().to(device).eval(), torch.randn(32, 3, 8, 8, device=device)
    model = amnn.convert(copy.deepcopy(plain), truncated(7, 8), **options)
    amnn.calibrate(model, [x])
    return plain, model, x


@pytest.mark.parametrize("granularity", ["tensor", "channel"])
@pytest.mark.parametrize("fold_bn", [False, True])
def test_outputs_get_the_float_statistics_and_the_correction_is_state(tmp_path, device, granularity, fold_bn):
    options = {"quant": amnn.QuantConfig(granularity=granularity), "fold_bn": fold_bn}
    plain, model, x = models(device, **options)
    before, weights = relative_error(model(x), plain(x)), copy.deepcopy(list(model.parameters()))
    amnn.adapt(model, [(x, None)])
    assert relative_error(model(x), plain(x)) < 0.25 * before and all(map(torch.equal, weights, model.parameters()))
    found, expected = (torch.std_mean(own[3][0](own[:3](x)), (0, 2, 3)) for own in (model, plain))  # it has no bias
    has_gains = granularity == "channel" and (model[3][0].correction.gain != 1).any()  # they stay only if they help
    compared = slice(0 if has_gains else 1, None)
    torch.testing.assert_close(found[compared], expected[compared], rtol=0.02, atol=2e-3)
    with amnn.bypassed(model):
        torch.testing.assert_close(model(x), plain(x))

    fresh = amnn.convert(small_model().to(device), truncated(7, 8), **options).eval()
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(x), model(x))
    amnn.export(fresh, tmp_path)
    with checking_export(model, tmp_path):
        model(x).sum().backward()
    fresh.load_state_dict(plain.state_dict())
    model[0].multiplier = exact(7)
    assert fresh[0].correction is model[0].correction is None and model[6].correction is not None


def test_the_first_layer_does_not_depend_on_how_batches_are_cut():
    _, model, x = models()
    amnn.adapt(model, x)
    whole = model[0].correction.state_dict()
    amnn.adapt(model, iter([x[:3], x[:0], x[3:]]))
    torch.testing.assert_close(model[0].correction.state_dict(), whole, rtol=1e-4, atol=1e-4)


def test_a_residual_and_attention_projections():
    conv, x = amnn.AMConv2d(4, 4, 1, multiplier=truncated(7, 8)), torch.randn(8, 4, 5, 5)
    block = nn.Sequential(conv).eval()
    conv.register_forward_pre_hook(lambda _, inputs, __: (inputs, {"residual": 9 * inputs[0]}), with_kwargs=True)
    layer = amnn.convert(nn.TransformerEncoderLayer(8, 2, 16).eval(), truncated(8, 8), kinds=["linear", "attention"])
    for model, inputs in ((block, x), (layer, torch.randn(6, 4, 8))):
        amnn.calibrate(model, [inputs])
        with amnn.bypassed(model):
            expected = model(inputs)
        before = relative_error(model(inputs), expected)
        amnn.adapt(model, [inputs])
        assert relative_error(model(inputs), expected) < 0.6 * before


def test_an_error_names_the_cause_and_changes_nothing():
    _, model, x = models()
    amnn.adapt(model, [x])
    expected = model(x)
    for batches, message in [([], "no data"), ([x[:0]], "no data"), ([x, x / 0], "NaN or infinite")]:
        with pytest.raises(ValueError, match=message):
            amnn.adapt(model, batches)
    assert torch.equal(model(x), expected)
    with pytest.raises(ValueError, match="'0'.*call amnn.calibrate"):
        amnn.adapt(amnn.convert(small_model(), exact()), [x])


def test_screening_and_assignment_on_a_float_model(device):
    plain, _, _ = models(device)
    x = torch.randn(64, 3, 8, 8, device=device)
    expected = plain(x)
    found = {
        "exact": exact(),
        "rough": truncated(8, 10),
        "coarse": exact(2),
        "zero": amnn.Multiplier(torch.zeros(4, 4)),
    }

    def error(model):
        return relative_error(model(x), expected)

    with pytest.warns(UserWarning, match="zero cannot be adapted.*no usable column"):
        scores = amnn.screen(plain, found, iter([x]), error, keep="6")
        assignment = amnn.assign(plain, found, [x], error, {"exact": 8, "rough": 3, "coarse": 1, "zero": 0}, 5)
    assert scores["exact"].swapped < 0.02 and scores["rough"].adapted < 0.2 * scores["rough"].swapped
    assert scores["zero"].adapted is None and type(plain[0]) is nn.Conv2d
    assert 1 <= assignment.cost <= 5 and assignment.layers["6"] == "exact" and error(assignment.model) < 0.1
    assert assignment.damage["6"]["exact"] < assignment.damage["6"]["coarse"] < assignment.damage["6"]["zero"]
    assert assignment.best_uniform[:2] == ("rough", pytest.approx(3))
    assert assignment.loss == error(assignment.model) < assignment.best_uniform.loss
    with pytest.raises(ValueError, match="below the cheapest"):
        amnn.assign(plain, {"exact": exact()}, [x], error, {"exact": 8}, 5)
    with pytest.raises(ValueError, match="measured on 10 inputs or tokens.*at least 64"):
        amnn.assign(plain, {"exact": exact()}, [x], lambda model: model(x[:10]).sum(), {"exact": 8}, 9)


def test_one_multiplier_for_all_layers_wins_where_damages_do_not_add_up():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(64, 8)

    def loss(trial):
        """Each narrow layer harms, and so does any mixture."""
        narrow = sum(layer.multiplier.bits == (3, 3) for layer in trial)
        return [0, 5, 2][narrow]

    assignment = amnn.assign(model, {"wide": exact(), "narrow": exact(3)}, [x], loss, {"wide": 3, "narrow": 1}, 2)
    assert assignment.layers == {"0": "narrow", "1": "narrow"} and (assignment.cost, assignment.loss) == (1, 2)


def test_screening_and_assignment_cost_the_units_energy_on_real_operands():
    pytest.importorskip("pyosys")
    model, x = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)), torch.randn(64, 16)
    wanted, unit = model(x).detach(), amnn.Unit(lanes=4)
    candidates = {"wide": exact(4), "narrow": exact(2)}

    def loss(trial):
        return relative_error(trial(x), wanted)

    wide, narrow = amnn.screen(model, candidates, [x], loss, costs={"unit": unit}).values()
    assert narrow.unit_energy_fj < wide.unit_energy_fj and narrow.unit_area_um2 < wide.unit_area_um2
    budget = 0.3 * narrow.unit_energy_fj + 0.7 * wide.unit_energy_fj
    assignment = amnn.assign(model, candidates, [x], loss, budget=budget, unit=unit)
    assert set(assignment.layers.values()) == {"wide", "narrow"} and assignment.cost <= budget
    assert assignment.best_uniform.cost == pytest.approx(narrow.unit_energy_fj)
    report = amnn.report(assignment.model, x, costs={"baseline": exact(2)}, unit=unit)
    assert assignment.cost == pytest.approx(report.energy_fj / report.approximate_products)


def test_the_choice_spares_the_sensitive_layer():
    damage, costs, shares = np.array([[0, 5.0, 9], [0, 0.1, 0.2]]), np.array([1, 0.5, 0.1]), np.array([0.5, 0.5])
    found = [cheapest_damage(damage, costs, shares, budget).tolist() for budget in (1, 0.75, 0.6, 0.1)]
    assert found == [[0, 0], [0, 1], [0, 2], [2, 2]]


def test_labels_of_crowded_points_do_not_collide():
    points = [Point(f"mul8u_{n:04X}", x, 91 - 80 * (1 - x) ** 12) for n, x in enumerate(torch.rand(53).tolist())]
    boxes = [text.get_window_extent() for text in chart({"": points}, 91.7, True).texts]
    assert len(boxes) == 53 and all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert pareto_front([Point("", 1, 1), Point("", 2, 0), Point("", 3, 2)]) == [Point("", 1, 1), Point("", 3, 2)]


@pytest.mark.parametrize(
    "options",
    [{"scheme": (None, "table"), "ranges": "learned"}, {"granularity": "tensor"}, {"granularity": "kernel"}],
    ids=["table scheme", "tensor", "kernel"],
)
def test_compensation_cancels_the_weights_errors_and_is_state(options, tmp_path, device):
    def converted():
        return amnn.convert(copy.deepcopy(plain), exact((8, 3)), quant=amnn.QuantConfig(**options)).eval()

    plain = nn.Sequential(nn.Conv2d(32, 12, 3, 2, 1, groups=2, padding_mode="replicate")).to(device)
    x, unseen = nn.functional.interpolate(torch.rand(128, 32, 2, 2, device=device), 12, mode="bilinear").chunk(2)
    model, fresh, errors = converted(), converted(), []
    amnn.calibrate(model, x)
    for compensate in (False, True):
        amnn.adapt(model, iter(x.chunk(2)), compensate=compensate)
        errors.append(relative_error(model(unseen), plain(unseen)))
        fresh.load_state_dict(model.state_dict())
        assert torch.equal(fresh(x), model(x)) and torch.equal(model[0].weight, plain[0].weight)
    assert errors[1] < 0.6 * errors[0]
    with checking_export(model, amnn.export(model, tmp_path).parent):
        before = model(x)
    with pytest.raises(ValueError, match="NaN or infinite"):
        amnn.adapt(model, [x / 0], compensate=True)
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("seed", range(6))
def test_a_model_never_ends_further_from_float(seed):
    torch.manual_seed(seed)
    plain, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 5, 16)
    model = amnn.convert(copy.deepcopy(plain), exact(2 + seed, True))
    amnn.calibrate(model, [x])
    errors = [relative_error(model(x), plain(x))]
    for compensate in (False, True, False):
        amnn.adapt(model, [x], compensate=compensate)
        errors.append(relative_error(model(x), plain(x)))
    assert errors == sorted(errors, reverse=True)


def test_retrained_layers_are_left_alone_until_they_get_another_multiplier():
    plain, model, x = models()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(3):
        (model(x) - plain(x)).square().sum().backward()
        optimizer.step()
    again = amnn.convert(small_model(), truncated(7, 8)).eval()
    again.load_state_dict(model.state_dict())
    amnn.calibrate(again, [x])
    with pytest.warns(UserWarning, match="leaves 3 layers as they are"):
        amnn.adapt(again, [x])
    assert again[0].correction is None
    amnn.calibrate(amnn.convert(again, truncated(7, 9)), [x])
    amnn.adapt(again, [x])
    assert again[0].correction is not None


def test_a_correction_goes_when_another_table_is_loaded():
    _, model, x = models()
    amnn.adapt(model, [x])
    model = copy.deepcopy(model)
    model[0].multiplier.load_state_dict(truncated(7, 8).state_dict())
    assert model[6].correction is not None
    model[0].multiplier.load_state_dict(exact(7).state_dict())
    assert model[0].correction is model[6].correction is None


def test_compensation_refuses_a_layer_that_memory_cannot_hold():
    layer, x = amnn.AMLinear(2_000_000, 1, multiplier=exact()).eval(), torch.rand(2, 2_000_000)
    amnn.calibrate(layer, [x], method="minmax")
    with pytest.raises(ValueError, match="GiB.*2000000 taps"):
        amnn.adapt(layer, [x], compensate=True)
