import pytest
import torch

import amnn
from amnn.multipliers import exact, truncated
from tests.cases import relative_error, small_model


def test_converts_in_place_and_keeps_parameters(device):
    model, x = small_model().to(device).eval(), torch.randn(4, 3, 8, 8, device=device)
    parameters, expected, calls = list(model.parameters()), model(x), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    assert amnn.convert(model, exact()) is model
    assert type(model[0]) is type(model[3][0]) is amnn.AMConv2d and type(model[6]) is amnn.AMLinear
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert not any(module.training for module in model.modules() if not isinstance(module, amnn.Multiplier))
    amnn.calibrate(model, [x])
    assert 0 < relative_error(model(x), expected) < 0.01 and len(calls) == 2


def test_skip_wins_then_the_first_override():
    a, b, c = exact(), truncated(), exact(4)
    model = amnn.convert(small_model(), a, skip=["0"], overrides={"3.*": b, "[03]*": c})
    assert type(model[0]) is torch.nn.Conv2d and model[3][0].multiplier is b and model[6].multiplier is a
    assert type(amnn.convert(small_model(), a, kinds=["conv"])[6]) is torch.nn.Linear
    assert amnn.convert(model, c)[6].multiplier is c


def test_sharing():
    lut = amnn.LearnedMultiplier(exact(4))
    for share, tables in ((True, 1), (False, 3)):
        model = amnn.convert(small_model(), lut, share=share)
        assert sum(name.endswith("entries") for name, _ in model.named_parameters()) == tables
        assert (model[0].multiplier is lut) == share


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["0", "conv9"]}, "skip pattern 'conv9' matches no layer"),
        ({"skip": ["3"]}, "add '.*'"),
        ({"overrides": {"nope*": exact()}}, "overrides pattern 'nope"),
        ({"kinds": ["pool"]}, "kinds"),
        ({"overrides": {"6": exact()}, "quant": amnn.QuantConfig(scheme="symmetric")}, "unsigned"),
    ],
)
def test_an_error_leaves_the_model_unchanged(options, message):
    model = small_model()
    before = repr(model)
    with pytest.raises(ValueError, match=message):
        amnn.convert(model, exact(signed=True), **options)
    assert repr(model) == before


def test_param_groups():
    wide, narrow = amnn.LearnedMultiplier(exact()), amnn.LearnedMultiplier(exact(4))
    model = amnn.convert(small_model(), wide, overrides={"6": narrow})
    model[0].bias.requires_grad_(False)
    weights, *tables = torch.optim.AdamW(amnn.param_groups(model, lr=1e-3), weight_decay=0.1).param_groups
    assert (len(weights["params"]), weights["lr"], weights["weight_decay"]) == (6, 1e-3, 0.1)
    assert [(group["lr"], group["weight_decay"]) for group in tables] == [(6.5536, 0), (0.0256, 0)]
    assert [group["lr"] for group in amnn.param_groups(model, 1e-3, table_lr=2)] == [1e-3, 2]
