"""This module holds what `convert` makes of attention blocks that multiply without calling a submodule."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amnn.functional.attention import (
    Product,
    as_convolution,
    as_matrices,
    attend,
    attention_output,
    exact_product,
    value_scales,
)
from amnn.functional.attention_kernel import factored_table
from amnn.kernels.plans.attention_plan import FactoredTable, unit_bounds
from amnn.kernels.settings import PLAIN_DATAPATH, Inputs, Motion
from amnn.native.internals import has_hooks
from amnn.nn.approximate import ApproximateLayer, Observed
from amnn.nn.layers import AMLinear
from amnn.quantization.config import QuantConfig, code_formats
from amnn.storage import migrations
from amnn.storage.migrations import EARLIER_ARITHMETIC


class AMProduct(ApproximateLayer):
    """One of attention's two products. Rows have a range like any activation; columns are quantized per call."""

    export_kind = "attention"
    token_rows = "group"
    is_mix = False  # whether it multiplies probabilities with values, and not queries with keys

    def __init__(self, is_mix: bool) -> None:
        super().__init__()
        self.is_mix = is_mix

    def _scales_values(self) -> bool:
        return self.is_mix and self.arithmetic_version != EARLIER_ARITHMETIC

    def _is_watched(self) -> bool:
        return bool(self._hooks) or has_hooks(self)

    def is_by_position(self) -> bool:
        """Returns whether a call may be split by rows, since no range spans them, and no hook waits for the whole."""
        is_moving = self.training and not self.activation_range.per_row
        return not (is_moving or self._is_watched() or self.arithmetic_version == EARLIER_ARITHMETIC)

    def may_share_a_kernel(self) -> bool:
        """Returns whether no hook waits for this product by itself, and no kernel has been chosen for it."""
        return self.kernel == "auto" and not self._is_watched()

    def factored_table(self, device: torch.device) -> FactoredTable | None:
        """Returns its table as attention's one kernel takes it, or None if that kernel is not for this product."""
        slots: Any = self._modules  # several times as fast as attributes
        bounds = slots["activation_range"].bounds
        extras = self.equalizer, self.correction, slots["weight_range"].clipping, self._estimator
        if self.is_bypassed or self.quant.ranges != "token" or any(extra is not None for extra in extras):
            return None
        if self._datapath != PLAIN_DATAPATH or self.arithmetic_version == EARLIER_ARITHMETIC:
            return None
        if bounds.device != device or bounds.dtype != torch.float32:  # the product itself then says what is wrong
            return None
        return factored_table(slots["multiplier"], self.quant, bounds)

    def forward(self, rows: Tensor, columns: Tensor, active: Tensor | None) -> Tensor:
        if rows.numel() == 0 or columns.numel() == 0 or (self.is_bypassed and not self._hooks):
            return exact_product(rows, columns, active)
        if self._scales_values():
            scales = value_scales(columns)
            rows = rows * scales
            columns = columns / scales
        x, weight, active, sliding = as_convolution(rows, columns, active, self.quant)
        return as_matrices(self.product(x, weight, None, None, sliding, active), len(rows))

    def _settled_quant(self) -> QuantConfig:
        """Returns its options with the open choices made.

        A choice of column for each key and value costs hardware, so only a table that needs it gets it.
        """
        return self.multiplier.settled(self.asked_quant.uniform(), self.usual_ranges)

    def use_quant(self, quant: QuantConfig) -> None:
        super().use_quant(quant)
        self._own_quant = replace(quant, granularity="tensor" if self.is_mix else "channel")
        bounds = unit_bounds(code_formats(quant, self.multiplier.table_format)[1]) if self.is_mix else None
        self.weight_range.fix_bounds(bounds)

    def product_quant(self) -> QuantConfig:
        return self.quant if self.arithmetic_version == EARLIER_ARITHMETIC else self._own_quant

    def _inputs(self, call: Observed, moves: bool) -> tuple[Inputs, Motion | None]:
        inputs, motion = super()._inputs(call, moves)
        if self._scales_values():
            inputs = inputs._replace(w_bounds=self.weight_range.fixed_bounds)
        return inputs, motion

    def __setstate__(self, state: dict[str, Any]) -> None:
        was_earlier = migrations.upgrade_pickled_product(state)
        super().__setstate__(state)
        if was_earlier:
            self.use_quant(self.quant)


class AMProjection(ApproximateLayer):
    """A linear layer on a weight that its parent owns."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features

    def outputs(self) -> int:
        return self.features

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = self.product(x.reshape(-1, x.shape[-1], 1, 1), weight[:, :, None, None], bias)
        return out.reshape(*x.shape[:-1], len(weight))


class AttentionBlock(nn.Module):
    """A block to which `convert` adds the submodules named in `PRODUCTS` and `PROJECTIONS`. A missing one is exact."""

    PRODUCTS = ("scores", "mix")
    PROJECTIONS: tuple[str, ...] = ()

    def _products(self) -> list[Product]:
        return [getattr(self, name, exact_product) for name in self.PRODUCTS]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Completes a float checkpoint, which has no keys for the added submodules."""
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if any(key.startswith(prefix) for key in state_dict):
            for name in (*self.PRODUCTS, *self.PROJECTIONS):
                layer = getattr(self, name, None)
                if isinstance(layer, ApproximateLayer):
                    layer.complete_float_state(state_dict, f"{prefix}{name}.")


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """Returns the mask as a term to add. In `nn.MultiheadAttention`, true means masked."""
    return like.new_zeros(mask.shape).masked_fill(mask, -math.inf) if mask.dtype == torch.bool else mask


class AMMultiheadAttention(AttentionBlock, nn.MultiheadAttention):
    PROJECTIONS = ("q_proj", "k_proj", "v_proj")

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrations.upgrade_pickled_attention(state, self.PROJECTIONS)
        super().__setstate__(state)

    def _project(self, inputs: list[Tensor]) -> list[Tensor]:
        packed = self.in_proj_weight
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if packed is None else packed.chunk(3)
        parts = zip(self.PROJECTIONS, inputs, weights, biases, strict=True)
        return [getattr(self, name, F.linear)(x, weight, bias) for name, x, weight, bias in parts]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        batched = query.dim() == 3
        inputs = [x[None] if not batched else x if self.batch_first else x.transpose(0, 1) for x in (query, key, value)]
        q, k, v = self._project(inputs)
        batch, keys = k.shape[:2]
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (
                torch.cat([x, extra.expand(batch, 1, -1).to(x.dtype)], 1)
                for x, extra in ((k, self.bias_k), (v, self.bias_v))
            )
        if self.add_zero_attn:
            k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))

        mask = None
        if attn_mask is not None:
            mask = _additive(attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, (batch, self.num_heads)), q)
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q).view(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        mask = None if mask is None else F.pad(mask, (0, k.shape[1] - keys))

        q, k, v = (x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in (q, k, v))
        products = self._products()
        options = (mask, self.dropout if self.training else 0.0, is_causal and attn_mask is None)
        weights = None
        suits_flash = q.is_cuda and q.dtype.itemsize == 2 and mask is None and not need_weights
        if suits_flash and all(product is exact_product for product in products):
            out = F.scaled_dot_product_attention(q, k, v, *options)
        elif need_weights:
            out, weights = attend(q, k, v, products, *options)
        else:
            out = attention_output(q, k, v, products, *options, is_for_model=False)
        out = self.out_proj(out.transpose(1, 2).flatten(2))
        out = out[0] if not batched else out if self.batch_first else out.transpose(0, 1)
        if weights is None:
            return out, None
        weights = (weights.mean(1) if average_attn_weights else weights).contiguous()
        return out, weights if batched else weights[0]


class WindowAttention(AttentionBlock):
    """The replacement of torchvision's `ShiftedWindowAttention`, and its second version, which compares by cosine.

    It masks with -100, which cannot be told from a bias while it runs. This class knows which taps are masked.
    """

    def _windows(self: Any, x: Tensor) -> Tensor:
        """Returns [B, H, W, C] as [B, window, position, C]."""
        x = x.unflatten(2, (-1, self.window_size[1])).unflatten(1, (-1, self.window_size[0]))
        return x.transpose(2, 3).flatten(3, 4).flatten(1, 2)

    def _same_side(self, size: torch.Size, shifts: list[int], device: torch.device) -> Tensor:
        """Returns which positions of each window were neighbours before the cyclic shift joined the image's ends."""
        rows, columns = (torch.arange(n, device=device) >= n - shift for n, shift in zip(size, shifts, strict=True))
        sides = self._windows((2 * rows[:, None] + columns)[None, :, :, None])[0]
        return (sides == sides.mT)[:, None]

    def forward(self: Any, x: Tensor) -> Tensor:
        _, height, width, channels = x.shape
        window = self.window_size
        x = F.pad(x, (0, 0, 0, -width % window[1], 0, -height % window[0]))
        size = x.shape[1:3]
        shifts = [
            shift if side < extent else 0 for shift, side, extent in zip(self.shift_size, window, size, strict=True)
        ]
        x = self._windows(x.roll([-shift for shift in shifts], (1, 2)))

        cosine = hasattr(self, "logit_scale")
        bias = self.qkv.bias
        if cosine and bias is not None:  # keys have no bias there
            bias = torch.cat([bias[:channels], bias.new_zeros(channels), bias[2 * channels :]])
        linear = self.qkv.linear_forward if isinstance(self.qkv, AMLinear) else F.linear
        q, k, v = linear(x, self.qkv.weight, bias).unflatten(3, (3, self.num_heads, -1)).permute(3, 0, 1, 4, 2, 5)
        scale = self.logit_scale.clamp(max=math.log(100)).exp() if cosine else None
        q, k = (F.normalize(q, dim=-1), F.normalize(k, dim=-1)) if cosine else (q, k)
        mask = self._same_side(size, shifts, x.device) if any(shifts) else None
        dropout = self.attention_dropout if self.training else 0.0
        options = mask, dropout, False, scale, self.get_relative_position_bias()
        out = attend(q, k, v, self._products(), *options)[0]

        out = F.dropout(self.proj(out.transpose(2, 3).flatten(3)), self.dropout, self.training)
        out = (
            out.unflatten(2, window)
            .unflatten(1, (size[0] // window[0], -1))
            .transpose(2, 3)
            .flatten(3, 4)
            .flatten(1, 2)
        )
        return out.roll(shifts, (1, 2))[:, :height, :width].contiguous()


# By name, so that torchvision need not be imported.
_BLOCKS: dict[str, type[AttentionBlock]] = {
    "torch.nn.modules.activation.MultiheadAttention": AMMultiheadAttention,
    "torchvision.models.swin_transformer.ShiftedWindowAttention": WindowAttention,
    "torchvision.models.swin_transformer.ShiftedWindowAttentionV2": WindowAttention,
}


def known_block(module: nn.Module) -> tuple[type[nn.Module], type[AttentionBlock]] | None:
    """Returns the attention class that the module derives from, and its replacement."""
    for base in type(module).__mro__:
        name = f"{base.__module__}.{base.__name__}"
        if name in _BLOCKS:
            return base, _BLOCKS[name]
    return None
