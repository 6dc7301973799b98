"""The retraining recipe as a library call."""

import copy

import pytest
import torch
from torch import nn

import amnn
from amnn.methods.retraining.descent import rate_factor
from amnn.methods.retraining.recipe import recipe_loss
from amnn.multipliers import exact, truncated
from tests.cases import relative_error, small_model


def task(device="cpu"):
    plain = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 5)).to(device).eval()
    plain[2].weight.data *= 8
    x = torch.randn(512, 8, device=device)
    return plain, amnn.convert(copy.deepcopy(plain), truncated(4, 4)), x


def test_the_loss_and_the_schedule_worked_out_by_hand():
    scores = torch.zeros(1, 2)
    float_scores = 4 * torch.tensor([[0.75, 0.25]]).log()
    divergence = 0.75 * 0.405465 - 0.25 * 0.693147
    assert float(recipe_loss(scores, None, float_scores, 0.9)) == pytest.approx(16 * divergence, rel=1e-4)
    mixed = recipe_loss(scores, torch.tensor([0]), float_scores, 0.9)
    assert float(mixed) == pytest.approx(0.1 * 0.693147 + 0.9 * 16 * divergence, rel=1e-4)
    assert [rate_factor("cosine", step, 100) for step in (0, 50)] == pytest.approx([0.2, 0.5])


@pytest.mark.parametrize("form", ["tensors", "pairs", "mappings", "generator", "forward", "values"])
def test_any_batches_bring_the_model_closer_to_float(form, device):
    plain, model, x = task(device)
    swapped = copy.deepcopy(model)
    amnn.calibrate(swapped, [x])
    parts = x.cpu().chunk(16)
    batches, options = {
        "tensors": (parts, {}),
        "pairs": ([(part, plain(part.to(device)).argmax(1)) for part in parts], {}),
        "mappings": ([{"input": part} for part in parts], {}),
        "generator": (iter(parts), {}),
        "forward": ([("name", part) for part in parts], {"forward": lambda own, batch: own(batch[1])}),
        "values": (parts, {"outputs": "values"}),
    }[form]
    losses = amnn.retrain(model, batches, epochs=4, lr=3e-3, **options)
    assert len(losses) == 4 and losses[-1] < 0.9 * losses[0] and not model.training
    errors = [relative_error(own(x).log_softmax(1), plain(x).log_softmax(1)) for own in (model, swapped)]
    assert errors[0] < 0.6 * errors[1]
    assert (model[0].quant.weight_scheme, model[0].quant.ranges) == ("table", "learned")


@pytest.mark.parametrize("width", [1, 3])
def test_a_regression_keeps_its_values_and_not_just_their_differences(width):
    plain, x = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, width)).eval(), torch.randn(512, 8)
    plain[2].weight.data *= 8
    model = amnn.convert(copy.deepcopy(plain), truncated(4, 4))
    losses = amnn.retrain(model, [(part, plain(part).detach()) for part in x.chunk(16)], epochs=6, lr=3e-3)
    assert relative_error(model(x), plain(x)) ** 2 == pytest.approx(losses[-1], rel=0.3) and losses[-1] < losses[0]


def test_a_table_is_learned_and_a_named_scheme_stays():
    plain, _, x = task()
    table = amnn.LearnedMultiplier(truncated(4, 4))
    model = amnn.convert(plain, table, quant=amnn.QuantConfig(scheme="uniform"))
    amnn.retrain(model, x.chunk(16), epochs=3, table_lr=0.3)
    assert model[0].quant.ranges == "moving" and not torch.equal(table.table, truncated(4, 4).table)


def test_a_model_that_no_graph_can_hold(device):
    plain, model, x = task(device)
    model.register_forward_pre_hook(lambda _, inputs: None if inputs[0].sum().item() < 1e9 else inputs)
    losses = amnn.retrain(model, x.chunk(16), epochs=3, lr=3e-3, teacher=plain)
    assert losses[-1] < 0.9 * losses[0]


def test_retraining_that_harms_is_undone():
    plain, x = small_model().eval(), torch.randn(32, 3, 8, 8)
    model = amnn.convert(copy.deepcopy(plain), exact(8))
    with pytest.warns(UserWarning, match="only harmed"):
        amnn.retrain(model, x.chunk(4), epochs=1, lr=0.3)
    assert torch.equal(model[0].weight, plain[0].weight) and relative_error(model(x), plain(x)) < 0.05


def test_bad_input_is_refused_and_changes_nothing():
    plain, model, x = task()
    before = copy.deepcopy(model.state_dict())
    for batches, options, message in [
        ([], {}, "no data"),
        ([x], {"epochs": 0}, "epochs"),
        ([x], {"lr": -1}, "lr must not be negative"),
        ([x], {"distillation": 0}, "class numbers"),
        ([(x, torch.zeros(3, dtype=torch.long))], {}, "do not fit"),
        ([x], {"forward": lambda own, batch: own(batch)[:, :1], "outputs": "scores"}, "outputs='values'"),
    ]:
        with pytest.raises(ValueError, match=message):
            amnn.retrain(model, batches, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    amnn.retrain(model, x.chunk(16), epochs=2, lr=3e-3)
    with pytest.raises(ValueError, match="teacher="):
        amnn.retrain(model, [x])
    assert amnn.retrain(model, x.chunk(16), epochs=2, lr=1e-3, teacher=plain)[-1] > 0
