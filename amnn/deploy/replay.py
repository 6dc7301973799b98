"""This module checks an export, by computing each layer from its files with the formula in docs/numerics.md."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from amnn.deploy.export import EXPORT_VERSION
from amnn.kernels.geometry import PAD_MODES, Geometry, Padding
from amnn.kernels.product import integer_sums
from amnn.kernels.settings import TableFormat
from amnn.kernels.token_scales import divided, scaled
from amnn.multipliers.multiplier import Multiplier
from amnn.nn.approximate import Observed, approximate_layers
from amnn.running.modes import model_device, observing
from amnn.storage.files import check_version, read_arrays

_TOLERANCE = 1e-4  # as a share of a layer's largest output


class _ExportedLayer:
    def __init__(self, folder: Path, entry: dict[str, Any], multiplier: Multiplier) -> None:
        device = multiplier.format.device
        self.entry = entry
        self.multiplier = multiplier
        arrays = read_arrays(folder / entry["arrays"])
        self.codes, self.scale, self.offset, self.bias = (
            torch.from_numpy(arrays[name]).to(device, torch.float64)
            for name in ("weight_codes", "weight_scale", "weight_offset", "bias")
        )
        self.row_bias = torch.from_numpy(arrays["row_bias"]).float() if "row_bias" in arrays else None
        self.input_gain, self.input_shift = (
            torch.from_numpy(arrays[name])[:, None, None] if name in arrays else None
            for name in ("input_gain", "input_shift")
        )
        self.geometry = Geometry._make([*entry["stride"], *entry["dilation"], entry["groups"]])

    def equalized(self, x: Tensor) -> Tensor:
        """Returns the input after the gain and the shift of each channel, if the export has those."""
        if self.input_gain is None:
            return x
        gain = self.input_gain.to(x.device)
        return x * gain if self.input_shift is None else torch.addcmul(self.input_shift.to(x.device), x, gain)

    def _input_codes(self, x: Tensor) -> Tensor:
        grid = self.entry["activation"]
        table = self.multiplier.table_format
        x = Padding(**self.entry["padding"], mode=PAD_MODES.index(self.entry["padding_mode"])).apply(x.float())
        scale = x.new_tensor(grid["scale"])
        codes = (
            ((x - grid["offset"]) / scale).round()
            if grid["scheme"] == "offset"
            else (x / scale).round() + grid["zero_point"]
        )
        return codes.clamp(table.x_lowest, table.x_lowest + table.rows - 1)

    def _window_sums(self, values: Tensor) -> Tensor:
        """Returns the sums of NHWC integers over the taps of each output."""
        geometry = self.geometry
        (outputs, _, *kernel) = self.codes.shape
        sums = values.unflatten(3, (geometry.groups, -1)).sum(4, dtype=torch.int32)
        for dim, size, stride, dilation in zip((1, 2), kernel, geometry.stride, geometry.dilation, strict=True):
            sums = sums.unfold(dim, dilation * (size - 1) + 1, stride)[..., ::dilation].sum(-1)
        return sums.double().repeat_interleave(outputs // geometry.groups, 3).permute(0, 3, 1, 2)

    def _taps(self, x: Tensor, codes: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        """Returns the sum over taps that share their weight scale. `x` holds NHWC indices."""
        grid = self.entry["activation"]
        form = self.multiplier.table_format
        skipped = grid["zero_point"] if self.entry["skip_zeros"] else form.x_lowest - 1  # a code, or none
        rows, columns = (torch.arange(count, device=x.device, dtype=torch.int32) for count in form.shape)
        w = (codes.permute(0, 2, 3, 1) - form.w_lowest).byte()

        def total(terms: Tensor, terms_format: TableFormat) -> Tensor:
            table = (terms * (rows + form.x_lowest != skipped)[:, None]).int().contiguous()
            return integer_sums(x, w, table, terms_format, self.geometry).double()

        products = total(self.multiplier.table, form)
        inputs = x.short() + form.x_lowest
        x_codes = self._window_sums(inputs * (inputs != skipped))
        taps = self._window_sums(inputs != skipped)
        if self.entry["skip_zeros"]:
            w_codes = total(columns + form.w_lowest, TableFormat(*form.shape, low=-128, high=255))
        else:
            w_codes = codes.sum((1, 2, 3))[:, None, None]
        scale = scale[:, None, None]
        offset = offset[:, None, None]
        return grid["scale"] * (scale * products + offset * x_codes) + grid["offset"] * (
            scale * w_codes + offset * taps
        )

    def output(self, x: Tensor) -> Tensor:
        indices = (self._input_codes(x) - self.multiplier.table_format.x_lowest).byte().permute(0, 2, 3, 1)
        grids = self.scale.shape[1]
        out = self.bias[:, None, None]
        for grid in range(grids):
            operands = indices[..., grid::grids], self.codes[:, grid::grids]
            out = out + self._taps(*operands, self.scale[:, grid], self.offset[:, grid])
        return out


@contextmanager
def checking_export(model: nn.Module, folder: Path) -> Iterator[None]:
    """Also computes each layer inside the block from the exported codes, scales and table, as Verilog if there is any.

    A ValueError names a layer whose result differs from the model's by more than float rounding. Attention's own
    products have no stored weights, so only their tables are compared.
    """
    manifest = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))
    device = model_device(model)
    check_version(manifest["version"], EXPORT_VERSION, folder)
    device = torch.device("cpu") if device.type == "mps" else device  # which has no float64
    tables = {t["file"]: Multiplier.load(folder / t.get("verilog", t["file"])).to(device) for t in manifest["tables"]}
    layers = approximate_layers(model)
    exported = {}
    for entry in manifest["layers"]:
        if tables[entry["table"]].identity() != layers[entry["name"]].multiplier.identity():
            raise ValueError(f"the export in {folder} has another table for {entry['name']} than the model")
        if entry["kind"] != "attention":
            exported[entry["name"]] = _ExportedLayer(folder, entry, tables[entry["table"]])

    def compare(name: str, call: Observed, out: Tensor) -> None:
        if name in exported and out.numel():
            assert call.given_x is not None
            x = divided(exported[name].equalized(call.given_x), call.scales)
            replayed = exported[name].output(x.to(device)).to(torch.promote_types(out.dtype, torch.float32))
            replayed = replayed.to(out.device)
            replayed = scaled(replayed, call.scales)
            row_bias = exported[name].row_bias
            replayed = replayed if row_bias is None else replayed + row_bias.to(out.device)[:, None, None]
            replayed = replayed if call.residual is None else replayed + call.residual
            allowed = max(_TOLERANCE, torch.finfo(out.dtype).eps) * out.abs().max()
            difference = (replayed - out).abs().max()
            if not difference <= allowed:  # as NaN is not
                raise ValueError(f"the export in {folder} gives outputs that differ by up to {difference:.3g}")

    with observing(model, compare):
        yield
