"""This module sums a table with block scales on a GPU's tensor cores, from the table's factors."""

from math import ceil
from typing import Any

import torch
from torch import Tensor

from amnn.kernels.choice import Machine, Work
from amnn.kernels.native_backend import NativeBackend
from amnn.kernels.settings import Settings
from amnn.native import structs

_MOST_PACKS = 20  # kMostPacks of csrc/cuda/lookups.cuh
_FEWEST_SIDE = 4  # of a block's channels and of a group's outputs; with fewer, nearly all of a tile would be empty


def suits_block_kernel(work: Work, settings: Settings, machine: Machine) -> bool:
    """Returns whether a layer's sums come from this kernel."""
    packs = sum(ceil(width / 4) for width in settings.factors.widths)
    has_factors = 0 < packs <= _MOST_PACKS and not settings.table.skip_zeros
    has_tensor_cores = machine.kind == "cuda" and machine.int8_products
    fills_tiles = min(settings.datapath.block, work.channels, work.outputs) >= _FEWEST_SIDE
    return has_factors and has_tensor_cores and fills_tiles and settings.kernel in ("auto", "factored")


def run_block_kernel(backend: NativeBackend, product: Any, planes: Tensor, settings: Settings) -> None:
    """Fills in the sums of the struct `WideProduct`."""
    planes = planes.contiguous()
    widths = settings.factors.widths
    factors = structs.BlockFactors(planes.data_ptr(), widths, len(widths), not settings.table.is_narrow)
    workspace = planes.new_empty(backend.ask("block_sums_bytes", product, factors), dtype=torch.uint8)
    backend.run("block_sums", product, factors, workspace.data_ptr())
