"""This module joins the processes of a run under `torchrun`.

Without that there is one, and all of this does nothing.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def are_joined() -> bool:
    return dist.is_initialized()


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    starts = {"WORLD_SIZE", "RANK", "MASTER_ADDR"} <= os.environ.keys() and not dist.is_initialized()
    if starts:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        if starts:
            dist.destroy_process_group()


def gathered(value: Any) -> list[Any]:
    """Returns every rank's value, in rank order."""
    values = [value] * count()
    if are_joined():
        dist.all_gather_object(values, value)
    return values


def summed(value: Tensor) -> Tensor:
    if are_joined():
        dist.all_reduce(value)
    return value


@contextmanager
def failing_together() -> Iterator[None]:
    """Waits for all ranks; an error on one is raised on each."""
    failure = None
    try:
        yield
    except (ValueError, OSError, ImportError) as error:
        failure = error
    for rank_failure in (failure, *gathered(failure)):
        if rank_failure is not None:
            raise rank_failure


def share_of(batches: Sequence[Tensor]) -> list[Tensor]:
    """Returns this rank's part of each batch."""
    return [positions[own() :: count()] for positions in batches]


def parallel(model: nn.Module) -> nn.Module:
    if not are_joined():
        return model
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=hasattr(model, "aux_logits"))


def agree_on_buffers(model: nn.Module) -> None:
    """Gives all ranks the first one's buffers.

    DDP sends the first rank's BatchNorm statistics before each forward pass, but not after the last one.
    """
    for buffer in model.buffers() if are_joined() else ():
        dist.broadcast(buffer, 0)
