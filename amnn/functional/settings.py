"""The arguments of one approximate convolution."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..multipliers.base import BaseMultiplier
from ..ops.formats import SCHEMES, CodeFormat, TableFormat
from ..ops.geometry import Geometry, Padding, resolve
from ..quantization.config import QuantConfig, code_formats, weight_granularity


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


def make_settings(
    multiplier: BaseMultiplier, quant: QuantConfig, kernel: str, w_shape: Sequence[int], sliding: Sequence[Any]
) -> Settings:
    """`sliding` is the stride, padding, dilation, groups and padding mode, as `nn.Conv2d` takes them."""
    geometry, codes = resolve(w_shape[2:], *sliding), code_formats(quant, multiplier._bits, multiplier._signed)
    table = multiplier._table_format(quant.skip_zeros)
    return Settings(*geometry, *codes, weight_granularity(quant, w_shape), table, kernel, multiplier._factor_layout())
