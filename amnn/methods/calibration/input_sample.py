"""This module keeps a weighted sample of the windows that a layer multiplies, to measure its error on."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from amnn.nn.approximate import Observed

_SAMPLED_VALUES = 1 << 20  # in all of a layer's windows together
_FEWEST_WINDOWS = 128
_MOST_WINDOWS = 2048


class Windows(NamedTuple):
    """Inputs of single outputs, [window, channel, kernel height, kernel width], and how many each stands for."""

    values: Tensor
    counts: Tensor


class _Reservoir:
    """Keeps the windows with the highest priorities, and one more, whose priority is the threshold."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.windows = self.peaks = self.priorities = torch.empty(0)

    def add(self, all_windows: Tensor, peaks: Tensor, priorities: Tensor) -> None:
        """Offers a call's windows. `all_windows` is a view [N, H, W, ...], and the other two are flat."""
        best = priorities.topk(min(self.size + 1, len(priorities))).indices
        new = all_windows[torch.unravel_index(best, all_windows.shape[:3])].float(), peaks[best], priorities[best]
        if len(self.peaks):
            new = (
                torch.cat([self.windows, new[0]]),
                torch.cat([self.peaks, new[1]]),
                torch.cat([self.priorities, new[2]]),
            )
        kept = new[2].topk(min(self.size + 1, len(new[2]))).indices
        self.windows, self.peaks, self.priorities = (tensor[kept] for tensor in new)

    @property
    def threshold(self) -> float:
        return float(self.priorities[-1]) if len(self.priorities) > self.size else 0.0


class InputSample:
    """Collects each channel's extremes and a sample of windows from a layer's calls.

    Clipping does its harm in a few windows, which a uniform sample would miss. So the windows with the highest peaks
    are all kept. The others are drawn by priority sampling (Duffield et al., 2007), the likelier the higher their peak.
    Under token ranges every row has the same peak once it is scaled, and all are equally likely.
    """

    def __init__(self, call: Observed, per_row: bool) -> None:
        taps = call.x.shape[1] * call.weight.shape[2] * call.weight.shape[3]
        size = min(max(_SAMPLED_VALUES // taps, _FEWEST_WINDOWS), _MOST_WINDOWS)
        self._per_row = per_row
        self._highest = _Reservoir(size // 4)
        self._drawn = _Reservoir(size if per_row else size - size // 4)
        self._generator = torch.Generator().manual_seed(0)
        self.lows: list[Tensor] = []  # each channel's, for each call
        self.highs: list[Tensor] = []
        self.half_lows: list[Tensor] = []  # the same over every other image, so that the rest can test a choice
        self.half_highs: list[Tensor] = []
        self._images = 0

    def add(self, call: Observed) -> None:
        assert call.given_x is not None
        geometry = call.settings.geometry
        kernel_size = tuple(call.weight.shape[2:])
        x = call.settings.padding.apply(call.given_x.detach())
        lows = x.amin((2, 3)).float()
        highs = x.amax((2, 3)).float()
        self.lows.append(lows.amin(0))
        self.highs.append(highs.amax(0))
        half = slice(self._images % 2, None, 2)
        if len(lows[half]):
            self.half_lows.append(lows[half].amin(0))
            self.half_highs.append(highs[half].amax(0))
        self._images += len(x)

        pixel_peaks = x.abs().amax(1, keepdim=True).float()
        peaks = F.max_pool2d(pixel_peaks, kernel_size, geometry.stride, 0, geometry.dilation).flatten()
        for dim, size, stride, dilation in zip((2, 3), kernel_size, geometry.stride, geometry.dilation, strict=True):
            x = x.unfold(dim, dilation * (size - 1) + 1, stride)[..., ::dilation]
        all_windows = x.permute(0, 2, 3, 1, 4, 5)
        luck = (1 - torch.rand(len(peaks), generator=self._generator, device="cpu")).to(peaks.device)
        if self._per_row:
            self._drawn.add(all_windows, peaks, 1 / luck)
        else:
            self._highest.add(all_windows, peaks, peaks)
            self._drawn.add(all_windows, peaks, peaks / luck.sqrt())

    def extremes(self, of_half: bool) -> tuple[Tensor, Tensor]:
        """Returns the lowest and the highest values, [call, channel], of all images or of half of them."""
        if of_half and not self._per_row:
            return torch.stack(self.half_lows), torch.stack(self.half_highs)
        return torch.stack(self.lows), torch.stack(self.highs)

    def windows(self) -> Windows:
        """Returns the sample. Sums over it, weighted by the counts, estimate sums over all windows."""
        drawn = self._drawn
        peaks = drawn.peaks[: drawn.size]
        if self._per_row:
            return Windows(drawn.windows[: drawn.size], torch.ones_like(peaks))
        is_highest = self._highest.peaks > self._highest.threshold
        is_other = peaks <= self._highest.threshold
        counts = (drawn.threshold / peaks[is_other]).square().nan_to_num(1, 1).clamp(min=1)
        values = torch.cat([self._highest.windows[is_highest], drawn.windows[: drawn.size][is_other]])
        return Windows(values, torch.cat([counts.new_ones(int(is_highest.sum())), counts]))
