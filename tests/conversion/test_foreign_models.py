"""Tiny random models from timm, Hugging Face and torchvision, and attention as people write it."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
import transformers as hf
from safetensors.torch import load_model, save_file
from torch import nn
from torch.nn import functional as F

import amnn
from amnn.deploy.replay import checking_export
from amnn.multipliers import exact, truncated

WIDTHS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def images(size=32):
    return torch.randn(2, 3, size, size)


def tokens():
    return {"input_ids": torch.randint(1, 50, (2, 8)), "attention_mask": torch.tensor([[1] * 8, [1] * 5 + [0] * 3])}


def gpt2(**options):
    config = hf.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, **options)
    return hf.GPT2LMHeadModel(config)


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_key_value_heads=1, **WIDTHS, **options))


def whisper():
    sides = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = hf.WhisperConfig(vocab_size=50, num_mel_bins=8, d_model=32, max_source_positions=8, **sides, **ids)
    batch = {"input_features": torch.randn(2, 8, 16), "decoder_input_ids": tokens()["input_ids"]}
    return hf.WhisperForConditionalGeneration(config), batch


def small_backbone():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 8, 3, 2))
    backbone.out_channels = 8
    return backbone


def detector():
    anchors = torchvision.models.detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    pool = torchvision.ops.MultiScaleRoIAlign(["0"], 4, 2)
    options = {"min_size": 32, "max_size": 48, "rpn_post_nms_top_n_test": 4, "box_batch_size_per_image": 4}
    pools = {"box_roi_pool": pool, "mask_roi_pool": pool}
    model = torchvision.models.detection.MaskRCNN(small_backbone(), 2, rpn_anchor_generator=anchors, **pools, **options)
    return model, [torch.rand(3, 32, 32), torch.rand(3, 32, 40)]


def segmenter():
    segmentation = torchvision.models.segmentation
    backbone = torchvision.models._utils.IntermediateLayerGetter(small_backbone(), {"2": "out"})
    return segmentation.FCN(backbone, segmentation.fcn.FCNHead(8, 3)), images()


MODELS = {
    "timm vit": lambda: (timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1, embed_dim=48), images()),
    "timm efficientnet": lambda: (timm.create_model("test_efficientnet"), images(64)),
    "vit": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(image_size=32, num_labels=20, **WIDTHS)),
        {"pixel_values": images()},
    ),
    "distilbert": lambda: (
        hf.DistilBertForMaskedLM(hf.DistilBertConfig(vocab_size=50, dim=32, n_layers=1, n_heads=2, hidden_dim=32)),
        hf.BatchEncoding(tokens()),
    ),
    "gpt2": lambda: (gpt2(), tokens()),
    "gpt2 eager": lambda: (gpt2(attn_implementation="eager"), tokens()),
    "llama": lambda: (llama(), tokens()),
    "llama eager": lambda: (llama(attn_implementation="eager"), tokens()),
    "whisper": whisper,
    "detector": detector,
    "segmenter": segmenter,
}


def output(model, batch):
    if isinstance(batch, list):  # the boxes jump with any change, so this is what decides them
        return model.rpn.head([model.backbone(model.transform(batch)[0].tensors)])[1][0]
    out = model(batch) if isinstance(batch, torch.Tensor) else model(**batch)
    return out if isinstance(out, torch.Tensor) else next(iter(out.values()))


def distance(found, wanted):
    return float(((found - wanted).norm() / wanted.norm()).detach())


@pytest.mark.parametrize("name", MODELS)
def test_every_product_converts(name, tmp_path):
    plain, batch = MODELS[name]()
    for norm in (module for module in plain.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1.0
    output(plain.train(not isinstance(batch, list)), batch)
    wanted, model = output(plain.eval(), batch), amnn.convert(copy.deepcopy(plain), exact(), kinds="all")
    amnn.calibrate(model, [batch])
    found = amnn.report(model, batch)
    assert found.approximate_share >= 0.99, found.exact
    close = distance(output(model, batch), wanted)
    assert close < (0.3 if "efficientnet" in name else 0.06)
    amnn.export(model, tmp_path, batch)
    with checking_export(model, tmp_path):
        output(model, batch)

    before, optimizer = output(model, batch), torch.optim.SGD(model.parameters(), 0.01)
    output(model.train(not isinstance(batch, list)), batch).square().mean().backward()
    optimizer.step()
    assert 0 < distance(output(model.eval(), batch), before) < torch.inf
    amnn.calibrate(amnn.convert(plain, amnn.Multiplier(torch.zeros(256, 256)), kinds="all"), [batch], method="minmax")
    assert not distance(output(plain, batch), wanted) < 0.5


def test_the_first_kinds_convert_what_they_did_and_warn_of_the_rest():
    with pytest.warns(UserWarning) as seen:
        model = amnn.convert(gpt2(), exact(), kinds=["conv", "linear", "attention"])
    assert [name for name, layer in model.named_modules() if hasattr(layer, "multiplier")] == ["lm_head"]
    assert all(any(kind in str(w.message) for w in seen) for kind in ("'hf_conv1d'", "'written_attention'"))


@pytest.mark.parametrize("make", [gpt2, llama])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generate_with_a_cache(make, attention):
    plain, batch = make(attn_implementation=attention).eval(), {"input_ids": tokens()["input_ids"]}
    model = amnn.convert(copy.deepcopy(plain), exact(8, True), kinds="all", quant=amnn.QuantConfig(ranges="token"))
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(**batch, **options, pad_token_id=0)
    assert distance(torch.stack(found.logits, 1), plain(found.sequences).logits[:, -4:-1]) < 0.05


@pytest.mark.parametrize("make", [gpt2, llama])
@pytest.mark.parametrize("learned", [False, True])
def test_safetensors_with_a_shared_table(make, learned, tmp_path):
    def converted(model, multiplier):
        return amnn.convert(model, amnn.LearnedMultiplier(multiplier) if learned else multiplier, kinds="all").eval()

    model, batch = converted(make(), truncated(8, 6)), tokens()
    amnn.calibrate(model, batch)
    model.save_pretrained(tmp_path)
    again = converted(type(model).from_pretrained(tmp_path), exact())
    load_model(again, tmp_path / "model.safetensors")
    assert torch.equal(again(**batch).logits, model(**batch).logits)
    save_file(model.base_model.state_dict(), tmp_path / "plain.safetensors")
    assert torch.equal(pickle.loads(pickle.dumps(model))(**batch).logits, model(**batch).logits)


def test_fold_bn_reaches_timms_norms():
    model, x = timm.create_model("test_efficientnet"), images(64)
    model(x)
    wanted = model.eval()(x)
    amnn.convert(model, exact(), fold_bn=True)
    assert all(norm.folded for norm in model.modules() if isinstance(norm, nn.BatchNorm2d))
    with amnn.bypassed(model):
        assert distance(model(x), wanted) < 1e-4


class ByOperator(nn.Module):
    def forward(self, q, k, v):
        return (q @ k.mT / 2).masked_fill(~torch.ones(5, 5, dtype=torch.bool).tril(), -torch.inf).softmax(-1) @ v


class ByEinsum(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Softmax(-1)

    def forward(self, q, k, v):
        scores = torch.einsum("b h i d, b h j d -> b h i j", q, k) / 2 + torch.full((5, 5), -1e9).triu(1)
        return torch.einsum("bhij,bhjd->bihd", self.attend(scores), v).transpose(1, 2)


class ByBmm(nn.Module):
    def _scores(self, q, k):
        return torch.baddbmm(torch.full((5, 5), -1e9).triu(1), q, k.mT, alpha=0.5)

    def forward(self, q, k, v):
        return torch.bmm(F.softmax(self._scores(q.flatten(0, 1), k.flatten(0, 1)), -1), v.flatten(0, 1)).view_as(v)


class ByFunction(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("kind", [ByOperator, ByEinsum, ByBmm, ByFunction])
def test_attention_gives_one_result_however_it_is_written(kind):
    inputs, table = tuple(torch.randn(3, 2, 3, 5, 4)), truncated(8, 7)
    model = amnn.convert(kind(), table, kinds="all").eval()
    amnn.calibrate(model, [(inputs, None)])
    wanted = amnn.functional.scaled_dot_product_attention(*inputs, is_causal=True, multiplier=table)
    torch.testing.assert_close(model(*inputs), wanted)
    found = amnn.report(model, inputs)
    assert (found.approximate_products, found.exact_products) == (6 * 4 * (25 + 15), 0)
