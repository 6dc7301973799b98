"""This module serves batches of inputs and labels. An epoch's order and augmentation follow from its seed alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from amnn.training.signals import leave_to_parent

Batch = tuple[Tensor, Tensor]

_AUGMENTED_AT_ONCE = 32  # batches


class Split(Protocol):
    def __len__(self) -> int: ...

    def batches(self, order: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        """Inputs (images as NCHW) and labels on the device, for each tensor of positions. A seed augments them."""


class ResidentSplit:
    """Inputs that live on the device. Those with four axes are NHWC images, and are augmented there."""

    def __init__(self, inputs: Tensor, labels: Tensor, shift: int = 0, flip: bool = False) -> None:
        self.labels = labels
        self.shift = shift
        self.flip = flip
        self._dtype = inputs.dtype
        self.inputs = inputs.view(torch.int16) if inputs.dtype == torch.uint16 else inputs  # which torch can index

    def __len__(self) -> int:
        return len(self.labels)

    def _augmented(self, positions: Tensor, moves: Tensor, flips: Tensor) -> Tensor:
        height, width = self.inputs.shape[1:3]
        padded = torch.nn.functional.pad(self.inputs[positions], (0, 0, *[self.shift] * 4))
        rows, columns, images = (torch.arange(n, device=padded.device) for n in (height, width, len(padded)))
        rows = moves[:, :1] + rows
        columns = moves[:, 1:] + torch.where(flips[:, None], columns.flip(0), columns)
        return padded[images[:, None, None], rows[:, :, None], columns[:, None]]

    def batches(self, order: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        device = self.inputs.device
        augment = seed is not None and self.inputs.dim() == 4 and (self.shift or self.flip)
        if augment:
            generator = torch.Generator().manual_seed(seed or 0)
            moves = torch.randint(2 * self.shift + 1, (len(self), 2), generator=generator).to(device)
            flip_chance = 0.5 if self.flip else 0.0
            flips = (torch.rand(len(self), generator=generator) < flip_chance).to(device)
        sizes = [len(positions) for positions in order]
        on_device = torch.cat(list(order)).to(device).split(sizes) if order else ()
        for first in range(0, len(order), _AUGMENTED_AT_ONCE):
            part = slice(first, first + _AUGMENTED_AT_ONCE)
            at = torch.cat(on_device[part])
            inputs = (self._augmented(at, moves[at], flips[at]) if augment else self.inputs[at]).view(self._dtype)
            inputs = inputs.permute(0, 3, 1, 2) if inputs.dim() == 4 else inputs
            yield from zip(inputs.split(sizes[part]), self.labels[at].split(sizes[part]), strict=True)


def _stacked(samples: list[tuple[Tensor, int]]) -> Batch:
    inputs, labels = zip(*samples, strict=True)
    shapes = {tuple(x.shape) for x in inputs}
    if len(shapes) > 1:
        raise ValueError(f"the inputs of a batch must have one shape, not {sorted(shapes)[:3]}")
    return torch.stack(inputs), torch.tensor(labels)


class LoadedSplit(Dataset[tuple[Tensor, int]]):
    """Some `members` of a data set, which worker processes read and transform."""

    labels: range | None = None  # those that the data set may hold, where that is not certain

    def __init__(
        self, source: Any, members: list[int], plain: Any, augment: Any, workers: int, device: torch.device
    ) -> None:
        self.source = source
        self.members = members
        self.plain = plain
        self.augment = augment
        self.workers = workers
        self.device = device

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, key: tuple[int, int | None]) -> tuple[Tensor, int]:
        position, seed = key
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((seed or 0, position)))
            x, label = self.source[self.members[position]][:2]
            x = (self.plain if seed is None else self.augment)(x)
        if self.labels is None:
            return x, int(label)
        if int(label) not in self.labels:
            raise ValueError(
                f"the data has the label {int(label)}, but data.classes allows {self.labels[0]} to {self.labels[-1]}; "
                "if the labels count from 1, pass data.first_label=1"
            )
        return x, int(label) - self.labels.start

    def batches(self, order: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        keys: Any = [[(position, seed) for position in positions.tolist()] for positions in order]
        options: Any = {"num_workers": self.workers, "pin_memory": self.device.type == "cuda", "collate_fn": _stacked}
        for inputs, labels in DataLoader(
            self, batch_sampler=keys, generator=torch.Generator(), worker_init_fn=leave_to_parent, **options
        ):
            yield inputs.to(self.device, non_blocking=True), labels.to(self.device, non_blocking=True)


@dataclass
class Data:
    """A run's data. `mean` and `std` are per channel, such as [C, 1, 1], on the inputs' own scale.

    The `fingerprint` changes when the data does. `layout` is the one in which the model gets images.
    """

    train: Split
    validation: Split
    test: Split
    classes: int
    mean: Tensor
    std: Tensor
    fingerprint: str = ""
    layout: torch.memory_format = torch.channels_last

    def normalized(self, inputs: Tensor) -> Tensor:
        if inputs.dtype in (torch.int32, torch.int64):  # the numbers of tokens
            return inputs
        inputs = ((inputs if inputs.dtype == torch.uint8 else inputs.float()) - self.mean) / self.std
        if inputs.dim() == 4 and self.layout == torch.channels_last:
            return inputs.contiguous(memory_format=self.layout)
        return inputs.clone(memory_format=torch.contiguous_format)  # `contiguous` leaves one channel's strides

    def example(self, count: int = 1) -> Tensor:
        """Returns validation inputs, as the model takes them."""
        return self.normalized(next(self.validation.batches([torch.arange(count) % len(self.validation)]))[0])


def in_order(split: Split, batch_size: int) -> Sequence[Tensor]:
    return torch.arange(len(split)).split(batch_size)


def shuffled(split: Split, batch_size: int, seed: int) -> Sequence[Tensor]:
    """Returns the positions of each batch. All are whole, so that every step has the same shapes."""
    positions = torch.randperm(len(split), generator=torch.Generator().manual_seed(seed))
    return positions.split(batch_size)[: max(len(split) // batch_size, 1)]
