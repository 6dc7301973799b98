"""`amnn.export`. docs/files.md describes the format."""

import json
import re
import tempfile
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .functional.product import Quantized
from .multipliers.base import BaseMultiplier
from .nn.approximate import ApproximateLayer, Observed, approximate_layers
from .nn.batches import Feed, Forward, example_feed
from .nn.running import evaluating, run_example
from .ops import masked
from .ops.columns import UNIT
from .ops.geometry import PAD_MODES
from .ops.internals import refresh_weights
from .ops.product import integer_sums
from .ops.saved import Operand
from .ops.settings import NO_FACTORS, OFFSET, SCALE, ZERO, CodeFormat, Settings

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
    (qx, qw, _), active, settings = layer.quantized(call), call.active, call.settings
    if not qx.grids.isfinite().all():
        raise ValueError("the example input gives NaN or infinite activations")
    table = layer.multiplier.table.to(call.x.device)
    if settings.table.skip_zeros:
        table[int(qx.grids[0, 0, ZERO])] = 0

    def sums(x_index: Tensor, w_index: Tensor) -> Tensor:
        return integer_sums(x_index, w_index, table, settings.table, settings.geometry)

    vectors = {"input_codes": _codes(qx.indices, settings.x_codes)}
    if active is not None:
        total = masked.sums(qx, qw, active, table, None, settings._replace(kernel="auto", factors=NO_FACTORS))
        vectors["active"] = active.permute(0, 3, 1, 2).cpu().numpy()
    elif settings.granularity == "kernel":
        channels = call.weight.shape[1]
        total = torch.stack([sums(qx.indices[..., c::channels], qw.indices[..., c, None]) for c in range(channels)], 2)
    else:
        total = sums(qx.indices, qw.indices)
    return {**vectors, "sums": total.cpu().numpy()}


def _column_arrays(operands: Quantized, settings: Settings, bias: np.ndarray) -> dict[str, np.ndarray]:
    """Under the table scheme: each column's line, and a bias that holds all that the lines add to an output."""
    (x, w, columns), form = operands, settings.table
    assert columns is not None
    grid, codes = x.grids[0, 0].double(), torch.arange(form.columns, device=w.indices.device) + form.w_lowest
    levels = columns.levels[: form.columns].double() + form.w_lowest
    constants = columns.at_zero[: form.columns].double() / UNIT - levels * (grid[ZERO] + form.x_lowest)
    by_column = grid[OFFSET] * (levels - codes) - grid[SCALE] * constants
    added = (by_column[w.indices.long()] * w.grids[:, None, None, :, SCALE]).sum((1, 2, 3))
    arrays = {"column_levels": levels, "column_constants": constants}
    return {"bias": bias + added.cpu().numpy(), **{name: values.cpu().numpy() for name, values in arrays.items()}}


def _without_input(call: Observed) -> Observed:
    """With an empty batch, which is all that the weights and the grids need."""
    geometry, (_, channels, height, width) = call.settings.geometry, call.weight.shape
    sides = (
        height * geometry.dilation_h + 2 * max(call.settings.padding.sides),
        width * geometry.dilation_w + 2 * max(call.settings.padding.sides),
    )
    return call._replace(
        x=call.weight.new_empty(0, channels * geometry.groups, *sides), residual=None, active=None, scales=None
    )


def _describe(layer: ApproximateLayer, call: Observed) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The manifest's entry and the arrays of one layer."""
    operands, weight, bias, settings = layer.quantized(call), call.weight, call.bias, call.settings
    if not (w := operands.w).grids.isfinite().all():
        raise layer.error("the weights are not finite")
    x_grid, w_grids = operands.x.grids[0, 0].tolist(), w.grids.cpu().numpy()
    geometry, padding, x_codes, w_codes = settings.geometry, settings.padding, settings.x_codes, settings.w_codes
    entry: dict[str, Any] = {
        "kind": layer.export_kind,
        "weight_shape": list(weight.shape),
        "stride": list(geometry.stride),
        "dilation": list(geometry.dilation),
        "groups": geometry.groups,
        "padding": dict(zip(("left", "right", "top", "bottom"), padding.sides, strict=True)),
        "padding_mode": PAD_MODES[padding.mode],
        "skip_zeros": bool(settings.table.skip_zeros),
        "accumulator_bits": _accumulator_bits(layer.multiplier.table, w, settings),
        "activation": {
            "scheme": x_codes.scheme_name,
            "scale": x_grid[SCALE],
            "offset": x_grid[OFFSET] + 0.0,
            "zero_point": int(x_grid[ZERO]) + x_codes.lowest,
        },
        "weight": {"scheme": w_codes.scheme_name, "granularity": settings.granularity},
    }
    arrays = {
        "weight_codes": _codes(w.indices, w_codes),
        "weight_scale": w_grids[..., SCALE],
        "weight_offset": w_grids[..., OFFSET],
        "weight_zero_point": w_grids[..., ZERO].astype(np.int32) + w_codes.lowest,
    }
    settings_after, after = layer.after_product()
    if layer.activation_range.per_row:  # the bias comes after each row's scale
        entry["activation"]["per_row"], after, bias = (
            True,
            {**after, **({} if bias is None else {"row_bias": bias})},
            None,
        )
    arrays |= {name: values.detach().float().cpu().numpy() for name, values in after.items()}
    arrays["bias"] = bias.detach().float().cpu().numpy() if isinstance(bias, Tensor) else np.zeros(len(weight), "f")
    columns = _column_arrays(operands, settings, arrays["bias"]) if settings.chooses_columns else {}
    return entry | settings_after, arrays | columns


def _write(model: nn.Module, folder: Path, example_input: Feed | None, verilog: bool) -> dict[str, Any]:
    layers = approximate_layers(model)
    calls: dict[str, tuple[Observed, dict[str, np.ndarray]]] = {}

    def record(name: str, call: Observed) -> None:
        if name not in calls:
            calls[name] = _without_input(call), _test_vectors(layers[name], call)

    if example_input is not None:
        run_example(model, example_input, record)
    tables: dict[tuple[Any, ...], dict[str, Any]] = {}

    def table_file(multiplier: BaseMultiplier) -> str:
        widths = multiplier.bits, tuple(multiplier.signed), multiplier.output_bits
        key = multiplier.identity()
        if key not in tables:
            name = f"table_{len(tables)}.npz"
            tables[key] = dict(zip(("file", "bits", "signed", "output_bits"), (name, *widths), strict=True))
            tables[key]["name"] = multiplier.label
            multiplier.save(folder / name)
            if verilog:
                tables[key]["verilog"] = name.replace(".npz", ".v")
                multiplier.save(folder / tables[key]["verilog"])
        return tables[key]["file"]

    entries: list[dict[str, Any]] = []
    (folder / "layers").mkdir()
    for name, layer in layers.items():
        if layer.may_be_unused and name not in calls and example_input is not None:
            continue
        if not layer.activation_range.is_set():
            if example_input is not None or layer.may_be_unused:
                continue  # such as an auxiliary head, which only training runs
            raise layer.error("the activation range is unknown; call amnn.calibrate(model, batches) before exporting")
        if name not in calls:
            with evaluating(layer):
                refresh_weights(layer)
                own = layer.own_parameters()
            if own is None:
                raise layer.error("only a call shows its operands; pass export an example_input that reaches it")
            calls[name] = _without_input(layer.describe(own[0], *own)), {}
        call, vectors = calls[name]
        entry, arrays = _describe(layer, call)
        file = f"layers/{len(entries):03d}.npz"
        contents: dict[str, Any] = {"version": EXPORT_VERSION, **arrays, **vectors}
        np.savez_compressed(folder / file, **contents)
        files = {"table": table_file(layer.multiplier), "arrays": file}
        entries.append({"name": name, "multiplier": layer.multiplier.label, **files, **entry})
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


def export(
    model: nn.Module,
    folder: str | PathLike[str],
    example_input: Any = None,
    *,
    verilog: bool = False,
    forward: Forward | None = None,
) -> Path:
    """Writes each distinct table, each layer's codes and scales, and a manifest, whose path is returned.

    With `example_input` (as for `report`, like `forward`) each layer also gets test vectors. An earlier
    export in `folder` is replaced once the new one is complete; other files stay. With `verilog`, each table is
    also written as a circuit that has been simulated on every pair of inputs.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    earlier = _earlier_files(folder)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as temporary, torch.no_grad():
        staging = Path(temporary)
        feed = None if example_input is None else example_feed(model, example_input, forward)
        manifest = _write(model, staging, feed, verilog)
        (staging / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        (folder / "layers").mkdir(exist_ok=True)
        for name in [*_files(manifest), "manifest.json"]:
            (staging / name).replace(folder / name)
    for name in earlier - _files(manifest):
        (folder / name).unlink(missing_ok=True)
    return folder / "manifest.json"
