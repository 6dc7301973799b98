"""This benchmark distils a pretrained ImageNet model for several multipliers, and gives its accuracy and energy.

A name such as inverting_5x4/inverting_7x6 gives the first and the last layer the second multiplier, and otherwise they
stay on exact 8-bit. Among the candidates within the budget, the one with the least divergence on held-out training
images is chosen, so the test images decide nothing. It needs timm.
"""

import argparse
import copy
import glob
from collections.abc import Iterator
from typing import NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import amnn
from amnn.hardware.cost.models import estimator_for
from amnn.hardware.search.rivals import named
from amnn.methods.unit_costs import UnitCosts
from amnn.nn.approximate import approximate_layers
from amnn.training.data.splits import Data, shuffled
from amnn.training.datasets import from_npz
from amnn.training.loop import accuracy, mean_divergence

_IMAGENET_MEAN = [0.485, 0.456, 0.406]
_IMAGENET_STD = [0.229, 0.224, 0.225]
_SMALLEST_CROP = 0.5  # of an image's side
_COSTED_IMAGES = 8


class _Crops:
    """A source of batches of random crops, half of which are mirrored."""

    def __init__(self, data: Data, steps: int, batch_size: int) -> None:
        self._data = data
        self._steps = steps
        self._batch_size = batch_size

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Tensor]:
        for step in range(self._steps):
            order = shuffled(self._data.train, self._batch_size, step)[:1]
            images, _ = next(iter(self._data.train.batches(order)))
            yield self._cropped(self._data.normalized(images))

    @staticmethod
    def _cropped(images: Tensor) -> Tensor:
        sides = torch.empty(len(images), 2, device=images.device).uniform_(_SMALLEST_CROP, 1)
        centres = (1 - sides) * torch.empty_like(sides).uniform_(-1, 1)
        sides[::2, 0] *= -1
        grid = F.affine_grid(
            torch.cat([sides.diag_embed(), centres[..., None]], 2), [*images.shape], align_corners=False
        )
        return F.grid_sample(images, grid, align_corners=False).contiguous(memory_format=torch.channels_last)


class _Energies(NamedTuple):
    """The unit's mean energy for one product, in fJ."""

    inner: float  # of the layers that have the multiplier
    network: float  # of all layers, the first and the last included


def _energies(model: nn.Module, images: Tensor) -> _Energies:
    layers = list(amnn.report(model, images).layers.values())
    costs = UnitCosts("energy", estimator_for())
    return _Energies(costs.mean(layers[1:-1]), costs.mean(layers))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distilled", description=__doc__)
    parser.add_argument("model", help="its name in timm")
    parser.add_argument("data", help="an .npz whose training images are not among ImageNet's validation images")
    parser.add_argument("multipliers", nargs="+", help="names such as inverting_6x4 or truncated_8x8-6")
    parser.add_argument(
        "--budget", type=float, default=1.0, help="a share of exact 8x8's energy, for the whole network"
    )
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def main() -> None:
    options = _options()
    torch.set_float32_matmul_precision("high")
    device = torch.device(options.device)
    data = from_npz(
        options.data, device=device, validation=0.1, shift=0, flip=False, mean=_IMAGENET_MEAN, std=_IMAGENET_STD
    )
    float_model = timm.create_model(options.model, pretrained=True).to(device, memory_format=data.layout).eval()
    print(f"float: {accuracy(float_model, data, data.test, 50):.2f}%", flush=True)
    order = shuffled(data.train, _COSTED_IMAGES, 0)[:8]
    calibration = [data.normalized(images) for images, _ in data.train.batches(order)]
    baseline_model = amnn.convert(copy.deepcopy(float_model), amnn.multipliers.exact(8))
    amnn.calibrate(baseline_model, calibration)
    baseline = _energies(baseline_model, calibration[0])
    print(f"exact 8x8: {baseline.inner:.1f} fJ in the inner layers, {baseline.network:.1f} fJ in all", flush=True)
    first, *_, last = approximate_layers(baseline_model)

    divergences = {}
    for name in options.multipliers:
        torch.manual_seed(0)
        inner_name, _, ends_name = name.partition("/")
        ends = dict.fromkeys(map(glob.escape, (first, last)), named(ends_name or "exact_8x8").multiplier())
        model = amnn.convert(copy.deepcopy(float_model), named(inner_name).multiplier(), overrides=ends)
        amnn.retrain(model, _Crops(data, options.steps, options.batch_size), epochs=1, lr=options.lr)
        divergence = mean_divergence(model, float_model, data, data.validation, 50)
        score = accuracy(model, data, data.test, 50)
        energies = _energies(model, calibration[0])
        share = energies.network / baseline.network
        print(
            f"{name}: {score:.2f}%, held-out divergence {divergence:.4f}, "
            f"{energies.inner / baseline.inner:.1%} of the energy in the inner layers, {share:.1%} in all",
            flush=True,
        )
        if share <= options.budget:
            divergences[name] = divergence
    print(f"chosen within {options.budget:.0%}: {min(divergences, key=divergences.__getitem__, default='none')}")


if __name__ == "__main__":
    main()
