import pytest
import torch

import amnn
from amnn import lut
from amnn.hardware import yosys
from amnn.multipliers import cost, exact, truncated
from tests.cases import small_model

pytest.importorskip("pyosys")

CELLS = {"INV": (1, "A", "!A"), "BUF": (2, "A", "A"), "NAND": (2, "AB", "!(A&B)"), "NOR": (2, "AB", "!(A|B)")}


def test_cost_and_its_weighting_by_products():
    narrow = cost(truncated(4, 3))
    assert cost(exact(4)).ratio == 1 and 0.4 < narrow.ratio < 0.85 and narrow.depth <= narrow.exact_depth
    model, x = amnn.convert(small_model(), exact(4), overrides={"0": truncated(4, 3)}), torch.randn(1, 3, 8, 8)
    amnn.calibrate(model, [x])
    report = amnn.report(model, x, costs=True)
    assert report.relative_cost == pytest.approx((13824 * narrow.ratio + 4648) / (13824 + 4648))
    assert report.baseline_cost == pytest.approx(
        report.relative_cost * narrow.exact_transistors / cost(exact()).transistors
    )
    assert amnn.report(model, x, costs={"baseline": exact(4)}).baseline_cost == report.relative_cost
    assert "truncated(bits=4, columns=3)" in str(report)
    assert str(report).count("estimated") == 2


def test_liberty(tmp_path):
    cells = [
        f"cell({name}) {{ area: {area}; "
        + "".join(f"pin({p}) {{ direction: input; }} " for p in pins)
        + f'pin(Y) {{ direction: output; function: "{function}"; }} }}'
        for name, (area, pins, function) in CELLS.items()
    ]
    (tmp_path / "my cells.lib").write_text("library(demo) {\n" + "\n".join(cells) + "\n}")
    found = cost(truncated(4, 3), liberty=tmp_path / "my cells.lib")
    assert 0.3 * found.transistors < found.area < 0.8 * found.transistors and found.ratio < 1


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
