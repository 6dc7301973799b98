"""This module holds everything that opens what earlier releases stored.

Version 1 of each format is that of commit 253ba8c. Version 2 of exports, checkpoints, states and pickled layers is that
of commit 444894a. The functions here work on plain dictionaries, before the stored object is built from them.
"""

import sys
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

# Up to this version, attention gave each feature of the values a scale and never used the table scheme. A layer whose
# parent called `F.linear` on its weight stayed exact.
EARLIER_ARITHMETIC = 2
EARLIER_DEFAULT_KINDS = "conv", "linear"

# Pickles name classes and functions by their module. Each row has an earlier module, some of its names, and their
# present module. A name that has changed too is followed by the present one.
_MOVED_NAMES = [
    ("amnn.fuse", "_Rewritten", "amnn.fusion.fuse"),
    ("amnn.integer.model", "IntegerModel", "amnn.deploy.integer.model"),
    ("amnn.integer.model", "Step", "amnn.deploy.integer.steps"),
    ("amnn.multipliers.costing", "Cost", "amnn.hardware.cost.models"),
    ("amnn.nn.approximate", "_GradientTables:GivenTables", "amnn.functional.estimators"),
    ("amnn.nn.attention", "PartitionAttention:MaxVitAttention", "amnn.conversion.written_attention"),
    ("amnn.nn.derived", "_blank:new_instance", "amnn.fusion.combined_classes"),
    ("amnn.nn.derived", "OwnForward", "amnn.conversion.own_forward"),
    ("amnn.nn.own_forward", "OwnForward BorrowedWeights", "amnn.conversion.own_forward"),
    ("amnn.nn.norms", "RMSNorm GroupNorm BatchNorm2d ReflectionPad2d Conv2d", "amnn.fusion.modules"),
    ("amnn.nn.norms", "FoldedNorm", "amnn.fusion.modules"),
    ("amnn.nn.norms", "ActivationAlone", __name__),
    ("amnn.nn.written_attention", "WrittenAttention", "amnn.conversion.written_attention"),
    ("amnn.ops.geometry", "Padding Geometry Sliding", "amnn.kernels.geometry"),
    ("amnn.ops.settings", "CodeFormat TableFormat FactorLayout", "amnn.kernels.settings"),
    ("amnn.assign", "Assignment", "amnn.methods.assign"),
    ("amnn.report", "Report LayerReport", "amnn.methods.report"),
    ("amnn.screen", "Screened", "amnn.methods.screen"),
    ("amnn.state_check", "_check_state", "amnn.conversion.state_check"),
]

# How a run behaved whose configuration lacks one of these keys.
_RECIPE_BEFORE_KEYS: dict[str, Any] = {
    "retrain.range_lr": 2e-3,
    "retrain.learn_overrides": True,
    "retrain.table_bits": 0,
    "realize.area_um2": None,
    "realize.unit_area_um2": None,
    "realize.energy_fj": None,
    "convert.layers": {},
}


class ActivationAlone(nn.Module):
    """This class stands in front of timm's folded norms in pickles of version 2, and makes each a `FoldedNorm`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self.__class__ = resolve_name("amnn.fusion.modules:FoldedNorm")


def register_moved_names() -> None:
    """Lets pickle find what has moved. Call it once, when all of amnn's present modules have been imported."""
    for earlier_module, names, present_module in _MOVED_NAMES:
        for package in (earlier_module.rpartition(".")[0], earlier_module):
            sys.modules.setdefault(package, ModuleType(package))
        for entry in names.split():
            earlier_name, _, present_name = entry.partition(":")
            moved = resolve_name(f"{present_module}:{present_name or earlier_name}")
            setattr(sys.modules[earlier_module], earlier_name, moved)


def upgrade_pickled_multiplier(state: dict[str, Any]) -> None:
    """Upgrades the attributes of a pickled multiplier, in place."""
    if state.pop("needs_table_scheme", False):
        state["_is_for_table_scheme"] = True
    if "_start" in state:
        state["_non_persistent_buffers_set"].discard("_start")
    state.pop("_loading", None)
    state.pop("_saved_as", None)


def upgrade_pickled_layer(state: dict[str, Any], version: int, new_weight_range: Any) -> None:
    """Upgrades the attributes of a pickled layer, in place. `new_weight_range` has the buffers of today's."""
    modules = state["_modules"]
    activation_range = modules["activation_range"]
    if version == 1:
        state.update(label=state.pop("_name", ""), _hooks=OrderedDict(), correction=None)
        modules["weight_range"] = new_weight_range
        activation_range._parameters.setdefault("stretch", None)
        gradient_tables = modules.pop("_own_gradients", None)
        if gradient_tables is not None:
            state.pop("_estimator", None)
            modules["_estimator"] = gradient_tables
    if version <= 2:
        quant = replace(state["quant"], ranges=state["quant"].ranges or "moving")
        state.update(quant=quant, asked_quant=quant, equalizer=None, arithmetic_version=EARLIER_ARITHMETIC)
        activation_range._buffers["extremes"] = torch.zeros_like(activation_range.bounds)
        for name, buffer in new_weight_range._buffers.items():
            modules["weight_range"]._buffers.setdefault(name, buffer)


def upgrade_pickled_product(state: dict[str, Any]) -> bool:
    """Upgrades the attributes of one of attention's products in place, and returns whether they were earlier ones."""
    if "is_mix" in state:
        return False
    state["is_mix"] = state.get("label", state.get("_name", "")).endswith("mix")
    return True


def upgrade_pickled_attention(state: dict[str, Any], projections: Iterable[str]) -> None:
    """Tells the projections of a pickled attention block their width, which version 1 did not store."""
    for name in projections:
        if name in state["_modules"]:
            state["_modules"][name].features = state["embed_dim"]


def upgrade_pickled_step(state: dict[str, Any]) -> str | None:
    """Upgrades the attributes of an integer step that had no class of its own, in place, and returns its kind."""
    state.update(state.pop("options", {}))
    return state.pop("kind", None)


def is_token_range(bounds: Tensor) -> bool:
    """Returns whether an earlier release could have stored these bounds under token ranges."""
    return bounds.tolist() in ([-1, 1], [0, 1], [-1, 0])


def earlier_layer_options(state_dict: dict[str, Any], prefix: str, ranges_if_unclear: str) -> dict[str, Any]:
    """Returns what the keys of a layer's state, of version 1 or 2, show of its conversion."""
    if f"{prefix}activation_range.stretch" in state_dict:
        ranges = "learned"
    elif is_token_range(state_dict[f"{prefix}activation_range.bounds"]):
        ranges = ranges_if_unclear
    else:
        ranges = "moving"
    return {"ranges": ranges, "has_table_scheme": f"{prefix}weight_range.shares" in state_dict}


def _earlier_weight_scheme(checkpoint: dict[str, Any]) -> str | None:
    """Returns the scheme that the key `retrain.remap`, or its absence, stood for. None is what it means today."""
    config = checkpoint["config"]
    asked_for_table_scheme = config["retrain"].pop("remap", False) is True and checkpoint["version"] > 1
    if not asked_for_table_scheme:
        return "uniform"
    could_have_it = not config["quant"].get("skip_zeros") and config["convert"]["gradient"] == "ste"
    return "table" if could_have_it and checkpoint["version"] == 2 else None


def has_moved_weights(checkpoint: dict[str, Any]) -> bool:
    """Returns whether the run was moving its weights on a uniform grid, which releases up to version 2 could do."""
    config = checkpoint["config"]
    remap = config["retrain"].get("remap")
    if not remap or checkpoint["phase"] != "retrain" or config["retrain"]["learn"] != "weights":
        return False
    return not any(key.endswith("weight_range.shares") for key in checkpoint["model"])


def settle_moved_weights(checkpoint: dict[str, Any], finished_model: dict[str, Tensor] | None) -> None:
    """Upgrades such a checkpoint in place. It holds the weights before the move, and scores from after it.

    A finished run gets the moved weights back. Any other goes on from its weights, and forgets its best epoch.
    """
    checkpoint.update(best={}, best_accuracy=-1.0)
    if finished_model is not None:
        checkpoint["model"] = finished_model


def _earlier_defaults(saved: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
    """Returns the saved values of the keys that the user has left at a default which version 2 did not have."""
    kept = {key: saved["retrain"].get(key.removeprefix("retrain."), True) for key in present["left_open"]}
    if present["calibration"]["method"] == "auto":
        kept["calibration.method"] = saved["calibration"]["method"]
    if present["convert"]["kinds"] == ["all"] and saved["convert"]["kinds"] == list(EARLIER_DEFAULT_KINDS):
        kept["convert.kinds"] = saved["convert"]["kinds"]
    if present["data"].get("first_label", 0) is None:
        kept["data.first_label"] = saved["data"].get("first_label", 0)
    return kept


def upgrade_checkpoint(checkpoint: dict[str, Any], present_config: dict[str, Any]) -> None:
    """Upgrades a run's checkpoint in place. Its `kept` then has the config keys that hold the run to its own recipe."""
    saved_config = checkpoint["config"]
    kept = checkpoint.setdefault("kept", {})
    kept.pop("retrain.remap", None)
    for key, value in _RECIPE_BEFORE_KEYS.items():
        section, name = key.split(".")
        if name not in saved_config.get(section, {}):
            kept[key] = value
    if checkpoint["version"] <= 2:
        kept |= _earlier_defaults(saved_config, present_config)
    if checkpoint["version"] <= 2 or "remap" in saved_config["retrain"]:
        weight_scheme = _earlier_weight_scheme(checkpoint)
        scheme = saved_config["quant"]["scheme"]
        x_scheme, named_scheme = scheme if isinstance(scheme, list) else (scheme, scheme)
        if weight_scheme and named_scheme is None:
            saved_config["quant"]["scheme"] = [x_scheme, weight_scheme]
            if present_config["quant"]["scheme"] == scheme:
                kept["quant.scheme"] = [x_scheme, weight_scheme]


def upgrade_front(front: dict[str, Any]) -> None:
    """Upgrades the contents of front.json in place. Version 1 had budgets for the lane's area, and one seed."""
    if front["version"] == 1:
        for entry in front["budgets"]:
            entry["goal"] = "lane area"
