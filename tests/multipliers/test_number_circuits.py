"""The float and logarithmic families against their formulas, and files whose ports have `numbers`."""

import math
import shutil

import numpy as np
import pytest
import torch

import amnn
from amnn import Levels, Multiplier
from amnn.circuits import floats
from amnn.circuits.logic import Logic
from amnn.multipliers import exact, l_mul, logarithmic, mitchell, truncated_mantissa
from tests.icarus import icarus_words

E4M3 = "float8_e4m3fn"


def by_logarithms(added):
    def product(x, w):
        if x * w == 0:
            return 0
        (x_mantissa, x_exponent), (w_mantissa, w_exponent) = math.frexp(abs(x)), math.frexp(abs(w))
        whole, fraction = divmod(2 * x_mantissa + 2 * w_mantissa - 2 + added, 1)
        return math.copysign((1 + fraction) * 2 ** (x_exponent + w_exponent - 2 + whole), x * w)

    return product


def cut(value):
    step = 2.0 ** (max(math.frexp(value)[1], -5) - 2)
    return math.trunc(value / step) * step


def by_table_of_powers(x, w):
    if x * w == 0:
        return 0
    whole, fraction = divmod(round(4 * math.log2(abs(x * w))), 4)
    return math.copysign(round(2 ** (fraction / 4) * 8) / 8 * 2**whole, x * w)


@pytest.mark.parametrize(
    ("make", "formula"),
    [
        *((lambda name=name: exact(numbers=name), np.multiply) for name in ("float8_e5m2fnuz", "posit8_es1", "int5")),
        (lambda: exact(numbers=("ulog3_f0", "float6_e2m3fn")), np.multiply),
        (lambda: exact(numbers=(Levels([0, 1, 3, 7, 12]), Levels([3, 1, -1, -3]))), np.multiply),
        (lambda: mitchell(numbers=(E4M3, "float4_e2m1fn")), by_logarithms(0)),
        (lambda: l_mul(E4M3), by_logarithms(1 / 8)),
        (lambda: l_mul("float8_e3m4"), by_logarithms(1 / 8)),
        (lambda: l_mul("float4_e2m1fn", False), lambda x, w: by_logarithms(1 / 2)(x, w) * (min(abs(x), abs(w)) >= 1)),
        (lambda: truncated_mantissa(E4M3, kept=1), lambda x, w: cut(x) * cut(w)),
        (lambda: logarithmic(("ulog4_f1", "log5_f2"), precision=3), by_table_of_powers),
    ],
)
def test_families_follow_their_formulas(make, formula):
    multiplier = make()
    x_values, w_values = (numbers.values for numbers in multiplier.numbers)
    values = multiplier.values.numpy()[np.isfinite(x_values)][:, np.isfinite(w_values)]
    x_values, w_values = x_values[np.isfinite(x_values)], w_values[np.isfinite(w_values)]
    assert values.tolist() == [[formula(x, w) for w in w_values.tolist()] for x in x_values.tolist()]
    errors = values - np.outer(x_values, w_values)
    assert multiplier.metrics().mae == pytest.approx(np.abs(errors).mean())
    assert multiplier.is_exact() == (formula is np.multiply)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_floats_give_float32_products(dtype):
    x, w = (torch.randn(2, 3000) * 10 ** torch.empty(2, 3000).uniform_(-7, 3)).to(dtype)
    codes = [operand.view(torch.int16).numpy().astype(np.int64) % 65536 for operand in (x, w)]
    formulas = {exact(numbers=dtype): np.multiply, l_mul(dtype): by_logarithms(1 / 16)}
    for multiplier, formula in formulas.items():
        products = multiplier.products(*codes).astype(np.uint32).view(np.float32)
        assert products.tolist() == [formula(*pair) for pair in zip(x.tolist(), w.tolist(), strict=True)]


def test_the_float_adder_that_is_costed_rounds_as_ieee_does():
    generator = np.random.default_rng(0)
    left, right = (generator.normal(size=(2, 20000)) * 2.0 ** generator.integers(-20, 20, (2, 20000))).astype("f")
    right[:5000] = -left[:5000] * np.float32(1 + 2.0 ** -generator.integers(1, 30, 5000))
    left[-10:] = 0
    logic = Logic(64)
    logic.outputs = floats.float32_sum(logic, logic.inputs[:32], logic.inputs[32:])
    words = logic.results(*((values.view(np.uint32).astype(np.int64), 32) for values in (left, right)))
    np.testing.assert_array_equal(words.astype(np.uint32).view(np.float32), left + right)


# It flushes subnormals, and cuts the product's mantissa.
FLOAT_MULTIPLIER = """
module mine(input [7:0] a, input [7:0] b, output [{top}:0] p);
  wire [7:0] m = {{1'b1, a[2:0]}} * {{1'b1, b[2:0]}};
  wire signed [9:0] e = a[6:3] + b[6:3] + m[7] + {bias} - 14;
  wire [6:0] fraction = m[7] ? m[6:0] : m << 1;
  assign p[{top}] = a[7] ^ b[7];
  assign p[{top}-1:0] = !a[6:3] || !b[6:3] || e < 1 ? 0 : {{e[{exponent}-1:0], fraction[6-:{mantissa}]}};
endmodule
"""


@pytest.fixture
def mine(tmp_path):
    pytest.importorskip("pyosys")
    (tmp_path / "mine.v").write_text(FLOAT_MULTIPLIER.format(top=15, bias=127, exponent=8, mantissa=7))
    return tmp_path / "mine.v"


@pytest.mark.skipif(not shutil.which("iverilog"), reason="needs Icarus Verilog")
def test_a_float_multiplier_in_verilog_equals_icarus_on_every_pair(mine):
    multiplier = Multiplier.load(mine, numbers=E4M3, result="bfloat16")
    x, w = np.indices((256, 256)).reshape(2, -1)
    words = icarus_words(mine, "mine", [(x, 8), (w, 8)], 16)
    values = torch.from_numpy(words).short().view(torch.bfloat16).double().view(256, 256)
    is_used = multiplier.exact_values().isfinite()
    assert torch.equal(multiplier.values[is_used], values[is_used])

    multiplier.save(mine.with_name("Aligned.v"))
    aligned = icarus_words(mine.with_name("Aligned.v"), "Aligned", [(x[::7], 8), (w[::7], 8)], multiplier.output_bits)
    assert (aligned == multiplier.products(x[::7], w[::7]) % (1 << multiplier.output_bits)).all()


def test_operands_stay_within_what_a_narrow_result_holds(mine):
    mine.write_text(FLOAT_MULTIPLIER.format(top=7, bias=7, exponent=4, mantissa=3))
    multiplier = Multiplier.load(mine, numbers=E4M3, result=E4M3)
    assert multiplier.extra_repr().startswith(f"{E4M3} up to 20 x {E4M3} up to 20")
    layer = amnn.AMLinear(64, 8, multiplier=multiplier)
    x = torch.randn(16, 64)
    wanted = torch.nn.functional.linear(x, layer.weight, layer.bias)
    assert (layer(x) - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"numbers": "float6_e3m2fn"}, r"inputs have \(8, 8\) bits, but float6_e3m2fn"),
        ({"numbers": E4M3, "result": "float32"}, "output has 16 bits, but float32 has 32"),
        ({"numbers": E4M3}, "with result="),
        ({"numbers": E4M3, "result": "float16"}, "not the products of"),
        ({"numbers": "float8_e5m2", "result": "bfloat16"}, "not the products of"),
        ({"result": "bfloat16"}, "result= needs numbers="),
    ],
)
def test_formats_that_do_not_fit_a_circuit_are_named(mine, hints, message):
    with pytest.raises(ValueError, match=f"mine.v.*{message}"):
        Multiplier.load(mine, **hints)


def test_tables_of_values_of_fixed_point_and_of_bit_patterns_are_read_alike(tmp_path):
    wanted = exact(numbers=("float4_e2m1fn", "int3"))
    values = wanted.values.numpy()
    np.save(tmp_path / "values.npy", values.T)
    np.savetxt(tmp_path / "fixed.csv", 2 * values, "%d", ",")
    np.savetxt(tmp_path / "words.hex", values.astype(np.float16).view(np.uint16).ravel(), "%04x")
    for file, hints in (("values.npy", {"transpose": True}), ("fixed.csv", {}), ("words.hex", {"result": "float16"})):
        loaded = Multiplier.load(tmp_path / file, numbers=wanted.numbers, **hints)
        assert not loaded.errors().any()


@pytest.mark.parametrize("suffix", [".npz", ".v"])
def test_saved_multipliers_say_what_they_are(tmp_path, suffix):
    pytest.importorskip("pyosys")
    bare = Multiplier.from_function(lambda x, w: x * w + (x > 0), numbers=(Levels([0, 1, 2, 5]), "int3"))
    for multiplier in (l_mul("float6_e3m2fn"), bare, mitchell(numbers="bfloat16"), amnn.multipliers.truncated(12, 9)):
        multiplier.save(tmp_path / f"m{suffix}")
        assert Multiplier.load(tmp_path / f"m{suffix}").circuit_identity() == multiplier.circuit_identity()
    with pytest.raises(ValueError, match="leave out numbers="):
        Multiplier.load(tmp_path / f"m{suffix}", numbers="int8")
    with pytest.raises(ValueError, match="only .npz and .v"):
        bare.save(tmp_path / "m.csv")
