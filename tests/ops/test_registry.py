import pytest
import torch

import amnn
from amnn.ops import registry
from tests.cases import random_multiplier


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_opcheck(device, layout):
    x, weight = (torch.randn(s).to(device, memory_format=layout) for s in ((2, 6, 7, 7), (8, 6, 3, 3)))
    bounds, codes, pad = torch.tensor([-1.0, 2.0], device=device), [0, 15, 0], [1, 1, 1, 1, 0]
    index, clipped, grid = registry.quantize(x, bounds, "tensor", codes, pad)
    w, _, grids = registry.quantize(weight, None, "channel", codes, [0] * 5)
    table, last = random_multiplier((4, 4)).table.to(device), layout == torch.channels_last
    geometry, grad = [1, 1, 1, 1, 1], torch.randn(2, 8, 7, 7, device=device)
    operands = index, w, table, geometry, [0, 0, 0, 65535, 0]
    for op, arguments in [
        (registry.track_range, (x, bounds, torch.ones_like(bounds), 0.1, True)),
        (registry.quantize, (x, bounds, "tensor", codes, pad)),
        (registry.quantize, (weight, None, "kernel", codes, [0] * 5)),
        (registry.dequantize, (index, grid, pad, torch.bfloat16, last, None)),
        (registry.pair_input_gradient, (index, w, grad, table.float(), grids, geometry, pad)),
        (registry.pair_weight_gradient, (index, w, grad, table.float(), geometry)),
        (registry.zero_clipped, (x, clipped)),
        (registry.table_conv, (*operands, None, None, None, None, None, torch.int32, last, "auto", None, [])),
        (
            registry.table_conv,
            (*operands, grid, grids, grad[0, :, 0, 0], grad, None, torch.float32, last, "auto", None, []),
        ),
        (registry.table_gradient, (index, w, grad, [16, 16], geometry, False, grid, grids)),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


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
