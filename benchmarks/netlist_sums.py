"""This benchmark checks users' netlists against Icarus Verilog, and their errors against the figures in their headers.

Each circuit runs in a linear layer on random operands. Icarus then computes the same sums from the user's own file,
with any exact additions in Python's integers or in the bench. It fails if a sum differs, or if an error is off.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import amnn

_INPUTS = 9
_OUTPUTS = 4
_TAPS = 24
_SUM_BITS = 40
_ADDED_BITS = 8  # of each operand of the products that an adder gets
_PUBLISHED_ROUNDING = 0.05  # headers give two or three digits, and wide circuits' figures are estimates too


def _layer_sums(multiplier: amnn.Multiplier, adder: amnn.Adder | None, device: str) -> tuple[np.ndarray, ...]:
    """Returns a layer's codes [sum, tap] for both operands, and its sums, as an export has them."""
    layer = amnn.AMLinear(_TAPS, _OUTPUTS, multiplier=multiplier, adder=adder, device=device)
    x = torch.randn(_INPUTS, _TAPS, device=device)
    amnn.calibrate(layer, x, method="minmax")
    with tempfile.TemporaryDirectory() as folder:
        amnn.export(layer, folder, x)
        arrays = dict(np.load(Path(folder, "layers/000.npz")))
    x_codes = arrays["input_codes"].reshape(_INPUTS, _TAPS).repeat(_OUTPUTS, 0)
    w_codes = np.tile(arrays["weight_codes"].reshape(_OUTPUTS, _TAPS), (_INPUTS, 1))
    return x_codes.astype(np.int64), w_codes.astype(np.int64), arrays["sums"].ravel()


def _icarus(file: Path, declarations: str, step: str, x: np.ndarray, w: np.ndarray) -> list[int]:
    """Returns what `total` holds after the steps of each sum. `x` and `w` hold a tap's codes in each step."""
    lines = ["module bench;", "reg signed [63:0] x, w, total;", declarations, "initial begin"]
    for x_taps, w_taps in zip(x.tolist(), w.tolist(), strict=True):
        lines.append("total = 0;")
        lines += [f"x = {a}; w = {b}; #1 {step}" for a, b in zip(x_taps, w_taps, strict=True)]
        lines.append('$display("%0d", total);')
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bench.v").write_text("\n".join([*lines, "end", "endmodule"]), encoding="utf-8")
        subprocess.run(["iverilog", "-s", "bench", "-o", "bench", "bench.v", file.resolve()], cwd=folder, check=True)
        printed = subprocess.run(["vvp", "-N", "bench"], cwd=folder, check=True, capture_output=True, text=True).stdout
    return [int(word) for word in printed.split()]


def _top(file: Path) -> str:
    names = re.findall(r"(?m)^\s*module\s+(\w+)", file.read_text(encoding="utf-8"))
    return file.stem if file.stem in names else names[0]


def _multiplier_bench(file: Path, multiplier: amnn.Multiplier) -> tuple[str, str]:
    x_bits, w_bits = multiplier.bits
    sign = "signed" if multiplier.signed else ""
    operands = f"x[{x_bits - 1}:0], w[{w_bits - 1}:0]"
    declarations = f"wire {sign} [{multiplier.output_bits - 1}:0] out;"
    if not multiplier.addend_bits:
        return f"{declarations} {_top(file)} tested({operands}, out);", "total = total + out;"
    low = multiplier.addend_bits
    return (
        f"{declarations} {_top(file)} tested({operands}, total[{low - 1}:0], out);",
        f"total = (total >> {low} << {low}) + out;",
    )


def _adder_bench(file: Path, adder: Any) -> tuple[str, str]:
    bits = adder.sum_input_bits
    sign = "signed" if adder.extends_signs else "unsigned"
    declarations = (
        f"wire signed [63:0] product = x * w; wire [{bits}:0] out;"
        f"wire signed [63:0] low_total = ${sign}(total[{bits - 1}:0]), low_product = ${sign}(product[{bits - 1}:0]);"
        f"wire signed [63:0] low_sum = ${sign}(out);"
        f"{_top(file)} tested(total[{bits - 1}:0], product[{bits - 1}:0], out);"
    )
    return declarations, "total = (total - low_total) + (product - low_product) + low_sum;"


def _check(kind: str, file: Path, devices: list[str]) -> bool:
    circuit: Any
    if kind == "adders":
        circuit = amnn.Adder.load(file, bits=_SUM_BITS)
        parts = amnn.multipliers.exact(_ADDED_BITS, signed=True), circuit
        bench = _adder_bench(file, circuit)
    else:
        circuit = amnn.Mac.load(file) if kind == "macs" else amnn.Multiplier.load(file)
        parts = circuit, None
        bench = _multiplier_bench(file, circuit)
    are_equal = True
    for device in devices:
        x, w, sums = _layer_sums(*parts, device)
        are_equal = are_equal and sums.tolist() == _icarus(file, *bench, x, w)

    metrics = circuit.metrics()
    doubt = (metrics.standard_errors or {}).get("mae", 0)
    line = f"{file.stem:<14} sums {'equal' if are_equal else 'DIFFER'}; "
    line += f"MAE {metrics.mae:.6g} ± {doubt:.2g}, WCE {metrics.wce}"
    published = circuit.published
    is_close = True
    if "mae" in published:
        is_close = abs(metrics.mae - published["mae"]) <= 4 * doubt + _PUBLISHED_ROUNDING * max(published["mae"], 1)
        line += f"; published {published['mae']:g} and {published['wce']:g}{'' if is_close else ', which is OFF'}"
    print(line, flush=True)
    return are_equal and is_close


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.netlist_sums", description=__doc__)
    kinds = "multipliers", "adders", "macs"
    for kind in kinds:
        parser.add_argument(f"--{kind}", type=Path, nargs="*", default=[], help="Verilog files with the output last")
    options = parser.parse_args()
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    print(f"on {' and '.join(devices)}")
    results = [_check(kind, file, devices) for kind in kinds for file in getattr(options, kind)]
    if not all(results):
        sys.exit(f"{results.count(False)} of {len(results)} circuits failed")


if __name__ == "__main__":
    main()
