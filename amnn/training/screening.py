"""`amnn-screen`: one trained model on many multipliers, without retraining."""

import csv
import glob
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import nn
from tqdm import tqdm

from ..multipliers import Multiplier, cost, exact
from ..multipliers.costing import read_powers
from ..multipliers.formats import SUFFIXES
from ..nn.approximate import approximate_layers
from ..nn.running import evaluating
from ..plots import scatter
from ..report import report
from ..storage import read_arrays, replacing
from . import setup
from .assignment import assign
from .config import Config, ScreenConfig, build
from .data import Data, in_order
from .loop import accuracy

_MAX_ARCHIVE_BYTES = 1 << 30


def _load_all(path: Path) -> dict[str, Multiplier]:
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() in SUFFIXES)
        if not files:
            raise ValueError(f"{path} holds no multiplier files; the formats are {', '.join(SUFFIXES)}")
        stems = [file.stem for file in files]
        return {file.stem if stems.count(file.stem) == 1 else file.name: Multiplier.load(file) for file in files}
    found = {}
    try:
        for name, table in read_arrays(path, _MAX_ARCHIVE_BYTES).items():
            found[name] = Multiplier(table, signed=bool(table.min(initial=0) < 0))
    except ValueError as error:
        raise ValueError(f"{path}, after {len(found)} tables: {error}") from error
    return found


def _costs(multipliers: dict[str, Multiplier], config: Config) -> tuple[str, dict[str, float]]:
    """In one unit for all: the user's power, Yosys' estimate if that is asked for, or published power."""
    hardware = config.hardware
    if hardware.power:
        powers = read_powers(Path(hardware.power), needs_exact=False)
        return "power (your figures)", {name: powers[name] for name in multipliers if name in powers}
    if not (hardware.cost or hardware.liberty):
        return "published power, mW", {
            n: m.published["power_mw"] for n, m in multipliers.items() if "power_mw" in m.published
        }
    found = {}
    for name, multiplier in multipliers.items():
        try:
            estimate = cost(multiplier, liberty=hardware.liberty)
            found[name] = float((estimate.area if hardware.liberty else estimate.transistors) or 0)
        except ValueError as error:
            tqdm.write(f"warning: {name} has no cost: {error}")
    return "estimated area" if hardware.liberty else "estimated transistors", found


def _write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    with replacing(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


class _Screening:
    def __init__(self, config: Config, data: Data, model: nn.Module) -> None:
        self.config, self.data, self.model = config, data, model
        self.layers, self._formats = approximate_layers(model), None

    def use(self, multipliers: Iterable[Multiplier]) -> None:
        """One for each layer. Ranges are calibrated again where they depend on the codes' widths."""
        for layer, multiplier in zip(self.layers.values(), multipliers, strict=True):
            layer.multiplier = multiplier.to(self.data.mean.device)
        formats: Any = self.config.calibration.method != "mse" or [
            (x.multiplier.bits, x.multiplier.signed) for x in self.layers.values()
        ]
        if formats != self._formats:
            setup.calibrate_on(self.model, self.config, self.data, self.config.calibration.batches)
        self._formats = formats

    def test_accuracy(self) -> float:
        try:
            return accuracy(self.model, self.data, self.data.test, self.config.eval_batch_size)
        except FloatingPointError:
            return 0.0

    def validation_loss(self) -> float:
        split, total = self.data.validation, torch.zeros((), device=self.data.mean.device)
        with evaluating(self.model):
            for images, labels in split.batches(in_order(split, self.config.eval_batch_size)):
                total += nn.functional.cross_entropy(self.model(self.data.normalized(images)), labels, reduction="sum")
        return (total / len(split)).nan_to_num(1e9, 1e9).item()

    def damage(self, multipliers: Sequence[Multiplier]) -> np.ndarray:
        """[layer, multiplier]: the validation loss that it adds there, with every other layer exact in 8 bits."""
        plain = exact(8, multipliers[0].signed)
        self.use([plain] * len(self.layers))
        base, damage = self.validation_loss(), np.zeros((len(self.layers), len(multipliers)))
        for layer, position in tqdm(list(np.ndindex(damage.shape)), desc="sensitivity", leave=False, disable=None):
            self.use(multipliers[position] if other == layer else plain for other in range(len(self.layers)))
            damage[layer, position] = self.validation_loss() - base
        return damage


def _assignment(
    work: _Screening, multipliers: dict[str, Multiplier], costs: dict[str, float], damage: np.ndarray, budget: float
) -> None:
    folder, names = Path(work.config.output_dir), list(costs)
    counted = report(work.model, work.data.example()).layers
    products = np.array([counted[name].products if name in counted else 0 for name in work.layers])
    shares, relative = products / products.sum(), np.array(list(costs.values())) / max(costs.values())
    choice = assign(damage[:, [list(multipliers).index(name) for name in names]], relative, shares, budget)
    overrides = {}
    for layer, position in zip(work.layers, choice, strict=True):
        file = (folder / "tables" / f"{position}.npz").resolve()
        multipliers[names[position]].save(file)
        overrides[glob.escape(layer)] = {"_target_": "amnn.Multiplier.load", "path": str(file)}
        print(f"{layer:<40}{names[position]}")
    settings = {"convert": {**asdict(work.config.convert), "overrides": overrides}, "retrain": {"learn": "weights"}}
    with replacing(folder / "experiment" / "assignment.yaml") as temporary:
        temporary.write_text("# @package _global_\n" + OmegaConf.to_yaml(settings), encoding="utf-8")
    work.use(multipliers[names[position]] for position in choice)
    print(
        f"This assignment costs {shares @ relative[choice]:.3f} of the costliest multiplier "
        f"and scores {work.test_accuracy():.2f}%."
    )
    print(f"To retrain it, add to the same model and data: --config-dir {folder} experiment=assignment")


def screen(config: ScreenConfig) -> list[dict[str, Any]]:
    """Returns the rows of screen.csv."""
    started, folder, options = time.monotonic(), Path(config.output_dir), config.screen
    if not setup.comes_with_weights(config):
        raise ValueError("screening needs a trained model; pass model.weights=FILE, such as a run's float.pt")
    if (folder / "screen.csv").exists() and not config.overwrite:
        raise ValueError(f"{folder} holds an earlier screening; choose another output_dir, or pass overwrite=true")
    multipliers = _load_all(Path(options.multipliers))
    unit, costs = _costs(multipliers, config)
    if options.budget is not None and not any(costs.values()):
        raise ValueError("screen.budget needs costs; pass hardware.power=FILE.csv or hardware.cost=true")
    data: Data = build("data", config.data, device=setup.choose_device(config.device))
    model, config.retrain.learn = setup.float_model(config, data), "weights"
    print(f"float model: {accuracy(model, data, data.test, config.eval_batch_size):.2f}%")
    work, rows = _Screening(config, data, setup.approximate(model, config)), []
    for name, multiplier in tqdm(multipliers.items(), desc="screening", leave=False, disable=None):
        work.use([multiplier] * len(work.layers))
        rows.append(
            {
                "name": name,
                "accuracy": work.test_accuracy(),
                "cost": costs.get(name),
                "cost_unit": unit if costs else None,
                **asdict(multiplier.metrics()),
            }
        )
        tqdm.write(f"{name:<40}{rows[-1]['accuracy']:6.2f}%")
    _write_csv(folder / "screen.csv", rows)
    axis = "cost" if costs else "mae"
    points = [(row["name"], row[axis], row["accuracy"]) for row in rows if row[axis] is not None]
    scatter(
        {"": points},
        folder / "screen.png",
        xlabel=unit if costs else "mean absolute error (no costs were given)",
        ylabel="test accuracy, %",
    )
    print(f"Screened {len(rows)} multipliers into {folder} ({time.monotonic() - started:.0f} s)")

    if options.sensitivity or options.budget is not None:
        damage = work.damage(list(multipliers.values()))
        by_layer = zip(work.layers, damage.tolist(), strict=True)
        _write_csv(
            folder / "sensitivity.csv",
            [{"layer": layer, **dict(zip(multipliers, row, strict=True))} for layer, row in by_layer],
        )
        if options.budget is not None:
            _assignment(work, multipliers, costs, damage, options.budget)
    return rows
