"""This module describes the end of a run, in metrics.json and in a summary."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from amnn.hardware.cost.models import ROM_REMARK
from amnn.methods.report import LayerReport, Report
from amnn.multipliers.base import BaseMultiplier
from amnn.storage.files import write_json
from amnn.training.loop import distinct_multipliers

METRICS_VERSION = 2

STAGES = {
    "float": "float model",
    "swapped": "multiplier swapped in",
    "trained": "after retraining",
    "exported": "from the exported files",
}
TITLES = {"float": "", "exact": "exact multiplier instead", **STAGES, "integer": "in integers only"}


def errors_of(multiplier: BaseMultiplier) -> dict[str, Any]:
    """Returns the multiplier's metrics. A table whose columns are not its weights' codes has a rank, but no errors."""
    metrics = asdict(multiplier.metrics())
    del metrics["standard_errors"]
    return {**dict.fromkeys(metrics), "rank": metrics["rank"]} if multiplier.has_other_columns() else metrics


def _mean_cost(layers: list[LayerReport]) -> dict[str, Any] | None:
    """Returns the cost of the layers' common multiplier, with each energy as a mean over their products."""
    costs = [asdict(layer.cost) for layer in layers if layer.cost]
    if not costs:
        return None
    counts = [max(layer.products, 1) for layer in layers if layer.cost]
    energies = [key for key, value in costs[0].items() if key.endswith("energy_fj") and value is not None]
    return costs[0] | {key: float(np.average([cost[key] for cost in costs], weights=counts)) for key in energies}


def describe_tables(
    model: nn.Module, starts: dict[str, tuple[Tensor, bool]], products: Report, manifest: Path
) -> dict[str, dict[str, Any]]:
    """Returns each table's entry in metrics.json. `starts` has each as it began, and whether it was to be learned."""
    exported = json.loads(manifest.read_text(encoding="utf-8"))
    circuits = {table["file"]: table.get("verilog") for table in exported["tables"]}
    files = {layer["name"]: circuits[layer["table"]] for layer in exported["layers"]}
    return {
        name: {
            "name": multiplier.label,
            "learned": starts[name][1],
            "entries": starts[name][0].numel(),
            "changed_entries": int((multiplier.table != starts[name][0]).sum()) if multiplier.has_table else 0,
            **errors_of(multiplier),
            "cost": _mean_cost([layer for layer in products.layers.values() if layer.multiplier is multiplier]),
            "products": sum(layer.products for layer in products.layers.values() if layer.multiplier is multiplier),
            "verilog": files.get(name),
        }
        for name, multiplier in distinct_multipliers(model).items()
    }


def write_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    write_json(folder / "metrics.json", {"version": METRICS_VERSION, **metrics})


def summary(metrics: dict[str, Any], folder: Path) -> str:
    lines = [
        "",
        "Test accuracy",
        *(
            f"  {text:<26}{metrics['accuracy'][key]:6.2f}%"
            for key, text in TITLES.items()
            if key in metrics["accuracy"]
        ),
    ]
    lines.append(f"Divergence from the float model: {metrics['divergence']['test']:.4f}")
    for name, table in metrics["tables"].items():
        changed = f"{table['changed_entries']} of {table['entries']} entries changed" if table["learned"] else "fixed"
        error = "" if table["mae"] is None else f"mean absolute error {table['mae']:.4g}, "
        rank = "no table" if table["rank"] is None else f"rank {table['rank']}"
        lines.append(f"Table of {name}, {table['name']}: {changed}, {error}{rank}")
        if table["verilog"]:
            lines.append(f"  {folder / 'luts' / table['verilog']} gives it on every pair of inputs")
        cost = table["cost"]
        if cost and cost["unit_area_um2"] is not None:
            energy = "" if cost["unit_energy_fj"] is None else f"{cost['unit_energy_fj']:.3g} fJ a product and "
            remark = f" ({ROM_REMARK})" if cost["is_rom"] else ""
            lines.append(
                f"  in a unit, an estimated {energy}{cost['unit_area_um2']:.3g} µm² a lane, "
                f"which is {cost['baseline_ratio']:.1%} of the baseline's area{remark}"
            )
        if table["learned"] and not table["changed_entries"]:
            lines.append(f"warning: the learned table of {name} did not change; raise retrain.table_lr or the epochs")
    return "\n".join([*lines, f"Results are in {folder} ({metrics['seconds']:.0f} s)"])
