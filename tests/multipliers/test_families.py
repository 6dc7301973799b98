import pytest
import torch

import amnn
from amnn import LearnedCircuit, LearnedMultiplier
from amnn.functional import lut_conv2d
from amnn.kernels.backends import backend_for
from amnn.multipliers import broken_array, drum, exact, kulkarni, mitchell, perforated, sign_magnitude, truncated
from tests.cases import Shape


def test_values_from_the_definitions():
    assert broken_array(4, 1, 3).table[15, 15] == 15 * 14 - 2 - 2 * 4
    assert perforated(8, 2, 1).table[200, 0b10111] == 200 * 0b10001
    assert perforated(8, 2, signed=True).table[128 - 3, 128 - 1] == -3 * -4
    assert drum(8, 3).table[0b10110100, 5] == 0b10100000 * 5 and drum(8, 3).table[0b1100, 7] == 0b1110 * 7
    assert [mitchell().table[pair] for pair in ((3, 3), (5, 6), (64, 77), (0, 9))] == [8, 28, 64 * 77, 0]
    assert mitchell(signed=True).table[128 - 5, 128 + 6] == -28
    assert (
        kulkarni(2).table[3, 3] == 7 and kulkarni(2).metrics().error_rate == 1 / 16 and kulkarni(4).table[15, 15] == 175
    )


def test_sign_magnitude():
    inner = truncated((7, 3), 2)
    m = sign_magnitude(inner)
    assert m.bits == (8, 4) and m.table[128 - 77, 8 + 5] == -inner.table[77, 5] and m.table[0, 0] == inner.table[127, 7]
    assert torch.equal(sign_magnitude(exact(8)).table, exact(8, True).table)


def test_inverting():
    m = amnn.multipliers.inverting((4, 3))
    assert m.table.tolist() == [[(15 - x if w & 4 else x) * (w & 3) for w in range(8)] for x in range(16)]
    with pytest.warns(UserWarning, match="no product on a uniform grid"):
        amnn.convert(torch.nn.Linear(2, 2), m, quant=amnn.QuantConfig(scheme="affine"))


def test_inverting_drops_its_lowest_partial_products(tmp_path):
    def product(x, w):
        inverted = 31 - x if w & 8 else x
        kept = [(i, j) for i in range(5) for j in range(3) if i + j >= 2]
        return sum((inverted >> i & w >> j & 1) << i + j for i, j in kept) // 4

    m = amnn.multipliers.inverting((5, 4), columns=2)
    assert m.table.tolist() == [[product(x, w) for w in range(16)] for x in range(32)] and m.output_bits == 6
    pytest.importorskip("pyosys")
    m.save(tmp_path / "m.v")  # which simulates the netlist on every pair
    assert torch.equal(amnn.Multiplier.load(tmp_path / "m.v").table, m.table)


def test_constraints_hold_while_a_table_learns(device):
    lut = LearnedMultiplier(exact(4, signed=True), dropped_bits=2, keep_zeros=True, symmetric=True)
    linear = amnn.AMLinear(32, 32, multiplier=lut, device=device)
    optimizer, start = torch.optim.Adam(lut.parameters(), 3), lut.table
    assert lut.penalty() == 0
    for _ in range(20):
        optimizer.zero_grad()
        (linear(torch.randn(64, 32, device=device)) - 5).square().mean().backward()
        optimizer.step()
    table = lut.table
    assert (
        not torch.equal(table, start) and torch.equal(table, table.T) and not (table % 4).any() and not table[8].any()
    )
    assert lut.penalty() > 0
    with pytest.raises(ValueError, match="one type"):
        LearnedMultiplier(exact((4, 3)), symmetric=True)


@pytest.mark.parametrize("signed", [False, True, (False, True)])
def test_a_circuit_runs_on_the_factored_kernel_while_it_learns(device, signed):
    circuit = LearnedCircuit(8, signed, budget=1000).to(device)
    assert torch.equal(circuit.table.cpu(), exact(8, signed).table)
    if not backend_for(torch.device(device)).machine.int8_products:
        pytest.skip("needs tensor cores or VNNI")
    x, w = (t.to(device) for t in Shape(2, 32, 40, (7, 7)).indices(256, 256))
    for spread in (0, 30, 30000):
        circuit.cuts.data.normal_(0, spread), circuit.constant.data.fill_(spread)
        assert torch.equal(lut_conv2d(x, w, circuit, kernel="factored"), lut_conv2d(x, w, circuit.table, kernel="slab"))


def test_a_circuit_keeps_the_gates_that_its_task_needs():
    circuit = LearnedCircuit(4, budget=300)
    linear = amnn.AMLinear(16, 16, bias=False, multiplier=circuit).requires_grad_(False)
    linear.weight.copy_(torch.randint(16, (16, 16)).index_fill(1, torch.tensor(0), 15))
    optimizer = torch.optim.Adam(circuit.requires_grad_().parameters(), 0.2)
    for _ in range(200):
        x = torch.randint(4, (32, 16)).float()  # the upper two bits hardly ever matter
        x[0, 0] = 15
        optimizer.zero_grad()
        ((linear(x) - x @ linear.weight.T)[1:].square().mean() + circuit.penalty()).backward()
        optimizer.step()
    frozen = circuit.freeze()
    assert circuit.area() <= 330 and torch.equal(frozen.table[:4], exact(4).table[:4]) and frozen.metrics().wce > 0


@pytest.mark.parametrize(
    ("options", "levels"),
    [
        ({"bits": (5, 3)}, [-1, -0.5, 0, 0.5, 1]),
        ({"bits": (5, 3), "zero": False}, [-1, -0.5, -0.25, -0.125, 0.125, 0.25, 0.5, 1]),
        ({"bits": (5, 2), "zero": False, "step": 2, "fraction_bits": 1}, [-2, -0.5, 0.5, 2]),
    ],
)
def test_a_shifters_columns_are_shifted_activations(options, levels):
    table = amnn.multipliers.shifter(**options).table
    moved = {tuple(column) for column in (table - table[0]).T.tolist()}
    assert moved >= {tuple(int(level * x) for x in range(32)) for level in levels}
