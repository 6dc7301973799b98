import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from amnn import Multiplier
from amnn.multipliers import exact, truncated
from tests.cases import random_multiplier

FIXTURES = Path(__file__).parents[1] / "fixtures"
SKEWED = Multiplier.from_function(lambda x, w: x * (w | 1), bits=(4, 3), signed=True)
ROWS = SKEWED.table.tolist()


def same(a, b, output_bits=True):
    return (
        torch.equal(a.table, b.table) and a.signed == b.signed and (not output_bits or a.output_bits == b.output_bits)
    )


def lines(rows, delimiter=",", end="\n", form="{}"):
    return "".join(delimiter.join(form.format(cell) for cell in row) + end for row in rows)


@pytest.mark.filterwarnings("ignore:.*nothing like a product")
@pytest.mark.parametrize("suffix", [".npz", ".npy", ".csv", ".CSV", ".tsv", ".txt", ".hex", ".coe"])
def test_round_trip(tmp_path, suffix):
    rng, path = random.Random(0), tmp_path / f"m{suffix}"
    for _ in range(12):
        bits, signed = (rng.randint(2, 8), rng.randint(2, 8)), (rng.random() < 0.5, rng.random() < 0.5)
        m = random_multiplier(bits, signed, rng.randint(sum(bits), 16))
        m.save(path)
        assert same(
            Multiplier.load(path, **({"signed": signed} if suffix in (".npy", ".txt") else {})),
            m,
            suffix not in (".npy", ".txt"),
        )
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "name", ["table_v1.npz", "table_v1.csv", "table_v1.hex", "table_v1.coe", "table_v1.txt", "table_v1.v"]
)
def test_stored_versions_open(name):
    if name.endswith(".v"):
        pytest.importorskip("pyosys")
    m = Multiplier.load(FIXTURES / name)
    assert torch.equal(m.table, truncated((4, 3), 2, (False, True)).table)
    assert (m.signed, m.output_bits) == ((False, True), 9)


@pytest.mark.parametrize("signed", [(False, False), (True, True), (False, True), (True, False)])
def test_content_settles_signedness_order_and_widths(tmp_path, signed):
    m, path = truncated((6, 4), 3, signed), tmp_path / "m.npy"
    by_pattern = m.table.roll([32 * signed[0], 8 * signed[1]], [0, 1])
    for values in (m.table, by_pattern, m.table.flatten(), by_pattern.flatten()):
        np.save(path, values.numpy())
        assert same(Multiplier.load(path), m)
    swapped = Multiplier.load(path, transpose=True, signed=signed[::-1], bits=(4, 6))
    assert torch.equal(swapped.table, m.table.T) and swapped.signed == signed[::-1]


def test_unsettled_content_names_the_hint(tmp_path):
    np.save(tmp_path / "m.npy", random_multiplier((4, 4), (True, True)).table.numpy().flatten())
    with pytest.raises(ValueError, match="pass signed=.* and bits="):
        Multiplier.load(tmp_path / "m.npy")
    with pytest.warns(UserWarning, match="nothing like a product"):
        Multiplier.load(tmp_path / "m.npy", signed=True, bits=4)


LABELLED = [[x, *row] for x, row in enumerate(ROWS, -8)]
TRIPLES = random.Random(0).sample([(x, w, v) for x, *row in LABELLED for w, v in enumerate(row, -4)], 128)
TEXTS = {
    "semicolons and decimal commas": lines(ROWS, ";", form="{},0"),
    "tabs and CRLF": lines(ROWS, "\t", "\r\n"),
    "aligned spaces": lines(ROWS, " ", form="{:6}"),
    "BOM and quotes": "\ufeff" + lines(ROWS, form='"{}"'),
    "title, comment and blank lines": "Design 7, 2024\n# 4 x 3\n\n" + lines(ROWS, end=",\n\n") + ",,,\nEnd\n",
    "exponents": lines(ROWS, form="{:.1e}"),
    "labels": lines([["x\\w", *range(-4, 4)], *LABELLED]),
    "labels under an empty corner, descending": lines([["", *range(-4, 4)], *reversed(LABELLED)]),
    "named labels": lines([["", *(f"w={w}" for w in range(-4, 4))], *([f"x={x}", *r] for x, *r in LABELLED)]),
    "positions as labels": lines([range(8), *ROWS]),
    "one value per line": "value\n" + lines(ROWS, "\n"),
    "one line": lines(ROWS, end=","),
    "triples": "a b product\n" + lines(TRIPLES, " "),
    "triples of bit patterns": lines((x % 16, w % 8, v) for x, w, v in TRIPLES),
    "triples with the value first": "product,a,b\n" + lines((v, x, w) for x, w, v in TRIPLES),
    "labels with exponents": lines([[0, *range(-4, 4)], *LABELLED], form="{:.2e}"),
    "triples with the weight first": "w,x,value\n" + lines((w, x, v) for x, w, v in TRIPLES),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_as_people_save_it(tmp_path, name):
    for encoding in ("utf-8", "utf-16")[: 2 - name.startswith("BOM")]:
        (tmp_path / "m.csv").write_bytes(TEXTS[name].encode(encoding))
        assert same(Multiplier.load(tmp_path / "m.csv"), SKEWED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows of numbers"),
        (lines(ROWS[:11]), "11 rows of 8 values"),
        (lines(ROWS[:9]), "labels"),
        (lines([*ROWS[:5], ROWS[5][:-1], *ROWS[6:]]), "line 6 has 7 values"),
        (lines(ROWS).replace("-24", "2o"), "line 1, value 7: '2o' is not a number"),
        (lines(ROWS).replace("-24", "2.5"), r"line 1, value 7: '2.5' is not an integer"),
        (lines(ROWS).replace("-24", "1.000"), "thousands separator"),
        (lines(ROWS).replace("24,24", "24,", 1), "line 1, value 2: '' is not a number"),
        (re.sub(r"-(\d+)", r"(\1)", lines(ROWS)), r"line 1, value 5: '\(8\)' is not a number"),
        (lines(TRIPLES[1:]), rf"pair \({TRIPLES[0][0]}, {TRIPLES[0][1]}\) is missing"),
        (lines([*TRIPLES, TRIPLES[2]]), "line 129 repeats the pair .* of line 3"),
        (lines([*TRIPLES, (300, 0, 0)]), "more than 8 bits"),
        ("# amnn table version 1: int4 x int3 -> 7 bits\n" + lines(ROWS[:8]), "promises 16 x 8"),
        ("# amnn table version 2\n" + lines(ROWS), "version 2"),
    ],
)
def test_bad_text_names_file_and_place(tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(ValueError, match=f"m.csv: .*{message}"):
        Multiplier.load(tmp_path / "m.csv")


def test_bad_files(tmp_path):
    exact().save(tmp_path / "good.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "good.npz").read_bytes()[:5000])
    np.save(tmp_path / "objects.npy", np.full((4, 4), None))
    np.savez(tmp_path / "objects.npz", table=np.full((4, 4), None))
    np.savez(tmp_path / "future.npz", version=3)
    np.savez_compressed(tmp_path / "bomb.npz", np.zeros(1 << 22))
    (tmp_path / "huge.csv").write_bytes(bytes(17 << 20))
    for name, message in {
        "cut.npz": "not a readable",
        "objects.npy": "plain numbers",
        "objects.npz": "plain arrays",
        "future.npz": "version 3",
        "bomb.npz": "limit",
        "huge.csv": "16 MiB",
        "m.xlsx": "unknown suffix",
    }.items():
        with pytest.raises(ValueError, match=f"{name}: .*{message}"):
            Multiplier.load(tmp_path / name)
    with pytest.raises(ValueError, match="contradicts"):
        Multiplier.load(tmp_path / "good.npz", signed=True)
    with pytest.raises(ValueError, match="bits"):
        Multiplier.load(tmp_path / "good.npz", bits=4)


@pytest.mark.filterwarnings("ignore:.*nothing like a product")
@pytest.mark.parametrize(
    ("name", "named", "signed"),
    [
        ("m.bin", None, False),
        ("m.h", None, True),
        ("m.h", None, False),
        ("m.txt", "approxtorch", True),
        ("m.txt", "tram", (False, True)),
    ],
)
def test_other_tools_formats_round_trip(tmp_path, name, named, signed):
    m = random_multiplier(signed=signed if isinstance(signed, tuple) else (signed, signed))
    m.save(tmp_path / name, format=named)
    assert same(Multiplier.load(tmp_path / name, signed=signed), m)


@pytest.mark.parametrize(
    ("name", "named", "m"),
    [
        ("m.bin", None, exact(7)),
        ("m.bin", None, exact(8, True)),
        ("m.h", None, exact(4)),
        ("m.txt", "approxtorch", exact(8, (False, True))),
        ("m.csv", "tram", exact(4)),
        ("m.blif", None, exact(4)),
    ],
)
def test_a_format_refuses_what_it_cannot_hold(tmp_path, name, named, m):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=name):
        m.save(tmp_path / name, format=named)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


PATTERNS = SKEWED.table.roll([8, 4], [0, 1])
WORDS = (PATTERNS.flatten() % 128).tolist()
FOREIGN = {
    "m.h": "/* {1} */ const int16_t lut [8][16] = {"
    + ",\n".join("{" + str(row)[1:-1] + "}" for row in PATTERNS.T.tolist())
    + "};",
    "m.hex": "@0\n" + " ".join(f"{word:02X}" for word in WORDS) + " // end",
    "m.coe": "; ROM\nMEMORY_INITIALIZATION_RADIX = 2;\nMEMORY_INITIALIZATION_VECTOR =\n"
    + " ".join(f"{w:07b}" for w in WORDS)
    + ";",
    "m.txt": "INFO: Mean error: 1 2 3\nLUT for approximate multiplier:\n"
    + lines(TRIPLES, " ")
    + "LUT for the gradient\n0 0 1\n",
}


@pytest.mark.parametrize("name", FOREIGN)
def test_foreign_files_and_their_truncation(tmp_path, name):
    (tmp_path / name).write_text(FOREIGN[name], newline="\r")
    assert same(Multiplier.load(tmp_path / name), SKEWED)
    (tmp_path / name).write_text(FOREIGN[name][: len(FOREIGN[name]) * 3 // 4])
    with pytest.raises(ValueError, match=f"{name}: .*(line|cut short)"):
        Multiplier.load(tmp_path / name)
