"""This module saves a converted model in one safetensors file, and loads such a file into a float model."""

import copy
import json
import warnings
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from amnn.adders.adder import adder_from
from amnn.conversion.convert import LayerOptions, convert_sites
from amnn.conversion.sites import Site, sites_of
from amnn.functional.estimators import Gradient, gradient_from
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.circuit import LearnedCircuit
from amnn.multipliers.learned import LearnedMultiplier
from amnn.multipliers.learned_levels import LearnedLevels
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.wide import from_description
from amnn.nn.approximate import ApproximateLayer, approximate_layers
from amnn.nn.layer_state import stored_conversion, stored_layers
from amnn.quantization.config import QuantConfig
from amnn.quantization.numbers.names import numbers_pair
from amnn.storage.files import check_version, fingerprint, replacing
from amnn.storage.packing import EXTRA_STATE, unpacked

Model = TypeVar("Model", bound=nn.Module)
State = dict[str, Tensor]

MODEL_VERSION = 1

_GRADIENT_TABLES = "gradient_tables"  # which a state_dict does not hold
_LAYER_PARTS = "multiplier.", "activation_range.", "weight_range.", "equalizer.", "correction.", EXTRA_STATE


def save(model: nn.Module, path: str | PathLike[str]) -> None:
    """Writes a converted model's weights, tables, netlists and ranges, and how it was converted, as safetensors.

    Tied weights and shared tables are stored once. An earlier file is replaced only by a complete one.
    """
    state = model.state_dict(keep_vars=True)
    for name, layer in approximate_layers(model).items():
        if isinstance(layer.gradient, tuple):
            state[f"{name}.{_GRADIENT_TABLES}".lstrip(".")] = torch.stack(layer.gradient)
    first_keys: dict[int, str] = {}
    tensors = {}
    aliases = {}
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise ValueError(f"cannot save {key}, which is no tensor with values")
        if first_keys.setdefault(id(tensor), key) == key:
            tensors[key] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        else:
            aliases[key] = first_keys[id(tensor)]
    metadata = {"format": "pt", "amnn_version": str(MODEL_VERSION), "aliases": json.dumps(aliases)}
    with replacing(Path(path)) as temporary:
        save_file(tensors, temporary, metadata)


def _read_file(path: Path) -> State:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - it is no mapping
    except SafetensorError as error:
        raise ValueError(f"{path} is no readable safetensors file: {error}") from error
    if "amnn_version" in metadata:
        check_version(int(metadata["amnn_version"]), MODEL_VERSION, path)
        state |= {key: state[first] for key, first in json.loads(metadata["aliases"]).items()}
    return state


def _read(path: Path) -> State:
    """Reads a file, or the files of a folder that `save_pretrained` wrote."""
    if not path.is_dir():
        return _read_file(path)
    if (path / "model.safetensors").exists():
        return _read_file(path / "model.safetensors")
    index = path / "model.safetensors.index.json"
    if not index.exists():
        raise ValueError(f"{path} holds neither model.safetensors nor {index.name}")
    shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    return {key: tensor for shard in shards for key, tensor in _read_file(path / Path(shard).name).items()}


def _prefix(name: str) -> str:
    return f"{name}." if name else ""


def _layer_states(state: State, sites: dict[Site, list[str]]) -> dict[Site, State]:
    """Takes amnn's own keys out of the state, and returns them for each site, without the layer's prefix."""
    by_name = {name: site for site, names in sites.items() for name in names}
    states = {}
    for prefix in stored_layers(state):
        conversion = stored_conversion(state, prefix)
        if conversion is None:
            raise ValueError(
                "it is from an earlier release, and does not say how the model was converted; "
                "convert the model as it was then, and call load_state_dict"
            )
        # `save_pretrained` renames some models' keys, but each layer knows its own name.
        site = by_name.get(prefix.removesuffix(".")) or by_name.get(conversion["label"])
        if site is None:
            raise ValueError(f"it has the approximate layer {conversion['label']!r}, which the model lacks")
        starts = tuple(prefix + part for part in (*_LAYER_PARTS, _GRADIENT_TABLES))
        keys = [key for key in state if key.startswith(starts)]
        states[site] = {key.removeprefix(prefix): state.pop(key) for key in keys}
    if not states:
        raise ValueError("it holds a float model, with no approximate layer")
    return states


def _own_names(model: nn.Module, site: Site, names: list[str]) -> list[str]:
    """Returns the site's names without those of the attention block around it."""
    if site.child is None:
        return [name for name in names if model.get_submodule(name) is site.module]
    return [name for name in names if name.rpartition(".")[2] == site.child]


def _float_state(state: State, model: nn.Module, path: Path) -> State:
    """Returns the rest of the state under the model's own keys, with tied weights under each of theirs."""
    model_state = model.state_dict(keep_vars=True)
    model_state = {
        key: value for key, value in model_state.items() if not any(f".{part}" in f".{key}" for part in _LAYER_PARTS)
    }
    if path.is_dir() and state.keys() - model_state.keys() and hasattr(model, "from_pretrained"):
        state = _renamed_by_transformers(model, path)
    tied = {id(model_state[key]): value for key, value in state.items() if key in model_state}
    state = {key: tied[id(value)] for key, value in model_state.items() if id(value) in tied} | state
    problems = [f"it lacks {key}" for key in model_state if key not in state]
    problems += [f"the model lacks {key}" for key in state if key not in model_state]
    problems += [
        f"{key} has the shape {list(value.shape)}, not {list(model_state[key].shape)}"
        for key, value in state.items()
        if key in model_state and value.shape != model_state[key].shape
    ]
    if problems:
        raise ValueError(f"it does not fit the model: {'; '.join(problems[:4])}")
    return state


def _renamed_by_transformers(model: Any, folder: Path) -> State:
    """Has Hugging Face read the float weights, since only it knows how it has renamed them."""
    from transformers.utils import logging  # the model is one of its own, so it is installed

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would list each of amnn's keys as unexpected
    try:
        return type(model).from_pretrained(folder, config=copy.deepcopy(model.config)).state_dict()
    finally:
        logging.set_verbosity(verbosity)


def _multiplier(state: State) -> BaseMultiplier:
    description = unpacked(state[EXTRA_STATE])
    signed = description["signed"]
    output_bits = description["output_bits"]
    multiplier: BaseMultiplier
    widths = {"output_bits": output_bits}
    if description.get("numbers"):
        widths |= {"numbers": description["numbers"], "fraction_bits": description["fraction_bits"]}
    if not description.get("has_table", True):
        multiplier = from_description(description)
    elif description["class"] == "Multiplier":
        multiplier = Multiplier(state["_table"], signed, **widths)
    elif description["class"] == "LearnedLevels":
        multiplier = LearnedLevels(numbers_pair(description["numbers"]))
    elif description["class"] == "LearnedMultiplier":
        start = Multiplier(state["_start"].round(), signed, **widths)
        multiplier = LearnedMultiplier(start, **description["options"])
    elif description["class"] == "LearnedCircuit":
        multiplier = LearnedCircuit(description["bits"], signed, budget=description["budget"])
    else:
        raise ValueError(
            f"it holds a {description['class']}, which amnn cannot build; convert the model with one, and then load"
        )
    multiplier.load_state_dict(state)
    return multiplier


def _gradient(layer_state: State, description: Any) -> Gradient:
    if _GRADIENT_TABLES in layer_state:
        return tuple(layer_state[_GRADIENT_TABLES])
    gradient = gradient_from(description)
    if gradient is None:
        warnings.warn(f"the file cannot hold the gradient {description}, so the layers get 'ste'", stacklevel=4)
    return gradient or "ste"


def _options(layer_states: dict[Site, State], sites: dict[Site, list[str]]) -> dict[Site, LayerOptions]:
    shared_multipliers: dict[str, BaseMultiplier] = {}
    options = {}
    for site, state in layer_states.items():
        conversion = unpacked(state[EXTRA_STATE])
        table_state = {key.removeprefix("multiplier."): state[key] for key in sorted(state) if "multiplier." in key}
        identity = fingerprint(*(tensor.double().numpy() for tensor in table_state.values()))
        if not conversion["share"] or identity not in shared_multipliers:
            shared_multipliers[identity] = _multiplier(table_state)
        quant: Any = {key: conversion.get(key) for key in ("granularity", "skip_zeros", "momentum", "ranges", "block")}
        scheme = None if conversion.get("numbers") else conversion["scheme"]
        options[site] = LayerOptions(
            name=sites[site][0],
            multiplier=shared_multipliers[identity],
            quant=QuantConfig(scheme=scheme, **quant),
            gradient=_gradient(state, conversion["gradient"]),
            fold_bn=conversion["fold_bn"],
            shares_multiplier=conversion["share"],
            adder=adder_from(conversion.get("adder")),
        )
    return options


def load(model: Model, path: str | PathLike[str]) -> Model:
    """Converts a float model as the file says, in place, loads the file into it, and returns it.

    The path is a file from `amnn.save`, or a folder from a converted model's `save_pretrained`. A model that is
    converted already is only loaded. If the file does not fit, the model is unchanged.
    """
    path = Path(path)
    state = _read(path)
    sites = {site: _own_names(model, site, names) for site, names in sites_of(model).items()}
    is_converted = any(isinstance(module, ApproximateLayer) for module in model.modules())
    try:
        layer_states = _layer_states(state, sites)
        state = _float_state(state, model, path)
        options = {} if is_converted else _options(layer_states, sites)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    for site, layer_state in layer_states.items():
        layer_state.pop(_GRADIENT_TABLES, None)
        state |= {_prefix(name) + key: tensor for name in sites[site] for key, tensor in layer_state.items()}
    convert_sites(model, options)
    model.load_state_dict(state)
    return model
