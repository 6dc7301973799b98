"""This module holds the user's choices about quantization."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from amnn.kernels.settings import GRANULARITIES, SCHEMES, CodeFormat, TableFormat
from amnn.quantization.schemes import Affine, Symmetric

RANGES = ("moving", "learned", "token")

_LARGEST_BLOCK = 256


def _format_names() -> list[str]:
    return [scheme.name for scheme in SCHEMES]


def operand_pair(name: str, value: Any) -> tuple[Any, Any]:
    """Returns one value for both operands, or an (activation, weight) pair."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} takes one value or an (activation, weight) pair, not {value!r}")
    return value[0], value[1]


@dataclass(frozen=True, kw_only=True)
class QuantConfig:
    """How a layer quantizes its operands. Widths and signedness come from its multiplier.

    Args:
        scheme: "affine", "symmetric" or "offset", or an (activation, weight) pair. None picks affine for an
            unsigned operand and symmetric for a signed one. For the weight there is also "table": each weight takes
            the column of the table that serves it best, wherever that stands. None picks that for a table that
            needs it, and so does `amnn.retrain` wherever it helps. "uniform" is None without the table scheme.
        granularity: one weight scale per "tensor", per output "channel" or per "kernel".
        skip_zeros: whether a tap whose activation is the code of 0.0 contributes nothing.
        momentum: the share of each training batch in the activation range. 0 holds a calibrated range still.
        ranges: "moving", or "learned" to make the activation range and the weights' clipping parameters, or "token"
            for one activation scale per row of a linear layer or of attention, and per image in a convolution. None
            picks token ranges for a transformer's linear layers and attention, and moving ones elsewhere.
        block: this many channels share a power-of-two scale in both operands, as in the OCP's MX formats. That takes
            the place of all ranges, and needs a multiplier with `numbers`.
    """

    scheme: str | Sequence[str | None] | None = None
    granularity: str = "channel"
    skip_zeros: bool = False
    momentum: float = 0.05
    ranges: str | None = None
    block: int | None = None

    def __post_init__(self) -> None:
        schemes = operand_pair("scheme", self.scheme)
        known_schemes = [*_format_names(), "uniform"]
        if any(scheme is not None and scheme not in known_schemes for scheme in schemes):
            raise ValueError(f"unknown scheme {self.scheme!r}; choose from {', '.join(known_schemes)}")
        if schemes[0] == "table":
            raise ValueError("the table scheme is for weights alone; pass a pair, such as scheme=('affine', 'table')")
        if schemes[1] == "table" and self.skip_zeros:
            raise ValueError("skip_zeros does not go with the table scheme, whose bias counts a constant for every tap")
        if self.block is not None and (type(self.block) is not int or not 1 <= self.block <= _LARGEST_BLOCK):
            raise ValueError(f"block must be an integer from 1 to {_LARGEST_BLOCK}, not {self.block!r}")
        if self.block and self.ranges not in (None, "block"):
            raise ValueError(f"block scales take the place of ranges, so block does not go with ranges={self.ranges!r}")
        if not self.block and self.ranges is not None and self.ranges not in RANGES:
            raise ValueError(f"unknown ranges {self.ranges!r}; choose from {', '.join(RANGES)}")
        if self.scheme is not None and not isinstance(self.scheme, str):
            object.__setattr__(self, "scheme", schemes)
        if self.granularity not in GRANULARITIES:
            raise ValueError(f"unknown granularity {self.granularity!r}; choose from {', '.join(GRANULARITIES)}")
        if self.skip_zeros not in (False, True):
            raise ValueError(f"skip_zeros must be True or False, not {self.skip_zeros!r}")
        if not isinstance(self.momentum, int | float) or not 0 <= self.momentum <= 1:
            raise ValueError(f"momentum must be a number from 0 to 1, not {self.momentum!r}")

    @property
    def weight_scheme(self) -> str | None:
        """The weight's half of `scheme`."""
        return operand_pair("scheme", self.scheme)[1]

    def with_weight_scheme(self, scheme: str | None) -> "QuantConfig":
        """Returns a copy with another scheme for the weight."""
        return replace(self, scheme=(operand_pair("scheme", self.scheme)[0], scheme))

    def settled(
        self, needs_table_scheme: bool, usual_ranges: str = "moving", has_numbers: bool = False
    ) -> "QuantConfig":
        """Returns a copy in which the choices that were left open are made."""
        quant = self if self.ranges is not None else replace(self, ranges="block" if self.block else usual_ranges)
        schemes = {*operand_pair("scheme", self.scheme)}
        if has_numbers:
            if not schemes <= {None, "uniform", "levels"}:
                raise ValueError(f"the multiplier's numbers decide the codes, so leave out scheme={self.scheme!r}")
            return replace(quant, scheme=("levels", "levels"))
        if self.block or "levels" in schemes:
            raise ValueError(
                f"{'block' if self.block else 'the scheme levels'} needs a multiplier with numbers=, "
                "such as numbers='float8_e4m3fn' or numbers='int8'"
            )
        return quant.with_weight_scheme("table") if needs_table_scheme and self.weight_scheme is None else quant

    def uniform(self) -> "QuantConfig":
        """Returns a copy that leaves the weight's scheme open, if it was the table scheme."""
        return self.with_weight_scheme(None) if self.weight_scheme == "table" else self

    def fitted(self) -> "QuantConfig":
        """Returns a copy with learned ranges for moving ones and, unless zeros are skipped, the table scheme."""
        quant = replace(self, ranges="learned") if self.ranges == "moving" else self
        return quant if self.skip_zeros else quant.with_weight_scheme("table")


def _code_format(lowest: int, count: int, scheme: str | None) -> CodeFormat:
    if scheme is None or scheme == "uniform":
        scheme = Symmetric.name if lowest else Affine.name
    return CodeFormat(lowest, lowest + count - 1, _format_names().index(scheme))


def code_formats(quant: QuantConfig, table: TableFormat) -> tuple[CodeFormat, CodeFormat]:
    """Returns the formats of the activation and the weight."""
    activation, weight = operand_pair("scheme", quant.scheme)
    if weight == "symmetric" and not table.w_lowest:
        raise ValueError(
            "the symmetric scheme cannot hold negative weights in unsigned codes; "
            "use 'affine' or 'offset' for the weights, or a signed multiplier"
        )
    return _code_format(table.x_lowest, table.rows, activation), _code_format(table.w_lowest, table.columns, weight)


def weight_granularity(quant: QuantConfig, shape: Sequence[int]) -> str:
    """Returns the weight's granularity.

    A scale for a kernel of one tap would hold the whole weight and bypass the table.
    """
    return "channel" if quant.granularity == "kernel" and shape[2] * shape[3] == 1 else quant.granularity
