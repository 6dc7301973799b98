"""This module holds the `_target_`s of configs/data."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import IterableDataset
from torchvision import transforms

from amnn.storage.files import fingerprint, read_arrays
from amnn.training.data.images import ClassFolders, as_colour_tensor
from amnn.training.data.splits import Data, LoadedSplit, ResidentSplit

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_MAX_CLASSES = 1 << 20
_MAX_COLOURS = 4
_FINGERPRINTED = 32  # samples of each part of a Dataset; their inputs may be random, so only shapes and labels count
_WHITE = {"uint8": 255, "uint16": 65535}

Channels = Sequence[float] | float | None


def _held_out(count: int, share: float) -> tuple[Tensor, Tensor]:
    """Positions for training and for validation; the same in every run."""
    held = max(1, round(count * share))
    if not 0 < share < 1 or held >= count:
        raise ValueError(f"validation={share} must be a share of the {count} training inputs that leaves some of them")
    positions = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return positions[held:], positions[:held]


def _statistics(
    mean: Channels, std: Channels, usual: Sequence[Any], white: float, axes: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns the given mean and deviation, or else the usual ones, as shares of `white`.

    `axes` follow the channels.
    """
    values = [
        torch.as_tensor(u if given is None else given).flatten() for given, u in zip((mean, std), usual, strict=True)
    ]
    channels = len(usual[0])
    if any(len(value) not in (1, channels) for value in values) or values[1].min() <= 0:
        raise ValueError(f"mean and std take one value, or one for each of {channels} channels; std must be positive")
    centre, spread = ((white * value).float().expand(channels).reshape(-1, *[1] * axes).to(device) for value in values)
    return centre, spread


def _usual_statistics(x: np.ndarray) -> Sequence[Any]:
    """Returns ImageNet's statistics for 8-bit colour, and the data's own for other whole-number images.

    Others get none.
    """
    if x.ndim != 4 or x.dtype.name not in _WHITE:
        channels = x.shape[3 if x.ndim == 4 else 1]
        return np.zeros(channels), np.ones(channels)
    if x.shape[3] == 3 and x.dtype == np.uint8:
        return _IMAGENET_MEAN, _IMAGENET_STD
    sample = x[:2000]
    white = _WHITE[x.dtype.name]
    mean = sample.mean((0, 1, 2), dtype=np.float64)
    squares = np.einsum("nhwc,nhwc->c", sample, sample, dtype=np.float64) / sample[..., 0].size
    return mean / white, np.sqrt((squares - mean**2).clip(min=1)) / white


def _inputs(x: np.ndarray, name: str, images: bool | None) -> np.ndarray:
    """Images become NHWC. `images` says whether three axes are grey images; by default unsigned ones are."""
    if x.dtype.kind not in "iuf" or x.ndim < 2 or not x.size:
        raise ValueError(f"{name} must hold an array of numbers for each input, not {x.dtype} of shape {x.shape}")
    if not np.isfinite([x.min(), x.max()]).all():
        raise ValueError(f"{name} holds NaN or infinite values")
    if x.ndim == 3 and (x.dtype.name in _WHITE if images is None else images):
        x = x[..., None]
    elif x.ndim == 4 and x.shape[3] > _MAX_COLOURS:
        if x.shape[1] > min(x.shape[2:]):
            raise ValueError(f"{name} of shape {x.shape} is neither NCHW, nor NHWC with up to {_MAX_COLOURS} channels")
        x = x.transpose(0, 2, 3, 1)
    kept = x.dtype.itemsize <= 4 or x.dtype.kind == "i"
    is_pixels = x.ndim == 4 and x.dtype.kind == "i" and x.dtype.itemsize >= 4
    if is_pixels or (x.dtype.kind == "u" and x.dtype.name not in _WHITE):
        raise ValueError(
            f"{name} is {x.dtype}, which leaves the value of white open; save it as uint8, uint16 or float"
        )
    return x.astype(x.dtype.newbyteorder("=") if kept else np.float32, copy=False)


def _labels(y: np.ndarray, name: str, count: int, first: int) -> np.ndarray:
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        return y.argmax(1)
    y = y.reshape(-1)
    if y.dtype.kind not in "biuf" or len(y) != count or not ((y >= first) & (y < _MAX_CLASSES) & (y % 1 == 0)).all():
        raise ValueError(f"{name} must hold one class number from {first} up for each of the {count} inputs")
    return y.astype(np.int64) - first


def _class_count(labels: np.ndarray, first_label: int | None) -> int:
    """Returns the number of classes, from labels that have had `first_label` taken off."""
    if labels.min() == 1 and first_label is None:
        raise ValueError(
            "the labels start at 1. If they count from 1, pass data.first_label=1; "
            "if they count from 0 and no input has that class, pass data.first_label=0"
        )
    if labels.min() > 0 and first_label is None:
        warnings.warn(f"the labels start at {labels.min()}, so the classes below stay empty", stacklevel=2)
    return int(labels.max()) + 1


def _resident(
    arrays: dict[str, np.ndarray],
    device: torch.device,
    validation: float,
    shift: int,
    flip: bool,
    mean: Channels = None,
    std: Channels = None,
    images: bool | None = None,
    first_label: int | None = None,
) -> Data:
    if not {"x_train", "y_train", "x_test", "y_test"} <= arrays.keys():
        raise ValueError(f"expected the arrays x_train, y_train, x_test and y_test, found {list(arrays)}")
    x, x_test = (_inputs(arrays.pop(name), name, images) for name in ("x_train", "x_test"))
    y, y_test = (_labels(arrays[n], n, len(xs), first_label or 0) for n, xs in (("y_train", x), ("y_test", x_test)))
    usual = _usual_statistics(x)
    channels = 3 if x.ndim == 4 else 1
    if x.ndim != x_test.ndim or x.shape[channels] != x_test.shape[channels] or x.dtype != x_test.dtype:
        raise ValueError(
            f"x_train is {x.dtype} {x.shape} and x_test {x_test.dtype} {x_test.shape}: other types or channels"
        )
    if shift < 0:
        raise ValueError(f"shift must not be negative, but is {shift}")

    def split(inputs: np.ndarray, labels: np.ndarray, *augmentation: Any) -> ResidentSplit:
        return ResidentSplit(torch.from_numpy(inputs).to(device), torch.from_numpy(labels).to(device), *augmentation)

    kept, held = (positions.numpy() for positions in _held_out(len(y), validation))
    digest = fingerprint(x, y, x_test, y_test)
    white = _WHITE.get(x.dtype.name, 1) if x.ndim == 4 else 1
    return Data(
        split(x[kept], y[kept], shift, flip),
        split(x[held], y[held]),
        split(np.ascontiguousarray(x_test), y_test),
        _class_count(np.concatenate([y, y_test]), first_label),
        *_statistics(mean, std, usual, white, x.ndim - 2, device),
        digest,
    )


def from_npz(path: str, **options: Any) -> Data:
    try:
        return _resident(read_arrays(Path(path)), **options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def fashion_sample(**options: Any) -> Data:
    return from_npz(str(Path(__file__).parent / "data" / "sample" / "fashion_mnist.npz"), **options)


def from_torchvision(name: str, root: str, download: bool, **options: Any) -> Data:
    arrays: dict[str, np.ndarray] = {}
    for part in ("train", "test"):
        try:
            source = getattr(torchvision.datasets, name)(root, train=part == "train", download=download)
        except (AttributeError, RuntimeError, OSError) as error:
            raise ValueError(f"cannot get {name} into the folder {root!r}: {error}") from error
        arrays |= {f"x_{part}": np.asarray(source.data), f"y_{part}": np.asarray(source.targets)}
    return _resident(arrays, **options)


def _loaded(train: Any, test: Any, validation: float, *reading: Any) -> tuple[LoadedSplit, LoadedSplit, LoadedSplit]:
    kept, held = _held_out(len(train), validation)
    return (
        LoadedSplit(train, kept.tolist(), *reading),
        LoadedSplit(train, held.tolist(), *reading),
        LoadedSplit(test, list(range(len(test))), *reading),
    )


def from_folder(
    path: str, device: torch.device, size: int, validation: float, workers: int, mean: Channels, std: Channels
) -> Data:
    """Reads the images under `path`, which holds train/ and test/ (or val/), each with a folder per class."""
    root = Path(path)
    test_folder = root / "test" if (root / "test").is_dir() else root / "val"
    if not ((root / "train").is_dir() and test_folder.is_dir()):
        raise ValueError(f"{path} must hold the folders train/ and test/ (or val/), each with a folder per class")
    train = ClassFolders(root / "train")
    test = ClassFolders(test_folder)
    if train.classes != test.classes:
        raise ValueError(
            f"train/ and {test_folder.name}/ differ in the classes {sorted({*train.classes} ^ {*test.classes})}"
        )
    plain = transforms.Compose([transforms.Resize(size * 8 // 7), transforms.CenterCrop(size), as_colour_tensor])
    augment = transforms.Compose(
        [transforms.RandomResizedCrop(size, (0.25, 1)), transforms.RandomHorizontalFlip(), as_colour_tensor]
    )
    return Data(
        *_loaded(train, test, validation, plain, augment, workers, device),
        len(train.classes),
        *_statistics(mean, std, (_IMAGENET_MEAN, _IMAGENET_STD), 255, 2, device),
        fingerprint(train.listing(), test.listing()),
    )


def _as_tensor(x: Any) -> Tensor:
    return transforms.ToTensor()(x) if isinstance(x, Image) else torch.as_tensor(x)


def _indexable(source: Any, name: str) -> Any:
    source = list(source) if isinstance(source, IterableDataset) else source
    if not (hasattr(source, "__getitem__") and hasattr(source, "__len__") and len(source)):
        raise ValueError(f"data.{name} must give a torch Dataset that is not empty, not {source!r:.200}")
    try:
        _as_tensor(source[0][0]), int(source[0][1])
    except (TypeError, LookupError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"data.{name} must hold pairs of an input and a class number, not {source[0]!r:.200}"
        ) from error
    return source


def from_datasets(
    train: Any,
    test: Any,
    device: torch.device,
    validation: float,
    workers: int,
    classes: int | None,
    first_label: int | None = None,
) -> Data:
    """Serves the user's own torch Datasets of (input, label). The model gets their inputs as they are."""
    train = _indexable(train, "train")
    test = _indexable(test, "test")
    if classes is None:
        labels = np.array([int(source[i][1]) for source in (train, test) for i in range(len(source))])
        classes = _class_count(_labels(labels, "the data", len(labels), first_label or 0), first_label)
    splits = _loaded(train, test, validation, _as_tensor, _as_tensor, workers, device)
    for split in splits:
        split.labels = range(first_label or 0, (first_label or 0) + classes)
    samples = [split[i, None] for split in splits for i in range(min(len(split), _FINGERPRINTED))]
    channels, *others = samples[0][0].shape or (1,)
    return Data(
        *splits,
        classes,
        *_statistics(None, None, (np.zeros(channels), np.ones(channels)), 1, len(others), device),
        fingerprint(len(train), len(test), [(x.shape, label) for x, label in samples]),
    )
