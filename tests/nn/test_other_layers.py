import pytest
import torch
from torch import nn

import amnn
from amnn.deploy.replay import checking_export
from amnn.multipliers import exact, truncated

TOKEN = amnn.QuantConfig(ranges="token")


class Causal(nn.Conv1d):
    def forward(self, x):
        return nn.functional.conv1d(nn.functional.pad(x, (2, 0)), self.weight, self.bias, 2)


LAYERS = [
    (lambda: nn.Conv1d(4, 6, 3, 2, 2, 2, 2, padding_mode="reflect"), (3, 4, 11)),
    (lambda: nn.Conv1d(4, 6, 4, padding="same"), (4, 11)),
    (lambda: Causal(4, 6, 3), (3, 4, 11)),
    (lambda: nn.ConvTranspose2d(4, 6, (3, 4), (2, 3), (1, 2), (1, 0), 2), (3, 4, 5, 6)),
    (lambda: nn.ConvTranspose2d(4, 6, 3, 1, 0, 1, bias=False, dilation=2), (4, 5, 6)),
]


@pytest.mark.parametrize("make, shape", LAYERS)
@pytest.mark.parametrize("quant", [None, TOKEN, amnn.QuantConfig(scheme=(None, "table"), ranges="learned")])
def test_close_to_float_with_gradients_and_export(make, shape, quant, device, tmp_path):
    layer, x = make().to(device), torch.randn(shape, device=device, requires_grad=True)
    wanted = layer(x)
    gradients = torch.autograd.grad(wanted.square().sum(), [x, layer.weight])
    amnn.calibrate(amnn.convert(layer, exact(), kinds="all", quant=quant).eval(), [x])
    amnn.adapt(layer, [x])
    found = layer(x)
    own = torch.autograd.grad(found.square().sum(), [x, layer.weight])
    for a, b in zip([found, *own], [wanted, *gradients], strict=True):
        assert a.shape == b.shape and (a - b).norm() < 0.2 * b.norm()
    assert (found - wanted).norm() < 0.03 * wanted.norm()
    amnn.export(layer, tmp_path, x)
    with checking_export(layer, tmp_path):
        layer(x)


def test_inserted_zeros_are_no_products():
    """This table adds 1 to every product, so an output's excess counts its taps."""
    layer, x = nn.ConvTranspose2d(2, 1, 3, 2, bias=False), torch.ones(1, 2, 3, 3)
    nn.init.ones_(layer.weight)
    taps = layer(x)
    amnn.calibrate(amnn.convert(layer, amnn.Multiplier(exact(2).table + 1), kinds="conv_transpose").eval(), x)
    torch.testing.assert_close(layer(x), taps * 10 / 9)
    assert amnn.report(layer, x).approximate_products == taps.sum()


@pytest.mark.parametrize(
    "make, shape", [(lambda: nn.Linear(8, 5), (4, 8)), (lambda: nn.Conv2d(2, 3, 3, 1, 1), (4, 2, 5, 5))]
)
def test_token_ranges_treat_each_row_as_if_it_were_alone(make, shape, device):
    x = (torch.randn(shape).movedim(0, -1) * torch.tensor([1e-3, 1, 1e3, 0])).movedim(-1, 0).to(device)
    layer = amnn.convert(make().to(device), truncated(8, 6, True), quant=TOKEN)
    found = layer(x)
    assert torch.equal(layer.eval()(x), found)
    torch.testing.assert_close(found[3].movedim(0, -1), layer.bias.expand_as(found[3].movedim(0, -1)))
    layer.quant = amnn.QuantConfig()
    for row in range(3):
        amnn.calibrate(layer, x[row : row + 1], method="minmax")
        torch.testing.assert_close(layer(x[row : row + 1])[0], found[row], rtol=1e-4, atol=1e-4)
