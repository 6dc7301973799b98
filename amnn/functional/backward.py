"""This module computes the gradients of the table product."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amnn.functional.autocast import autocast_dtype
from amnn.functional.estimators import Codes, Estimator
from amnn.functional.float_gradients import convolution_gradients, fold_padding
from amnn.functional.low_rank import LowRank, scaled_gradient
from amnn.functional.narrow_weights import narrow_table_gradient, suits_narrow_weights
from amnn.kernels import masked, pairs, token_scales
from amnn.kernels.geometry import Padding, memory_format
from amnn.kernels.numbers.stairs import Ramp
from amnn.kernels.plans.plan import Output, Plan, Unfinished, Wanted
from amnn.kernels.plans.saved import OperandLayout
from amnn.kernels.plans.traced import TracedPlan
from amnn.kernels.settings import OFFSET, SCALE, ZERO, Inputs
from amnn.native.internals import is_plain

_NO_PADDING = Padding()


class Call(NamedTuple):
    """All that follows from a call's shapes, strides, types and options."""

    plan: Plan
    output: Output


def _learned_parts(values: Tensor, stretch: Tensor | None, stairs: Tensor | None) -> tuple[Tensor | None, ...]:
    """Returns an operand's stretch and its stairs if they are learned, after the values that they need."""
    if stretch is not None and not stretch.requires_grad:
        stretch = None
    if stairs is not None and not stairs.requires_grad:
        stairs = None
    return None if stretch is None and stairs is None else values, stretch, stairs


def _ramp_of(
    layout: OperandLayout, saved: Tensor, stairs: Tensor | None, values: Tensor, has_own_knots: bool
) -> Ramp | None:
    """Returns an operand's ramp if its stairs are learned."""
    if stairs is None:
        return None
    operand = layout.within(saved)
    scales = token_scales.scaled(operand.grids[:, :, None, None, SCALE].expand(values.shape), operand.scales)
    return Ramp(stairs, values, scales, has_own_knots)


def _through(ramp: Ramp | None, grad: Any) -> tuple[Tensor | None, Tensor | None]:
    """Returns the gradients of an operand and, if they are learned, of its stairs."""
    return (grad, None) if ramp is None else ramp.gradients(grad)


def save_for_backward(ctx: Any, call: Call, estimator: Estimator | None, inputs: Inputs, saved: Tensor) -> None:
    """Saves what the backward pass needs. A float operand is kept only if its range or its levels are learned."""
    ctx.call = call
    ctx.estimator = estimator
    x = _learned_parts(inputs.x, inputs.x_stretch, inputs.x_stairs)
    w = _learned_parts(inputs.weight, inputs.w_stretch, inputs.w_stairs)
    ctx.save_for_backward(saved, None if estimator is None else inputs.entries, inputs.active, *x, *w)


def _estimate(estimator: Estimator, plan: Plan, saved: Tensor, entries: Tensor) -> tuple[Tensor, Tensor]:
    """Returns dT/dx and dT/dw as matrices that broadcast to the table."""
    form = plan.settings.table
    x, w = (
        Codes(torch.arange(count, device=saved.device) + lowest, layout.within(saved).indices)
        for count, lowest, layout in (
            (form.rows, form.x_lowest, plan.layout.x),
            (form.columns, form.w_lowest, plan.layout.w),
        )
    )
    slopes = [
        torch.atleast_2d(values).to(saved.device, torch.float32)
        for values in estimator.estimate(entries.float().round().clamp(form.low, form.high), x, w)
    ]
    if any(
        values.dim() > 2 or values.shape[0] not in (1, form.rows) or values.shape[1] not in (1, form.columns)
        for values in slopes
    ):
        shapes = [tuple(values.shape) for values in slopes]
        raise ValueError(f"{type(estimator).__name__} gave the shapes {shapes}, which do not broadcast to {form.shape}")
    by_x, by_w = slopes
    # Columns that are chosen freely have no neighbours, so only the activation's gradient can be estimated.
    return by_x, x.codes[:, None].float() if plan.settings.chooses_columns else by_w


def _stand_ins(plan: Plan, saved: Tensor, by_x: Tensor, by_w: Tensor) -> tuple[Tensor, Tensor]:
    """Returns stand-ins for the codes: dT/dw takes the place of the activation's, and dT/dx that of the weight's."""
    form = plan.settings.table
    x_levels = by_w[:, 0].expand(form.rows) - form.x_lowest
    w_levels = by_x[0].expand(form.columns) - form.w_lowest
    if form.skip_zeros:
        zero = plan.layout.x.within(saved).grids[0, :, ZERO]
        x_levels = x_levels.index_copy(0, zero.long(), zero)
    return x_levels, w_levels


def _pair_gradients(
    plan: Plan, saved: Tensor, grad: Tensor, weighted: Tensor, wanted: Wanted, by_x: Tensor, by_w: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the operands' gradients from dT/dx and dT/dw of each pair.

    `weighted` is `grad` times any token scales.
    """
    x = plan.layout.x.within(saved)
    w = plan.layout.w.within(saved)
    settings = plan.settings
    operands = (x.indices, w.indices, grad)
    geometry = list(settings.geometry)
    grid = x.grids[0, 0]
    grad_x = grad_w = None
    if wanted.w:
        crop = list(settings.padding if wanted.crops else _NO_PADDING)
        grad_x = pairs.pair_input_gradient(*operands, by_x.expand(settings.table.shape), w.grids, geometry, crop)
        grad_x = grad_x.permute(0, 3, 1, 2).to(grad.dtype).contiguous(memory_format=memory_format(wanted.channels_last))
    if wanted.x:
        values = by_w.expand(settings.table.shape) * grid[SCALE] + grid[OFFSET]
        values = values.index_fill(0, grid[None, ZERO].long(), 0) if settings.table.skip_zeros else values
        grad_w = pairs.pair_weight_gradient(x.indices, w.indices, weighted, values, geometry).permute(0, 3, 1, 2)
    return grad_x, grad_w


def _allows_tf32(plan: Plan, grad: Tensor) -> bool:
    """Returns whether torch's own gradient of such a layer would be no more precise than that."""
    if not grad.is_cuda or torch.compiler.is_compiling():
        return grad.dtype.itemsize < 4
    backends: Any = torch.backends
    library = backends.cuda.matmul if plan.shapes.x[3] == 1 else backends.cudnn.conv
    return grad.dtype.itemsize < 4 or library.fp32_precision == "tf32"


def _low_rank_gradients(
    factors: LowRank, plan: Plan, saved: Tensor, grad: Tensor, weighted: Tensor, wanted: Wanted
) -> tuple[Tensor | None, Tensor | None]:
    """Returns what `_pair_gradients` does, from the factors of its two tables."""
    allows_tf32 = _allows_tf32(plan, grad)
    scaled = scaled_gradient(plan, grad, allows_tf32)
    grad_x = factors.input_gradient(plan, saved, scaled, wanted.crops) if wanted.w else None
    if weighted is not grad:
        scaled = scaled_gradient(plan, weighted, allows_tf32)
    return grad_x, factors.weight_gradient(plan, saved, scaled) if wanted.x else None


def gradients(
    call: Call, estimator: Any, tensors: Sequence[Any], needs: Sequence[bool], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of the `Inputs` up to `w_stairs`. An operand's is zero where it was clipped.

    `tensors` are those of `save_for_backward`.
    """
    if autocast_dtype(grad) is not None:  # the forward pass has settled the precision
        with torch.autocast(grad.device.type, enabled=False):
            return gradients(call, estimator, tensors, needs, grad)
    plan, output = call
    saved, entries, active, x, x_stretch, x_stairs, weight, w_stretch, w_stairs = tensors
    for_x, for_w, for_bias, for_residual, for_table, *_ = needs
    for_x = for_x or x is not None
    for_w = for_w or weight is not None
    plan, settings = plan if is_plain(grad, saved) else TracedPlan(plan.shapes), plan.settings
    pad = settings.padding
    is_factored = isinstance(estimator, LowRank)
    by_pairs = is_factored
    x_levels = None
    w_levels = None
    if estimator is not None and not is_factored and (for_x or for_w):
        by_x, by_w = _estimate(estimator, plan, saved, entries)
        by_pairs = by_x.shape[0] > 1 or by_w.shape[1] > 1
        x_levels, w_levels = (None, None) if by_pairs else _stand_ins(plan, saved, by_x, by_w)
    if by_pairs and not is_factored:
        crops = pad.mode == 0
    else:
        crops = plan.pads_like_torch and (estimator is None or is_factored)

    weighted = token_scales.scaled(grad, plan.layout.x.scales(saved)).to(grad.dtype) if for_table or by_pairs else grad
    coarse = for_table and _allows_tf32(plan, grad)
    has_narrow_weights = coarse and active is None and suits_narrow_weights(plan)
    bins_table = for_table and active is None and not has_narrow_weights
    wanted = Wanted(for_w, for_x, bins_table, output.channels_last, crops, coarse)
    started = plan.start_backward(
        saved, weighted, wanted._replace(x=False, w=False) if by_pairs else wanted, x_levels, w_levels
    )
    x_values, w_values, grad_table = started
    if has_narrow_weights:
        grad_table = narrow_table_gradient(plan, saved, weighted)
    if active is not None:
        operands = plan.layout.x.within(saved), plan.layout.w.within(saved)
        active = masked.active_taps(operands[0], active, settings)
        assert active is not None
        x_values = None if x_values is None else x_values * active.permute(0, 3, 1, 2)
        if for_table:
            grad_table = (
                masked.gradient(*operands, plan.layout.columns(saved), active, weighted, settings) * plan.entry_unit
            )
    elif x_values is not None and plan.skips_inexact_zero:
        x_values = x_values - plan.skipped_values(saved).to(grad.dtype)

    if by_pairs or not (for_x or for_w):
        grad_x = None
        grad_w = None
        if is_factored:
            grad_x, grad_w = _low_rank_gradients(estimator, plan, saved, grad, weighted, wanted)
        elif by_pairs:
            grad_x, grad_w = _pair_gradients(plan, saved, grad, weighted, wanted, by_x, by_w)
        if grad_x is not None and not crops and any(pad.sides):
            grad_x = fold_padding(grad_x, pad)
        grad_bias = grad.sum((0, 2, 3)) if for_bias else None
    else:
        grad_x, grad_w, grad_bias = convolution_gradients(plan, grad, x_values, w_values, crops, for_bias)
    grad_x = grad_x if for_x else None
    grad_w = grad_w if for_w else None
    x_ramp = _ramp_of(plan.layout.x, saved, x_stairs, x, has_own_knots=True)
    w_ramp = _ramp_of(plan.layout.w, saved, w_stairs, weight, has_own_knots=False)
    if x_ramp is not None and x_stretch is not None:
        x = x_ramp.sloped(x)  # a wider range moves a value down its ramp by this much
    stretches = plan.finish_backward(saved, Unfinished(grad_x, x, x_stretch), Unfinished(grad_w, weight, w_stretch))
    grad_x, grad_x_stairs = _through(x_ramp, grad_x)
    grad_w, grad_w_stairs = _through(w_ramp, grad_w)
    return (
        grad_x,
        grad_w,
        grad_bias if for_bias else None,
        grad if for_residual else None,
        grad_table,
        *stretches,
        grad_x_stairs,
        grad_w_stairs,
    )
