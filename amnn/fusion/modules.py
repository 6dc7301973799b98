"""This module holds torch's norms, padding and convolution, with what usually follows them merged in.

Keys and arguments are torch's.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from amnn.fusion import functions
from amnn.fusion.operators import ACTIVATIONS
from amnn.kernels.geometry import PAD_MODES, Padding


class Fused(nn.Module):
    """Runs kernels on a GPU: always or, once `amnn.fuse` has swapped it in, wherever they beat torch's operators."""

    only_where_faster = False

    def _uses_kernels(self, x: Tensor) -> bool:
        return functions.kernels_are_faster(x) if self.only_where_faster else functions.has_kernels(x)

    def _error(self, cause: object) -> ValueError:
        return ValueError(f"{type(self).__name__}: {cause}")

    def _check(self, x: Tensor, shape: Any, **others: Tensor | None) -> None:
        """Raises a ValueError unless the other tensors have this shape and the input's device."""
        device = x.device
        for name, other in others.items():
            if other is not None and other.shape != shape:
                raise self._error(f"the {name} must have the shape {tuple(shape)}, not {tuple(other.shape)}")
            if other is not None and other.device != device:
                raise self._error(f"the input is on the device {device}, but the {name} is on {other.device}")


class Norm(Fused):
    """A norm whose `forward` adds `residual` to the normalized input, and then applies the activation."""

    activation: str | None = None

    def __init__(self, *arguments: Any, activation: str | None = None, **options: Any) -> None:
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be None, 'relu' or 'silu', not {activation!r}")
        super().__init__(*arguments, **options)
        self.activation = activation

    def _normalize(self, x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        raise NotImplementedError

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return self.merged(input, residual, None)

    def merged(self, x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        """Runs `forward`, with an activation for this call if the module has none."""
        if residual is not None:
            self._check(x, x.shape, residual=residual)
        if residual is not None and residual.dtype != x.dtype:  # the sum has the wider type
            return functions.finish(self._normalize(x, None, None), residual, self.activation or activation)
        return self._normalize(x, residual, self.activation or activation)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation}" if self.activation else "")


class RMSNorm(Norm, nn.RMSNorm):
    """An `nn.RMSNorm`, followed by `activation`: None, "relu" or "silu"."""

    def _normalize(self, x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        shape = self.normalized_shape
        weight = self.weight
        if x.shape[-len(shape) :] != shape:
            raise self._error(f"the input's shape {tuple(x.shape)} must end in {shape}")
        self._check(x, shape, weight=weight)
        if not self._uses_kernels(x):
            return functions.finish(nn.RMSNorm.forward(self, x), residual, activation)
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        if residual is None:
            return functions.rms_norm(x, weight, prod(shape), activation, eps)
        return functions.finish(functions.rms_norm(x, weight, prod(shape), None, eps), residual, activation)


class GroupNorm(Norm, nn.GroupNorm):
    """An `nn.GroupNorm`, followed by `activation`: None, "relu" or "silu"."""

    def _normalize(self, x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        if x.dim() < 2 or x.shape[1] % self.num_groups:
            raise self._error(
                f"the channels of an input {tuple(x.shape)} are not divisible by {self.num_groups} groups"
            )
        weight = self.weight
        bias = self.bias
        self._check(x, x.shape[1:2], weight=weight, bias=bias)
        if not self._uses_kernels(x):
            return functions.finish(nn.GroupNorm.forward(self, x), residual, activation)
        if x.dtype != torch.float32 and torch.is_autocast_enabled(x.device.type):  # as torch's does
            x = x.float()
            residual = None if residual is None else residual.float()
        statistics = functions.Statistics(self.eps, self.num_groups)
        return functions.channel_norm(x, weight, bias, residual, None, None, None, activation, statistics)


class BatchNorm2d(Norm, nn.BatchNorm2d):
    """An `nn.BatchNorm2d`, followed by an optional `residual=` and by `activation`: None, "relu" or "silu"."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state.get("folded"):  # in pickles of versions 1 and 2
            self.__class__ = FoldedNorm  # type: ignore[assignment]

    def _normalize(self, x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        if x.dim() != 4 or x.shape[1] != self.num_features:
            raise self._error(f"expected an input [N, {self.num_features} channels, H, W], got {tuple(x.shape)}")
        weight = self.weight
        bias = self.bias
        mean = self.running_mean
        variance = self.running_var
        self._check(x, (self.num_features,), weight=weight, bias=bias, running_mean=mean, running_var=variance)
        if not self._uses_kernels(x):
            return functions.finish(nn.BatchNorm2d.forward(self, x), residual, activation)
        measured = self.training or mean is None
        momentum = self.momentum or 0.0
        if measured and x.numel() == self.num_features:
            raise self._error(f"expected more than 1 value per channel when training, got {tuple(x.shape)}")
        if self.training and not self.track_running_stats:
            mean = variance = None
        batches = self.num_batches_tracked if self.training and self.track_running_stats else None
        if batches is not None and self.momentum is None:
            momentum = 1 / (float(batches) + 1)
        if batches is not None and batches.device != x.device:
            batches.add_(1)
            batches = None
        running = (mean, variance, batches)
        statistics = functions.Statistics(self.eps, 0, measured, momentum)
        return functions.channel_norm(x, weight, bias, residual, *running, activation, statistics)


class FoldedNorm(nn.Module):
    """What is left of a BatchNorm whose parameters and statistics the convolution before it applies.

    It is no BatchNorm of torch's, so helpers such as `update_bn` and `convert_sync_batchnorm` leave it alone.
    """

    activation: str | None = None

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        out = functions.finish(input, residual, self.activation)
        for name in ("drop", "act"):  # timm's norms hold what follows them
            if self._modules.get(name) is not None:
                out = getattr(self, name)(out)
        return out

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if f"{prefix}running_mean" in state_dict:
            state_dict.setdefault(f"{prefix}num_batches_tracked", self.num_batches_tracked)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class ReflectionPad2d(Fused, nn.ReflectionPad2d):
    """An `nn.ReflectionPad2d` that runs amnn's kernel on a GPU."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() not in (3, 4) or len(self.padding) != 4:
            raise self._error(
                f"takes 1 or 4 pad sizes and 3 or 4 dimensions, not {self.padding} and {tuple(input.shape)}"
            )
        Padding(*self.padding, PAD_MODES.index("reflect")).check(*input.shape[-2:])
        if min(self.padding) < 0 or not self._uses_kernels(input) or functions.torch_pads_faster(input):
            return super().forward(input)
        if input.dim() == 3:
            return functions.reflection_pad(input[None], self.padding, False)[0]
        return functions.reflection_pad(input, self.padding, False)


class Conv2d(Fused, nn.Conv2d):
    """A float `nn.Conv2d` that adds its bias and a `residual=` in one pass, as `AMConv2d` does."""

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        bias = self.bias
        if residual is None:
            return self._conv_forward(input, self.weight, bias)
        joint = bias is not None and input.dim() == 4 and self._uses_kernels(input)
        out = self._conv_forward(input, self.weight, None if joint else bias)
        self._check(out, out.shape, residual=residual)
        self._check(out, self.weight.shape[:1], bias=bias)
        return functions.bias_residual(out, bias, residual) if joint else out.add_(residual)
