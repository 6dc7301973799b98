"""A run's folder: new, overwritten on request, or resumed."""

from dataclasses import MISSING, asdict, fields, is_dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from ..storage import replacing
from . import checkpoints, ranks
from .config import Config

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
)
_RESULTS = "metrics.json", "last.pt", "best.pt", "train.log", "events.out.tfevents.*"


def _differences(saved: Any, now: Any, key: str = "") -> list[str]:
    """A key that the checkpoint does not know was added by a later release, and counts as equal."""
    if not (isinstance(saved, dict) and isinstance(now, dict)):
        return [] if saved == now else [f"{key[1:]} was {saved!r} and is {now!r}"]
    shared = [name for name in saved if key or name not in _FREE_KEYS]
    return [text for name in shared for text in _differences(saved[name], now.get(name), f"{key}.{name}")]


def _later_keys(section: Any, saved: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Those that the checkpoint does not know. The schema's default is how releases without them behaved."""
    found: dict[str, Any] = {}
    for field in fields(section):
        if is_dataclass(inner := getattr(section, field.name)):
            found |= _later_keys(inner, saved.get(field.name, {}), f"{prefix}{field.name}.")
        elif field.name not in saved and field.default is not MISSING and prefix.rstrip(".") not in _FREE_KEYS:
            found[prefix + field.name] = field.default
    return found


def _keep_recipe(config: Config, saved: dict[str, Any]) -> None:
    """Sets the keys that hold a run to the recipe it began with. `saved` remembers them for its next checkpoints."""
    kept = saved["kept"] = saved.get("kept", {}) | _later_keys(config, saved["config"])
    if saved["version"] == 1 and saved["config"]["retrain"].get("remap"):  # that release had no table scheme
        saved["config"]["retrain"]["remap"] = kept["retrain.remap"] = "grid"
    for key, value in kept.items():
        *sections, name = key.split(".")
        setattr(reduce(getattr, sections, config), name, value)


def checkpoint_to_resume(config: Config) -> dict[str, Any] | None:
    """A run goes on as it began, so this may change keys of `config` that are newer than the checkpoint."""
    path = Path(config.output_dir) / "last.pt"
    if not (config.resume and path.exists()):
        return None
    saved = checkpoints.read(path)
    if not {"version", "config", "phase", "optimizers", "random"} <= saved.keys():
        raise ValueError(f"{path} is no checkpoint of a run in progress")
    _keep_recipe(config, saved)
    found = _differences(saved["config"], asdict(config))
    if len(saved["random"]) != ranks.count():
        found.append(f"the number of processes was {len(saved['random'])} and is {ranks.count()}")
    if found:
        raise ValueError(f"the configuration does not match {path}: {'; '.join(found[:5])}")
    return saved


def claim(config: Config) -> None:
    folder = Path(config.output_dir)
    if not (config.overwrite or config.resume) and any((folder / name).exists() for name in _RESULTS[:3]):
        raise ValueError(
            f"{folder} holds an earlier run; choose another output_dir, or pass resume=true or overwrite=true"
        )
    folder.mkdir(parents=True, exist_ok=True)
    for pattern in (".*.partial*", *(_RESULTS if config.overwrite and not config.resume else ())):
        for path in folder.glob(pattern):
            path.unlink()
    with replacing(folder / "config.yaml") as temporary:
        OmegaConf.save(asdict(config), temporary)
