"""Products that a module's own code writes out: attention, and `F.linear` on a layer's weight."""

import copy
import functools
import inspect
import threading

import pytest
import timm
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import amnn
from amnn.multipliers import exact, inverting, truncated
from tests.cases import relative_error
from tests.conversion.test_foreign_models import WIDTHS, gpt2, llama

attention = amnn.functional.scaled_dot_product_attention


def with_sinks(**options):
    sizes = {"head_dim": 16, "num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 1}
    return hf.GptOssForCausalLM(hf.GptOssConfig(vocab_size=50, **WIDTHS, **sizes, **options))


@pytest.mark.parametrize("make", [gpt2, llama, with_sinks])
@pytest.mark.parametrize("quant", [None, amnn.QuantConfig(ranges="moving", granularity="tensor")])
@pytest.mark.parametrize("multiplier", [amnn.Multiplier(truncated(5, 2).table + 3), inverting((5, 4))], ids=["a", "b"])
def test_a_token_depends_neither_on_later_ones_nor_on_its_batch(make, quant, multiplier, device):
    model = amnn.convert(make(attn_implementation="eager").to(device).eval(), copy.deepcopy(multiplier), quant=quant)
    ids = torch.randint(50, (3, 12), device=device)
    amnn.calibrate(model, [{"input_ids": ids}])
    changed = torch.cat([ids[:, :6], ids[:, 6:].flip(0).flip(1)], 1)
    with torch.no_grad():
        whole = model(ids).logits
        torch.testing.assert_close(model(changed).logits[:, :6], whole[:, :6], rtol=0, atol=1e-6)
        torch.testing.assert_close(model(ids[1:2]).logits, whole[1:2], rtol=0, atol=1e-5)
        cache = model(ids[:, :11], use_cache=True).past_key_values
        torch.testing.assert_close(model(ids[:, 11:], past_key_values=cache).logits, whole[:, 11:], rtol=0, atol=1e-5)
    (mix,) = (layer for name, layer in amnn.report(model, {"input_ids": ids}).layers.items() if "am_mix" in name)
    assert mix.products == 3 * 32 * (12 * 13 // 2)


@pytest.mark.parametrize("ranges", [None, [(-3, 3), None, (0, 1), None]])
def test_the_function_is_causal_and_takes_torchs_causal_bias(ranges):
    q, k, v = torch.randn(3, 1, 2, 6, 8)
    options = {"multiplier": exact(8, True), "ranges": ranges}
    whole = attention(q, k, v, is_causal=True, **options)
    assert relative_error(whole, F.scaled_dot_product_attention(q, k, v, is_causal=True)) < 0.03
    first = attention(q[:, :, :3], k[:, :, :3], v[:, :, :3], is_causal=True, **options)
    last = attention(q[:, :, 3:], k, v, causal_lower_right(3, 6), **options)
    torch.testing.assert_close(torch.cat([first, last], 2), whole)


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_chooses_columns_for_a_table_that_needs_it(is_causal, device):
    shuffled = amnn.LearnedMultiplier(amnn.Multiplier(exact(7).table[:, torch.randperm(128)])).to(device)
    operands = torch.randn(3, 2, 2, 6, 8, device=device, requires_grad=True)
    found = attention(*operands, is_causal=is_causal, multiplier=shuffled)
    wanted = F.scaled_dot_product_attention(*operands, is_causal=is_causal)
    gradients = [torch.autograd.grad(out.square().sum(), operands)[0] for out in (found, wanted)]
    assert relative_error(found, wanted) < 0.05 and relative_error(*gradients) < 0.25


@pytest.mark.parametrize("way", ["cast", "autocast"])
def test_scores_beyond_float16(way, device):
    q, k, v = (torch.randn(1, 1, 4, 64, device=device) + shift for shift in (40, 40, 0))
    wanted = attention(*(x.half().float() for x in (q, k, v)), multiplier=exact(8, True))
    with torch.autocast(device, torch.float16, enabled=way == "autocast"):
        assert relative_error(attention(q.half(), k.half(), v.half(), multiplier=exact(8, True)), wanted) < 0.02


class Block(nn.Module):
    def __init__(self, way="plain"):
        super().__init__()
        self.qkv, self.way = nn.Linear(8, 24), way
        self.register_buffer("frequencies", torch.rand(8))

    def core(self, x):
        q, k, v = F.linear(x, self.qkv.weight, self.qkv.bias).chunk(3, -1)
        angles = torch.arange(5.0)[:, None] @ self.frequencies.clone()[None]
        scores = (q * angles.cos()) @ k.mT + torch.full((5, 5), -1e9).triu(1)
        return (v.mT @ scores.softmax(-1).mT).mT if self.way == "transposed" else scores.softmax(-1) @ v

    def forward(self, x):
        if self.way in ("reentrant", "not reentrant"):
            return checkpoint(lambda inner: self.core(inner), x, use_reentrant=self.way == "reentrant")
        return self.core(x)


def results_of(way):
    torch.manual_seed(0)
    model, x = nn.Sequential(Block(way)), torch.randn(2, 5, 8, requires_grad=True)
    amnn.convert(model, amnn.LearnedMultiplier(truncated(5, 2, True)))
    out = model(x)
    out.square().sum().backward()
    counts = amnn.report(model, x)
    assert [layer.products for layer in counts.layers.values()] == [10 * 8 * 24, 2 * 25 * 8, 2 * 15 * 8]
    assert counts.exact == {"0": 5 * 8}  # the rotary angles
    return out, x.grad, *(parameter.grad for parameter in model.parameters())


@pytest.mark.parametrize("way", ["transposed", "reentrant", "not reentrant"])
def test_one_result_however_it_is_written(way):
    torch.testing.assert_close(results_of(way), results_of("plain"))


def test_a_parent_that_uses_its_layers_weights():
    model, x = timm.create_model("eva02_tiny_patch14_224", img_size=28, depth=1).eval(), torch.randn(2, 3, 28, 28)
    wanted, signature = model(x), inspect.signature(model.blocks[0].attn.forward)
    amnn.calibrate(amnn.convert(model, exact(8, True)), [x])
    assert not amnn.report(model, x).exact and 0 < relative_error(model(x), wanted) < 0.05
    assert inspect.signature(model.blocks[0].attn.forward) == signature


@pytest.mark.parametrize("way", ["accelerate", "closure"])
def test_layers_whose_forward_has_been_wrapped(way):
    plain, x = nn.Sequential(nn.Linear(8, 8), Block()), torch.randn(2, 5, 8)
    model = copy.deepcopy(plain)
    for module in model:
        if way == "accelerate":
            hooks = pytest.importorskip("accelerate.hooks")
            hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
        else:
            module.forward = functools.partial(lambda forward, x: forward(x), module.forward)
    assert torch.equal(*(amnn.convert(own, truncated(4, 2))(x) for own in (model, plain)))


def test_two_threads_in_one_layer_with_a_forward_of_its_own():
    both_inside = threading.Barrier(2)

    class Waiting(nn.Linear):
        def forward(self, x, waits=False):
            if waits:
                both_inside.wait(10)
            return F.linear(x, self.weight)

    layer, x, results = amnn.convert(Waiting(4, 4).eval(), truncated(4, 3)), torch.randn(3, 4), []
    amnn.calibrate(layer, [x])
    threads = [threading.Thread(target=lambda: results.append(layer(x, True))) for _ in range(2)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert len(results) == 2 and all(torch.equal(result, layer(x)) for result in results)


def test_fused_experts_are_named_and_counted():
    config = hf.MixtralConfig(vocab_size=50, num_key_value_heads=2, num_local_experts=4, **WIDTHS)
    with pytest.warns(UserWarning, match="stay exact: model.layers.0.mlp.experts"):
        model = amnn.convert(hf.MixtralForCausalLM(config).eval(), exact(8, True))
    counts = amnn.report(model, {"input_ids": torch.randint(50, (2, 10))})
    assert counts.exact["model.layers.0.mlp.experts"] == 20 * 2 * 3 * 32 * 64  # tokens, experts each, matrices
