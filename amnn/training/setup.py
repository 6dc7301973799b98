"""From a configuration to the objects of a run."""

import copy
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

from ..calibrate import Calibration, calibrate_layers
from ..convert import convert
from ..fuse import fuse
from ..multipliers import LearnedMultiplier, TrainableMultiplier, exact
from ..multipliers.base import BaseMultiplier
from ..multipliers.families import finer
from ..nn.approximate import approximate_layers
from ..nn.running import evaluating
from ..param_groups import param_groups
from ..quantization.config import QuantConfig
from ..quantization.quantizer import Quantizer
from ..trainables import freeze, penalty, trainable_multipliers
from .checkpoints import load_weights
from .config import Config, Target, build, parameters_of
from .data import Data, shuffled
from .step import logits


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
    """A factory gets the data's `channels` and `classes` if it takes them."""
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
        batch += " (for an .npz of grey images, pass data.images=true)" * (example.dim() == 3)
        raise ValueError(f"the model cannot run on this data, of which two inputs are {batch}: {error}") from error
    if not isinstance(scores, Tensor) or scores.dim() != 2 or scores.shape[1] < data.classes:
        found = f"the shape {[*scores.shape]}" if isinstance(scores, Tensor) else type(scores).__name__
        raise ValueError(f"the model must give a score for each of {data.classes} classes, but gives {found}")


def float_model(config: Config, data: Data) -> nn.Module:
    """Also settles `data.layout`: channels last, unless the model cannot run that way, as with most uses of `view`."""
    options = dict(config.model)
    weights = options.pop("weights", None)
    if not isinstance(model := _built_model(options, data), nn.Module):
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
    """By the keys that amnn, timm and Hugging Face have for that."""
    keys = "weights", "pretrained", "checkpoint_path", "pretrained_model_name_or_path"
    return any(config.model.get(key) for key in keys)


def is_circuit(multiplier: nn.Module) -> bool:
    """Whether it is trained and then frozen, so that the weights can be retrained for its discrete result."""
    return isinstance(multiplier, TrainableMultiplier) and not isinstance(multiplier, LearnedMultiplier)


def quantization(config: Config) -> QuantConfig:
    """Returns `quant`, with the table scheme where the recipe may choose it, whatever the multipliers."""
    try:
        quant = QuantConfig(**config.quant)
    except TypeError as error:
        raise ValueError(f"quant: {error}") from error
    can_choose = quant.weight_scheme is None and not quant.skip_zeros and config.convert.gradient == "ste"
    return quant.with_weight_scheme("table") if config.retrain.remap is True and can_choose else quant


def uses_table_scheme(config: Config) -> bool:
    return quantization(config).weight_scheme == "table"


def is_overridden(layer: str, config: Config) -> bool:
    return any(fnmatchcase(layer, pattern) for pattern in config.convert.overrides)


def learnable(fixed: BaseMultiplier, config: Config) -> BaseMultiplier:
    if uses_table_scheme(config) and (extra := config.retrain.table_bits - fixed.output_bits) > 0:
        fixed = finer(fixed, extra)
    return build("retrain.table", {"_target_": "amnn.LearnedMultiplier", **config.retrain.table}, fixed)


def approximate(model: nn.Module, config: Config) -> nn.Module:
    """Converts the model, and freezes what `retrain.learn` leaves out."""
    quant = quantization(config)

    def multiplier(key: str, target: Target) -> BaseMultiplier:
        fixed = build(key, target)
        if is_circuit(fixed) and config.retrain.learn != "both" and "retrain.learn" not in config.left_open:
            raise ValueError(f"a learned circuit needs retrain.learn=both, not {config.retrain.learn}")
        held = config.retrain.learn == "weights" or not (key == "multiplier" or config.retrain.learn_overrides)
        return fixed if held or isinstance(fixed, TrainableMultiplier) else learnable(fixed, config)

    if config.retrain.learn == "tables":
        model.requires_grad_(False)
    options = config.convert
    main = multiplier("multiplier", config.multiplier)
    overrides = {name: multiplier(f"convert.overrides.{name}", target) for name, target in options.overrides.items()}
    if config.realize.area_um2 is None and not any(
        own.gains_from_table_scheme() for own in (main, *overrides.values())
    ):
        quant = QuantConfig(**config.quant)
    convert(
        model,
        main,
        skip=options.skip,
        overrides=overrides,
        quant=quant,
        gradient=build("convert.gradient", options.gradient)
        if isinstance(options.gradient, dict)
        else options.gradient,
        kinds=options.kinds,
        share=options.share,
        kernel=options.kernel,
        fold_bn=options.fold_bn,
    )
    if quant.ranges is None and quant.weight_scheme == "table":
        for layer in approximate_layers(model).values():
            if layer.quant.ranges == "moving":
                layer.quant = replace(quant, ranges="learned")
    return model


def with_exact_multipliers(model: nn.Module) -> nn.Module:
    """Returns a copy of a converted model in which each multiplier is the exact one of its widths."""
    twin = copy.deepcopy(model)
    exact_of = cache(exact)
    for layer in approximate_layers(twin).values():
        layer.multiplier = exact_of(layer.multiplier.bits, layer.multiplier.signed)
    return twin


def penalties(model: nn.Module, config: Config) -> list[tuple[float, Callable[[], Tensor]]]:
    """Each with its weight in the loss."""
    weights, found = (
        {True: config.retrain.area_penalty, False: config.retrain.distance_penalty},
        trainable_multipliers(model),
    )
    groups = {circuits: nn.ModuleList(m for m in found if is_circuit(m) == circuits) for circuits in weights}
    return [
        (weights[circuits], partial(penalty, group))
        for circuits, group in groups.items()
        if weights[circuits] and group
    ]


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


def optimizers(
    model: nn.Module, key: str, target: Target, table_lr: float | None = None, range_lr: float = 0.0
) -> list[Optimizer]:
    """The configured optimizer for the weights, and Adam for ranges and tables, whose gradients vary in size."""
    own = {
        p for module in model.modules() if isinstance(module, BaseMultiplier | Quantizer) for p in module.parameters()
    }
    weights = [p for p in model.parameters() if p.requires_grad and p not in own]
    fused: dict[str, Any] = {"fused": True} if next(model.parameters()).is_cuda else {}
    result = []
    if weights:
        takes_fused = "fused" in parameters_of(key, target)
        result.append(build(key, {**fused, **target} if takes_fused else target, weights))
    if groups := [group for group in param_groups(model, range_lr, table_lr=table_lr) if group["params"][0] in own]:
        result.append(torch.optim.Adam(groups, eps=1e-15, **fused))
    return result
