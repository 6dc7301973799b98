"""One run: float model, conversion, calibration, retraining, export, and a check of the export."""

import copy
import json
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import Tensor, nn

from ..export import export
from ..multipliers import Multiplier
from ..nn.approximate import approximate_layers
from ..ops.backends import backend_for
from ..report import report
from ..storage import replacing
from . import setup
from .config import Config, build
from .data import Data
from .loop import Trainer, distinct_multipliers
from .monitor import Monitor
from .step import resolve_execution

METRICS_VERSION = 1

_STAGES = {
    "float": "float model",
    "swapped": "multiplier swapped in",
    "trained": "after retraining",
    "exported": "with the exported tables",
}


def _rehearse(model: nn.Module, config: Config, data: Data) -> None:
    """Meets the configuration's mistakes now, not after the float training."""
    setup.optimizers(model, "pretrain.optimizer", config.pretrain.optimizer)
    trial = setup.approximate(copy.deepcopy(model), config)
    try:
        setup.calibrate_on(trial, config, data, 1)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"the model cannot run on this data: {error}") from error
    setup.optimizers(trial, "optimizer", config.optimizer, config.retrain.table_lr)


def _claim(folder: Path, overwrite: bool) -> None:
    if not overwrite and any((folder / name).exists() for name in ("last.pt", "metrics.json")):
        raise ValueError(f"{folder} holds an earlier run; choose another output_dir, or pass overwrite=true")
    folder.mkdir(parents=True, exist_ok=True)
    for pattern in ("metrics.json", "train.log", "last.pt", "best.pt", "events.out.tfevents.*") if overwrite else ():
        for path in folder.glob(pattern):
            path.unlink()


def with_exported_tables(model: nn.Module, manifest: Path) -> nn.Module:
    """A copy of the model that multiplies with the tables as the export's files hold them."""
    contents, reloaded = json.loads(manifest.read_text(encoding="utf-8")), copy.deepcopy(model)
    tables = {table["file"]: Multiplier.load(manifest.parent / table["file"]) for table in contents["tables"]}
    layers = approximate_layers(reloaded)
    for entry in contents["layers"]:
        layer = layers[entry["name"]]
        layer.multiplier = tables[entry["table"]].to(layer.activation_range.bounds.device)
    return reloaded


def _describe_tables(model: nn.Module, starts: dict[str, Tensor]) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "learned": any(parameter.requires_grad for parameter in multiplier.parameters()),
            "entries": starts[name].numel(),
            "changed_entries": int((multiplier.table != starts[name]).sum()),
            **asdict(multiplier.metrics()),
        }
        for name, multiplier in distinct_multipliers(model).items()
    }


def _summary(metrics: dict[str, Any], folder: Path) -> str:
    lines = ["", "Test accuracy", *(f"  {text:<26}{metrics['accuracy'][key]:6.2f}%" for key, text in _STAGES.items())]
    for name, table in metrics["tables"].items():
        changed = f"{table['changed_entries']} of {table['entries']} entries changed" if table["learned"] else "fixed"
        lines.append(f"Table of {name}: {changed}, mean absolute error {table['mae']:.4g}, rank {table['rank']}")
        if table["learned"] and not table["changed_entries"]:
            lines.append(
                f"warning: the learned table of {name} did not change; raise retrain.table_lr or retrain.epochs"
            )
    return "\n".join([*lines, f"Results are in {folder} ({metrics['seconds']:.0f} s)"])


def run(config: Config) -> dict[str, Any]:
    """Returns what it writes to metrics.json."""
    started, folder = time.monotonic(), Path(config.output_dir)
    device = setup.choose_device(config.device)
    execution = resolve_execution(config.execution, device)
    torch.manual_seed(config.seed)
    data: Data = build("data", config.data, device=device)
    model = setup.float_model(config, data)
    _rehearse(model, config, data)
    _claim(folder, config.overwrite)
    OmegaConf.save(asdict(config), folder / "config.yaml")

    with closing(Monitor(folder)) as monitor:
        backend, scores = backend_for(device).name, dict[str, float]()
        monitor.say(f"device {device}, backend {backend}, execution {execution}")
        monitor.say(f"{len(data.train)} training, {len(data.validation)} validation and {len(data.test)} test images")
        trainer = Trainer(config, data, monitor, {"config": asdict(config), "accuracy": scores})

        def test(stage: str, candidate: nn.Module) -> None:
            scores[stage] = trainer.accuracy(candidate, data.test)
            monitor.scalar(f"test_accuracy/{stage}", scores[stage], 0)
            monitor.say(f"{_STAGES[stage]}: {scores[stage]:.2f}% on the test set")

        if config.pretrain.always or not setup.comes_with_weights(config):
            optimizers = setup.optimizers(model, "pretrain.optimizer", config.pretrain.optimizer)
            trainer.fit("pretrain", model, optimizers, config.pretrain.epochs)
        test("float", model)
        trainer.save("float.pt", model)

        setup.calibrate_on(setup.approximate(model, config), config, data, config.calibration.batches)
        starts = {name: multiplier.table for name, multiplier in distinct_multipliers(model).items()}
        monitor.tables(distinct_multipliers(model), 0)
        test("swapped", model)
        trainer.save("last.pt", model, phase="retrain", step=0)

        optimizers = setup.optimizers(model, "optimizer", config.optimizer, config.retrain.table_lr)
        trainer.fit("retrain", model, optimizers, config.retrain.epochs)
        test("trained", model)
        trainer.save("best.pt", model)

        example = data.normalized(next(data.validation.batches([torch.arange(1)]))[0])
        test("exported", with_exported_tables(model, export(model, folder / "luts", example)))
        products = report(model, example)
        monitor.say(str(products))
        metrics = {
            "version": METRICS_VERSION,
            "accuracy": scores,
            "tables": _describe_tables(model, starts),
            "backend": backend,
            "seconds": time.monotonic() - started,
        }
        with replacing(folder / "metrics.json") as temporary:
            temporary.write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")
        monitor.say(_summary(metrics, folder))
    return metrics
