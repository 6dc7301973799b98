"""Everything that is done to a whole model also works with `numbers`, with wide operands and with adders."""

import copy
import json
import pickle
import shutil
import subprocess

import pytest
import torch
from torch import nn

import amnn
from amnn import Levels, QuantConfig, adders
from amnn.circuits.adders import summed, terms_of
from amnn.circuits.logic import Logic
from amnn.deploy.replay import checking_export
from amnn.multipliers import exact, l_mul, mitchell, truncated
from tests.cases import relative_error
from tests.verilator import verilator_lint


def mac():
    """Returns a signed 5 x 5 unit that sets its product's lowest bit, around a sum of 16 bits."""
    logic = Logic(26)
    w, x, total = (terms_of(logic.inputs[first:end], signed=True) for first, end in ((0, 5), (5, 10), (10, 26)))
    product = summed(logic, [(logic.both(a, b), i * j) for a, i in x for b, j in w], 10)
    logic.outputs = summed(logic, [*terms_of([1, *product[1:]], signed=True), *total], 16)
    return amnn.Mac(logic, (5, 5), signed=True)


def learned_levels():
    return exact(numbers=(Levels([0, 1, 2, 3, 4, 6, 8, 12], learned=True), Levels(range(-7, 8, 2), learned=True)))


KINDS = {
    "fp8": lambda: {"multiplier": l_mul()},
    "mxfp6": lambda: {"multiplier": exact(numbers="float6_e2m3fn"), "quant": QuantConfig(block=4)},
    "bfloat16": lambda: {"multiplier": mitchell(numbers="bfloat16", subnormals=False)},
    "fp4 with an adder": lambda: {"multiplier": exact(numbers="float4_e2m1fn"), "adder": adders.saturating(14)},
    "learned levels": lambda: {"multiplier": learned_levels()},
    "wide": lambda: {"multiplier": truncated(12, 8)},
    "adder": lambda: {"multiplier": truncated(6, 2), "adder": adders.lower_part_or(18, 3)},
    "mac": lambda: {"multiplier": mac()},
}
HAVE_INTEGER_FORM = ["fp4 with an adder", "learned levels", "wide", "adder", "mac"]


def float_model():
    torch.manual_seed(1)
    return nn.Sequential(nn.Conv2d(2, 6, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(96, 3)).eval()


def calibrated(kind):
    model = amnn.convert(float_model(), **KINDS[kind]())
    x = torch.rand(64, 2, 4, 4)
    amnn.calibrate(model, x)
    return model, x


@pytest.mark.filterwarnings("ignore:the trainable table")
@pytest.mark.parametrize("kind", KINDS)
def test_models_adapt_retrain_and_come_back_whole_from_every_file(kind, tmp_path):
    model, x = calibrated(kind)
    wanted = float_model()(x)
    swapped = relative_error(model(x), wanted)
    adapted = copy.deepcopy(model)
    amnn.adapt(adapted, x, compensate=True)
    assert relative_error(adapted(x), wanted) < swapped < 0.4
    losses = amnn.retrain(model, x.split(16), epochs=6, lr=3e-4, outputs="values")
    assert losses[-1] < losses[0]

    out = model(x)
    amnn.save(model, tmp_path / "model.safetensors")
    assert torch.equal(amnn.load(float_model(), tmp_path / "model.safetensors")(x), out)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), out)
    manifest = json.loads(amnn.export(model, tmp_path / "export", x[:2]).read_text())
    assert (manifest["layers"][0]["adder"] is not None) == ("adder" in kind or kind == "mac")
    with checking_export(model, tmp_path / "export"):
        model(x)
    other, _ = calibrated("wide" if kind == "fp8" else "fp8")
    with pytest.raises((RuntimeError, ValueError), match="numbers="):
        other.load_state_dict(model.state_dict())


@pytest.mark.parametrize("kind", ["mxfp6", "learned levels", "adder"])
def test_a_compiled_model_has_the_same_outputs_and_gradients(kind):
    model, x = calibrated(kind)
    torch.compiler.reset()
    eager = model(x)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(compiled, eager)
    gradients = [torch.autograd.grad(out.square().sum(), model[0].weight) for out in (compiled, eager)]
    torch.testing.assert_close(*gradients)


def test_a_state_brings_its_own_netlist_and_levels_but_must_have_the_same_adder():
    pairs = [
        (truncated(12, 8), truncated(12, 14)),
        (exact(numbers=Levels([-3, -1, 1, 3])), exact(numbers=Levels([-2, -1, 1, 2]))),
    ]
    x = torch.randn(4, 8)
    for stored, present in pairs:
        first, second = (amnn.AMLinear(8, 2, multiplier=multiplier) for multiplier in (stored, present))
        first(x)
        second.load_state_dict(first.state_dict())
        assert torch.equal(second.eval()(x), first.eval()(x))
    second.adder = adders.wrapping(20)
    with pytest.raises(RuntimeError, match=r"state has adder=None, but the model has adder=wrapping\(bits=20\)"):
        second.load_state_dict(first.state_dict())


def test_screening_compares_with_exact_products_and_sums_of_the_same_operands():
    model, x = calibrated("adder")
    wanted = float_model()(x)
    candidates = {"wide": exact(10), "fp4": exact(numbers="float4_e2m1fn")}
    scores = amnn.screen(model, candidates, x, lambda model: relative_error(model(x), wanted))
    assert scores["wide"].exact_swapped < 0.01 < scores["fp4"].exact_swapped
    assert scores["wide"].swapped != scores["wide"].exact_swapped


@pytest.mark.skipif(not shutil.which("iverilog"), reason="needs Icarus Verilog")
@pytest.mark.filterwarnings("ignore:the trainable table", "ignore:the export gets no model.onnx")
@pytest.mark.parametrize("kind", HAVE_INTEGER_FORM)
def test_the_integer_network_follows_the_model_and_its_bench_passes(kind, tmp_path):
    pytest.importorskip("pyosys")
    runtime = pytest.importorskip("onnxruntime")
    model, x = calibrated(kind)
    if kind == "learned levels":
        model[3].activation_range.knots.data.normal_(0, 0.2)
        amnn.freeze(model)
    integer = amnn.integerize(model, x)
    errors = (integer(x) - model(x)).abs() / model(x).std()
    assert errors.median() < 0.005 and errors.max() < 0.3  # a narrow code that rounds the other way moves an output
    unit = amnn.Unit(4, "output_stationary" if kind in ("wide", "mac") else "weight_stationary", array_size=2)
    amnn.export(integer, tmp_path, x[:1], unit=unit)
    bench = subprocess.run(["sh", tmp_path / "bench/run.sh"], capture_output=True, text=True)
    assert bench.stdout.count("PASS") == 2, bench.stdout + bench.stderr
    if shutil.which("verilator"):
        assert verilator_lint(tmp_path, "--top-module", "testbench") == (0, "")
    assert (tmp_path / "model.onnx").exists() == (kind == "learned levels")
    if kind == "learned levels":
        (out,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x.numpy()})
        assert torch.equal(torch.from_numpy(out), integer(x))


@pytest.mark.parametrize(("kind", "message"), [("fp8", "wider than 16 bits"), ("mxfp6", "a block scale")])
def test_what_has_no_integer_form_is_named(kind, message):
    with pytest.raises(ValueError, match=message):
        amnn.integerize(*calibrated(kind))
