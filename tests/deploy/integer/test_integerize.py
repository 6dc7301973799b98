import copy
import json
import pickle
import re
import shutil
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import amnn
from amnn.multipliers import exact, inverting, mitchell, truncated
from tests.training.runs import ROOT

TABLE = amnn.QuantConfig(scheme=(None, "table"), ranges="learned")
needs_icarus = pytest.mark.skipif(not shutil.which("iverilog"), reason="needs Icarus Verilog")


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6(), nn.MaxPool2d(3, 2, 1, ceil_mode=True)
        )
        self.left = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 2, 2, 4, padding_mode="reflect"), nn.BatchNorm2d(8))
        self.right = nn.Sequential(
            nn.Conv2d(8, 4, 1), nn.SiLU(inplace=True), nn.AvgPool2d(3, 1, 1, count_include_pad=False)
        )
        self.gate, self.line, self.head = nn.Conv2d(12, 12, 1), nn.Conv1d(14, 6, 2), nn.Linear(18, 5)

    def forward(self, x):
        x = self.stem(x)
        y = self.left(x)
        y += x
        x = torch.cat([y.relu_(), self.right(x)], 1)
        x = x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()
        x = F.pad(torch.cat(x[:, :, ::2, 1:].chunk(2, 1)[::-1], 1), (0, 0, 0, 1, 1, 1))
        x = self.line(F.adaptive_avg_pool2d(x.transpose(2, 3), 2).flatten(2) / 2 - 0.1)
        return self.head(F.dropout(x.flatten(1), 0.5, self.training))


def trained(multiplier, model=None, **options):
    model, x = model or Everything(), torch.randn(16, 3, 10, 10)
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum, norm.weight.data = 1.0, torch.tensor([1, -1, 0, 1e-12, 2, 0.5, 1, 1])[: norm.num_features]
        nn.init.normal_(norm.bias, 0.3, 0.2)
    model(x)
    amnn.calibrate(amnn.convert(model, multiplier, kinds="all", **options).eval(), [x])
    return model, x


def by_onnx_runtime(folder, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return torch.from_numpy(
        onnxruntime.InferenceSession(folder / "model.onnx", options).run(None, {"input": x.numpy()})[0]
    )


def bench(folder, *layers):
    return subprocess.run(["sh", folder / "bench/run.sh", *layers], capture_output=True, text=True)


CASES = {
    "full rank, folded": lambda: trained(mitchell(6), fold_bn=True),
    "signed, mixed": lambda: trained(truncated(5, 2, True), overrides={"stem.0": exact((6, 3))}),
    "offset": lambda: trained(
        amnn.LearnedMultiplier(exact(5)), quant=amnn.QuantConfig(scheme="offset", granularity="tensor")
    ),
    "table scheme": lambda: trained(inverting((5, 3)), quant=TABLE),
}


@pytest.mark.parametrize("case", CASES)
def test_follows_the_trained_model_and_others_give_its_bits(case, tmp_path):
    model, x = CASES[case]()
    amnn.adapt(model, [x])
    before, integer = model(x), amnn.integerize(model, [x[:9], (x[9:], None)])
    assert torch.equal(model(x), before)
    values = integer.with_every_value()(x)
    assert {value.dtype for n, value in values.items() if 0 <= n < len(integer.steps) - 1} == {torch.int32}
    # One value that rounds the other way changes an image's result. A wrong step would change those of all images.
    assert (integer(x) - before).abs().amax(1).quantile(0.25) < 0.05 * before.std(0).mean()
    amnn.export(integer, tmp_path, x[:2])
    onnx.checker.check_model(graph := onnx.load(tmp_path / "model.onnx"), full_check=True)
    assert [opset.domain for opset in graph.opset_import] == [""]
    wild = torch.cat([x, 30 * x[:3]])
    assert torch.equal(by_onnx_runtime(tmp_path, wild), integer(wild))
    if shutil.which("iverilog"):
        result = bench(tmp_path)
        assert result.returncode == 0 and result.stdout.count("PASS") == 6, result.stdout + result.stderr


def small():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(256, 3))


@pytest.mark.parametrize("signed", [False, True])
def test_accumulators_wrap(signed, tmp_path):
    model, x = trained(exact(4, signed), small())
    wide = amnn.integerize(model, [x])
    bits = max(wide.narrowest_accumulators.values())
    assert torch.equal(amnn.integerize(model, [x], accumulator_bits=bits)(x), wide(x))
    narrow = amnn.integerize(model, [x], accumulator_bits=bits - 1)
    assert not torch.equal(narrow(x), wide(x))
    amnn.export(narrow, tmp_path, x)
    assert torch.equal(by_onnx_runtime(tmp_path, x), narrow(x))
    assert not shutil.which("iverilog") or bench(tmp_path).returncode == 0


@needs_icarus
def test_the_bench_fails_for_one_wrong_gate_or_weight(tmp_path):
    model, x = trained(truncated(4, 2), small())
    amnn.export(amnn.integerize(model, [x]), tmp_path, x[:1] * 0)
    assert bench(tmp_path).returncode == 0
    for file, pattern, change in [("table_0.v", " & ", " | "), ("bench/001/weights.hex", r"(?m)^[1-9]$", "0")]:
        text = (tmp_path / file).read_text()
        (tmp_path / file).write_text(re.sub(pattern, change, text, count=1))
        assert (result := bench(tmp_path)).returncode != 0 and "FAIL" in result.stdout
        (tmp_path / file).write_text(text)


@pytest.mark.parametrize(
    "layers, options, message",
    [
        ([nn.Conv2d(3, 4, 3), nn.Sequential(nn.GroupNorm(2, 4))], {}, "1.0: group_norm has no integer form"),
        ([nn.Conv2d(3, 4, 3), nn.Softmax(1)], {}, "1: softmax"),
        ([nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)], {"skip": "0"}, "0: conv2d .* convert this layer too"),
        ([nn.Conv2d(3, 4, 3)], {"quant": amnn.QuantConfig(granularity="kernel")}, "0: a scale per kernel"),
        ([nn.Upsample(12, mode="bilinear"), nn.Conv2d(3, 4, 3)], {}, "0: upsample_bilinear"),
        ([nn.ZeroPad2d(55), nn.Flatten(), nn.Linear(43200, 2)], {}, "2: its sums of 43200 products .* overflow"),
    ],
)
def test_what_has_no_integer_form_is_named(layers, options, message):
    model, x = trained(exact(), nn.Sequential(*layers), **options)
    with pytest.raises(ValueError, match=f"cannot integerize {message}"):
        amnn.integerize(model, [x])


def test_a_bias_that_would_overflow_is_named():
    model, x = trained(exact(), nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)))
    model[0].bias.data[2] = 1e12
    with pytest.raises(ValueError, match="bias of channel 2 would overflow"):
        amnn.integerize(model, [x])


def test_copies_and_stored_models():
    (model, x), other = trained(truncated(4, 2), small()), trained(truncated(4, 2), small())
    integer, second = amnn.integerize(model, [x]), amnn.integerize(other[0], [2 * x])
    second.load_state_dict(integer.state_dict())
    assert all(
        torch.equal(own(x), integer(x)) for own in (second, copy.deepcopy(integer), pickle.loads(pickle.dumps(integer)))
    )
    stored, x, expected = torch.load(ROOT / "tests/fixtures/integer_v1.pt", weights_only=False)
    assert torch.equal(stored(x), expected) and torch.equal(
        by_onnx_runtime(ROOT / "tests/fixtures/export_v2/integer", x), expected
    )
    with pytest.raises(ValueError, match="integerized for inputs of shape"):
        stored(x[..., 1:])


def test_an_earlier_export_survives_a_failure_and_is_then_replaced(tmp_path, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    model, x = trained(truncated(4, 2), small())
    amnn.export(amnn.integerize(model, [x]), tmp_path, x[:1])
    before, replace, moves = contents(), type(tmp_path).replace, []

    def failing(source, target):
        moves.append(target)
        if "new" in source.parts and target == tmp_path / "manifest.json":
            raise OSError("the disk is full")
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(type(tmp_path), "replace", failing)
        amnn.export(model, tmp_path, x)
    assert contents() == before and len(moves) > len(before)
    (tmp_path / ".partial-killed/new").mkdir(parents=True)
    amnn.export(model, tmp_path, x)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["layers", "manifest.json", "norms", "table_0.npz"]


def test_a_plain_export_holds_its_norms_and_names_the_rest(tmp_path):
    model, _ = trained(exact(), nn.Sequential(*small(), nn.LayerNorm(3)))
    with pytest.warns(UserWarning, match=r"leaves out these parameters: 5.weight, 5.bias$"):
        (norm,) = json.loads(amnn.export(model, tmp_path).read_text())["norms"]
    arrays = np.load(tmp_path / norm["arrays"])
    assert (norm["name"], norm["eps"]) == ("1", 1e-5)
    assert all(
        np.array_equal(arrays[key], model[1].state_dict()[key])
        for key in ("weight", "bias", "running_mean", "running_var")
    )
