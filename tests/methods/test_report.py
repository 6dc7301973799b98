import pytest
import torch

import amnn
from amnn.multipliers import exact
from tests.cases import small_model


def test_counts(device):
    model, x = amnn.convert(small_model().to(device), exact(4), skip=["6"]), torch.randn(2, 3, 8, 8)
    amnn.calibrate(model, [x])
    report = amnn.report(model, x)
    products = {"0": 2 * 8 * 64 * 27, "3.0": 2 * 8 * 16 * 36}
    assert {name: layer.products for name, layer in report.layers.items()} == products
    assert report.exact == {"6": 80} and report.scalings == 2 * 2 * 8 * (64 + 16)
    assert report.approximate_share == sum(products.values()) / (sum(products.values()) + 80)
    assert report.layers["0"].kernel == model[0].kernel_for(x.to(device)) and report.layers["0"].pairs is None
    assert "27,648" in str(report) and "uint4 x uint4" in str(report) and model.training


@pytest.mark.parametrize("skip_zeros", [False, True])
def test_pairs(device, skip_zeros):
    lut, quant = amnn.LearnedMultiplier(exact((4, 3))), amnn.QuantConfig(granularity="tensor", skip_zeros=skip_zeros)
    conv = amnn.AMConv2d(4, 6, (3, 2), 2, 1, (1, 2), 2, multiplier=lut, quant=quant, device=device)
    x = torch.randn(2, 4, 9, 8, device=device).relu()
    conv(x).sum().backward()  # every tap adds the same amount to its entry
    layer = amnn.report(conv, x, pairs=True).layers[""]
    torch.testing.assert_close(layer.pairs / layer.products, (lut.entries.grad / lut.entries.grad.sum()).cpu())
    assert (layer.products < 2 * 6 * 5 * 4 * 12) == skip_zeros
