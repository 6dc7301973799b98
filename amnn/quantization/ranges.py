"""The range of a layer's activations: calibrated, moving in training, still in eval."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..ops import registry
from .state import FixedDtypeModule

_REMEMBERED_CALLS = 64


class ActivationRange(FixedDtypeModule):
    """Holds `bounds` (low, high), which are (inf, -inf) until the first calibration or training batch.

    In training the bounds follow each batch's extremes times `shrink`. Calibration sets `shrink` to the share of the
    extremes that it kept, so a range that was chosen to clip outliers goes on clipping them.
    """

    bounds: Tensor
    shrink: Tensor

    def __init__(self, device: torch.device | str | None = None) -> None:
        super().__init__()
        self.register_buffer("bounds", torch.tensor([math.inf, -math.inf], dtype=torch.float32, device=device))
        self.register_buffer("shrink", torch.ones(2, dtype=torch.float32, device=device))
        self.observer: Callable[[Tensor, int], None] | None = None  # set while calibrating
        self._known_set = False
        self._recent: deque[Tensor] = deque(maxlen=_REMEMBERED_CALLS)

    def is_set(self) -> bool:
        """Asks the device only until the answer is yes, and never while compiling."""
        if not self._known_set and not torch.compiler.is_compiling() and not self.bounds.is_meta:
            self._known_set = bool(self.bounds[0] <= self.bounds[1])
        return self._known_set

    def set(self, bounds: tuple[float, float], shrink: tuple[float, float] = (1.0, 1.0)) -> None:
        self.bounds.copy_(torch.tensor(bounds))
        self.shrink.copy_(torch.tensor(shrink))
        self._known_set = bounds[0] <= bounds[1]

    def reset(self) -> None:
        self.set((math.inf, -math.inf))

    def train(self, mode: bool = True) -> Any:
        if not mode:
            self.is_set()  # a compiled forward could not find out
        return super().train(mode)

    def current(
        self, x: Tensor, momentum: float, holds_zero: bool, track: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """A tensor that starts with the bounds for `x`. `holds_zero` says that zeros will be added as padding.

        `track` stands in for the operator `track_range`.
        """
        if not self.training:
            if not self.is_set():
                raise ValueError(
                    "the activation range is unknown: call amnn.calibrate(model, batches), "
                    "or run a batch in training mode, before evaluating"
                )
            return self.bounds
        if torch.compiler.is_compiling() and x.numel():
            return registry.track_range(x.detach(), self.bounds, self.shrink, momentum, holds_zero)
        if (parallel := DistributedDataParallel._active_ddp_module) is not None:
            self._recent.append(self._track_together(x.detach(), momentum, holds_zero, parallel.process_group))
            return self._recent[-1]
        if x.numel() == 0:
            return self.bounds
        if torch._C._current_graph_task_id() != -1 and self._recent:
            return self._recall(x.detach(), holds_zero)
        arguments = self.bounds, self.shrink, momentum, holds_zero
        self._recent.append(track(x, *arguments) if track else registry.track_range(x.detach(), *arguments))
        return self._recent[-1]

    def _extremes(self, x: Tensor, holds_zero: bool) -> Tensor:
        return registry.track_range(x, self.bounds.clone(), self.shrink, 0.0, holds_zero)[2:]

    def _track_together(self, x: Tensor, momentum: float, holds_zero: bool, group: Any) -> Tensor:
        """Inside DistributedDataParallel, all ranks follow the extremes of all their batches, so their ranges agree."""
        own = self._extremes(x, holds_zero) if x.numel() else self.bounds.new_tensor([math.inf, -math.inf])
        joint = torch.stack([-own[0], own[1]]).nan_to_num(math.inf, math.inf, -math.inf)
        torch.distributed.all_reduce(joint, torch.distributed.ReduceOp.MAX, group)
        joint[0].neg_()
        return torch.cat(
            [registry.track_range(joint.view(1, 1, 1, 2), self.bounds, self.shrink, momentum, False)[:2], own]
        )

    def _recall(self, x: Tensor, holds_zero: bool) -> Tensor:
        """A forward during backward is activation checkpointing's repeat: it gets the bounds of the first run.

        That run is the latest one whose input had the same extremes.
        """
        extremes = self._extremes(x, holds_zero)
        calls = torch.stack([call.to(x.device) for call in reversed(self._recent)])
        distance = (calls[:, 2:] - extremes).abs().sum(1).nan_to_num(math.inf)
        return calls.index_select(0, distance.argmin(0, keepdim=True))[0]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._known_set = False
        self.is_set()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recent": deque(maxlen=_REMEMBERED_CALLS), "_compiled_call_impl": None}

    def extra_repr(self) -> str:
        return "{:.4g}, {:.4g}".format(*self.bounds.tolist()) if self.is_set() else "not calibrated"
