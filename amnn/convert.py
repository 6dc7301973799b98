"""`amnn.convert`."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from .multipliers.base import BaseMultiplier
from .nn.approximate import ApproximateLayer, check_options
from .nn.layers import AMConv2d, AMLinear
from .quantization.config import QuantConfig

Model = TypeVar("Model", bound=nn.Module)

_KINDS: dict[str, tuple[type[nn.Module], type[nn.Module]]] = {
    "conv": (nn.Conv2d, AMConv2d),
    "linear": (nn.Linear, AMLinear),
}


def _as_list(values: str | Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _matches(names: list[str], pattern: str) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)


def convert(
    model: Model,
    multiplier: BaseMultiplier,
    *,
    skip: str | Iterable[str] = (),
    overrides: Mapping[str, BaseMultiplier] | None = None,
    quant: QuantConfig | None = None,
    gradient: str = "ste",
    kinds: str | Iterable[str] = ("conv", "linear"),
    share: bool = True,
    kernel: str = "auto",
) -> Model:
    """Makes the model's layers approximate, in place, and returns it. On an error the model is unchanged.

    Layers stay the same objects, with their parameters, hooks and mode. Layers that are approximate already get the
    new multiplier and options, and keep their ranges.

    Args:
        skip: `fnmatchcase` patterns on full module names; these layers stay as they are.
        overrides: a multiplier for the layers that match a pattern. `skip` wins, then the first match.
        kinds: which of "conv" and "linear" to convert.
        share: if false, each layer gets a copy of its multiplier.
    """
    skip, kinds, overrides = _as_list(skip), _as_list(kinds), dict(overrides or {})
    if not kinds or set(kinds) - set(_KINDS):
        raise ValueError(f"kinds must name some of {', '.join(_KINDS)}, not {kinds}")
    for candidate in (multiplier, *overrides.values()):
        check_options(candidate, quant, gradient, kernel)

    aliases: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, tuple(_KINDS[kind][0] for kind in kinds)):
            aliases.setdefault(module, []).append(name)
    if not aliases:
        raise ValueError(f"the model has no layer of the kinds {kinds}")
    every_name = [name for names in aliases.values() for name in names]
    for option, patterns in (("skip", skip), ("overrides", overrides)):
        for pattern in patterns:
            if not _matches(every_name, pattern):
                raise ValueError(
                    f"the {option} pattern {pattern!r} matches no layer. Patterns match whole names, such as "
                    f"{every_name[0]!r} or {every_name[-1]!r}; add '.*' for the layers inside a block"
                )

    for module, names in aliases.items():
        if any(_matches(names, pattern) for pattern in skip):
            continue
        target = next((new for old, new in _KINDS.values() if type(module) in (old, new)), None)
        if target is None:
            warnings.warn(f"{names[0]} is a {type(module).__name__} and stays exact", stacklevel=2)
            continue
        chosen = next((value for pattern, value in overrides.items() if _matches(names, pattern)), multiplier)
        known_range = module.activation_range if isinstance(module, ApproximateLayer) else None
        module.__class__ = target
        assert isinstance(module, ApproximateLayer)
        module._attach(chosen if share else copy.deepcopy(chosen), quant, gradient, kernel)
        module._name = names[0]
        if known_range is not None:
            module.activation_range = known_range
    return model
