"""The arguments of one approximate convolution."""

from typing import NamedTuple

from torch import Tensor

from ..ops.formats import SCHEMES, CodeFormat, TableFormat
from ..ops.geometry import Geometry, Padding


class Inputs(NamedTuple):
    """The first two `bounds` are the activation range. `planes` are those of a fixed table's factors, and `check`
    is NaN if they are stale."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    entries: Tensor
    residual: Tensor | None
    bounds: Tensor
    planes: Tensor | None
    check: Tensor | None


class Settings(NamedTuple):
    """Everything that is no tensor."""

    geometry: Geometry
    padding: Padding
    x_codes: CodeFormat
    w_codes: CodeFormat
    granularity: str
    table: TableFormat
    kernel: str
    factor_layout: tuple[int, ...]

    @property
    def zero_is_exact(self) -> bool:
        """Under the offset scheme the code of 0.0 is not worth exactly 0."""
        return SCHEMES[self.x_codes.scheme] != "offset"

    @property
    def skips_inexact_zero(self) -> bool:
        return bool(self.table.skip_zeros) and not self.zero_is_exact
