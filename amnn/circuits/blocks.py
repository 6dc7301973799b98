"""This module holds logic that remembers its adders and multiplexers, so that it can be mapped block by block."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from amnn.circuits.logic import Logic


def _both(logic: Logic, a: int, b: int) -> list[int]:
    return [logic.both(a, b)]


def _differ(logic: Logic, a: int, b: int) -> list[int]:
    return [logic.differ(a, b)]


def _added(logic: Logic, *bits: int) -> Sequence[int]:
    return logic.added(*bits)


def _selected(logic: Logic, is_high: int, high: int, is_low: int, low: int) -> list[int]:
    return [logic.either(logic.both(is_high, high), logic.both(is_low, low))]


# What each kind of block computes from its inputs.
KINDS: dict[str, Callable[..., Sequence[int]]] = {"&": _both, "^": _differ, "adder": _added, "multiplexer": _selected}


class Block(NamedTuple):
    """One of the `KINDS`, with the literals that it reads and those that it gives."""

    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class BlockLogic(Logic):
    """Logic whose adders and multiplexers stay recognisable."""

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs)
        self._blocks: dict[int, Block] = {}  # by the plain literal of each output

    def _remember(self, block: Block) -> None:
        """Remembers a block, unless constants or repeated inputs have made it something simpler."""
        last_input = max(block.inputs) | 1
        if min(block.inputs) > 1 and min(block.outputs) > last_input:
            for literal in block.outputs:
                self._blocks.setdefault(literal & ~1, block)

    def added(self, a: int, b: int, c: int = 0) -> tuple[int, int]:
        total, carry = super().added(a, b, c)
        least, *others = sorted((a, b, c))
        if least > 1:
            self._remember(Block("adder", (a, b, c), (total, carry)))
        else:  # with a constant 1, it is a half adder whose inputs and outputs are all inverted
            self._remember(Block("adder", tuple(bit ^ least for bit in others), (total ^ least, carry ^ least)))
        return total, carry

    def choose(self, select: int, low: int, high: int) -> int:
        chosen = super().choose(select, low, high)
        if low | 1 != high | 1:
            self._remember(Block("multiplexer", (select, high, select ^ 1, low), (chosen,)))
        return chosen

    def blocks(self) -> list[tuple[Block, tuple[int, ...]]]:
        """Returns the blocks that the outputs depend on, in order, each with the positions of its needed outputs."""
        needed = {literal & ~1 for literal in self.outputs}
        positions: dict[Block, list[int]] = {}
        for gate, literal in reversed(self._gates.items()):
            if literal in needed:
                block = self._blocks.get(literal) or Block(gate.operator, (gate.a, gate.b), (literal,))
                needed |= {source & ~1 for source in block.inputs}
                # A block belongs where its earliest output is, so it moves to the end of this reversed list.
                positions[block] = [*positions.pop(block, ()), [output & ~1 for output in block.outputs].index(literal)]
        return [(block, tuple(sorted(used))) for block, used in reversed(positions.items())]
