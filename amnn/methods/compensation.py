"""This module rounds a layer's weights one tap at a time, and has the later taps make up for each error.

The method is that of GPTQ (Frantar et al., 2023), for the levels that a table offers. It pays because a layer's inputs
are correlated, so that one tap can stand in for another.
"""

from collections import Counter

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn import functional as F

from amnn.deploy.description import without_input
from amnn.kernels.column_fit import choice_count
from amnn.kernels.numbers.stairs import Stairs
from amnn.nn.approximate import ApproximateLayer, Observed

_DAMPING = 0.05  # added to each tap's variance, as a share of their mean
_BLOCK = 128  # taps whose errors reach the later ones in one matrix product
_VALUES_AT_ONCE = 1 << 24
_COPIES_TO_INVERT = 6  # of a covariance, in float64


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def check_memory(calls: dict[str, Observed]) -> None:
    """Raises a ValueError unless all layers' covariances fit their device, and the largest one can be inverted."""
    if not calls:
        return
    sizes = {name: call.settings.geometry.groups * call.weight[0].numel() ** 2 for name, call in calls.items()}
    largest = max(sizes, key=sizes.__getitem__)
    device = calls[largest].weight.device
    needs = Counter({device: 4 * (sum(sizes.values()) + 2 * sizes[largest])})
    needs[torch.device("cpu")] += 8 * _COPIES_TO_INVERT * sizes[largest]
    for place, needed in needs.items():
        if needed > _free_bytes(place):
            raise ValueError(
                f"compensate=True needs {needed / 2**30:.1f} GiB on {place}, of which {_free_bytes(place) / 2**30:.1f} "
                f"are free. The layer {largest!r} takes the most, with {calls[largest].weight[0].numel()} taps; "
                "adapt without compensate"
            )


class TapCovariance:
    """The covariance of a layer's taps over some calls, for each group."""

    def __init__(self, call: Observed) -> None:
        self.call = without_input(call)
        self._count = 0
        self._sums = self._products = call.x.new_zeros((), dtype=torch.float32)

    def add(self, call: Observed) -> None:
        geometry = call.settings.geometry
        kernel = call.weight.shape[2:]
        for x in call.x.split(max(1, _VALUES_AT_ONCE // (call.x[0].numel() * kernel.numel()))):
            taps = F.unfold(call.settings.padding.apply(x.float()), kernel, geometry.dilation, 0, geometry.stride)
            taps = taps.unflatten(1, (geometry.groups, -1)).permute(1, 2, 0, 3).flatten(2)
            with torch.autocast(x.device.type, enabled=False):
                self._sums, self._products = self._sums + taps.sum(2, keepdim=True), self._products + taps @ taps.mT
            self._count += taps.shape[2]

    def spreading(self) -> np.ndarray:
        """Returns [group, tap, tap], whose row i says what each later tap gives up for an error of 1 at tap i."""
        mean, squares = (total.cpu().double() / self._count for total in (self._sums, self._products))
        if not squares.isfinite().all():
            raise ValueError("a batch gives NaN or infinite inputs, so nothing was adapted")
        covariance = squares - mean @ mean.mT  # the correction's shift removes an error in the mean
        variances = covariance.diagonal(0, 1, 2)
        rounding = 1e-3 * squares.diagonal(0, 1, 2).mean(1, keepdim=True)
        variances += _DAMPING * variances.mean(1, keepdim=True).abs() + rounding + 1e-30
        factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(covariance)), upper=True)
        return (factor / factor.diagonal(0, 1, 2)[..., None]).float().numpy()


def nudge_for(layer: ApproximateLayer, inputs: TapCovariance) -> Tensor:
    """Returns what to add to the weights. The extremes of each range stay, so the grids do."""
    call = inputs.call
    spreading = inputs.spreading()
    _, w, columns = layer.quantized(call)
    count = call.settings.table.columns
    if w.levels is not None:
        levels = np.unique(w.levels[Stairs(*layer.inputs(call).w_stairs).codes.int()].cpu().numpy())  # type: ignore[misc]
    elif columns is None:
        levels = np.arange(count, dtype=np.float32)
        start = -0.5
        span = float(count)
    else:
        levels = columns.levels[columns.choices[: choice_count(count)].long()].cpu().numpy()
        start = float(columns.centre - columns.half)
        span = 2 * float(columns.half)

    def by_tap(values: Tensor) -> np.ndarray:
        """Returns the values as [group, tap, output]."""
        return values.expand(call.weight.shape).reshape(len(spreading), -1, spreading.shape[1]).mT.cpu().numpy().copy()

    weight = call.weight.detach().float().contiguous()
    ranges = weight.view(w.grids.shape[:2].numel(), -1)
    low, high = ranges.aminmax(dim=1, keepdim=True)
    is_extreme = (ranges == low) | (ranges == high)
    least, most = (by_tap(ranges.where(is_extreme, end).view(weight.shape)) for end in (low, high))
    scale, zero, _, zero_value = map(by_tap, w.grids[:, :, None, None].unbind(-1))
    if w.blocks is not None:
        scale *= by_tap(w.blocks.by_channel(weight.shape[1]))

    def level_at(positions: np.ndarray) -> np.ndarray:
        if w.levels is not None:
            return levels[np.searchsorted(levels[1:] / 2 + levels[:-1] / 2, positions)]
        intervals = np.nan_to_num((positions - start) * (len(levels) / span))
        return levels.take(intervals.clip(0, len(levels) - 1).astype(int))

    values = by_tap(weight)
    errors = np.zeros_like(values)
    for first in range(0, values.shape[1], _BLOCK):
        block = slice(first, first + _BLOCK)
        values[:, block] -= spreading[:, :first, block].swapaxes(1, 2) @ errors[:, :first]
        for tap in range(values.shape[1])[block]:
            wanted = values[:, tap] - (spreading[:, None, first:tap, tap] @ errors[:, first:tap])[:, 0]
            values[:, tap] = wanted.clip(least[:, tap], most[:, tap])
            level = level_at((values[:, tap] - zero_value[:, tap]) / scale[:, tap] + zero[:, tap])
            errors[:, tap] = wanted - scale[:, tap] * (level - zero[:, tap]) - zero_value[:, tap]
    return torch.from_numpy(values).mT.reshape(weight.shape).to(weight.device) - weight
