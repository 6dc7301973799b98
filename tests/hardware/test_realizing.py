import pytest
import torch

import amnn
from amnn.multipliers import cost, exact, inverting, realize, shifter, truncated
from tests.cases import column_noise

pytest.importorskip("pyosys")


def area(multiplier):
    return cost(multiplier, baseline=exact(3)).area_um2


def error(circuit, target, weights=1):
    return ((circuit.table - target.table).square() * weights).sum()


def test_a_table_becomes_a_circuit_within_the_budget_whatever_the_threads(tmp_path):
    target = amnn.Multiplier((exact(3).table + torch.randint(-1, 2, (8, 8))).clamp(min=0))
    budget, threads, found = area(rival := truncated(3, 2)), torch.get_num_threads(), []
    for count in (3, 1):
        torch.set_num_threads(count)
        found.append(realize(target, budget, effort=0.02))
    torch.set_num_threads(threads)
    assert torch.equal(found[0].table, found[1].table) and error(found[0], target) < error(rival, target)
    for suffix in ("v", "npz"):
        found[0].save(tmp_path / f"c.{suffix}")
        loaded = amnn.Multiplier.load(tmp_path / f"c.{suffix}")
        assert torch.equal(loaded.table, found[0].table) and area(loaded) <= budget


def test_pairs_that_never_occur_cost_nothing():
    target, weights = exact(3, True), torch.zeros(8, 8)
    weights[4:6] = 1  # the activation is 0 or 1
    assert error(realize(target, 0.3 * area(target), weights=weights, effort=0.02), target, weights) == 0


def test_budgets_and_time_limits():
    with pytest.raises(ValueError, match="no circuit within 0.001 µm² as a lane.*Raise the budget"):
        realize(exact(3), 0.001, lane=True, effort=0.005)
    with pytest.raises(ValueError, match="area_um2 must be a positive"):
        realize(exact(3), float("nan"))
    with pytest.warns(UserWarning, match="best circuit so far"):
        assert area(realize(exact(3), 1.2, effort=1000, time_limit=0.2)) <= 1.2


def test_free_columns_give_five_levels_without_an_adder():
    """A multiplexer and a sign, whose selects need no inverters once the weight's bits are stored inverted."""
    target, shares = amnn.Multiplier(inverting((4, 3)).table[:, [0, 1, 2, 2, 4, 5, 6, 6]]), torch.full((16,), 1 / 16)
    weights = torch.tensor([1, 1, 1, 0.01] * 2).expand(16, 8)
    found = realize(target, 1.8, weights=weights, lane=True, free_columns=True, effort=0.001)
    assert cost(found).lane_area_um2 <= 1.8
    assert column_noise(found, shares) < 0.75 * column_noise(inverting((4, 2)), shares)


def test_an_energy_budget_holds_in_the_unit_that_was_asked_for():
    unit = amnn.Unit(lanes=4, dataflow="output_stationary")
    rival = truncated(3, 2)
    budget = 1.1 * cost(rival, unit=unit, baseline=rival).unit_energy_fj
    circuit = realize(exact(3), energy_fj=budget, unit=unit, effort=0.02)
    assert cost(circuit, unit=unit, baseline=rival).unit_energy_fj <= budget
    assert error(circuit, exact(3)) < error(rival, exact(3))


def test_a_budget_that_nothing_meets_keeps_the_cheapest_circuit():
    with pytest.raises(ValueError, match="no circuit within 0.5 fJ in a unit.*the cheapest that does takes") as raised:
        realize(exact(3), energy_fj=0.5, effort=0.005)
    assert 0.5 < cost(raised.value.closest, baseline=exact(3)).unit_energy_fj < cost(exact(3)).unit_energy_fj
    with pytest.raises(TypeError, match="one budget"):
        realize(exact(3), 1.0, energy_fj=5.0)


def test_free_levels_leave_the_targets_levels_for_a_shifters():
    shares = torch.full((16,), 1 / 16)
    budget = 1.05 * cost(shifter((4, 3)), baseline=exact(3)).lane_area_um2
    circuit = realize(exact((4, 3)), budget, lane=True, free_levels=True, effort=0.01)
    assert column_noise(circuit, shares) <= 1.01 * column_noise(shifter((4, 3)), shares)
