"""`amnn.convert`."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar, cast

from torch import nn

from .functional.estimators import Gradient
from .multipliers.base import BaseMultiplier
from .multipliers.trainable import TrainableMultiplier, build_tables_once
from .nn import flow, norms
from .nn.approximate import ApproximateLayer, check_options
from .nn.attention import AMProduct, AMProjection, known_block
from .nn.derived import OwnForward, reclass
from .nn.layers import AMConv2d, AMLinear
from .quantization.config import QuantConfig, operand_pair

Model = TypeVar("Model", bound=nn.Module)

KINDS = ("conv", "linear", "attention")

_LAYERS: dict[str, tuple[Any, Any]] = {"conv": (nn.Conv2d, AMConv2d), "linear": (nn.Linear, AMLinear)}
_UNSUPPORTED = (
    nn.Conv1d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.Bilinear,
    nn.RNNBase,
    nn.RNNCellBase,
)


class _Site(NamedTuple):
    """A layer or, with `child`, a product inside an attention block that gets a submodule of that name."""

    module: nn.Module
    kind: str
    child: str | None = None


def _as_list(values: str | Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _matches(names: list[str], pattern: str) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)


def _sites(model: nn.Module) -> dict[_Site, list[str]]:
    """Each with all its names. What lies inside an attention block also answers to the block's name."""
    sites: dict[_Site, list[str]] = {}
    blocks = set()
    for name, module in model.named_modules(remove_duplicate=False):
        parent = name.rpartition(".")[0]
        for kind, (base, _) in _LAYERS.items():
            if isinstance(module, base):
                sites.setdefault(_Site(module, kind), []).extend([name, parent] if parent in blocks else [name])
        if block := known_block(module):
            blocks.add(name)
            for kind, children in (("linear", block[1].PROJECTIONS), ("attention", block[1].PRODUCTS)):
                for child in children:
                    sites.setdefault(_Site(module, kind, child), []).extend([f"{name}.{child}".lstrip("."), name])
    return sites


def _check_patterns(option: str, patterns: Iterable[str], sites: dict[_Site, list[str]]) -> None:
    names = [name for aliases in sites.values() for name in aliases]
    for pattern in patterns:
        if not _matches(names, pattern):
            raise ValueError(
                f"the {option} pattern {pattern!r} matches no layer. Patterns match whole names, such as "
                f"{names[0]!r} or {names[-1]!r}; add '.*' for the layers inside a block"
            )


def _layer_at(site: _Site) -> ApproximateLayer:
    if site.child is None:
        reclass(site.module, *_LAYERS[site.kind])
    elif not hasattr(site.module, site.child):
        layer = AMProduct() if site.kind == "attention" else AMProjection(cast(int, site.module.embed_dim))
        site.module.add_module(site.child, layer.train(site.module.training))
    found = site.module if site.child is None else getattr(site.module, site.child)
    assert isinstance(found, ApproximateLayer)
    return found


def _open_attention(model: nn.Module) -> None:
    """Makes attention blocks call their approximate parts, and torch's encoders call their blocks."""
    for name, module in model.named_modules():
        if not any(isinstance(inner, ApproximateLayer) for inner in module.modules()):
            continue
        if block := known_block(module):
            if type(module).forward not in (block[0].forward, block[1].forward):
                warnings.warn(f"{name} has a forward of its own; what that multiplies itself stays exact", stacklevel=3)
            reclass(module, *block)
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # the fast path for inference reads the weights directly
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def _fold_batch_norms(model: nn.Module, layers: list[ApproximateLayer]) -> None:
    for conv, norm in flow.exclusive_pairs(model, nn.BatchNorm2d):
        plain = type(norm) in (nn.BatchNorm2d, norms.BatchNorm2d) and norm.running_mean is not None
        if plain and isinstance(conv, AMConv2d) and not isinstance(conv, OwnForward) and conv in layers:
            if not isinstance(norm, norms.BatchNorm2d):
                norm.__class__ = norms.BatchNorm2d
            vars(norm)["folded"], conv._folded = True, (norm,)
    modules = model.named_modules()
    if left := [name for name, m in modules if isinstance(m, nn.BatchNorm2d) and not getattr(m, "folded", False)]:
        warnings.warn(
            f"these BatchNorms do not directly follow a converted convolution, so they stay: {left}", stacklevel=3
        )


def convert(
    model: Model,
    multiplier: BaseMultiplier,
    *,
    skip: str | Iterable[str] = (),
    overrides: Mapping[str, BaseMultiplier] | None = None,
    quant: QuantConfig | None = None,
    gradient: Gradient = "ste",
    kinds: str | Iterable[str] = ("conv", "linear"),
    share: bool = True,
    kernel: str = "auto",
    fold_bn: bool = False,
) -> Model:
    """Makes the model's layers approximate, in place, and returns it. On an error the model is unchanged.

    Layers stay the same objects, with their parameters, hooks and mode. Layers that are approximate already get the
    new multiplier and options, and keep their ranges. A warning names layers that amnn cannot convert.

    Args:
        skip: `fnmatchcase` patterns on full module names; these layers stay as they are.
        overrides: a multiplier for the layers that match a pattern. `skip` wins, then the first match.
        gradient: as for `AMConv2d`. Attention's own two products always use "ste".
        kinds: of "conv", "linear" (attention's projections too) and "attention" (its own two products).
        share: if false, each layer gets a copy of its multiplier.
        fold_bn: folds each BatchNorm into the convolution before it, ahead of quantizing the weights. Its running
            statistics then stand still, and its weight and bias go on training.
    """
    skip, kinds, overrides = _as_list(skip), _as_list(kinds), dict(overrides or {})
    if not kinds or set(kinds) - set(KINDS):
        raise ValueError(f"kinds must name some of {', '.join(KINDS)}, not {kinds}")
    for candidate in (multiplier, *overrides.values()):
        check_options(candidate, quant, gradient, kernel)
        if candidate.needs_table_scheme and operand_pair("scheme", (quant or QuantConfig()).scheme)[1] != "table":
            advice = 'pass quant=amnn.QuantConfig(scheme=(None, "table"))'
            warnings.warn(f"{candidate.label} is no product on a uniform grid of weights; {advice}", stacklevel=2)
    everything = _sites(model)
    sites = {site: names for site, names in everything.items() if site.kind in kinds}
    if not sites:
        raise ValueError(f"the model has no layer of the kinds {kinds}")
    _check_patterns("skip", skip, everything)
    _check_patterns("overrides", overrides, sites)
    sites = {site: names for site, names in sites.items() if not any(_matches(names, pattern) for pattern in skip)}
    for site, names in sites.items():
        if any(map(nn.parameter.is_lazy, site.module.parameters())):
            raise ValueError(f"{names[0]} is lazy and has no weights yet; run the model once before converting it")

    layers = []
    for site, names in sites.items():
        chosen = next((value for pattern, value in overrides.items() if _matches(names, pattern)), multiplier)
        device = next(site.module.parameters()).device
        layers.append(layer := _layer_at(site))
        layer.configure(
            chosen if share else copy.deepcopy(chosen),
            quant,
            "ste" if site.kind == "attention" else gradient,
            kernel,
            device,
        )
        layer.label = names[0]
    if any(isinstance(layer.multiplier, TrainableMultiplier) for layer in layers):
        build_tables_once(model)
    _open_attention(model)
    if fold_bn:
        _fold_batch_norms(model, layers)
    if exact := [f"{name} ({type(m).__name__})" for name, m in model.named_modules() if isinstance(m, _UNSUPPORTED)]:
        warnings.warn(f"amnn cannot convert these layers, so they stay exact: {', '.join(exact)}", stacklevel=2)
    if "linear" in kinds and "attention" not in kinds and any(site.kind == "attention" for site in everything):
        warnings.warn("attention's own two products stay exact; add 'attention' to kinds to convert them", stacklevel=2)
    return model
