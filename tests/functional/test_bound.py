"""The autograd node gives what the general way gives, whatever changes between two calls."""

import copy
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import amnn
from amnn import QuantConfig
from amnn.functional import bound, product
from amnn.kernels.backends import forced_backend
from amnn.multipliers import exact, truncated
from amnn.native import build

QUANTS = [
    QuantConfig(),
    QuantConfig(ranges="token"),
    QuantConfig(scheme=(None, "offset"), granularity="kernel"),
    QuantConfig(scheme=(None, "table"), ranges="learned"),
]


def results_of(layer, batches):
    found = []
    for batch in batches:
        x = batch.clone().requires_grad_()
        out = layer(x)
        trained = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
        found += out, *torch.autograd.grad(out.square().sum(), trained)
    return found


@pytest.mark.parametrize("frozen", [None, "weight"])
@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("kind", ["conv", "linear"])
def test_a_usual_call_takes_the_node_and_gives_the_bits_of_the_general_way(device, kind, quant, frozen):
    options = {"multiplier": truncated(6, 3), "quant": quant, "device": device}
    layer = amnn.AMConv2d(8, 12, 3, padding=1, **options) if kind == "conv" else amnn.AMLinear(5, 12, **options)
    layer.weight.requires_grad_(frozen is None)
    general = copy.deepcopy(layer)
    batches = torch.randn(3, 4, 8, 6, 5, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
        with mock.patch.object(product, "table_product", side_effect=AssertionError):
            found = results_of(layer, batches)
        with mock.patch.object(product, "bound_plan", return_value=None):
            wanted = results_of(general, batches)
    assert all(torch.equal(own, other) for own, other in zip(found, wanted, strict=True))


def test_under_autocast_a_linear_layer_gives_its_float32_operands_their_gradients_unrounded(gpu):
    layer = amnn.AMLinear(64, 24, multiplier=truncated(8, 4), quant=QUANTS[1], device=gpu)
    x = torch.randn(40, 64, device=gpu, requires_grad=True)
    grad = torch.randn(40, 24, device=gpu, dtype=torch.bfloat16)

    def gradients():
        with torch.autocast(gpu, torch.bfloat16):
            out = layer(x)
        return torch.autograd.grad(out, [x, layer.weight], grad)

    found = gradients()
    with mock.patch.object(product, "bound_plan", return_value=None):
        rounded = gradients()
    torch.testing.assert_close(found, rounded, rtol=2**-8, atol=1e-5)
    assert not any(map(torch.equal, found, rounded))


def test_a_traced_backward_pass_of_the_node_holds_all_of_its_steps():
    conv = amnn.AMConv2d(4, 6, 3, multiplier=truncated(6, 3), quant=QUANTS[3])
    x = torch.randn(2, 4, 5, 5, requires_grad=True)
    amnn.calibrate(conv, [x.detach() / 2], method="minmax")  # so that some values are clipped
    out = conv(x)

    def gradients(grad):
        return torch.autograd.grad(out, [x, *conv.parameters()], grad, retain_graph=True)

    traced = make_fx(gradients)(torch.zeros_like(out))
    grad = torch.randn_like(out)
    torch.testing.assert_close(traced(grad), gradients(grad), rtol=0, atol=0)


def test_without_the_node_a_layer_warns_once_and_gives_the_same_bits(request):
    layer = amnn.AMLinear(5, 3, multiplier=truncated(6, 3), quant=QUANTS[1])
    batches = torch.randn(2, 4, 5)
    wanted = results_of(layer, batches)
    for cached in (bound._node, bound.bound_plan):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    with mock.patch.object(bound, "load", side_effect=build.BuildError("no C++20")), pytest.warns() as warned:
        found = results_of(layer, batches)
    assert ["no C++20" in str(warning.message) for warning in warned] == [True]
    assert all(torch.equal(own, other) for own, other in zip(found, wanted, strict=True))


CHANGES = {
    "one weight, without a trace": lambda layer: layer.weight.data[-1, -1].add_(0.01),
    "another weight tensor": lambda layer: setattr(layer.weight, "data", layer.weight.data.flip(0)),
    "the range, in place": lambda layer: layer.activation_range.bounds.data.add_(0.7),
    "another range tensor": lambda layer: setattr(layer.activation_range, "bounds", layer.activation_range.bounds / 2),
    "the clipping": lambda layer: layer.weight_range.set_clipping(layer.bias.detach().abs().neg()),
    "a loaded table": lambda layer: layer.multiplier.load_state_dict(exact(6).state_dict()),
    "the bias": lambda layer: setattr(layer, "bias", None),
}


@pytest.mark.parametrize("quant", [QUANTS[0], QUANTS[3]])
@torch.no_grad()
def test_evaluation_never_uses_stale_weights(device, quant):
    layer = amnn.AMLinear(256, 128, multiplier=truncated(6, 3), quant=quant, device=device)
    x = torch.randn(3, 256, device=device)
    amnn.calibrate(layer.eval(), x, method="minmax")
    for name, change in CHANGES.items():
        before = layer(x)
        assert torch.equal(layer(x), before)
        change(layer)
        with forced_backend("reference"):
            wanted = copy.deepcopy(layer)(x)
        assert torch.equal(layer(x), wanted) and not torch.equal(wanted, before), name


@torch.no_grad()
def test_the_cpu_quantizes_unchanged_weights_once():
    layer = amnn.AMLinear(256, 128, multiplier=exact(), quant=QuantConfig(ranges="token")).eval()
    with mock.patch.object(bound, "bound_product", wraps=bound.bound_product) as node:
        for rows in (2, 2, 5):
            layer(torch.randn(rows, 256))
    assert [call.kwargs.get("has_weights", False) for call in node.call_args_list] == [False, True, True]
