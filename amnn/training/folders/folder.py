"""This module keeps a run's folder, which is new, overwritten on request, or resumed."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from omegaconf import OmegaConf
from torch import nn

from amnn.adders.adder import Adder
from amnn.deploy.export import exported_files
from amnn.hardware.cost.mapped_multipliers import liberty_paths
from amnn.storage import migrations
from amnn.storage.files import fingerprint, replacing
from amnn.storage.staging import remove_files
from amnn.training import ranks
from amnn.training.config import Config, Target, build
from amnn.training.data.splits import Data
from amnn.training.folders import checkpoints

# These do not change what is learned, so a resumed run may differ in them.
_FREE_KEYS = (
    "output_dir",
    "overwrite",
    "resume",
    "device",
    "execution",
    "eval_batch_size",
    "checkpoint_steps",
    "hardware",
    "starter_multiplier",
    "left_open",
)
_MAIN_RESULTS = "metrics.json", "last.pt", "best.pt"
_RESULTS = (
    *_MAIN_RESULTS,
    "float.pt",
    "train.log",
    "events.out.tfevents.*",
    "circuits/circuit_*_round_*.npz",
    "circuits/closest.v",
)
_EXPORTS = "luts", "integer"
_REWRITTEN = "float.pt", "last.pt", "best.pt", "luts", "integer", "circuits"


def differences(saved: Any, now: Any, key: str = "") -> list[str]:
    """Returns a phrase for each key that differs. One that only a later release knows counts as equal."""
    if not (isinstance(saved, dict) and isinstance(now, dict)):
        return [] if saved == now else [f"{key[1:]} was {saved!r} and is {now!r}"]
    shared = [name for name in saved if key or name not in _FREE_KEYS]
    return [text for name in shared for text in differences(saved[name], now.get(name), f"{key}.{name}")]


def _keep_recipe(config: Config, checkpoint: dict[str, Any]) -> None:
    """Sets the keys that hold a run of an earlier release to the recipe that it began with."""
    migrations.upgrade_checkpoint(checkpoint, asdict(config))
    for key, value in checkpoint["kept"].items():
        section_name, name = key.split(".")
        section = getattr(config, section_name)
        if isinstance(section, dict):
            section[name] = value
        else:
            setattr(section, name, value)


def _multiplier_files(config: Config) -> dict[str, Target]:
    targets = {
        "multiplier": config.multiplier,
        "adder": config.adder,
        **{f"convert.overrides.{k}": t for k, t in config.convert.overrides.items()},
        **{f"convert.layers.{k}": t for k, t in config.convert.layers.items()},
    }
    return {key: target for key, target in targets.items() if isinstance(target, dict) and "path" in target}


def fingerprints(config: Config, data: Data, model: nn.Module) -> dict[str, str]:
    """Returns the fingerprints of what the run has read from files, by config key.

    `model` is the untrained float one.
    """
    digests = {"data": data.fingerprint}
    for key, target in _multiplier_files(config).items():
        multiplier = build(key, target)
        if isinstance(multiplier, Adder):
            digests[key] = fingerprint(multiplier.description())
            continue
        digests[key] = fingerprint(multiplier.identity())
        digests[f"{key} (its netlist)"] = fingerprint(multiplier.circuit_identity())
    if config.model.get("weights"):
        digests["model.weights"] = fingerprint(*(p.detach().float().cpu().numpy() for p in model.parameters()))
        digests["model.weights (its buffers)"] = fingerprint(*(b.double().cpu().numpy() for b in model.buffers()))
    if config.realize.budget() is not None:
        files = [np.fromfile(path, np.uint8) for path in liberty_paths(config.hardware.liberty)]
        digests["hardware.liberty"] = fingerprint(*files)
    return digests


def _endangered(config: Config) -> Iterator[tuple[Target, str, Path]]:
    """Yields the input files that this run would write over, each with its place in the config and a safe path."""
    folder = Path(config.output_dir)
    for target, key in [(config.model, "weights"), *((t, "path") for t in _multiplier_files(config).values())]:
        if isinstance(target.get(key), str) and (path := Path(target[key]).resolve()).is_relative_to(folder.resolve()):
            inside = path.relative_to(folder.resolve())
            if inside.parts[:1] and inside.parts[0] in _REWRITTEN:
                yield target, key, folder / "inputs" / inside


def use_kept_inputs(config: Config, always: bool) -> None:
    """Points the configuration at the copies in inputs/: `always`, or else where the original is gone."""
    for target, key, kept in _endangered(config):
        if kept.exists() and (always or not Path(target[key]).exists()):
            target[key] = str(kept)


def checkpoint_to_resume(config: Config) -> dict[str, Any] | None:
    """Returns the checkpoint, if there is one. A run goes on as it began, so this may change keys of `config`."""
    path = Path(config.output_dir) / "last.pt"
    if not (config.resume and path.exists()):
        return None
    saved = checkpoints.read(path)
    if not {"version", "config", "phase", "optimizers", "random"} <= saved.keys():
        raise ValueError(f"{path} is no checkpoint of a run in progress")
    if migrations.has_moved_weights(saved):
        result_path = path.with_name("best.pt")
        migrations.settle_moved_weights(saved, checkpoints.read(result_path)["model"] if result_path.exists() else None)
    _keep_recipe(config, saved)
    return saved


def check_same_run(config: Config, saved: dict[str, Any], inputs: dict[str, str]) -> None:
    """Raises a ValueError unless the configuration and the input files are those of the checkpoint."""
    path = Path(config.output_dir) / "last.pt"
    conflicts = differences(saved["config"], asdict(config))
    if config.adder is not None and "adder" not in saved["config"]:
        conflicts.append(f"adder was None and is {config.adder!r}")
    if len(saved["random"]) != ranks.count():
        conflicts.append(f"the number of processes was {len(saved['random'])} and is {ranks.count()}")
    if "hardware.liberty" in inputs.keys() - saved.get("inputs", {}).keys():  # in checkpoints of version 2
        conflicts += differences(saved["config"]["hardware"]["liberty"], config.hardware.liberty, ".hardware.liberty")
    budget = config.realize.budget()
    if budget is not None and budget.is_for_unit:
        conflicts += differences(saved["config"]["hardware"]["unit"], config.hardware.unit, ".hardware.unit")
    if conflicts:
        raise ValueError(f"the configuration does not match {path}: {'; '.join(conflicts[:5])}")
    changed = [key.split(" (")[0] for key, before in saved.get("inputs", {}).items() if inputs.get(key) != before]
    if changed:
        raise ValueError(
            f"the files of {' and '.join(dict.fromkeys(changed))} have changed since {path} was written; "
            "put them back, or begin again with resume=false overwrite=true"
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks the folder. The lock is the operating system's, so it ends with its holder."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise ValueError(f"another run is using {folder}; wait for it, or choose another output_dir") from None
    with lock:
        yield


def remove_results(folder: Path, spared: Collection[Path] = ()) -> None:
    """Removes what a run wrote into the folder, but for the `spared` files. Other files stay."""
    names = [path.relative_to(folder).as_posix() for pattern in _RESULTS for path in folder.glob(pattern)]
    for export in _EXPORTS:
        names += [f"{export}/{name}" for name in ("manifest.json", *exported_files(folder / export))]
    # An earlier run's last.pt could be resumed, so it always goes.
    remove_files(folder, [name for name in names if name == "last.pt" or (folder / name).resolve() not in spared])


def claim(config: Config) -> None:
    """Makes the locked folder ready. Input files that the run would write over are copied to inputs/."""
    folder = Path(config.output_dir)
    resumes = config.resume and (folder / "last.pt").exists()
    if not (resumes or config.overwrite) and any((folder / name).exists() for name in _MAIN_RESULTS):
        advice = (
            "pass overwrite=true, since it has no last.pt" if config.resume else "pass resume=true or overwrite=true"
        )
        raise ValueError(f"{folder} holds an earlier run; choose another output_dir, or {advice}")
    for partial in folder.glob(".*.partial*"):
        partial.unlink()
    if resumes:
        return
    inputs = [Path(target[key]).resolve() for target, key, _ in _endangered(config)]
    for target, key, kept in _endangered(config):
        with replacing(kept) as temporary:
            shutil.copyfile(target[key], temporary)
    if config.overwrite:
        remove_results(folder, inputs)


def save_config(config: Config) -> None:
    with replacing(Path(config.output_dir) / "config.yaml") as temporary:
        OmegaConf.save(asdict(config), temporary)
