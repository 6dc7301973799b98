"""This module moves an activation range apart from a layer's forward pass, alone or together with other processes."""

import math
from typing import Any

import torch
from torch import Tensor

from amnn.kernels import reference
from amnn.kernels.backends import backend_for
from amnn.kernels.native_backend import floats_of
from amnn.kernels.settings import Motion
from amnn.native import structs
from amnn.native.internals import parallel_group
from amnn.native.registry import operator


def motion_record(bounds: Tensor, motion: Motion) -> Any:
    shrink = motion.shrink
    if bounds.dtype is not torch.float32 or shrink.dtype is not torch.float32:
        raise ValueError(f"the activation range must stay float32, but is {bounds.dtype}; do not cast buffers")
    if not bounds.device == shrink.device == motion.seen.device:
        raise ValueError(
            f"the activation range lies partly on the device {bounds.device}, and partly on {shrink.device}"
        )
    addresses = bounds.data_ptr(), shrink.data_ptr(), motion.seen.data_ptr()
    return structs.Motion(*addresses, motion.momentum, motion.holds_zero)


def _move(x: Tensor, bounds: Tensor, shrink: Tensor, momentum: float, holds_zero: bool) -> Tensor:
    if bounds.device != x.device:
        raise ValueError(f"the input is on the device {x.device}, but the activation range is on {bounds.device}")
    backend = backend_for(x.device)
    motion = Motion(shrink, momentum, holds_zero, bounds.new_empty(4))
    if backend is reference:
        reference.track_range(x, bounds, motion)
    else:
        x = backend.dense(x)
        pairs = bounds.new_empty(2 * structs.MAX_PARTS)
        backend.run("track_range", floats_of(x), x.numel(), motion_record(bounds, motion), pairs.data_ptr())
    return motion.seen


def extremes(x: Tensor, holds_zero: bool) -> Tensor:
    """Returns the least and the greatest value. Both are NaN if a value is not finite."""
    if x.numel() == 0:
        return torch.tensor([math.inf, -math.inf], device=x.device)
    bounds, shrink = x.new_ones((2, 2), dtype=torch.float32)
    return _move(x, bounds, shrink, 0.0, holds_zero)[2:]


@operator("(Tensor x, Tensor(a!) bounds, Tensor shrink, float momentum, bool holds_zero, bool is_sharded) -> Tensor")
def track_range(
    real: bool, x: Tensor, bounds: Tensor, shrink: Tensor, momentum: float, holds_zero: bool, is_sharded: bool
) -> Tensor:
    """Moves the range `bounds`. Returns it, followed by the extremes of `x`.

    Inside `DistributedDataParallel` or FSDP, all ranks follow the extremes of all their batches, so their ranges agree.
    """
    if not real:
        return bounds.new_empty(4)
    group = parallel_group(is_sharded)
    if group is None:
        return _move(x, bounds, shrink, momentum, holds_zero) if x.numel() else torch.cat([bounds, extremes(x, False)])
    batch_extremes = extremes(x, holds_zero)
    joint = torch.stack([-batch_extremes[0], batch_extremes[1]]).nan_to_num(math.inf, math.inf, -math.inf)
    torch.distributed.all_reduce(joint, torch.distributed.ReduceOp.MAX, group)
    joint[0].neg_()
    return torch.cat([_move(joint.view(1, 1, 1, 2), bounds, shrink, momentum, False)[:2], batch_extremes])
