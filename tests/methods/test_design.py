import copy

import pytest
import torch
from torch import nn

import amnn
from amnn.hardware.cost.mapped_multipliers import is_rom
from amnn.hardware.cost.models import estimator_for
from amnn.methods.hand_made import Survey
from amnn.methods.unit_costs import UnitCosts
from amnn.multipliers import exact
from tests.cases import relative_error

pytest.importorskip("pyosys")
pytestmark = pytest.mark.usefixtures("few_rivals")

UNIT = amnn.Unit(lanes=4)


class Branches(nn.Module):
    """The output hardly depends on the layer `faint`."""

    def __init__(self):
        super().__init__()
        self.loud, self.faint, self.head = nn.Linear(32, 16), nn.Linear(32, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.head((self.loud(x) + 0.01 * self.faint(x)).relu())


def test_a_design_meets_its_budget_and_leaves_the_model_with_its_circuit(tmp_path):
    model, batches = Branches().eval(), list(torch.randn(8, 64, 32).relu())
    plain = copy.deepcopy(model)
    result = amnn.design(model, batches, energy=0.3, keep="head", unit=UNIT, epochs=3, effort=0.004)
    assert model.loud.multiplier is model.faint.multiplier is result.circuits["loud"] and len(result.losses) == 3
    assert model.head.multiplier.identity() == exact().identity() and not model.training
    layers = amnn.report(model, batches[0], costs={"baseline": exact(2)}, unit=UNIT).layers
    energy = (layers["loud"].cost.unit_energy_fj + layers["faint"].cost.unit_energy_fj) / 2
    assert energy == pytest.approx(result.cost) and 0.2 < result.share <= 0.3
    assert relative_error(model(batches[0]), plain(batches[0])) < 0.25

    result.circuits["loud"].save(tmp_path / "circuit.v")
    assert not is_rom(amnn.Multiplier.load(tmp_path / "circuit.v"))
    amnn.save(model, tmp_path / "model.safetensors")
    assert torch.equal(amnn.load(plain, tmp_path / "model.safetensors")(batches[0]), model(batches[0]))


def test_the_sensitive_layer_gets_the_better_multiplier():
    survey = Survey(Branches().eval(), [torch.randn(64, 32).relu()], "head", UnitCosts("energy", estimator_for(UNIT)))
    cheap, _, best = sorted(survey.rivals.within(1e9), key=survey.rivals.cost)
    middle = (survey.rivals.cost(cheap) + survey.rivals.cost(best)) / 2
    assert survey.for_each_layer(1.1 * middle / survey.baseline) == {"loud": best, "faint": cheap}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"energy": 0.01}, ValueError, "nothing meets the budget 0.01: the cheapest multiplier, .*, takes 0.[12]"),
        ({"energy": 20}, ValueError, "a share of exact 8x8's"),
        ({"energy": 0.3, "area": 0.3}, TypeError, "one budget"),
        ({"area": 0.5, "lr": -1}, ValueError, "lr"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(options, error, message):
    model = Branches()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        amnn.design(model, [torch.randn(64, 32).relu()], unit=UNIT, keep="head", **options)
    assert type(model.loud) is nn.Linear
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
