"""This module plots accuracy against lane area. train.py retrains one float model for each multiplier and seed.

`amnn-front` chooses a circuit from single runs. This repeats runs over seeds, to compare kinds of circuit.
"""

import argparse
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

from amnn.cli.plots import Point, scatter

CONTENDERS = [
    *(f"inverting:{bits}" for bits in ("3x2", "4x2", "5x2", "6x2", "3x3", "4x3")),
    *("exact:3x2", "exact:4x2", "truncated:4x2-1", "truncated:5x2-1"),
    *("learned:4x3@1.769", "learned:5x3@2.3", "learned:5x3@2.62"),
]
_NAME = re.compile(r"(inverting|exact|truncated|learned):(\d)x(\d)(?:-(\d+))?(?:@([\d.]+))?")


class Row(NamedTuple):
    """Costs are means over the seeds, since each seed learns a circuit of its own."""

    name: str
    area_um2: float
    lane_area_um2: float
    percent: float  # of exact 8x8's lane area
    energy_nj: float  # of one image
    validation_loss: float
    float_score: float
    scores: list[float]

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def point(self) -> Point:
        deviation = stdev(self.scores) if len(self.scores) > 1 else 0.0
        return Point(self.name.partition(":")[2], self.percent, mean(self.scores), deviation)


def _overrides(name: str) -> list[str]:
    """Returns a run's overrides. A learned circuit starts from the inverting multiplier of its widths."""
    match = _NAME.fullmatch(name)
    if not match:
        raise SystemExit(f"{name} is no name such as exact:4x2, truncated:4x2-1, inverting:4x2 or learned:4x3@2.3")
    kind, x_bits, w_bits, columns, area = match.groups()
    return [
        f"multiplier={'inverting' if kind == 'learned' else kind}",
        f"multiplier.bits=[{x_bits},{w_bits}]",
        *([f"multiplier.columns={columns}"] if kind == "truncated" else []),
        *(["retrain.learn=both", f"realize.area_um2={area}"] if kind == "learned" else ["retrain.learn=weights"]),
    ]


def _train(folder: Path, overrides: list[str]) -> None:
    """Resumes any earlier run in the folder, which train.py refuses if that run had other settings."""
    fixed = f"output_dir='{folder}'", "resume=true", "hardware.cost=true", "hardware.verilog=true"
    command = [sys.executable, "-m", "amnn.training", *overrides, *fixed]
    if subprocess.run(command, check=False, stdout=subprocess.DEVNULL).returncode:
        raise SystemExit(f"the run in {folder} failed")
    print(f"finished {folder}", flush=True)


def _row(name: str, folders: list[Path]) -> Row:
    runs = [json.loads((folder / "metrics.json").read_text(encoding="utf-8")) for folder in folders]
    costs = [max(run["tables"].values(), key=lambda table: table["products"])["cost"] for run in runs]
    return Row(
        name,
        area_um2=mean(cost["area_um2"] for cost in costs),
        lane_area_um2=mean(cost["lane_area_um2"] for cost in costs),
        percent=100 * mean(cost["baseline_ratio"] for cost in costs),
        energy_nj=mean(run["energy_fj"] for run in runs) / 1e6,
        validation_loss=mean(run["validation"]["loss"] for run in runs),
        float_score=mean(run["accuracy"]["float"] for run in runs),
        scores=[run["accuracy"]["exported"] for run in runs],
    )


def _lead(learned: Row, rivals: list[Row]) -> tuple[float, str, str] | None:
    """Returns the row's lead over the highest line from a smaller rival to a larger one, with their names."""
    found = []
    for left, right in product(rivals, rivals):
        if left.percent <= learned.percent < right.percent:
            along = (learned.percent - left.percent) / (right.percent - left.percent)
            line = (1 - along) * mean(left.scores) + along * mean(right.scores)
            found.append((mean(learned.scores) - line, left.name, right.name))
    return min(found, default=None)


def _report(rows: list[Row], plot: Path) -> None:
    print("| multiplier | alone, µm² | lane, µm² | share | nJ an image | validation loss | accuracy by seed | mean |")
    series: dict[str, list[Point]] = {}
    for row in sorted(rows, key=lambda row: row.percent):
        series.setdefault(row.kind, []).append(row.point)
        print(
            f"| {row.name} | {row.area_um2:.2f} | {row.lane_area_um2:.2f} | {row.percent:.1f}% | {row.energy_nj:.0f} "
            f"| {row.validation_loss:.3f} | {', '.join(f'{s:.2f}' for s in row.scores)} | {mean(row.scores):.2f} |"
        )
    rivals = [row for row in rows if row.kind != "learned"]
    for row in rows:
        if row.kind == "learned" and (found := _lead(row, rivals)):
            lead, left, right = found
            print(f"{row.name} is {lead:+.2f} points from the highest line, which joins {left} and {right}")
    labels = "estimated lane area, % of exact 8x8's", "test accuracy, %"
    scatter(series, plot, baseline=rows[0].float_score, front=True, xlabel=labels[0], ylabel=labels[1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.front", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs and front.png")
    parser.add_argument("overrides", nargs="+", help="for train.py")
    parser.add_argument("--multipliers", nargs="+", default=CONTENDERS, help="such as truncated:4x2-1, learned:4x3@2.3")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options = parser.parse_args()
    own = {name: [*options.overrides, *_overrides(name)] for name in options.multipliers}
    folders = {name: [options.folder / f"{name.replace(':', '_')}_{s}" for s in range(options.seeds)] for name in own}
    jobs = [(folder, [*own[name], f"seed={seed}"]) for name in own for seed, folder in enumerate(folders[name])]
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda job: _train(*job), jobs))
    _report([_row(name, folders[name]) for name in own], options.folder / "front.png")


if __name__ == "__main__":
    main()
