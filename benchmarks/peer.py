"""This module runs ApproxTorch, where it is importable."""

import copy
from importlib.util import find_spec

import torch
from torch import nn

from amnn import Multiplier


def converted(model: nn.Module, multiplier: Multiplier, qtype: str | None = None) -> nn.Module | None:
    """Returns a copy with every convolution on this table, or None if ApproxTorch is missing or refuses."""
    if find_spec("approxtorch") is None:
        return None
    import approxtorch

    table = multiplier.table.to("cuda", torch.float32).flatten()
    qtype = qtype or ("int8" if multiplier.signed else "uint8")
    try:
        model = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
        return approxtorch.convert_model(model, table, qtype=qtype, ignore_first_conv=False).cuda()
    except NotImplementedError:
        return None
