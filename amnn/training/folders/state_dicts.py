"""This module finds a model's weights in the wrappers, and under the prefixes, that training scripts save."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_USUAL_PLACES = "model.", "state_dict.", ""
_ADDED_BY_CONVERSION = frozenset(
    {"multiplier", "activation_range", "weight_range", "equalizer", "correction", "_extra_state"}
)


def _flattened(contents: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Returns the tensors of nested dictionaries under their whole names.

    A wrapper's key becomes one more prefix. torch.compile's prefix may stand anywhere in a name.
    """
    for key, value in contents.items():
        if isinstance(value, dict) and prefix.count(".") < 4:
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            yield f"{prefix}{key}".replace("_orig_mod.", ""), value


def _prefix(tensors: dict[str, Tensor], names: set[str]) -> str:
    """Returns the prefix under which the most of the names are found."""
    counts = Counter(
        key[:start]
        for key in tensors
        for start in [0, *(i + 1 for i, c in enumerate(key) if c == ".")]
        if key[start:] in names
    )
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())] or [""]
    usual = [prefix for place in _USUAL_PLACES for prefix in best if prefix in (place, f"{place}module.")]
    if len(best) > 1 and not usual and counts[best[0]] == len(names):
        raise ValueError(f"it holds the model under each of {best}; save the one you mean alone")
    return (usual or best)[0]


def float_state(contents: dict[str, Any], model: nn.Module) -> dict[str, Tensor]:
    """Returns the state for `model.load_state_dict`. Any tables and ranges are left out."""
    tensors = dict(_flattened(contents))
    model_state = model.state_dict(keep_vars=True)
    prefix = _prefix(tensors, {key for key in model_state if not key.endswith("num_batches_tracked")})
    state = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
    state = {
        key: value for key, value in state.items() if key in model_state or not _ADDED_BY_CONVERSION & {*key.split(".")}
    }
    tied = {
        id(model_state[key]): value for key, value in state.items() if key in model_state
    }  # safetensors stores those once
    return {key: tied[id(value)] for key, value in model_state.items() if id(value) in tied} | state
