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
        libraries = {f"cells{number}.lib": text for number, text in enumerate(liberty)}
        files, outputs, flags = files | libraries, [*outputs, "area.json"], " -liberty ".join(["", *libraries])
        commands += ["design -load generic", f"abc{flags}", "opt_clean", f"tee -q -o area.json stat -json{flags}"]
    gates, path, *mapped = yosys.run(files, commands, outputs, time_limit)
    depth = max(map(int, re.findall(r"length=(\d+)", path)), default=0)
    transistors = int(str(json.loads(gates)["design"].get("estimated_num_transistors", 0)).rstrip("+"))
    return Synthesized(transistors, depth, float(json.loads(mapped[0])["design"].get("area", 0)) if mapped else None)
