import os

import pytest
import torch

import amnn
from tests.cases import random_multiplier, relative_error

IMAGES = 2**31 // (16 * 256 * 256) + 2


@pytest.mark.parametrize("groups", [1, 16])
def test_gpu_layer_past_two_to_the_31_elements(gpu, groups):
    if torch.cuda.mem_get_info()[0] < 60e9:
        pytest.skip("needs 60 GB of GPU memory")
    lut = amnn.LearnedMultiplier(random_multiplier())
    conv = amnn.AMConv2d(16, 16, 1, groups=groups, multiplier=lut, device=gpu).half().requires_grad_(False)
    lut.requires_grad_(True)
    x = torch.randn(IMAGES, 16, 256, 256, device=gpu, dtype=torch.float16)
    x[-1, -1, -1, -1] = 9
    out = conv(x)
    assert conv.activation_range.bounds[1] == 9
    last, grad = conv.eval()(x[-1:]), torch.zeros_like(x)
    assert torch.equal(out[-1:], last)
    grad[-1].normal_()
    found, expected = (torch.autograd.grad(y, lut.entries, g)[0] for y, g in ((out, grad), (last, grad[-1:])))
    assert relative_error(found, expected) < 1e-4


@pytest.mark.skipif(not os.environ.get("AMNN_TEST_HUGE"), reason="takes 12 GB of memory; set AMNN_TEST_HUGE=1")
def test_cpu_layer_past_two_to_the_31_elements():
    lut = amnn.LearnedMultiplier(random_multiplier())
    conv = amnn.AMConv2d(16, 8, 1, stride=15, multiplier=lut).requires_grad_(False)
    lut.requires_grad_(True)
    x = torch.zeros(IMAGES, 16, 256, 256)
    x[-1].normal_()
    out = conv(x)[-1:]
    last = conv.eval()(x[-1:])
    assert torch.equal(out, last)
    assert relative_error(*(torch.autograd.grad(y.square().sum(), lut.entries)[0] for y in (out, last))) < 1e-4
