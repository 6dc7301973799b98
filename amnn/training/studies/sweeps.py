"""This module ends a `--multirun` with one table of the mean and the deviation over seeds, and one plot."""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from amnn.cli.plots import Point, scatter
from amnn.storage.files import write_csv, write_json
from amnn.training.results import STAGES

JOB_VERSION = 1

_REFUSED = "refused.json"  # for a job that left the results of an earlier one as they were
_NO_SETTINGS = "seed", "output_dir", "resume", "overwrite"


def record_job(folder: Path, overrides: list[str], error: str | None) -> None:
    """Jobs may run in other processes, so each leaves a file for the summary."""
    job = {"version": JOB_VERSION, "overrides": overrides, "error": error, "ended": time.time()}
    is_refused = error is not None and (folder / "job.json").exists() and (folder / "metrics.json").exists()
    write_json(folder / (_REFUSED if is_refused else "job.json"), job)


def _row(setting: str, jobs: list[dict[str, Any]]) -> dict[str, Any]:
    runs = [job["metrics"] for job in jobs if job["error"] is None]
    row: dict[str, Any] = {"setting": setting or "defaults", "seeds": len(runs), "failed": len(jobs) - len(runs)}
    row["multiplier"] = " + ".join(dict.fromkeys(table["name"] for run in runs for table in run["tables"].values()))
    for stage in (*STAGES, "exact"):
        scores = [run["accuracy"][stage] for run in runs if stage in run["accuracy"]]
        row[f"{stage}_mean"] = statistics.mean(scores) if scores else None
        row[f"{stage}_deviation"] = statistics.stdev(scores) if len(scores) > 1 else None
    row["costed_as_rom"] = any(run.get("has_rom") for run in runs)
    costs = [run["baseline_cost"] for run in runs]
    return {**row, "baseline_cost": statistics.mean(costs) if costs and None not in costs else None}


def _plot(rows: list[dict[str, Any]], path: Path) -> None:
    costed = all(row["baseline_cost"] is not None for row in rows)
    points = [
        Point(
            row["setting"] + (" (ROM)" if row["costed_as_rom"] else ""),
            100 * row["baseline_cost"] if costed else number,
            row["trained_mean"],
            row["trained_deviation"] or 0,
        )
        for number, row in enumerate(rows, 1)
    ]
    axis: dict[str, Any] = (
        {"xlabel": "unit area or your power figure, % of the baseline's"}
        if costed
        else {"xlabel": "setting", "xticks": []}
    )
    float_score = statistics.mean(row["float_mean"] for row in rows)
    scatter({"retrained": points}, path, baseline=float_score, front=costed, ylabel="test accuracy, %", **axis)


def summarize(folder: Path, since: float = 0.0) -> list[dict[str, Any]]:
    """Writes sweep.csv and its plot, for the jobs that ended after `since`. Returns the rows."""
    jobs = []
    for path in sorted(folder.glob("*/job.json"), key=lambda path: (len(path.parent.name), path)):
        job = json.loads(path.read_text(encoding="utf-8"))
        metrics = path.with_name("metrics.json")
        if job["ended"] >= since and (job["error"] is not None or metrics.exists()):
            jobs.append({**job, "metrics": None if job["error"] else json.loads(metrics.read_text(encoding="utf-8"))})
    common = set.intersection(*(set(job["overrides"]) for job in jobs)) if jobs else set()
    settings: dict[str, list[dict[str, Any]]] = {}
    for job in jobs:
        varied = [
            word for word in job["overrides"] if word not in common and word.partition("=")[0] not in _NO_SETTINGS
        ]
        settings.setdefault(" ".join(varied), []).append(job)
    rows = [_row(setting, group) for setting, group in settings.items()]
    if rows:
        write_csv(folder / "sweep.csv", list(rows[0]), [list(row.values()) for row in rows])
    finished = [row for row in rows if row["seeds"]]
    if finished:
        _plot(finished, folder / "sweep.png")
    return rows


class Summary(Callback):
    """The callback that configs/train.yaml makes Hydra call around a sweep."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self._started = time.time()
        folder = Path(config.hydra.sweep.dir)
        overrides = [word.partition("=") for word in config.hydra.overrides.task]
        is_asked = any(key in ("resume", "overwrite") and "true" in value.lower() for key, _, value in overrides)
        if any(folder.glob("*/job.json")) and not (is_asked or config.get("resume") or config.get("overwrite")):
            sys.exit(
                f"error: {folder} holds an earlier sweep; choose another output_dir, "
                "or pass resume=true or overwrite=true"
            )
        for refusal in folder.glob(f"*/{_REFUSED}"):
            refusal.unlink()

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        refusals = list(folder.glob(f"*/{_REFUSED}"))
        if refusals:
            sys.exit(f"error: {len(refusals)} job(s) failed where an earlier sweep has results, so its table stays")
        rows = summarize(folder, self._started)
        for row in rows:
            deviation = f" ± {row['trained_deviation']:.2f}" if row["trained_deviation"] is not None else ""
            score = (
                f"{row['trained_mean']:.2f}{deviation}% over {row['seeds']} seed(s)" if row["seeds"] else "no result"
            )
            print(f"{row['setting']}: {score}" + (f", {row['failed']} failed" if row["failed"] else ""))
        if rows:
            print(f"The table is {folder / 'sweep.csv'}")
        failed = sum(row["failed"] for row in rows)
        if failed:
            sys.exit(f"error: {failed} job(s) failed; job.json in each one's folder says why")
