"""Checkpoints and weight files. They hold tensors and plain values only, and nothing else is ever unpickled."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..storage import DAMAGED_ARRAY, check_version, read_arrays, replacing

CHECKPOINT_VERSION = 2

State = dict[str, Tensor]


def snapshot(model: nn.Module) -> State:
    """A copy of the state_dict on the CPU, in which a shared table is still stored once."""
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
    """A checkpoint, or any other dictionary that torch saved."""
    with path.open("rb") as file:
        try:
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():  # torch does not check the checksums
                raise ValueError("a checksum is wrong")
            file.seek(0)
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except (RuntimeError, pickle.UnpicklingError, OSError, LookupError, *DAMAGED_ARRAY) as error:
            raise ValueError(f"{path} is damaged, or holds more than tensors and plain values") from error
    if not isinstance(contents, dict):
        raise ValueError(f"{path} holds a {type(contents).__name__}, not a checkpoint or a state_dict")
    if contents.get("format") == "amnn-checkpoint":
        check_version(contents.get("version"), CHECKPOINT_VERSION, path)
    return contents


def load_weights(model: nn.Module, path: Path) -> None:
    """Float weights from an .npz, a state_dict or a checkpoint. Any tables and ranges in it are left out."""
    if path.suffix.lower() == ".npz":
        try:
            state: dict[str, Any] = {key: torch.from_numpy(value) for key, value in read_arrays(path).items()}
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}: {error}") from error
    else:
        contents = read(path)
        state = next(
            (contents[key] for key in ("model", "state_dict") if isinstance(contents.get(key), dict)), contents
        )
    prefix = "module." if all(str(key).startswith("module.") for key in state) else ""  # saved from DataParallel
    own = {"multiplier", "activation_range", "weight_range", "correction"}
    state = {str(key).removeprefix(prefix): value for key, value in state.items() if not own & {*str(key).split(".")}}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit the model: {str(error)[:600]}") from error
