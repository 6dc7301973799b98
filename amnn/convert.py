"""`amnn.convert`."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch import nn

from .functional.estimators import Gradient
from .multipliers.base import BaseMultiplier
from .multipliers.trainable import TrainableMultiplier, build_tables_once
from .nn import flow, norms
from .nn.approximate import ApproximateLayer, check_options
from .nn.attention import known_block
from .nn.derived import OwnForward, base_named, reclass
from .nn.layers import AMConv2d
from .nn.running import model_device
from .nn.sites import ATTENTION_KINDS, KINDS, Site, sites_of
from .quantization.config import QuantConfig, operand_pair

Model = TypeVar("Model", bound=nn.Module)

_TIMM_NORM = "timm.layers.norm_act.BatchNormAct2d"
_UNSUPPORTED = nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose3d, nn.Bilinear, nn.RNNBase, nn.RNNCellBase


def _as_list(values: str | Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _matches(names: list[str], pattern: str) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)


def _check_patterns(option: str, patterns: Iterable[str], sites: dict[Site, list[str]]) -> None:
    names = [name for aliases in sites.values() for name in aliases]
    for pattern in patterns:
        if not _matches(names, pattern):
            raise ValueError(
                f"the {option} pattern {pattern!r} matches no layer. Patterns match whole names, such as "
                f"{names[0]!r} or {names[-1]!r}; add '.*' for the layers inside a block"
            )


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
        with_activation = base_named(norm, _TIMM_NORM) is type(norm)
        plain = (type(norm) in (nn.BatchNorm2d, norms.BatchNorm2d) or with_activation) and norm.running_mean is not None
        if plain and isinstance(conv, AMConv2d) and not isinstance(conv, OwnForward) and conv in layers:
            if with_activation:
                reclass(norm, type(norm), norms.ActivationAlone)
            elif not isinstance(norm, norms.BatchNorm2d):
                norm.__class__ = norms.BatchNorm2d
            vars(norm)["folded"], conv._folded = True, (norm,)
    modules = model.named_modules()
    if left := [name for name, m in modules if isinstance(m, nn.BatchNorm2d) and not getattr(m, "folded", False)]:
        warnings.warn(
            f"these BatchNorms do not directly follow a converted convolution, so they stay: {left}", stacklevel=3
        )


def _warn_of_exact(model: nn.Module, sites: dict[Site, list[str]], kinds: list[str]) -> None:
    """Of all that the user has not plainly left out."""
    if exact := [f"{name} ({type(m).__name__})" for name, m in model.named_modules() if isinstance(m, _UNSUPPORTED)]:
        warnings.warn(f"amnn cannot convert these layers, so they stay exact: {', '.join(exact)}", stacklevel=3)
    chosen = {*kinds, "conv", "linear", *(() if "linear" in kinds else ATTENTION_KINDS)}
    left = {site: names[0] for site, names in sites.items() if site.kind not in chosen and not site.is_converted()}
    for kind in dict.fromkeys(site.kind for site in left):
        names = [name for site, name in left.items() if site.kind == kind]
        what = "attention's own two products" if kind in ATTENTION_KINDS else "these layers"
        shown = ", ".join([*names[:4], *["..."] * (len(names) > 4)])
        warnings.warn(f"{what} stay exact: {shown}; add {kind!r} to kinds, or pass kinds='all'", stacklevel=3)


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
        kinds: "all", or some of "conv", "linear" (attention's projections too), "conv1d", "conv_transpose",
            "hf_conv1d" (Hugging Face's `Conv1D`), "attention" (the two products in torch's and torchvision's blocks)
            and "written_attention" (those of any other module).
        share: if false, each layer gets a copy of its multiplier.
        fold_bn: folds each BatchNorm into the convolution before it, ahead of quantizing the weights. Its running
            statistics then stand still, and its weight and bias go on training.
    """
    skip, kinds, overrides = _as_list(skip), _as_list(kinds), dict(overrides or {})
    kinds = list(KINDS) if "all" in kinds else kinds
    if not kinds or set(kinds) - set(KINDS):
        raise ValueError(f"kinds must be 'all' or name some of {', '.join(KINDS)}, not {kinds}")
    for candidate in (multiplier, *overrides.values()):
        check_options(candidate, quant, gradient, kernel)
        if candidate.needs_table_scheme and operand_pair("scheme", (quant or QuantConfig()).scheme)[1] != "table":
            advice = 'pass quant=amnn.QuantConfig(scheme=(None, "table"))'
            warnings.warn(f"{candidate.label} is no product on a uniform grid of weights; {advice}", stacklevel=2)
    everything = sites_of(model)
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
        device = next(site.module.parameters(), torch.empty(0, device=model_device(model))).device
        layers.append(layer := site.layer())
        layer.configure(
            chosen if share else copy.deepcopy(chosen),
            quant,
            "ste" if site.kind in ATTENTION_KINDS else gradient,
            kernel,
            device,
        )
        layer.label = names[0]
    if any(isinstance(layer.multiplier, TrainableMultiplier) for layer in layers):
        build_tables_once(model)
    _open_attention(model)
    if fold_bn:
        _fold_batch_norms(model, layers)
    _warn_of_exact(model, everything, kinds)
    return model
