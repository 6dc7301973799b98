"""This target writes each layer's `$readmemh` files and a Verilog test bench, whose sources are in verilog/."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from amnn.circuits.verilog import module_name
from amnn.deploy.integer.steps import Layer
from amnn.deploy.targets.target import IntegerExport, Target
from amnn.deploy.targets.unit_sizes import UnitLayer, UnitParts, layers_by_unit, unit_for, widths_for
from amnn.hardware.unit.array import Unit
from amnn.hardware.unit.widths import Widths
from amnn.multipliers.files.words import words_of
from amnn.multipliers.multiplier import Multiplier

BENCH_VERSION = 2

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_WORDS_AT_ONCE = 1 << 20


def _write_words(path: Path, values: Any, bits: int) -> None:
    """Writes one word on each line, in two's complement."""
    words = np.asarray(values.cpu() if isinstance(values, Tensor) else values).ravel()
    digit_shifts = range(0, bits, 4)[::-1]
    with path.open("wb") as file:
        file.write(f"// amnn words version {BENCH_VERSION}: {list(values.shape)} of {bits} bits\n".encode())
        for first in range(0, len(words), _WORDS_AT_ONCE):
            part = words[first : first + _WORDS_AT_ONCE].astype(np.int64).astype(np.uint64) & np.uint64((1 << bits) - 1)
            digits = [_DIGITS[(part >> np.uint64(shift)) & np.uint64(15)] for shift in digit_shifts]
            line_ends = np.full(len(part), ord("\n"), np.uint8)
            file.write(np.stack([*digits, line_ends], 1).tobytes())


def _checksum(layer: Layer) -> int:
    """Returns the sum of the weights' words, each times an odd number that depends on its place."""
    words = layer.weight_codes.flatten().cpu().numpy().astype(np.uint32) % (1 << layer.table.bits[1])
    factors = np.arange(1, 2 * len(words), 2, dtype=np.uint32)
    return int((words * factors).sum(dtype=np.uint32)) % (1 << 31)


def unit_parameters(multiplier: Multiplier, unit: Unit, widths: Widths) -> dict[str, int]:
    """Returns the parameters of datapath.v."""
    table_format = multiplier.table_format
    return {
        "LANES": unit.lanes,
        "ARRAY_SIZE": unit.array_size,
        "HOLDS_WEIGHTS": unit.holds_weights,
        "REUSE": unit.reuse,
        "X_BITS": multiplier.bits[0],
        "W_BITS": multiplier.bits[1],
        "PRODUCT_BITS": sum(multiplier.bits) if multiplier.addend_bits else multiplier.output_bits,
        "X_SIGNED": multiplier.signed.activation,
        "PRODUCT_SIGNED": multiplier.is_product_signed,
        "IDLE_PRODUCT": int(multiplier.products(*np.array([[-table_format.x_lowest], [-table_format.w_lowest]]))[0]),
        **{name.upper(): value for name, value in widths._asdict().items() if name not in ("most_shift", "block")},
        "HAS_ACTIVATION_SUM": widths.activation_sum_bits > 0,
        "ACTIVATION_SUM_BITS": max(widths.activation_sum_bits, 1),
        "SHIFT_BITS": widths.shift_bits,
        "SCALED_BITS": widths.scaled_bits,
    }


def _layer_parameters(user: UnitLayer, vectors: dict[str, Tensor]) -> dict[str, int]:
    layer = user.layer
    groups = {
        "IMAGES CHANNELS HEIGHT WIDTH": vectors["inputs"].shape,
        "OUTPUTS OUT_HEIGHT OUT_WIDTH": vectors["sums"].shape[1:],
        "KERNEL_HEIGHT KERNEL_WIDTH": layer.weight_codes.shape[2:],
        "STRIDE_Y STRIDE_X DILATION_Y DILATION_X GROUPS": layer.geometry,
        "LAYER_FRACTION_BITS": [layer.fraction_bits],
        "LOW HIGH": (user.requantization.low, user.requantization.high),
        "WEIGHT_CHECKSUM": [_checksum(layer)],
        "GOLDEN_SUM_BITS": [8 * vectors["sums"].dtype.itemsize],
        "COMPARED": [vectors["compared"].numel() if "compared" in vectors else 0],
    }
    parameters: dict[str, int] = {}
    for names, values in groups.items():
        parameters.update(zip(names.split(), values, strict=True))
    return parameters


def _constant(name: str, value: int) -> str:
    if abs(value) < 1 << 31:
        return f"localparam {name} = {value};"
    sign = "-" if value < 0 else ""
    return f"localparam signed [63:0] {name} = {sign}64'sd{abs(value)};"


def _unit_macros(parts: UnitParts, multiplier: Multiplier) -> list[str]:
    lines = [f"// amnn unit version {BENCH_VERSION}"]
    if not multiplier.addend_bits:
        lines.append(f"`define MULTIPLIER {module_name(f'table_{parts.table}')}")
    if multiplier.has_table:
        lines.append(f'`define TABLE "../table_{parts.table}.hex"')
    if parts.adder is not None:
        lines.append(f"`define ADDER {module_name(f'adder_{parts.adder}')}")
    if multiplier.numbers is not None:
        lines.append("`define THRESHOLDS")
    return lines


def _table_words(multiplier: Multiplier) -> np.ndarray:
    """Returns the entries by the operands' bit patterns."""
    return words_of(multiplier.stored()) if multiplier.is_plain else multiplier.table.cpu().numpy()


def _write_header(path: Path, first_lines: list[str], parameters: dict[str, int]) -> None:
    lines = [*first_lines, *(_constant(name, int(value)) for name, value in parameters.items())]
    path.write_text("\n".join([*lines, ""]), encoding="utf-8")


class VerilogBench(Target):
    """The memory files of every layer and, with an example and Verilog tables, golden vectors and a test bench."""

    def write(self, export: IntegerExport) -> None:
        folder = export.folder / "bench"
        folder.mkdir(exist_ok=True)
        has_bench = export.results is not None and all("verilog" in table for table in export.manifest["tables"])
        for parts, users in layers_by_unit(export).items():
            multiplier = users[0].layer.table
            if multiplier.has_table:
                _write_words(folder / f"table_{parts.table}.hex", _table_words(multiplier), multiplier.output_bits)
            for user in users:
                self._write_layer(export, user, parts.name if has_bench else None)
            if has_bench:
                parameters = unit_parameters(multiplier, unit_for(users, export.unit), widths_for(users))
                _write_header(folder / f"{parts.name}.vh", _unit_macros(parts, multiplier), parameters)
        if has_bench:
            for source in Path(__file__).with_name("verilog").iterdir():
                shutil.copyfile(source, folder / source.name)
        for number, result in (export.results or {}).items():
            if not result.is_floating_point():
                _write_words(folder / f"step_{number:03d}.hex", result, 32)

    def _write_layer(self, export: IntegerExport, user: UnitLayer, unit_name: str | None) -> None:
        layer = user.layer
        x_bits, w_bits = layer.table.bits
        folder = export.folder / "bench" / f"{user.number:03d}"
        folder.mkdir()
        _write_words(folder / "weights.hex", layer.weight_codes, w_bits)
        for name, values in {"zero_terms": layer.zero_terms, **user.requantization.arrays()}.items():
            _write_words(folder / f"{name}.hex", user.by_channel(values), 32)
        if user.comparison is not None:
            _write_words(folder / "thresholds.hex", user.comparison.thresholds, 32)
            _write_words(folder / "step_codes.hex", user.comparison.codes, x_bits)
        if export.results is None:
            return

        inputs = export.results[layer.inputs[0]]
        sums = layer.sums(inputs)
        vectors = {"inputs": inputs, "sums": sums, "outputs": export.results[user.last_step].reshape(sums.shape)}
        if user.comparison is not None:
            vectors["compared"] = export.results[user.comparison.inputs[0]]
            vectors["compared_codes"] = user.comparison(vectors["compared"])
        word_bits = {"inputs": x_bits, "compared_codes": x_bits, "sums": 8 * sums.dtype.itemsize}
        for name, values in vectors.items():
            _write_words(folder / f"{name}.hex", values, word_bits.get(name, 32))
        if unit_name is not None:
            first_lines = [
                f"// amnn layer version {BENCH_VERSION}: {layer.name!a}",
                f'`include "../{unit_name}.vh"',
            ]
            _write_header(folder / "layer.vh", first_lines, _layer_parameters(user, vectors))
