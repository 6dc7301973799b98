"""This module holds a table whose entries are trained."""

from typing import Any

from torch import Tensor, nn

from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.tables import MAX_BITS, MAX_OUTPUT_BITS, bits_of_shape
from amnn.multipliers.trainable import TrainableMultiplier, straight_through


class LearnedMultiplier(TrainableMultiplier):
    """A trainable copy of `start`, accepted wherever a `Multiplier` is.

    `entries` is a float32 parameter. Layers use it rounded and clamped to the output width, and its gradient passes
    straight through both, so an entry that has left the output range can come back.

    Args:
        dropped_bits: the lowest output bits stay 0, so the circuit has that many fewer outputs.
        keep_zeros: products with a zero operand stay 0.
        symmetric: T[x, w] stays equal to T[w, x].
    """

    _start: Tensor
    _nonzero: Tensor

    def __init__(
        self, start: BaseMultiplier, *, dropped_bits: int = 0, keep_zeros: bool = False, symmetric: bool = False
    ) -> None:
        if not isinstance(start, BaseMultiplier):
            raise TypeError(f"a LearnedMultiplier starts from a Multiplier, not from {type(start).__name__}")
        if not start.has_narrow_table:
            raise ValueError(
                f"a learned table has operands of up to {MAX_BITS} bits and products of up to {MAX_OUTPUT_BITS}, "
                f"but {start.label} is {start.extra_repr()}"
            )
        if not isinstance(dropped_bits, int) or not 0 <= dropped_bits < start.output_bits:
            raise ValueError(f"dropped_bits must be from 0 to {start.output_bits - 1}, not {dropped_bits!r}")
        if symmetric and (
            start.bits[0] != start.bits[1] or start.signed[0] != start.signed[1] or len({*(start.numbers or ())}) > 1
        ):
            raise ValueError(f"a symmetric table needs two operands of one type, not {start.extra_repr()}")
        super().__init__(start.bits, start.signed, output_bits=start.output_bits, numbers=start.present_numbers())
        self._origin = f"learned from {start.label}"
        self.dropped_bits = dropped_bits
        self.keep_zeros = keep_zeros
        self.symmetric = symmetric
        self.entries = nn.Parameter(start.table.float())
        self._is_for_table_scheme = start.needs_table_scheme
        self.fraction_bits = start.fraction_bits
        self.register_constant("_start", start.table.float(), persistent=True)
        self.register_constant("_nonzero", self.exact_values() != 0)
        self.to(self.entries.device)
        self.note_start()

    def penalty(self) -> Tensor:
        """Returns the mean squared distance from the start, in units of the output range.

        Add a multiple of it to the loss.
        """
        return ((self.entries - self._start) / 2**self._output_bits).square().mean()

    def forward(self) -> Tensor:
        entries = (self.entries + self.entries.T).contiguous() / 2 if self.symmetric else self.entries
        if self.dropped_bits:
            step = 1 << self.dropped_bits
            low = self.table_format.low
            high = self.table_format.high
            entries = straight_through(entries, (entries / step).round().clamp(low // step, high // step) * step)
        return entries * self._nonzero if self.keep_zeros else entries

    def options(self) -> dict[str, Any]:
        return {"dropped_bits": self.dropped_bits, "keep_zeros": self.keep_zeros, "symmetric": self.symmetric}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if f"{prefix}entries" in state_dict:
            state_dict.setdefault(f"{prefix}_start", self._start)  # states of version 2 and earlier have none
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _check_state(self, state: dict[str, Tensor], output_bits: int, description: dict[str, Any] | None) -> None:
        super()._check_state(state, output_bits, description)
        bits = bits_of_shape(state.get("entries", self.entries).shape)
        if bits != self.bits:
            raise ValueError(f"it has {bits} bits, but the model's has {self.bits}")
        if not 1 <= output_bits <= MAX_OUTPUT_BITS:
            raise ValueError(f"its output has {output_bits} bits, and at most {MAX_OUTPUT_BITS} are possible")
