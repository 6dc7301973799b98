"""This target writes each layer's `$readmemh` files and a Verilog test bench, whose sources are in verilog/."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from amnn.circuits.verilog import module_name
from amnn.deploy.integer.model import INTEGER_VERSION
from amnn.deploy.integer.steps import Layer, Requantize
from amnn.deploy.targets.target import IntegerExport, Target
from amnn.multipliers.files.words import words_of

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_WORDS_AT_ONCE = 1 << 20


def _write_words(path: Path, values: Any, bits: int) -> None:
    """Writes one word on each line, in two's complement."""
    words = np.asarray(values.cpu() if isinstance(values, Tensor) else values).ravel()
    digit_shifts = range(0, bits, 4)[::-1]
    with path.open("wb") as file:
        file.write(f"// amnn words version {INTEGER_VERSION}: {list(values.shape)} of {bits} bits\n".encode())
        for first in range(0, len(words), _WORDS_AT_ONCE):
            part = (words[first : first + _WORDS_AT_ONCE].astype(np.int64) & ((1 << bits) - 1)).astype(np.uint32)
            digits = [_DIGITS[(part >> shift) & 15] for shift in digit_shifts]
            line_ends = np.full(len(part), ord("\n"), np.uint8)
            file.write(np.stack([*digits, line_ends], 1).tobytes())


def _checksum(layer: Layer) -> int:
    """Returns the sum of the weights' words, each times an odd number that depends on its place."""
    words = layer.weight_codes.flatten().cpu().numpy().astype(np.uint32) % (1 << layer.table.bits[1])
    factors = np.arange(1, 2 * len(words), 2, dtype=np.uint32)
    return int((words * factors).sum(dtype=np.uint32)) % (1 << 31)


def _parameters(layer: Layer, requantization: Requantize, vectors: dict[str, Tensor]) -> dict[str, int]:
    table = layer.table
    groups = {
        "IMAGES CHANNELS HEIGHT WIDTH": vectors["inputs"].shape,
        "OUTPUTS OUT_HEIGHT OUT_WIDTH": vectors["sums"].shape[1:],
        "KERNEL_HEIGHT KERNEL_WIDTH": layer.weight_codes.shape[2:],
        "STRIDE_Y STRIDE_X DILATION_Y DILATION_X GROUPS": layer.geometry,
        "X_BITS W_BITS PRODUCT_BITS": (*table.bits, table.output_bits),
        "X_SIGNED PRODUCT_SIGNED": (table.signed[0], bool(table.signed)),
        "SUM_BITS SUM_SIGNED FRACTION_BITS": (layer.sum_bits, layer.sum_signed, layer.fraction_bits),
        "LOW HIGH": (requantization.low, requantization.high),
        "WEIGHT_CHECKSUM": [_checksum(layer)],
    }
    parameters: dict[str, int] = {}
    for names, values in groups.items():
        parameters.update(zip(names.split(), map(int, values), strict=True))
    return parameters


def _requantization_after(steps: Any, number: int) -> int:
    """Returns the number of the step that requantizes a layer's sums. Only reshapes come between the two."""
    while not isinstance(steps[number], Requantize):
        number = next(later for later, step in enumerate(steps) if step.inputs == [number])
    return number


class VerilogBench(Target):
    """The memory files of every layer and, with an example and Verilog tables, golden vectors and a test bench."""

    def write(self, export: IntegerExport) -> None:
        for number, step in enumerate(export.model.steps):
            if isinstance(step, Layer):
                self._write_layer(export, number, step)
        if export.results is not None and "verilog" in export.manifest["tables"][0]:
            for source in Path(__file__).with_name("verilog").iterdir():
                shutil.copyfile(source, export.folder / "bench" / source.name)

    def _write_layer(self, export: IntegerExport, number: int, layer: Layer) -> None:
        layer_number = export.manifest["steps"][number]["layer"]
        table_file = export.manifest["layers"][layer_number]["table"]
        table_name = Path(table_file).stem
        last_number = _requantization_after(export.model.steps, number)
        requantization = export.model.steps[last_number]
        x_bits, w_bits = layer.table.bits
        folder = export.folder / "bench" / f"{layer_number:03d}"
        folder.mkdir(parents=True)

        _write_words(folder / "weights.hex", layer.weight_codes, w_bits)
        for name, values in {"zero_terms": layer.zero_terms, **requantization.arrays()}.items():
            _write_words(folder / f"{name}.hex", values.flatten().expand(len(layer.weight_codes)), 32)
        table_path = folder.with_name(f"{table_name}.hex")
        if not table_path.exists():
            _write_words(table_path, words_of(layer.table.stored()), layer.table.output_bits)
        if export.results is None:
            return

        inputs = export.results[layer.inputs[0]]
        sums = layer.sums(inputs)
        vectors = {"inputs": inputs, "sums": sums, "outputs": export.results[last_number].reshape(sums.shape)}
        for name, values in vectors.items():
            _write_words(folder / f"{name}.hex", values, x_bits if name == "inputs" else 32)
        if "verilog" in export.manifest["tables"][0]:
            lines = [
                f"// amnn layer version {INTEGER_VERSION}: {layer.name!a}",
                f"`define MULTIPLIER {module_name(table_name)}",
                f'`define TABLE "../{table_name}.hex"',
            ]
            parameters = _parameters(layer, requantization, vectors)
            lines += [f"localparam {name} = {value};" for name, value in parameters.items()]
            (folder / "layer.vh").write_text("\n".join([*lines, ""]), encoding="utf-8")
