"""`integerize` gives the model's result, or names the step that cannot."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import amnn
from amnn.multipliers import exact
from amnn.quantization.equalizer import Equalizer
from tests.cases import relative_error
from tests.deploy.integer.test_integerize import bench, by_onnx_runtime, needs_icarus


class After(nn.Module):
    def __init__(self, function, loudness=1, outputs=4):
        super().__init__()
        self.conv, self.function = nn.Conv2d(3, outputs, 3), function
        self.conv.weight.data[0] *= loudness

    def forward(self, x):
        return self.function(self.conv(x))


def converted(*arguments):
    model, x = After(*arguments).eval(), torch.randn(7, 3, 10, 10)
    amnn.calibrate(amnn.convert(model, exact()), [x])
    return model, x


FORMS = {
    "tanh after a loud channel": (torch.tanh, 500),
    "SiLU after a loud channel": (F.silu, 5000),
    "channels of different scale": (lambda y: torch.cat([640 * y[:, :2].sigmoid(), (y[:, 2:] - 5).sigmoid()], 1),),
    "1-D maximum pooling": (lambda y: F.max_pool1d(y.flatten(2), 3, 2, 1),),
    "1-D average pooling": (lambda y: F.avg_pool1d(y.flatten(2), 3, 2, 1, count_include_pad=False),),
    "pooling without channels": (lambda y: F.avg_pool2d(y[:, 0], 2) + F.max_pool2d(y[:, 1], 2),),
    "adaptive pooling": (lambda y: F.adaptive_avg_pool2d(y[:, 0], 2) + F.adaptive_max_pool2d(y, 2)[:, 1],),
    "nearest upsampling": (lambda y: F.interpolate(y, (13, 16)) + F.interpolate(y, (13, 16), mode="nearest-exact"),),
    "a mean with a type": (lambda y: y.mean((2, 3), dtype=torch.float32),),
    "one channel spread over four": (lambda y: y * torch.tensor([1.0, -2, 3, 4]).view(1, 4, 1, 1), 1, 1),
}


@needs_icarus
@pytest.mark.parametrize("form", FORMS)
def test_every_channel_follows_the_model(form, tmp_path):
    model, x = converted(*FORMS[form])
    integer = amnn.integerize(model, [x])
    for found, wanted in zip(integer(x).unbind(1), model(x).unbind(1), strict=True):
        assert relative_error(found, wanted) < 0.01
    amnn.export(integer, tmp_path, x[:1])
    assert torch.equal(by_onnx_runtime(tmp_path, x), integer(x)) and bench(tmp_path).returncode == 0


def test_only_what_needs_it_is_widened_and_a_given_width_holds():
    def widest(integer):
        return max(step.high for step in integer.steps[:-2] if step.kind == "requantize").bit_length() + 1

    model, x = converted(lambda y: y + y.flatten(2).view_as(y))
    assert widest(amnn.integerize(model, [x])) == 16
    model, x = converted(*FORMS["channels of different scale"])
    assert widest(amnn.integerize(model, [x])) > 16
    with pytest.warns(UserWarning, match="tensors of 12 bits"):
        amnn.integerize(model, [x], activation_bits=12)


@needs_icarus
@pytest.mark.parametrize("function", [nn.ReLU(), nn.SiLU()], ids=str)
def test_the_rounding_in_front_of_an_equalizer_is_widened_too(function, tmp_path):
    first = nn.Conv2d(3, 4, 3)
    first.weight.data[0] *= 500  # on 16 bits of its range, the other channels get about as many steps as codes
    model = amnn.convert(nn.Sequential(first, function, nn.Conv2d(4, 4, 1, groups=4)).eval(), exact())
    x = torch.randn(7, 3, 10, 10)
    amnn.calibrate(model, [x], method="minmax")
    gain = 1 / model[:2](x).detach().amax((0, 2, 3))
    model[2].set_equalizer(Equalizer(gain, torch.tensor([-0.5, -0.41, -0.33, -0.27])))
    model[2].activation_range.bounds[:2] = torch.tensor([-1.0, 1.0])

    integer = amnn.integerize(model, [x])
    errors = (integer(x) - model(x)).abs()
    code_steps = (2 / 255 / gain * model[2].weight.flatten().abs())[:, None, None]
    assert (errors > code_steps / 2)[:, 1:].float().mean() < 0.05  # the share of the quiet channels' codes that differ
    amnn.export(integer, tmp_path, x[:1])
    assert torch.equal(by_onnx_runtime(tmp_path, x), integer(x)) and bench(tmp_path).returncode == 0


def test_a_dead_channel_is_no_cause_to_widen_or_to_refuse():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1)).eval()
    model[1].weight.data[0] = 1e-12
    x = torch.randn(7, 3, 10, 10)
    amnn.calibrate(amnn.convert(model, exact()), [x], method="minmax")
    code_step = model[3].activation_range.bounds[1] / 255
    model[1].bias.data[0] = 8.4 * code_step  # it always gets the code 8, and no integer bias can say the rest

    integer = amnn.integerize(model, [x])
    assert relative_error(integer(x), model(x)) < 2e-3
    _, into_codes, *_ = (step for step in integer.steps if step.kind in ("layer", "requantize"))
    assert into_codes.multiplier.max() < 1 << 14  # six more bits than the codes have


class Gated(nn.Module):
    """A loud channel whose gate is nearly shut, beside quiet ones, as in a squeeze-and-excitation block."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1)
        self.first.weight.data[0] *= 200
        self.register_buffer("openings", torch.tensor([1 / 200, 1, 1, 1]).view(4, 1, 1))

    def forward(self, x):
        y = self.first(x)
        return self.last(y * (y.mean((2, 3), keepdim=True).sigmoid() * self.openings))


@needs_icarus
def test_a_product_of_two_tensors_is_widened_past_16_bits(tmp_path):
    model, x = Gated().eval(), torch.randn(7, 3, 10, 10)
    amnn.calibrate(amnn.convert(model, exact()), [x], method="minmax")
    integer = amnn.integerize(model, [x])
    assert "wide_multiply" in [step.kind for step in integer.steps]
    assert relative_error(integer(x), model(x)) < 3e-3
    amnn.export(integer, tmp_path, x[:1])
    assert torch.equal(by_onnx_runtime(tmp_path, x), integer(x)) and bench(tmp_path).returncode == 0


def test_the_result_has_the_models_structure():
    model, x = converted(lambda y: {"maps": [y, y.relu()], "mean": y.mean((2, 3))})
    torch.testing.assert_close(amnn.integerize(model, [x])(x), model(x), rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y: y / len(y), "div depends on the rest of the batch"),
        (lambda y: y[:2], "depends on the rest of the batch"),
        (lambda y: F.pad(y, (1,) * 6, "reflect"), "reflect padding"),
        (lambda y: (y * 1e6).sin(), "differs from the model's values"),
    ],
)
def test_what_it_cannot_follow_is_named(function, message):
    model, x = converted(function)
    with pytest.raises(ValueError, match=f"cannot integerize .*{message}"):
        amnn.integerize(model, [x])


def test_a_product_hook_that_changes_the_output_is_named():
    model, x = converted(lambda y: y)
    model.conv.register_product_hook(lambda layer, call, out: out.clamp(-0.4, 0.4))
    with pytest.raises(ValueError, match="cannot integerize conv: .*product hook"):
        amnn.integerize(model, [x])


def test_no_kernel_takes_tensors_on_two_devices(device):
    model, x = converted(lambda y: y)
    integer = amnn.integerize(model.to(device), [x])
    assert integer(x.to(device)).device.type == device
    other = "meta" if device == "cpu" else "cpu"
    (step,) = (step for step in integer.steps if step.kind == "layer")
    step.weight_codes = step.weight_codes.to(other)
    with pytest.raises(ValueError, match="devices"):
        integer(x.to(device))
    indices = torch.zeros(1, 1, 1, 4, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match="on the device"):
        torch.ops.amnn.table_gradient(indices, indices.to(other), indices.float(), [4, 4], [1] * 5, None, None)
