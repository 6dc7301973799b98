"""This module makes a model's products approximate, in place."""

import copy
import warnings
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from amnn.adders.adder import Adder
from amnn.conversion.derived import base_named, reclass, set_class
from amnn.conversion.own_forward import BorrowedWeights, OwnForward, may_borrow_weights
from amnn.conversion.sites import ATTENTION_KINDS, KINDS, TOKEN_KINDS, Site, sites_of
from amnn.conversion.state_check import check_states_of
from amnn.functional.estimators import Gradient
from amnn.fusion import dataflow
from amnn.fusion.modules import BatchNorm2d, FoldedNorm
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.trainable import TrainableMultiplier, build_tables_once
from amnn.nn.approximate import ARITHMETIC_VERSION, ApproximateLayer
from amnn.nn.attention import known_block
from amnn.nn.layers import AMConv2d
from amnn.nn.options import check_options
from amnn.quantization.config import QuantConfig
from amnn.running.modes import model_device

Model = TypeVar("Model", bound=nn.Module)

_TIMM_NORM = "timm.layers.norm_act.BatchNormAct2d"
_UNSUPPORTED = nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose3d, nn.Bilinear, nn.RNNBase, nn.RNNCellBase
_SHOWN_NAMES = 4


class LayerOptions(NamedTuple):
    """How one site is to be converted."""

    name: str
    multiplier: BaseMultiplier
    quant: QuantConfig | None
    gradient: Gradient
    kernel: str = "auto"
    fold_bn: bool = False
    shares_multiplier: bool = True
    usual_ranges: str = "moving"
    is_by_default: bool = False  # whether no `kinds` named it
    adder: Adder | None = None


def _as_list(values: str | Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _matches(names: list[str], pattern: str) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)


def _shown(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN_NAMES]) + (", ..." if len(names) > _SHOWN_NAMES else "")


def _check_patterns(option: str, patterns: Iterable[str], sites: dict[Site, list[str]]) -> None:
    names = [name for aliases in sites.values() for name in aliases]
    for pattern in patterns:
        if not _matches(names, pattern):
            raise ValueError(
                f"the {option} pattern {pattern!r} matches no layer. Patterns match whole names, such as "
                f"{names[0]!r} or {names[-1]!r}; add '.*' for the layers inside a block"
            )


def _open_parents(model: nn.Module) -> None:
    """Makes the modules that would use their layers' weights directly call the approximate products."""
    for name, module in model.named_modules():
        if not any(isinstance(inner, ApproximateLayer) for inner in module.modules()):
            continue
        block = known_block(module)
        if block:
            original, replacement = block
            if type(module).forward not in (original.forward, replacement.forward):
                warnings.warn(f"{name} has a forward of its own; what that multiplies itself stays exact", stacklevel=4)
            reclass(module, original, replacement)
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # the fast path for inference reads the weights directly
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        elif may_borrow_weights(module):
            reclass(module, type_before_parametrizations(module), BorrowedWeights)


def _fold_batch_norms(model: nn.Module, layers: Collection[ApproximateLayer]) -> None:
    for conv, norm in dataflow.exclusive_pairs(model, nn.BatchNorm2d):
        is_plain_norm = type(norm) in (nn.BatchNorm2d, BatchNorm2d, base_named(norm, _TIMM_NORM))
        is_plain_conv = isinstance(conv, AMConv2d) and not isinstance(conv, OwnForward)
        if is_plain_norm and norm.running_mean is not None and is_plain_conv and conv in layers:
            set_class(norm, FoldedNorm)
            vars(conv)["_folded"] = (norm,)


def _holds_experts(module: nn.Module) -> bool:
    """Returns whether it keeps the matrices of many experts in one parameter."""
    is_named_so = "expert" in type(module).__name__.lower() or hasattr(module, "num_experts")
    return is_named_so and any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))


def _warn_of_exact(model: nn.Module, sites: dict[Site, list[str]], kinds: list[str], fold_bn: bool) -> None:
    """Warns of all that stays as it is, although the user has not plainly left it out."""
    modules = dict(model.named_modules())
    unfolded = [name for name, module in modules.items() if isinstance(module, nn.BatchNorm2d)]
    if fold_bn and unfolded:
        warnings.warn(
            f"these BatchNorms do not directly follow a converted convolution, so they stay: {unfolded}", stacklevel=3
        )
    unsupported = [
        f"{name} ({type(module).__name__})"
        for name, module in modules.items()
        if isinstance(module, _UNSUPPORTED) or _holds_experts(module)
    ]
    if unsupported:
        warnings.warn(f"amnn cannot convert these layers, so they stay exact: {', '.join(unsupported)}", stacklevel=3)
    plainly_chosen = {*kinds, "conv", "linear", *(() if "linear" in kinds else ATTENTION_KINDS)}
    for kind in KINDS:
        names = [names[0] for site, names in sites.items() if site.kind == kind and not site.is_converted()]
        if names and kind not in plainly_chosen:
            what = "attention's own two products" if kind in ATTENTION_KINDS else "these layers"
            warnings.warn(f"{what} stay exact: {_shown(names)}; add {kind!r} to kinds, or pass no kinds", stacklevel=3)


def _takes_tokens(model: nn.Module, sites: Iterable[Site]) -> bool:
    """Returns whether the model is a transformer, or another model of embedded tokens."""
    has_attention = any(site.kind in ATTENTION_KINDS for site in sites)
    return has_attention or any(isinstance(module, nn.Embedding) for module in model.modules())


def _device_of(module: nn.Module, model: nn.Module) -> torch.device:
    """Returns where the module computes. accelerate's hooks say that for weights that they have offloaded."""
    execution_device = getattr(vars(module).get("_hf_hook"), "execution_device", None)
    if execution_device is not None:
        return torch.device(execution_device)
    parameter = next(module.parameters(), None)
    return model_device(model) if parameter is None else parameter.device


def convert_sites(model: nn.Module, options_by_site: Mapping[Site, LayerOptions]) -> None:
    """Converts each site of the model as its options say. The caller has checked those."""
    layers_to_fold = set()
    for site, options in options_by_site.items():
        device = _device_of(site.module, model)
        layer = site.convert()
        layer.label = options.name
        layer.usual_ranges = options.usual_ranges
        layer.shares_multiplier = options.shares_multiplier
        layer.is_converted_by_default = options.is_by_default
        layer.arithmetic_version = ARITHMETIC_VERSION
        gradient = "ste" if site.kind in ATTENTION_KINDS else options.gradient
        layer.configure(options.multiplier, options.quant, gradient, options.kernel, device, options.adder)
        if options.fold_bn:
            layers_to_fold.add(layer)
    if any(isinstance(options.multiplier, TrainableMultiplier) for options in options_by_site.values()):
        build_tables_once(model)
    if layers_to_fold:
        _fold_batch_norms(model, layers_to_fold)
    _open_parents(model)
    check_states_of(model)


def convert(
    model: Model,
    multiplier: BaseMultiplier,
    *,
    skip: str | Iterable[str] = (),
    overrides: Mapping[str, BaseMultiplier] | None = None,
    quant: QuantConfig | None = None,
    gradient: Gradient = "ste",
    kinds: str | Iterable[str] | None = None,
    share: bool = True,
    kernel: str = "auto",
    fold_bn: bool = False,
    adder: Adder | None = None,
) -> Model:
    """Makes the model's layers approximate, in place, and returns it. On an error the model is unchanged.

    Layers stay the same objects, with their parameters, hooks and mode. Layers that are approximate already get the
    new multiplier and options, and keep their ranges. A warning names layers that amnn cannot convert.

    Args:
        skip: `fnmatchcase` patterns on full module names; these layers stay as they are.
        overrides: a multiplier for the layers that match a pattern. `skip` wins, then the first match.
        gradient: as for `AMConv2d`. Attention's own two products always use "ste".
        kinds: by default "all", or some of "conv", "linear" (attention's projections too), "conv1d",
            "conv_transpose", "hf_conv1d" (Hugging Face's `Conv1D`), "attention" (the two products in torch's and
            torchvision's blocks) and "written_attention" (those of any other module).
        share: if false, each layer gets a copy of its multiplier.
        fold_bn: folds each BatchNorm into the convolution before it, ahead of quantizing the weights. Its running
            statistics then stand still, and its weight and bias go on training.
        adder: takes each product into its sum, in all these layers. By default sums are exact.
    """
    skip = _as_list(skip)
    overrides = dict(overrides or {})
    chosen_kinds = _as_list("all" if kinds is None else kinds)
    if "all" in chosen_kinds:
        chosen_kinds = list(KINDS)
    if not chosen_kinds or set(chosen_kinds) - set(KINDS):
        raise ValueError(f"kinds must be 'all' or name some of {', '.join(KINDS)}, not {chosen_kinds}")
    for candidate in (multiplier, *overrides.values()):
        check_options(candidate, quant, gradient, kernel, adder)
        if candidate.needs_table_scheme and quant is not None and quant.weight_scheme not in (None, "table"):
            warnings.warn(
                f"{candidate.label} is no product on a uniform grid of weights; leave the weight's scheme open",
                stacklevel=2,
            )

    all_sites = sites_of(model)
    sites = {site: names for site, names in all_sites.items() if site.kind in chosen_kinds}
    if not sites:
        raise ValueError(f"the model has no layer of the kinds {chosen_kinds}")
    _check_patterns("skip", skip, all_sites)
    _check_patterns("overrides", overrides, sites)
    takes_tokens = _takes_tokens(model, all_sites)

    options_by_site = {}
    for site, names in sites.items():
        if any(_matches(names, pattern) for pattern in skip):
            continue
        if any(map(nn.parameter.is_lazy, site.module.parameters())):
            raise ValueError(f"{names[0]} is lazy and has no weights yet; run the model once before converting it")
        chosen = next((value for pattern, value in overrides.items() if _matches(names, pattern)), multiplier)
        options_by_site[site] = LayerOptions(
            name=names[0],
            multiplier=chosen if share else copy.deepcopy(chosen),
            quant=quant,
            gradient=gradient,
            kernel=kernel,
            fold_bn=fold_bn,
            shares_multiplier=share,
            usual_ranges="token" if takes_tokens and site.kind in TOKEN_KINDS else "moving",
            is_by_default=kinds is None,
            adder=adder,
        )
    convert_sites(model, options_by_site)
    _warn_of_exact(model, all_sites, chosen_kinds, fold_bn)
    return model
