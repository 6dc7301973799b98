"""This module reads and writes checkpoints and weights. Nothing but tensors and plain values is ever unpickled."""

import argparse
import io
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from amnn.storage.files import DAMAGED_ARRAY, check_version, read_arrays, replacing
from amnn.training.folders.state_dicts import float_state

CHECKPOINT_VERSION = 3

State = dict[str, Tensor]

# What training scripts save beside their weights: NumPy's numbers and arrays, under its old and new names, and options.
_PLAIN_VALUES: list[Any] = [
    *(argparse.Namespace, np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?bhilqBHILQefd")),
    *(
        (maker, f"numpy.{core}.multiarray.{maker.__name__}")
        for maker in cast(Any, (np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]))
        for core in ("core", "_core")
    ),
]


def snapshot(model: nn.Module) -> State:
    """Returns a copy of the state_dict on the CPU, in which a shared table is still stored once."""
    copies: dict[int, Tensor] = {}
    state = model.state_dict(keep_vars=True)
    for value in state.values():
        if id(value) not in copies:
            copies[id(value)] = value.detach().to("cpu", copy=True)
    return {key: copies[id(value)] for key, value in state.items()}


def random_state(device: torch.device) -> State:
    return {
        "cpu": torch.get_rng_state(),
        **({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}),
    }


def set_random_state(state: State, device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def save(path: Path, contents: dict[str, Any]) -> None:
    """Replaces `path` only with a complete file."""
    buffer = io.BytesIO()
    torch.save({"format": "amnn-checkpoint", "version": CHECKPOINT_VERSION, **contents}, buffer)
    try:
        with replacing(path) as temporary:
            temporary.write_bytes(buffer.getbuffer())
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}; an earlier file of that name is intact") from error


def read(path: Path) -> dict[str, Any]:
    """Reads a checkpoint, or any other dictionary that torch saved."""
    with path.open("rb") as file:
        try:
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():  # torch does not check the checksums
                raise ValueError("a checksum is wrong")
            file.seek(0)
            with torch.serialization.safe_globals(_PLAIN_VALUES):
                contents = torch.load(file, map_location="cpu", weights_only=True)
        except (RuntimeError, pickle.UnpicklingError, OSError, LookupError, *DAMAGED_ARRAY) as error:
            refused = re.search(r"GLOBAL (\S+)", str(error))
            if refused:
                raise ValueError(
                    f"{path} holds more than tensors and plain values: opening its {refused[1]} could run code. "
                    "Save the weights alone, with torch.save(model.state_dict(), ...)"
                ) from error
            raise ValueError(f"{path} is damaged, or holds more than tensors and plain values") from error
    if not isinstance(contents, dict):
        raise ValueError(f"{path} holds a {type(contents).__name__}, not a checkpoint or a state_dict")
    if contents.get("format") == "amnn-checkpoint":
        check_version(contents.get("version"), CHECKPOINT_VERSION, path)
    return contents


def _read_weights(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in (".npz", ".safetensors"):
        return read(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        return {key: torch.from_numpy(value) for key, value in read_arrays(path).items()}
    except (ValueError, TypeError, SafetensorError) as error:
        raise ValueError(f"{path}: {error}") from error


def load_weights(model: nn.Module, path: Path) -> None:
    """Loads float weights from an .npz, safetensors, a state_dict or a checkpoint."""
    contents = _read_weights(path)
    try:
        model.load_state_dict(float_state(contents, model))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path} does not fit the model: {str(error)[:600]}") from error
