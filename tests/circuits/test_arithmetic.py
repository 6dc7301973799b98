"""Verilog's arithmetic operators give their values, and cost what the families' circuits do."""

import numpy as np
import pytest

from amnn import Multiplier
from amnn.circuits.reading.netlist import words_of_module
from amnn.multipliers import cost, exact

pytest.importorskip("pyosys")


def module(statements, sign="signed"):
    return f"module top(input {sign} [5:0] a, input {sign} [3:0] b, output {sign} [9:0] p);\n{statements}\nendmodule"


@pytest.mark.parametrize(
    ("sign", "product"),
    [
        ("", "a * b"),
        ("signed", "a * b"),
        ("signed", "$signed({{4{a[5]}}, a}) * $signed({{6{b[3]}}, b})"),  # signs that are extended by hand
        ("signed", "{{4{a[5]}}, a} * {{6{b[3]}}, b}"),  # the same in an unsigned product
    ],
)
def test_a_product_that_is_written_with_a_star_costs_what_the_exact_family_does(tmp_path, sign, product):
    (tmp_path / "top.v").write_text(module(f"assign p = {product};", sign))
    multiplier = Multiplier.load(tmp_path / "top.v")
    family = exact((6, 4), signed=bool(sign))
    assert multiplier.table.tolist() == family.table.tolist()
    assert cost(multiplier).area_um2 == pytest.approx(cost(family).area_um2, rel=0.02)


@pytest.mark.parametrize(
    "product",
    [
        "a * b",
        "$signed({{6{a[5]}}, a}) * $signed({{8{b[3]}}, b})",  # signs that are extended by hand
        "a * $signed(b[3:1]) * 2 + a * $signed({1'b0, b[0]})",
    ],
)
def test_a_signed_product_in_a_wider_output_is_exact_and_pays_for_no_extended_signs(tmp_path, product):
    text = f"module top(input signed [5:0] a, input signed [3:0] b, output signed [11:0] p); assign p = {product};"
    (tmp_path / "top.v").write_text(f"{text} endmodule")
    multiplier = Multiplier.load(tmp_path / "top.v")
    assert multiplier.table.tolist() == [[a * b for b in range(-8, 8)] for a in range(-32, 32)]
    if "+" not in product:
        assert cost(multiplier).area_um2 < 1.3 * cost(exact((6, 4), signed=True)).area_um2


@pytest.mark.parametrize(
    ("statements", "function"),
    [
        ("assign p = a * $signed(b[3:1]) * 2 + a * $signed({1'b0, b[0]});", lambda a, b: a * b),
        ("assign p = 5 - a * b - a;", lambda a, b: 5 - a * b - a),
        ("assign p = a < b ? -a : a - b;", lambda a, b: np.where(a < b, -a, a - b)),
        ("wire [4:0] cut = a * b; assign p = cut + a[2:0];", lambda a, b: a * b % 32 + a % 8),
        ("assign p = {a[5], a[5], a} * b[2:0];", lambda a, b: a % 256 * (b % 8)),  # extended only part of the way
        ("assign p = a + (p << 1);", lambda a, b: -a + 0 * b),  # no loop, since each bit needs only lower ones
    ],
)
def test_sums_products_and_comparisons_give_their_values(statements, function):
    a = np.r_[0:32, -32:0][:, None]
    b = np.r_[0:8, -8:0]
    assert words_of_module(module(statements)).tolist() == (function(a, b) % 1024).tolist()


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("assign p = a * b + p;", "line 2: the netlist has a loop"),
        ("wire open; assign p = a * b + open;", "is a wire undriven"),
        ("wire [999:0] t = {100{a}} * {250{b}}; assign p = t[999:990];", "600,000 bits.*up to 100,000"),
    ],
)
def test_arithmetic_that_cannot_be_built_is_refused(statements, message):
    with pytest.raises(ValueError, match=message):
        words_of_module(module(statements))
