import shutil
import subprocess

import numpy as np
import pytest
import torch

from amnn import Multiplier
from amnn.circuits import verilog
from amnn.multipliers import broken_array, cost, drum, exact, kulkarni, mitchell, sign_magnitude, truncated
from amnn.multipliers.files.words import words_of
from tests.cases import random_multiplier

pytest.importorskip("pyosys")

CIRCUITS = {
    "truncated": lambda: truncated(8, 8),
    "signed array": lambda: broken_array((6, 4), 1, 3, True),
    "drum": lambda: drum((7, 5), 3, (True, False)),
    "mitchell": lambda: mitchell((4, 6), True),
    "kulkarni": lambda: kulkarni(5),
    "sign-magnitude": lambda: sign_magnitude(mitchell(4)),
    "rom": lambda: random_multiplier((5, 6), (False, True), 13),
}
PORTS = "module m(input [3:0] A, input [2:0] B, output [6:0] O);\n"


@pytest.mark.parametrize("name", CIRCUITS)
def test_round_trip_and_icarus_agrees(tmp_path, name):
    m = CIRCUITS[name]()
    m.save(tmp_path / "dut_1.v")
    back = Multiplier.load(tmp_path / "dut_1.v")
    assert torch.equal(back.table, m.table) and (back.signed, back.output_bits) == (m.signed, m.output_bits)
    assert ("case" in (tmp_path / "dut_1.v").read_text()) == (name == "rom")
    if not shutil.which("iverilog"):
        pytest.skip("needs Icarus Verilog")
    (a, b), width = m.bits, m.output_bits
    (tmp_path / "bench.v").write_text(
        f"module bench; reg [{a + b}:0] i; wire [{width - 1}:0] o;"
        f"{verilog.module_name('dut_1')} dut(i[{a + b - 1}:{b}], i[{b - 1}:0], o);"
        f'initial for (i = 0; i < {1 << (a + b)}; i = i + 1) #1 $display("%d", o); endmodule'
    )
    subprocess.run(["iverilog", "-o", "sim", "bench.v", "dut_1.v"], cwd=tmp_path, check=True)
    printed = subprocess.run(["vvp", "sim"], cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert np.array_equal(np.array(printed.split(), int), words_of(m.stored()).flatten())


def test_hierarchy_header_and_transposition(tmp_path):
    (tmp_path / "c.v").write_text(
        "// PDK45_PWR = 0.25 mW\n// PDK45_AREA = 31.5 um2\n"
        "module unused(input a, output y); assign y = a; endmodule\n"
        "module core #(parameter K = 0)(input [7:0] p, q, output [15:0] r); assign r = p * (q | K); endmodule\n"
        + PORTS
        + "wire [15:0] r; core #(1) u({4'd0, A}, {5'd0, B}, r); assign O = r; endmodule"
    )
    m = Multiplier.load(tmp_path / "c.v")
    assert torch.equal(m.table, Multiplier.from_function(lambda x, w: x * (w | 1), (4, 3)).table)
    assert m.published == {"power_mw": 0.25, "area_um2": 31.5}
    Multiplier.load(tmp_path / "c.v", transpose=True).save(tmp_path / "t.v")
    assert torch.equal(Multiplier.load(tmp_path / "t.v").table, m.table.T)


def test_blif(tmp_path):
    (tmp_path / "k.blif").write_text(
        ".model k\n.inputs a0 a1 b0 b1\n.outputs o0 o1 o2 o3\n.names a0 b0 o0\n11 1\n"
        ".names a0 a1 b0 b1 o1\n-11- 1\n1--1 1\n.names a1 b1 o2\n11 1\n.names $false o3\n1 1\n.end\n"
    )
    assert torch.equal(Multiplier.load(tmp_path / "k.blif", signed=False).table, kulkarni(2).table)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PORTS + "assign O = A * ;\nendmodule", "line 2.*syntax error"),
        (PORTS + "reg [6:0] r;\nalways @(posedge A[0]) r <= B;\nassign O = r; endmodule", "line 3: .*clocked"),
        (PORTS + "wire p, q;\nassign p = q ^ A[0];\nassign q = p & B[0]; assign O = q; endmodule", "line [34]: .*loop"),
        (PORTS + "assign O[3:0] = A; endmodule", "undefined"),
        *(
            (PORTS + f"assign O = {first}; {second} endmodule", "line 1: the wire [AO] has more than one driver")
            for first, second in [
                ("A * B", "assign O[0] = A[1] & B[1];"),
                ("A * B", "assign O[0] = A[1];"),
                ("A * B", "assign O[0] = 0;"),
                ("{A, B}", "assign O[0] = A[1];"),
                ("A * B", "assign A[0] = B[0];"),
            ]
        ),
        (PORTS + "missing u(A, B, O); endmodule", "missing"),
        ('\n`include "other.v"', "line 2: `include"),
        ("module m(input [63:0] A, B, output [127:0] O); assign O = A * B; endmodule", "at most 16 bits"),
        ("", "no module"),
    ],
)
def test_bad_netlists(tmp_path, text, message):
    (tmp_path / "bad.v").write_text(text)
    with pytest.raises(ValueError, match=f"bad.v: .*{message}"):
        Multiplier.load(tmp_path / "bad.v")


@pytest.mark.parametrize("name", ["x; shell touch oops", "module", "3 $(a) `b` é"])
def test_names_stay_text(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    exact(3).save(f"{name}.v")
    assert cost(Multiplier.load(f"{name}.v")).area_um2 > 0
    assert [path.name for path in tmp_path.iterdir()] == [f"{name}.v"]


def test_wrong_verilog_is_never_written(tmp_path):
    m = mitchell(3)
    m._body = "assign o = a * b;"
    with pytest.raises(ValueError, match="differs from the table"):
        m.save(tmp_path / "m.v")
    assert not list(tmp_path.iterdir())
    m.load_state_dict(truncated(3, 2).state_dict())
    m.save(tmp_path / "m.v")


@pytest.mark.parametrize("first, second", ["xy", "yx"])
def test_the_first_input_of_a_blif_is_the_activation(first, second, tmp_path):
    lines = [".model m", f".inputs {first}[0] {first}[1] {second}[0] {second}[1]", ".outputs z[0] z[1] z[2] z[3]"]
    table = [[x * (w & 2) + (x & 2) * (w & 1) for w in range(4)] for x in range(4)]
    for bit in range(4):
        lines.append(f".names {first}[1] {first}[0] {second}[1] {second}[0] z[{bit}]")
        lines += [f"{x:02b}{w:02b} 1" for x in range(4) for w in range(4) if table[x][w] >> bit & 1] or ["---- 0"]
    (tmp_path / "m.blif").write_text("\n".join([*lines, ".end\n"]))
    assert Multiplier.load(tmp_path / "m.blif", signed=False).table.tolist() == table
