"""This module packs plain values into a tensor, so that a module can describe itself in a `state_dict`."""

import json
import zlib
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

EXTRA_STATE = "_extra_state"  # the key under which torch stores the result of `get_extra_state`

# A moving average over a state_dict rounds integers down, a little in each step. Every byte is therefore stored in the
# middle of an interval this wide.
_INTERVAL = 256
_MAX_TEXT_BYTES = 64 << 20


@lru_cache(maxsize=4096)
def _packed_text(text: str) -> Tensor:
    data = list(zlib.compress(text.encode()))
    return torch.tensor(data, dtype=torch.int32, device="cpu") * _INTERVAL + _INTERVAL // 2


def packed(values: dict[str, Any]) -> Tensor:
    """Returns the values as compressed JSON, in an int32 tensor on the CPU."""
    return _packed_text(json.dumps(values, sort_keys=True)).clone()


def unpacked(tensor: Tensor) -> dict[str, Any]:
    """Returns the values that `packed` was given."""
    try:
        data = bytes(int(number) // _INTERVAL for number in tensor.flatten().tolist())
        decompressor = zlib.decompressobj()
        return json.loads(decompressor.decompress(data, _MAX_TEXT_BYTES))
    except (ValueError, OverflowError, zlib.error) as error:
        raise ValueError("its description is damaged, as it would be in an average of different conversions") from error
