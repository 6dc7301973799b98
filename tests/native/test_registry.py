import pytest
import torch

import amnn
from amnn.functional.product import settings_for
from amnn.kernels.backends import backend_for
from amnn.kernels.geometry import Sliding
from amnn.kernels.plans.planning import plan_for
from tests.cases import random_multiplier


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_opcheck(device, layout):
    x, weight = (torch.randn(s).to(device, memory_format=layout) for s in ((2, 6, 7, 7), (8, 6, 3, 3)))
    lut, quant = random_multiplier((4, 4)).to(device), amnn.QuantConfig(scheme=(None, "table"))
    settings = settings_for(lut, quant, "auto", Sliding(padding=1), weight).encoded()
    bounds, stretches = torch.tensor([-1.0, 2.0], device=device), [torch.zeros(n, device=device) for n in (1, 8)]
    grad, shares, last = (
        torch.randn(2, 8, 7, 7, device=device),
        torch.rand(256, device=device),
        layout == torch.channels_last,
    )
    tensors = (
        x,
        weight,
        grad[0, :, 0, 0],
        grad,
        lut.table,
        *stretches,
        None,
        None,
        bounds,
        None,
        shares,
        None,
        None,
        None,
    )
    ops, forward = torch.ops.amnn, (*tensors, settings, torch.float32, last, True)
    saved, shapes = ops.layer_forward(*forward)[1], (list(x.shape), list(weight.shape), settings)
    index, w = (torch.randint(16, shape, dtype=torch.uint8, device=device) for shape in ((2, 9, 9, 6), (8, 3, 3, 6)))
    geometry, grids = [1, 1, 1, 1, 1], torch.rand(8, 1, 4, device=device)
    for op, arguments in [
        (ops.track_range, (x, bounds.clone(), torch.ones_like(bounds), 0.1, True, False)),
        (ops.layer_forward, forward),
        (ops.start_backward, (saved, grad, None, None, [True, True, True, last, True], *shapes)),
        (ops.start_backward, (saved, grad.bfloat16(), shares[:16], None, [True, False, False, last, False], *shapes)),
        (ops.finish_backward, (saved, x.clone(), x, stretches[0], weight.clone(), None, None, *shapes)),
        (ops.pair_input_gradient, (index, w, grad, lut.table.float(), grids, geometry, [1, 1, 1, 1, 0])),
        (ops.pair_weight_gradient, (index, w, grad, lut.table.float(), geometry)),
        (ops.table_sums, (index, w, lut.table, None, geometry, list(lut.table_format), [0] * 7, "auto", last)),
        (ops.table_gradient, (index, w, grad, [16, 16], geometry, grids[:1], grids)),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_an_eager_step_is_three_native_calls_on_one_shared_plan(device, monkeypatch):
    lut, x = amnn.LearnedMultiplier(random_multiplier()), torch.randn(2, 8, 9, 9, device=device, requires_grad=True)
    first, second = (amnn.AMConv2d(8, 8, 3, multiplier=lut, device=device) for _ in range(2))
    first(x).sum().backward()
    backend, plans, calls = backend_for(x.device), plan_for.cache_info().misses, []
    monkeypatch.setattr(backend, "run", lambda name, *rest, run=backend.run: calls.append(name) or run(name, *rest))
    second(x).sum().backward()
    assert calls == ["forward", "start_backward", "finish_backward"] and plan_for.cache_info().misses == plans


def test_work_goes_to_the_current_stream(gpu):
    conv = amnn.AMConv2d(8, 8, 3, multiplier=random_multiplier(), device=gpu)
    x, late = torch.randn(2, 8, 9, 9, device=gpu), torch.zeros(2, 8, 9, 9, device=gpu)
    expected = conv(x)
    conv.eval()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        found = conv(late.copy_(x))
    torch.cuda.synchronize()
    assert torch.equal(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_a_device_that_is_not_current():
    conv, x = amnn.AMConv2d(8, 8, 3, multiplier=random_multiplier()), torch.randn(2, 8, 9, 9)
    expected = conv(x)
    assert torch.equal(conv.eval().to("cuda:1")(x.to("cuda:1")).cpu(), expected)
    assert torch.cuda.current_device() == 0
