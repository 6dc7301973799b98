"""Accuracy against transistors: learned circuits and their rivals, under one training budget and one Yosys flow.

`train` runs experiment=resnet20_circuit for each contender and needs no Yosys; `plot` synthesizes them.
"""

import argparse
import json
from pathlib import Path

from hydra import compose, initialize_config_dir

import amnn
from amnn.plots import Point, scatter
from amnn.resources import shipped_folder
from amnn.training.config import validated
from amnn.training.run import run

_FIXED = {
    **{f"exact {n}x{n}": f"exact,bits:{n}" for n in (8, 7, 6, 5, 4)},
    "exact 5x4": "exact,bits:[5,4]",
    **{f"truncated {n}x{n}-{c}": f"truncated,bits:{n},columns:{c}" for n, c in ((8, 8), (6, 5), (5, 3), (5, 4))},
}
# Activation bits, weight bits and budget.
_STARTS = (6, 6, 780), (5, 5, 830), (5, 5, 780), (5, 5, 640), (6, 4, 790), (5, 4, 665), (5, 4, 630)
_LEARNED = {f"learned {x}x{w}@{budget}": f"LearnedCircuit,bits:[{x},{w}],budget:{budget}" for x, w, budget in _STARTS}


def _train(name: str, multiplier: str, folder: Path, overrides: list[str]) -> None:
    learn = "both" if name in _LEARNED else "weights"
    own = "experiment=resnet20_circuit", "hardware.verilog=false", "hardware.cost=false", f"retrain.learn={learn}"
    with initialize_config_dir(str(shipped_folder("configs")), version_base="1.3"):
        config = validated(compose("train", [*own, *overrides, f"+multiplier.own={{_target_:{multiplier}}}"]))
    config.multiplier, config.output_dir, config.resume = config.multiplier["own"], str(folder / name), True
    run(config)


def _plot(folder: Path, names: list[str], files: dict[str, Path]) -> None:
    series: dict[str, list[Point]] = {}
    for name in names:
        accuracy = json.loads((folder / name / "metrics.json").read_text())["accuracy"]["exported"]
        cost = amnn.multipliers.cost(amnn.Multiplier.load(files.get(name, folder / name / "luts/table_0.npz")))
        kind, _, label = name.rpartition(" ")
        series.setdefault(kind or "files", []).append(Point(label, cost.transistors or 0, accuracy))
        print(f"{name:<24}{cost.transistors:>6} transistors, depth {cost.depth:>3}{accuracy:8.2f}%")
    scatter(series, folder / "circuits.png", xlabel="estimated transistors", ylabel="test accuracy, %")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.circuits", description=__doc__)
    parser.add_argument("action", choices=["train", "plot"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", help="for train.py, such as the data and the float weights")
    parser.add_argument("--rivals", type=Path, nargs="*", default=[], help="more multipliers, as files")
    parser.add_argument("--part", default="0/1", help="i/n trains every n-th contender, from the i-th on")
    options = parser.parse_args()
    files = {path.stem: path for path in options.rivals}
    contenders = {name: f"amnn.multipliers.{target}" for name, target in (_LEARNED | _FIXED).items()}
    contenders |= {name: f"amnn.Multiplier.load,path:'{path}'" for name, path in files.items()}
    if options.action == "plot":
        return _plot(options.folder, list(contenders), files)
    first, step = map(int, options.part.split("/"))
    for name, target in list(contenders.items())[first::step]:
        _train(name, target, options.folder, options.overrides)


if __name__ == "__main__":
    main()
