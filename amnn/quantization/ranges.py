"""This module holds the range of a layer's activations: calibrated, moving in training, still in eval."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from amnn.kernels.reference import gain_of
from amnn.kernels.settings import Motion, Settings
from amnn.kernels.tracking import extremes, track_range
from amnn.native.internals import holds_data, is_in_backward, is_plain, parallel_group
from amnn.quantization.config import QuantConfig
from amnn.quantization.quantizer import Quantizer, Range

_REMEMBERED_CALLS = 64


class ActivationRange(Quantizer):
    """Holds `bounds` (low, high), which are (inf, -inf) until the first calibration or training batch.

    In training the bounds follow each batch's extremes times `shrink`. Calibration sets `shrink` to the share of the
    extremes that it kept, so a range that was chosen to clip outliers goes on clipping them. A learned
    range has a `stretch` instead, and its bounds stand still once they are set.
    """

    bounds: Tensor
    shrink: Tensor
    extremes: Tensor  # what calibration saw, before any clipping; zeros if that is not known
    has_blocks = False  # whether block scales take the place of the range, which then need not be set
    per_row = False  # whether the layer divides each row by its largest magnitude, so that the bounds lie within ±1

    def __init__(self, device: torch.device | str | None = None) -> None:
        super().__init__()
        self.register_buffer("bounds", torch.tensor([math.inf, -math.inf], dtype=torch.float32, device=device))
        self.register_buffer("shrink", torch.ones(2, dtype=torch.float32, device=device))
        self.register_buffer("extremes", torch.zeros(2, dtype=torch.float32, device=device))
        self._known_set = False
        self._recent: deque[Tensor] = deque(maxlen=_REMEMBERED_CALLS)

    def is_set(self) -> bool:
        """Asks the device only until the answer is yes, and never while compiling."""
        if not self._known_set and holds_data(self.bounds):
            self._known_set = bool(self.bounds[0] <= self.bounds[1])
        return self._known_set

    def set(
        self,
        bounds: tuple[float, float],
        shrink: tuple[float, float] = (1.0, 1.0),
        extremes: tuple[float, float] = (0.0, 0.0),
    ) -> None:
        self.extremes.copy_(torch.tensor(extremes))
        self.bounds.copy_(torch.tensor(bounds))
        self.shrink.copy_(torch.tensor(shrink))
        for parameter in self.parameters():
            parameter.detach().zero_()
        self._known_set = bounds[0] <= bounds[1]

    def kept_share(self) -> float:
        """Returns the share of the range that calibration saw which the present range covers."""
        low, high = self.extremes.tolist()
        if low >= high:
            return 1.0
        bounds = self.bounds if self.stretch is None else self.bounds * gain_of(self.stretch.detach())
        return min(float(bounds[1] - bounds[0]) / (high - low), 1.0)

    def reset(self) -> None:
        self.set((-1.0, 1.0) if self.per_row or self.has_blocks else (math.inf, -math.inf))

    def set_kind(self, ranges: str | None) -> None:
        """Starts anew if these ranges, which are those of a `QuantConfig`, give the bounds another meaning."""
        if (self.per_row, self.has_blocks) != (ranges == "token", ranges == "block"):
            self.per_row = ranges == "token"
            self.has_blocks = ranges == "block"
            self.reset()

    def learn_knots(self, count: int) -> None:
        """Gives it `knots` for this many levels, or none. Those that it has for as many stay."""
        if count and (self.knots is None or len(self.knots) != count):
            self._parameters["knots"] = nn.Parameter(self.bounds.new_zeros(count))
        elif not count:
            self._parameters.pop("knots", None)

    @property
    def knots(self) -> nn.Parameter | None:
        """The parameter that moves the thresholds between the activation's levels, if those are learned."""
        return self._parameters.get("knots")

    def train(self, mode: bool = True) -> Any:
        if not mode:
            self.is_set()  # a compiled forward could not find out
        return super().train(mode)

    def still(self, x: Tensor) -> Range:
        """Returns the range as it is."""
        if not self.is_set():
            raise ValueError(
                "the activation range is unknown: call amnn.calibrate(model, batches), "
                "or run a batch in training mode, before evaluating"
            )
        return Range(x, self._buffers["bounds"], self._parameters["stretch"])

    def range_of(self, values: Tensor, settings: Settings, quant: QuantConfig, is_sharded: bool = False) -> Range:
        """Returns the range, which in training moves first.

        Under FSDP, which `is_sharded` says, all ranks move together.
        """
        state: Any = self._buffers  # several times as fast as attributes
        bounds = state["bounds"]
        shrink = state["shrink"]
        stretch = self._parameters["stretch"]
        if not self.training or self.has_blocks or (stretch is not None and self.is_set()):
            return Range(values, bounds, stretch) if self._known_set else self.still(values)
        holds_zero = settings.padding.adds_zeros
        momentum = quant.momentum if stretch is None else 0.0
        if not torch.compiler.is_compiling() and is_in_backward() and self._recent and values.numel():
            return Range(values, self._recall(values.detach(), holds_zero), stretch)
        if is_plain(values) and values.numel() and parallel_group(is_sharded) is None:
            seen = bounds.new_empty(4)
            self._recent.append(seen)
            return Range(values, bounds, stretch, Motion(shrink, momentum, holds_zero, seen))
        seen = track_range(values.detach(), bounds, shrink, momentum, holds_zero, is_sharded)
        if holds_data(seen):
            self._recent.append(seen)
        return Range(values, seen, stretch)

    def _recall(self, x: Tensor, holds_zero: bool) -> Tensor:
        """Returns the first run's bounds to activation checkpointing, which repeats a forward during the backward pass.

        That run is the latest one whose input had the same extremes.
        """
        calls = torch.stack([call.to(x.device) for call in reversed(self._recent)])
        distance = (calls[:, 2:] - extremes(x, holds_zero)).abs().sum(1).nan_to_num(math.inf)
        return calls.index_select(0, distance.argmin(0, keepdim=True))[0]

    def graph_key(self) -> tuple[Any, ...]:
        """Returns what a CUDA graph of this module depends on, besides its tensors."""
        return (self._known_set or (self.training and self.stretch is None),)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._known_set = False
        self.is_set()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recent": deque(maxlen=_REMEMBERED_CALLS), "_compiled_call_impl": None}

    def extra_repr(self) -> str:
        return "{:.4g}, {:.4g}".format(*self.bounds.tolist()) if self.is_set() else "not calibrated"
