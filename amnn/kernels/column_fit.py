"""This module fits a table's columns for the table scheme in plain PyTorch, and so specifies csrc/columns.h."""

import torch
from torch import Tensor

from amnn.kernels.plans.saved import Columns
from amnn.kernels.settings import CodeFormat, TableFormat

UNIT = 256  # levels and `at_zero` are multiples of one over this

_TOTAL_COUNT = 65536.0
_SMALLEST_SCALE = 1e-30
_PAST_THE_END = 1.000001


def choice_count(columns: int) -> int:
    """Returns into how many intervals the span of the levels is cut. Each interval has its column."""
    return max(16 * (columns - 1), 480)


def fit(entries: Tensor, table: TableFormat, zero: int, shares: Tensor) -> Columns:
    """Fits integer `entries` under the `shares` of the activation indices; `zero` is the index of 0.0."""
    entries = entries.cpu().long()
    rows = torch.arange(table.rows)
    counts = (shares.cpu()[rows].clamp(0, 1) * _TOTAL_COUNT).round().long() + 1
    moved = entries - entries[0]

    def mean(values: Tensor) -> Tensor:
        return (counts @ values).double() / counts.sum().double()

    x = mean(rows)
    t = mean(moved)
    spread = mean(rows * rows) - x * x
    slopes = (mean(moved * rows[:, None]) - t * x) / spread
    rounded = (slopes * UNIT).round() / UNIT
    noise = ((mean(moved * moved) - t * t) / spread - slopes * slopes).clamp(min=0).float()
    at_zero = ((t + rounded * (zero - x)) * UNIT).round().long() + UNIT * entries[0]
    levers = counts.double() / counts.sum() * (1 + (zero - x) * (rows - x) / spread)

    # A column with far more noise than the others cannot be an end of the span.
    levels = (rounded - table.w_lowest).float()
    low, high = levels[noise <= (8 * noise.double().sum() / table.columns + 0.25).float()].aminmax()
    centre = (low + high) / 2
    half = (high - low) / 2
    count = choice_count(table.columns)
    wanted = centre + half * ((2 * torch.arange(count) + 1).float() / torch.tensor(count).float() - 1)
    order = levels.argsort(stable=True)  # of equally good columns, the lowest level wins
    choices = order[((levels[order] - wanted[:, None]).square() + noise[order]).argmin(1)]
    return Columns(levels, noise, at_zero.int(), levers.float(), centre[None], half[None], choices.byte())


def grids(columns: Columns, codes: CodeFormat, reach: Tensor, poison: Tensor) -> Tensor:
    """Spreads weights from -reach to reach over the span. If all levels are equal, grids are marked as not finite."""
    scale = (reach / columns.half).clamp(min=_SMALLEST_SCALE)
    zero = columns.centre.round().expand_as(reach)
    offset = -scale * (columns.centre + codes.lowest)
    fields = scale, zero, offset, scale * (zero + codes.lowest) + offset + poison
    return torch.stack(fields, 1).where(columns.half > 0, reach.new_tensor([1, 0, 0, torch.nan]))


def choose(values: Tensor, scale: Tensor, columns: Columns, codes: CodeFormat) -> tuple[Tensor, Tensor]:
    """Returns each weight's index, and whether it lay outside the span."""
    count = choice_count(codes.highest - codes.lowest + 1)
    place = values / (scale * columns.half)
    interval = ((place + 1) * (count / 2)).floor().nan_to_num(0).clamp(0, count - 1)
    return columns.choices[interval.long()], ~(place.abs() <= _PAST_THE_END)
