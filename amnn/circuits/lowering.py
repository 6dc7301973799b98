"""This module turns Verilog into `Logic`. Yosys reads it, and amnn builds its sums, so that all get the same adders."""

import json

from amnn.circuits import yosys
from amnn.circuits.arithmetic import ARITHMETIC, MAP_ALL_BUT_ARITHMETIC
from amnn.circuits.logic import Logic
from amnn.circuits.reading.gates import GATES
from amnn.circuits.reading.netlist import in_order

_COMMANDS = [
    *("read_verilog design.v", "hierarchy -auto-top", "proc", "flatten", "opt -fast", "wreduce", "opt_clean"),
    *("alumacc", "memory", MAP_ALL_BUT_ARITHMETIC, "opt -fast", "write_json out.json"),
]


def lowered(verilog: str, time_limit: float) -> Logic:
    """Returns the logic of a module as amnn writes it, with the ports A, B and O."""
    (text,) = yosys.run({"design.v": verilog}, _COMMANDS, ["out.json"], time_limit)
    (module,) = json.loads(text)["modules"].values()
    a, b, out = (module["ports"][name]["bits"] for name in "ABO")
    logic = Logic(len(a) + len(b))
    literals = {"1": 1, **dict(zip(b + a, logic.inputs, strict=True))}
    for cell in in_order(module, (*GATES, *ARITHMETIC)):
        wires = cell["connections"]
        kind = cell["type"]
        pins = {pin: [literals.get(bit, 0) for bit in bits] for pin, bits in wires.items()}
        if kind in ARITHMETIC:
            results = ARITHMETIC[kind](logic, cell["parameters"], pins)
        else:
            results = {"Y": [GATES[kind](logic, **{pin: bits[0] for pin, bits in pins.items() if pin != "Y"})]}
        for pin, result_bits in results.items():
            literals.update(zip(wires.get(pin, ()), result_bits, strict=False))
    logic.outputs = [literals.get(bit, 0) for bit in out]
    return logic
