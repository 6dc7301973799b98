"""This module writes a table as Verilog.

A body is a run of statements that drive `o` from the bit patterns `a` and `b`.
"""

import re
import textwrap
from collections import defaultdict

import numpy as np

MAX_TERMS = 400  # of a sum of partial products; with more, a ROM is the plainer description

_KEYWORD_LIKE = re.compile(r"[a-z_]+[01]?")  # every Verilog keyword has this form
_MODULE = re.compile(
    r"module \w+ \(A, B, O\);\n  input (signed )?(\[\d+:0]) A;\n  input (signed )?(\[\d+:0]) B;\n"
    r"  output (signed )?(\[\d+:0]) O;\n"
    r"  wire \2 a = A;\n  wire \4 b = B;\n  wire \6 o;\n(?P<body>.*)\n  assign O = o;\nendmodule",
    re.DOTALL,
)


def _widths(words: np.ndarray) -> tuple[int, int]:
    return len(words).bit_length() - 1, words.shape[1].bit_length() - 1


def without_comments(text: str, comment: str = r"//.*|/\*[\s\S]*?(\*/|\Z)") -> str:
    """Returns the text with its comments blanked out.

    Everything else stays in its place. By default comments are those of Verilog and C.
    """
    return re.sub(comment, lambda match: "\n".join(" " * len(line) for line in match[0].split("\n")), text)


def module_name(text: str) -> str:
    """Returns a plain identifier that is no keyword."""
    name = re.sub(r"\W", "_", text, flags=re.ASCII)[:100]
    return name if re.match("[A-Za-z]", name) and not _KEYWORD_LIKE.fullmatch(name) else f"mul_{name}"


def is_plain_body(body: str) -> bool:
    """Returns whether the statements are free of directives and system tasks, which could reach files."""
    return not {"$", "`"} & set(body)


def _terms(values: np.ndarray) -> np.ndarray:
    """Returns the weight of each AND of input bits in a table by bit patterns. It has an axis for each bit."""
    terms = values.astype(np.int64).reshape([2] * sum(_widths(values)))
    for axis in range(terms.ndim):
        terms = np.diff(terms, axis=axis, prepend=0)
    return terms


def is_array_multiplier(values: np.ndarray) -> bool:
    """Returns whether the table is a sum of ANDs of one bit from each operand, so that it shows its own circuit."""
    activation_bits = _widths(values)[0]
    places = np.argwhere(_terms(values))
    return bool((places[:, :activation_bits].sum(1) <= 1).all() and (places[:, activation_bits:].sum(1) <= 1).all())


def partial_products(values: np.ndarray, output_bits: int) -> str | None:
    """Returns the table, by bit patterns, as a weighted sum of ANDs of input bits, if it takes few of them."""
    widths = _widths(values)
    terms = _terms(values)
    constant = 0
    columns = defaultdict[int, list[str]](list)
    if np.count_nonzero(terms) > MAX_TERMS:
        return None
    inputs = [f"{bus}[{bit}]" for bus, width in zip("ab", widths, strict=True) for bit in reversed(range(width))]
    for place in np.argwhere(terms)[::-1]:
        weight = int(terms[tuple(place)])
        product = " & ".join(name for name, used in zip(inputs, place, strict=True) if used)
        # -t = ~t - 1, so a negative weight inverts its term and lowers the constant.
        constant += weight if not product or weight < 0 else 0
        for column in range(output_bits) if product else ():
            if abs(weight) >> column & 1:
                columns[column].append(product if weight > 0 else f"~({product})")
    rows = [
        "{"
        + ", ".join(columns[c][row] if row < len(columns[c]) else "1'b0" for c in reversed(range(output_bits)))
        + "}"
        for row in range(max(map(len, columns.values()), default=0))
    ]
    if constant % (1 << output_bits) or not rows:
        rows.append(f"{output_bits}'d{constant % (1 << output_bits)}")
    return "assign o =\n    " + "\n  + ".join(rows) + ";"


def rom(words: np.ndarray, output_bits: int) -> str:
    """Returns a ROM with one row for each `a`, in which `b` picks 16 bits."""
    a_bits, _ = _widths(words)
    size = 16 * words.shape[1]
    rows = [f"  {a_bits}'d{a}: row = {size}'h{row[::-1].astype('>u2').tobytes().hex()};" for a, row in enumerate(words)]
    return "\n".join(
        [
            f"reg [{size - 1}:0] row;",
            "always @* case (a)",
            *rows,
            "endcase",
            f"assign o = row[{{b, 4'd0}} +: {output_bits}];",
        ]
    )


def swapped(body: str) -> str:
    """Returns the same circuit with its inputs exchanged."""
    return re.sub(r"(?<!')\b[ab]\b", lambda name: "b" if name[0] == "a" else "a", body)


def body_of(text: str) -> str | None:
    """Returns the statements of a file that `module` wrote, unless they are a ROM or more than plain wires."""
    match = _MODULE.fullmatch(without_comments(text).strip())
    body = textwrap.dedent(match["body"]) if match else ""
    plain = all(re.fullmatch(r"\s*(wire|assign)\s[^$`]*", part) for part in body.split(";")[:-1])
    return body if match and plain and not re.search(r"\b[ABO]\b", body) else None


def module(name: str, body: str, bits: tuple[int, int], signed: tuple[bool, bool], output_bits: int) -> str:
    ports = zip(("input", "input", "output"), (*signed, any(signed)), (*bits, output_bits), "ABO", strict=True)
    lines = [f"{way} {'signed ' * sign}[{width - 1}:0] {port};" for way, sign, width, port in ports]
    lines += [f"wire [{bits[0] - 1}:0] a = A;", f"wire [{bits[1] - 1}:0] b = B;", f"wire [{output_bits - 1}:0] o;"]
    statements = textwrap.indent("\n".join([*lines, body, "assign O = o;"]), "  ")
    header = "/* verilator lint_off WIDTH */"  # operands are extended, and sums cut, by Verilog's own rules
    return f"{header}\nmodule {module_name(name)} (A, B, O);\n{statements}\nendmodule\n"
