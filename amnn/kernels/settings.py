"""This module defines what the kernels need to know about a layer, and the tensors of one call."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from amnn.kernels.geometry import Geometry, Padding
from amnn.native.structs import FACTOR_BYTES, TABLE_SIDE

SCHEMES: list[Any] = []  # quantization/schemes.py registers them, in the order that csrc/ expects
GRANULARITIES = ("tensor", "channel", "kernel")
ROWS = ("none", "image", "group")  # what has a scale of its own under token ranges; a group is one at one pixel
KERNELS = ("factored", "slab", "direct", "reference", "auto")

# A grid is four float32 values, with value = scale * (index - zero) + zero_value. `zero` is the index of 0.0, and
# `zero_value` is NaN if the operand was not finite. `offset` is the value of code 0.
# An operand's grids have the shape [1 or N, 1 or C, 4].
SCALE, ZERO, OFFSET, ZERO_VALUE = range(4)

INT32_DEPTH = 32768  # entries of 16 bits that an int32 can sum
NARROW_DEPTH = 8192  # up to here an int32 also holds the zero-point terms


def code_range(bits: int, signed: bool) -> tuple[int, int]:
    """Returns the lowest and the highest integer of this width."""
    lowest = -(1 << (bits - 1)) if signed else 0
    return lowest, lowest + (1 << bits) - 1


class Grid(NamedTuple):
    """The four values that say what an operand's indices are worth."""

    scale: Tensor
    zero: Tensor
    offset: Tensor
    zero_value: Tensor

    def values_of(self, indices: Tensor) -> Tensor:
        """Returns what these indices are worth."""
        return self.scale * (indices - self.zero) + self.zero_value


class CodeFormat(NamedTuple):
    """One operand's lowest and highest code, and the position of its scheme in `SCHEMES`."""

    lowest: int
    highest: int
    scheme: int

    @property
    def rule(self) -> Any:
        return SCHEMES[self.scheme]

    @property
    def scheme_name(self) -> str:
        return self.rule.name


class TableFormat(NamedTuple):
    """A table's shape, the codes of row 0 and column 0, and the range to which entries are rounded and clamped."""

    rows: int
    columns: int
    x_lowest: int = 0
    w_lowest: int = 0
    low: int = 0
    high: int = 0
    skip_zeros: int = 0
    by_bits: int = 0  # whether training can only change it linearly in the bits of the activation's index

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def is_narrow(self) -> bool:
        """Whether its entries have up to 16 bits, as the kernels for integers need. Wider ones have no limits here."""
        return self.high > self.low


class FactorLayout(NamedTuple):
    """The layout of a table's factors.

    `reach` is the largest sum of magnitudes behind one entry, and `widths` counts the planes of each byte. With
    `centres`, the planes hold the table with `(x - centres[0]) * (w - centres[1])` in place of the codes' product.
    """

    reach: int = 0
    widths: tuple[int, ...] = (0,) * FACTOR_BYTES
    centres: tuple[int, int] = (0, 0)

    @property
    def planes(self) -> int:
        return sum(self.widths)

    def encoded(self) -> list[int]:
        """Returns the layout as an operator's argument."""
        return [self.reach, *self.centres, *self.widths]


def decoded_layout(numbers: Sequence[int]) -> FactorLayout:
    reach, x_centre, w_centre, *widths = numbers
    return FactorLayout(reach, tuple(widths), (x_centre, w_centre))


NO_FACTORS = FactorLayout()


class Datapath(NamedTuple):
    """What a product needs besides a table of 16-bit integers and exact sums. By default it needs nothing."""

    entry_bits: int = 0  # of the entries of a table whose operands have `numbers`
    fraction_bits: int = 0  # such an entry is worth 2^-fraction_bits
    block: int = 0  # the channels that share a power-of-two scale
    tap: int = 0  # the number of a registered `Tap`, which then gives the sums
    has_short_rows: int = 0  # whether each row of such a table is 32-bit integers times a power of two
    holds_zero: int = 0  # whether the activation's format takes 0.0 to a level of exactly 0


PLAIN_DATAPATH = Datapath()


class Settings(NamedTuple):
    """Everything about a layer's product that is no tensor and no shape."""

    geometry: Geometry
    padding: Padding
    x_codes: CodeFormat
    w_codes: CodeFormat
    table: TableFormat
    factors: FactorLayout
    granularity: str
    kernel: str
    rows: str = "none"
    datapath: Datapath = PLAIN_DATAPATH

    @property
    def has_levels(self) -> bool:
        """Whether the operands have `numbers`, so that their codes are not evenly spaced."""
        return self.x_codes.scheme_name == "levels"

    @property
    def zero_is_exact(self) -> bool:
        """Whether the activation's code of 0.0 is worth exactly 0, which under the offset scheme it is not."""
        return self.x_codes.rule.zero_is_exact or bool(self.datapath.holds_zero)

    @property
    def skips_inexact_zero(self) -> bool:
        return bool(self.table.skip_zeros) and not self.zero_is_exact and not self.has_levels

    @property
    def has_kernels(self) -> bool:
        """Whether the native kernels can quantize both operands."""
        if self.has_levels and self.table.skip_zeros:
            return False
        return max(self.table.shape) <= TABLE_SIDE and self.x_codes.rule.has_kernels and self.w_codes.rule.has_kernels

    @property
    def chooses_columns(self) -> bool:
        return self.w_codes.scheme_name == "table"

    def encoded(self) -> list[int]:
        """Returns the settings as an operator's argument."""
        records = *self.geometry, *self.padding, *self.x_codes, *self.w_codes, *self.table, *self.datapath
        names = GRANULARITIES.index(self.granularity), KERNELS.index(self.kernel), ROWS.index(self.rows)
        return [*records, *names, *self.factors.encoded()]


def decoded(numbers: Sequence[int]) -> Settings:
    rest = iter(numbers)
    kinds: Any = Geometry, Padding, CodeFormat, CodeFormat, TableFormat, Datapath
    geometry, padding, x_codes, w_codes, table, datapath = (
        kind._make(islice(rest, len(kind._fields))) for kind in kinds
    )
    granularity, kernel, rows, *layout = rest
    factors = decoded_layout(layout)
    names = GRANULARITIES[granularity], KERNELS[kernel], ROWS[rows]
    return Settings(geometry, padding, x_codes, w_codes, table, factors, *names, datapath)


class Inputs(NamedTuple):
    """The tensors of one call. Those up to `w_stairs` get gradients."""

    x: Tensor  # NCHW
    weight: Tensor  # OIHW
    bias: Tensor | None
    residual: Tensor | None  # added to the output
    entries: Tensor  # the table: int32, float32 that kernels round and clamp, or float64 if it is wider than 16 bits
    x_stretch: Tensor | None  # of a learned range
    w_stretch: Tensor | None
    x_stairs: Tensor | None  # the operand's `numbers`, as kernels/numbers/stairs.py lays them out
    w_stairs: Tensor | None
    x_bounds: Tensor  # its first two values are the activation range
    w_bounds: Tensor | None = None  # without these, the weight's grids follow its extremes
    shares: Tensor | None = None  # of each activation index, for the table scheme
    planes: Tensor | None = None  # the table's factors
    check: Tensor | None = None  # the output is NaN unless this number is finite
    active: Tensor | None = None  # NHWC; taps where this is false add nothing


class Motion(NamedTuple):
    """Moves the activation range before it is used. `seen` gets the new bounds, then the batch's extremes."""

    shrink: Tensor
    momentum: float
    holds_zero: bool  # whether zeros will be added as padding
    seen: Tensor
