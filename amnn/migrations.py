"""Everything that opens what earlier releases stored.

Version 1 of each format is that of commit 253ba8c. Version 2 of exports, checkpoints, states and pickled layers is that
of commit 444894a. The functions here work on plain dictionaries, before the stored object is built from them.
"""

from collections import OrderedDict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

# Up to this version, attention gave each feature of the values a scale and never used the table scheme. A layer whose
# parent called `F.linear` on its weight stayed exact.
EARLIER_ARITHMETIC = 2
EARLIER_DEFAULT_KINDS = "conv", "linear"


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
        if (gradient_tables := modules.pop("_own_gradients", None)) is not None:
            state.pop("_estimator", None)
            modules["_estimator"] = gradient_tables
    if version <= 2:
        quant = replace(state["quant"], ranges=state["quant"].ranges or "moving")
        state.update(quant=quant, asked_quant=quant, equalizer=None, arithmetic_version=EARLIER_ARITHMETIC)
        activation_range._buffers["extremes"] = torch.zeros_like(activation_range.bounds)
        for name, buffer in new_weight_range._buffers.items():
            modules["weight_range"]._buffers.setdefault(name, buffer)


def is_token_range(bounds: Tensor) -> bool:
    """Whether an earlier release could have stored these bounds under token ranges."""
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
