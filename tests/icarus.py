"""Runs Verilog in Icarus, as a simulator that shares nothing with amnn."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np


def _simulated(file, declarations, step, inputs):
    with tempfile.TemporaryDirectory() as folder:
        count = len(inputs[0][0])
        lines = ["module bench;", "integer n;", *declarations]
        reads = []
        for number, (values, bits) in enumerate(inputs):
            Path(folder, f"{number}.hex").write_text("".join(f"{int(value) % (1 << bits):x}\n" for value in values))
            lines.append(f"reg [{bits - 1}:0] values{number} [0:{count - 1}];")
            reads.append(f'$readmemh("{number}.hex", values{number});')
        lines += ["initial begin", *reads, f"for (n = 0; n < {count}; n = n + 1) begin {step} end", "end", "endmodule"]
        Path(folder, "bench.v").write_text("\n".join(lines))
        subprocess.run(
            ["iverilog", "-s", "bench", "-o", "bench", "bench.v", Path(file).resolve()], cwd=folder, check=True
        )
        printed = subprocess.run(["vvp", "-N", "bench"], cwd=folder, check=True, capture_output=True, text=True).stdout
    return np.array([int(word, 16) for word in printed.split()])


def icarus_words(file, module, inputs, output_bits):
    """Returns the module's last port for these (values, bits) of its other ports."""
    names = [f"input{number}" for number in range(len(inputs))]
    declarations = [f"reg [{bits - 1}:0] {name};" for name, (_, bits) in zip(names, inputs, strict=True)]
    declarations += [f"wire [{output_bits - 1}:0] out;", f"{module} tested({', '.join(names)}, out);"]
    step = "".join(f"{name} = values{number}[n]; " for number, name in enumerate(names)) + '#1 $display("%h", out);'
    return _simulated(file, declarations, step, inputs)
