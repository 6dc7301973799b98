"""Transistors, logic depth and area under Yosys' plain synthesis."""

import json
import re
from functools import lru_cache
from typing import NamedTuple

from . import yosys


class Synthesized(NamedTuple):
    transistors: int  # as static CMOS gates of two inputs
    depth: int  # gates on the longest path
    area: float | None  # in the units of a Liberty library


def _merged(texts: tuple[str, ...]) -> str:
    """As one library, since ABC refuses a file that holds inverters and buffers alone."""
    bodies = [re.split(r"\blibrary\s*\([^)]*\)\s*{", text, maxsplit=1)[-1].rpartition("}")[0] for text in texts]
    return "\n".join(["library(merged) {", *bodies, "}"])


@lru_cache(maxsize=256)
def synthesize(verilog: str, liberty: tuple[str, ...], time_limit: float) -> Synthesized:
    files, outputs = {"design.v": verilog}, ["gates.json", "path.txt"]
    commands = [
        "read_verilog design.v",
        "synth -flatten -auto-top",
        "design -save generic",
        "abc -g cmos2",
        "opt_clean",
    ]
    commands += ["tee -q -o gates.json stat -json -tech cmos", "tee -q -o path.txt ltp -noff"]
    if liberty:
        files["cells.lib"], flag = liberty[0] if len(liberty) == 1 else _merged(liberty), "-liberty cells.lib"
        outputs.append("area.json")
        commands += ["design -load generic", f"abc {flag}", "opt_clean", f"tee -q -o area.json stat -json {flag}"]
    gates, path, *mapped = yosys.run(files, commands, outputs, time_limit)
    depth = max(map(int, re.findall(r"length=(\d+)", path)), default=0)
    transistors = int(str(json.loads(gates)["design"].get("estimated_num_transistors", 0)).rstrip("+"))
    return Synthesized(transistors, depth, float(json.loads(mapped[0])["design"].get("area", 0)) if mapped else None)
