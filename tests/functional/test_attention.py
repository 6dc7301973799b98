from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import amnn
from amnn.functional import attention as in_strips
from amnn.functional import scaled_dot_product_attention as attention
from amnn.multipliers import exact
from tests.cases import random_multiplier, relative_error
from tests.nn.contract import quantize


def operands(device="cpu", heads=4):
    shapes = (2, 4, 6, 8), (2, heads, 7, 8), (2, heads, 7, 5)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("case", ["plain", "boolean", "additive", "causal", "scale", "grouped"])
def test_exact_table_is_close_to_torch(device, case):
    q, k, v = operands(device, 2 if case == "grouped" else 4)
    mask = (torch.rand(2, 1, 6, 7, device=device) < 0.6).index_fill(3, torch.tensor(0, device=device), True)
    options = {
        "boolean": {"attn_mask": mask},
        "additive": {"attn_mask": torch.randn(6, 7, device=device).masked_fill(~mask[0, 0], -torch.inf)},
        "causal": {"is_causal": True},
        "scale": {"scale": 0.1},
        "grouped": {"enable_gqa": True},
    }.get(case, {})
    expected, found = (
        torch.nn.functional.scaled_dot_product_attention(q, k, v, **options),
        attention(q, k, v, **options, multiplier=exact()),
    )
    assert torch.equal(attention(q, k, v, **options), expected)
    assert 0 < relative_error(found, expected) < 0.02
    for a, b in zip(*(torch.autograd.grad(out.square().sum(), (q, k, v)) for out in (found, expected)), strict=True):
        assert relative_error(a, b) < 0.05


def by_taps(rows, columns, table, scheme, is_mix, active=1, skip_zeros=False):
    """rows @ columns.mT, following the contract."""
    if is_mix:  # each value's scale moves into its probability
        scales = columns.detach().abs().amax(-2, keepdim=True)
        rows, columns = rows * scales, columns / scales
        column_range = torch.tensor([-8 / 7 if scheme == "affine" else -1.0, 1.0])
    else:
        column_range = columns.detach().float().aminmax(dim=-1, keepdim=True)
    row_scales = rows.detach().abs().amax(-1, keepdim=True)
    a, sx, ox, zero = quantize(rows / row_scales, *torch.tensor([0.0 if is_mix else -1.0, 1.0]), scheme, 4, False)
    b, sw, ow, _ = quantize(columns, *column_range, scheme, 4, False)
    a, (b, sw, ow) = a[..., None, :], (t[..., None, :, :] if t.dim() else t for t in (b, sw, ow))
    values = sx * sw * (table[a.long(), b.long()] + a * b - (a * b).detach()) + sx * ow * a + sw * ox * b + ox * ow
    if skip_zeros:
        values = torch.where(a == zero, sx * (a - a.detach()) * (sw * b + ow).detach(), values)
    return (values * active).sum(-1) * row_scales


@pytest.mark.parametrize("skip_zeros", [False, True])
@pytest.mark.parametrize("scheme", ["affine", "offset"])
@pytest.mark.parametrize("masked", [False, True])
def test_both_products_follow_the_contract(device, masked, scheme, skip_zeros):
    lut = amnn.LearnedMultiplier(random_multiplier((4, 4), output_bits=8)).to(device)
    own = [*operands(device), lut.entries]
    q, k, v, table = leaves = [t.detach().cpu().double().requires_grad_() for t in own]
    mask = torch.ones(6, 7, dtype=torch.bool).tril(1 if masked else 7)
    scores = (by_taps(q, k, table, scheme, False, skip_zeros=skip_zeros) * 0.05).masked_fill(~mask, -torch.inf)
    expected = by_taps(scores.softmax(-1), v.mT, table, scheme, True, mask[:, None], skip_zeros)
    quant = amnn.QuantConfig(scheme=scheme, skip_zeros=skip_zeros)
    found = attention(*own[:3], mask.to(device) if masked else None, scale=0.05, multiplier=lut, quant=quant)
    assert relative_error(found, expected) < 1e-5
    grad = torch.randn(found.shape)
    for a, b in zip(
        torch.autograd.grad(found, own, grad.to(device)),
        torch.autograd.grad(expected, leaves, grad.double()),
        strict=True,
    ):
        assert relative_error(a, b) < 1e-4


def test_masked_taps_never_contribute(device):
    (q, k, v), m = operands(device), random_multiplier()
    mask = torch.ones(6, 7, dtype=torch.bool, device=device)
    mask[:, 5:] = False
    mask[2] = False
    out = attention(q, k, v, mask, multiplier=m)
    k2, v2 = (torch.cat([t[:, :, :5], 100 + t[:, :, 5:]], 2) for t in (k, v))
    assert torch.equal(attention(q, k2, v2, mask, multiplier=m), out) and not out[:, :, 2].any()
    ranges = [(-3, 3), (-3, 3), (0, 1), (-3, 3)]
    causal = [attention(q, a, b, is_causal=True, multiplier=m, ranges=ranges)[:, :, :5] for a, b in ((k, v), (k2, v2))]
    assert torch.equal(*causal)


def test_dropout_empty_batches_and_compilation():
    (q, k, v), m = operands(), exact()
    assert not attention(q, k, v, dropout_p=1.0, multiplier=m).any()
    assert attention(q[:0], k[:0], v[:0], multiplier=m).shape == (0, 4, 6, 5)
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    outs = [f(q, k, v, is_causal=True, multiplier=m) for f in (attention, compiled)]
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), (q, k, v)) for out in outs))


def test_bad_input():
    (q, k, v), m = operands(), exact()
    for arguments, options, message in [
        ((q, v, v), {}, "expected query"),
        ((q, k, v, torch.ones(6, 6, dtype=torch.bool)), {}, "attn_mask"),
        ((q, k[:, :3], v[:, :3]), {"enable_gqa": True}, "divisible"),
        ((q, k, v), {"ranges": [(0, 1)]}, "four"),
    ]:
        with pytest.raises(ValueError, match=message):
            attention(*arguments, multiplier=m, **options)


def test_the_output_of_a_single_head_can_change_in_place():
    q = torch.randn(1, 1, 4, 8, requires_grad=True)
    attention(q, q, q, multiplier=exact()).relu_().sum().backward()
    assert q.grad.any()


@pytest.mark.parametrize("masking", ["none", "causal", "lower right", "padding", "added"])
def test_strips_of_queries_give_the_whole_result_and_never_hold_all_scores(device, masking, monkeypatch):
    for name, value in (("_CPU_SCORES_AT_ONCE", 1), ("_GPU_SCORES_AT_ONCE", 1), ("_LEAST_STRIP", 7)):
        monkeypatch.setattr(in_strips, name, value)
    query, key, value = (torch.randn(2, heads, n, 8, device=device) for heads, n in ((4, 30), (2, 37), (2, 37)))
    options = {
        "none": {},
        "causal": {"is_causal": True},
        "lower right": {"attn_mask": causal_lower_right(30, 37)},
        "padding": {"attn_mask": torch.rand(2, 1, 1, 37, device=device) > 0.3, "is_causal": True},
        "added": {"attn_mask": torch.randn(30, 37, device=device).relu().log(), "is_causal": True},
    }[masking]
    offset = amnn.QuantConfig(scheme="offset")  # which a GPU's one kernel does not take
    call = partial(attention, enable_gqa=True, multiplier=amnn.multipliers.mitchell(6), quant=offset)
    whole = call(query, key, value, **options)
    with torch.no_grad(), mock.patch.object(in_strips, "attend", wraps=in_strips.attend) as attend:
        strips = call(query, key, value, **options)
    torch.testing.assert_close(strips, whole, rtol=1e-5, atol=1e-6)
    assert [part.args[0].shape[-2] for part in attend.call_args_list] == [7, 7, 7, 7, 2]
    first_keys = {"none": 37, "lower right": 14}.get(masking, 7)
    assert attend.call_args_list[0].args[1].shape[-2] == first_keys
