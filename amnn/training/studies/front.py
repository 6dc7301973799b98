"""This module is `amnn-front`, which finds the best of some learned circuits and their rivals for each area budget."""

import copy
import json
import os
import re
from dataclasses import asdict, dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from amnn.circuits import yosys
from amnn.cli.plots import Point, scatter
from amnn.hardware.cost.mapped_multipliers import library_of
from amnn.hardware.search import rivals
from amnn.hardware.search.realizing import NoCircuit
from amnn.hardware.search.rivals import Rival
from amnn.multipliers.families import exact
from amnn.storage.files import write_csv, write_json
from amnn.storage.staging import remove_files
from amnn.training import setup
from amnn.training.config import Config, FrontConfig
from amnn.training.folders.folder import checkpoint_to_resume, differences, locked, remove_results
from amnn.training.run import run

FRONT_VERSION = 1

_RESULT_FILES = "front.json", "front.csv", "front.png", "front.pdf"
_CONTENDER_FOLDER = re.compile(rf"({'|'.join(rivals.FAMILIES)})_\dx\d.*")
_START_SIZE = 1.8  # a learned circuit starts from a multiplier of up to this many times its budget


class _Contender(NamedTuple):
    start: Rival
    budget: float | None = None  # of a learned one

    @property
    def kind(self) -> str:
        return self.start.family if self.budget is None else "learned"

    @property
    def name(self) -> str:
        return self.start.name if self.budget is None else f"{self.start.name} at {100 * self.budget:g}%"

    @property
    def folder_name(self) -> str:
        return self.name.replace(" ", "_").removesuffix("%")


@dataclass
class _Result:
    """Costs are means over the products of the layers that no override matches."""

    name: str
    kind: str
    share: float
    lane_area_um2: float
    lane_energy_fj: float
    validation_loss: float
    validation_accuracy: float
    test_accuracy: float
    float_accuracy: float
    model: str
    verilog: list[str]


def _contenders(config: FrontConfig, budget: float) -> list[_Contender]:
    liberty = config.hardware.liberty
    count = config.front.rivals
    plain = [rival for family in rivals.FAMILIES for rival in islice(rivals.within(family, budget, liberty), count)]
    starts = [
        rival
        for family in ("inverting", "exact")
        for rival in islice(rivals.within(family, min(_START_SIZE * budget, 1), liberty), config.front.starts)
    ]
    if not plain and not starts:
        least = rivals.lane_area(Rival("inverting", (2, 2)).multiplier(), liberty) / rivals.lane_area(exact(), liberty)
        raise ValueError(
            f"nothing meets the budget {budget:g}: the smallest multiplier, inverting 2x2, takes {least:.3f}"
        )
    return [*map(_Contender, plain), *(_Contender(rival, budget) for rival in starts)]


def _run_config(config: FrontConfig, contender: _Contender, float_weights: Path | None) -> Config:
    run_config = Config(**{field.name: copy.deepcopy(getattr(config, field.name)) for field in fields(Config)})
    run_config.output_dir = str(Path(config.output_dir) / contender.folder_name)
    run_config.multiplier = {"_target_": f"amnn.multipliers.{contender.start.family}", **contender.start.options}
    run_config.hardware.verilog = True
    run_config.hardware.cost = True
    run_config.hardware.power = None
    run_config.hardware.baseline = None
    run_config.retrain.learn = "weights" if contender.budget is None else "both"
    run_config.retrain.learn_overrides = False
    run_config.left_open = []
    run_config.realize.lane = True
    run_config.realize.area_um2 = contender.budget and contender.budget * rivals.lane_area(
        exact(), config.hardware.liberty
    )
    if float_weights is not None:
        run_config.model["weights"] = str(float_weights)
        run_config.pretrain.always = False
    return run_config


def _result(contender: _Contender, config: Config, metrics: dict[str, Any]) -> _Result:
    tables = [table for layer, table in metrics["tables"].items() if not setup.is_overridden(layer, config)]
    products = sum(table["products"] for table in tables)
    folder = Path(config.output_dir)
    share, area, energy = (
        sum(table["cost"][key] * table["products"] for table in tables if table["products"]) / products
        for key in ("baseline_ratio", "lane_area_um2", "lane_energy_fj")
    )
    validation = metrics["validation"]
    scores = metrics["accuracy"]
    return _Result(
        *(contender.name, contender.kind, share, area, energy),
        *(validation["loss"], validation["accuracy"], scores["exported"], scores["float"]),
        model=str(folder / "best.pt"),
        verilog=sorted({str(folder / "luts" / table["verilog"]) for table in tables if table["verilog"]}),
    )


def _write(folder: Path, results: list[_Result], budgets: list[float]) -> dict[float, _Result | None]:
    """Returns each budget's winner."""
    winners = {
        budget: min((r for r in results if r.share <= budget + 1e-9), key=lambda r: r.validation_loss, default=None)
        for budget in budgets
    }
    rows = [{**asdict(result), "verilog": ";".join(result.verilog)} for result in results]
    write_csv(folder / "front.csv", list(rows[0]), [list(row.values()) for row in rows])
    chosen = [{"budget": budget, "winner": winner and asdict(winner)} for budget, winner in winners.items()]
    series: dict[str, list[Point]] = {}
    for result in results:
        label = result.name.removeprefix(f"{result.kind} ")
        series.setdefault(result.kind, []).append(Point(label, 100 * result.share, result.test_accuracy))
    axes: dict[str, Any] = {"xlabel": "estimated lane area, % of exact 8x8's", "ylabel": "test accuracy, %"}
    scatter(series, folder / "front.png", baseline=results[0].float_accuracy, front=True, **axes)
    write_json(folder / "front.json", {"version": FRONT_VERSION, "budgets": chosen})
    return winners


def _check(config: FrontConfig) -> None:
    if not config.front.budgets or not all(0 < budget <= 1 for budget in config.front.budgets):
        raise ValueError(
            f"front.budgets are shares of exact 8x8's area, such as [0.09,0.17], not {config.front.budgets}"
        )
    if min(config.front.rivals, config.front.starts) < 0:
        raise ValueError("front.rivals and front.starts must not be negative")
    if not setup.uses_table_scheme(config):
        raise ValueError("amnn-front needs the table scheme; leave quant and convert.gradient as they are")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("amnn-front runs in one process, without torchrun")
    yosys.require()
    lacks = library_of(config.hardware.liberty).lacks
    if lacks:
        raise ValueError(f"the cell library gives no delay or energy, since {lacks}")


def _earlier_runs(folder: Path) -> list[Path]:
    runs = [path.parent for path in sorted(folder.glob("*/config.yaml"))]
    return [run for run in runs if _CONTENDER_FOLDER.fullmatch(run.name)]


def _claim(config: FrontConfig) -> list[float]:
    """Makes the locked folder ready, and returns the budgets. A resumed front keeps its earlier ones too."""
    folder = Path(config.output_dir)
    budgets = set(config.front.budgets)
    if config.resume:
        if (folder / "front.json").exists():
            budgets |= {entry["budget"] for entry in json.loads((folder / "front.json").read_bytes())["budgets"]}
    elif not config.overwrite and (_earlier_runs(folder) or (folder / "front.json").exists()):
        raise ValueError(
            f"{folder} holds an earlier run; choose another output_dir, or pass resume=true or overwrite=true"
        )
    return sorted(budgets)


def _remove_earlier_front(config: FrontConfig) -> None:
    folder = Path(config.output_dir)
    weights = [Path(config.model["weights"]).resolve()] if config.model.get("weights") else []
    remove_files(folder, _RESULT_FILES)
    for earlier_run in _earlier_runs(folder):
        remove_results(earlier_run, spared=weights)
        remove_files(folder, [f"{earlier_run.name}/config.yaml", f"{earlier_run.name}/.lock"])


def _first_run(config: FrontConfig, contender: _Contender) -> Path | None:
    """Returns the folder of the earlier run that made the float model, after checking that its settings are these."""
    for folder in _earlier_runs(Path(config.output_dir)):
        earlier: Any = OmegaConf.to_container(OmegaConf.load(folder / "config.yaml"))
        weights = earlier["model"].get("weights")
        is_from_another_run = weights and Path(weights).resolve().parent.parent == folder.resolve().parent
        if not (folder / "float.pt").exists() or (is_from_another_run and weights != config.model.get("weights")):
            continue
        own_config = _run_config(config, contender, None)
        own_config.output_dir = str(folder)
        checkpoint_to_resume(own_config)
        own_config.multiplier = earlier["multiplier"]
        own_config.retrain.learn = earlier["retrain"]["learn"]
        own_config.realize.area_um2 = earlier["realize"]["area_um2"]
        conflicts = differences(earlier, asdict(own_config))
        conflicts += differences(earlier["hardware"]["liberty"], config.hardware.liberty, ".hardware.liberty")
        if conflicts:
            raise ValueError(f"the configuration does not match that of {folder}: {'; '.join(conflicts[:5])}")
        return folder
    return None


def _compete(config: FrontConfig) -> dict[float, _Result | None]:
    """Writes the results only once all contenders have run, since any of them could win."""
    budgets = _claim(config)
    contenders = list(dict.fromkeys(contender for budget in budgets for contender in _contenders(config, budget)))
    if config.overwrite and not config.resume:
        _remove_earlier_front(config)
    first_run = _first_run(config, contenders[0]) if config.resume else None
    first_run = first_run or Path(config.output_dir) / contenders[0].folder_name
    contenders.sort(key=lambda contender: contender.folder_name != first_run.name)
    results = []
    for number, contender in enumerate(contenders, 1):
        print(f"\nContender {number} of {len(contenders)}: {contender.name}")
        float_weights = None if contender.folder_name == first_run.name else first_run / "float.pt"
        run_config = _run_config(config, contender, float_weights)
        try:
            results.append(_result(contender, run_config, run(run_config)))
        except NoCircuit as error:
            print(f"warning: {error}")
    return _write(Path(config.output_dir), results, budgets) if results else dict.fromkeys(budgets)


def front(config: FrontConfig) -> dict[float, _Result | None]:
    """Returns each budget's winner. Each contender is a run in its own folder, and all start from one float model."""
    _check(config)
    with locked(Path(config.output_dir)):
        winners = _compete(config)
    print()
    for budget, winner in winners.items():
        if winner is None:
            print(f"Within {budget:.1%}: no circuit was found; raise the budget")
            continue
        verdict = "a learned circuit wins, from" if winner.kind == "learned" else "a plain rival wins,"
        print(f"Within {budget:.1%}: {verdict} {winner.name}")
        print(f"  {winner.share:.1%} of exact 8x8's lane area, {winner.test_accuracy:.2f}% on the test set")
        print("  " + ", ".join([*winner.verilog, winner.model]))
    return winners
