import numpy as np
import pytest
import torch

import amnn
from amnn import LearnedMultiplier, Multiplier
from amnn.multipliers import exact, truncated


def test_rows_are_activations_in_ascending_order():
    m = Multiplier.from_function(lambda x, w: x * w + x, bits=(3, 2), signed=(True, False))
    assert (m.bits, m.signed, m.table.dtype) == ((3, 2), (True, False), torch.int32)
    assert m.table[0].tolist() == [-4, -8, -12, -16] and m.table[7].tolist() == [3, 6, 9, 12]
    assert m.signed and not exact().signed


def test_functions_of_python_integers():
    m = Multiplier.from_function(lambda x, w: x * w if x > w else x.bit_length(), bits=2)
    assert m.table.tolist() == [[0, 0, 0, 0], [0, 1, 1, 1], [0, 2, 2, 2], [0, 3, 6, 2]]


def test_table_is_a_copy():
    source = np.ones((4, 4), np.int32)
    m = Multiplier(source)
    source[:] = 2
    m.table.zero_()
    assert (m.table == 1).all()


def test_output_bits():
    assert exact((8, 4), (False, True)).output_bits == 12
    assert Multiplier(torch.full((4, 4), 16)).output_bits == 5
    assert Multiplier(torch.full((4, 4), 16), signed=True).output_bits == 6
    assert LearnedMultiplier(Multiplier(torch.ones(4, 4), output_bits=3)).freeze().output_bits == 3


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (np.zeros(16), {}, "shape"),
        (np.zeros((16, 12)), {}, "shape"),
        (np.zeros((2, 2)), {}, "2 to 8 bits"),
        (np.zeros((512, 4)), {}, "2 to 8 bits"),
        (np.full((4, 4), 1.5), {}, r"\[0, 0\] = 1.5 is not an integer"),
        (np.full((4, 4), np.nan), {}, "not finite"),
        (np.full((4, 4), 2**32 + 1), {}, "does not fit 16 bits"),
        (np.full((4, 4), 40000), {"signed": True}, "holds only -32768 to 32767"),
        (np.full((4, 4), -1), {}, "signed=True"),
        (np.full((4, 4), 8), {"output_bits": 3}, "holds only 0 to 7"),
        (np.zeros((4, 4)), {"output_bits": 17}, "output_bits"),
        (np.zeros((4, 4)), {"signed": "yes"}, "signed must be"),
        (np.full((4, 4), "1"), {}, "holds integers"),
    ],
)
def test_bad_tables(table, options, message):
    with pytest.raises(ValueError, match=message):
        Multiplier(table, **options)


def test_truncated():
    assert truncated(4, 3).table[15, 15] == 225 - 1 - 2 * 2 - 3 * 4
    for signed in (False, True, (False, True)):
        assert torch.equal(truncated((5, 3), 0, signed).table, exact((5, 3), signed).table)
    with pytest.raises(ValueError, match="2 to 16 bits"):
        exact(17)
    with pytest.raises(ValueError, match="columns"):
        truncated(4, 9)


def test_metrics():
    table = exact(2).table
    table[0, 1], table[2, 3] = 1, 3
    expected = amnn.multipliers.Metrics(4 / 16, 4 / 16 / 15, 3, 10 / 16, 2 / 16, 0.5 / 9, -2 / 16, 3)
    assert Multiplier(table).metrics() == expected
    weights = torch.zeros(4, 4)
    weights[0, 1], weights[1, 1] = 1, 3
    weighted = Multiplier(table).metrics(weights=weights)
    assert (weighted.mae, weighted.wce, weighted.mre) == (0.25, 1, 0)
    assert (truncated().metrics().wce, exact().metrics().rank) == (1793, 1)
    with pytest.raises(ValueError, match="weights"):
        exact(2).metrics(weights=-weights)


def test_layers_use_a_learned_table_rounded_and_clamped(backend_device):
    lut = LearnedMultiplier(exact(4))
    lut.entries.data += 40 * torch.randn(16, 16)
    lut.entries.data[3, :4] = torch.tensor([0.5, 1.5, -7, 300])
    assert lut.table[3, :4].tolist() == [0, 2, 0, 255]
    linear, x = amnn.AMLinear(64, 64, multiplier=lut, device=backend_device), torch.rand(64, 64, device=backend_device)
    out = linear(x)
    linear.multiplier = lut.freeze()
    assert torch.equal(linear.eval()(x), out)


def test_an_entry_outside_the_output_range_comes_back():
    lut = LearnedMultiplier(exact(2))
    lut.entries.data[3, 3] = 20
    linear = amnn.AMLinear(1, 1, bias=False, multiplier=lut)
    linear.weight.data.fill_(3)
    optimizer = torch.optim.SGD([lut.entries], 0.1)
    for _ in range(40):
        optimizer.zero_grad()
        (linear(torch.tensor([[3.0]])) - 7).square().sum().backward()
        optimizer.step()
    assert lut.table[3, 3] == 7


def test_layers_that_share_a_table_add_up_its_gradient_in_one_sum(device):
    plain = torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(5)))
    plain.append(plain[0])  # so there are more calls than layers
    model = amnn.convert(plain, amnn.LearnedMultiplier(amnn.multipliers.truncated(4, 2))).to(device)
    x = torch.randn(9, 6, device=device)
    amnn.calibrate(model.eval(), [x], method="minmax")
    (table,) = model[0].multiplier.parameters()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profiler:
        (found,) = torch.autograd.grad(model(x).square().sum(), table)
    additions = [event for event in profiler.events() if event.name in ("aten::add", "aten::add_")]
    assert sum(event.input_shapes[0] == [16, 16] for event in additions) <= 1
    for layer in model:  # outside a call of the model, each layer builds the table for itself
        x = layer(x)
    torch.testing.assert_close(found, torch.autograd.grad(x.square().sum(), table)[0])
