import itertools
from unittest import mock

import pytest
import torch

import amnn
from amnn import AMConv2d, AMLinear, LearnedMultiplier, QuantConfig
from amnn.kernels.plans.native_plan import NativePlan
from amnn.multipliers import exact, truncated
from tests.cases import EDGES, generated_shapes, random_multiplier, relative_error
from tests.nn.contract import check_against_contract

SCHEMES = ["affine", "symmetric", "offset", ("offset", "symmetric"), ("symmetric", "affine"), ("affine", "offset")]


@pytest.mark.parametrize("skip_zeros", [False, True])
@pytest.mark.parametrize("granularity", ["tensor", "channel", "kernel"])
def test_output_and_gradients_follow_the_contract(backend_device, granularity, skip_zeros):
    shapes = [*EDGES[:2], *EDGES[3:8], *generated_shapes(5, seed=len(granularity) + skip_zeros)]
    for number, (shape, scheme) in enumerate(zip(shapes, SCHEMES * 2, strict=True)):
        signed = number % 4 == 1, "symmetric" in (scheme, scheme[1]) or number % 3 == 0
        bits = [(8, 8), (4, 4), (6, 3), (2, 8), (8, 8)][number % 5]
        lut = LearnedMultiplier(random_multiplier(bits, signed, sum(bits)))
        quant = QuantConfig(scheme=scheme, granularity=granularity, skip_zeros=skip_zeros)
        conv = AMConv2d(shape.channels, shape.outputs, shape.kernel, **shape.sliding, multiplier=lut, quant=quant)
        x = torch.randn(shape.batch, shape.channels, *shape.size)
        x = x.relu() - (torch.rand(x.shape) < 0.1).float()
        if number % 2:
            conv, x = conv.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
        check_against_contract(conv, x, backend_device)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_padding(backend_device, mode):
    for padding, scheme in itertools.product(["same", "valid", (2, 1)], ["affine", "offset"]):
        options = {"multiplier": LearnedMultiplier(random_multiplier()), "quant": QuantConfig(scheme=scheme)}
        conv = AMConv2d(9, 6, (2, 4), padding=padding, dilation=(3, 1), padding_mode=mode, **options)
        check_against_contract(conv, torch.randn(2, 9, 7, 6) + 1, backend_device)


def test_backends_agree_bit_for_bit(backend_device):
    for granularity, scheme in itertools.product(["channel", "kernel"], ["affine", "offset"]):
        quant = QuantConfig(scheme=scheme, granularity=granularity)
        conv, x = AMConv2d(6, 20, 3, padding=1, multiplier=random_multiplier(), quant=quant), torch.randn(3, 6, 9, 9)
        amnn.calibrate(conv, [x])
        conv.eval().kernel = "reference"
        expected = conv(x)
        conv.kernel = "auto"
        assert torch.equal(conv.to(backend_device)(x.to(backend_device)).cpu(), expected)


def test_rounds_half_to_even(backend_device):
    linear = AMLinear(1, 1, bias=False, multiplier=exact(4, signed=True), device=backend_device).eval()
    linear.weight.data.fill_(7)
    amnn.calibrate(linear, [torch.tensor([[7.0]])])
    out = linear(torch.tensor([[0.5], [1.5], [2.5], [-0.5], [-8.5], [7.5]], device=backend_device))
    assert (out.cpu().flatten() / 7).tolist() == [0, 2, 2, 0, -8, 7]


@pytest.mark.parametrize("outputs", [2, 8])
def test_wide_linear_layer_cancels_zero_points_exactly(backend_device, outputs):
    linear = AMLinear(70000, outputs, bias=False, multiplier=exact(), device=backend_device)
    x = torch.randint(-1, 2, (50, 70000)).float()
    weight = torch.randint(-1, 2, (outputs, 70000)).float()
    x[:, :2] = weight[:, :2] = torch.tensor([-250.0, 5.0])
    linear.weight.data.copy_(weight)
    assert torch.equal(linear(x.to(backend_device)).cpu(), x @ weight.T)


def test_linear_takes_any_leading_dimensions(device):
    linear = AMLinear(20, 7, multiplier=exact(), device=device)
    for shape in [(20,), (3, 20), (2, 3, 4, 20)]:
        x = torch.randn(shape, device=device, requires_grad=True)
        amnn.calibrate(linear, [x])
        out, expected = linear.eval()(x), torch.nn.functional.linear(x, linear.weight, linear.bias)
        assert out.shape == expected.shape and out.is_contiguous()
        assert relative_error(out, expected) < 0.03
        leaves = x, linear.weight, linear.bias
        for found, wanted in zip(*(torch.autograd.grad(y.sum(), leaves) for y in (out, expected)), strict=True):
            assert relative_error(found, wanted) < 0.03


def test_layouts_and_unbatched_input(device):
    conv, x = (
        AMConv2d(4, 6, 3, multiplier=truncated(), device=device),
        torch.randn(2, 4, 8, 16, device=device)[..., ::2],
    )
    conv(x)
    out, last = conv.eval()(x), conv(x.contiguous(memory_format=torch.channels_last))
    assert isinstance(conv, torch.nn.Conv2d)
    assert out.is_contiguous() and last.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(out, last) and torch.equal(conv(x[1]), out[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("groups", [1, 8])
def test_other_float_types(backend_device, dtype, groups):
    conv = AMConv2d(8, 8, 3, groups=groups, multiplier=LearnedMultiplier(truncated()), device=backend_device).to(dtype)
    x = torch.randn(2, 8, 8, 8, device=backend_device).to(dtype).requires_grad_()
    out = conv(x)
    out.sum().backward()
    assert out.dtype == x.grad.dtype == conv.weight.grad.dtype == dtype
    table_grad, conv.multiplier.entries.grad = conv.multiplier.entries.grad, None
    expected = conv.float()(x.float())
    expected.sum().backward()
    assert torch.equal(out, expected.to(dtype)) and torch.equal(table_grad, conv.multiplier.entries.grad)


def test_saves_bytes_and_computes_only_needed_gradients():
    conv, x = AMConv2d(16, 16, 3, padding=1, multiplier=LearnedMultiplier(exact())), torch.randn(4, 16, 32, 32)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        conv(x)
    assert sum(saved) < 1.35 * x.numel()

    def made():
        """Whether the backward pass makes the input's values, the weight's, and the table's gradient."""
        with mock.patch.object(
            NativePlan, "start_backward", autospec=True, side_effect=NativePlan.start_backward
        ) as spy:
            conv(x).sum().backward()
        wanted = spy.call_args.args[3]
        return [wanted.x, wanted.w, wanted.table]

    assert made() == [True, False, True]
    conv.multiplier.requires_grad_(False)
    assert made() == [True, False, False]
    conv.requires_grad_(False).multiplier.requires_grad_(True)
    assert made() == [False, False, True]


@pytest.mark.parametrize("scheme", ["affine", "symmetric", "offset"])
@pytest.mark.parametrize("value", [0.0, 2.5, -3.0])
def test_constant_tensors(backend_device, scheme, value):
    conv = AMConv2d(2, 3, 2, multiplier=exact(signed=True), quant=QuantConfig(scheme=scheme), device=backend_device)
    conv.weight.data.fill_(value)
    x = torch.full((1, 2, 4, 4), value, device=backend_device)
    torch.testing.assert_close(conv(x), torch.conv2d(x, conv.weight, conv.bias))


def test_empty_batch(backend_device):
    conv = AMConv2d(2, 3, 3, padding=1, multiplier=LearnedMultiplier(exact()), device=backend_device)
    out = conv(torch.zeros(0, 2, 5, 5, device=backend_device, requires_grad=True))
    out.sum().backward()
    assert out.shape == (0, 3, 5, 5) and not conv.activation_range.is_set()
    assert not conv.weight.grad.any() and not conv.multiplier.entries.grad.any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("groups", [1, 8])
def test_non_finite_values_show_and_spare_the_range(backend_device, bad, groups):
    conv = AMConv2d(8, 8, 3, groups=groups, multiplier=LearnedMultiplier(exact()), device=backend_device)
    x = torch.randn(3, 8, 32, 32, device=backend_device)
    conv(x)
    bounds, spoiled = conv.activation_range.bounds.clone(), x.clone()
    spoiled[1, 2, 3, 4] = bad
    assert conv(spoiled).isnan().all() and conv.eval()(spoiled).isnan().all()
    assert torch.equal(conv.activation_range.bounds, bounds) and conv(x).isfinite().all()
    conv.weight.data[1, 0, 0, 0] = bad
    assert conv(x).isnan().all(0).flatten(1).all(1).tolist() == [output == 1 for output in range(8)]
    conv.multiplier.entries.data[5, 5] = bad
    assert conv(x).isnan().all()


def test_bad_input():
    conv = AMConv2d(4, 4, 3, padding=2, padding_mode="reflect", multiplier=exact())
    for x, message in [
        (torch.zeros(1, 3, 5, 5), "expected 4 input channels, got 3"),
        (torch.zeros(1, 4, 5, 5, device="meta"), "device meta"),
        (torch.zeros(4, 5), "3 .unbatched. or 4 dimensions"),
        (torch.zeros(1, 4, 5, 5, dtype=torch.uint8), "floats"),
        (torch.zeros(1, 4, 2, 5), "smaller than the input's side"),
    ]:
        with pytest.raises(ValueError, match=message):
            conv(x)
    with pytest.raises(ValueError, match="amnn.calibrate"):
        conv.eval()(torch.zeros(1, 4, 5, 5))
    with pytest.raises(ValueError, match="expected 4 input features"):
        AMLinear(4, 2, multiplier=exact())(torch.zeros(2, 8))
    with pytest.raises(ValueError, match="symmetric.*unsigned"):
        AMLinear(4, 2, multiplier=exact(), quant=QuantConfig(scheme="symmetric"))
    with pytest.raises(ValueError, match="unknown gradient"):
        AMLinear(4, 2, multiplier=exact(), gradient="magic")
    with pytest.raises(TypeError, match="amnn.Multiplier"):
        AMLinear(4, 2, multiplier=exact().table)
