"""Files as designers, simulators and spreadsheets write them."""

import ctypes
import subprocess
import warnings

import numpy as np
import pytest
import torch

from amnn import Multiplier
from amnn.cli import lut
from amnn.hardware.cost.powers import matched, read_powers
from amnn.multipliers import exact, perforated
from amnn.multipliers.files.folders import load_all

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TABLE, SIGNED = (perforated(4, 1, 0, signed).table.numpy() for signed in (False, True))  # x * (w & ~1)
PAIRS = [(x, w, TABLE[x, w]) for x, w in np.ndindex(16, 16)]
PORTS, PRODUCT = "input [3:0] x, input [3:0] w, output [7:0] y", "x * (w & 4'he)"
DESIGN = f"module m({PORTS}); assign y = {PRODUCT}; endmodule\n"
HOLDER = f"module outer({PORTS}); m inner(x, w, y); endmodule\n"


def loaded(folder, files, **hints):
    for name, text in files.items():
        (folder / name).write_text(text if isinstance(text, str) else "\n".join(text))
    return Multiplier.load(folder / next(iter(files)), **hints)


def braces(table):
    return ",".join("{" + ",".join(map(str, row)) + "}" for row in table.T)


TWO_ARRAYS = f"int good[16][16] = {{{braces(exact(4).table.numpy())}}};\nint lut[16][16] = {{{braces(TABLE)}}};"
TABLES = {
    "weight first.csv": ["Weight,Input,Product", *(f"{w},{x},{p}" for x, w, p in PAIRS)],
    "units.csv": ["w,x,p", "-,-,LSB", *(f"{w},{x},{p}" for x, w, p in PAIRS)],
    "remarks.csv": ["w,x,exact,approx,remarks", *(f"{w},{x},{x * w},{p},fine" for x, w, p in PAIRS)],
    "product first.csv": ["p,in_b,in_a", *(f"{p},{w},{x}" for x, w, p in PAIRS)],
    "dump.csv": ["a,b,exact,approx,rel. error", *(f"{x},{w},{x * w},{p},0.25" for x, w, p in PAIRS)],
    "dump without names.txt": [f"{x} {w} {p} {x * w}" for x, w, p in PAIRS],
    "pandas.csv": [",w,x,y", *(f"{n},{w},{x},{p}" for n, (x, w, p) in enumerate(PAIRS))],
    "labels.csv": [
        "," + ",".join(f"x={x}" for x in range(16)),
        *(f"w={w}," + ",".join(map(str, TABLE[:, w])) for w in range(16)),
    ],
    "corner.csv": [
        "w\\x," + ",".join(map(str, range(16))),
        *(f"{w}," + ",".join(map(str, TABLE[:, w])) for w in range(16)),
    ],
    "questa.log": [
        "# run -all",
        "# t=0 b=x a=x p=x",
        *(f"# t={n} b={w:2} a={x:2} p={p:3}" for n, (x, w, p) in enumerate(PAIRS * 2)),
    ],
    "equations.txt": [f"{x} * {w} = {p}" for x, w, p in PAIRS],
    "hexadecimal.txt": [f"{x:x} {w:x} {p:02x}" for x, w, p in PAIRS],
    "hexadecimal product.txt": [f"{x} {w} {p:02X}" for x, w, p in PAIRS],
    "binary.txt": [f"{x:04b} {w:04b} {p:08b}" for x, w, p in PAIRS],
    "binary list.txt": [f"{p:08b}" for _, _, p in PAIRS],
    "binary.mem": [f"{p:09_b}" for _, _, p in PAIRS],
}


@pytest.mark.parametrize("name", TABLES)
def test_tables(name, tmp_path):
    assert np.array_equal(loaded(tmp_path, {name: TABLES[name]}).table, TABLE)


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_words_in_twos_complement(bits, tmp_path):
    words = SIGNED.astype(np.int64) % (1 << bits)
    triples = [f"{x - 8} {w - 8} {words[x, w]}" for x, w in np.ndindex(16, 16)]
    matrix = [" ".join(map(str, row)) for row in np.roll(words, (8, 8), (0, 1))]
    for lines, hints in ((triples, {}), (matrix, {}), (matrix, {"signed": True})):
        assert np.array_equal(loaded(tmp_path, {"t.txt": lines}, **hints).table, SIGNED)


@pytest.mark.parametrize(
    "name, text", [("t.h", TWO_ARRAYS), ("t.csv", ["x,w,old,lut", *(f"{x},{w},{p & ~7},{p}" for x, w, p in PAIRS)])]
)
def test_output_chooses_among_several_products(name, text, tmp_path):
    with pytest.raises(ValueError, match="output="):
        loaded(tmp_path, {name: text})
    assert np.array_equal(loaded(tmp_path, {name: text}, output="lut").table, TABLE)


PIPELINE = """module m(input clk, rst_n, en, input [3:0] x, w, output reg [7:0] y, output valid); reg [3:0] a, b;
assign valid = en; always @(posedge clk) if (en) begin a <= x; b <= w; end
always @(posedge clk or negedge rst_n) if (!rst_n) y <= 0; else y <= a * (b & 4'he); endmodule"""
PARAMETER = (
    "module m #(parameter N = 32)(input [N-1:0] x, w, output [2*N-1:0] y); assign y = x * (w >> 1 << 1); endmodule"
)
NETLISTS = {
    "beside it": ({"t.v": HOLDER, "parts.v": DESIGN, "other.v": "not Verilog"}, {}),
    "include": ({"t.v": '`include "parts.vh"\n' + HOLDER, "parts.vh": DESIGN}, {}),
    "bench": (
        {"t.v": DESIGN + 'module tb(); reg [7:0] r[0:1]; initial begin $readmemh("f", r); #1 $finish; end endmodule'},
        {},
    ),
    "systemverilog": (
        {"t.v": f"module m(input logic [3:0] x, w, output logic [7:0] y); always_comb y = {PRODUCT}; endmodule"},
        {},
    ),
    "gate array": (
        {"t.v": f"module m({PORTS}); wire [3:0] k; and g[3:0](k, w, 4'he); assign y = x * k; endmodule"},
        {},
    ),
    "array port": (
        {"t.sv": "module p(input [3:0] a[2], output [7:0] y); assign y = a[0] * a[1]; endmodule\n"
         f"module m({PORTS}); wire [3:0] a[2]; assign a[0] = x; assign a[1] = w & 14; p p(a, y); endmodule"},
        {},
    ),
    "parameter": ({"t.v": PARAMETER}, {"parameters": {"N": 4}}),
    "pipeline": ({"t.v": PIPELINE}, {"ties": {"rst_n": 1, "en": 1}, "output": "y"}),
    "upper bits": ({"t.v": "module m(input [3:0] x, w, output [7:1] y); assign y = x * w[3:1]; endmodule"}, {}),
    "spare carry": ({"t.v": DESIGN.replace("[7:0]", "[16:0]")}, {}),
    "inner top": ({"t.v": DESIGN + HOLDER.replace("inner(x, w", "inner(w, x")}, {"top": "m"}),
}  # fmt: skip


@pytest.mark.parametrize("name", NETLISTS)
def test_netlists(name, tmp_path):
    multiplier = loaded(tmp_path, NETLISTS[name][0], **NETLISTS[name][1])
    assert np.array_equal(multiplier.table, TABLE)
    multiplier.save(tmp_path / "again.v")


def test_signed_ports_and_parameters_with_gate_arrays(tmp_path):
    text = PARAMETER.replace("input", "input signed").replace(
        "assign y = x * (w >> 1 << 1)", "wire signed [N-1:0] k; and g[N-1:0](k, w, ~N'(1)); assign y = x * k"
    )
    assert np.array_equal(loaded(tmp_path, {"t.sv": text}, parameters={"N": 4}).table, SIGNED)


@pytest.mark.parametrize(
    "text, message",
    [
        ("module add(input [7:0] a, b, output [8:0] s); assign s = a + b; endmodule\n" + DESIGN, "took m among"),
        ("module m(input [3:0] x, w, output [6:0] y); assign y = x * w[3:1]; endmodule", "lacks the product's 1 low"),
    ],
)
def test_a_guess_is_named(text, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        assert np.array_equal(loaded(tmp_path, {"t.v": text}).table, TABLE)


@pytest.mark.parametrize(
    "files", [{"t.v": DESIGN.replace(PRODUCT, "x + w")}, {"t.txt": [f"{x} {w} {p >> 3}" for x, w, p in PAIRS]}]
)
def test_what_is_no_product_gets_a_warning(files, tmp_path):
    with pytest.warns(UserWarning, match="an adder, or .* upper bits"):
        loaded(tmp_path, files)


@pytest.mark.parametrize(
    "files, hints, message",
    [
        ({"t.csv": ["w,x,exact,approx", *(f"{w},{x},{x * w}," for x, w, _ in PAIRS)]}, {}, "only 3 values"),
        ({"t.v": PARAMETER}, {}, r"\['N'\] with parameters="),
        ({"t.v": PARAMETER}, {"parameters": {"M": 4}}, "not M"),
        ({"t.v": PARAMETER}, {"parameters": {"N 4; shell": 4}}, "plain names"),
        ({"t.v": PIPELINE}, {}, "'rst_n', 'en'.* ties="),
        ({"t.v": PIPELINE}, {"ties": {"rst_n": 1, "en": 1}}, "output="),
        ({"t.v": PIPELINE}, {"ties": {"en": 2}}, "cannot tie en"),
        ({"t.v": PIPELINE.replace("y <= a", "y <= y + a")}, {"ties": {"rst_n": 1, "en": 1}, "output": "y"}, "the past"),
        ({"t.v": DESIGN + DESIGN.replace(" m(", " n(")}, {}, "top="),
        ({"t.v": DESIGN}, {"top": "other"}, "other"),
        ({"t.v": HOLDER, "a.v": DESIGN, "b.v": DESIGN}, {}, "each of .* defines it"),
        ({"t.v": HOLDER, "a.v": "\n" + DESIGN.replace("*", "* * ;")}, {}, "a.v, line 2"),
        ({"t.v": '`include "../outside.v"\n' + HOLDER}, {}, "outside the file's folder"),
        ({"t.vhd": "entity"}, {}, "ghdl"),
        ({"t.c": "int f();"}, {}, "from_function"),
        ({"t.csv": "1\n" * 500_000}, {}, "limit .* lines"),
        ({"t.csv": "1," * 2_000_000}, {}, "limit .* words"),
    ],
)
def test_a_refusal_names_the_hint(files, hints, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, files, **hints)


def test_links_do_not_open_other_folders_and_a_list_does(tmp_path):
    (folder := tmp_path / "design").mkdir()
    (tmp_path / "m.v").write_text(DESIGN)
    (folder / "m.v").symlink_to(tmp_path / "m.v")
    for text, message in (('`include "m.v"\n' + HOLDER, "outside"), (HOLDER, "m is missing")):
        with pytest.raises(ValueError, match=message):
            loaded(folder, {"t.v": text})
    assert np.array_equal(Multiplier.load([folder / "t.v", tmp_path / "m.v"]).table, TABLE)


def test_hints_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.v").write_text(PIPELINE)
    with pytest.raises(SystemExit, match="--ties="):
        lut.main(["info", "t.v"])
    lut.main(["convert", "t.v", "t.npy", "--ties", "rst_n=1,en=1", "--output", "y", "--top", "m"])
    assert np.array_equal(np.load("t.npy"), TABLE)


def shifting(x, w):
    upper = x
    upper >>= 2
    return (upper * w << 2) + (x & 3) * (w & 12)


@pytest.mark.parametrize(
    "function", [shifting, lambda x, w: x * w + ((x > 0) + (w > 0)), lambda x, w: {0: 0, 1: 1, 2: 2, 3: 2}[x & 3] * w]
)
def test_a_model_for_integers(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert Multiplier.from_function(function, 4).table.tolist() == [
            [function(x, w) for w in range(16)] for x in range(16)
        ]


def test_models_in_c_and_for_tensors(tmp_path):
    (tmp_path / "m.cpp").write_text('extern "C" int product(int x, int w) { return x * (w & 14); }')
    subprocess.run(["c++", "-shared", "-fPIC", "-o", "m.so", "m.cpp"], cwd=tmp_path, check=True)
    for function in (ctypes.CDLL(str(tmp_path / "m.so")).product, lambda x, w: x * torch.where(w % 2 == 1, w - 1, w)):
        assert np.array_equal(Multiplier.from_function(function, 4).table, TABLE)
    with pytest.raises(ValueError, match=r"fails for \(0, 3\), with KeyError"):
        Multiplier.from_function(lambda x, w: {0: 0, 1: 1, 2: 2}[w], 2)


@pytest.mark.parametrize(
    "text",
    [
        "name,power_leakage,power_total\nexact,0.01,1.25\nm,0.008,0.5\n",
        ",multiplier,power\n0,exact,1.25\n1,m.csv,0.5\n",
        "Results\nid;Design;Power (mW);power saved\n7;Exact;1,250;0\n8;m;0,5;60\n",
        "exact 1.25\nm .5\n",
    ],
)
def test_power_files(text, tmp_path):
    (tmp_path / "p.csv").write_text(text)
    assert read_powers(tmp_path / "p.csv") == {"exact": 1.25, "m": 0.5}


@pytest.mark.parametrize(
    "text, message",
    [
        ('name,power\nexact,"1,250"\nm,980\n', "thousands"),
        ("name,power\nexact,1,250\nm,980\n", "comma"),
        ("exact,1,250\nm,980\n", "comma"),
        ("name,power_static,power_dynamic\nexact,1,2\n", "all power columns"),
    ],
)
def test_ambiguous_power_files(text, message, tmp_path):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_powers(tmp_path / "p.csv")


def test_power_rows_without_a_partner_are_named(tmp_path):
    (tmp_path / "p.csv").write_text("name,power\n37\N{MICRO SIGN}m,2\ntypo,3\n", encoding="utf-8")
    with pytest.warns(UserWarning) as seen:
        assert matched(tmp_path / "p.csv", ["37\N{MICRO SIGN}m", "m"]) == {"37\N{MICRO SIGN}m": 2}
    assert "['m']" in str(seen[0].message) and "['typo']" in str(seen[1].message)


def test_a_library_of_multipliers(tmp_path):
    for name in ("by mae/a.csv", "by wce/a.csv", "by wce/b.npy"):
        perforated(4, 1).save(tmp_path / name)
    for name, text in {"._a.csv": "\0", "README.txt": "Mine", "by mae/a_pdk45.v": HOLDER}.items():
        (tmp_path / name).write_text(text)
    with pytest.warns(UserWarning, match="(?s)skipped 2 .*README.txt.*a_pdk45.v"):
        assert list(load_all(tmp_path)) == ["a", "b"]
    np.savez(tmp_path / "many.npz", patterns=np.roll(SIGNED, (8, 8), (0, 1)), plain=TABLE)
    assert [m.table.tolist() for m in load_all(tmp_path / "many.npz").values()] == [SIGNED.tolist(), TABLE.tolist()]


@pytest.mark.parametrize("line", ["{0} {1} {2}", "t={3} a={0} b={1} p={2}", "{0:09b} {1:05b} {2:014b}", "{2},{0},{1}"])
def test_long_lists_are_read_up_to_8_bits_and_refused_beyond(line, tmp_path):
    def lines(bits):
        heading = ["p,x,w"] * ("," in line)
        return [*heading, *(line.format(x, w, x * w, 1000 + n) for n, (x, w) in enumerate(np.ndindex(1 << bits, 32)))]

    assert torch.equal(loaded(tmp_path, {"t.txt": lines(8)}).table, exact((8, 5)).table)
    with pytest.raises(ValueError, match="more than 8 bits"):
        loaded(tmp_path, {"t.txt": lines(9)})
