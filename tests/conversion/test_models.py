"""Conversion of attention, subclasses and whole torchvision models."""

import copy
import os
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import amnn
from amnn.methods.retraining.recipe import logits
from amnn.multipliers import exact
from tests.cases import relative_error, small_model
from tests.replay import check_sums

EVERYTHING = ("conv", "linear", "attention")
models = torchvision.models
SWIN = {"patch_size": [4, 4], "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": [3, 3]}
QUICK = {
    "resnet18": models.resnet18,
    "mobilenet_v3_small": models.mobilenet_v3_small,
    "convnext": lambda: models.ConvNeXt(
        [models.convnext.CNBlockConfig(16, 32, 2), models.convnext.CNBlockConfig(32, None, 2)]
    ),
    "vit": lambda: models.VisionTransformer(64, 16, 2, 2, 32, 64),
    "swin": lambda: models.SwinTransformer(**SWIN),
    "swin_v2": lambda: models.SwinTransformer(**SWIN, block=models.swin_transformer.SwinTransformerBlockV2),
    "maxvit": lambda: models.MaxVit((64, 64), 8, 4, [16, 32], [1, 1], 8, 0.0),
}
FAMILIES = (
    "alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 maxvit_t mnasnet0_5 "
    "mobilenet_v2 mobilenet_v3_large regnet_x_400mf regnet_y_400mf resnet50 resnext50_32x4d wide_resnet50_2 "
    "shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32"
)


def enliven(model, x):
    """Weights and statistics with which every block matters, and noise does not grow from layer to layer."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.fill_(0.5), module.bias.fill_(1.0)
            if hasattr(module, "layer_scale"):
                module.layer_scale.fill_(0.5)
            if hasattr(module, "logit_scale"):
                module.logit_scale.fill_(1.0)
        model.train()(x)
    return model.eval()


def check_model(model, x):
    expected = enliven(model, x)(x).detach()
    lut = amnn.LearnedMultiplier(exact())
    amnn.calibrate(amnn.convert(model, lut, kinds=EVERYTHING), [x])
    report = amnn.report(model, x)
    assert not report.exact and report.approximate_share == 1
    with torch.no_grad():
        assert 0 < relative_error(model(x), expected) < 0.15
        lut.entries.zero_()
        broken = model(x)
        assert not broken.isfinite().all() or relative_error(broken, expected) > 0.5
        lut.entries.copy_(exact().table)
    optimizer = torch.optim.Adam(amnn.param_groups(model.train(), 1e-4))
    F.cross_entropy(logits(model(x)), torch.arange(len(x), device=x.device)).backward()
    optimizer.step()
    assert all(p.isfinite().all() for p in model.parameters()) and not torch.equal(lut.table.cpu(), exact().table)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", QUICK)
def test_quick_families(device, name):
    check_model(QUICK[name]().to(device), torch.randn(4, 3, 64, 64, device=device))


@pytest.mark.skipif(not os.environ.get("AMNN_TEST_FAMILIES"), reason="takes minutes; set AMNN_TEST_FAMILIES=1")
@pytest.mark.parametrize("name", FAMILIES.split())
def test_every_family(device, name):
    side = 299 if name == "inception_v3" else 224
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    check_model(models.get_model(name, **options).to(device), torch.randn(2, 3, side, side, device=device))


@pytest.mark.parametrize("name", ["vit", "swin", "swin_v2", "maxvit"])
def test_attention_blocks_keep_their_arithmetic_and_state(tmp_path, name):
    x = torch.randn(2, 3, 64, 64)
    model = enliven(QUICK[name](), x)
    expected, float_state, seen = model(x), copy.deepcopy(model.state_dict()), []
    amnn.convert(model, exact(), kinds=EVERYTHING).load_state_dict(float_state)
    with model.register_forward_hook(lambda _, __, out: seen.append(out)):
        amnn.calibrate(model, [x])  # which runs every product exactly
    assert relative_error(seen[0], expected) < 1e-4
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
    amnn.export(model, tmp_path, x[:1])
    assert check_sums(tmp_path) == len(amnn.report(model, x).layers)


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True, "bias": False}, {"kdim": 6, "vdim": 6, "add_bias_kv": True, "add_zero_attn": True}],
)
def test_multihead_attention(options):
    plain = nn.MultiheadAttention(16, 2, **options)
    converted = amnn.convert(copy.deepcopy(plain), exact(), kinds=EVERYTHING)
    q, k = torch.randn(5, 5, 16), torch.randn(5, 5, plain.kdim)
    mask = torch.ones(5, 5, dtype=torch.bool).triu(1)
    for inputs, call in [
        ((q, k, k), {"key_padding_mask": mask, "attn_mask": mask.expand(10, 5, 5), "average_attn_weights": False}),
        ((q, k, k), {"attn_mask": torch.randn(5, 5)}),
        ((q[0], k[0], k[0]), {"key_padding_mask": mask[2]}),
    ]:
        for found, expected in zip(copy.deepcopy(converted)(*inputs, **call), plain(*inputs, **call), strict=True):
            assert found.shape == expected.shape and relative_error(found, expected) < 0.03


@pytest.mark.filterwarnings("ignore:attention's own two products stay exact")
@pytest.mark.parametrize("causal", [False, True])
def test_exact_attention_is_the_same_with_and_without_its_weights(device, causal):
    block = amnn.convert(nn.MultiheadAttention(32, 2, batch_first=True).to(device, torch.bfloat16), exact())
    x = torch.randn(3, 9, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    outs = [block(x, x, x, need_weights=needed, is_causal=causal)[0] for needed in (False, True)]
    grads = [torch.autograd.grad(out, x, x.detach())[0] for out in outs]
    assert relative_error(*outs) < 0.05 and relative_error(*grads) < 0.05


def test_encoder_takes_no_exact_shortcut_and_what_stays_exact_is_named():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    x = torch.randn(2, 5, 16)
    with torch.no_grad():
        expected = encoder(x)
        with pytest.warns(UserWarning, match="attention's own two products stay exact"):
            amnn.calibrate(amnn.convert(encoder, exact(3), kinds="linear"), [x])
        assert relative_error(encoder(x), expected) > 0.02
    assert amnn.report(encoder, x).exact == {"layers.0.self_attn": 2 * 2 * 5 * 5 * 16}
    with pytest.warns(UserWarning, match=r"stay exact: 1; add 'conv_transpose'"):
        amnn.convert(nn.Sequential(nn.Conv2d(1, 1, 1), nn.ConvTranspose2d(1, 1, 1)), exact(), kinds="conv")


class Doubling(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Standardized(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), self.weight / self.weight.std(), self.bias, stride=2)


class Negated(nn.Linear):
    def forward(self, x):
        return F.linear(x, -self.weight, bias=self.bias)


class Manual(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


@pytest.mark.parametrize(
    "make",
    [
        lambda: Doubling(4, 4, 3),
        lambda: Standardized(4, 4, 3),
        lambda: Negated(6, 4),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3)),
    ],
)
def test_a_subclass_keeps_its_forward(tmp_path, device, make):
    layer, x = make().to(device), torch.randn(2, 4, 6, 6, device=device)
    own_class, expected = type(layer), layer(x)
    amnn.calibrate(amnn.convert(layer, exact()).eval(), [x])
    assert 1e-4 < relative_error(layer(x), expected) < 0.02 and type(layer).__name__ == own_class.__name__
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert hasattr(layer, "parametrizations") or torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    amnn.export(layer, tmp_path, x)
    assert check_sums(tmp_path) == 1


def test_a_subclass_that_cannot_be_reached_says_so():
    model, x = amnn.convert(nn.Sequential(Manual(4, 4), nn.Linear(4, 4)), exact()), torch.randn(2, 4)
    with pytest.warns(UserWarning, match="0 has a forward of its own, and it stays exact"):
        model(x)
        assert amnn.report(model, x).exact == {"0": 32}


def test_tied_frozen_and_repeated_layers():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    first.bias.requires_grad_(False)
    model = amnn.convert(nn.Sequential(first, second, first), exact())
    assert model[0] is model[2] and model[0].weight is model[1].weight and not model[0].bias.requires_grad
    with pytest.raises(ValueError, match="lazy"):
        amnn.convert(nn.LazyLinear(3), exact())


@pytest.mark.parametrize("fused", [False, True])
def test_folded_batch_norm(tmp_path, device, fused):
    x = torch.randn(4, 3, 64, 64, device=device)
    model = enliven(models.resnet18().to(device), x)
    expected, keys = model(x), set(model.state_dict())
    amnn.convert(amnn.fuse(model) if fused else model, exact(), fold_bn=True)
    amnn.calibrate(model, [x])
    assert relative_error(model(x), expected) < 0.1 and keys < set(model.state_dict())
    assert all(module.folded for module in model.modules() if isinstance(module, nn.BatchNorm2d))
    twin = copy.deepcopy(model)
    twin.bn1.bias.data += 1
    assert not torch.equal(twin(x), model(x))
    statistics = model.bn1.running_var.clone()
    model.train()(x).sum().backward()
    assert model.bn1.weight.grad.any() and torch.equal(model.bn1.running_var, statistics)


def test_export_holds_the_folded_weights(tmp_path):
    model, x = small_model(), torch.randn(4, 3, 8, 8)
    amnn.calibrate(amnn.convert(enliven(model, x), exact(), fold_bn=True), [x])
    amnn.export(model, tmp_path)
    arrays, gain = np.load(tmp_path / "layers/000.npz"), model[1].weight / (model[1].running_var + 1e-5).sqrt()
    weight = arrays["weight_codes"] * arrays["weight_scale"][..., None, None] + arrays["weight_offset"][..., None, None]
    assert relative_error(torch.tensor(weight), model[0].weight * gain[:, None, None, None]) < 0.01
    assert relative_error(torch.tensor(arrays["bias"]), (model[0].bias - model[1].running_mean) * gain + 1) < 1e-5
