"""This module sums up a front's runs, in its table, its plots, its file of winners and its printed verdicts."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from amnn.cli.plots import Panel, Point, side_by_side
from amnn.hardware.cost.models import ROM_REMARK
from amnn.hardware.search.rivals import FAMILIES
from amnn.hardware.unit.estimate import GOALS
from amnn.methods.comparison import Estimate, Lead, Sample, best_line, lead_over, mean_of, weighted_sum
from amnn.storage.files import check_version, write_csv, write_json
from amnn.storage.migrations import upgrade_front
from amnn.training import setup
from amnn.training.config import Config
from amnn.training.studies.front.contenders import Contender

FRONT_VERSION = 2
RESULT_FILES = (
    "front.json",
    "front.csv",
    *(f"front{goal}{suffix}" for goal in ("", "_energy", "_area") for suffix in (".png", ".pdf")),
)

_COST_KEYS = {"energy": "unit_energy_fj", "area": "unit_area_um2"}


class Run(NamedTuple):
    """One seed of a contender. Its costs are means over the products of the layers that no override matches."""

    figures: dict[str, float]
    model: str
    verilog: list[str]
    is_rom: bool


def run_of(config: Config, metrics: dict[str, Any]) -> Run:
    """Returns what a front needs of a run's metrics."""
    folder = Path(config.output_dir)
    tables = [table for layer, table in metrics["tables"].items() if not setup.is_overridden(layer, config)]
    working = [table for table in tables if table["products"]]
    if not all(table["cost"] for table in working):
        raise ValueError(f"the run in {folder} has no cost; its train.log says why")
    products = sum(table["products"] for table in working)
    figures = {
        key: sum(table["cost"][key] * table["products"] for table in working) / products
        for key in (*_COST_KEYS.values(), "lane_area_um2", "lane_energy_fj")
    }
    figures |= {
        "validation_loss": metrics["validation"]["loss"],
        "validation_accuracy": metrics["validation"]["accuracy"],
        "validation_divergence": metrics["divergence"]["validation"],
        "test_accuracy": metrics["accuracy"]["exported"],
        "test_divergence": metrics["divergence"]["test"],
        "float_accuracy": metrics["accuracy"]["float"],
    }
    verilog = sorted({str(folder / "luts" / table["verilog"]) for table in tables if table["verilog"]})
    return Run(figures, str(folder / "best.pt"), verilog, any(table["cost"]["is_rom"] for table in working))


@dataclass
class Result:
    """A contender with its runs."""

    contender: Contender
    runs: list[Run]

    @property
    def is_rival(self) -> bool:
        """Whether it is one hand-made multiplier in all layers."""
        return self.contender.kind in FAMILIES

    @property
    def label(self) -> str:
        """The name, with a mark if it had to be costed as a ROM."""
        return self.contender.name + (" (ROM)" if self.runs[0].is_rom else "")

    def values(self, key: str) -> list[float]:
        """Returns a figure for each seed."""
        return [run.figures[key] for run in self.runs]

    def cost(self, goal: str) -> float:
        """Returns the mean energy or area."""
        return fmean(self.values(_COST_KEYS[goal]))

    def sample(self, goal: str, key: str) -> Sample:
        """Returns a figure against the cost. An accuracy is negated, so that it is a loss."""
        losses = [-value if key.endswith("accuracy") else value for value in self.values(key)]
        return Sample(self.contender.name, self.values(_COST_KEYS[goal]), losses)

    def best_run(self, goal: str) -> Run:
        """Returns the run with the least validation divergence, of those that cost no more than the mean."""
        cheap = [run for run in self.runs if run.figures[_COST_KEYS[goal]] <= self.cost(goal) * (1 + 1e-9)]
        return min(cheap, key=lambda run: run.figures["validation_divergence"])


def stored_entries(folder: Path) -> list[dict[str, Any]]:
    """Returns the budgets in a folder's front.json, each with its goal and its winner."""
    path = folder / "front.json"
    if not path.exists():
        return []
    try:
        front = json.loads(path.read_bytes())
        check_version(front["version"], FRONT_VERSION, "it")
        upgrade_front(front)
        return front["budgets"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _with_margin(estimate: Estimate, digits: int, scale: float = 1.0) -> str:
    margin = "" if estimate.margin is None else f" ± {scale * estimate.margin:.{digits}f}"
    return f"{scale * estimate.mean:.{digits}f}{margin}"


def _noise_remark(estimate: Estimate) -> str:
    if estimate.margin is None:
        return ", but one seed cannot tell that from noise"
    return ", which is within the noise" if estimate.is_within_noise else ""


@dataclass
class Standings:
    """All results of a front. `baseline` is what exact 8x8 costs under the goal."""

    results: list[Result]
    goal: str
    baseline: float

    def _rival_samples(self, goal: str, key: str) -> list[Sample]:
        return [result.sample(goal, key) for result in self.results if result.is_rival]

    def _lead(self, result: Result, key: str) -> Lead | None:
        return (
            None if result.is_rival else lead_over(self._rival_samples(self.goal, key), result.sample(self.goal, key))
        )

    def _ranked_within(self, budget: float) -> list[Result]:
        within = [result for result in self.results if result.cost(self.goal) <= budget * self.baseline]
        return sorted(within, key=lambda result: fmean(result.values("validation_divergence")))

    def row(self, result: Result) -> dict[str, Any]:
        """Returns a result as front.csv and front.json have it."""
        row: dict[str, Any] = {"name": result.contender.name, "kind": result.contender.kind}
        row["share"] = result.cost(self.goal) / self.baseline
        row |= {key: fmean(result.values(key)) for key in result.runs[0].figures}
        row["seeds"] = len(result.runs)
        for key in ("test_accuracy", "test_divergence"):
            row[f"{key}_margin"] = mean_of(result.values(key)).margin
        for name, key in (("accuracy_lead", "test_accuracy"), ("divergence_lead", "test_divergence")):
            lead = self._lead(result, key)
            row[name] = lead and lead.gain.mean
            row[f"{name}_margin"] = lead and lead.gain.margin
        best = result.best_run(self.goal)
        return row | {"costed_as": "ROM" if best.is_rom else None, "model": best.model, "verilog": best.verilog}

    def _panel(self, goal: str, key: str, title: str) -> Panel:
        series: dict[str, list[Point]] = {}
        for result in sorted(self.results, key=lambda result: (not result.is_rival, result.contender.kind)):
            kind = result.contender.kind
            label = result.label.removeprefix(f"{kind} ").removesuffix(f" {self.goal}")
            estimate = mean_of(result.values(key))
            series.setdefault(kind, []).append(Point(label, result.cost(goal), estimate.mean, estimate.margin or 0))
        is_accuracy = key.endswith("accuracy")
        line = [
            (cost, abs(loss)) for cost, loss in (rival.point for rival in best_line(self._rival_samples(goal, key)))
        ]
        float_score = self.results[0].runs[0].figures["float_accuracy"] if is_accuracy else None
        return Panel(series, f"estimated {GOALS[goal]}", title, line, float_score)

    def write(self, folder: Path, budgets: Sequence[float], other_entries: list[dict[str, Any]]) -> None:
        """Writes all result files. `other_entries` are earlier budgets of other goals, which stay as they are."""
        rows = [self.row(result) for result in self.results]
        cells = [list({**row, "verilog": ";".join(row["verilog"])}.values()) for row in rows]
        write_csv(folder / "front.csv", list(rows[0]), cells)
        for goal in GOALS:
            panels = [
                self._panel(goal, "test_divergence", "divergence from the float model"),
                self._panel(goal, "test_accuracy", "test accuracy, %"),
            ]
            side_by_side(panels, [folder / f"front_{goal}.png", *([folder / "front.png"] if goal == self.goal else [])])
        entries = []
        for budget in budgets:
            ranked = self._ranked_within(budget)
            entries.append({"goal": self.goal, "budget": budget, "winner": self.row(ranked[0]) if ranked else None})
        front = {"version": FRONT_VERSION, "goal": self.goal, "baseline": self.baseline}
        write_json(folder / "front.json", front | {"budgets": entries + other_entries, "contenders": rows})

    def _table(self) -> list[str]:
        width = max(len(result.label) for result in self.results)
        lines = [f"{'':<{width}}  {self.goal:>6}  {'fJ':>6}  {'µm²':>6}  {'accuracy, %':<14} divergence"]
        for result in self.results:
            share = result.cost(self.goal) / self.baseline
            accuracy = _with_margin(mean_of(result.values("test_accuracy")), 2)
            divergence = _with_margin(mean_of(result.values("test_divergence")), 4)
            lines.append(
                f"{result.label:<{width}}  {share:6.1%}  {result.cost('energy'):6.2f}  "
                f"{result.cost('area'):6.2f}  {accuracy:<14} {divergence}"
            )
        if any(result.runs[0].is_rom for result in self.results):
            lines.append(f"ROM marks {ROM_REMARK}; give its netlist for its real cost.")
        return lines

    def _lead_sentence(self, result: Result) -> str:
        lead = self._lead(result, "test_divergence")
        if lead is None:
            return f"{result.label} costs less than every rival."
        side = "below" if lead.gain.mean >= 0 else "above"
        size = _with_margin(lead.gain._replace(mean=abs(lead.gain.mean)), 1, 100 / max(lead.line, 1e-30))
        rivals = f"the line from {' to '.join(lead.ends)}" if len(lead.ends) == 2 else f"that of {lead.ends[0]}"
        return f"{result.label}: its divergence is {size}% {side} {rivals}{_noise_remark(lead.gain)}."

    def _verdict(self, budget: float) -> list[str]:
        ranked = self._ranked_within(budget)
        if not ranked:
            return [f"Within {budget:.1%}: nothing is that cheap; raise the budget."]
        winner = ranked[0]
        who = "a plain rival wins," if winner.is_rival else "the winner is"
        lines = [f"Within {budget:.1%}: {who} {winner.label}"]
        for runner_up in ranked[1:2]:
            values = [result.values("validation_divergence") for result in (runner_up, winner)]
            gain = weighted_sum(list(zip((1.0, -1.0), values, strict=True)))
            lines.append(
                f"  Its validation divergence is {_with_margin(gain, 4)} below that of {runner_up.label}"
                f"{_noise_remark(gain)}."
            )
        best = winner.best_run(self.goal)
        return [*lines, "  " + ", ".join([*best.verilog, best.model])]

    def summary(self, budgets: Sequence[float]) -> str:
        """Returns the table, each lead over the rivals, and each budget's winner."""
        leads = [self._lead_sentence(result) for result in self.results if not result.is_rival]
        verdicts = [line for budget in budgets for line in self._verdict(budget)]
        note = f"Shares are of exact 8x8's unit {self.goal}. Scores are on the test set, and ± gives 95% intervals."
        return "\n".join(["", *self._table(), note, "", *leads, *verdicts])
