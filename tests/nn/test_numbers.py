"""Layers whose operands have `numbers`, against NumPy and ml_dtypes."""

import copy
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import amnn
from amnn import Levels, QuantConfig
from amnn.kernels.backends import backend_for, forced_backend
from amnn.multipliers import exact, l_mul
from amnn.nn.correction import Correction
from tests.cases import relative_error

E4M3 = "float8_e4m3fn"


@cache
def multiplier_for(name):
    return l_mul(name)


def cast(values, name):
    largest = float(ml_dtypes.finfo(getattr(ml_dtypes, name)).max)
    return values.astype(np.float32).clip(-largest, largest).astype(getattr(ml_dtypes, name))


def scales_of(nchw, name, block, groups):
    """Returns each value's scale: one for each image, or that of its block as the OCP's MX formats define it."""
    largest = np.float32(ml_dtypes.finfo(getattr(ml_dtypes, name)).max)
    if not block:
        return np.abs(nchw).max((1, 2, 3), keepdims=True) / largest + np.zeros_like(nchw)
    scales = np.empty_like(nchw)
    for channels in np.split(np.arange(nchw.shape[1]), groups):
        for run in np.split(channels, range(block, len(channels), block)):
            peak = np.abs(nchw[:, run]).max(1, keepdims=True).astype(np.float64).clip(1e-300)
            scales[:, run] = 2 ** (np.floor(np.log2(peak)) - np.floor(np.log2(largest))).clip(-127)
    return scales


def numpy_convolution(conv, x, name, block):
    """Returns the output in float64, and both operands as they are quantized."""
    x = np.pad(x.detach().cpu().numpy(), [(0, 0), (0, 0), (1, 1), (1, 1)])
    weight = conv.weight.detach().cpu().numpy()
    x_scales = scales_of(x if block else x.reshape(1, -1, 1, 1), name, block, conv.groups).reshape(x.shape)
    w_scales = scales_of(weight, name, block, 1)
    x_codes, w_codes = cast(x / x_scales, name), cast(weight / w_scales, name)
    table = conv.multiplier.values.numpy()
    height, width = ((side - 3) // 2 + 1 for side in x.shape[2:])
    out = np.zeros((len(x), len(weight), height, width))
    for output, channel, row, column in np.ndindex(weight.shape):
        source = output // (len(weight) // conv.groups) * weight.shape[1] + channel
        window = np.s_[:, source, row : row + 2 * height : 2, column : column + 2 * width : 2]
        tap = output, channel, row, column
        products = table[x_codes.view(np.uint8)[window], w_codes.view(np.uint8)[tap]]
        out[:, output] += products * x_scales[window] * w_scales[tap]
    operands = (codes.astype(np.float32) * scales for codes, scales in ((x_codes, x_scales), (w_codes, w_scales)))
    return torch.from_numpy(out + conv.bias.detach().cpu().numpy()[:, None, None]), *map(torch.from_numpy, operands)


@pytest.mark.parametrize("block", [None, 4])
@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e3m2fn", E4M3, "float8_e5m2"])
def test_layers_equal_numpy_and_every_kernel_gives_the_same_bits(backend_device, name, block):
    options = {"multiplier": copy.deepcopy(multiplier_for(name)), "quant": QuantConfig(block=block)}
    for images, groups in ((1, 1), (7, 2)):
        conv = amnn.AMConv2d(6 * groups, 19 * groups, 3, 2, 1, groups=groups, **options).to(backend_device)
        x = torch.randn(images, 6 * groups, 9, 10, device=backend_device).pow(3).requires_grad_()
        out = conv(x)
        wanted, x_values, w_values = numpy_convolution(conv, x, name, block)
        assert relative_error(out, wanted) < 1e-6
        if not block:  # the largest values of a block can be clipped
            leaves = x_values.requires_grad_(), w_values.requires_grad_()
            grad = torch.randn(out.shape)
            x_grad, w_grad = torch.autograd.grad(torch.conv2d(*leaves, None, 2, 0, 1, groups), leaves, grad)
            out.backward(grad.to(backend_device))
            assert relative_error(x.grad, x_grad[:, :, 1:-1, 1:-1]) < 1e-5
            assert relative_error(conv.weight.grad, w_grad) < 1e-5
        conv.kernel = "reference"
        assert torch.equal(conv.eval()(x), out)


def noisy_floats(x, w):
    return x * w * (1 + torch.randint(8, x.shape, generator=torch.Generator().manual_seed(0)) / 64)


@pytest.mark.parametrize("kind", ["exact", "L-Mul", "six bits", "noisy"])
def test_wide_tables_give_the_same_bits_on_their_fast_kernels(device, kind):
    multiplier = {
        "exact": lambda: exact(numbers=E4M3),
        "L-Mul": lambda: copy.deepcopy(multiplier_for(E4M3)),
        "six bits": lambda: copy.deepcopy(multiplier_for("float6_e3m2fn")),
        "noisy": lambda: amnn.Multiplier.from_function(noisy_floats, numbers=E4M3),
    }[kind]()
    assert (multiplier.factor_layout.planes > 0) == (kind != "noisy")
    has_factored = multiplier.factor_layout.planes and backend_for(torch.device(device)).machine.int8_products
    for groups, stride, ranges in ((1, 1, "moving"), (2, 2, "token")):
        options = {"multiplier": multiplier, "quant": QuantConfig(ranges=ranges), "groups": groups}
        conv = amnn.AMConv2d(16, 18, 3, stride, 1, **options, kernel="factored" if has_factored else "auto").to(device)
        x = torch.randn(5 * stride**2, 16, 21, 22, device=device).pow(3)
        residual = torch.randn_like(conv(x))
        found = conv.eval()(x, residual=residual)
        if kind == "noisy":
            assert conv.kernel_for(x) == ("wide slab" if device == "cuda" else "slab")
        conv.kernel = "reference"
        assert torch.equal(found, conv(x, residual=residual))


@pytest.mark.parametrize("block", [32, 20, 80])
@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e3m2fn", E4M3])
def test_blocks_give_the_bits_and_the_gradients_of_the_reference(device, name, block):
    options = {"multiplier": copy.deepcopy(multiplier_for(name)), "quant": QuantConfig(block=block)}
    for channels, groups, mode, layout in (
        (96, 1, "zeros", torch.channels_last),
        (90, 2, "reflect", torch.contiguous_format),
    ):
        conv = amnn.AMConv2d(channels, 70, (2, 3), (1, 2), 1, groups=groups, padding_mode=mode, **options).to(device)
        x = torch.randn(3, channels, 9, 17, device=device).pow(5).contiguous(memory_format=layout)
        x[0, :40] *= 1e-38
        x[1, 30:] = 0
        assert conv.kernel_for(x) == ("factored" if device == "cuda" else "wide")

        def results(conv=conv, x=x):
            leaf = x.clone().requires_grad_()
            out = conv(leaf)
            return out, *torch.autograd.grad(out, [leaf, conv.weight], out.detach().cos())

        out, *grads = results()
        with forced_backend("reference"):
            wanted, *wanted_grads = results()
        assert torch.equal(out, wanted)
        assert max(map(relative_error, grads, wanted_grads)) < 1e-5
        x[2, 5, 3, 3] = torch.inf
        assert conv(x).isnan().all()


@pytest.mark.parametrize("name", ["float4_e2m1fn", E4M3])
def test_masked_attention_in_blocks_gives_the_bits_of_the_reference(device, name):
    operands = torch.randn(3, 1, 3, 70, 40, device=device)
    options = {"is_causal": True, "multiplier": multiplier_for(name), "quant": QuantConfig(block=32)}
    found = amnn.functional.scaled_dot_product_attention(*operands, **options)
    with forced_backend("reference"):
        assert torch.equal(found, amnn.functional.scaled_dot_product_attention(*operands, **options))


def test_the_longest_sums_of_the_widest_entries_stay_exact(device):
    entries = exact(numbers=E4M3).values.nan_to_num(0)
    noise = 1 + torch.randint(8, entries.shape, generator=torch.Generator().manual_seed(0)) / 64
    noise[1] /= 32  # so the smallest products need five more places
    layer = amnn.AMLinear(1100, 9, multiplier=amnn.Multiplier(entries * noise, numbers=E4M3)).to(device)
    assert layer.multiplier.output_bits == 48
    layer.weight.data[:2] = torch.tensor([[1.0], [-1.0]])
    x = torch.randn(1030, 1100, device=device).clamp(-1, 1)
    x[0] = 1
    found = layer(x)
    assert layer.kernel_for(x) == ("wide slab" if device == "cuda" else "slab")
    layer.kernel = "reference"
    assert torch.equal(found[:40], layer.eval()(x[:40]))


@pytest.mark.parametrize("ranges", ["moving", "learned", "token"])
@pytest.mark.parametrize("numbers", ["float4_e2m1fn", E4M3, "levels"])
def test_the_kernels_round_and_differentiate_as_the_reference_does(backend_device, numbers, ranges):
    levels = amnn.Levels([3, -1, 0.5, 7, -4], learned=True)  # padding does not get the code 0
    multiplier = exact(numbers=levels) if numbers == "levels" else copy.deepcopy(multiplier_for(numbers))
    for padding_mode, layout in (("zeros", torch.channels_last), ("reflect", torch.contiguous_format)):
        options = {"multiplier": multiplier, "quant": QuantConfig(ranges=ranges), "padding_mode": padding_mode}
        conv = amnn.AMConv2d(20, 9, 3, padding=1, **options).to(backend_device)
        x = torch.randn(3, 20, 6, 7, device=backend_device).relu().sub(0.3).contiguous(memory_format=layout)
        x[0, :2] = torch.tensor([0.0, -0.0], device=backend_device)[:, None, None]
        amnn.calibrate(conv, [x], method="percentile", percentile=95)
        grad = torch.randn(3, 9, 6, 7, device=backend_device)

        def results(layer, x=x, grad=grad):
            leaf = x.clone().requires_grad_()
            out = layer(leaf)
            return out, *torch.autograd.grad(out, [leaf, *layer.parameters()], grad)

        out, *grads = results(copy.deepcopy(conv))
        with forced_backend("reference"):
            wanted, *wanted_grads = results(conv)
        assert torch.equal(out, wanted)
        assert max(map(relative_error, grads, wanted_grads)) < 1e-3


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", E4M3, "float8_e5m2"])
def test_block_scales_equal_torchaos(name):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    theirs = {"float4_e2m1fn": torch.float4_e2m1fn_x2, "float6_e2m3fn": "fp6_e2m3", "float6_e3m2fn": "fp6_e3m2"}
    layer = amnn.AMLinear(96, 8, bias=False, multiplier=exact(numbers=name), quant=QuantConfig(block=32))
    x = torch.randn(50, 96).pow(3) * torch.logspace(-6, 6, 50)[:, None]
    x_values, w_values = (
        mx.MXTensor.to_mx(values, theirs.get(name) or getattr(torch, name), 32).dequantize(torch.float32).double()
        for values in (x, layer.weight.detach())
    )
    wanted = x_values @ w_values.T
    assert ((layer(x) - wanted).abs() <= 1e-6 * (x_values.abs() @ w_values.abs().T)).all()


def test_float32_sums_take_their_taps_in_order(backend_device):
    layer = amnn.AMLinear(3, 1, bias=False, multiplier=exact(numbers="float8_e5m2")).to(backend_device)
    layer.weight.data.fill_(57344)
    x = torch.tensor([[57344, 2.0**-14, -57344], [57344, -57344, 2.0**-14]], device=backend_device)
    assert layer(x).flatten().tolist() == [0, 3.5]


@pytest.mark.parametrize("numbers", [E4M3, "posit8_es1", "log8_f3", "int8", "bfloat16", ("float16", "int6")])
def test_every_format_stays_close_to_float_with_every_range(device, numbers):
    reference = nn.Sequential(nn.Conv1d(4, 16, 3), nn.Flatten(), nn.Linear(96, 5)).to(device)
    x = torch.randn(32, 4, 8).to(device)  # the same values on every device
    multiplier = exact(numbers=numbers)
    for ranges in ("moving", "learned", "token"):
        model = amnn.convert(copy.deepcopy(reference), multiplier, quant=QuantConfig(ranges=ranges))
        amnn.calibrate(model, x, method="mse")
        assert 0 < relative_error(model.eval()(x), reference(x)) < 0.05
        model(x).square().sum().backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("block", [None, 4])
def test_no_position_of_attention_depends_on_a_later_one(device, block):
    query, key, value = torch.randn(3, 2, 2, 12, 8, device=device)
    options = {"is_causal": True, "multiplier": multiplier_for(E4M3), "quant": QuantConfig(block=block)}
    out = amnn.functional.scaled_dot_product_attention(query, key, value, **options)
    assert relative_error(out, nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)) < 0.1
    early = amnn.functional.scaled_dot_product_attention(*(x[:, :, :5] for x in (query, key, value)), **options)
    torch.testing.assert_close(early, out[:, :, :5], rtol=1e-5, atol=1e-6)


def test_skipped_zeros_add_nothing_and_bad_inputs_give_nan():
    noisy = amnn.Multiplier.from_function(lambda x, w: x * w + 1, numbers="float4_e2m1fn")
    for skip_zeros, wanted in ((False, 36 + 3), (True, 36 + 1)):
        layer = amnn.AMLinear(3, 1, bias=False, multiplier=noisy, quant=QuantConfig(skip_zeros=skip_zeros))
        layer.weight.data.fill_(6)
        assert layer(torch.tensor([[6, 0, -0.1]])).item() == wanted
        assert layer.eval()(torch.tensor([[1, torch.inf, 0]])).isnan().all()


def test_a_layer_with_numbers_compiles_whole():
    torch._dynamo.reset()
    layer = amnn.AMLinear(8, 4, multiplier=multiplier_for(E4M3), quant=QuantConfig(block=4))
    x = torch.randn(5, 8, requires_grad=True)
    results = [call(x) for call in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(out.square().sum(), x)[0] for out in results))


def test_learned_levels_find_the_data_and_round_to_small_integers(device):
    levels = torch.tensor([0.0, 1, 2, 5], device=device)
    x = levels[torch.randint(4, (512, 16))]
    model = nn.Sequential(nn.Linear(16, 8, bias=False)).to(device)
    model[0].weight.data = torch.tensor([-4.0, -1, 1, 4], device=device)[torch.arange(128).view(8, 16) // 3 % 4]
    wanted = model(x).detach()
    learned = exact(numbers=(Levels([0, 1, 2, 3], learned=True), Levels([-3, -1, 1, 3], learned=True)))
    amnn.calibrate(amnn.convert(model, learned), x, method="minmax")
    model[0].weight.requires_grad_(False)
    optimizer = torch.optim.Adam(amnn.param_groups(model, 0.01, table_lr=0.03))
    for _ in range(250):
        optimizer.zero_grad()
        (model(x) - wanted).square().mean().backward()
        optimizer.step()
    assert model[0].activation_range.knots.any()
    amnn.freeze(model)
    assert [numbers.levels for numbers in model[0].multiplier.numbers] == [(0, 1, 2, 5), (-4, -1, 1, 4)]
    assert relative_error(model.eval()(x), wanted) < 1e-6


@pytest.mark.parametrize("is_adapted", [False, True])
def test_freezing_keeps_the_codes_of_weights_beside_a_threshold(is_adapted):
    learned = exact(numbers=(Levels([0, 1, 2, 3]), Levels([-3, -0.76, 0.89, 3], learned=True)))
    layer = amnn.AMLinear(600, 4, bias=False, multiplier=learned)
    thresholds = torch.tensor([-1.88, 0.065, 1.945])
    layer.weight.data = thresholds[torch.randint(3, (4, 600))] + 0.004 * torch.randn(4, 600)
    layer.weight.data[:, 0] = 3
    x = torch.rand(16, 600)
    amnn.calibrate(layer.eval(), x, method="minmax")
    if is_adapted:
        layer.set_correction(Correction(4, x.device, 0.001 * torch.randn(4, 600, 1, 1)))
        layer.correction.gain.uniform_(0.5, 2)

    def codes():
        return layer.quantized(layer.describe(None, *layer.own_parameters())).w.indices

    before = codes()
    with pytest.warns(UserWarning, match="has not moved"):
        amnn.freeze(layer)
    assert torch.equal(codes(), before)


@pytest.mark.parametrize("counts", [[(5, 5, 5, 5)], [(1, 9, 9, 1)], [(2, 8, 8, 2), (8, 2, 2, 8)]])
def test_freezing_keeps_each_outputs_mean_weight_however_often_each_level_occurs(counts):
    levels = torch.tensor([-2.977, -0.725, 0.88, 3])
    learned = exact(numbers=(Levels([0, 1, 2, 3]), Levels(levels.tolist(), learned=True)))
    layer = amnn.AMLinear(20, len(counts), bias=False, multiplier=learned)
    layer.weight.data = torch.stack([levels.repeat_interleave(torch.tensor(row)) for row in counts])
    x = torch.ones(1, 20)
    amnn.calibrate(layer.eval(), x, method="minmax")
    with pytest.warns(UserWarning, match="has not moved"):
        amnn.freeze(layer)
    drifts = layer(x)[0] / 20 - layer.weight.mean(1)
    assert drifts.square().mean().sqrt() <= 1e-3 * levels.max()


@pytest.mark.parametrize("ranges", ["moving", "learned"])
def test_learned_thresholds_give_the_gradients_of_a_ramp_between_the_knots(device, ranges):
    levels = torch.tensor([0.0, 1, 3, 7])
    multiplier = exact(numbers=(Levels(levels.tolist(), thresholds=True), "int4"))
    layer = amnn.AMLinear(1, 1, bias=False, multiplier=multiplier, quant=QuantConfig(ranges=ranges)).to(device)
    layer.weight.data.fill_(1)
    amnn.calibrate(layer.eval(), torch.tensor([[14.0]], device=device), method="minmax")  # so the scale is 2
    moves = torch.tensor([0.2, 0.3, -0.4, 0.1], requires_grad=True)
    layer.activation_range.knots.data.copy_(moves)
    x = torch.linspace(-1, 18, 200)[:, None].requires_grad_()
    grad = torch.randn(200, 1)
    learned = [layer.activation_range.knots] + [layer.activation_range.stretch] * (ranges == "learned")
    out = layer(x.to(device))
    found = torch.autograd.grad(out, [x, *learned], grad.to(device))

    widths = levels.diff() * moves[1:].exp()
    starts = moves[0] + widths.cumsum(0) - widths
    stretch = torch.zeros(1, requires_grad=True)
    scale = 2 * (1 + stretch)
    ramp = (((x / scale - starts) / widths).clamp(0, 1) * levels.diff()).sum(1, keepdim=True)
    rounding = (out.cpu() / scale - ramp).detach()
    wanted = torch.autograd.grad(scale * (ramp + rounding), [x, moves, stretch], grad)
    assert max(map(relative_error, found, wanted)) < 1e-5


def test_a_threshold_moves_towards_the_better_level():
    layer = amnn.AMLinear(1, 1, bias=False, multiplier=exact(numbers=(Levels([0, 1, 2, 3], thresholds=True), "int4")))
    layer.weight.data.fill_(1)
    amnn.calibrate(layer, torch.tensor([[3.0]]), method="minmax")
    x = torch.tensor([[1.3]])
    optimizer = torch.optim.SGD([layer.activation_range.knots], 0.05)
    assert layer.eval()(x).item() == pytest.approx(1)
    for _ in range(20):
        optimizer.zero_grad()
        (layer(x) - 2).square().sum().backward()
        optimizer.step()
    assert layer(x).item() == pytest.approx(2)


@pytest.mark.parametrize("rows", [[0, 1, 2, 4], [0, *(2**n for n in range(7))], [0, 1, 2, 3, 4, 6, 8, 12]])
def test_a_table_of_uneven_rows_never_runs_on_a_uniform_grid(rows):
    table = torch.tensor(rows)[:, None] * torch.arange(-4, 4)
    with pytest.raises(ValueError, match="not evenly spaced.*numbers="):
        amnn.AMLinear(4, 2, multiplier=amnn.Multiplier(table, (False, True)))
    layer = amnn.AMLinear(
        2, 1, bias=False, multiplier=amnn.Multiplier(table, numbers=(Levels(rows), Levels(range(-4, 4))))
    )
    layer.weight.data = torch.tensor([[-4.0, 3]])
    assert layer(torch.tensor([[rows[-1], rows[-2]]]).float()).item() == 3 * rows[-2] - 4 * rows[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"multiplier": exact(), "quant": QuantConfig(block=32)}, "block needs a multiplier with numbers="),
        ({"quant": QuantConfig(scheme="affine")}, "numbers decide the codes"),
        ({"quant": QuantConfig(granularity="kernel")}, "granularity='kernel'"),
        ({"gradient": "slope"}, "any gradient but 'ste'"),
        ({"adder": amnn.adders.wrapping()}, "fixed-point products of up to 16 bits"),
        ({"multiplier": exact(numbers="uint4")}, "no negative values"),
    ],
)
def test_options_that_do_not_go_with_numbers_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        amnn.AMLinear(4, 2, **{"multiplier": multiplier_for(E4M3), **options})
