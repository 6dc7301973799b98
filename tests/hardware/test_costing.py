import gzip
import warnings
from dataclasses import astuple

import pytest
import torch

import amnn
from amnn.circuits import yosys
from amnn.cli import lut
from amnn.multipliers import cost, exact, inverting, mitchell, truncated
from tests.cases import small_model
from tests.hardware.libraries import CELLS, liberty

pytest.importorskip("pyosys")
pytestmark = pytest.mark.filterwarnings("ignore:the cell library has no plain flip-flop")


def test_cost_and_its_weighting_by_products():
    narrow = cost(truncated(4, 3))
    assert cost(exact(4)).ratio == 1 and 0.4 < narrow.ratio < 0.85 and not narrow.is_rom
    assert narrow.ratio == narrow.unit_area_um2 / cost(exact(4)).unit_area_um2
    assert narrow.baseline_ratio == narrow.unit_area_um2 / cost(exact()).unit_area_um2
    model, x = amnn.convert(small_model(), exact(4), overrides={"0": truncated(4, 3)}), torch.randn(1, 3, 8, 8)
    amnn.calibrate(model, [x])
    report = amnn.report(model, x, costs={"baseline": exact(4)})
    first, second, third = (layer.cost for layer in report.layers.values())
    assert first.ratio == pytest.approx(narrow.ratio, rel=0.05) and second.ratio == third.ratio == 1
    assert report.relative_cost == report.baseline_cost == pytest.approx((13824 * first.ratio + 4648) / (13824 + 4648))
    energies = 13824 * first.unit_energy_fj, 4608 * second.unit_energy_fj, 40 * third.unit_energy_fj
    assert report.energy_fj == pytest.approx(sum(energies)) and second.unit_energy_fj < third.unit_energy_fj
    assert "truncated(bits=4, columns=3)" in str(report)
    assert str(report).count("estimated") == 2


def test_a_library_without_units_still_gives_an_area(tmp_path):
    cells = [
        f"cell({name}) {{ area: {area}; "
        + "".join(f"pin({p}) {{ direction: input; }} " for p in pins)
        + f'pin(Y) {{ direction: output; function: "{function}"; }} }}'
        for name, (area, pins, function) in CELLS.items()
    ]
    (tmp_path / "my cells.lib").write_text("library(demo) {\n" + "\n".join(cells) + "\n}")
    with pytest.warns(UserWarning, match="no delay and no energy"):
        found = cost(truncated(4, 3), liberty=tmp_path / "my cells.lib")
    assert found.area_um2 % 1 == 0 and 0.4 < found.ratio < 1 and found.energy_fj is None


def test_a_library_in_other_units_and_several_files(tmp_path):
    (tmp_path / "whole.lib").write_text(liberty(CELLS))
    (tmp_path / "a.lib").write_text(liberty(["INV", "BUF"], "1ns", 0.01))
    (tmp_path / "b.lib.gz").write_bytes(gzip.compress(liberty(["NAND", "NOR"], "1ns", 0.01).encode()))
    whole, split = (
        cost(exact(2), liberty=f, baseline=exact(2)) for f in (tmp_path / "whole.lib", sorted(tmp_path.glob("?.*")))
    )
    assert whole.delay_ps in range(20, 100, 10) and whole.area_um2 % 1 == 0 and whole.energy_fj > 0
    assert astuple(split) == pytest.approx(astuple(whole))
    with pytest.raises(ValueError, match="a.lib"):
        cost(exact(2), liberty=tmp_path / "a.lib")


def test_real_units_follow_the_circuit_and_its_operands():
    small, large = (cost(m, baseline=exact(4)) for m in (inverting((4, 2)), exact(4)))
    for field in ("area_um2", "delay_ps", "energy_fj", "luts", "lane_area_um2", "lane_energy_fj"):
        assert 0 < getattr(small, field) < getattr(large, field), field
    assert large.area_um2 < large.lane_area_um2 and large.baseline_ratio == 1
    still = torch.zeros(16, 16).index_put_((torch.tensor(5), torch.tensor(9)), torch.tensor(1.0))
    assert cost(exact(4), baseline=exact(4), weights=still).energy_fj == 0


@pytest.mark.parametrize("multiplier", [exact(4, True), amnn.Multiplier(mitchell(3).table)], ids=["gates", "table"])
def test_a_trip_through_verilog_keeps_the_cost(multiplier, tmp_path):
    multiplier.save(tmp_path / "m.v")
    assert cost(amnn.Multiplier.load(tmp_path / "m.v"), baseline=exact(4)) == cost(multiplier, baseline=exact(4))


def test_own_power_figures_replace_the_estimate(tmp_path):
    truncated(4, 3).save(tmp_path / "t43.npz")
    m, table = amnn.Multiplier.load(tmp_path / "t43.npz"), tmp_path / "power.csv"
    table.write_text("Measured\nname;rank;power_mw\nexact;1;0,4\nt43;4;0,1\n")
    assert cost(m, power=table) == amnn.multipliers.Cost(0.25, power=0.1)
    for text, message in [("t43,1\n", "row named exact"), ("exact,1\nt43,low\n", "line 2")]:
        table.write_text(text)
        with pytest.raises(ValueError, match=message):
            cost(m, power=table)


def test_time_limit_and_missing_yosys(monkeypatch):
    with pytest.raises(ValueError, match="time limit"):
        cost(truncated(7, 1), time_limit=0.001)
    monkeypatch.setattr(yosys, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"\[hardware\]"):
        cost(truncated(7, 2))


def test_command_line(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truncated(4, 3).save("t.npy")
    for arguments in ("info t.npy --plot", "convert t.npy t.v --bits 4x4 --signed false", "cost t.v"):
        lut.main(arguments.split())
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("WCE                 17", "rank                4", "estimated", "% of the exact")
    )
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="error: t.bin: .*8 x 8"):
        lut.main(["convert", "t.npy", "t.bin"])


def test_a_bare_table_is_marked_and_stays_apart_from_its_netlist(tmp_path):
    netlist = amnn.multipliers.drum(4, kept=2)
    bare = amnn.Multiplier(netlist.table, output_bits=netlist.output_bits)
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).eval(), torch.randn(64, 8)
    options = {"baseline": exact(2)}
    candidates = {"bare": bare, "netlist": netlist}
    with pytest.warns(UserWarning, match="'bare'.* ROM"):
        assignment = amnn.assign(model, candidates, [x], lambda own: own(x).abs().sum().item(), budget=1e3, goal="area")
    assert assignment.roms == ("bare",)

    amnn.calibrate(amnn.convert(model, netlist, overrides={"0": bare}), [x])
    report = amnn.report(model, x, costs=options)
    areas = [cost(multiplier, **options).area_um2 for multiplier in (bare, netlist)]
    assert [layer.cost.area_um2 for layer in report.layers.values()] == areas
    assert [layer.cost.is_rom for layer in report.layers.values()] == [True, False] and "ROM" in report.summary()
    amnn.export(model, tmp_path, verilog=True)
    assert [cost(amnn.Multiplier.load(tmp_path / f"table_{n}.v"), **options).is_rom for n in (0, 1)] == [True, False]


def gate(folder, expression):
    """A circuit of 2 x 2 bits, whose lowest output bit is this expression."""
    ports = "input [1:0] a, input [1:0] b, output [3:0] o"
    (folder / "gate.v").write_text(f"module gate({ports}); assign o = {{3'b0, {expression}}}; endmodule")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it looks nothing like a product
        return amnn.Multiplier.load(folder / "gate.v", signed=False)


# An input changes in half of the steps, and the output of a NAND or an AND in 2 * 1/4 * 3/4 of them.
INPUT_CHANGES, OUTPUT_CHANGES = 0.5, 0.375


@pytest.mark.parametrize(("expression", "area", "cells"), [("~(a[0] & b[0])", 2, 1), ("a[0] & b[0]", 3, 2)])
def test_gates_worked_out_by_hand(tmp_path, expression, area, cells):
    """Each cell takes 10 ps. Each net drives 1 fF at 1 V, so it takes 0.5 fJ for a change."""
    (tmp_path / "cells.lib").write_text(liberty(CELLS))
    found = cost(gate(tmp_path, expression), liberty=tmp_path / "cells.lib")
    assert (found.area_um2, found.delay_ps) == (area, 10 * cells)
    assert found.energy_fj == pytest.approx(0.5 * (2 * INPUT_CHANGES + cells * OUTPUT_CHANGES), rel=0.03)


def test_a_nand_of_the_default_library_worked_out_by_hand(tmp_path):
    """The figures are those of NAND2xp5 and INVx1 in cells.csv. Inputs rise in 24.7 ps, and the load is 0.62 fF."""
    found = cost(gate(tmp_path, "~(a[0] & b[0])"))
    per_femtofarad = 0.7**2 / 2
    energy = 2 * INPUT_CHANGES * 0.507 * per_femtofarad + OUTPUT_CHANGES * (0.62 * per_femtofarad + 0.108)
    assert found.area_um2 == pytest.approx(0.05832) and found.energy_fj == pytest.approx(energy, rel=0.03)
    assert found.delay_ps == pytest.approx(3.34 + 0.256 * 24.7 + 6.26 * 0.62, rel=0.01)


def test_a_lane_lies_within_bounds_that_follow_from_its_cells(tmp_path):
    """Counting 16 bits takes 11 full and 4 half adders. As NANDs of area 2, those take 9 and 5 cells at most."""
    (tmp_path / "cells.lib").write_text(liberty(CELLS))
    found = cost(gate(tmp_path, "a[0] & b[0]"), liberty=tmp_path / "cells.lib")
    cells_per_lane = (11 * 9 + 4 * 5) / 16
    assert 2 + cells_per_lane < found.lane_area_um2 < 3 + 3 * cells_per_lane
    assert 50 < found.lane_delay_ps <= 20 + 7 * 60  # at most seven adders in a row, each six cells deep
    assert found.energy_fj + 0.1 * cells_per_lane < found.lane_energy_fj < found.energy_fj + 1.5 * cells_per_lane


def with_cell(inputs, function, attributes="", area=1, timing='cell_rise(scalar) { values("10"); }', template=""):
    """The plain library with one more cell."""
    pins = "".join(f"pin({pin}) {{ direction: input; capacitance: 1; }} " for pin in inputs)
    arc = f'timing() {{ related_pin: "{" ".join(inputs)}"; {timing} rise_transition(scalar) {{ values("10"); }} }}'
    output = f"pin(Y) {{ direction: output; function : {function};\n {arc} }}"
    return liberty(CELLS)[:-1] + f"{template} cell(MORE) {{ area: {area}; {attributes} {pins} {output} }} }}"


@pytest.mark.parametrize(
    ("cell", "area"),
    [
        (("AB", '"A&B"'), 1),
        (("AB", "A * B"), 1),
        (("AB", "!(!A + !B) /* and */"), 1),
        (("AB", '"A&B"', 'is_isolation_cell: "true";'), 3),
        (("ABCDE", '"!(A B C D E)"', "", 40), 3),
        (("ABCDEF", '"!(A B C + D E F)"', "", 40), 3),
    ],
)
def test_cells_as_whole_libraries_have_them(tmp_path, cell, area):
    """An AND is the added cell where that may be used, and otherwise a NAND and an inverter."""
    (tmp_path / "cells.lib").write_text(with_cell(*cell))
    circuit = gate(tmp_path, "a[0] & b[0]")
    assert cost(circuit, liberty=tmp_path / "cells.lib", baseline=circuit).area_um2 == area


def test_a_table_with_an_axis_for_the_other_output(tmp_path):
    axes = "total_output_net_capacitance", "related_out_total_output_net_capacitance", "input_net_transition"
    fields = "".join(f'variable_{n}: {name}; index_{n}("0, 20"); ' for n, name in enumerate(axes, 1))
    timing = 'cell_rise(three) { values("1, 3", "50, 50", "41, 43", "50, 50"); }'
    template = f"lu_table_template(three) {{ {fields} }}"
    (tmp_path / "cells.lib").write_text(with_cell("AB", '"A&B"', timing=timing, template=template))
    circuit = gate(tmp_path, "a[0] & b[0]")
    delay = cost(circuit, liberty=tmp_path / "cells.lib", baseline=circuit).delay_ps
    assert delay == pytest.approx(1 + 40 * 1 / 20 + 2 * 10 / 20)  # under a load of 1 fF, after a slew of 10 ps
