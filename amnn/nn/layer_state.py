"""This module defines how an approximate layer describes its conversion in a state_dict, and how it takes a state."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from amnn.adders.adder import adder_from
from amnn.multipliers.base import kinds_of
from amnn.nn.correction import Correction
from amnn.quantization.config import code_formats
from amnn.quantization.equalizer import Equalizer
from amnn.storage import migrations
from amnn.storage.files import check_version
from amnn.storage.packing import EXTRA_STATE, unpacked

if TYPE_CHECKING:
    from amnn.nn.approximate import ApproximateLayer

STATE_VERSION = 3
BOUNDS_KEY = "activation_range.bounds"  # every release has stored this for each approximate layer

# The settings that decide what a state's numbers mean. The others, such as the gradient, may differ.
_COMPARED = "bits", "signed", "scheme", "granularity", "skip_zeros", "ranges", "fold_bn", "block", "numbers"


def conversion_of(layer: "ApproximateLayer") -> dict[str, Any]:
    """Returns all that `amnn.load` needs to convert a float layer into this one, besides the multiplier."""
    quant = layer.quant
    formats = code_formats(quant, layer.multiplier.table_format)
    return {
        "version": STATE_VERSION,
        "arithmetic_version": layer.arithmetic_version,
        "label": layer.label,
        "bits": list(layer.multiplier.bits),
        "signed": list(layer.multiplier.signed),
        "scheme": [codes.scheme_name for codes in formats],
        "granularity": quant.granularity,
        "skip_zeros": bool(quant.skip_zeros),
        "ranges": quant.ranges,
        "momentum": quant.momentum,
        "block": quant.block,
        "numbers": kinds_of(layer.multiplier.numbers),
        "adder": None if layer.adder is None else layer.adder.description(),
        "fold_bn": layer.has_folded_norm(),
        "share": layer.shares_multiplier,
        "gradient": layer.gradient_description(),
    }


def stored_layers(state_dict: dict[str, Any], prefix: str = "") -> list[str]:
    """Returns the prefix of each approximate layer that the state holds under this prefix."""
    return [key.removesuffix(BOUNDS_KEY) for key in state_dict if key.startswith(prefix) and key.endswith(BOUNDS_KEY)]


def stored_conversion(state_dict: dict[str, Any], prefix: str) -> dict[str, Any] | None:
    """Returns what `conversion_of` said of the layer with this prefix, if the state holds that."""
    if prefix + BOUNDS_KEY not in state_dict or prefix + EXTRA_STATE not in state_dict:
        return None
    conversion = unpacked(state_dict[prefix + EXTRA_STATE])
    check_version(conversion.get("version"), STATE_VERSION, "the layer's state")
    return conversion


def is_earlier_state(state_dict: dict[str, Any], prefix: str) -> bool:
    """Returns whether the layer was saved by a release whose states did not describe themselves."""
    return prefix + BOUNDS_KEY in state_dict and prefix + EXTRA_STATE not in state_dict


def _difference(name: str, stored: Any, present: Any) -> str:
    return f"the state has {name}={stored!r}, but the model has {name}={present!r}"


def differences(layer: "ApproximateLayer", state_dict: dict[str, Any], prefix: str, earlier_ranges: str) -> list[str]:
    """Returns a phrase for each setting of the layer that contradicts the state.

    `earlier_ranges` are those of an earlier release's state whose bounds fit both token ranges and moving ones.
    """
    if is_earlier_state(state_dict, prefix):
        shown = migrations.earlier_layer_options(state_dict, prefix, earlier_ranges)
        asked = layer.asked_quant
        conflicts = []
        if asked.ranges not in (None, shown["ranges"]):
            conflicts.append(_difference("ranges", shown["ranges"], asked.ranges))
        was_uniform = layer.export_kind == "attention"
        if asked.weight_scheme and not was_uniform and (asked.weight_scheme == "table") != shown["has_table_scheme"]:
            stored_scheme = "table" if shown["has_table_scheme"] else "uniform"
            conflicts.append(_difference("the weight's scheme", stored_scheme, asked.weight_scheme))
        return conflicts
    try:
        stored = stored_conversion(state_dict, prefix)
    except ValueError as error:
        return [str(error)]
    if stored is None:
        return []
    present = conversion_of(layer)
    pairs = {name: (stored.get(name), present[name]) for name in _COMPARED}
    pairs["adder"] = adder_from(stored.get("adder")), layer.adder
    return [_difference(name, *pair) for name, pair in pairs.items() if pair[0] != pair[1]]


def follow_earlier_state(
    layer: "ApproximateLayer", state_dict: dict[str, Any], prefix: str, earlier_ranges: str
) -> None:
    """Makes the choices that the user left open as the release that saved the state made them."""
    shown = migrations.earlier_layer_options(state_dict, prefix, earlier_ranges)
    quant = replace(layer.asked_quant, ranges=shown["ranges"])
    if shown["has_table_scheme"]:
        quant = quant.with_weight_scheme("table")
    elif quant.weight_scheme in (None, "table"):
        quant = quant.with_weight_scheme("symmetric" if layer.multiplier.signed.weight else "affine")
    layer.use_quant(quant)
    layer.arithmetic_version = migrations.EARLIER_ARITHMETIC
    state_dict[prefix + EXTRA_STATE] = layer.get_extra_state()
    state_dict[f"{prefix}activation_range.extremes"] = torch.zeros_like(layer.activation_range.extremes)
    state_dict[f"{prefix}weight_range.float_sample"] = torch.zeros_like(layer.weight_range.float_sample)


def make_room(layer: "ApproximateLayer", state_dict: dict[str, Any], prefix: str) -> None:
    """Gives the layer just those optional tensors that the state has. Present ones stay, for CUDA graphs' sake."""
    device = layer.activation_range.bounds.device

    def room(key: str) -> Tensor | None:
        stored = state_dict.get(prefix + key)
        return None if stored is None else torch.empty_like(stored, dtype=torch.float32, device=device)

    def has_same_keys(name: str) -> bool:
        module = getattr(layer, name)
        own_keys = set() if module is None else set(module.state_dict(prefix=f"{prefix}{name}."))
        return own_keys == {key for key in state_dict if key.startswith(f"{prefix}{name}.")}

    if not has_same_keys("correction"):
        is_corrected = f"{prefix}correction.gain" in state_dict
        layer.set_correction(Correction(layer.outputs(), device, room("correction.nudge")) if is_corrected else None)
    if not has_same_keys("equalizer"):
        gain = room("equalizer.gain")
        layer.set_equalizer(None if gain is None else Equalizer(gain, room("equalizer.shift")))
    if (layer.weight_range.clipping is None) == (f"{prefix}weight_range.clipping" in state_dict):
        layer.weight_range.clipping = room("weight_range.clipping")
