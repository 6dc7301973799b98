"""Attention in one kernel, against the same attention as separate products."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import amnn
from amnn.functional import attention as general
from amnn.functional import attention_kernel
from amnn.functional import scaled_dot_product_attention as attention
from amnn.multipliers import exact, truncated
from tests.cases import relative_error


class Block(nn.Module):
    def forward(self, *operands, **options):
        return nn.functional.scaled_dot_product_attention(*operands, **options)


def test_shares_of_the_peak_are_the_probabilities_times_the_scales():
    scores = (5 * torch.randn(3, 9, 40)).requires_grad_()
    scales = torch.randn(3, 1, 40).mul(4).exp()
    active = torch.rand(3, 9, 40) < 0.7
    active[1, 2] = False
    probabilities = scores.where(active, -1e30).softmax(-1) * active
    rows, divisors = attention_kernel.shares_of_peak(scores, probabilities, scales, active)
    torch.testing.assert_close(rows / divisors, probabilities * scales, rtol=1e-4, atol=0)
    assert {*torch.frexp(rows.amax(-1)).mantissa.flatten().tolist()} == {0, 0.5}
    grad = torch.randn_like(rows)
    found, wanted = (
        torch.autograd.grad(each, scores, grad, retain_graph=True) for each in (rows / divisors, probabilities * scales)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-3)


def options_for(masking, length, keys, dtype, device):
    padding = torch.rand(2, 1, 1, keys, device=device) > 0.3
    padding[0, ..., 60:] = False
    return {
        "none": {"scale": 0.2},
        "causal": {"is_causal": True},
        "lower right": {"attn_mask": causal_lower_right(length, keys)},
        "padding": {"attn_mask": padding, "is_causal": True},
        "added": {"attn_mask": torch.randn(keys, length, device=device).relu().log().to(dtype).T},
    }[masking]


@pytest.mark.parametrize("masking", ["none", "causal", "lower right", "padding", "added"])
@pytest.mark.parametrize(
    ("multiplier", "dtype", "sizes", "bounds"),
    [
        (lambda: truncated(8, 4), torch.float32, (150, 197, 64, 64), (0.0, 1.0)),
        (lambda: truncated(8, 8), torch.bfloat16, (70, 70, 128, 80), None),
        (lambda: truncated(8, 3, signed=True), torch.float16, (1, 130, 24, 7), (0.0, 0.6)),
        (lambda: exact((6, 4)), torch.float32, (33, 65, 10, 64), (-0.2, 0.9)),
        (lambda: exact(8), torch.float32, (100, 70, 72, 130), None),
    ],
)
def test_the_kernel_gives_the_bits_of_separate_products(gpu, monkeypatch, masking, multiplier, dtype, sizes, bounds):
    monkeypatch.setattr(attention_kernel, "_SCORES_AT_ONCE", 1)  # the backward pass of 150 queries takes two strips
    length, keys, width, value_width = sizes
    block = amnn.convert(Block(), multiplier(), quant=amnn.QuantConfig(ranges="token")).to(gpu).eval()
    if bounds is not None:
        block.am_mix.activation_range.set(bounds)
    separate = copy.deepcopy(block)
    separate.am_scores.kernel = separate.am_mix.kernel = "reference"
    shapes = (2, length, 6, width), (2, keys, 2, width), (2, keys, 2, value_width)
    operands = [torch.randn(shape, device=gpu, dtype=dtype).transpose(1, 2).requires_grad_() for shape in shapes]
    options = {"enable_gqa": True, **options_for(masking, length, keys, dtype, gpu)}
    with mock.patch.object(general, "attend", side_effect=AssertionError):
        found = block(*operands, **options)
    wanted = separate(*operands, **options)
    assert found.dtype == dtype and torch.equal(found, wanted)
    grad = torch.randn_like(found)
    for own, other in zip(*(torch.autograd.grad(out, operands, grad) for out in (found, wanted)), strict=True):
        assert (own - other).float().norm() <= (1e-4 if dtype == torch.float32 else 2e-2) * (other.float().norm() + 1)


def test_each_product_may_have_a_table_of_its_own(gpu):
    block = amnn.convert(Block(), truncated(8, 5), quant=amnn.QuantConfig(ranges="token")).to(gpu).eval()
    block.am_mix.multiplier = truncated(7, 3, signed=True)
    operands = torch.randn(3, 1, 2, 300, 32, device=gpu)
    with mock.patch.object(general, "attend", side_effect=AssertionError):
        found = block(*operands, is_causal=True)
    block.am_scores.kernel = block.am_mix.kernel = "reference"
    assert torch.equal(found, block(*operands, is_causal=True))


def test_a_cache_gives_the_last_token_what_the_whole_sequence_does(gpu):
    query, key, value = torch.randn(3, 2, 4, 100, 32, device=gpu)
    multiplier = truncated(8, 6).to(gpu)
    whole = attention(query, key, value, is_causal=True, multiplier=multiplier)
    assert torch.equal(attention(query[:, :, -1:], key, value, multiplier=multiplier), whole[:, :, -1:])
    plain = attention(query.cpu(), key.cpu(), value.cpu(), is_causal=True, multiplier=truncated(8, 6))
    assert relative_error(whole, plain) < 1e-3


def test_what_is_not_finite_reaches_just_the_queries_that_see_it(gpu):
    for position in (1, 2):
        operands = torch.randn(3, 1, 1, 20, 8, device=gpu)
        operands[position, ..., 12, 3] = torch.inf
        out = attention(*operands, is_causal=True, multiplier=exact())
        assert out[..., :12, :].isfinite().all() and out[..., 12:, :].isnan().all()
