"""This module holds the plan on the kernels of a layer whose operands have `numbers` of up to 8 bits."""

from typing import Any

from torch import Tensor

from amnn.kernels.native_backend import NO_FLOATS, address, as_float32, floats_of
from amnn.kernels.numbers.limbs import limbs_of
from amnn.kernels.plans.level_plan import LevelPlan
from amnn.kernels.plans.native_plan import NativePlan, residual_for
from amnn.kernels.plans.plan import Output, Started, Wanted
from amnn.kernels.settings import SCALE, Inputs, Motion
from amnn.native import structs


class NativeLevelPlan(NativePlan, LevelPlan):
    """Kernels round the operands and make their gradients. Where they can, they also scale the sums."""

    def _launch(self, call: Any, inputs: Inputs, saved: Tensor) -> None:
        assert inputs.x_stairs is not None and inputs.w_stairs is not None
        self.layout.x.stairs(saved).copy_(inputs.x_stairs)
        self.layout.w.stairs(saved).copy_(inputs.w_stairs)
        quantizing = structs.Forward.from_buffer_copy(call)
        quantizing.out = NO_FLOATS
        self.backend.run("forward", self.record, quantizing)
        if call.out.data:
            x_grid = self.layout.x.grids(saved).clone()
            x_grid[..., SCALE].mul_(self.entry_unit)
            self.backend.run("multiply_quantized", self.record, call, x_grid.data_ptr())

    def _multiply_in_limbs(self, inputs: Inputs, motion: Motion | None, output: Output, saved: Tensor) -> Tensor:
        self.quantize(inputs, motion, saved)
        x, w = (layout.within(saved).indices for layout in (self.layout.x, self.layout.w))
        limbs = limbs_of(x, w, inputs.entries, inputs.planes, self.settings)
        addresses = tuple(limb.sums.data_ptr() for limb in limbs)
        shifts = tuple(limb.shift for limb in limbs)
        record = structs.Limbs(addresses, shifts, len(limbs), structs.DTYPES[limbs[0].sums.dtype], self.entry_unit)
        out = self.new_output(inputs.x, output)
        added = residual_for(out, inputs, output), *as_float32((inputs.bias, inputs.check))
        call = structs.Forward(out=floats_of(out), saved=saved.data_ptr())
        call.residual, call.bias, call.check = map(address, added)
        self.backend.run("finish_limbs", self.record, call, record)
        return out

    def forward(self, inputs: Inputs, motion: Motion | None, output: Output, saved: Tensor) -> Tensor:
        if inputs.active is None and self.product.x.images and self.settings.kernel != "reference":
            is_narrow = self.settings.table.is_narrow
            if is_narrow and self.is_one_native_call:
                return self.multiply(inputs, motion, output, saved)
            if not is_narrow and self.runs_in_limbs and saved.is_cuda:
                return self._multiply_in_limbs(inputs, motion, output, saved)
        return super().forward(inputs, motion, output, saved)

    def start_backward(
        self, saved: Tensor, grad: Tensor, wanted: Wanted, x_levels: Tensor | None, w_levels: Tensor | None
    ) -> Started:
        started = super().start_backward(saved, grad, wanted, x_levels, w_levels)
        if started.table_grad is not None:
            started.table_grad.mul_(self.entry_unit)
        return started
