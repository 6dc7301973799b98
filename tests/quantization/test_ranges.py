import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import amnn
from amnn import AMConv2d, AMLinear, QuantConfig
from amnn.multipliers import exact
from tests.cases import small_model


def bounds(layer):
    return layer.activation_range.bounds.tolist()


def test_range_moves_in_training_and_stands_still_in_eval(backend_device):
    linear = AMLinear(2, 2, multiplier=exact(), quant=QuantConfig(momentum=0.25), device=backend_device)
    x = torch.tensor([-1.0, 2.0], device=backend_device)
    linear(x)
    assert bounds(linear) == [-1, 2]
    linear(5 * x)
    assert bounds(linear) == [-2, 4]
    linear.eval()(100 * x)
    assert bounds(linear) == [-2, 4]


@pytest.mark.parametrize(("mode", "expected"), [("zeros", [0, 3]), ("reflect", [2, 3])])
def test_padding_counts_in_the_range(device, mode, expected):
    conv = AMConv2d(1, 1, 3, padding=1, padding_mode=mode, multiplier=exact(), device=device)
    x = torch.tensor([[[2.0, 3.0], [2.5, 2.5]]], device=device)
    conv(x)
    assert bounds(conv) == expected
    amnn.calibrate(conv, [x[None]])
    assert bounds(conv) == expected


def test_a_first_batch_of_nan_leaves_the_layer_uncalibrated():
    linear = AMLinear(2, 2, multiplier=exact())
    assert linear(torch.full((2,), torch.nan)).isnan().all()
    with pytest.raises(ValueError, match="calibrate"):
        linear.eval()(torch.ones(2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_layer_that_runs_twice_changes_nothing(device, reentrant):
    plain = AMLinear(8, 8, multiplier=exact(4), quant=QuantConfig(momentum=0.5), device=device)
    wrapped, x = copy.deepcopy(plain), torch.randn(16, 8, device=device, requires_grad=True)
    plain(3 * plain(x)).square().sum().backward()
    inner = checkpoint(wrapped, x, use_reentrant=reentrant)
    checkpoint(wrapped, 3 * inner, use_reentrant=reentrant).square().sum().backward()
    assert bounds(plain) == bounds(wrapped)
    torch.testing.assert_close(wrapped.weight.grad, plain.weight.grad)


def test_percentile_spans_all_batches_and_survives_training(device):
    linear = AMLinear(100, 2, multiplier=exact(4), device=device)
    batches = [torch.randn(500, 100) * scale for scale in (0.1, 1, 3)]
    amnn.calibrate(linear, iter(batches), method="percentile", percentile=99)
    assert bounds(linear) == pytest.approx(torch.cat(batches).quantile(torch.tensor([0.01, 0.99])).tolist(), rel=5e-3)
    amnn.calibrate(linear, batches[1:2], method="percentile", percentile=99)
    for _ in range(60):
        linear(2 * torch.randn(500, 100, device=device))
    assert bounds(linear) == pytest.approx([-4.65, 4.65], rel=0.15)


@pytest.mark.parametrize(("scheme", "shift"), [("affine", 0), ("symmetric", 0), ("offset", 20)])
def test_least_squared_error_beats_the_other_methods(scheme, shift):
    linear = AMLinear(1, 1, bias=False, multiplier=exact(4, signed=True), quant=QuantConfig(scheme=scheme)).eval()
    linear.weight.data.fill_(1)
    x, errors = torch.distributions.Laplace(shift, 1.0).sample((50000, 1)), {}
    for method in ("minmax", "percentile", "mse"):
        amnn.calibrate(linear, x.split(10000), method=method)
        errors[method] = (linear(x) - x).square().mean()
    assert errors["mse"] < errors["percentile"] < 0.7 * errors["minmax"]


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_calibration_changes_only_ranges(method):
    model = amnn.convert(small_model(), exact())
    model[3].eval()
    before, x = copy.deepcopy(model.state_dict()), torch.randn(4, 3, 8, 8)
    amnn.calibrate(model, [(x, None), x[:0], x * 0], method=method)
    changed = {key for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert changed and all(".activation_range." in key for key in changed)
    assert model.training and model[1].training and not model[3][0].training


def test_failed_calibration_keeps_the_ranges():
    model, x = amnn.convert(small_model(), exact()), torch.randn(4, 3, 8, 8)
    amnn.calibrate(model, x)
    expected = model.eval()(x)
    for arguments, message in [
        ({"batches": [2 * x, x / 0]}, "'0': a calibration batch gives NaN"),
        ({"batches": []}, "no data"),
        ({"batches": [x], "method": "entropy"}, "unknown calibration method"),
        ({"batches": [x], "percentile": 0.999}, "percentile"),
    ]:
        with pytest.raises(ValueError, match=message):
            amnn.calibrate(model, **arguments)
    assert torch.equal(model(x), expected)
    with pytest.raises(ValueError, match="amnn.convert"):
        amnn.calibrate(small_model(), [x])


@pytest.mark.parametrize(
    "options", [{"scheme": "log"}, {"scheme": ["affine"] * 3}, {"granularity": "row"}, {"momentum": 2}]
)
def test_bad_config(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        QuantConfig(**options)


@pytest.mark.parametrize("outlier", [3e4, -1e9, 1e30])
def test_a_percentile_drops_an_outlier_however_far_out(outlier):
    layer, x = amnn.convert(torch.nn.Linear(4, 3), amnn.multipliers.exact()), torch.linspace(0, 1, 20000).view(-1, 4)
    spiked = x.clone()
    spiked[0, 0] = outlier
    amnn.calibrate(layer, [x, spiked, x], method="percentile")
    for _ in range(2):
        assert layer.activation_range.bounds.tolist() == pytest.approx([0, 1], abs=0.01)
        for _ in range(50):  # it must not collapse when training goes on without the outlier
            layer(x)


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_ranges_at_the_ends_of_float32(method):
    layer, x = amnn.convert(torch.nn.Linear(4, 3), amnn.multipliers.exact()), torch.linspace(-1, 1, 64).view(-1, 4)
    with pytest.raises(ValueError, match="too far for float32"):
        amnn.calibrate(layer, 3e38 * x, method=method)
    amnn.calibrate(layer, 1e-40 * x, method=method)
    assert layer.eval()(1e-40 * x).isfinite().all()
