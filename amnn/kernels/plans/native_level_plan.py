"""This module holds the plan on the kernels of a layer whose operands have `numbers` of up to 8 bits."""

from typing import Any

from torch import Tensor

from amnn.kernels.native_backend import NO_FLOATS
from amnn.kernels.plans.level_plan import LevelPlan
from amnn.kernels.plans.native_plan import NativePlan
from amnn.kernels.plans.plan import Output, Started, Wanted
from amnn.kernels.settings import SCALE, Inputs, Motion
from amnn.native import structs


class NativeLevelPlan(NativePlan, LevelPlan):
    """Kernels round the operands and make their gradients. With entries of up to 16 bits they also scale the sums."""

    def _launch(self, call: Any, inputs: Inputs, saved: Tensor) -> None:
        assert inputs.x_stairs is not None and inputs.w_stairs is not None
        self.layout.x.stairs(saved).copy_(inputs.x_stairs)
        self.layout.w.stairs(saved).copy_(inputs.w_stairs)
        quantizing = structs.Forward.from_buffer_copy(call)
        quantizing.out = NO_FLOATS
        self.backend.run("forward", self._record, quantizing)
        if call.out.data:
            x_grid = self.layout.x.grids(saved).clone()
            x_grid[..., SCALE].mul_(self.entry_unit)
            self.backend.run("multiply_quantized", self._record, call, x_grid.data_ptr())

    def forward(self, inputs: Inputs, motion: Motion | None, output: Output, saved: Tensor) -> Tensor:
        is_plain_sum = self.has_narrow_entries and not self.settings.datapath.tap and inputs.active is None
        if is_plain_sum and self.product.x.images and self.choice.kernel != "reference":
            return self.multiply(inputs, motion, output, saved)
        return super().forward(inputs, motion, output, saved)

    def start_backward(
        self, saved: Tensor, grad: Tensor, wanted: Wanted, x_levels: Tensor | None, w_levels: Tensor | None
    ) -> Started:
        started = super().start_backward(saved, grad, wanted, x_levels, w_levels)
        if started.table_grad is not None:
            started.table_grad.mul_(self.entry_unit)
        return started
