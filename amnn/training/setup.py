"""This module builds the objects of a run from its configuration."""

import copy
import glob
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amnn.conversion.convert import convert
from amnn.fusion.fuse import fuse
from amnn.methods.calibration.calibrate import Calibration, calibrate_layers
from amnn.methods.hand_made import Survey
from amnn.methods.retraining.recipe import fused_where_possible, logits, recipe_optimizers, use_recipe_quantization
from amnn.methods.trainables import freeze, penalty, trainable_multipliers
from amnn.methods.unit_costs import UnitCosts
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.families import exact_like, with_room_to_learn
from amnn.multipliers.learned import LearnedMultiplier
from amnn.multipliers.trainable import TrainableMultiplier
from amnn.nn.approximate import approximate_layers
from amnn.quantization.config import QuantConfig
from amnn.running.modes import evaluating
from amnn.training.config import Config, Target, build, parameters_of
from amnn.training.data.splits import Data, shuffled
from amnn.training.folders.checkpoints import load_weights

_SURVEY_BATCHES = 2


def choose_device(name: str) -> torch.device:
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
        if device == torch.device("cuda") and "LOCAL_RANK" in os.environ:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        device = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device={name} cannot be used: {error}") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def check_bf16(config: Config, device: torch.device) -> None:
    if config.bf16 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        warnings.warn("this GPU only emulates bfloat16, which is slow; pass bf16=false", stacklevel=2)


def _built_model(target: Target, data: Data) -> Any:
    """Returns the configured model. A factory gets the data's `channels` and `classes` if it takes them."""
    sizes = {"channels": len(data.mean), "classes": data.classes}
    parameters = parameters_of("model", target)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        with suppress(ValueError):  # such as timm's, which hands them to a class that refuses them
            return build("model", target, **sizes)
    return build("model", target, **{name: size for name, size in sizes.items() if name in parameters})


def _check_scores(model: nn.Module, data: Data) -> None:
    example = data.example(2)
    try:
        with evaluating(model):
            scores = logits(model(example))
    except (RuntimeError, AssertionError, TypeError, ValueError, IndexError) as error:
        batch = f"{example.dtype} of shape {[*example.shape]}"
        if example.dim() == 3:
            batch += " (for an .npz of grey images, pass data.images=true)"
        raise ValueError(f"the model cannot run on this data, of which two inputs are {batch}: {error}") from error
    if not isinstance(scores, Tensor) or scores.dim() != 2 or scores.shape[1] < data.classes:
        returned = f"the shape {[*scores.shape]}" if isinstance(scores, Tensor) else type(scores).__name__
        raise ValueError(f"the model must give a score for each of {data.classes} classes, but gives {returned}")


def float_model(config: Config, data: Data) -> nn.Module:
    """Returns the float model, and makes `data.layout` channels last unless the model cannot run that way."""
    options = dict(config.model)
    weights = options.pop("weights", None)
    model = _built_model(options, data)
    if not isinstance(model, nn.Module):
        raise ValueError(f"model: {options['_target_']} gives a {type(model).__name__}, not a torch module")
    if weights is not None:
        load_weights(model, Path(weights))
    model = (fuse(model) if config.fuse else model).to(data.mean.device)
    try:
        _check_scores(model.to(memory_format=data.layout), data)
    except (ValueError, RuntimeError):
        data.layout = torch.contiguous_format
        for parameter in model.parameters():
            parameter.data = parameter.data.clone(memory_format=data.layout)
        _check_scores(model, data)
    return model


def comes_with_weights(config: Config) -> bool:
    """Returns whether the model has weights, by the keys that amnn, timm and Hugging Face have for that."""
    keys = "weights", "pretrained", "checkpoint_path", "pretrained_model_name_or_path"
    return any(config.model.get(key) for key in keys)


def is_circuit(multiplier: nn.Module) -> bool:
    """Returns whether it is trained and then frozen, so that the weights can be retrained for its discrete result."""
    return isinstance(multiplier, TrainableMultiplier) and not isinstance(multiplier, LearnedMultiplier)


def quantization(config: Config) -> QuantConfig:
    """Returns the config group `quant` as an object."""
    try:
        return QuantConfig(**config.quant)
    except TypeError as error:
        raise ValueError(f"quant: {error}") from error


def uses_table_scheme(config: Config) -> bool:
    """Returns whether the configuration names the table scheme, or leaves the recipe free to choose it."""
    quant = quantization(config)
    is_left_open = quant.weight_scheme is None and not quant.skip_zeros and config.convert.gradient == "ste"
    return is_left_open or quant.weight_scheme == "table"


def is_overridden(layer: str, config: Config) -> bool:
    return any(fnmatchcase(layer, pattern) for pattern in config.convert.overrides)


def configured_multiplier(layer: str, config: Config) -> BaseMultiplier:
    """Returns the multiplier that a layer without an override begins with."""
    targets = [target for pattern, target in config.convert.layers.items() if fnmatchcase(layer, pattern)]
    return build("convert.layers", targets[0]) if targets else build("multiplier", config.multiplier)


def learnable(fixed: BaseMultiplier, config: Config) -> BaseMultiplier:
    if uses_table_scheme(config):
        fixed = with_room_to_learn(fixed, config.retrain.table_bits)
    return build("retrain.table", {"_target_": "amnn.LearnedMultiplier", **config.retrain.table}, fixed)


def converted(model: nn.Module, config: Config) -> nn.Module:
    """Converts the model as the configuration says, and freezes what `retrain.learn` leaves out."""
    quant = quantization(config)

    def multiplier(key: str, target: Target) -> BaseMultiplier:
        fixed = build(key, target)
        if is_circuit(fixed) and config.retrain.learn != "both" and "retrain.learn" not in config.left_open:
            raise ValueError(f"a learned circuit needs retrain.learn=both, not {config.retrain.learn}")
        is_override = key.startswith("convert.overrides")
        held = config.retrain.learn == "weights" or (is_override and not config.retrain.learn_overrides)
        return fixed if held or isinstance(fixed, TrainableMultiplier) else learnable(fixed, config)

    if config.retrain.learn == "tables":
        model.requires_grad_(False)
    options = config.convert
    main = multiplier("multiplier", config.multiplier)
    overrides = {name: multiplier(f"convert.overrides.{name}", target) for name, target in options.overrides.items()}
    by_target: dict[str, BaseMultiplier] = {}
    for name, target in options.layers.items():
        if repr(target) not in by_target:
            by_target[repr(target)] = multiplier(f"convert.layers.{name}", target)
        overrides.setdefault(name, by_target[repr(target)])
    gradient = build("convert.gradient", options.gradient) if isinstance(options.gradient, dict) else options.gradient
    return convert(
        model,
        main,
        skip=options.skip,
        overrides=overrides,
        quant=quant,
        gradient=gradient,
        kinds=options.kinds,
        share=options.share,
        kernel=options.kernel,
        fold_bn=options.fold_bn,
        adder=None if config.adder is None else build("adder", config.adder),
    )


def approximate(model: nn.Module, config: Config) -> nn.Module:
    """Converts the model, and gives it the quantization with which it will be retrained."""
    use_recipe_quantization(converted(model, config), expects_other_tables=config.realize.budget() is not None)
    return model


def with_exact_multipliers(model: nn.Module) -> nn.Module:
    """Returns a copy of a converted model with the exact multipliers of the same operands, and with exact sums."""
    twin = copy.deepcopy(model)
    exact_of = cache(exact_like)
    for layer in approximate_layers(twin).values():
        layer.adder = None
        layer.multiplier = exact_of(layer.multiplier)
    return twin


def penalties(model: nn.Module, config: Config) -> list[tuple[float, Callable[[], Tensor]]]:
    """Returns the penalties of the learned circuits and of the learned tables, each with its weight in the loss."""
    trainables = trainable_multipliers(model)
    circuits = nn.ModuleList(multiplier for multiplier in trainables if is_circuit(multiplier))
    tables = nn.ModuleList(multiplier for multiplier in trainables if not is_circuit(multiplier))
    weighted = (config.retrain.area_penalty, circuits), (config.retrain.distance_penalty, tables)
    return [(weight, partial(penalty, group)) for weight, group in weighted if weight and group]


def freeze_circuits(model: nn.Module) -> None:
    freeze(nn.ModuleList(layer for layer in approximate_layers(model).values() if is_circuit(layer.multiplier)))


def calibration_inputs(config: Config, data: Data, batches: int) -> Iterator[Tensor]:
    order = shuffled(data.train, config.batch_size, config.seed)[:batches]
    return (data.normalized(images) for images, _ in data.train.batches(order))


def calibrate_on(model: nn.Module, config: Config, data: Data, batches: int) -> None:
    """Calibrates the model. All ranks see the same batches."""
    inputs = calibration_inputs(config, data, batches)
    calibration = Calibration(model, inputs, config.calibration.method, config.calibration.percentile)
    calibrate_layers(model, calibration, ranks_may_differ=False)


def survey_of(float_model: nn.Module, config: Config, data: Data, costs: UnitCosts) -> Survey:
    """Returns the float model on exact multipliers. Every seed gets the same batches, and so the same costs."""
    model = converted(copy.deepcopy(float_model), config)
    kept = [glob.escape(name) for name in approximate_layers(model) if is_overridden(name, config)]
    return Survey(model, calibration_inputs(replace(config, seed=0), data, _SURVEY_BATCHES), kept, costs)


def optimizers(
    model: nn.Module, key: str, target: Target, table_lr: float | None = None, range_lr: float = 0.0
) -> list[Optimizer]:
    """Returns the recipe's optimizers, with the configured one for the weights."""
    if "fused" in parameters_of(key, target):
        target = {**fused_where_possible(model), **target}
    return recipe_optimizers(model, partial(build, key, target), range_lr, table_lr)
