"""This module computes the gradients of an exact convolution, on which those of the table product are built."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amnn.kernels.geometry import PAD_MODES, Geometry, Padding, dense_strides, is_channels_last
from amnn.kernels.plans.plan import Plan
from amnn.native.internals import is_plain


def fold_padding(grad: Tensor, padding: Padding) -> Tensor:
    """Returns the gradient of the input, from that of the padded input."""
    inner = grad[:, :, padding.top : grad.shape[2] - padding.bottom, padding.left : grad.shape[3] - padding.right]
    mode = PAD_MODES[padding.mode]
    if mode == "zeros":
        return inner.clone()
    if mode == "reflect":
        return torch.ops.aten.reflection_pad2d_backward(grad, inner, padding.sides)
    if mode == "replicate":
        return torch.ops.aten.replication_pad2d_backward(grad, inner, padding.sides)
    for dim, before, after in ((2, padding.top, padding.bottom), (3, padding.left, padding.right)):
        size = inner.shape[dim]
        head, middle, tail = grad.split([before, size, after], dim)
        grad = middle.clone()
        grad.narrow(dim, size - before, before).add_(head)
        grad.narrow(dim, 0, after).add_(tail)
    return grad


def float_backward(
    grad: Tensor, x: Tensor, w: Tensor, geometry: Geometry, padding: Sequence[int], needs: Sequence[bool]
) -> tuple[Any, Any, Any]:
    """Returns the gradients of an exact convolution.

    Linear layers and attention are a column of pixels: matrix products.
    """
    batch, channels, length, width = x.shape
    if width == 1 and w.shape[2:] == (1, 1) and grad.shape[2:] == (length, 1) and not any(padding):
        groups = geometry.groups
        for_x, for_w, for_bias = needs

        def matrices(image: Tensor) -> Tensor:
            if groups == length == 1:
                return image.flatten(1)
            return image.permute(0, 2, 3, 1).reshape(batch * length, groups, image.shape[1] // groups).transpose(0, 1)

        rows = matrices(grad)
        grad_x = None
        if for_x and groups == length == 1:
            grad_x = (rows @ w.flatten(1)).view(x.shape)
        elif for_x:
            weights = w.reshape(groups, -1, w.shape[1])
            if is_plain(rows, weights):  # written straight into its place
                grad_x = rows.new_empty(batch * length, groups, w.shape[1])
                torch.bmm(rows, weights, out=grad_x.transpose(0, 1))
            else:
                grad_x = (rows @ weights).transpose(0, 1)
            grad_x = grad_x.reshape(batch, length, 1, channels).permute(0, 3, 1, 2)
        grad_w = (rows.mT @ matrices(x)).view(w.shape) if for_w else None
        return grad_x, grad_w, grad.sum((0, 2, 3)) if for_bias else None
    sliding = geometry.stride, padding, geometry.dilation, False, [0, 0], geometry.groups
    return torch.ops.aten.convolution_backward.default(grad, x, w, [w.shape[0]], *sliding, list(needs))


def convolution_gradients(
    plan: Plan, grad: Tensor, x: Tensor | None, w: Tensor | None, crops: bool, for_bias: bool
) -> tuple[Any, Any, Any]:
    """Runs an ordinary backward pass. Each operand's values are there if the other one needs a gradient.

    Unless it `crops`, the input's values include the padding. Its gradient never does.
    """
    for_x = w is not None
    for_w = x is not None
    padding = plan.settings.padding
    geometry = plan.settings.geometry
    sides = [padding.top, padding.left]
    if x is None:
        x = grad.new_empty(1).expand(plan.shapes.x if crops else plan.padded_shape)
    if w is None:
        w = grad.new_empty(1).expand(plan.shapes.w)
    if crops or not any(padding.sides):
        return float_backward(grad, x, w, geometry, sides, (for_x, for_w, for_bias))

    # What the padding is worth does not matter to the input's gradient, so torch's own can save the folding.
    needs_folding = for_x and not padding.is_like_torch
    grad_x, grad_w, grad_bias = float_backward(grad, x, w, geometry, [0, 0], (needs_folding, for_w, for_bias))
    if needs_folding:
        grad_x = fold_padding(grad_x, padding)
    elif for_x:
        unpadded = grad.new_empty_strided(plan.shapes.x, dense_strides(plan.shapes.x, is_channels_last(grad)))
        grad_x = float_backward(grad, unpadded, w, geometry, sides, (True, False, False))[0]
    return grad_x, grad_w, grad_bias
