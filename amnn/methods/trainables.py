"""This module holds `amnn.penalty` and `amnn.freeze`, which act on a model's trainable multipliers."""

from collections.abc import Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amnn.kernels.numbers.stairs import Stairs
from amnn.kernels.settings import SCALE
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.learned_levels import LearnedLevels
from amnn.multipliers.trainable import TrainableMultiplier
from amnn.nn.approximate import ApproximateLayer, approximate_layers
from amnn.nn.correction import Correction
from amnn.running.modes import model_device

Model = TypeVar("Model", bound=nn.Module)

_MARGIN = 1e-4  # between a nudged weight and a threshold, as a share of the largest level


def trainable_multipliers(model: nn.Module) -> list[TrainableMultiplier]:
    """Returns each trainable multiplier once, however many layers share it."""
    return [module for module in model.modules() if isinstance(module, TrainableMultiplier)]


def penalty(model: nn.Module) -> Tensor:
    """Returns the sum of `penalty()` over the model's distinct trainable multipliers.

    Add a multiple of it to the loss.
    """
    terms = [multiplier.penalty() for multiplier in trainable_multipliers(model)]
    return sum(terms[1:], terms[0]) if terms else torch.zeros((), device=model_device(model))


def _nudge_that_keeps_codes(layer: ApproximateLayer, frozen: BaseMultiplier) -> Tensor | None:
    """Returns what must be added to the weights so that they keep their codes among the frozen levels, if anything.

    Training leaves many weights just beside a threshold, so the least move of that would give all of them another code.
    """
    parameters = layer.own_parameters()
    if frozen.numbers is None or parameters is None or not layer.activation_range.is_set():
        return None
    call = layer.describe(None, *parameters)
    before, after = (
        Stairs(*cast(Tensor, multiplier.for_kernels(call.weight.device).w_stairs))
        for multiplier in (layer.multiplier, frozen)
    )
    scales = layer.quantized(call).w.grids[:, :, None, None, SCALE]
    positions = (call.weight.float() / scales).contiguous()
    steps = torch.bucketize(positions, before.thresholds)
    borders = F.pad(after.thresholds, (1, 0), value=-torch.inf) * (before.ends[2] / after.ends[2])
    margin = _MARGIN * before.ends[2]
    if torch.equal(steps, torch.bucketize(positions, borders[1:])):
        return None
    return (positions.clamp(borders[steps] + margin, borders[steps + 1] - margin) - positions) * scales


@torch.no_grad()
def give_frozen(layer: ApproximateLayer, frozen: BaseMultiplier) -> None:
    """Gives the layer the fixed result of its trainable multiplier. Each weight keeps its code."""
    nudge = _nudge_that_keeps_codes(layer, frozen)
    layer.replace_frozen(frozen)
    if nudge is None:
        return
    correction = layer.correction or Correction(len(nudge), nudge.device)
    nudge = nudge / correction.gain[:, None, None, None]
    correction.nudge = nudge if correction.nudge is None else correction.nudge + nudge
    layer.set_correction(correction)


@torch.no_grad()
def _weight_usage(layer: ApproximateLayer) -> Tensor | None:
    """Returns the layer's `weight_usage` for `LearnedLevels.freeze`, if it can quantize its weights yet."""
    parameters = layer.own_parameters()
    if parameters is None or not layer.activation_range.is_set():
        return None
    indices = layer.quantized(layer.describe(None, *parameters)).w.indices.flatten(1).cpu()
    columns = layer.multiplier.table_format.columns
    shares = torch.stack([row.bincount(minlength=columns) for row in indices]).double() / indices.shape[1]
    return shares.T @ shares / len(shares)


def _fixed_result(multiplier: TrainableMultiplier, layers: Iterable[ApproximateLayer]) -> Any:
    """Freezes one multiplier. Learned levels are rounded to suit the weights of the layers that use them."""
    if not isinstance(multiplier, LearnedLevels):
        return multiplier.freeze()
    by_layer = [_weight_usage(layer) for layer in layers if layer.multiplier is multiplier]
    known = [usage for usage in by_layer if usage is not None]
    return multiplier.freeze(torch.stack(known).mean(0).numpy() if known else None)


def freeze(model: Model) -> Model:
    """Replaces each trainable multiplier by its fixed result, in place, and returns the model.

    Layers that shared one go on sharing, and keep their ranges and corrections. On an error the model is unchanged.
    """
    layers = approximate_layers(model).values()
    frozen: dict[Any, Any] = {
        multiplier: _fixed_result(multiplier, layers) for multiplier in trainable_multipliers(model)
    }
    for trainable, fixed in frozen.items():
        if not isinstance(fixed, BaseMultiplier) or fixed.table_format.shape != trainable.table_format.shape:
            raise TypeError(f"{type(trainable).__name__}.freeze must return a Multiplier of the same widths")
        if not type(trainable).freeze.__module__.startswith("amnn."):  # amnn's own have warned already
            trainable.warn_if_unmoved()
    for layer in layers:
        if layer.multiplier in frozen:
            give_frozen(layer, frozen[layer.multiplier])
    return model
