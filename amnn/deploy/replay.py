"""This module checks an export, by computing each layer from its files with the formula in docs/numerics.md."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from amnn.adders.adder import Adder, adder_from
from amnn.adders.taps import datapath_for
from amnn.deploy.description import datapath_sums
from amnn.deploy.export import EXPORT_VERSION
from amnn.functional.product import settings_for
from amnn.kernels.geometry import PAD_MODES, Geometry, Padding, Sliding
from amnn.kernels.numbers.stairs import in_total_order
from amnn.kernels.plans.saved import Blocks, Operand
from amnn.kernels.product import integer_sums
from amnn.kernels.sliced.sums import tap_sums
from amnn.kernels.sliced.values import window_sums
from amnn.kernels.token_scales import divided, scaled
from amnn.multipliers.multiplier import Multiplier
from amnn.nn.approximate import Observed, approximate_layers
from amnn.quantization.config import QuantConfig
from amnn.running.modes import model_device, observing
from amnn.storage.files import check_version, read_arrays

_TOLERANCE = 1e-4  # as a share of a layer's largest output


class _ExportedLayer:
    def __init__(self, folder: Path, entry: dict[str, Any], multiplier: Multiplier, adder: Adder | None) -> None:
        device = multiplier.format.device
        self.entry = entry
        self.multiplier = multiplier
        self.arrays = arrays = read_arrays(folder / entry["arrays"])
        self.codes, self.scale, self.offset, self.bias = (
            torch.from_numpy(arrays[name].astype(np.float64)).to(device)
            for name in ("weight_codes", "weight_scale", "weight_offset", "bias")
        )
        self.row_bias = torch.from_numpy(arrays["row_bias"]).float() if "row_bias" in arrays else None
        self.input_gain, self.input_shift = (
            torch.from_numpy(arrays[name])[:, None, None] if name in arrays else None
            for name in ("input_gain", "input_shift")
        )
        self.geometry = Geometry._make([*entry["stride"], *entry["dilation"], entry["groups"]])
        self.padding = Padding(**entry["padding"], mode=PAD_MODES.index(entry["padding_mode"]))
        quant = multiplier.settled(QuantConfig(skip_zeros=entry["skip_zeros"], block=entry.get("block")))
        datapath = datapath_for(multiplier, adder, quant.block)
        settings = settings_for(multiplier, quant, "auto", Sliding(), self.codes, datapath=datapath)
        self.settings = settings._replace(geometry=self.geometry)

    def equalized(self, x: Tensor) -> Tensor:
        """Returns the input after the gain and the shift of each channel, if the export has those."""
        if self.input_gain is None:
            return x
        gain = self.input_gain.to(x.device)
        return x * gain if self.input_shift is None else torch.addcmul(self.input_shift.to(x.device), x, gain)

    def _input_codes(self, x: Tensor) -> Tensor:
        grid = self.entry["activation"]
        table = self.multiplier.table_format
        x = self.padding.apply(x.float())
        scale = x.new_tensor(grid["scale"])
        codes = (
            ((x - grid["offset"]) / scale).round()
            if grid["scheme"] == "offset"
            else (x / scale).round() + grid["zero_point"]
        )
        return codes.clamp(table.x_lowest, table.x_lowest + table.rows - 1)

    def _window_sums(self, values: Tensor) -> Tensor:
        """Returns the sums of NHWC integers over the taps of each output."""
        sums = window_sums(values, self.codes.shape[2:], self.geometry)
        return sums.double().repeat_interleave(len(self.codes) // self.geometry.groups, 3).permute(0, 3, 1, 2)

    def _indices(self, codes: Tensor, lowest: int) -> Tensor:
        indices = (codes - lowest).permute(0, 2, 3, 1)
        return (indices.byte() if self.multiplier.has_table else indices.int()).contiguous()

    def _taps(self, x: Tensor, codes: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        """Returns the sum over taps that share their weight scale. `x` holds NHWC indices."""
        grid = self.entry["activation"]
        form = self.multiplier.table_format
        skipped = grid["zero_point"] if self.entry["skip_zeros"] else form.x_lowest - 1  # a code, or none
        w = self._indices(codes, form.w_lowest)
        inputs = x.int() + form.x_lowest
        is_kept = inputs != skipped
        if self.settings.datapath.tap:
            entries = self.multiplier.for_kernels(x.device).entries
            products = tap_sums(x, w, entries, is_kept if self.entry["skip_zeros"] else None, self.settings).double()
        else:
            rows = torch.arange(form.rows, device=x.device) + form.x_lowest
            products = integer_sums(
                x, w, self.multiplier.table * (rows != skipped)[:, None], form, self.geometry
            ).double()
        x_codes = self._window_sums(inputs * is_kept)
        taps = self._window_sums(is_kept)
        if self.entry["skip_zeros"]:
            geometry = self.geometry
            kept = is_kept.permute(0, 3, 1, 2).double()
            w_codes = torch.conv2d(kept, codes, None, geometry.stride, 0, geometry.dilation, geometry.groups)
        else:
            w_codes = codes.sum((1, 2, 3))[:, None, None]
        scale = scale[:, None, None]
        offset = offset[:, None, None]
        return grid["scale"] * (scale * products + offset * x_codes) + grid["offset"] * (
            scale * w_codes + offset * taps
        )

    def output(self, x: Tensor) -> Tensor:
        indices = self._indices(self._input_codes(x), self.multiplier.table_format.x_lowest)
        grids = self.scale.shape[1]
        out = self.bias[:, None, None]
        for grid in range(grids):
            operands = indices[..., grid::grids], self.codes[:, grid::grids]
            out = out + self._taps(*operands, self.scale[:, grid], self.offset[:, grid])
        return out


class _ExportedLevelLayer(_ExportedLayer):
    """A layer whose operands have `numbers`."""

    def _array(self, name: str) -> Tensor:
        return torch.from_numpy(self.arrays[name]).to(self.codes.device)

    def _input_blocks(self, x: Tensor) -> Blocks:
        size = self.entry["block"]
        runs = x.abs().permute(0, 2, 3, 1).unflatten(3, (self.geometry.groups, -1)).split(size, 4)
        largest = torch.stack([run.amax(4) for run in runs], 4).double()
        exponents = largest.log2().floor() - math.floor(math.log2(self.entry["activation"]["full_scale"]))
        return Blocks(exponents.clamp(-127, 127).exp2().float().contiguous(), size)

    def output(self, x: Tensor) -> Tensor:
        x = self.padding.apply(x.float())
        x_blocks = None
        w_blocks = None
        if self.entry["block"]:
            x_blocks = self._input_blocks(x)
            w_scales = self._array("weight_block_scales").permute(0, 2, 3, 1)[:, :, :, None]
            w_blocks = Blocks(w_scales.contiguous(), x_blocks.size)
            x = x / x_blocks.by_channel(x.shape[1])
        x_scale = self.entry["activation"]["scale"]
        steps = torch.bucketize(
            in_total_order(x / x.new_tensor(x_scale)).contiguous(), in_total_order(self._array("input_thresholds"))
        )
        x_indices = self._indices(self._array("input_step_codes")[steps], 0)
        unused = x.new_empty(0)
        operands = (
            Operand(x_indices, unused, unused, None, self._array("input_levels"), x_blocks),
            Operand(self._indices(self.codes, 0), unused, unused, None, self._array("weight_levels"), w_blocks),
        )
        sums = datapath_sums(*operands, self.multiplier, None, self.settings).double()
        return (
            sums * (x_scale * 2.0**-self.multiplier.fraction_bits) * self.scale[:, :, None] + self.bias[:, None, None]
        )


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
            number = entry.get("adder")
            adder = None if number is None else adder_from(manifest["adders"][number]["adder"])
            kind = _ExportedLevelLayer if "numbers" in entry["activation"] else _ExportedLayer
            exported[entry["name"]] = kind(folder, entry, tables[entry["table"]], adder)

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
