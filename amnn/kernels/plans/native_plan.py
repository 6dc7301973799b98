"""This module holds a plan on the kernels. Each of its passes is one call into csrc/passes.h."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from amnn.kernels.geometry import memory_format
from amnn.kernels.native_backend import NativeBackend, address, as_float32, checked_entries, floats_of
from amnn.kernels.plans.plan import Output, Plan, Shapes, Started, Unfinished, Wanted
from amnn.kernels.product import channels_last_floats, checked_planes, prepare
from amnn.kernels.settings import Inputs, Motion
from amnn.kernels.tracking import motion_record
from amnn.native import structs
from amnn.native.structs import TABLE_SIDE

_NO_GRADIENT = structs.OperandGradient()


class NativePlan(Plan):
    backend: NativeBackend

    def __init__(self, shapes: Shapes, backend: NativeBackend) -> None:
        super().__init__(shapes, backend)
        self.record = structs.Layer(self.product.record(), self.layout.x.record(), self.layout.w.record(), 0)

    @cached_property
    def forward_bytes(self) -> int:
        """Returns the workspace's size, and adds the kernel to the struct. Quantizing alone needs neither."""
        self.record.product = prepare(self.product, self.choice)
        return self.backend.ask("forward_bytes", self.record, True)

    @cached_property
    def _gradient_bytes(self) -> int:
        return self.backend.ask("table_gradient_bytes", self.record.product.shape, self.record.product.table)

    @property
    def is_one_native_call(self) -> bool:
        """Whether the forward pass of a call without a mask is `multiply` on the kernels."""
        has_more_steps = self.settings.datapath.tap or self.settings.datapath.block or self.skips_inexact_zero
        return not has_more_steps and self.product.x.images > 0 and self.choice.kernel != "reference"

    def _run_forward(
        self, inputs: Inputs, motion: Motion | None, saved: Tensor, out: Tensor | None, residual: Tensor | None
    ) -> None:
        """Quantizes both operands and, if there is an `out`, multiplies them."""
        backend = self.backend
        size = backend.ask("forward_bytes", self.record, False) if out is None else self.forward_bytes
        workspace = saved.new_empty(size)
        x = channels_last_floats(inputs.x, backend) if self.settings.rows == "group" else backend.dense(inputs.x)
        weight = backend.dense(inputs.weight.contiguous() if self.product.per_kernel else inputs.weight)
        reads_table = out is not None or self.chooses_columns
        entries = checked_entries(inputs.entries, self.settings.table.shape) if reads_table else None
        planes = None if out is None else checked_planes(inputs.planes, self.choice)
        ranges = inputs.x_stretch, inputs.w_stretch, inputs.w_bounds, inputs.shares
        bounds, *floats = as_float32((inputs.x_bounds, inputs.bias, inputs.check, *ranges))

        call = structs.Forward(floats_of(x), floats_of(weight), floats_of(out))
        call.entries = () if entries is None else (entries.data_ptr(), structs.DTYPES[entries.dtype])
        call.motion = (bounds.data_ptr(),) if motion is None else motion_record(inputs.x_bounds, motion)
        call.bias, call.check, call.x_stretch, call.w_stretch, call.w_bounds, call.shares = map(address, floats)
        call.residual, call.planes, call.saved, call.workspace = map(address, (residual, planes, saved, workspace))
        self._launch(call, inputs, saved)

    def _launch(self, call: Any, inputs: Inputs, saved: Tensor) -> None:
        self.backend.run("forward", self.record, call)

    def quantize(self, inputs: Inputs, motion: Motion | None, saved: Tensor) -> None:
        self._run_forward(inputs, motion, saved, None, None)

    def multiply(self, inputs: Inputs, motion: Motion | None, output: Output, saved: Tensor) -> Tensor:
        if not self.product.x.images or self.choice.kernel == "reference":
            return super().multiply(inputs, motion, output, saved)
        native = output.dtype in self.backend.dtypes
        out = self.new_output(inputs.x, output if native else output._replace(dtype=torch.float32))
        self._run_forward(inputs, motion, saved, out, residual_for(out, inputs, output))
        return out if native else out.to(output.dtype)

    def start_backward(
        self, saved: Tensor, grad: Tensor, wanted: Wanted, x_levels: Tensor | None, w_levels: Tensor | None
    ) -> Started:
        backend = self.backend
        dtype = grad.dtype
        binned = None
        table_grad = None
        workspace = None
        native = dtype in backend.dtypes
        x_values, w_values = self.new_values(grad, wanted, dtype if native else torch.float32)
        if wanted.table and self.product.x.images:
            binned = channels_last_floats(grad, backend)
            table_grad = grad.new_empty(self.settings.table.shape, dtype=torch.float32)
            workspace = saved.new_empty(self._gradient_bytes)
        if x_levels is not None or w_levels is not None:
            x_levels = _whole_levels(x_levels)
            w_levels = _whole_levels(w_levels)
        addresses = address(x_levels), address(w_levels), address(table_grad), saved.data_ptr(), address(workspace)
        call = structs.Backward(
            floats_of(binned), floats_of(x_values), floats_of(w_values), *addresses, wanted.crops, wanted.coarse
        )
        backend.run("start_backward", self.record, call)
        if wanted.table and table_grad is None:
            table_grad = grad.new_zeros(self.settings.table.shape, dtype=torch.float32)
        if not native:
            x_values, w_values = (None if values is None else values.to(dtype) for values in (x_values, w_values))
        return Started(x_values, w_values, table_grad)

    def _operand_gradient(self, operand: Unfinished, kept: list[Any]) -> tuple[Any, Tensor | None, Tensor | None]:
        """Returns the record, the gradient as the kernels change it, and the stretch's. `kept` keeps copies alive."""
        if operand.grad is None:
            return _NO_GRADIENT, None, None
        grad = self.backend.dense(operand.grad)
        if operand.stretch is None or operand.values is None:
            return structs.OperandGradient(floats_of(grad)), grad, None
        values = self.backend.dense(operand.values)
        (stretch,) = as_float32((operand.stretch,))
        kept += values, stretch
        out = torch.empty_like(stretch) if grad.numel() else torch.zeros_like(stretch)
        return (
            structs.OperandGradient(floats_of(grad), floats_of(values), stretch.data_ptr(), out.data_ptr()),
            grad,
            out,
        )

    def finish_backward(self, saved: Tensor, x: Unfinished, w: Unfinished) -> tuple[Tensor | None, Tensor | None]:
        kept: list[Any] = []
        x_record, x_grad, x_stretch_grad = self._operand_gradient(x, kept)
        w_record, w_grad, w_stretch_grad = self._operand_gradient(w, kept)
        parts = saved.new_empty(4 * structs.MAX_PARTS) if kept else None
        self.backend.run("finish_backward", self.record, saved.data_ptr(), x_record, w_record, address(parts))
        for given, changed in ((x.grad, x_grad), (w.grad, w_grad)):
            if given is not None and changed is not None and given is not changed:
                given.copy_(changed)
        return x_stretch_grad, w_stretch_grad


def residual_for(out: Tensor, inputs: Inputs, output: Output) -> Tensor | None:
    """Returns the call's residual, if it has one, with the type and the layout of `out`."""
    if inputs.residual is None:
        return None
    return inputs.residual.to(output.dtype).to(out.dtype).contiguous(memory_format=memory_format(output.channels_last))


def _whole_levels(levels: Tensor | None) -> Tensor | None:
    """Returns the levels padded to 256, so that no byte can index outside them."""
    return None if levels is None else torch.nn.functional.pad(levels.float(), (0, TABLE_SIDE - len(levels)))
