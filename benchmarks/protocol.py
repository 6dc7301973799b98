"""This benchmark retrains a float ResNet-20 for several multipliers and seeds, with `amnn.retrain`.

The settings are those of `experiment=resnet20_narrow`: the stem and the classifier stay on exact 8-bit.
"""

import argparse
import copy
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import amnn
from amnn.multipliers.families import with_room_to_learn
from amnn.training.data.splits import Data, shuffled
from amnn.training.datasets import from_npz
from amnn.training.folders.checkpoints import load_weights
from amnn.training.loop import accuracy, mean_divergence
from amnn.training.models import resnet20

_BATCH = 128
_RATE = 2e-3


class Epochs:
    """A source of training batches that are shuffled and augmented anew each time that they are read.

    With `steps`, an epoch ends after that many.
    """

    def __init__(self, data: Data, seed: int, steps: int | None = None) -> None:
        self._data = data
        self._steps = steps
        self._seed = seed
        self._readings = 0

    def __len__(self) -> int:
        return len(shuffled(self._data.train, _BATCH, 0)[: self._steps])

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        self._readings += 1
        seed = hash((self._seed, self._readings))
        order = shuffled(self._data.train, _BATCH, seed)[: self._steps]
        for images, labels in self._data.train.batches(order, seed + 1):
            yield self._data.normalized(images), labels


def _multiplier(name: str, table_bits: int = 8) -> Any:
    kind, _, bits = name.partition(":")
    if kind == "levels":  # they start evenly spaced, with activations from 0 up and weights without a zero
        x_count, w_count = (1 << int(width) for width in bits.split("x"))
        starts = range(x_count), range(1 - w_count, w_count, 2)
        return amnn.multipliers.exact(numbers=[amnn.Levels(start, learned=True) for start in starts])
    if kind not in ("exact", "inverting", "learned"):
        return amnn.Multiplier.load(name)
    widths: Any = tuple(map(int, bits.split("x")))
    fixed = (amnn.multipliers.inverting if kind == "inverting" else amnn.multipliers.exact)(widths)
    return amnn.LearnedMultiplier(with_room_to_learn(fixed, table_bits)) if kind == "learned" else fixed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.protocol", description=__doc__)
    parser.add_argument("data", help="CIFAR-10 as an .npz")
    parser.add_argument("weights", type=Path, help="of the float ResNet-20")
    parser.add_argument("multipliers", nargs="+", help="files, or names such as exact:3x3, learned:2x2, levels:3x2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--table-bits", type=int, default=8, help="the least output bits of a learned table")
    parser.add_argument("--table-lr", type=float)
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    data = from_npz(options.data, device=device, validation=0.02, shift=4, flip=True)
    float_model: Any = resnet20(3, data.classes)
    load_weights(float_model, options.weights)
    float_model = float_model.to(device, memory_format=data.layout).eval()
    ends = dict.fromkeys(["conv1", "linear"], amnn.multipliers.exact(8))

    for name in options.multipliers:
        scores = []
        divergences = []
        for seed in range(options.seeds):
            model = amnn.convert(copy.deepcopy(float_model), _multiplier(name, options.table_bits), overrides=ends)
            batches = Epochs(data, seed)
            amnn.retrain(model, batches, epochs=options.epochs, lr=_RATE, table_lr=options.table_lr)
            scores.append(round(accuracy(model, data, data.test, 500), 2))
            divergences.append(mean_divergence(model, float_model, data, data.validation, 250))
            if name.startswith("levels"):
                print(model.get_submodule("layer1.0.conv1.multiplier").extra_repr(), flush=True)
        mean_score = statistics.mean(scores)
        print(f"{name}: {mean_score:.2f}% from {scores}, divergence {statistics.mean(divergences):.4f}", flush=True)


if __name__ == "__main__":
    main()
