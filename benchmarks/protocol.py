"""This benchmark retrains a float ResNet-20 for several multipliers and seeds, with `amnn.retrain`.

The settings are those of `experiment=resnet20_narrow`: the stem and the classifier stay on exact 8-bit.
"""

import argparse
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import amnn
from amnn.hardware.cost.models import estimator_for
from amnn.hardware.search.rivals import named
from amnn.methods.comparison import mean_of
from amnn.methods.unit_costs import UnitCosts
from amnn.multipliers.families import with_room_to_learn
from amnn.training.data.splits import Data, shuffled
from amnn.training.datasets import from_npz
from amnn.training.folders.checkpoints import load_weights
from amnn.training.loop import accuracy, mean_divergence
from amnn.training.models import resnet20

_BATCH = 128
_SCORED_BATCH = 1000
_RATE = 2e-3
_ENDS = "conv1", "linear"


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


def multiplier_named(name: str, table_bits: int = 8) -> Any:
    """Returns a file's multiplier, a hand-made one such as shifter_5x4, or one such as learned:2x2 or levels:3x2."""
    kind, _, bits = name.partition(":")
    if kind == "levels":  # they start evenly spaced, with activations from 0 up and weights without a zero
        x_count, w_count = (1 << int(width) for width in bits.split("x"))
        starts = range(x_count), range(1 - w_count, w_count, 2)
        return amnn.multipliers.exact(numbers=[amnn.Levels(start, learned=True) for start in starts])
    if kind not in ("exact", "inverting", "learned"):
        return amnn.Multiplier.load(name) if Path(name).suffix else named(name).multiplier()
    widths: Any = tuple(map(int, bits.split("x")))
    fixed = (amnn.multipliers.inverting if kind == "inverting" else amnn.multipliers.exact)(widths)
    return amnn.LearnedMultiplier(with_room_to_learn(fixed, table_bits)) if kind == "learned" else fixed


class Protocol:
    """The data and the float model that all runs share."""

    def __init__(self, data_path: str, weights: Path) -> None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.data = from_npz(data_path, device=device, validation=0.02, shift=4, flip=True)
        float_model: Any = resnet20(3, self.data.classes)
        load_weights(float_model, weights)
        self.float_model = float_model.to(device, memory_format=self.data.layout).eval()

    def retrained(self, multiplier: Any, batches: Epochs, **options: Any) -> nn.Module:
        """Returns a copy of the float model that is retrained for the multiplier, with the options of `retrain`."""
        ends = dict.fromkeys(_ENDS, amnn.multipliers.exact(8))
        model = amnn.convert(copy.deepcopy(self.float_model), multiplier, overrides=ends)
        amnn.retrain(model, batches, lr=_RATE, **options)
        return model

    def scores(self, model: nn.Module) -> dict[str, float]:
        """Returns the model's accuracy and its divergences."""
        data = self.data
        return {
            "accuracy": accuracy(model, data, data.test, _SCORED_BATCH),
            "divergence": mean_divergence(model, self.float_model, data, data.test, _SCORED_BATCH),
            "on validation": mean_divergence(model, self.float_model, data, data.validation, _SCORED_BATCH),
        }

    def costs(self, model: nn.Module) -> dict[str, float]:
        """Returns the unit's mean energy and area in the inner layers, on one batch of training images."""
        images, _ = next(iter(Epochs(self.data, 0, steps=1)))
        layers = [layer for name, layer in amnn.report(model, images).layers.items() if name not in _ENDS]
        estimator = estimator_for()
        return {"fJ": UnitCosts("energy", estimator).mean(layers), "µm²": UnitCosts("area", estimator).mean(layers)}


def summary(runs: list[dict[str, float]]) -> str:
    """Returns each figure's mean over the runs, with its interval of 95%."""
    means = {key: mean_of([run[key] for run in runs]) for key in runs[0]}
    return ", ".join(f"{key} {mean.mean:.4g} ± {mean.margin or 0:.2g}" for key, mean in means.items())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.protocol", description=__doc__)
    parser.add_argument("data", help="CIFAR-10 or CIFAR-100 as an .npz")
    parser.add_argument("weights", type=Path, help="of the float ResNet-20")
    parser.add_argument("multipliers", nargs="+", help="files, or names such as shifter_5x4, learned:2x2, levels:3x2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--table-bits", type=int, default=8, help="the least output bits of a learned table")
    parser.add_argument("--table-lr", type=float)
    parser.add_argument("--costs", action="store_true", help="also freeze each model, and score and cost the result")
    options = parser.parse_args()
    protocol = Protocol(options.data, options.weights)
    for name in options.multipliers:
        runs = []
        frozen_runs = []
        for seed in range(options.seeds):
            multiplier = multiplier_named(name, options.table_bits)
            batches = Epochs(protocol.data, seed)
            model = protocol.retrained(multiplier, batches, epochs=options.epochs, table_lr=options.table_lr)
            runs.append(protocol.scores(model))
            if options.costs:
                amnn.freeze(model)
                print(model.get_submodule("layer1.0.conv1.multiplier").extra_repr(), flush=True)
                scores = runs[-1] if multiplier.is_fixed else protocol.scores(model)
                frozen_runs.append(scores | protocol.costs(model))
        by_seed = [round(run["accuracy"], 2) for run in runs]
        print(f"{name}: {summary(runs)}, accuracy by seed {by_seed}", flush=True)
        if frozen_runs:
            print(f"{name}, frozen: {summary(frozen_runs)}", flush=True)


if __name__ == "__main__":
    main()
