"""`amnn.export`. docs/export.md describes the format."""

import json
import re
import tempfile
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .functional.attention import active_sums
from .functional.operands import Operand, integer_sums, quantize_input, quantize_weight
from .functional.settings import Settings
from .multipliers.base import BaseMultiplier
from .nn.approximate import ApproximateLayer, Observed, approximate_layers
from .nn.attention import AMProduct
from .ops.formats import OFFSET, SCALE, SCHEMES, ZERO, CodeFormat, Plan
from .ops.geometry import PAD_MODES
from .running import run_example

EXPORT_VERSION = 1

_OWN_FILE = re.compile(r"table_\d+\.(npz|v)|layers/\d+\.npz")


def _codes(index: Tensor, codes: CodeFormat) -> np.ndarray:
    """NHWC indices as NCHW codes."""
    values = index.permute(0, 3, 1, 2).cpu().numpy().astype(np.int16) + codes.lowest
    return np.ascontiguousarray(values, dtype=np.int8 if codes.lowest else np.uint8)


def _accumulator_bits(table: Tensor, w: Operand, settings: Settings) -> int:
    """Holds every partial sum of entries, for these weights and any input; two's complement if it can be negative."""
    within = (1, 2) if settings.granularity == "kernel" else (1, 2, 3)
    index, table = w.indices.cpu().long(), table.cpu().long()
    least = int(table.amin(0).clamp(max=0)[index].sum(within).min())
    most = int(table.amax(0).clamp(min=0)[index].sum(within).max())
    return max(most, -least - 1).bit_length() + 1 if least < 0 else max(most.bit_length(), 1)


def _test_vectors(layer: ApproximateLayer, call: Observed) -> dict[str, np.ndarray]:
    x, weight, _, active, settings = call
    qx, qw = quantize_input(x, layer.activation_range.bounds, settings), quantize_weight(weight, settings)
    if not qx.grids.isfinite().all():
        raise ValueError("the example input gives NaN or infinite activations")
    table, form = layer.multiplier.table.to(x.device), layer.multiplier._table_format()
    if settings.table.skip_zeros:
        table[int(qx.grids[0, 0, ZERO])] = 0

    def sums(x_index: Tensor, w_index: Tensor) -> Tensor:
        return integer_sums(x_index, w_index, table, form, settings.geometry, False, Plan("auto", None, ()))

    vectors = {"input_codes": _codes(qx.indices, settings.x_codes)}
    if active is not None:
        total = active_sums(qx, qw, active, table, None, settings._replace(kernel="auto"))
        vectors["active"] = active.permute(0, 3, 1, 2).cpu().numpy()
    elif settings.granularity == "kernel":
        channels = weight.shape[1]
        total = torch.stack([sums(qx.indices[..., c::channels], qw.indices[..., c, None]) for c in range(channels)], 2)
    else:
        total = sums(qx.indices, qw.indices)
    return {**vectors, "sums": total.cpu().numpy()}


def _describe(layer: ApproximateLayer, call: Observed) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The manifest's entry and the arrays of one layer."""
    _, weight, bias, _, settings = call
    w = quantize_weight(weight, settings)
    if not w.grids.isfinite().all():
        raise layer._error("the weights are not finite")
    x_grid = quantize_input(weight[:0], layer.activation_range.bounds, settings).grids[0, 0].tolist()
    w_grids = w.grids.cpu().numpy()
    geometry, padding, x_codes, w_codes = settings[:4]
    entry = {
        "kind": "conv" if isinstance(layer, nn.Conv2d) else "attention" if isinstance(layer, AMProduct) else "linear",
        "weight_shape": list(weight.shape),
        "stride": list(geometry.stride),
        "dilation": list(geometry.dilation),
        "groups": geometry.groups,
        "padding": dict(zip(("left", "right", "top", "bottom"), padding.sides, strict=True)),
        "padding_mode": PAD_MODES[padding.mode],
        "skip_zeros": bool(settings.table.skip_zeros),
        "accumulator_bits": _accumulator_bits(layer.multiplier.table, w, settings),
        "activation": {
            "scheme": SCHEMES[x_codes.scheme],
            "scale": x_grid[SCALE],
            "offset": x_grid[OFFSET] + 0.0,
            "zero_point": int(x_grid[ZERO]) + x_codes.lowest,
        },
        "weight": {"scheme": SCHEMES[w_codes.scheme], "granularity": settings.granularity},
    }
    arrays = {
        "weight_codes": _codes(w.indices, w_codes),
        "weight_scale": w_grids[..., SCALE],
        "weight_offset": w_grids[..., OFFSET],
        "weight_zero_point": w_grids[..., ZERO].astype(np.int32) + w_codes.lowest,
    }
    arrays["bias"] = bias.detach().float().cpu().numpy() if isinstance(bias, Tensor) else np.zeros(len(weight), "f")
    return entry, arrays


def _write(model: nn.Module, folder: Path, example_input: Any, verilog: bool) -> dict[str, Any]:
    layers = approximate_layers(model)
    calls: dict[str, tuple[Observed, dict[str, np.ndarray]]] = {}

    def record(name: str, call: Observed) -> None:
        if name not in calls:
            calls[name] = call._replace(x=call.weight, active=None), _test_vectors(layers[name], call)

    if example_input is not None:
        run_example(model, example_input, record)
    tables: dict[tuple[Any, ...], dict[str, Any]] = {}

    def table_file(multiplier: BaseMultiplier) -> str:
        widths = multiplier.bits, tuple(multiplier.signed), multiplier.output_bits
        key = multiplier._identity()
        if key not in tables:
            name = f"table_{len(tables)}.npz"
            tables[key] = dict(zip(("file", "bits", "signed", "output_bits"), (name, *widths), strict=True))
            multiplier.save(folder / name)
            if verilog:
                tables[key]["verilog"] = name.replace(".npz", ".v")
                multiplier.save(folder / tables[key]["verilog"])
        return tables[key]["file"]

    entries: list[dict[str, Any]] = []
    (folder / "layers").mkdir()
    for name, layer in layers.items():
        if not layer.activation_range.is_set():
            if example_input is not None:
                continue  # such as an auxiliary head, which only training runs
            raise layer._error("the activation range is unknown; call amnn.calibrate(model, batches) before exporting")
        if name not in calls:
            if (own := layer._own_parameters()) is None:
                raise layer._error("only a call shows its operands; pass export an example_input that reaches it")
            calls[name] = Observed(own[0], *own, None, layer._settings(own[0].shape)), {}
        call, vectors = calls[name]
        entry, arrays = _describe(layer, call)
        file = f"layers/{len(entries):03d}.npz"
        contents: dict[str, Any] = {"version": EXPORT_VERSION, **arrays, **vectors}
        np.savez_compressed(folder / file, **contents)
        entries.append({"name": name, "table": table_file(layer.multiplier), "arrays": file, **entry})
    return {"format": "amnn-export", "version": EXPORT_VERSION, "tables": list(tables.values()), "layers": entries}


def _files(manifest: dict[str, Any]) -> set[str]:
    tables = {table[key] for table in manifest["tables"] for key in ("file", "verilog") if key in table}
    return tables | {layer["arrays"] for layer in manifest["layers"]}


def _earlier_files(folder: Path) -> set[str]:
    path = folder / "manifest.json"
    if not path.exists():
        return set()
    try:
        return {name for name in _files(json.loads(path.read_text(encoding="utf-8"))) if _OWN_FILE.fullmatch(name)}
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is not from an amnn export and would be overwritten; choose another folder") from None


def export(model: nn.Module, folder: str | PathLike[str], example_input: Any = None, *, verilog: bool = False) -> Path:
    """Writes each distinct table, each layer's codes and scales, and a manifest, whose path is returned.

    With `example_input` (a tensor, or a tuple of the model's arguments) each layer also gets test vectors. An earlier
    export in `folder` is replaced once the new one is complete; other files stay. With `verilog`, each table is
    also written as a circuit that has been simulated on every pair of inputs.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    earlier = _earlier_files(folder)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as temporary, torch.no_grad():
        staging = Path(temporary)
        manifest = _write(model, staging, example_input, verilog)
        (staging / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        (folder / "layers").mkdir(exist_ok=True)
        for name in [*_files(manifest), "manifest.json"]:
            (staging / name).replace(folder / name)
    for name in earlier - _files(manifest):
        (folder / name).unlink(missing_ok=True)
    return folder / "manifest.json"
