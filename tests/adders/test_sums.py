"""Sums through netlists and adders, against Python's integers."""

import copy
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import amnn
from amnn import Adder, Mac, QuantConfig, adders
from amnn.circuits.tap import tap_at
from amnn.deploy.description import golden_vectors
from amnn.kernels.sliced import sums as sliced
from amnn.multipliers import drum, exact, kulkarni, mitchell, perforated, truncated
from amnn.native import build
from tests.cases import random_multiplier, relative_error


def wrapped(value, bits, signed):
    half = signed << (bits - 1)
    return (value + half) % (1 << bits) - half


def lower_part_or(total, product, bits=22, lower=5, signed=True):
    carry = (total & product) >> (lower - 1) & 1
    return wrapped(
        ((total >> lower) + (product >> lower) + carry) << lower | (total | product) % (1 << lower), bits, signed
    )


def without_columns(x, w, columns=7, bits=(12, 9)):
    places = [(i, j) for i in range(bits[0]) for j in range(bits[1]) if i + j >= columns]
    return sum((x >> i & w >> j & 1) * (-1) ** ((i == bits[0] - 1) + (j == bits[1] - 1)) << (i + j) for i, j in places)


def check_sums(layer, x, multiply, add):
    """Compares a convolution's sums with those of the two functions, tap by tap. Returns the layer's output."""
    calls = []
    with layer.register_product_hook(lambda _, call, __: calls.append(call)):
        out = layer(x)
    vectors = golden_vectors(layer, calls[0])
    x_codes = vectors["input_codes"].tolist()
    w_codes = (
        layer.quantized(calls[0]).w.indices.permute(0, 3, 1, 2).int() + calls[0].settings.w_codes.lowest
    ).tolist()
    zero = calls[0].settings.x_codes.lowest + int(layer.quantized(calls[0]).x.grids[0, 0, 1])
    places = list(np.ndindex(out.shape))
    for image, output, row, column in places[:: len(places) // 25 + 1] + places[-1:]:
        total = 0
        for channel, i, j in np.ndindex(layer.weight.shape[1:]):
            source = output // (out.shape[1] // layer.groups) * layer.weight.shape[1] + channel
            code = x_codes[image][source][row * layer.stride[0] + i * layer.dilation[0]][column * layer.stride[1] + j]
            if not (layer.quant.skip_zeros and code == zero):
                total = add(total, multiply(code, w_codes[output][channel][i][j]))
        assert vectors["sums"][image, output, row, column] == total
    return out


def convolution(multiplier, adder=None, **options):
    return amnn.AMConv2d(6, 4, (3, 2), (2, 1), 1, (2, 1), 2, multiplier=multiplier, adder=adder, **options)


def test_a_wide_multiplier_with_an_approximate_adder_equals_python(backend_device):
    layer = convolution(truncated((12, 9), 7, signed=True), adders.lower_part_or(22, 5)).to(backend_device)
    for images in (1, 23):
        check_sums(layer, torch.randn(images, 6, 11, 9, device=backend_device), without_columns, lower_part_or)


@pytest.mark.parametrize("signed", [False, True, (False, True)])
def test_a_fixed_table_runs_as_its_gates_and_follows_a_table_that_is_loaded(device, signed):
    def check(table):
        lowest = multiplier.table_format.x_lowest, multiplier.table_format.w_lowest
        x = torch.randn(3, 6, 11, 9, device=device)
        add = partial(lower_part_or, signed=bool(multiplier.signed))
        check_sums(layer, x, lambda x, w: int(table[x - lowest[0], w - lowest[1]]), add)

    multiplier = truncated((6, 5), 3, signed)
    layer = convolution(multiplier, adders.lower_part_or(22, 5)).to(device)
    assert tap_at(layer.settings_for(layer.weight).datapath.tap).multiplier is not None
    check(multiplier.table)
    table = multiplier.table
    table[::3, 1::2] += 1
    multiplier.load_state_dict(amnn.Multiplier(table, signed).state_dict())
    check(table)


def test_the_gpus_form_of_the_kernel_gives_the_same_sums_on_the_cpu(monkeypatch):
    def for_gpu_words(base, circuit):
        return build.sliced_recipe(base._replace(flags=[*base.flags, "-DAMNN_GPU_WORDS"]), circuit)

    layers = [
        convolution(exact((9, 3), signed=True), adders.saturating(12)),
        convolution(random_multiplier((5, 4)), adders.truncated(14, 2), quant=QuantConfig(skip_zeros=True)),
        convolution(mitchell(numbers="bfloat16", subnormals=False)),
    ]
    x = torch.randn(23, 6, 11, 9)
    wanted = [layer(x) for layer in layers]
    monkeypatch.setattr(sliced, "sliced_recipe", for_gpu_words)
    monkeypatch.setattr(sliced, "_library", sliced._library.__wrapped__)
    assert all(torch.equal(layer.eval()(x), out) for layer, out in zip(layers, wanted, strict=True))


@pytest.mark.parametrize(
    ("adder", "signed", "add"),
    [
        (adders.wrapping(11), True, lambda total, product: wrapped(total + product, 11, True)),
        (adders.saturating(9), True, lambda total, product: min(max(total + product, -256), 255)),
        (adders.saturating(13), False, lambda total, product: min(total + product, 8191)),
        (adders.truncated(20, 3), True, lambda total, product: total + (product >> 3 << 3)),
        (adders.lower_part_or(22, 5), False, partial(lower_part_or, signed=False)),
    ],
)
def test_each_adder_takes_a_bare_table(device, adder, signed, add):
    multiplier = random_multiplier((6, 4), (signed, signed))
    table = multiplier.table.tolist()
    layer = convolution(multiplier, adder, quant=QuantConfig(skip_zeros=adder.bits == 20)).to(device)
    x = torch.randn(3, 6, 7, 6, device=device).clamp(min=-0.5)
    out = check_sums(layer, x, lambda x, w: table[x + 32 * signed][w + 8 * signed], add)
    layer.kernel = "reference"
    assert torch.equal(layer.eval()(x), out)
    assert pickle.loads(pickle.dumps(adder)) == adder


@pytest.mark.parametrize(
    "quant",
    [
        None,
        QuantConfig(scheme=(None, "table")),
        QuantConfig(scheme="offset", skip_zeros=True),
        QuantConfig(ranges="token"),
    ],
)
def test_an_exact_adder_changes_neither_outputs_nor_gradients(device, quant):
    plain = convolution(amnn.LearnedMultiplier(truncated(5, 2)), quant=quant).to(device)
    summed = copy.deepcopy(plain)
    summed.adder = adders.wrapping(24)
    x = torch.randn(2, 6, 7, 6, device=device, requires_grad=True)
    outputs = plain(x), summed(x)
    assert relative_error(*outputs) < 1e-5
    gradients = [
        torch.autograd.grad(out.sum(), [x, *layer.parameters()])
        for out, layer in zip(outputs, (plain, summed), strict=True)
    ]
    assert all(map(torch.equal, *gradients))


def test_attention_leaves_masked_taps_out_of_an_adders_sums(device):
    plain = amnn.convert(
        nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True).to(device), random_multiplier((5, 5))
    )
    summed = amnn.convert(copy.deepcopy(plain), plain.linear1.multiplier, adder=adders.wrapping(24))
    x = torch.randn(2, 6, 8, device=device)
    mask = nn.Transformer.generate_square_subsequent_mask(6, device=device)
    assert relative_error(summed(x, mask), plain(x, mask)) < 1e-5


@pytest.mark.parametrize("signed", [False, True, (False, True)])
def test_wide_sums_of_partial_products_run_as_tables_of_bytes(device, signed):
    layer = convolution(perforated((16, 11), 3, 1, signed)).to(device)
    x = torch.randn(2, 6, 7, 6, device=device)
    assert layer.kernel_for(x) == "byte tables"
    check_sums(layer, x, lambda x, w: x * (w & ~0b1110), lambda total, product: total + product)
    layer.multiplier = exact(16, signed)
    assert relative_error(layer(x.abs() * 0.9), nn.Conv2d.forward(plain_copy(layer), x.abs() * 0.9)) < 2e-4


def plain_copy(layer):
    plain = nn.Conv2d(6, 4, (3, 2), (2, 1), 1, (2, 1), 2, device=layer.weight.device)
    plain.weight, plain.bias = layer.weight, layer.bias
    return plain


@pytest.mark.parametrize("family", [partial(drum, kept=4), mitchell, kulkarni])
def test_wide_families_extend_the_narrow_ones(family):
    pytest.importorskip("pyosys")
    x, w = np.indices((256, 256))
    wide = family(12, signed=True)
    assert (wide.products(x + 2048 - 128, w + 2048 - 128) == family(8, signed=True).table.numpy()).all()
    if family is not kulkarni:  # these two look at leading bits alone, so they commute with shifts
        x, w = x[16:128, 16:128] | 1, w[16:128, 16:128] | 1
        scaled = wide.products((x << 4) + 2048, (w << 4) + 2048)
        assert (scaled == wide.products(x + 2048, w + 2048) << 8).all()


def test_metrics_are_exhaustive_or_state_their_error():
    whole = truncated((10, 4), 3).metrics()
    x, w = np.indices((1024, 16))
    errors = sum((x >> i & w >> j & 1) << (i + j) for i in range(3) for j in range(3 - i))
    assert (whole.mae, whole.wce, whole.standard_errors) == (errors.mean(), errors.max(), None)
    sampled = truncated((16, 9), 3).metrics()
    assert 0 < abs(sampled.mae - whole.mae) < 4 * sampled.standard_errors["mae"] < 0.01
    assert adders.truncated(9, 2).metrics().mae == 3


def test_overflows_are_counted():
    layer = amnn.AMLinear(3, 1, multiplier=exact(4, True), adder=adders.wrapping(8))
    layer.weight.data.fill_(1)
    x = torch.tensor([[1.0, 1, 1], [1, 1, 0], [-1, -1, -1], [1, 1, -1]])
    amnn.calibrate(layer, x, method="minmax")
    report = amnn.report(layer, x)
    assert report.overflows == 2 and "2 of 4 sums overflow" in report.summary()


def test_without_a_compiler_the_reference_runs_and_says_why(monkeypatch):
    layer = convolution(exact((9, 3), signed=True), adders.saturating(12))
    x = torch.randn(2, 6, 7, 6)
    wanted = layer(x)
    monkeypatch.setattr(
        sliced,
        "sliced_recipe",
        lambda base, text: build.sliced_recipe(base._replace(compiler=[shutil.which("false")]), text),
    )
    monkeypatch.setattr(sliced, "_library", sliced._library.__wrapped__)
    with pytest.warns(RuntimeWarning, match="plain reference for a netlist.*false failed"):
        assert torch.equal(layer.eval()(x), wanted)


@pytest.fixture
def written(tmp_path):
    pytest.importorskip("pyosys")

    def write(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


NARROW_ADDER = "module add(input {0} [5:0] s, input {0} [5:0] p, output {0} [6:0] o); assign o = s + {1}; endmodule"


@pytest.mark.parametrize("sign", ["", "signed"])
def test_a_narrow_adder_adds_the_low_bits_of_a_wide_sum(written, sign):
    second = "$signed(p | 6'd3)" if sign else "(p | 6'd3)"
    adder = Adder.load(written("add.v", NARROW_ADDER.format(sign, second)), bits=20)
    assert adder.extends_signs == bool(sign) and adder.metrics().mae == 1.5
    layer = convolution(exact(6, signed=True), adder)
    check_sums(layer, torch.randn(2, 6, 7, 6), lambda x, w: x * w, lambda total, product: total + (product | 3))


MACS = {
    "narrow": "input [3:0] a, b, c, output [7:0] r); assign r = (a * b | 1) + c;",
    "sum first": "input [15:0] c, input [3:0] a, b, output [15:0] r); assign r = (a * b | 1) + c;",
    "register": """input clk, reset, input [3:0] a, b, output reg [15:0] r); reg [7:0] p;
        always @(posedge clk or posedge reset) if (reset) {r, p} <= 0; else begin p <= a * b | 1; r <= r + p; end""",
}


@pytest.mark.parametrize("kind", MACS)
def test_whole_macs_load_run_and_are_stored(written, kind, tmp_path):
    mac = Mac.load(
        written("mac.v", f"module mac({MACS[kind]} endmodule"), ties={"reset": 0} if kind == "register" else {}
    )
    assert (mac.bits, bool(mac.signed), mac.metrics().mae) == ((4, 4), False, 0.75)
    check_sums(
        convolution(mac), torch.randn(2, 6, 7, 6), lambda x, w: x * w | 1, lambda total, product: total + product
    )
    mac.save(tmp_path / "again.v")
    assert Mac.load(tmp_path / "again.v").identity() == mac.identity()


def test_what_cannot_work_is_refused_by_name(written):
    mac = Mac.load(written("mac.v", f"module mac({MACS['narrow']} endmodule"))
    refusals = {
        "takes no other adder": lambda: convolution(mac, adders.wrapping()),
        "amnn.Mac.load": lambda: amnn.Multiplier.load(written("mac.v", f"module mac({MACS['narrow']} endmodule")),
        "a learned table has operands of up to 8 bits": lambda: amnn.LearnedMultiplier(exact(12)),
        "too wide for a table": lambda: exact(12).table,
        "the gate search needs": lambda: amnn.multipliers.realize(exact(12), 5.0),
        "the table scheme needs": lambda: convolution(exact(12), quant=QuantConfig(scheme=(None, "table"))),
        "granularity='kernel'": lambda: convolution(
            exact(), adders.wrapping(), quant=QuantConfig(granularity="kernel")
        ),
        "the slab kernel": lambda: convolution(exact(), adders.wrapping(), kernel="slab"),
        "from 2 to 60": lambda: adders.wrapping(64),
        "nothing like the sum": lambda: Adder.load(written("sub.v", NARROW_ADDER.format("", "~p * 5"))),
        "2 to 16 bits": lambda: exact(17),
    }
    for message, attempt in refusals.items():
        with pytest.raises(ValueError, match=message):
            attempt()
