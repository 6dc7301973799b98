"""This module gives Yosys modules for what a netlist may use without one: its own primitives, and those of Xilinx."""

import re

from amnn.circuits import yosys
from amnn.circuits.verilog import without_comments

_PRIMITIVE = re.compile(r"\bprimitive\s+(\w+)\s*\((.*?)\)\s*;(.*?)\bendprimitive\b", re.DOTALL)
_TABLE = re.compile(r"\btable\b(.*?)\bendtable\b", re.DOTALL)
_XILINX = re.compile(r"LUT[1-6]|LUT6_2|CARRY[48]|MUXCY|XORCY|MUXF[789]|MULT_AND|INV|GND|VCC|[IO]BUF|BUFG|FD[CRSP]E")


def _statement(output: str, inputs: list[str], table: str) -> str:
    """Returns what drives a primitive's output. One with a state gets a register, which is refused if it is used."""
    rows = [re.sub(r"\s", "", row).split(":") for row in table.split(";") if row.strip()]
    if any(len(row) != 2 or len(row[0]) != len(inputs) for row in rows):
        return f"reg state; always @(posedge ^{{state, {', '.join(inputs)}}}) state <= ~state; assign {output} = state;"
    terms = ["1'b0"]
    for levels, result in rows:
        if result == "1" and "x" not in levels.lower():
            asked = [(name, level) for name, level in zip(inputs, levels, strict=True) if level in "01"]
            literals = [name if level == "1" else f"~{name}" for name, level in asked]
            terms.append(" & ".join(["1'b1", *literals]))
    return f"assign {output} = {' | '.join(terms)};"


def with_primitives_as_modules(text: str) -> str:
    """Returns Verilog in which each user-defined primitive is a module. All lines keep their numbers."""
    code = without_comments(text)
    primitives = list(_PRIMITIVE.finditer(code))
    if not primitives:
        return text
    for primitive in reversed(primitives):
        output, *inputs = (re.findall(r"[\w$]+", port.split("=")[0] + " ")[-1] for port in primitive[2].split(","))
        table = _TABLE.search(primitive[3])
        ports = ", ".join([f"output {output}", *(f"input {name}" for name in inputs)])
        module = f"module {primitive[1]} ({ports}); {_statement(output, inputs, table[1] if table else '')} endmodule"
        code = code[: primitive.start()] + module + "\n" * primitive[0].count("\n") + code[primitive.end() :]
    # A primitive's instance needs no name, but a module's does.
    unnamed = rf"(?<!module )\b({'|'.join(primitive[1] for primitive in primitives)})(\s*\()"
    return re.sub(unnamed, lambda use: f"{use[1]} instance_{use.start()}{use[2]}", code)


def xilinx_model(name: str) -> str | None:
    """Returns Yosys' own model of a Xilinx lookup table, carry chain, buffer or flip-flop, if the name is one."""
    if not _XILINX.fullmatch(name):
        return None
    models = (yosys.require() / "share/xilinx/cells_sim.v").read_text(encoding="utf-8")
    model = re.search(rf"(?ms)^module {name}\b.*?^endmodule", models)
    return None if model is None else model[0]
