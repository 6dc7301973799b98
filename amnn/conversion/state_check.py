"""This module compares a whole state with a converted model before any of it is loaded."""

from typing import Any

from torch import nn

from amnn.conversion.sites import Site, sites_of
from amnn.nn import layer_state
from amnn.nn.approximate import ApproximateLayer
from amnn.storage import migrations

_SHOWN_PROBLEMS = 4


def check_states_of(model: nn.Module) -> None:
    """Makes the model refuse the state of another conversion, while it is still unchanged."""
    if not vars(model).get("_checks_states"):
        vars(model)["_checks_states"] = True
        model.register_load_state_dict_pre_hook(_check_state)


def _prefixed(prefix: str, name: str) -> str:
    return f"{prefix}{name}." if name else prefix


def _holds_float_layer(state_dict: dict[str, Any], site: Site, layer_prefix: str) -> bool:
    """Returns whether the state has the site's float parameters, and so is not just a part that leaves the site out."""
    if site.child is not None:
        layer_prefix = layer_prefix.removesuffix(f"{site.child}.")
        if next(site.module.parameters(), None) is None:
            return True
    return any(key.startswith(layer_prefix) for key in state_dict)


def _check_state(model: nn.Module, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
    stored = layer_state.stored_layers(state_dict, prefix)
    if not stored:  # it is a float model's
        return
    is_earlier = all(layer_state.is_earlier_state(state_dict, layer_prefix) for layer_prefix in stored)
    looks_like_token_ranges = is_earlier and all(
        migrations.is_token_range(state_dict[layer_prefix + layer_state.BOUNDS_KEY]) for layer_prefix in stored
    )

    problems = []
    to_revert = []
    to_load: list[tuple[ApproximateLayer, str, str]] = []
    for site, names in sites_of(model).items():
        layer_prefix = _prefixed(prefix, names[0])
        is_stored = layer_prefix + layer_state.BOUNDS_KEY in state_dict
        if not site.is_converted():
            if is_stored:
                problems.append(f"{names[0]} is approximate in the state, but exact in the model")
            continue
        layer = site.converted()
        if is_stored:
            # A single layer's moving range may well be [0, 1].
            is_token = layer.asked_quant.ranges == "token" or (looks_like_token_ranges and len(stored) > 1)
            earlier_ranges = "token" if is_token else "moving"
            conflicts = layer_state.differences(layer, state_dict, layer_prefix, earlier_ranges)
            problems += [f"{names[0]}: {difference}" for difference in conflicts]
            to_load.append((layer, layer_prefix, earlier_ranges))
        elif is_earlier and site.kind not in migrations.EARLIER_DEFAULT_KINDS and layer.is_converted_by_default:
            to_revert.append(site)
        elif _holds_float_layer(state_dict, site, layer_prefix):
            problems.append(f"{names[0]} is exact in the state, but approximate in the model")
    problems += ["its parametrized layers of other kinds were exact" for site in to_revert if not site.can_revert()][:1]
    if problems:
        more = f"; and {len(problems) - _SHOWN_PROBLEMS} more" if len(problems) > _SHOWN_PROBLEMS else ""
        raise RuntimeError(
            f"the state is that of another conversion: {'; '.join(problems[:_SHOWN_PROBLEMS])}{more}. "
            "Convert the model as the state says, or let amnn.load do that"
        )

    for site in to_revert:
        site.revert()
    for layer, layer_prefix, earlier_ranges in to_load:
        layer.expect_state(load_errors=arguments[-1])
        if is_earlier:
            layer_state.follow_earlier_state(layer, state_dict, layer_prefix, earlier_ranges)
