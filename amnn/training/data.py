"""Batches of uint8 images. An epoch's order and augmentation follow from its seed alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .signals import leave_to_parent

Batch = tuple[Tensor, Tensor]

_AUGMENTED_AT_ONCE = 32  # batches


class Split(Protocol):
    def __len__(self) -> int: ...

    def batches(self, order: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        """Images (NCHW) and labels on the device, for each tensor of positions. With a seed they are augmented."""


class ResidentSplit:
    """NHWC images that live, and are augmented, on the device."""

    def __init__(self, images: Tensor, labels: Tensor, shift: int = 0, flip: bool = False) -> None:
        self.images, self.labels, self.shift, self.flip = images, labels, shift, flip

    def __len__(self) -> int:
        return len(self.labels)

    def _augmented(self, positions: Tensor, moves: Tensor, flips: Tensor) -> Tensor:
        height, width = self.images.shape[1:3]
        padded = torch.nn.functional.pad(self.images[positions], (0, 0, *[self.shift] * 4))
        rows, columns, images = (torch.arange(n, device=padded.device) for n in (height, width, len(padded)))
        rows, columns = moves[:, :1] + rows, moves[:, 1:] + torch.where(flips[:, None], columns.flip(0), columns)
        return padded[images[:, None, None], rows[:, :, None], columns[:, None]]

    def batches(self, order: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        device, augment = self.images.device, seed is not None and (self.shift or self.flip)
        if augment:
            generator = torch.Generator().manual_seed(seed or 0)
            moves = torch.randint(2 * self.shift + 1, (len(self), 2), generator=generator).to(device)
            flips = (torch.rand(len(self), generator=generator) < 0.5 * self.flip).to(device)
        sizes = [len(positions) for positions in order]
        on_device = torch.cat(list(order)).to(device).split(sizes) if order else ()
        for first in range(0, len(order), _AUGMENTED_AT_ONCE):
            part = slice(first, first + _AUGMENTED_AT_ONCE)
            at = torch.cat(on_device[part])
            images = self._augmented(at, moves[at], flips[at]) if augment else self.images[at]
            yield from zip(
                images.permute(0, 3, 1, 2).split(sizes[part]), self.labels[at].split(sizes[part]), strict=True
            )


class FileSplit(Dataset[tuple[Tensor, int]]):
    """Images that worker processes read and transform."""

    def __init__(
        self, files: Any, members: list[int], plain: Any, augment: Any, workers: int, device: torch.device
    ) -> None:
        self.files, self.members, self.plain, self.augment = files, members, plain, augment
        self.workers, self.device = workers, device

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, key: tuple[int, int | None]) -> tuple[Tensor, int]:
        position, seed = key
        image, label = self.files[self.members[position]]
        if seed is None:
            return self.plain(image), label
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((seed, position)))
            return self.augment(image), label

    def batches(self, order: Sequence[Tensor], seed: int | None = None) -> Iterator[Batch]:
        keys: Any = [[(position, seed) for position in positions.tolist()] for positions in order]
        options: Any = {"num_workers": self.workers, "pin_memory": self.device.type == "cuda"}
        for images, labels in DataLoader(
            self, batch_sampler=keys, generator=torch.Generator(), worker_init_fn=leave_to_parent, **options
        ):
            yield images.to(self.device, non_blocking=True), labels.to(self.device, non_blocking=True)


@dataclass
class Data:
    """`mean` and `std` are per channel, [C, 1, 1], on the scale of 0 to 255."""

    train: Split
    validation: Split
    test: Split
    classes: int
    mean: Tensor
    std: Tensor

    def normalized(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def example(self) -> Tensor:
        """One validation image, as the model takes it."""
        return self.normalized(next(self.validation.batches([torch.arange(1)]))[0])


def in_order(split: Split, batch_size: int) -> Sequence[Tensor]:
    return torch.arange(len(split)).split(batch_size)


def shuffled(split: Split, batch_size: int, seed: int) -> Sequence[Tensor]:
    """Whole batches only, so that every step has the same shapes."""
    positions = torch.randperm(len(split), generator=torch.Generator().manual_seed(seed))
    return positions.split(batch_size)[: max(len(split) // batch_size, 1)]
