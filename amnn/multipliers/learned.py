"""A table whose entries are trained."""

from torch import Tensor, nn

from .base import BaseMultiplier
from .multiplier import Multiplier
from .tables import MAX_OUTPUT_BITS, bits_of_shape


class LearnedMultiplier(BaseMultiplier):
    """A trainable copy of `start`, accepted wherever a `Multiplier` is.

    `entries` is a float32 parameter. Layers use it rounded and clamped to the output width, and its gradient passes
    straight through both, so an entry that has left the output range can come back.
    """

    def __init__(self, start: BaseMultiplier) -> None:
        if not isinstance(start, BaseMultiplier):
            raise TypeError(f"a LearnedMultiplier starts from a Multiplier, not from {type(start).__name__}")
        super().__init__(start.bits, start.signed, start.output_bits)
        self.entries = nn.Parameter(start.table.float())
        self.to(self.entries.device)

    def freeze(self) -> Multiplier:
        """The current table, as a fixed multiplier of its own."""
        return Multiplier(self.table, self.signed, output_bits=self.output_bits).to(self.format.device)

    def _entries(self) -> Tensor:
        return self.entries

    def _check_state(self, state: dict[str, Tensor], output_bits: int) -> None:
        bits = bits_of_shape(state.get("entries", self.entries).shape)
        if bits != self.bits:
            raise ValueError(f"it has {bits} bits, but the model's has {self.bits}")
        if not 1 <= output_bits <= MAX_OUTPUT_BITS:
            raise ValueError(f"its output has {output_bits} bits, and at most {MAX_OUTPUT_BITS} are possible")
