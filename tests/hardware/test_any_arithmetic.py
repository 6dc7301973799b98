"""The unit's cost with `numbers`, block scales, wide operands and adders."""

import pytest
import torch
from torch import nn

import amnn
from amnn import Levels, adders
from amnn.multipliers import cost, exact, mitchell, truncated

pytest.importorskip("pyosys")

SMALL = amnn.Unit(lanes=4, array_size=4)


def energy(multiplier, **options):
    layer = amnn.AMLinear(64, 4, multiplier=multiplier, **options)
    x = torch.randn(32, 64)
    amnn.calibrate(layer, x, method="minmax")
    (entry,) = amnn.report(layer, x, costs=True, unit=SMALL).layers.values()
    return entry.cost


def test_floats_pay_for_their_alignment_and_blocks_for_their_scales():
    fp4 = energy(exact(numbers="float4_e2m1fn"))
    mxfp4 = energy(exact(numbers="float4_e2m1fn"), quant=amnn.QuantConfig(block=32))
    more_range = energy(exact(numbers=("float6_e3m2fn", "float4_e2m1fn")))
    assert fp4.area_um2 == mxfp4.area_um2 and fp4.ratio == 1 < mxfp4.ratio
    assert 0 < fp4.unit_energy_fj < min(mxfp4.unit_energy_fj, more_range.unit_energy_fj)


def test_an_adder_is_costed_in_a_unit_of_one_lane():
    exact_sums, fewer_carries = (
        cost(exact(3), adder=adder) for adder in (adders.wrapping(16), adders.truncated(16, 4))
    )
    assert fewer_carries.unit_area_um2 < exact_sums.unit_area_um2 > cost(exact(3)).unit_area_um2
    assert fewer_carries.unit_energy_fj < exact_sums.unit_energy_fj
    assert (
        cost(exact(3), adder=adders.wrapping(16), unit=amnn.Unit(lanes=1)).unit_energy_fj == exact_sums.unit_energy_fj
    )


def test_multipliers_without_a_table_have_every_figure_that_applies():
    wide = energy(truncated((10, 3), 4))
    assert wide.ratio < 1 and 0 < wide.energy_fj < wide.lane_energy_fj < wide.unit_energy_fj
    floats = cost(mitchell(numbers=("bfloat16", "float4_e2m1fn"), subnormals=False), baseline=exact(3))
    assert floats.lane_area_um2 is None and 0 < floats.energy_fj < floats.unit_energy_fj and "lane:" not in str(floats)


def test_design_turns_learned_levels_into_a_circuit_within_the_budget():
    model = nn.Sequential(nn.Linear(64, 16, bias=False))
    amnn.convert(model, exact(numbers=(Levels([0, 1, 2, 4], learned=True), Levels([-3, -1, 1, 3], learned=True))))
    result = amnn.design(model, torch.randn(128, 64).relu().split(32), area=0.6, epochs=2, unit=SMALL, outputs="values")
    circuit = result.circuits["0"]
    assert result.share <= 0.6 and model[0].multiplier is circuit and circuit.is_exact()
    assert all(level.is_integer() for numbers in circuit.numbers for level in numbers.levels)
    assert not cost(circuit, unit=SMALL).is_rom
