"""This benchmark scores a pretrained model in several number formats, and gives the unit's energy for each.

Every product is in the format, attention's included. The model is calibrated and nothing else. It needs timm and
transformers.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial

import torch

import amnn
from amnn.hardware.cost.models import estimator_for
from amnn.methods.unit_costs import UnitCosts
from amnn.multipliers import exact, l_mul

from .pretrained import TASKS, add_task_options

_BLOCK = 32
_FLOATS = {
    "FP8": ("float8_e4m3fn", None),
    "MXFP8": ("float8_e4m3fn", _BLOCK),
    "MXFP6": ("float6_e2m3fn", _BLOCK),
    "MXFP4": ("float4_e2m1fn", _BLOCK),
}


def _contenders() -> dict[str, tuple[Callable[[], amnn.Multiplier], int | None]]:
    contenders: dict[str, tuple[Callable[[], amnn.Multiplier], int | None]] = {"int8": (lambda: exact(8, True), None)}
    for title, (numbers, block) in _FLOATS.items():
        contenders[title] = partial(exact, numbers=numbers), block
        contenders[f"{title}-L-Mul"] = partial(l_mul, numbers), block
    return contenders


@torch.no_grad()
def main() -> None:
    contenders = _contenders()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.formats", description=__doc__)
    add_task_options(parser)
    parser.add_argument("--formats", nargs="+", choices=list(contenders), default=list(contenders))
    options = parser.parse_args()
    model, batches, metric = TASKS[options.task](options)
    model = model.to(options.device).eval()
    print(f"float: {metric(model):.2f}", flush=True)
    costs = UnitCosts("energy", estimator_for())
    for name in options.formats:
        multiplier, block = contenders[name]
        converted = amnn.convert(copy.deepcopy(model), multiplier(), quant=amnn.QuantConfig(block=block))
        amnn.calibrate(converted, batches)
        score = metric(converted)
        energy = costs.mean(amnn.report(converted, batches[0][:1]).layers.values())
        print(f"{name}: {score:.2f}, {energy:.1f} fJ a product", flush=True)


if __name__ == "__main__":
    main()
