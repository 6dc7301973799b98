import pytest
import torch
from torch import nn

import amnn
from amnn.hardware.cost.models import estimator_for
from amnn.hardware.search.budgets import Budget, Meter
from amnn.hardware.search.realizing import Effort
from amnn.methods.realize_tables import circuits_for
from amnn.multipliers import cost, inverting, realize
from amnn.quantization.column_use import CAUTIOUS_RESIDUE_HARM, column_use
from tests.cases import column_noise

UNIFORM = torch.full((16,), 1 / 16)


def test_a_noisy_column_that_weights_would_choose_counts_against_a_table():
    x, shares = torch.arange(16), 0.7 ** torch.arange(16.0)
    repeated = inverting((4, 3)).table[:, [0, 1, 2, 2, 4, 5, 6, 6]]
    tempting = repeated.clone()
    tempting[:, 3] = x | 2 * x
    tables = [amnn.Multiplier(table) for table in (repeated, tempting)]
    noises = [column_use(m.table, m.table_format, shares / shares.sum(), CAUTIOUS_RESIDUE_HARM).noise for m in tables]
    assert noises[1] > 1.05 * noises[0]


def test_column_noise_follows_the_levels_and_not_the_columns_order_or_constants():
    wide = inverting((4, 3))
    moved = amnn.Multiplier(wide.table.flip(1) + torch.arange(8))
    assert column_noise(moved, UNIFORM) == pytest.approx(column_noise(wide, UNIFORM), rel=1e-4)
    # The least errors of uniform quantizers with 3 and 7 levels for a normal variable.
    assert column_noise(inverting((4, 2)), UNIFORM) == pytest.approx(0.190, abs=0.01)
    assert column_noise(wide, UNIFORM) == pytest.approx(0.047, abs=0.01)


def test_a_circuit_without_the_outer_levels_beats_one_that_follows_them_all():
    pytest.importorskip("pyosys")
    table, x = inverting((4, 3)), torch.randn(64, 32).relu()
    model = amnn.convert(nn.Sequential(nn.Linear(32, 16)), table, quant=amnn.QuantConfig(scheme=(None, "table")))
    amnn.calibrate(model.eval(), [x])
    pairs = amnn.report(model, x, pairs=True).layers["0"].pairs
    (circuit,) = circuits_for(
        model, ["0"], x, [table], Meter(Budget("lane_area_um2", 2.3), estimator_for()), Effort(0.03), {}
    )
    plain = realize(table, 2.3, lane=True, weights=pairs, free_columns=True, effort=0.03)
    shares = pairs.sum(1) / pairs.sum()
    assert cost(circuit).lane_area_um2 <= 2.3 and column_noise(circuit, shares) < column_noise(plain, shares)
