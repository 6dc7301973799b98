"""This module describes one layer as plain numbers: its codes, scales and test vectors, as docs/files.md names them."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amnn.adders.taps import chained_tap
from amnn.deploy.choices import choices_of
from amnn.functional.product import Quantized
from amnn.hardware.unit.widths import bits_for, exact_sum_bits, partial_sum_range
from amnn.kernels import masked
from amnn.kernels.column_fit import UNIT
from amnn.kernels.geometry import PAD_MODES
from amnn.kernels.numbers.stairs import Stairs
from amnn.kernels.numbers.sums import entry_sums
from amnn.kernels.plans.saved import Blocks, Operand
from amnn.kernels.product import integer_sums
from amnn.kernels.settings import NO_FACTORS, OFFSET, PLAIN_DATAPATH, SCALE, ZERO, CodeFormat, Settings
from amnn.kernels.sliced.sums import tap_sums
from amnn.multipliers.base import BaseMultiplier
from amnn.nn.approximate import ApproximateLayer, Observed


def codes_of(index: Tensor, codes: CodeFormat) -> np.ndarray:
    """Returns NHWC indices as NCHW codes."""
    values = index.permute(0, 3, 1, 2).cpu().numpy().astype(np.int32) + codes.lowest
    return np.ascontiguousarray(values, dtype=code_type(codes.lowest, codes.highest))


def code_type(lowest: int, highest: int) -> np.dtype[Any]:
    """Returns the type in which an export stores codes of this range."""
    return np.dtype(f"{'i' if lowest else 'u'}{1 if highest - lowest < 256 else 2}")


def _accumulator_bits(layer: ApproximateLayer, w: Operand, settings: Settings) -> int:
    """Returns the bits that hold every partial sum of entries, in two's complement if one can be negative."""
    tap = chained_tap(layer.multiplier, layer.adder)
    if tap is not None:
        return tap.sum_bits
    if not layer.multiplier.has_table:
        return exact_sum_bits(layer.multiplier, w.indices.flatten(1))
    table = layer.multiplier.table
    indices = w.indices.movedim(3, 1).flatten(0, 1) if settings.granularity == "kernel" else w.indices
    return bits_for(*partial_sum_range(table, indices.flatten(1)))


def datapath_sums(
    x: Operand, w: Operand, multiplier: BaseMultiplier, active: Tensor | None, settings: Settings
) -> Tensor:
    """Returns the NCHW sums of a layer that has `numbers`, a netlist or an adder, as its hardware holds them."""
    table = multiplier.for_kernels(x.indices.device)
    if settings.datapath.tap:
        return tap_sums(x.indices, w.indices, table.entries, masked.active_taps(x, active, settings), settings)
    return entry_sums(x, w, table.entries, table.planes, active, settings)


def _block_scales(blocks: Blocks) -> np.ndarray:
    return blocks.scales.flatten(3).permute(0, 3, 1, 2).cpu().numpy()


def _level_arrays(layer: ApproximateLayer, call: Observed, w: Operand) -> dict[str, np.ndarray]:
    """Returns what each code is worth under `numbers`, and the thresholds by which the layer rounds its input."""
    inputs = layer.inputs(call)
    assert inputs.x_stairs is not None and w.levels is not None
    stairs = Stairs(*inputs.x_stairs.detach().cpu())
    thresholds = stairs.thresholds[stairs.thresholds.isfinite()]
    tensors = {
        "input_levels": stairs.levels,
        "input_thresholds": thresholds,
        "input_step_codes": stairs.codes[: len(thresholds) + 1].int(),
        "weight_levels": w.levels.cpu(),
    }
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    return arrays if w.blocks is None else {**arrays, "weight_block_scales": _block_scales(w.blocks)}


def golden_vectors(layer: ApproximateLayer, call: Observed) -> dict[str, np.ndarray]:
    qx, qw, _ = layer.quantized(call)
    active = call.active
    settings = call.settings
    if not qx.grids.isfinite().all():
        raise ValueError("the example input gives NaN or infinite activations")
    vectors = {"input_codes": codes_of(qx.indices, settings.x_codes)}
    if active is not None:
        vectors["active"] = active.permute(0, 3, 1, 2).cpu().numpy()
    for name, operand in (("input", qx), ("weight", qw)):
        if operand.blocks is not None:
            vectors[f"{name}_block_scales"] = _block_scales(operand.blocks)
    if settings.datapath != PLAIN_DATAPATH:
        return {**vectors, "sums": datapath_sums(qx, qw, layer.multiplier, active, settings).cpu().numpy()}
    table = layer.multiplier.table.to(call.x.device)
    if settings.table.skip_zeros:
        table[int(qx.grids[0, 0, ZERO])] = 0

    def sums(x_index: Tensor, w_index: Tensor) -> Tensor:
        return integer_sums(x_index, w_index, table, settings.table, settings.geometry)

    if active is not None:
        total = masked.sums(qx, qw, active, table, None, settings._replace(kernel="auto", factors=NO_FACTORS))
    elif settings.granularity == "kernel":
        channels = call.weight.shape[1]
        total = torch.stack([sums(qx.indices[..., c::channels], qw.indices[..., c, None]) for c in range(channels)], 2)
    else:
        total = sums(qx.indices, qw.indices)
    return {**vectors, "sums": total.cpu().numpy()}


def _column_arrays(operands: Quantized, settings: Settings, bias: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each column's line under the table scheme, and a bias that holds all that the lines add to an output."""
    x, w, columns = operands
    form = settings.table
    assert columns is not None
    grid = x.grids[0, 0].cpu().double()
    codes = torch.arange(form.columns) + form.w_lowest
    levels = columns.levels[: form.columns].cpu().double() + form.w_lowest
    constants = columns.at_zero[: form.columns].cpu().double() / UNIT - levels * (grid[ZERO] + form.x_lowest)
    by_column = grid[OFFSET] * (levels - codes) - grid[SCALE] * constants
    added = (by_column[w.indices.cpu().long()] * w.grids[:, None, None, :, SCALE].cpu()).sum((1, 2, 3))
    arrays = {"column_levels": levels, "column_constants": constants}
    return {"bias": bias + added.numpy(), **{name: values.numpy() for name, values in arrays.items()}}


def without_input(call: Observed) -> Observed:
    """Returns the call with an empty batch, which is all that the weights and the grids need."""
    geometry = call.settings.geometry
    _, channels, height, width = call.weight.shape
    sides = (
        height * geometry.dilation_h + 2 * max(call.settings.padding.sides),
        width * geometry.dilation_w + 2 * max(call.settings.padding.sides),
    )
    return call._replace(
        x=call.weight.new_empty(0, channels * geometry.groups, *sides),
        residual=None,
        active=None,
        scales=None,
        given_x=None,
    )


def described(layer: ApproximateLayer, call: Observed) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the manifest's entry and the arrays of one layer."""
    operands = layer.quantized(call)
    weight = call.weight
    bias = call.bias
    settings = call.settings
    w = operands.w
    if not w.grids.isfinite().all():
        raise layer.error("the weights are not finite")
    x_grid = operands.x.grids[0, 0].tolist()
    w_grids = w.grids.cpu().numpy()
    geometry = settings.geometry
    padding = settings.padding
    x_codes = settings.x_codes
    w_codes = settings.w_codes
    entry: dict[str, Any] = {
        "kind": layer.export_kind,
        "weight_shape": list(weight.shape),
        "stride": list(geometry.stride),
        "dilation": list(geometry.dilation),
        "groups": geometry.groups,
        "padding": dict(zip(("left", "right", "top", "bottom"), padding.sides, strict=True)),
        "padding_mode": PAD_MODES[padding.mode],
        "skip_zeros": bool(settings.table.skip_zeros),
        "accumulator_bits": _accumulator_bits(layer, w, settings),
        "activation": {
            "scheme": x_codes.scheme_name,
            "scale": x_grid[SCALE],
            "offset": x_grid[OFFSET] + 0.0,
            "zero_point": int(x_grid[ZERO]) + x_codes.lowest,
        },
        "weight": {"scheme": w_codes.scheme_name, "granularity": settings.granularity},
    }
    arrays = {
        "weight_codes": codes_of(w.indices, w_codes),
        "weight_scale": w_grids[..., SCALE],
        "weight_offset": w_grids[..., OFFSET],
        "weight_zero_point": w_grids[..., ZERO].astype(np.int32) + w_codes.lowest,
    }
    numbers = layer.multiplier.present_numbers()
    if numbers is not None:
        arrays |= _level_arrays(layer, call, w)
        entry["activation"] |= {"numbers": numbers[0].description(), "full_scale": numbers[0].full_scale}
        entry["weight"]["numbers"] = numbers[1].description()
        entry["block"] = settings.datapath.block or None
    entry["choices"] = asdict(choices_of(layer))
    if layer.equalizer is not None:
        arrays |= {f"input_{name}": values.cpu().numpy() for name, values in layer.equalizer.named_buffers()}
    settings_after, after = layer.after_product()
    if layer.activation_range.per_row:  # the bias comes after each row's scale
        entry["activation"]["per_row"] = True
        if bias is not None:
            after = {**after, "row_bias": bias}
            bias = None
    arrays |= {name: values.detach().float().cpu().numpy() for name, values in after.items()}
    arrays["bias"] = bias.detach().float().cpu().numpy() if isinstance(bias, Tensor) else np.zeros(len(weight), "f")
    columns = _column_arrays(operands, settings, arrays["bias"]) if settings.chooses_columns else {}
    return entry | settings_after, arrays | columns
