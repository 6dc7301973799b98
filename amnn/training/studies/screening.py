"""This module is `amnn-screen`, which scores one trained model with many multipliers, without retraining."""

import glob
import shlex
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from omegaconf import OmegaConf
from torch import nn
from tqdm import tqdm

from amnn.cli.plots import Point, scatter
from amnn.hardware.cost.mapped_multipliers import is_rom, liberty_paths
from amnn.hardware.cost.models import ROM_REMARK, estimator_for
from amnn.hardware.cost.powers import matched, read_powers
from amnn.hardware.unit.estimate import GOALS, check_goal
from amnn.methods.assign import Assignment, assign, check_validation_size, sensitivity
from amnn.methods.screen import Screened, Trial
from amnn.methods.screen import screen as screen_model
from amnn.methods.unit_costs import unit_costs
from amnn.multipliers.files.folders import load_all
from amnn.multipliers.multiplier import Multiplier
from amnn.nn.approximate import approximate_layers
from amnn.storage.files import replacing, write_csv
from amnn.storage.staging import remove_files
from amnn.training import setup
from amnn.training.config import Config, ScreenConfig, build
from amnn.training.data.splits import Data
from amnn.training.folders.folder import locked
from amnn.training.loop import accuracy, mean_loss
from amnn.training.results import errors_of

_ASSIGNMENT = "experiment/assignment.yaml"


class _Costs(NamedTuple):
    unit: str
    by_name: dict[str, float]
    roms: tuple[str, ...] = ()  # the multipliers that are bare tables, and so were costed as ROMs

    def marked(self, name: str) -> str:
        return f"{name} (ROM)" if name in self.roms else name


def _given_costs(multipliers: dict[str, Multiplier], config: ScreenConfig) -> _Costs | None:
    """Returns the user's figures of power, or else the published ones. None means that costs are to be estimated."""
    hardware = config.hardware
    if hardware.power:
        return _Costs("power (your figures)", matched(Path(hardware.power), multipliers))
    published = {name: own.published["power_mw"] for name, own in multipliers.items() if "power_mw" in own.published}
    if hardware.cost or hardware.liberty or (config.screen.budget is not None and not published):
        return None
    return _Costs("published power, mW", published)


def _estimated_costs(results: dict[str, Screened], multipliers: dict[str, Multiplier], goal: str) -> _Costs:
    figures = {
        name: scores.unit_energy_fj if goal == "energy" else scores.unit_area_um2 for name, scores in results.items()
    }
    by_name = {name: figure for name, figure in figures.items() if figure is not None}
    roms = tuple(name for name in by_name if is_rom(multipliers[name]))
    if roms:
        tqdm.write(f"warning: each of {list(roms)} is {ROM_REMARK}; give its netlist for its real cost")
    return _Costs(f"estimated {GOALS[goal]}", by_name, roms)


def _check_has_costs(costs: _Costs) -> None:
    if not any(costs.by_name.values()):
        raise ValueError("screen.budget needs costs, but no multiplier has one")


def _test_accuracy(config: Config, data: Data, model: nn.Module) -> float:
    try:
        return accuracy(model, data, data.test, config.eval_batch_size)
    except FloatingPointError:
        return 0.0


def _absolute(target: dict[str, Any]) -> dict[str, Any]:
    """Returns a config whose files are found from any folder."""
    files = {key: str(Path(target[key]).resolve()) for key in ("path", "root", "weights") if target.get(key)}
    return {**target, **files}


def _write_assignment(config: ScreenConfig, assignment: Assignment, multipliers: dict[str, Multiplier]) -> str:
    """Writes the chosen multipliers and a whole experiment that retrains for them. Returns its command."""
    folder = Path(config.output_dir).resolve()
    settings = asdict(config)
    files = {name: folder / "tables" / f"{quote(name, safe=' ()+,=')}.npz" for name in assignment.layers.values()}
    for name, file in files.items():
        multipliers[name].save(file)
    overrides = {pattern: _absolute(target) for pattern, target in config.convert.overrides.items()}
    for layer, name in assignment.layers.items():
        overrides[glob.escape(layer)] = {"_target_": "amnn.Multiplier.load", "path": str(files[name])}
    liberty = [str(path.resolve()) for path in liberty_paths(config.hardware.liberty)]
    hardware: dict[str, Any] = {"cost": config.hardware.cost, "liberty": liberty or None, "power": None}
    hardware["unit"] = config.hardware.unit
    with suppress(ValueError, TypeError):  # a run's report needs the row named exact
        power = Path(settings["hardware"]["power"])
        read_powers(power)
        hardware["power"] = str(power.resolve())
    experiment = {
        "defaults": [{"override /model": None}, {"override /data": None}],
        **{key: _absolute(settings[key]) for key in ("model", "data")},
        **{key: settings[key] for key in ("quant", "calibration", "batch_size", "eval_batch_size", "device")},
        **({} if config.adder is None else {"adder": _absolute(config.adder)}),
        "convert": {**settings["convert"], "overrides": overrides},
        "retrain": {"learn": "weights"},
        "hardware": hardware,
    }
    with replacing(folder / _ASSIGNMENT) as temporary:
        temporary.write_text("# @package _global_\n" + OmegaConf.to_yaml(experiment), encoding="utf-8")
    return shlex.join([sys.executable, "-m", "amnn.training", "--config-dir", str(folder), "experiment=assignment"])


def _percent(score: float | None) -> str:
    return "   none" if score is None else f"{score:6.2f}%"


def _write_results(
    folder: Path, results: dict[str, Screened], multipliers: dict[str, Multiplier], costs: _Costs
) -> list[dict[str, Any]]:
    rows = []
    for name, scores in results.items():
        rows.append(
            {
                "name": name,
                "accuracy": scores.swapped,
                "cost": costs.by_name.get(name),
                "cost_unit": costs.unit if costs.by_name else None,
                **errors_of(multipliers[name]),
                "adapted_accuracy": scores.adapted,
                "exact_accuracy": scores.exact_swapped,
                "exact_adapted_accuracy": scores.exact_adapted,
                "float_accuracy": scores.float_score,
                "costed_as": "ROM" if name in costs.roms else None,
            }
        )
        print(
            f"{costs.marked(name):<32}{_percent(scores.swapped)} swapped in, {_percent(scores.adapted)} adapted; "
            f"exact at its widths {_percent(scores.exact_swapped)} and {_percent(scores.exact_adapted)}"
        )
    write_csv(folder / "screen.csv", list(rows[0]), [list(row.values()) for row in rows])
    axis = "cost" if costs.by_name else "mae"
    series: dict[str, list[Point]] = {"adapted": []}
    for row in rows:
        if row[axis] is not None and row["adapted_accuracy"] is not None:
            points = series.setdefault(f"adapted; {ROM_REMARK}" if row["costed_as"] else "adapted", [])
            points.append(Point(costs.marked(row["name"]), row[axis], row["adapted_accuracy"]))
    scatter(
        series,
        folder / "screen.png",
        baseline=rows[0]["float_accuracy"],
        front=bool(costs.by_name),
        xlabel=costs.unit if costs.by_name else "mean absolute error (no costs were given)",
        ylabel="test accuracy, %",
    )
    return rows


def _print_assignment(assignment: Assignment, costs: _Costs, costliest: float, score: float) -> None:
    print("\n".join(f"{layer:<40}{costs.marked(name)}" for layer, name in assignment.layers.items()))
    share = assignment.cost / costliest
    print(f"This assignment costs {share:.3f} of the costliest multiplier and scores {score:.2f}%, adapted.")
    uniform = assignment.best_uniform
    if set(assignment.layers.values()) == {uniform.name}:
        print("No mixture within the budget has a lower validation loss than this one multiplier.")
    else:
        print(
            f"Its validation loss is {assignment.loss:.4g}. The best single multiplier within the budget, "
            f"{uniform.name}, has {uniform.loss:.4g} at a cost of {uniform.cost / costliest:.3f}."
        )


def _remove_earlier_screening(config: ScreenConfig) -> None:
    """Tables that this screening reads stay, even if an earlier one wrote them."""
    folder = Path(config.output_dir).resolve()
    names = ["screen.csv", "screen.png", "screen.pdf", "sensitivity.csv", _ASSIGNMENT]
    if (folder / _ASSIGNMENT).exists():
        earlier: Any = OmegaConf.load(folder / _ASSIGNMENT)
        tables = [Path(target["path"]) for target in earlier.convert.overrides.values() if "path" in target]
        inputs = [Path(config.screen.multipliers).resolve()]
        inputs += [Path(target["path"]).resolve() for target in config.convert.overrides.values() if "path" in target]
        unread = [path for path in tables if not any(map(path.is_relative_to, inputs))]
        names += [f"tables/{path.name}" for path in unread if path.parent == folder / "tables"]
    remove_files(folder, names)


def _screen(config: ScreenConfig) -> list[dict[str, Any]]:
    started = time.monotonic()
    folder = Path(config.output_dir)
    budget = config.screen.budget
    if (folder / "screen.csv").exists() and not config.overwrite:
        raise ValueError(f"{folder} holds an earlier screening; choose another output_dir, or pass overwrite=true")
    others = [Path(path).resolve() for path in (folder, config.hardware.power, config.model.get("weights")) if path]
    multipliers = load_all(Path(config.screen.multipliers), others)
    goal = config.screen.goal
    check_goal(goal)
    given_costs = _given_costs(multipliers, config)
    cost_options: dict[str, Any] = {"unit": config.hardware.built_unit(), "liberty": config.hardware.liberty}
    if given_costs is None:
        unit_costs(goal, estimator_for(**cost_options))
    elif budget is not None:
        _check_has_costs(given_costs)
    data: Data = build("data", config.data, device=setup.choose_device(config.device))
    if budget is not None:
        check_validation_size(len(data.validation))
    config.retrain.learn = "weights"
    model = setup.float_model(config, data)
    print(f"float model: {_test_accuracy(config, data, model):.2f}%")
    layers = approximate_layers(setup.converted(model, config))
    batches = list(setup.calibration_inputs(config, data, config.calibration.batches))
    kept = [glob.escape(name) for name in layers if setup.is_overridden(name, config)]
    options: dict[str, Any] = {
        "keep": kept,
        "method": config.calibration.method,
        "percentile": config.calibration.percentile,
    }

    metric = partial(_test_accuracy, config, data)
    results = screen_model(model, multipliers, batches, metric, costs=False if given_costs else cost_options, **options)
    costs = given_costs or _estimated_costs(results, multipliers, goal)
    _remove_earlier_screening(config)
    rows = _write_results(folder, results, multipliers, costs)
    print(f"Screened {len(rows)} multipliers into {folder} ({time.monotonic() - started:.0f} s)")

    loss = partial(mean_loss, data=data, split=data.validation, batch_size=config.eval_batch_size)
    if budget is not None:
        _check_has_costs(costs)
        costliest = max(costs.by_name.values())
        if given_costs:
            shares = {name: figure / costliest for name, figure in costs.by_name.items()}
            assignment = assign(model, multipliers, batches, loss, shares, budget, **options)
        else:
            costed = {name: multipliers[name] for name in costs.by_name}
            options |= {"goal": goal, **cost_options}
            assignment = assign(model, costed, batches, loss, budget=budget * costliest, **options)
        damage = assignment.damage
        _print_assignment(assignment, costs, 1 if given_costs else costliest, metric(assignment.model))
        print(f"To retrain it, run: {_write_assignment(config, assignment, multipliers)}")
    elif config.screen.sensitivity:
        damage = sensitivity(Trial(model, batches, **options), multipliers, loss)
    else:
        return rows
    by_layer = [[layer, *map(row.get, multipliers)] for layer, row in damage.items()]
    write_csv(folder / "sensitivity.csv", ["layer", *multipliers], by_layer)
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
