"""Weights that choose their columns, and learned ranges, against docs/numerics.md in float64."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import amnn
from amnn import AMConv2d, AMLinear, LearnedMultiplier, Multiplier, QuantConfig
from amnn.kernels.backends import backend_for, forced_backend
from amnn.multipliers import exact, truncated
from tests.cases import EDGES, Shape, relative_error, small_model, taps
from tests.nn.contract import quantize
from tests.replay import check_sums, layers, replay

TABLE = QuantConfig(scheme=(None, "table"))
BEST = QuantConfig(scheme=(None, "table"), ranges="learned")


def scrambled(multiplier):
    """The same columns in another order, each with a constant added."""
    columns = multiplier.table.shape[1]
    return Multiplier(multiplier.table[:, torch.randperm(columns)] + torch.randint(200, (columns,)), multiplier.signed)


def noisy(bits, signed=False):
    table = exact(bits, signed).table
    return scrambled(Multiplier(table + torch.randint(4, table.shape), signed))


def gain(stretch):
    return torch.where(stretch >= 0, 1 + stretch, 1 / (1 - stretch))


def by_taps(conv, x, weight, table, x_stretch, w_stretch, exported):
    """The layer's output with autograd. Only the choice of columns and their lines' rounding come from the export."""
    m, (entry, arrays) = conv.multiplier, exported
    x_lowest, w_lowest = (-(1 << (n - 1)) * s for n, s in zip(m.bits, m.signed, strict=True))
    codes, counts = torch.arange(len(table)).double() + x_lowest, conv.weight_range.shares.cpu()[: len(table)]
    root = ((counts * 65536).round().double() + 1).sqrt()[:, None]
    lines = torch.linalg.pinv(torch.stack([codes, codes * 0 + 1], 1) * root) @ (table * root)
    level, constant = (torch.tensor(arrays[name]) for name in ("column_levels", "column_constants"))
    assert (lines[0] - level).abs().max() <= 1 / 500 and (lines[1] - constant).abs().max() <= len(table) / 256
    level, constant = level + lines[0] - lines[0].detach(), constant + lines[1] - lines[1].detach()

    padded, x_gain = F.pad(x, conv._reversed_padding_repeated_twice), gain(x_stretch)
    bounds = conv.activation_range.bounds.cpu() * gain(x_stretch.detach().float())
    unit = x_gain / x_gain.detach()
    qx, sx, ox, _ = quantize(padded / unit, *bounds, entry["activation"]["scheme"], m.bits[0], m.signed[0])
    column = torch.tensor(arrays["weight_codes"]).long() - w_lowest
    sw, ow = (torch.tensor(arrays[name]).double()[:, :, None, None] for name in ("weight_scale", "weight_offset"))
    w_unit = (gain(w_stretch) / gain(w_stretch).detach())[:, None, None, None]
    place = (weight / w_unit - ow) / sw
    inside = (2 * place - level.min() - level.max()).abs() <= (level.max() - level.min()) * (1 + 1e-6)
    chosen = level.detach()[column] + (place - place.detach()) * inside

    shape = Shape(0, 0, len(weight), (), conv.kernel_size, conv.stride, (), conv.dilation, conv.groups)
    (a, b), index = taps(qx, chosen, shape), column.flatten(2)[None, ..., None]
    linear = unit * w_unit * (sx * a + ox) * (sw * b + ow)
    row, zero = a.detach().long() - x_lowest, -ox / sx
    moved = level[index] - level[index].detach()  # the line's value at 0.0 follows the table
    rest = table[row, index] - constant[index] - (level[index] * a).detach() - zero * moved
    return (linear + sx * sw * rest).sum((2, 3))


@pytest.mark.parametrize("granularity", ["tensor", "channel", "kernel"])
def test_output_and_gradients_follow_the_contract(tmp_path, backend_device, granularity):
    for number, shape in enumerate([*EDGES[:2], *EDGES[3:8]]):
        lut = LearnedMultiplier(noisy([(4, 4), (7, 8), (3, 2)][number % 3], (number % 2 == 1, number % 4 == 2)))
        quant = QuantConfig(scheme=(None, "table"), granularity=granularity, ranges="learned")
        conv = AMConv2d(
            shape.channels, shape.outputs, shape.kernel, **shape.sliding, bias=False, multiplier=lut, quant=quant
        )
        x = torch.randn(shape.batch, shape.channels, *shape.size)
        x = (x.relu() if number % 3 else x).to(
            backend_device, memory_format=[torch.contiguous_format, torch.channels_last][number % 2]
        )
        amnn.calibrate(conv.to(backend_device).eval(), [x], method="minmax")  # the contract has no equalizer
        own = [x.requires_grad_(), conv.weight, lut.entries, conv.activation_range.stretch, conv.weight_range.stretch]
        for stretch in own[3:]:
            stretch.data.uniform_(-0.6, 0.2)
        amnn.export(conv, tmp_path)
        leaves = [t.detach().cpu().double().requires_grad_() for t in own]
        out, expected = conv(x).flatten(2), by_taps(conv, *leaves, layers(tmp_path)[0][:2])
        assert relative_error(out, expected) < 2e-5, shape
        grad = torch.randn(out.shape)
        grads = (
            torch.autograd.grad(out, own, grad.to(backend_device)),
            torch.autograd.grad(expected, leaves, grad.double()),
        )
        for name, found, wanted in zip(("input", "weight", "table", "range", "clipping"), *grads, strict=True):
            assert relative_error(found, wanted) < 3e-4, (name, shape)


def test_a_weight_takes_the_column_with_the_least_expected_error(tmp_path):
    table = exact(5).table
    table[1::2, 20] += 90
    linear = AMLinear(1000, 1, multiplier=Multiplier(table), quant=TABLE)
    linear.weight.data[0] = torch.linspace(-1, 1, 1000)
    linear(torch.rand(1000))
    amnn.export(linear, tmp_path)
    codes = layers(tmp_path)[0][1]["weight_codes"].flatten().astype(int)
    assert np.unique(codes).tolist() == [*range(20), *range(21, 32)] and (np.diff(codes) >= 0).all()


@pytest.mark.parametrize("kernel", ["reference", "direct", "slab", "factored"])
def test_order_constants_kernel_and_device_do_not_change_a_bit(backend_device, kernel):
    machine = backend_for(torch.device(backend_device)).machine
    if (kernel == "factored" and not machine.int8_products) or (kernel != "reference" and machine.kind == "reference"):
        pytest.skip("this backend lacks the kernel")
    for multiplier in (exact(2), truncated((7, 6), 5), exact(4, signed=True)):
        conv, x = AMConv2d(8, 20, 3, padding=1, multiplier=multiplier, quant=BEST).eval(), torch.randn(3, 8, 9, 9)
        amnn.calibrate(conv, [x])
        with forced_backend("reference"):
            expected = conv(x)
        conv.multiplier, conv.kernel = scrambled(multiplier), kernel
        assert torch.equal(conv.to(backend_device)(x.to(backend_device)).cpu(), expected)


def test_repeated_and_falling_columns():
    signs = Multiplier.from_function(lambda x, w: torch.where(w >= 8, 255 - x, x) * (w % 8), bits=(8, 4))
    linear, x = AMLinear(64, 8, multiplier=signs, quant=TABLE).eval(), torch.rand(16, 64)
    amnn.calibrate(linear, [x])
    assert relative_error(linear(x), F.linear(x, linear.weight, linear.bias)) < 0.1


@pytest.mark.parametrize("scheme", ["affine", "offset"])
@pytest.mark.parametrize("granularity", ["tensor", "channel", "kernel"])
def test_the_export_replays_with_the_usual_formula(tmp_path, device, scheme, granularity):
    quant, outputs = QuantConfig(scheme=(scheme, "table"), granularity=granularity, ranges="learned"), {}
    model = amnn.convert(small_model().to(device), noisy((5, 4)), quant=quant, fold_bn=True)
    amnn.calibrate(model, [x := torch.randn(2, 3, 7, 8)])
    for name in ("0", "3.0", "6"):
        model.get_submodule(name).register_forward_hook(lambda _, __, out, name=name: outputs.update({name: out.cpu()}))
    amnn.export(model, tmp_path, x)
    assert check_sums(tmp_path) == 3
    for entry, arrays, stored in layers(tmp_path):
        expected = outputs[entry["name"]].numpy().flatten()
        np.testing.assert_allclose(
            replay(entry, arrays, stored)[1].flatten(), expected, atol=2e-5 * abs(expected).max()
        )


@pytest.mark.parametrize("scheme", ["affine", "symmetric", "offset"])
def test_learned_ranges_find_their_way_on_uniform_grids(device, scheme):
    quant = QuantConfig(scheme=scheme, ranges="learned")
    linear = AMLinear(64, 16, bias=False, multiplier=exact(3, signed=True), quant=quant, device=device)
    linear.weight.requires_grad_(False).copy_(torch.randn(16, 64) ** 3)
    x = torch.randn(512, 64, device=device)
    first = relative_error(linear(x), x @ linear.weight.T)  # the first batch starts the range at its extremes
    bounds, optimizer = linear.activation_range.bounds.clone(), torch.optim.Adam(amnn.param_groups(linear, 0.03))
    for _ in range(60):
        optimizer.zero_grad()
        (linear(x) - x @ linear.weight.T).square().mean().backward()
        optimizer.step()
    assert relative_error(linear(x), x @ linear.weight.T) < 0.9 * first and linear.activation_range.stretch < -0.2
    assert torch.equal(linear.activation_range.bounds, bounds)


def test_learned_ranges_are_state_that_calibration_starts(device):
    plain, x = small_model().to(device), torch.randn(8, 3, 8, 8, device=device)
    model, fresh = (amnn.convert(copy.deepcopy(plain), exact(2), quant=BEST).eval() for _ in range(2))
    amnn.calibrate(model, [x])
    assert model[0].activation_range.bounds[1] < 0.7 * x.max() and model[0].weight_range.stretch.mean() < -0.1
    weights, ranges = torch.optim.AdamW(amnn.param_groups(model, 1e-3, weight_decay=0.1)).param_groups
    assert (len(weights["params"]), len(ranges["params"]), ranges["weight_decay"]) == (7, 6, 0)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(x), model(x))
    model.half().float().load_state_dict(plain.state_dict())
    assert not model[0].weight_range.stretch.any() and not model[0].activation_range.is_set()
    model.train()(x[:0]).sum().backward()
    assert not model[0].activation_range.stretch.grad.any()


def test_what_the_table_scheme_refuses(backend_device):
    with pytest.raises(ValueError, match="no usable column"):
        AMLinear(4, 4, multiplier=Multiplier(torch.arange(16).expand(16, 16)), quant=TABLE)
    for options, message in [
        ({"scheme": "table"}, "for weights alone"),
        ({"scheme": (None, "table"), "skip_zeros": True}, "skip_zeros"),
        ({"ranges": "fixed"}, "unknown ranges"),
    ]:
        with pytest.raises(ValueError, match=message):
            QuantConfig(**options)
    linear = AMLinear(4, 4, multiplier=LearnedMultiplier(exact(4)), quant=TABLE, device=backend_device)
    linear.multiplier.entries.data.zero_()
    assert linear(torch.ones(4, device=backend_device)).isnan().all()


@pytest.mark.parametrize("bits", [2, 3])
def test_shuffled_columns_train_to_the_same_bits(bits):
    plain = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 3))
    x, table, states = torch.randn(4, 3, 9, 9), exact(bits).table, []
    for columns in (table, table[:, torch.randperm(len(table))], table.flip(1)):
        quant = QuantConfig(scheme=(None, "table"), ranges="learned")
        model = amnn.convert(copy.deepcopy(plain), Multiplier(columns), quant=quant)
        amnn.calibrate(model, [x])
        optimizer = torch.optim.Adam(amnn.param_groups(model, 1e-2))
        for _ in range(10):
            optimizer.zero_grad()
            (model(x) - plain(x).detach()).square().mean().backward()
            optimizer.step()
        states.append(torch.cat([parameter.flatten() for parameter in model.parameters()]))
    assert torch.equal(states[0], states[1]) and torch.equal(states[0], states[2])
