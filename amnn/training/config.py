"""This module holds the schema of a run's configuration. configs/train.yaml holds the defaults."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter, signature
from typing import Any, cast

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from amnn.hardware.search.budgets import Budget
from amnn.hardware.unit.array import Unit

Target = dict[str, Any]  # `_target_` and its arguments


@dataclass
class Pretrain:
    epochs: int
    always: bool
    optimizer: Target


@dataclass
class Convert:
    skip: list[str]
    overrides: dict[str, Any]
    layers: dict[str, Any]
    kinds: list[str]
    share: bool
    gradient: Any
    kernel: str
    fold_bn: bool


@dataclass
class Calibration:
    method: str
    percentile: float
    batches: int


@dataclass
class Retrain:
    epochs: int
    learn: str | None
    schedule: str
    table_lr: float | None
    table: dict[str, Any]
    distillation: float
    distance_penalty: float
    area_penalty: float
    circuit_share: float
    range_lr: float
    learn_overrides: bool | None
    table_bits: int


@dataclass
class Realize:
    energy_fj: float | None
    unit_area_um2: float | None
    area_um2: float | None
    lane: bool
    rounds: int
    effort: float
    time_limit: float | None

    def budget(self) -> Budget | None:
        """Returns the budget, or None if the table is to stay as it is."""
        limits = {
            "unit_energy_fj": self.energy_fj,
            "unit_area_um2": self.unit_area_um2,
            "lane_area_um2" if self.lane else "area_um2": self.area_um2,
        }
        budgets = [Budget(figure, limit) for figure, limit in limits.items() if limit is not None]
        if len(budgets) > 1:
            raise ValueError("realize takes one budget: energy_fj, unit_area_um2 or area_um2; set the others to null")
        return budgets[0] if budgets else None


@dataclass
class Hardware:
    verilog: bool
    cost: bool
    liberty: Any  # a path, or a list of them
    unit: dict[str, Any]
    power: str | None
    baseline: Target | None
    integer: bool
    activation_bits: int | None
    accumulator_bits: int | None

    def built_unit(self) -> Unit:
        """Returns the unit that `unit` describes."""
        try:
            return Unit(**self.unit)
        except (TypeError, ValueError) as error:
            raise ValueError(f"hardware.unit: {error}") from error


@dataclass
class Config:
    model: Target
    data: Target
    multiplier: Target
    quant: dict[str, Any]
    optimizer: Target
    output_dir: str
    overwrite: bool
    resume: bool
    checkpoint_steps: int
    keep: str
    seed: int
    device: str
    execution: str
    bf16: bool
    fuse: bool
    batch_size: int
    eval_batch_size: int
    pretrain: Pretrain
    convert: Convert
    calibration: Calibration
    retrain: Retrain
    hardware: Hardware
    realize: Realize
    adder: Target | None = field(default=None, kw_only=True)  # None stands for exact sums
    starter_multiplier: Target | None = field(default=None, kw_only=True)  # what `multiplier` is if nobody chose one
    left_open: list[str] = field(default_factory=list, kw_only=True)  # the keys that `validated` has filled in


@dataclass
class Screen:
    multipliers: str
    sensitivity: bool
    budget: float | None
    goal: str


@dataclass
class ScreenConfig(Config):
    screen: Screen


@dataclass
class Front:
    budgets: list[float]
    goal: str
    files: list[str]
    named: list[str]
    seeds: int
    rivals: int
    starts: int
    per_layer: list[float]
    jobs: int


@dataclass
class FrontConfig(Config):
    front: Front


_CHOICES = {
    "execution": ("auto", "eager", "graph", "compile"),
    "retrain.learn": ("weights", "tables", "both", None),
    "keep": ("best", "last"),
    "retrain.schedule": ("cosine", "thirds"),
}
_AT_LEAST = {
    "batch_size": 1,
    "eval_batch_size": 1,
    "calibration.batches": 1,
    "pretrain.epochs": 0,
    "retrain.epochs": 0,
    "seed": 0,
    "retrain.range_lr": 0,
    "retrain.distillation": 0,
    "checkpoint_steps": 1,
    "retrain.distance_penalty": 0,
    "retrain.area_penalty": 0,
    "retrain.circuit_share": 0,
    "realize.rounds": 1,
}


def _settle_learning(config: Config) -> None:
    """Holds a multiplier that the user chose fixed, unless it is trainable or a circuit is to be searched for it."""
    retrain = config.retrain
    if retrain.learn_overrides is None:
        config.left_open.append("retrain.learn_overrides")
        retrain.learn_overrides = retrain.learn is not None
    if retrain.learn is None:
        config.left_open.append("retrain.learn")
        is_chosen = config.multiplier != config.starter_multiplier or bool(config.convert.layers)
        retrain.learn = "weights" if is_chosen and config.realize.budget() is None else "both"


def validated(raw: DictConfig, schema: type[Config] = Config) -> Any:
    """Rejects unknown keys, also those added with `+` or in a file, and values of the wrong kind."""
    if "experiment" in raw:
        raise ValueError(
            "an experiment file needs `# @package _global_` as its very first line, without a byte-order mark"
        )
    try:
        if isinstance(raw.get("output_dir"), float):
            warnings.warn(f"output_dir is the number {raw.output_dir}; quote it to keep its spelling", stacklevel=2)
        merged = OmegaConf.merge(
            OmegaConf.structured(schema), OmegaConf.to_container(raw, resolve=True, throw_on_missing=True)
        )
        config = cast(Config, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise ValueError(f"config key {error.full_key!r}: {str(error).splitlines()[0]}") from error
    for key, choices in _CHOICES.items():
        value = OmegaConf.select(merged, key)
        if value not in choices:
            raise ValueError(f"{key} is {value!r}; choose from {', '.join(map(str, choices))}")
    if config.retrain.distillation > 1:
        raise ValueError(f"retrain.distillation is a share of the loss, not {config.retrain.distillation}")
    for key, value in vars(config.realize).items():
        if isinstance(value, float) and not value > 0:
            raise ValueError(f"realize.{key} must be positive, not {value}")
    for key, least in _AT_LEAST.items():
        value = OmegaConf.select(merged, key)
        if value < least:
            raise ValueError(f"{key} must be at least {least}, not {value}")
    config.realize.budget()
    config.hardware.built_unit()
    _settle_learning(config)
    return config


def _factory_of(key: str, target: Target) -> partial[Any]:
    """Returns a `_target_`, with the arguments that the configuration gives it."""
    if not isinstance(target, dict) or "_target_" not in target:
        raise ValueError(f"{key} needs a _target_, but is {target!r}")
    try:
        return instantiate(target, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise ValueError(f"{key}: {error.__cause__ or error}") from error


def parameters_of(key: str, target: Target) -> Mapping[str, Parameter]:
    return signature(_factory_of(key, target).func).parameters


def build(key: str, target: Target, *arguments: Any, **options: Any) -> Any:
    """Calls a `_target_`. An error names the config key and the cause."""
    factory = _factory_of(key, target)
    try:
        return factory(*arguments, **options)
    except (TypeError, ValueError, OSError) as error:
        raise ValueError(f"{key}: {error}") from error
