"""This module works out a plan once for each layer shape: its checks, its saved bytes and its kernel.

A plan has a forward pass, and the two halves of a backward pass that come before and after torch's float convolution.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amnn.kernels import masked, reference, token_scales
from amnn.kernels.geometry import checked_output_shape, dense_strides
from amnn.kernels.plans.saved import Operand, SavedLayout
from amnn.kernels.product import Choice, Product, choose
from amnn.kernels.settings import ZERO, ZERO_VALUE, Inputs, Motion, Settings
from amnn.kernels.sliced.sums import tap_kernel, tap_sums
from amnn.kernels.sliced.values import circuit_values


class Shapes(NamedTuple):
    """What a plan is for: an NCHW input, an OIHW weight and the settings."""

    x: Sequence[int]
    w: Sequence[int]
    settings: Settings


class Output(NamedTuple):
    dtype: torch.dtype
    channels_last: bool


class Wanted(NamedTuple):
    """What the first half of a backward pass makes: the operands' values, and the table's gradient."""

    x: bool
    w: bool
    table: bool
    channels_last: bool
    crops: bool  # whether the input's values leave the padding away
    coarse: bool = False  # whether the table's gradient may be off by 1e-3, like a float product in TF32


class Started(NamedTuple):
    x_values: Tensor | None
    w_values: Tensor | None
    table_grad: Tensor | None


class Unfinished(NamedTuple):
    """An operand's gradient before clipping. With a `stretch`, that gets a gradient too, which needs the `values`."""

    grad: Tensor | None
    values: Tensor | None
    stretch: Tensor | None


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> Tensor:
    """Returns an empty tensor. Giving the strides takes half the time of giving a memory format."""
    strides = dense_strides(shape, channels_last)
    return (
        like.new_empty_strided(shape, strides)
        if dtype is like.dtype
        else like.new_empty_strided(shape, strides, dtype=dtype)
    )


class Plan:
    """Runs the plain reference. `NativePlan` runs kernels instead."""

    def __init__(self, shapes: Shapes, backend: Any) -> None:
        settings = shapes.settings
        self.shapes = shapes
        self.settings = settings
        self.backend = backend
        self.out_shape = checked_output_shape(shapes.x, shapes.w, settings.geometry, settings.padding)
        self.layout = layout = SavedLayout(shapes.x, shapes.w, settings)
        padded = layout.x.index_shape
        self.padded_shape = padded.images, padded.channels, padded.height, padded.width
        self.skips_inexact_zero = settings.skips_inexact_zero
        self.chooses_columns = settings.chooses_columns
        self.entry_unit = 2.0**-settings.datapath.fraction_bits
        self.pads_like_torch = settings.padding.is_like_torch and settings.zero_is_exact
        shape = layout.x.index_shape, layout.w.index_shape, settings.geometry
        self.product = Product(*shape, settings.table, settings.factors, layout.w.grid_channels > 1, settings.kernel)

    @cached_property
    def choice(self) -> Choice:
        return choose(self.product, self.backend)

    def kernel_name(self, device: torch.device) -> str:
        """Returns the name of the kernel that gives the sums on this device."""
        return tap_kernel(self.settings, device) if self.settings.datapath.tap else self.choice.kernel

    def new_output(self, like: Tensor, output: Output) -> Tensor:
        return _empty(like, self.out_shape, output.dtype, output.channels_last)

    def new_values(self, grad: Tensor, wanted: Wanted, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
        x_shape = self.shapes.x if wanted.crops else self.padded_shape
        return (
            _empty(grad, x_shape, dtype, wanted.channels_last) if wanted.x else None,
            _empty(grad, self.shapes.w, dtype, wanted.channels_last) if wanted.w else None,
        )

    def new_saved(self, like: Tensor) -> Tensor:
        return like.new_empty(self.layout.size, dtype=torch.uint8)

    def forward(self, inputs: Inputs, motion: Motion | None, output: Output, saved: Tensor) -> Tensor:
        """Returns the layer's output, and fills `saved`."""
        if self.settings.datapath.tap:
            self.quantize(inputs, motion, saved)
            x = self.layout.x.within(saved)
            w = self.layout.w.within(saved)
            active = masked.active_taps(x, inputs.active, self.settings)
            sums = tap_sums(x.indices, w.indices, inputs.entries, active, self.settings)
            values = circuit_values(sums, x, w, self.layout.columns(saved), active, self.settings)
            return self.finished(values, x, inputs, output)
        if inputs.active is not None:
            self.quantize(inputs, motion, saved)
            x = self.layout.x.within(saved)
            w = self.layout.w.within(saved)
            values = masked.values(x, w, self.layout.columns(saved), inputs, self.settings)
            return self.new_output(inputs.x, output).copy_(values)
        if self.skips_inexact_zero:  # the kernels count skipped taps at the value of their code
            self.quantize(inputs, motion, saved)
            excess = self._skipped_products(saved)
            motion = None
            inputs = inputs._replace(residual=-excess if inputs.residual is None else inputs.residual - excess)
        return self.multiply(inputs, motion, output, saved)

    def finished(self, values: Tensor, x: Operand, inputs: Inputs, output: Output) -> Tensor:
        """Returns the layer's output, from what its sums are worth under the two grids."""
        values = token_scales.scaled(values, x.scales)
        if inputs.bias is not None:
            values += inputs.bias.float()[:, None, None]
        if inputs.check is not None:
            values += inputs.check * 0
        if inputs.residual is not None:
            values += inputs.residual.to(output.dtype)
        return self.new_output(inputs.x, output).copy_(values)

    def skipped_values(self, saved: Tensor) -> Tensor:
        """Returns the padded input's values where they have the code of 0.0, and 0 elsewhere."""
        x = self.layout.x.within(saved)
        return token_scales.scaled(
            (x.indices == x.grids[0, 0, ZERO]).permute(0, 3, 1, 2) * x.grids[0, 0, ZERO_VALUE], x.scales
        )

    def _skipped_products(self, saved: Tensor) -> Tensor:
        skipped = self.skipped_values(saved)
        geometry = self.settings.geometry
        w = self.start_backward(saved, skipped, Wanted(False, True, False, True, False), None, None).w_values
        assert w is not None
        return torch.conv2d(skipped, w, None, geometry.stride, 0, geometry.dilation, geometry.groups)

    def quantize(self, inputs: Inputs, motion: Motion | None, saved: Tensor) -> None:
        """Runs the forward pass, up to the product."""
        x = self.layout.x.within(saved)
        w = self.layout.w.within(saved)
        settings = self.settings
        if motion is not None:
            reference.track_range(inputs.x, inputs.x_bounds, motion)
        reference.fit_grids(inputs.x_bounds[:2], settings.x_codes, x.grids, inputs.x_stretch)
        if x.scales is not None:
            x.scales.copy_(token_scales.scales_of(inputs.x, settings))
        reference.quantize(inputs.x, settings.padding, settings.x_codes, x)
        columns = self.layout.columns(saved)
        if columns is not None:
            reference.fit_columns(inputs.entries, settings.table, x.grids, inputs.shares, columns)
        values = inputs.weight if inputs.w_bounds is None else inputs.w_bounds
        reference.fit_grids(values.flatten(), settings.w_codes, w.grids, inputs.w_stretch, columns)
        reference.quantize(inputs.weight, self.layout.w.padding, settings.w_codes, w, columns)

    def multiply(self, inputs: Inputs, motion: Motion | None, output: Output, saved: Tensor) -> Tensor:
        """Runs the forward pass of a layer whose taps all count."""
        self.quantize(inputs, motion, saved)
        x = self.layout.x.within(saved)
        w = self.layout.w.within(saved)
        out = self.new_output(inputs.x, output)
        if out.numel() and self.choice.kernel == "reference":  # the choice raises if another kernel was asked for
            bias = None if inputs.bias is None else inputs.bias.float()
            residual = None if inputs.residual is None else inputs.residual.to(output.dtype)
            epilogue = reference.Epilogue(
                x.grids, w.grids, bias, residual, inputs.check, self.layout.columns(saved), x.scales
            )
            table = inputs.entries, self.settings.geometry, self.settings.table
            reference.table_conv(x.indices, w.indices, *table, epilogue, out)
        return out

    def start_backward(
        self, saved: Tensor, grad: Tensor, wanted: Wanted, x_levels: Tensor | None, w_levels: Tensor | None
    ) -> Started:
        """Values have the type of `grad`. An operand's levels, if given, stand in for its indices.

        For the table's gradient under token ranges, the caller has multiplied `grad` by the rows' scales.
        """
        x = self.layout.x.within(saved)
        w = self.layout.w.within(saved)
        columns = self.layout.columns(saved)
        x_values, w_values = self.new_values(grad, wanted, grad.dtype)
        settings = self.settings
        table_grad = None
        if x_values is not None:
            x_values.copy_(reference.dequantize(x, settings.padding if wanted.crops else None, x_levels))
        if w_values is not None:
            levels = columns.levels if w_levels is None and columns is not None else w_levels
            w_values.copy_(reference.dequantize(w, None, levels))
        if wanted.table:
            table_grad = grad.new_zeros(settings.table.shape, dtype=torch.float32)
            if grad.numel():
                options = settings.geometry, bool(settings.table.skip_zeros), x.grids, w.grids
                reference.table_gradient(x.indices, w.indices, grad, *options, table_grad)
            if columns is not None:
                table_grad = columns.centred(table_grad)
        return Started(x_values, w_values, table_grad)

    def finish_backward(self, saved: Tensor, x: Unfinished, w: Unfinished) -> tuple[Tensor | None, Tensor | None]:
        """Zeroes both gradients where their operand was clipped, in place. Returns those of the two stretches."""
        columns = self.layout.columns(saved)
        x_operand = self.layout.x.within(saved)
        w_operand = self.layout.w.within(saved)
        return (
            reference.finish_gradient(x_operand, self.settings.padding, None, *x),
            reference.finish_gradient(w_operand, None, None if columns is None else columns.levels, *w),
        )
