import numpy as np
import pytest
import torch
from torch.nn import functional as F

import amnn
from amnn.hardware.cost.mapped_multipliers import library_of
from amnn.hardware.cost.models import estimator_for
from amnn.hardware.unit.operands import typical_operands
from amnn.hardware.unit.widths import accumulator_bits
from amnn.multipliers import cost, exact, inverting
from tests.hardware.libraries import CELLS, liberty

pytest.importorskip("pyosys")

SMALL = amnn.Unit(lanes=4, array_size=2, reuse=8)
FLOWING = amnn.Unit(lanes=4, array_size=2, dataflow="output_stationary")


def with_flip_flop(area=7):
    """The plain library with a flip-flop whose pins take 1 fF each, and which has no energy of its own."""
    tables = "".join(
        f'{kind}(scalar) {{ values("10"); }} '
        for kind in ("cell_rise", "cell_fall", "rise_transition", "fall_transition")
    )
    setups = 'rise_constraint(scalar) { values("5"); } fall_constraint(scalar) { values("5"); }'
    energies = 'internal_power() { rise_power(scalar) { values("0"); } fall_power(scalar) { values("0"); } }'
    return (
        liberty(CELLS)[:-1]
        + f"""cell(DFF) {{ area: {area}; ff(IQ, IQN) {{ clocked_on: "CK"; next_state: "D"; }}
        pin(CK) {{ direction: input; clock: true; capacitance: 1; {energies} }}
        pin(D) {{ direction: input; capacitance: 1;
            timing() {{ related_pin: "CK"; timing_type: setup_rising; {setups} }} }}
        pin(Q) {{ direction: output; function: "IQ"; {energies}
            timing() {{ related_pin: "CK"; timing_type: rising_edge; {tables} }} }} }} }}"""
    )


def layer_report(x, multiplier, unit=None, **options):
    torch.manual_seed(0)
    conv = amnn.AMConv2d(x.shape[1], 6, multiplier=multiplier, **{"kernel_size": 3, **options}).eval()
    amnn.calibrate(conv, [x], method="minmax")
    return conv, amnn.report(conv, x, unit=unit)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"lanes": 0}, "lanes"), ({"array_size": 2.0}, "array_size"), ({"dataflow": "row"}, "weight_stationary")],
)
def test_a_wrong_unit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        amnn.Unit(**options)


def test_an_accumulator_is_as_wide_as_these_weights_need():
    assert accumulator_bits(exact(3).table, torch.tensor([[7, 2, 0], [1, 1, 1]])) == 6  # 7 * 9 = 63
    assert accumulator_bits(exact(3).table, torch.tensor([[7, 2, 1]])) == 7
    assert accumulator_bits(exact(3, True).table, torch.tensor([[0, 0]])) == 7  # -4 * -4 * 2 = 32 needs a sign too


def test_bits_that_are_stored_and_moved():
    """There are 18 taps in 5 slices, 6 outputs in 3 blocks, and 16 positions, for which weights are loaded twice."""
    x = torch.rand(1, 2, 6, 6)
    _, held = layer_report(x, exact((4, 3)), SMALL)
    _, flowing = layer_report(x, exact((4, 3)), FLOWING)
    sum_bits = held.layers[""].operands[0].widths.sum_bits
    assert held.stored_bits == 6 * 18 * 3 + 72 * 4
    assert held.layers[""].traffic == (3 * 16 * 18 * 4, 2 * 6 * 18 * 3, 96 * (5 + 4) * sum_bits)
    assert flowing.moved_bits == 3 * 16 * 18 * 4 + 16 * 6 * 18 * 3 + 96 * sum_bits


def test_sampled_operands_are_those_of_neighbouring_positions():
    x = torch.randint(16, (2, 4, 7, 6)).float()
    x[0, 0, 0, :2] = torch.tensor([0, 15])
    _, report = layer_report(x, exact(4), kernel_size=(3, 2), stride=2, padding=1, dilation=(1, 2), groups=2)
    windows = F.unfold(x, (3, 2), (1, 2), 1, 2).mT.reshape(-1, 2, 12).numpy()  # [position, group, tap]
    neighbours = np.stack([np.roll(windows, 1, 0), windows], 2).reshape(-1, 2, 12)
    (call,) = report.layers[""].operands
    assert {sample.tobytes() for sample in call.x} == {pair.astype(np.uint8).tobytes() for pair in neighbours}


def test_a_unit_whose_operands_stand_still_pays_for_its_clock(tmp_path):
    """A clock pin of 1 fF at 1 V takes 1 fJ in each period. The weights' registers tick in one clock of eight."""
    (tmp_path / "cells.lib").write_text(with_flip_flop())
    multiplier = exact(2, True)
    call = typical_operands(multiplier, taps=4)
    still = call._replace(x=call.x * 0 + 2, w=call.w * 0 + 2)
    parts = estimator_for(SMALL, tmp_path / "cells.lib").energies(multiplier, [still])
    assert parts.unit == pytest.approx((call.widths.sum_bits + 4 * 2 / 8) / 4)
    assert parts.shared == pytest.approx(4 * 2 / (4 * 2))


def test_every_register_counts_in_the_area(tmp_path):
    areas = []
    for flip_flop_area in (7, 8):
        (tmp_path / "cells.lib").write_text(with_flip_flop(flip_flop_area))
        areas.append(cost(exact(2), unit=SMALL, liberty=tmp_path / "cells.lib", baseline=exact(2)).unit_area_um2)
    widths = typical_operands(exact(2)).widths
    shared = 4 * 2 + widths.activation_sum_bits + widths.corrected_bits + widths.scaled_bits + widths.out_bits
    assert areas[1] - areas[0] == pytest.approx((4 * 2 + widths.sum_bits) / 4 + shared / (4 * 2))


def test_a_library_without_a_flip_flop_gets_a_scaled_one(tmp_path):
    (tmp_path / "cells.lib").write_text(liberty(CELLS))
    with pytest.warns(UserWarning, match="no plain flip-flop.*ASAP7's flip-flop, scaled"):
        estimator = estimator_for(SMALL, tmp_path / "cells.lib")
    registers = estimator.mapped(exact(2), [typical_operands(exact(2))]).netlist.registers
    assert registers[0].flip_flop.area == pytest.approx(0.2916 / library_of(None).inverter.area)


def test_energy_follows_the_order_of_the_operands():
    smooth = torch.rand(8, 16, 1, 1).expand(8, 16, 6, 6).contiguous()
    shuffled = smooth.flatten()[torch.randperm(smooth.numel())].view_as(smooth)
    energies = []
    for x in (smooth, shuffled):
        _, report = layer_report(x, exact(4), kernel_size=1)
        energies.append(estimator_for().energies(exact(4), report.layers[""].operands).unit)
    assert energies[0] < 0.3 * energies[1]


def test_holding_the_weights_favours_the_multiplier_that_inverts():
    """Half of the activations are 0. A new weight then still inverts every bit of that one's product."""
    counts = torch.ones(16, 4)
    counts[0] = 15
    ratios = []
    for unit in (amnn.Unit(), amnn.Unit(dataflow="output_stationary")):
        inverted, plain = (
            estimator_for(unit).figure("energy", multiplier, [typical_operands(multiplier, counts)])
            for multiplier in (inverting((4, 2)), exact((4, 2)))
        )
        ratios.append(inverted / plain)
    assert ratios[0] < 0.9 and ratios[1] > 1.15 * ratios[0]
