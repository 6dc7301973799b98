"""This module calls the GPU's kernels for attention, which csrc/cuda/attention.cuh describes."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amnn.kernels.native_backend import NativeBackend
from amnn.kernels.settings import CodeFormat, FactorLayout
from amnn.native import structs

MASKED_BELOW = -1e4  # an additive mask at or below this masks a tap
MOST_KEYS = 1 << 14  # so that 32 bits hold the second product's sums
MOST_FEATURES = 512  # of a head

_KEYS_AT_ONCE = 16  # kLaneColumns of attention.cuh


class FactoredTable(NamedTuple):
    """One of attention's products, with a fixed table in factors and a scale for each position."""

    planes: Tensor
    bounds: Tensor  # of its rows, once they have been divided by their scales
    check: Tensor
    layout: FactorLayout
    x_codes: CodeFormat
    w_codes: CodeFormat

    def record(self) -> Any:
        """Returns the struct for native code."""
        addresses = self.planes.data_ptr(), self.bounds.data_ptr(), self.check.data_ptr()
        return structs.FactoredTable(*addresses, self.layout.widths, self.layout.centres, self.x_codes, self.w_codes)


def unit_bounds(codes: CodeFormat) -> tuple[float, float]:
    """Returns the range of a grid that holds -1, 0 and 1 without clipping any of them."""
    half = (codes.highest - codes.lowest) // 2
    return (-(half + 1) / half if codes.scheme_name == "affine" else -1.0), 1.0


def _positions(x: Tensor) -> Any:
    return structs.Positions(x.data_ptr(), *x.stride()[:3], structs.DTYPES[x.dtype])


@cache
def _masked_below(dtype: torch.dtype) -> float:
    """Returns the threshold as torch compares it with a mask of this type."""
    return float(torch.tensor(MASKED_BELOW, dtype=dtype, device="cpu"))


def _mask(mask: Tensor | None) -> Any:
    if mask is None:
        return structs.Mask()
    if mask.dtype == torch.bool:
        return structs.Mask(mask.data_ptr(), *mask.stride(), True)
    return structs.Mask(mask.data_ptr(), *mask.stride(), False, structs.DTYPES[mask.dtype], _masked_below(mask.dtype))


class AttentionPlan(NamedTuple):
    """All of a call that is no operand.

    Operands are [batch, head, position, feature], with their features side by side in memory. A mask has the shape of
    the scores. A query sees the keys up to its own position plus `diagonal`.
    """

    backend: NativeBackend
    tables: Sequence[FactoredTable]
    scale: float
    diagonal: int
    dtype: torch.dtype  # of the output

    def _record(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, softmaxes: Tensor) -> Any:
        scores, mix = self.tables
        call = structs.Attention(*map(_positions, (query, key, value)), _mask(mask), scores.record(), mix.record())
        call.softmaxes = softmaxes.data_ptr()
        call.out_dtype = structs.DTYPES[self.dtype]
        call.batch, call.heads, call.length, call.width = query.shape
        _, call.key_heads, call.keys, call.value_width = value.shape
        call.diagonal = self.diagonal
        call.scale = self.scale
        call.value_low, call.value_high = unit_bounds(mix.w_codes)
        return call

    def _workspace(self, call: Any, like: Tensor) -> Tensor:
        workspace = like.new_empty(self.backend.ask("attention_bytes", call), dtype=torch.uint8)
        call.workspace = workspace.data_ptr()
        return workspace

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the output, whose heads lie side by side, and the peak and the total of each query's softmax."""
        batch, heads, length, _ = query.shape
        width = value.shape[3]
        strides = length * heads * width, width, heads * width, 1
        out = query.new_empty_strided((batch, heads, length, width), strides, dtype=self.dtype)
        softmaxes = query.new_empty(batch, heads, length, 2, dtype=torch.float32)
        call = self._record(query, key, value, mask, softmaxes)
        call.out = out.data_ptr()
        _workspace = self._workspace(call, query)
        self.backend.run("attention", call)
        return out, softmaxes

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, softmaxes: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the three operands' gradients. `grad` and `softmaxes` are contiguous, and laid out like the query."""
        batch, key_heads, keys, _ = key.shape
        padded_keys = keys + -keys % _KEYS_AT_ONCE
        # The heads that share their keys count as one head with more queries.
        grad = grad.view(batch, key_heads, -1, grad.shape[3])
        queries = grad.new_empty(*grad.shape[:3], query.shape[3])
        is_kept = torch.empty_like(queries)
        key_values, value_values = (grad.new_empty(batch, key_heads, padded_keys, x.shape[3]) for x in (key, value))
        call = self._record(query, key, value, mask, softmaxes)
        call.gradients = tuple(x.data_ptr() for x in (queries, key_values, value_values, is_kept))
        _workspace = self._workspace(call, query)
        self.backend.run("start_attention_backward", call)

        score_grads = grad @ value_values.mT
        probabilities = torch.empty_like(score_grads)
        call.gradients.scores = score_grads.data_ptr()
        call.gradients.probabilities = probabilities.data_ptr()
        self.backend.run("finish_attention_backward", call)

        query_grad = torch.empty_like(query, dtype=grad.dtype)  # in the query's layout, which saves a copy later
        torch.mul((score_grads @ key_values).view(query.shape), is_kept.view(query.shape), out=query_grad)
        return query_grad, (score_grads.mT @ queries)[:, :, :keys], (probabilities.mT @ grad)[:, :, :keys]
