"""The public surface as plain data: names, parameters with their defaults, config keys and flags."""

import dataclasses
import inspect

from omegaconf import OmegaConf

import amnn
from amnn import lut
from tests.training.runs import ROOT, configure

MODULES = {module.__name__: module for module in (amnn, amnn.functional, amnn.gradients, amnn.multipliers, amnn.nn)}


def parameters(function):
    """Each as [name, kind, default]; the default is its repr, or None for a required one."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def _members(kind):
    own = {name for base in kind.__mro__ if base.__module__.startswith("amnn") for name in vars(base)}
    own |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    return sorted(name for name in own if not name.startswith("_"))


def names():
    public = {f"{prefix}.{name}": getattr(m, name) for prefix, m in MODULES.items() for name in m.__all__}
    public |= {"Report": inspect.getmodule(amnn.report).Report, "Layer": inspect.getmodule(amnn.report).LayerReport}
    for name, kind in list(public.items()):
        if inspect.isclass(kind):
            public |= {f"{name}.{member}": getattr(kind, member, None) for member in _members(kind)}
    return {
        name: parameters(value) if inspect.isfunction(value) or inspect.isclass(value) else None
        for name, value in public.items()
    }


def _keys(section, prefix=""):
    for key, value in section.items():
        yield from _keys(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [prefix + key]


def config_keys():
    """The keys of the default configuration, and those that each choice of a group adds."""
    found = {"": sorted(_keys(dataclasses.asdict(configure())))}
    for path in sorted(ROOT.glob("configs/*/*.yaml")):
        choice, group = f"{path.parent.name}={path.stem}", path.parent.name
        required = OmegaConf.missing_keys(OmegaConf.load(path))
        config = configure(choice, *[f"{group}.{key}=somewhere" for key in required])
        found[choice] = sorted({*_keys(dataclasses.asdict(config))} - {*found[""]})
    return found


def flags():
    commands = next(action.choices for action in lut._parser()._actions if action.dest == "command")
    return {
        name: sorted(flag for a in parser._actions for flag in a.option_strings) for name, parser in commands.items()
    }
