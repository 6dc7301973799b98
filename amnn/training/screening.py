"""`amnn-screen`: one trained model on many multipliers, without retraining."""

import glob
import shlex
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from omegaconf import OmegaConf
from torch import nn
from tqdm import tqdm

from ..assign import Assignment, assign, sensitivity
from ..multipliers import Multiplier
from ..multipliers.costing import liberty_paths, synthesized
from ..multipliers.folders import load_all
from ..multipliers.powers import matched, read_powers
from ..nn.approximate import approximate_layers
from ..plots import Point, scatter
from ..screen import Screened, Trial
from ..screen import screen as screen_model
from ..storage import replacing, write_csv
from . import setup
from .config import Config, ScreenConfig, build
from .data import Data
from .folder import locked
from .loop import accuracy, mean_loss


def _costs(multipliers: dict[str, Multiplier], config: Config) -> tuple[str, dict[str, float]]:
    """In one unit for all: the user's power, Yosys' estimate if that is asked for, or published power."""
    hardware = config.hardware
    if hardware.power:
        return "power (your figures)", matched(Path(hardware.power), multipliers)
    if not (hardware.cost or hardware.liberty):
        return "published power, mW", {
            n: m.published["power_mw"] for n, m in multipliers.items() if "power_mw" in m.published
        }
    found = {}
    for name, multiplier in multipliers.items():
        try:
            estimate = synthesized(multiplier, hardware.liberty)
            found[name] = float((estimate.area if hardware.liberty else estimate.transistors) or 0)
        except ValueError as error:
            tqdm.write(f"warning: {name} has no cost: {error}")
    return "estimated area" if hardware.liberty else "estimated transistors", found


def _test_accuracy(config: Config, data: Data, model: nn.Module) -> float:
    try:
        return accuracy(model, data, data.test, config.eval_batch_size)
    except FloatingPointError:
        return 0.0


def _absolute(target: dict[str, Any]) -> dict[str, Any]:
    """A config whose files are found from any folder."""
    files = {key: str(Path(target[key]).resolve()) for key in ("path", "root", "weights") if target.get(key)}
    return {**target, **files}


def _write_assignment(config: ScreenConfig, assignment: Assignment, multipliers: dict[str, Multiplier]) -> str:
    """Writes the chosen multipliers and a whole experiment that retrains for them. Returns its command."""
    folder, settings = Path(config.output_dir).resolve(), asdict(config)
    files = {name: folder / "tables" / f"{quote(name, safe=' ()+,=')}.npz" for name in assignment.layers.values()}
    for name, file in files.items():
        multipliers[name].save(file)
    overrides = {pattern: _absolute(target) for pattern, target in config.convert.overrides.items()}
    for layer, name in assignment.layers.items():
        overrides[glob.escape(layer)] = {"_target_": "amnn.Multiplier.load", "path": str(files[name])}
    liberty = [str(path.resolve()) for path in liberty_paths(config.hardware.liberty)]
    hardware: dict[str, Any] = {"cost": config.hardware.cost, "liberty": liberty or None, "power": None}
    with suppress(ValueError, TypeError):  # a run's report needs the row named exact
        read_powers(power := Path(settings["hardware"]["power"]))
        hardware["power"] = str(power.resolve())
    experiment = {
        "defaults": [{"override /model": None}, {"override /data": None}],
        **{key: _absolute(settings[key]) for key in ("model", "data")},
        **{key: settings[key] for key in ("quant", "calibration", "batch_size", "eval_batch_size", "device")},
        "convert": {**settings["convert"], "overrides": overrides},
        "retrain": {"learn": "weights"},
        "hardware": hardware,
    }
    with replacing(folder / "experiment" / "assignment.yaml") as temporary:
        temporary.write_text("# @package _global_\n" + OmegaConf.to_yaml(experiment), encoding="utf-8")
    return shlex.join([sys.executable, "-m", "amnn.training", "--config-dir", str(folder), "experiment=assignment"])


def _write_results(
    folder: Path,
    results: dict[str, Screened],
    multipliers: dict[str, Multiplier],
    priced: tuple[str, dict[str, float]],
    baseline: float,
) -> list[dict[str, Any]]:
    (unit, costs), rows = priced, []
    for name, scores in results.items():
        own = {"name": name, "accuracy": scores.swapped, "cost": costs.get(name), "cost_unit": unit if costs else None}
        rows.append({**own, **asdict(multipliers[name].metrics()), "adapted_accuracy": scores.adapted})
        print(
            f"{name:<40}{scores.swapped:6.2f}% swapped in"
            + ("" if scores.adapted is None else f"{scores.adapted:8.2f}% adapted")
        )
    write_csv(folder / "screen.csv", list(rows[0]), [list(row.values()) for row in rows])
    axis = "cost" if costs else "mae"
    shown = [row for row in rows if row[axis] is not None and row["adapted_accuracy"] is not None]
    scatter(
        {"adapted": [Point(row["name"], row[axis], row["adapted_accuracy"]) for row in shown]},
        folder / "screen.png",
        baseline=baseline,
        front=bool(costs),
        xlabel=unit if costs else "mean absolute error (no costs were given)",
        ylabel="test accuracy, %",
    )
    return rows


def _screen(config: ScreenConfig) -> list[dict[str, Any]]:
    started, folder, budget = time.monotonic(), Path(config.output_dir), config.screen.budget
    if (folder / "screen.csv").exists() and not config.overwrite:
        raise ValueError(f"{folder} holds an earlier screening; choose another output_dir, or pass overwrite=true")
    others = [Path(path).resolve() for path in (folder, config.hardware.power, config.model.get("weights")) if path]
    multipliers = load_all(Path(config.screen.multipliers), others)
    unit, costs = _costs(multipliers, config)
    if budget is not None and not any(costs.values()):
        raise ValueError("screen.budget needs costs; pass hardware.power=FILE.csv or hardware.cost=true")
    data: Data = build("data", config.data, device=setup.choose_device(config.device))
    model, config.retrain.learn, config.retrain.remap = setup.float_model(config, data), "weights", False
    print(f"float model: {(baseline := _test_accuracy(config, data, model)):.2f}%")
    layers = approximate_layers(setup.approximate(model, config))
    batches = list(setup.calibration_inputs(config, data, config.calibration.batches))
    kept = [glob.escape(name) for name in layers if setup.is_overridden(name, config)]
    options: dict[str, Any] = {
        "keep": kept,
        "method": config.calibration.method,
        "percentile": config.calibration.percentile,
    }

    results = screen_model(model, multipliers, batches, partial(_test_accuracy, config, data), **options)
    rows = _write_results(folder, results, multipliers, (unit, costs), baseline)
    print(f"Screened {len(rows)} multipliers into {folder} ({time.monotonic() - started:.0f} s)")

    loss = partial(mean_loss, data=data, split=data.validation, batch_size=config.eval_batch_size)
    if budget is not None:
        shares = {name: figure / max(costs.values()) for name, figure in costs.items()}
        damage = (assignment := assign(model, multipliers, batches, loss, shares, budget, **options)).damage
        print("\n".join(f"{layer:<40}{name}" for layer, name in assignment.layers.items()))
        score = _test_accuracy(config, data, assignment.model)
        print(
            f"This assignment costs {assignment.cost:.3f} of the costliest multiplier and scores {score:.2f}%, adapted."
        )
        print(f"To retrain it, run: {_write_assignment(config, assignment, multipliers)}")
    elif config.screen.sensitivity:
        damage = sensitivity(Trial(model, batches, **options), multipliers, loss)
    else:
        return rows
    write_csv(
        folder / "sensitivity.csv", ["layer", *multipliers], [[layer, *row.values()] for layer, row in damage.items()]
    )
    return rows


def screen(config: ScreenConfig) -> list[dict[str, Any]]:
    """Returns the rows of screen.csv."""
    if config.pretrain.epochs and not setup.comes_with_weights(config):
        raise ValueError(
            "screening needs a trained model; pass model.weights=FILE, such as a run's float.pt, "
            "or pretrain.epochs=0 if your factory loads the weights itself"
        )
    with locked(Path(config.output_dir)):
        return _screen(config)
