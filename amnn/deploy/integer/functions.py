"""This module turns an elementwise function, such as SiLU, into a table that covers just where it bends."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from amnn.deploy.integer.arithmetic import Arithmetic, IntegerGrid, Value, plain
from amnn.deploy.integer.steps import Add, Lookup

Function = Callable[[Tensor], Tensor]

_HEADROOM = 1.25  # of the table's range over the largest input on the batches
_PROBES = 1 << 17
_STRAIGHT = 2.0**-20  # a function is straight where it is closer to a line than this share of its bend


class _End(NamedTuple):
    """One end of a function, which from `start` outwards is a line with this slope."""

    start: float
    slope: float


def _straight_end(function: Function, end: float, allows_slope: bool) -> _End:
    """Finds how far the function is straight, or flat, from this end of its range towards 0."""
    inputs = torch.linspace(end, 0, _PROBES, dtype=torch.float64)
    values = function(inputs.clone())
    slope = float((values[1] - values[0]) / (inputs[1] - inputs[0])) if allows_slope else 0.0
    distances = (values - values[0] - slope * (inputs - end)).abs()
    straight = int((distances.cummax(0).values <= _STRAIGHT * distances.max()).sum())
    if straight < _PROBES // 8 or straight == _PROBES:
        return _End(end, 0.0)
    return _End(float(inputs[straight - 1]), slope if abs(slope) > _STRAIGHT else 0.0)


def tabulated(steps: Arithmetic, x: Value, function: Function) -> Value:
    """Adds the steps that apply the function. Inputs beyond the table take its last entries, plus any straight end."""
    precision = steps.precision
    if x.step < 0:
        x = steps.settled(x)
    reach = _HEADROOM * steps.reach(x)
    lower = _straight_end(function, -reach, precision.splits_tails)
    upper = _straight_end(function, reach, precision.splits_tails)
    if lower.slope or upper.slope:
        x = steps.settled(x)  # it is read more than once

    scale = (upper.start - lower.start) / ((1 << precision.table_bits) - 3)
    grid = IntegerGrid(scale, math.floor(lower.start / scale), math.ceil(upper.start / scale))
    values = function(torch.arange(grid.low, grid.high + 1, dtype=torch.float64) * scale)
    entry_scale = float(values.abs().max()) / ((1 << precision.bits - 1) - 1) or 1.0
    codes = plain(steps.on_grid(x, grid).step, entry_scale)
    result = steps.moved(Lookup, codes, entries=(values / entry_scale).round().int(), low=grid.low)

    for slope, border, limit in ((lower.slope, grid.low * scale, "high"), (upper.slope, grid.high * scale, "low")):
        if slope:
            beyond = steps.affine(x, 1.0, -border)._replace(**{limit: 0.0})  # type: ignore[arg-type]
            result, tail = steps.together(result, steps.affine(beyond, slope, 0.0))
            result = plain(steps.add(Add, result.step, tail.step), result.scale)
    return result
