"""This module holds the plan of a layer whose operands have `numbers`."""

import torch
from torch import Tensor

from amnn.kernels import masked, reference, token_scales
from amnn.kernels.backends import backend_for
from amnn.kernels.numbers import stairs, sums
from amnn.kernels.numbers.block_sums import suits_block_kernel
from amnn.kernels.numbers.limbs import limb_kernel
from amnn.kernels.plans.plan import Output, Plan, Started, Wanted
from amnn.kernels.plans.saved import Operand
from amnn.kernels.product import table_gradient
from amnn.kernels.settings import SCALE, ZERO_VALUE, Inputs, Motion
from amnn.kernels.sliced.sums import tap_kernel, tap_sums


class LevelPlan(Plan):
    """Rounds both operands by their formats' thresholds, adds up entries, and scales the sums."""

    @property
    def runs_in_limbs(self) -> bool:
        """Whether its sums, unless taps are masked, come from the kernels for tables of 16 bits or their like."""
        taps = self.product.w.height * self.product.w.width * self.product.w.channels
        return not self.settings.datapath.tap and sums.runs_in_limbs(self.settings, taps, is_masked=False)

    def kernel_name(self, device: torch.device) -> str:
        settings = self.settings
        if settings.datapath.tap:
            return tap_kernel(settings, device)
        backend = backend_for(device)
        if self.runs_in_limbs:
            return limb_kernel(self.product, settings, backend)
        if suits_block_kernel(self.product.work, settings, backend.machine):
            return "factored"
        return "reference" if backend is reference or settings.kernel == "reference" else "wide"

    def quantize(self, inputs: Inputs, motion: Motion | None, saved: Tensor) -> None:
        assert inputs.x_stairs is not None and inputs.w_stairs is not None
        x = self.layout.x.within(saved)
        w = self.layout.w.within(saved)
        x_stairs = stairs.Stairs(*inputs.x_stairs)
        w_stairs = stairs.Stairs(*inputs.w_stairs)
        has_blocks = x.blocks is not None
        if motion is not None:
            reference.track_range(inputs.x, inputs.x_bounds, motion)
        stairs.fit_grids(inputs.x_bounds[:2], x_stairs, x.grids, inputs.x_stretch, is_scaled=not has_blocks)
        if x.scales is not None:
            x.scales.copy_(token_scales.scales_of(inputs.x, self.settings))
        stairs.quantize(inputs.x, self.settings.padding, x_stairs, x, has_blocks)

        # Attention's values keep their fixed range, since a block of them would reach across positions.
        w_has_blocks = has_blocks and inputs.w_bounds is None
        values = inputs.weight if inputs.w_bounds is None else inputs.w_bounds
        stairs.fit_grids(values.flatten(), w_stairs, w.grids, inputs.w_stretch, is_scaled=not w_has_blocks)
        stairs.quantize(inputs.weight, self.layout.w.padding, w_stairs, w, w_has_blocks)

    def _sums(self, x: Operand, w: Operand, inputs: Inputs) -> Tensor:
        settings = self.settings
        if settings.datapath.tap:
            return tap_sums(
                x.indices, w.indices, inputs.entries, masked.active_taps(x, inputs.active, settings), settings
            )
        return sums.entry_sums(x, w, inputs.entries, inputs.planes, inputs.active, settings)

    def forward(self, inputs: Inputs, motion: Motion | None, output: Output, saved: Tensor) -> Tensor:
        self.quantize(inputs, motion, saved)
        x = self.layout.x.within(saved)
        w = self.layout.w.within(saved)
        x_grid = x.grids[0, 0]
        w_grids = w.grids[:, :, None]
        x_factor = x_grid[SCALE] * self.entry_unit + x_grid[ZERO_VALUE]
        w_factors = w_grids[..., SCALE] + w_grids[..., ZERO_VALUE]
        values = self._sums(x, w, inputs).float()
        if self.settings.table.is_narrow:
            values.mul_(x_factor * w_factors)
        else:  # the product of the two factors could be too small for float32
            values.mul_(x_factor).mul_(w_factors)
        return self.finished(values, x, inputs, output)

    def start_backward(
        self, saved: Tensor, grad: Tensor, wanted: Wanted, x_levels: Tensor | None, w_levels: Tensor | None
    ) -> Started:
        started = super().start_backward(saved, grad, wanted._replace(table=False), x_levels, w_levels)
        if not wanted.table:
            return started
        x = self.layout.x.within(saved)
        w = self.layout.w.within(saved)
        shapes = list(self.settings.table.shape), list(self.settings.geometry)
        table_grad = table_gradient(x.indices, w.indices, grad, *shapes, x.grids, w.grids) * self.entry_unit
        if self.settings.table.skip_zeros:
            assert x.levels is not None
            table_grad = table_grad.where(x.levels[:, None] != 0, 0)
        return started._replace(table_grad=table_grad)
