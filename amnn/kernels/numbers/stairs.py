"""This module rounds values to the codes of any format, by comparing them with that format's thresholds."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from amnn.kernels import reference
from amnn.kernels.backends import backend_for, runs_gpu_kernels
from amnn.kernels.geometry import Padding, is_channels_last, memory_format
from amnn.kernels.native_backend import CpuBackend
from amnn.kernels.plans.saved import Blocks, Operand
from amnn.kernels.settings import SCALE, ZERO_VALUE
from amnn.kernels.token_scales import divided
from amnn.native.internals import is_plain
from amnn.native.structs import MAX_PARTS

_LEAST_BLOCK_EXPONENT = -127  # as in the OCP's MX formats
_ROUNDING_MARGIN = 1e-4  # of a gap, so that the largest value of a range is not clipped, however it was rounded
_VALUES_PER_PART = 4096  # of the knots' gradient on a GPU


class Stairs(NamedTuple):
    """The rows of the float32 tensor in which a format travels. Each row has a place for every code.

    A *step* is one of the codes that are used, in the order of their values. Places past the last step repeat it.
    """

    levels: Tensor  # what each code is worth
    codes: Tensor  # each step's code
    knots: Tensor  # the input that each step stands for. It is the step's level, unless a layer learns its thresholds
    thresholds: Tensor  # the largest input that takes each step
    ends: Tensor  # the two inputs beyond which a value is clipped, and the full scale, or 0 if there is no scale


def stairs_of(levels: Tensor, codes: Tensor, knots: Tensor, thresholds: Tensor | None, full_scale: Tensor) -> Tensor:
    """Returns the tensor of `Stairs`.

    A value is clipped from half a gap beyond the outer knots on. Learned knots come without `thresholds`, which then
    lie halfway between them, and they clip where their ramps end.
    """
    fixed_knots = knots.detach()
    margin = _ROUNDING_MARGIN if thresholds is None else 0.5
    if thresholds is None:
        thresholds = (fixed_knots[:-1] + fixed_knots[1:]) / 2
    low = fixed_knots[0] - (fixed_knots[1] - fixed_knots[0]) * margin
    high = fixed_knots[-1] + (fixed_knots[-1] - fixed_knots[-2]) * margin
    count = len(levels)

    def filled(row: Tensor) -> Tensor:
        return torch.cat([row, row[-1:].expand(count - len(row))]).float()

    thresholds = F.pad(thresholds, (0, count - len(thresholds)), value=torch.inf)
    ends = filled(torch.stack([low, high, full_scale.detach()]))
    return torch.stack(Stairs(levels.detach(), filled(codes), filled(knots), thresholds, ends))


def with_moved_knots(packed: Tensor, moves: Tensor) -> Tensor:
    """Returns the format with a layer's own thresholds, which are those of Liu et al. (N2UQ, 2022).

    The first of the `moves` shifts all knots, as a share of the first gap. The others are the logarithms of the factors
    by which the gaps between the knots are wider than those between the levels.
    """
    stairs = Stairs(*packed)
    steps = len(moves)
    gaps = stairs.knots[:steps].diff()
    spans = torch.cat([moves[:1] * gaps[:1], gaps * moves[1:].exp()])
    return stairs_of(stairs.levels, stairs.codes[:steps], stairs.knots[0] + spans.cumsum(0), None, stairs.ends[2])


def in_total_order(values: Tensor) -> Tensor:
    """Returns integers that are in the order of these floats, in which -0.0 comes before 0.0."""
    patterns = values.view(torch.int32)
    return patterns ^ (patterns >> 31 & 0x7FFFFFFF)


def codes_for(values: Tensor, stairs: Stairs) -> Tensor:
    """Returns the int32 code of each float32 value."""
    values = values.contiguous()
    codes = stairs.codes.int()
    thresholds = in_total_order(stairs.thresholds)
    backend = backend_for(values.device) if values.is_cpu else reference
    if not isinstance(backend, CpuBackend):
        return codes[torch.bucketize(in_total_order(values), thresholds[:-1], out_int32=True)]
    out = torch.empty_like(values, dtype=torch.int32)
    tables = thresholds.data_ptr(), codes.data_ptr(), len(codes)
    backend.run("find_codes", values.data_ptr(), values.numel(), *tables, out.data_ptr())
    return out


def fit_grids(values: Tensor, stairs: Stairs, grids: Tensor, stretch: Tensor | None, is_scaled: bool) -> None:
    """Spreads each grid so that the largest magnitude of its share of the flat `values` is the full scale."""
    reach = values.view(len(grids), -1).abs().amax(1).float()
    if stretch is not None:
        reach = reach * reference.gain_of(stretch.float())
    poison = reach * 0
    full_scale = stairs.ends[2]
    grids.zero_()
    scale = reach / full_scale
    grids[:, 0, SCALE] = scale.where((poison == 0) & (scale > 0) & (full_scale > 0), 1) if is_scaled else 1
    grids[:, 0, ZERO_VALUE] = poison


def _fit_blocks(values: Tensor, stairs: Stairs, blocks: Blocks) -> None:
    """Gives each block of NHWC values the power of two that puts its largest one into the format's top octave."""
    groups, count = blocks.scales.shape[3:]
    magnitudes = values.abs().unflatten(3, (groups, -1))
    magnitudes = F.pad(magnitudes, (0, count * blocks.size - magnitudes.shape[4])).unflatten(4, (count, -1))
    exponents = (magnitudes.amax(5).view(torch.int32) >> 23) - (stairs.ends[2:3].view(torch.int32) >> 23)
    exponents = exponents.clamp(_LEAST_BLOCK_EXPONENT, -_LEAST_BLOCK_EXPONENT)
    patterns = ((exponents + 127) << 23).clamp(min=1 << 22)  # the least scale is subnormal
    blocks.scales.copy_(patterns.view(torch.float32))


def quantize(x: Tensor, padding: Padding, stairs: Stairs, out: Operand, fits_blocks: bool) -> None:
    """Quantizes `x` into `out`, which comes with its grids and its rows' scales."""
    assert out.levels is not None
    out.levels.copy_(stairs.levels)
    padded = divided(x.float(), out.scales)
    if any(padding.sides):
        padded = padding.apply(padded)
    if out.blocks is not None and fits_blocks:
        _fit_blocks(padded.permute(0, 2, 3, 1), stairs, out.blocks)
        positions = padded / out.blocks.by_channel(x.shape[1])
    else:
        positions = padded / out.grids[:, :, None, None, SCALE]
        if out.blocks is not None:
            out.blocks.scales.fill_(1)
    codes = codes_for(positions.permute(0, 2, 3, 1), stairs).permute(0, 3, 1, 2)
    reference.store_indices(codes, (positions < stairs.ends[0]) | (positions > stairs.ends[1]), x, padding, out)


def _shared_among_knots(knots: Tensor, positions: Tensor, pulls: Tensor) -> Tensor:
    """Returns what each knot gets when every pull is shared between the two knots around its position."""
    positions = positions.flatten()
    upper = torch.bucketize(positions, knots).clamp(1, len(knots) - 1)
    lower = upper - 1
    along = ((positions - knots[lower]) / (knots[upper] - knots[lower])).nan_to_num(0, 0, 0)
    pulls = pulls.flatten().where((positions > knots[0]) & (positions <= knots[-1]), 0)
    return torch.zeros_like(knots).index_add(0, lower, pulls * (1 - along)).index_add(0, upper, pulls * along)


def _shared_on_gpu(knots: Tensor, positions: Tensor, pulls: Tensor) -> Tensor:
    """Does the same without atomic additions, which would all wait for each other and round in any order."""
    order = memory_format(is_channels_last(pulls))
    positions, pulls = (tensor.contiguous(memory_format=order) for tensor in (positions, pulls))
    parts = knots.new_empty(min(pulls.numel() // _VALUES_PER_PART + 1, MAX_PARTS), 2, len(knots) - 1)
    operands = positions.data_ptr(), pulls.data_ptr(), pulls.numel(), knots.data_ptr()
    backend_for(pulls.device).run("knot_gradient", *operands, len(knots) - 1, len(parts), parts.data_ptr())
    for_lower, for_upper = parts.sum(0)
    return F.pad(for_lower, (0, 1)) + F.pad(for_upper, (1, 0))


def _ramp_slopes(stairs: Stairs, positions: Tensor) -> Tensor:
    """Returns the slope, at each NCHW position, of the line from the level of one knot to that of the next."""
    slopes = (stairs.levels[stairs.codes.int()].diff() / stairs.knots.diff()).nan_to_num(1)  # the last step repeats
    gaps = torch.bucketize(positions.permute(0, 2, 3, 1).contiguous(), stairs.knots[1:-1].contiguous(), out_int32=True)
    return slopes[gaps].permute(0, 3, 1, 2)


class Ramp:
    """The line from each knot of an operand's format to the next, whose gradients stand in for those of the stairs.

    Its slope is 1 unless the knots can differ from the levels.
    """

    def __init__(self, packed: Tensor, values: Tensor, scales: Tensor, has_own_knots: bool) -> None:
        self._stairs = Stairs(*packed)
        self._scales = scales
        self._positions = values.float() / scales
        self._slopes = _ramp_slopes(self._stairs, self._positions) if has_own_knots else None

    def sloped(self, tensor: Tensor) -> Tensor:
        """Multiplies a tensor of the operand's shape by the slope at each of the operand's values."""
        return tensor if self._slopes is None else tensor * self._slopes.to(tensor.dtype)

    def gradients(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradients of the values and of their format's tensor, from that of the quantized values.

        Only the knots get a gradient here, and the levels get theirs through the table.
        """
        grad = self.sloped(grad)
        pulls = grad.float() * self._scales
        on_gpu = is_plain(self._positions, pulls) and runs_gpu_kernels(pulls)
        shared = _shared_on_gpu if on_gpu else _shared_among_knots
        for_knots = -shared(self._stairs.knots.contiguous(), self._positions, pulls)
        return grad, F.pad(for_knots[None], (0, 0, 2, 2))  # the knots are the middle row
