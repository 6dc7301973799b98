"""One layer's `$readmemh` files and the parameters of its test bench. The bench itself is in the folder verilog/."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..hardware.verilog import module_name
from ..multipliers.formats.words import words_of
from .model import INTEGER_VERSION, IntegerModel, entry_sums, wrapped

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_WORDS_AT_ONCE = 1 << 20


def _write_words(path: Path, values: Any, bits: int) -> None:
    """A word a line, in two's complement."""
    words, shifts = np.asarray(values.cpu() if isinstance(values, Tensor) else values).ravel(), range(0, bits, 4)[::-1]
    with path.open("wb") as file:
        file.write(f"// amnn words version {INTEGER_VERSION}: {list(values.shape)} of {bits} bits\n".encode())
        for first in range(0, len(words), _WORDS_AT_ONCE):
            part = (words[first : first + _WORDS_AT_ONCE].astype(np.int64) & (1 << bits) - 1).astype(np.uint32)
            file.write(
                np.stack([*(_DIGITS[part >> n & 15] for n in shifts), np.full(len(part), 10, np.uint8)], 1).tobytes()
            )


def write_common(folder: Path) -> None:
    for source in Path(__file__).with_name("verilog").iterdir():
        shutil.copyfile(source, folder / source.name)


class Layer:
    """A layer step with the requantization that follows it. `values` holds every step's result on the example."""

    def __init__(self, model: IntegerModel, number: int, values: dict[int, Tensor] | None) -> None:
        self._step, self._vectors, last = model.steps[number], dict[str, Tensor](), number
        while model.steps[last].kind != "requantize":  # only reshapes come between
            last = next(n for n, step in enumerate(model.steps) if step.inputs == [last])
        self._after, step = model.steps[last], self._step
        if values is not None:
            x, options = values[step.inputs[0]], step.options
            sums = entry_sums(x, step.table, step.weight_codes, options["geometry"])
            sums = wrapped(sums, options["sum_bits"], options["sum_signed"])
            self._vectors = {"inputs": x, "sums": sums, "outputs": values[last].reshape(sums.shape)}

    def golden(self) -> dict[str, Any]:
        """For the layer's .npz."""
        if not self._vectors:
            return {}
        codes = self._vectors["inputs"].cpu().numpy().astype(np.int8 if self._step.table.signed[0] else np.uint8)
        return {"input_codes": codes, "sums": self._vectors["sums"]}

    def _parameters(self) -> dict[str, int]:
        step, table, options = self._step, self._step.table, self._step.options
        words = step.weight_codes.flatten().cpu().numpy().astype(np.uint32) % (1 << table.bits[1])
        groups = {
            "IMAGES CHANNELS HEIGHT WIDTH": self._vectors["inputs"].shape,
            "OUTPUTS OUT_HEIGHT OUT_WIDTH": self._vectors["sums"].shape[1:],
            "KERNEL_HEIGHT KERNEL_WIDTH": step.weight_codes.shape[2:],
            "STRIDE_Y STRIDE_X DILATION_Y DILATION_X GROUPS": options["geometry"],
            "X_BITS W_BITS PRODUCT_BITS": (*table.bits, table.output_bits),
            "X_SIGNED PRODUCT_SIGNED": (table.signed[0], bool(table.signed)),
            "SUM_BITS SUM_SIGNED FRACTION_BITS": (options["sum_bits"], options["sum_signed"], options["fraction_bits"]),
            "LOW HIGH": (self._after.options["low"], self._after.options["high"]),
            "WEIGHT_CHECKSUM": [
                (words * np.arange(1, 2 * len(words), 2, dtype=np.uint32)).sum(dtype=np.uint32) % (1 << 31)
            ],
        }
        return {name: int(n) for names, own in groups.items() for name, n in zip(names.split(), own, strict=True)}

    def write(self, folder: Path, table: dict[str, Any]) -> None:
        """`table` is the multiplier's entry in the manifest."""
        step, (x_bits, w_bits), stem = self._step, table["bits"], Path(table["file"]).stem
        folder.mkdir(parents=True)
        _write_words(folder / "weights.hex", step.weight_codes, w_bits)
        for name, values in {"zero_terms": step.zero_terms, **self._after.arrays()}.items():
            _write_words(folder / f"{name}.hex", values.flatten().expand(len(step.weight_codes)), 32)
        for name, values in self._vectors.items():
            _write_words(folder / f"{name}.hex", values, x_bits if name == "inputs" else 32)
        if not (path := folder.with_name(f"{stem}.hex")).exists():
            _write_words(path, words_of(step.table.stored()), table["output_bits"])
        if self._vectors and "verilog" in table:
            lines = [
                f"// amnn layer version {INTEGER_VERSION}: {step.name!a}",
                f"`define MULTIPLIER {module_name(stem)}",
            ]
            lines += [
                f'`define TABLE "../{stem}.hex"',
                *(f"localparam {k} = {v};" for k, v in self._parameters().items()),
            ]
            (folder / "layer.vh").write_text("\n".join([*lines, ""]), encoding="utf-8")
