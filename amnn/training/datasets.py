"""The `_target_`s of configs/data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor
from torchvision import transforms

from ..storage import read_arrays
from .data import Data, FileSplit, ResidentSplit

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MAX_CLASSES = 1 << 20

Channels = Sequence[float] | float | None


def _held_out(count: int, share: float) -> tuple[Tensor, Tensor]:
    """Positions for training and for validation; the same in every run."""
    held = max(1, round(count * share))
    if not 0 < share < 1 or held >= count:
        raise ValueError(f"validation={share} must be a share of the {count} training images that leaves some of them")
    positions = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return positions[held:], positions[:held]


def _statistics(mean: Channels, std: Channels, images: Tensor | None, device: torch.device) -> list[Tensor]:
    """By default ImageNet's for colour images, and otherwise those of the NHWC `images`."""
    usual: Sequence[Any] = _IMAGENET_MEAN, _IMAGENET_STD
    if images is not None and images.shape[3] != 3:
        sample = images[:2000].flatten(0, 2) / 255
        usual = sample.mean(0), sample.std(0).clamp(min=1 / 255)
    values = [
        torch.as_tensor(u if given is None else given).flatten() for given, u in zip((mean, std), usual, strict=True)
    ]
    channels = len(usual[0])
    if any(len(value) not in (1, channels) for value in values) or values[1].min() <= 0:
        raise ValueError(f"mean and std take one value, or one for each of {channels} channels; std must be positive")
    return [(255.0 * value).expand(channels).to(device)[:, None, None] for value in values]


def _checked(arrays: dict[str, np.ndarray], part: str) -> tuple[Tensor, Tensor]:
    if not {f"x_{part}", f"y_{part}"} <= arrays.keys():
        raise ValueError(f"expected the arrays x_train, y_train, x_test and y_test, found {list(arrays)}")
    images, labels = arrays[f"x_{part}"], arrays[f"y_{part}"].reshape(-1)
    images = images[..., None] if images.ndim == 3 else images
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] > 4 or not images.size:
        raise ValueError(f"x_{part} must be uint8 images, NHW or NHWC, not {images.dtype} of shape {images.shape}")
    if labels.dtype.kind not in "iu" or len(labels) != len(images) or labels.min() < 0 or labels.max() >= _MAX_CLASSES:
        raise ValueError(f"y_{part} must hold one class number from 0 up for each of the {len(images)} images")
    return torch.from_numpy(np.ascontiguousarray(images)), torch.from_numpy(labels.astype(np.int64))


def _resident(
    arrays: dict[str, np.ndarray],
    device: torch.device,
    validation: float,
    shift: int,
    flip: bool,
    mean: Channels = None,
    std: Channels = None,
) -> Data:
    (images, labels), test = _checked(arrays, "train"), _checked(arrays, "test")
    if images.shape[3] != test[0].shape[3]:
        raise ValueError(f"x_train has {images.shape[3]} channels, but x_test has {test[0].shape[3]}")
    if shift < 0:
        raise ValueError(f"shift must not be negative, but is {shift}")
    kept, held = _held_out(len(labels), validation)
    return Data(
        ResidentSplit(images[kept].to(device), labels[kept].to(device), shift, flip),
        ResidentSplit(images[held].to(device), labels[held].to(device)),
        ResidentSplit(test[0].to(device), test[1].to(device)),
        int(max(labels.max(), test[1].max())) + 1,
        *_statistics(mean, std, images, device),
    )


def from_npz(path: str, **options: Any) -> Data:
    try:
        return _resident(read_arrays(Path(path)), **options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def fashion_sample(**options: Any) -> Data:
    return from_npz(str(Path(__file__).parent / "sample" / "fashion_mnist.npz"), **options)


def from_torchvision(name: str, root: str, download: bool, **options: Any) -> Data:
    arrays: dict[str, np.ndarray] = {}
    for part in ("train", "test"):
        try:
            source = getattr(torchvision.datasets, name)(root, train=part == "train", download=download)
        except (AttributeError, RuntimeError, OSError) as error:
            raise ValueError(f"cannot get {name} into the folder {root!r}: {error}") from error
        arrays |= {f"x_{part}": np.asarray(source.data), f"y_{part}": np.asarray(source.targets)}
    return _resident(arrays, **options)


def from_folder(
    path: str, device: torch.device, size: int, validation: float, workers: int, mean: Channels, std: Channels
) -> Data:
    """`path` holds train/ and test/ (or val/), each with a folder per class."""
    root = Path(path)
    test_folder = root / "test" if (root / "test").is_dir() else root / "val"
    if not ((root / "train").is_dir() and test_folder.is_dir()):
        raise ValueError(f"{path} must hold the folders train/ and test/ (or val/), each with a folder per class")
    train, test = (torchvision.datasets.ImageFolder(folder) for folder in (root / "train", test_folder))
    if train.classes != test.classes:
        raise ValueError(
            f"train/ and {test_folder.name}/ differ in the classes {sorted({*train.classes} ^ {*test.classes})}"
        )
    plain = transforms.Compose(
        [transforms.Resize(size * 8 // 7), transforms.CenterCrop(size), transforms.PILToTensor()]
    )
    augment = transforms.Compose(
        [transforms.RandomResizedCrop(size, (0.25, 1)), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    )
    kept, held = _held_out(len(train), validation)
    reading = plain, augment, workers, device
    return Data(
        FileSplit(train, kept.tolist(), *reading),
        FileSplit(train, held.tolist(), *reading),
        FileSplit(test, list(range(len(test))), *reading),
        len(train.classes),
        *_statistics(mean, std, None, device),
    )
