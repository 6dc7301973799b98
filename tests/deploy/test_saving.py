"""`amnn.save` and `amnn.load`."""

import copy

import pytest
import torch
import transformers as hf
from safetensors import safe_open
from safetensors.torch import save_file

import amnn
from amnn.multipliers import drum, exact, inverting, truncated
from tests.cases import small_model
from tests.conversion.test_foreign_models import MODELS, gpt2, llama, output, tokens

X = torch.linspace(-2, 2, 8 * 3 * 8 * 8).view(8, 3, 8, 8).sin()
CONVERSIONS = {
    "a netlist and an override": lambda: {"multiplier": drum(5, 3), "overrides": {"6": exact()}, "skip": "3.0"},
    "folded, own copies": lambda: {"multiplier": amnn.LearnedMultiplier(inverting()), "fold_bn": True, "share": False},
    "learned ranges": lambda: {
        "multiplier": amnn.LearnedMultiplier(truncated(4, 2), keep_zeros=True),
        "quant": amnn.QuantConfig(scheme=("offset", "table"), ranges="learned", granularity="tensor"),
        "gradient": amnn.gradients.Difference(2),
    },
    "a circuit": lambda: {"multiplier": amnn.LearnedCircuit(4, budget=300), "gradient": (torch.ones(16, 16),) * 2},
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_float_model_becomes_the_saved_one(name, device, tmp_path):
    x = X.to(device)
    model = amnn.convert(small_model().to(device).eval(), **CONVERSIONS[name]())
    amnn.calibrate(model, [x])
    amnn.adapt(model, [x], compensate=True)
    amnn.save(model, tmp_path / "m.safetensors")
    loaded = amnn.load(small_model().to(device).eval(), tmp_path / "m.safetensors")
    assert torch.equal(loaded(x), model(x))
    assert loaded[0].multiplier.circuit_identity() == model[0].multiplier.circuit_identity()
    gradients = [torch.autograd.grad(own(x).sum(), list(own.parameters())) for own in (loaded, model)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", ["gpt2", "llama eager", "vit", "whisper"])
@pytest.mark.parametrize("way", ["file", "folder", "shards"])
def test_hugging_face_models(name, way, tmp_path):
    plain, batch = MODELS[name]()
    model = amnn.convert(copy.deepcopy(plain).eval(), truncated(6, 3, True))
    amnn.calibrate(model, [batch])
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    if way == "file":
        amnn.save(model, path := tmp_path / "m.safetensors")
    else:
        model.save_pretrained(path := tmp_path, max_shard_size="100KB" if way == "shards" else "1GB")
    assert torch.equal(output(amnn.load(plain.eval(), path), batch), output(model, batch))


def test_tied_weights_and_a_shared_table_are_stored_once_and_stay_so(tmp_path):
    amnn.save(amnn.convert(gpt2(), exact()), tmp_path / "m.safetensors")
    with safe_open(tmp_path / "m.safetensors", "pt") as file:
        keys = list(file.keys())
    assert sum(key.endswith("_table") for key in keys) == 1 and "lm_head.weight" not in keys
    loaded = amnn.load(gpt2(), tmp_path / "m.safetensors")
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert loaded.lm_head.multiplier is loaded.transformer.h[0].attn.am_mix.multiplier
    assert loaded(**tokens()).logits.isfinite().all()


def test_a_file_that_does_not_fit_leaves_the_model_as_it_was(tmp_path):
    amnn.save(amnn.convert(gpt2(), exact()), tmp_path / "gpt2.safetensors")
    amnn.save(amnn.convert(llama(), exact()), tmp_path / "llama.safetensors")
    save_file(llama().state_dict(), tmp_path / "float.safetensors")
    save_file({}, tmp_path / "newer.safetensors", {"amnn_version": "2"})
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "llama.safetensors").read_bytes()[:999])
    config = llama().config
    config.vocab_size = 60
    model = hf.LlamaForCausalLM(config)
    before = repr(model)
    for name, message in [
        ("gpt2.safetensors", "which the model lacks"),
        ("llama.safetensors", r"has the shape \[50, 32\], not \[60, 32\]"),
        ("float.safetensors", "float model"),
        ("newer.safetensors", "upgrade amnn"),
        ("cut.safetensors", "no readable safetensors"),
        ("", "neither model.safetensors"),
    ]:
        with pytest.raises(ValueError, match=message):
            amnn.load(model, tmp_path / name)
    assert repr(model) == before
