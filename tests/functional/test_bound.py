"""A plan that is bound to its layer gives what the general way gives, whatever changes between two calls."""

import copy
from unittest import mock

import pytest
import torch

import amnn
from amnn import QuantConfig
from amnn.functional import product
from amnn.functional.bound import BoundPlan
from amnn.kernels.backends import forced_backend
from amnn.multipliers import exact, truncated

QUANTS = [
    QuantConfig(),
    QuantConfig(ranges="token"),
    QuantConfig(scheme="offset", granularity="kernel"),
    QuantConfig(scheme=(None, "table"), ranges="learned"),
]


@pytest.mark.parametrize("frozen", [None, "weight"])
@pytest.mark.parametrize("quant", QUANTS)
def test_a_usual_call_is_bound_once_and_gives_the_bits_of_the_general_way(device, quant, frozen):
    conv = amnn.AMConv2d(8, 12, 3, padding=1, multiplier=truncated(6, 3), quant=quant, device=device)
    conv.weight.requires_grad_(frozen is None)
    general = copy.deepcopy(conv)
    batches = torch.randn(3, 4, 8, 6, 5, device=device)

    def results(layer):
        found = []
        for batch in batches:
            x = batch.clone().requires_grad_()
            out = layer(x)
            found += (
                out,
                *torch.autograd.grad(out.square().sum(), [x, *(p for p in layer.parameters() if p.requires_grad)]),
            )
        return found

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
        with mock.patch.object(product, "BoundPlan", wraps=BoundPlan) as binding:
            found = results(conv)
        with mock.patch.object(product, "is_usual", return_value=False):
            wanted = results(general)
    assert binding.call_count == 1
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
    backend = amnn.kernels.backends.backend_for(torch.device("cpu"))
    with mock.patch.object(backend, "run", wraps=backend.run) as run:
        for _ in range(3):
            layer(torch.randn(2, 256))
    assert [bool(call.args[2].weight.data) for call in run.call_args_list] == [True, False, False]
