"""This benchmark retrains a float ResNet-20 for published multipliers and adders, and gives the unit's energy.

A contender is a multiplier's file or `exact8` or `exact16`, and perhaps a plus and an adder's file or `wrapping`. Every
layer gets it. The exact multipliers are signed.
"""

import argparse
import copy
from pathlib import Path

import amnn
from amnn.hardware.cost.models import estimator_for
from amnn.methods.unit_costs import UnitCosts
from amnn.training.loop import accuracy

from .protocol import Epochs, Protocol

_CALIBRATION_BATCHES = 2


def _parts(contender: str, sum_bits: int) -> tuple[amnn.Multiplier, amnn.Adder | None]:
    multiplier, _, adder = contender.partition("+")
    bits = {"exact8": 8, "exact16": 16}.get(multiplier)
    product = amnn.multipliers.exact(bits, signed=True) if bits else amnn.Multiplier.load(multiplier)
    if adder in ("", "wrapping"):
        return product, amnn.adders.wrapping(sum_bits) if adder else None
    return product, amnn.Adder.load(adder, bits=sum_bits)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published_circuits", description=__doc__)
    parser.add_argument("data", help="CIFAR-10 as an .npz")
    parser.add_argument("weights", type=Path, help="of the float ResNet-20")
    parser.add_argument("contenders", nargs="+", help="such as mul16s_HFB.v or exact8+add16se_2GE.v")
    parser.add_argument("--sum-bits", type=int, default=24, help="of a sum with an adder")
    parser.add_argument("--steps", type=int, default=100, help="of retraining, each on 128 images; 0 skips it")
    parser.add_argument("--lr", type=float, default=2e-4)
    options = parser.parse_args()
    protocol = Protocol(options.data, options.weights)
    data = protocol.data
    costs = UnitCosts("energy", estimator_for())
    calibration = [images for images, _ in Epochs(data, 0, _CALIBRATION_BATCHES)]

    for contender in options.contenders:
        multiplier, adder = _parts(contender, options.sum_bits)
        model = amnn.convert(copy.deepcopy(protocol.float_model), multiplier, adder=adder)
        amnn.calibrate(model, calibration)
        line = f"{multiplier.label}, {adder or 'exact sums'}: {accuracy(model, data, data.test, 250):.2f}% swapped in"
        if options.steps:
            amnn.retrain(model, Epochs(data, 0, options.steps), epochs=1, lr=options.lr)
            line += f", {accuracy(model, data, data.test, 250):.2f}% retrained"
        report = amnn.report(model, calibration[0][:8])
        energy = costs.mean(report.layers.values())
        print(f"{line}, {energy:.1f} fJ a product, {report.overflows} overflows", flush=True)


if __name__ == "__main__":
    main()
