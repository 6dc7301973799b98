"""This module turns observed activations into a range: by their extremes, a percentile or the least squared error."""

import math
from statistics import median_low

import torch
from torch import Tensor

from amnn.kernels import reference
from amnn.kernels.numbers.stairs import Stairs, codes_for
from amnn.kernels.settings import CodeFormat

METHODS = ("auto", "minmax", "percentile", "mse")

_BINS = 1 << 14
_FLOAT_BINS = 1 << 16  # one for each bfloat16 number
_LEAST_BINS = 16  # if most values fill fewer, an outlier has stretched the histogram
_FAR = 8  # a batch whose extreme is this many times the median one's is not typical
_CANDIDATES = 100


def _rounded(values: Tensor, ranges: Tensor, codes: CodeFormat | Stairs) -> tuple[Tensor, Tensor]:
    """Returns the indices of the values and what those are worth, [range, value]."""
    if isinstance(codes, Stairs):
        full_scale = codes.ends[2]
        scales = (ranges.abs().amax(1, keepdim=True) / full_scale).where(full_scale > 0, 1)
        indices = codes_for((values / scales).float(), codes)
        return indices, codes.levels[indices] * scales
    grids = torch.empty(len(ranges), 1, 4, dtype=torch.float32)
    reference.fit_grids(ranges.flatten(), codes, grids)
    scale, zero, _, zero_value = grids.double().unbind(-1)
    indices = (((values - zero_value) / scale).round() + zero).clamp(0, codes.highest - codes.lowest)
    return indices, scale * (indices - zero) + zero_value


def _typical(extremes: tuple[float, ...]) -> float:
    limit = _FAR * median_low(map(abs, extremes)) or math.inf
    kept = [extreme for extreme in extremes if abs(extreme) <= limit]
    return sum(kept) / len(kept)


def shrink_for(bounds: tuple[float, float], batch_extremes: list[tuple[float, float]]) -> tuple[float, float]:
    """Returns the ratio of each bound to a typical batch's extreme, with which a moving range goes on clipping."""
    typical = [_typical(extremes) for extremes in zip(*batch_extremes, strict=True)]
    low, high = (min(max(bound / end, 0.0), 1.0) if end else 1.0 for bound, end in zip(bounds, typical, strict=True))
    return low, high


def index_shares(values: Tensor, counts: Tensor, bounds: tuple[float, float], codes: CodeFormat) -> Tensor:
    """Returns the share of each index under this range, for values on the CPU that occur `counts` times."""
    indices, _ = _rounded(values, torch.tensor([bounds]), codes)
    return torch.bincount(indices[0].long(), counts, codes.highest - codes.lowest + 1) / counts.sum()


class Statistics:
    """Extremes and, if wanted, a histogram that doubles its bins' width whenever a batch does not fit.

    Exact zeros are counted apart: they are half of all values after a ReLU, and padding adds more. A second histogram,
    whose bins grow with the magnitude, takes over when an outlier leaves the first too coarse for the other values.
    """

    def __init__(self, histogram: bool) -> None:
        self.extremes: list[tuple[float, float]] = []
        self._counts = torch.zeros(_BINS, dtype=torch.float64) if histogram else None
        self._float_counts = torch.zeros(_FLOAT_BINS if histogram else 0, dtype=torch.float64)
        self._start = self._width = 0.0
        self._zeros = 0

    def add(self, x: Tensor, padding_zeros: int) -> None:
        if x.numel() == 0:
            return
        x = x.detach().float()
        low, high = (bound.item() for bound in x.aminmax())
        if not math.isfinite(high - low):
            raise ValueError("a calibration batch gives NaN or infinite activations")
        if max(high, 0) - min(low, 0) > torch.finfo(torch.float32).max:
            raise ValueError(f"a calibration batch gives activations from {low:.3g} to {high:.3g}, too far for float32")
        self.extremes.append((min(low, 0.0), max(high, 0.0)) if padding_zeros else (low, high))
        if self._counts is None:
            return
        values = x[x != 0]
        self._zeros += padding_zeros + x.numel() - values.numel()
        if values.numel():
            self._counts = self._grown(self._counts, low, high)
            bins = ((values - self._start) / self._width).long().clamp_(0, _BINS - 1)
            self._counts += torch.bincount(bins, minlength=_BINS).cpu()
            self._float_counts += torch.bincount(values.view(torch.int32) >> 16 & 0xFFFF, minlength=_FLOAT_BINS).cpu()

    def _grown(self, counts: Tensor, low: float, high: float) -> Tensor:
        if self._width == 0:
            self._start = low
            self._width = max((high - low or abs(high)) / _BINS, 1e-37)
        while low < self._start or high > self._start + self._width * _BINS:
            halves = [counts.view(-1, 2).sum(1), counts.new_zeros(_BINS // 2)]
            if low < self._start:
                self._start -= self._width * _BINS
                halves.reverse()
            counts = torch.cat(halves)
            self._width = 2 * self._width
        return counts

    def _distribution(self) -> tuple[Tensor, Tensor]:
        """Returns ascending values and how often each occurred."""
        assert self._counts is not None
        centres = (torch.arange(_FLOAT_BINS) << 16 | 0x8000).int().view(torch.float32).double()
        by_size = self._float_counts.view(2, -1).sum(0).cumsum(0)
        if centres[int((by_size < 0.95 * by_size[-1]).sum())] < _LEAST_BINS * self._width:
            bin_counts = self._float_counts
        else:
            centres = self._start + (torch.arange(_BINS, dtype=torch.float64) + 0.5) * self._width
            bin_counts = self._counts
        values, order = torch.cat([centres, centres.new_zeros(1)]).sort()
        counts = torch.cat([bin_counts, centres.new_tensor([self._zeros])])[order]
        return values[counts > 0], counts[counts > 0]

    def _percentile(self, percentile: float) -> tuple[float, float]:
        values, counts = self._distribution()
        tail = counts.sum() * (1 - percentile / 100)
        below = int((counts.cumsum(0) <= tail).sum())
        above = int((counts.flip(0).cumsum(0) <= tail).sum())
        return values[below].item(), values[-1 - above].item()

    def least_error(self, low: float, high: float, codes: CodeFormat | Stairs) -> tuple[float, float]:
        """Moves one end at a time towards the mean, or both together, for as long as the error falls."""
        if low == high:
            return low, high
        values, counts = self._distribution()
        mean = (values @ counts / counts.sum()).item()
        steps = torch.linspace(1, 1 / _CANDIDATES, _CANDIDATES, dtype=torch.float64)[:, None]
        best = full = torch.tensor([low, high], dtype=torch.float64)
        for moved in ([True, True], [False, True], [True, False], [False, True]):
            candidates = torch.cat([best[None], (mean + (full - mean) * steps).where(torch.tensor(moved), best)])
            best = candidates[((_rounded(values, candidates, codes)[1] - values).square() @ counts).argmin()]
        return (best[0].item(), best[1].item()) if best[0] < best[1] else (low, high)

    def shares(self, bounds: tuple[float, float], codes: CodeFormat) -> Tensor:
        """Returns the share of each index under this range."""
        values, counts = self._distribution()
        return index_shares(values, counts, bounds, codes)

    def choose(
        self, method: str, percentile: float, codes: CodeFormat | Stairs
    ) -> tuple[tuple[float, float], tuple[float, float]]:
        """Returns the bounds, and their ratio to a typical batch's extremes where they clip."""
        lows, highs = zip(*self.extremes, strict=True)
        low = min(lows)
        high = max(highs)
        if method == "minmax" or low == high or (method == "percentile" and percentile == 100):
            return (low, high), (1.0, 1.0)
        chosen = self._percentile(percentile) if method == "percentile" else self.least_error(low, high, codes)
        bounds = max(chosen[0], low), min(chosen[1], high)
        if bounds[0] >= bounds[1]:  # nearly all values are equal; clipping the others would erase the signal
            return (low, high), (1.0, 1.0)
        return bounds, shrink_for(bounds, self.extremes)
