"""Netlists as synthesis tools and FPGA designers write them."""

import numpy as np
import pytest

from amnn import Multiplier
from amnn.circuits.reading import size, sources

pytest.importorskip("pyosys")

HEAD = "module top(input [1:0] a, input [1:0] b, output [3:0] p);\n"
GATES = [
    *("and p[0] a[0] b[0]", "and m a[1] b[0]", "and n a[0] b[1]", "and t a[1] b[1]"),
    *("and c m n", "xor p[1] m n", "xor p[2] t c", "and p[3] t c"),
]
CELLS = """
primitive differ(y, a, b); output y; input a, b; table
0 0 : 0; 0 1 : 1; 1 0 : 1; 1 1 : 0; x ? : x; endtable endprimitive
primitive store(q, d, clock); output q; reg q; input d, clock; table 0 r : ? : 0; 1 r : ? : 1; endtable endprimitive
module and2(output Y, input A, B); and (Y, A, B); endmodule
module xor2(output Y, input A, B); differ (Y, A, B); endmodule
module flop(output Y, input A, B); store inner(Y, A, B); endmodule
"""
INSTANCES = "".join("{0}2 g{4}({1}, {2}, {3});\n".format(*gate.split(), number) for number, gate in enumerate(GATES))
BLIF = ".model top\n.inputs a[0] a[1] b[0] b[1]\n.outputs p[0] p[1] p[2] p[3]\n" + "".join(
    ".gate {}2 Y={} A={} B={}\n".format(*gate.split()) for gate in GATES
)
XILINX = """wire [3:0] sums, carries; wire s, d, t;
  LUT2 #(.INIT(4'h8)) low(.O(p[0]), .I0(a[0]), .I1(b[0]));
  LUT6_2 #(.INIT(64'h7888788888888888)) both(.O6(s), .O5(d),
    .I0(a[1]), .I1(b[0]), .I2(a[0]), .I3(b[1]), .I4(1'b1), .I5(1'b1));
  LUT2 high(.O(t), .I0(a[1]), .I1(b[1])); defparam high.INIT = 4'h8;
  CARRY4 chain(.O(sums), .CO(carries), .CI(1'b0), .CYINIT(1'b0), .DI({3'b0, d}), .S({2'b0, t, s}));
  assign p[3:1] = sums[2:0];
"""
CHAIN = "reg [3:0] r; assign p = r; always @* if (b == 0) r = 0; else if (b == 1) r = a; else if (b == 2) r = 2 * a;"
DESIGNS = {
    "primitives": {"top.v": f"{HEAD}wire m, n, t, c;\n{INSTANCES}endmodule", "cells.v": CELLS},
    "blif of cells": {"top.blif": BLIF + ".end\n", "cells.v": CELLS},
    "xilinx": {"top.v": f"{HEAD}{XILINX}endmodule"},
    "if chain": {"top.v": f"{HEAD}{CHAIN} else if (b == 3) r = 3 * a;\nendmodule"},
    "array of gates": {
        "top.v": HEAD
        + "wire [1:0] l, h; and f [1:0] (l, a, b[0]); and g [1:0] (h, a, b[1]); rows r(l, h, p); endmodule",
        "rows.v": "module rows(input [1:0] l, input [1:0] h, output [3:0] p); assign p = l + {h, 1'b0}; endmodule",
    },
}


def load(folder, files, **hints):
    for name, text in files.items():
        (folder / name).write_text(text)
    return Multiplier.load(folder / next(iter(files)), **hints)


@pytest.mark.parametrize("name", DESIGNS)
def test_ordinary_designs_give_their_table(tmp_path, name):
    assert load(tmp_path, DESIGNS[name]).table.tolist() == np.outer(range(4), range(4)).tolist()


WIDE = "module top(input signed [11:0] a, input [9:0] b, output reg signed [21:0] p); always @* {} endmodule"


def test_a_wide_design_is_read_as_gates_with_its_signs(tmp_path):
    files = {
        "top.v": WIDE.format(
            "if (b[0]) p = a * $signed({1'b0, b}); else if (!b[0]) p = a * $signed({2'b01, b}) - 1024 * a;"
        )
    }
    multiplier = load(tmp_path, files, transpose=True)
    assert (multiplier.bits, multiplier.signed) == ((10, 12), (False, True))
    x, w = np.random.default_rng(0).integers(1024, size=(2, 500)) * [[1], [4]]
    assert (multiplier.products(x, w) == x * (w - 2048)).all()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"top.v": f"{HEAD}{CHAIN}\nendmodule"}, r"undefined for the inputs \(0, 3\).*latch"),
        ({"top.v": WIDE.format("if (a != 77 || b != 99) p = a * $signed({1'b0, b});")}, "undefined for some.*latch"),
        ({"top.v": WIDE.format("p = a + b;")}, "Is it an adder"),
        ({"top.v": WIDE.format("p = a * $signed({1'b0, b}) >>> 10;")}, "times the product"),
        ({"top.blif": BLIF + ".end\n"}, r"module \w+2 is missing.*\.gate"),
        (
            {"top.v": f"{HEAD}wire m, n, t, c;\n{INSTANCES.replace('xor2', 'flop')}endmodule", "cells.v": CELLS},
            "has a latch or a memory",
        ),
    ],
)
def test_designs_without_one_product_are_refused(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, files)


def test_designs_past_the_limits_of_size_are_refused(tmp_path, monkeypatch):
    many_products = " ^ ".join(f"(a + {number}) * b" for number in range(200))
    with pytest.raises(ValueError, match="far more than the 20,000 gates"):
        load(tmp_path, {"top.v": WIDE.format(f"p = {many_products};")})
    monkeypatch.setattr(size, "MAX_GATES", 300)
    with pytest.raises(ValueError, match="gates, but a circuit without a table may have up to 300"):
        load(tmp_path, {"top.v": WIDE.format("p = a * b;")})
    with pytest.raises(ValueError, match=f"up to {sources._MAX_STATEMENTS:,} assignments and gates"):
        load(tmp_path, {"top.v": HEAD + "assign p = a;\n" * (sources._MAX_STATEMENTS + 1) + "endmodule"})
