"""This module maps large sums quickly. ABC maps each kind of block once, and copies of those are then joined.

Most libraries' adders invert, so each block takes the form that needs the fewest new inverters.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from amnn.circuits.blocks import KINDS, Block, BlockLogic
from amnn.circuits.logic import Logic
from amnn.hardware.cost.cells import Library
from amnn.hardware.cost.mapping import Mapped, Placed, plain_mappings, without_last_inverters


class _Form(NamedTuple):
    """A block in cells, which take some of its inputs inverted and give some of its outputs inverted."""

    cells: Mapped
    area: float
    input_flips: tuple[int, ...]
    output_flips: tuple[int, ...]


@lru_cache(maxsize=128)
def _forms(kind: str, inputs: int, outputs: tuple[int, ...], library: Library, time_limit: float) -> list[_Form]:
    """Returns the forms of a block of which only the outputs in these positions are needed."""
    input_flips = list(product((0, 1), repeat=2)) if inputs == 2 else [(0,) * inputs, (1,) * inputs]
    variants = list(product(input_flips, (0, 1)))
    circuits = []
    for flips, output_flip in variants:
        logic = Logic(inputs)
        results = KINDS[kind](logic, *(bit ^ flip for bit, flip in zip(logic.inputs, flips, strict=True)))
        logic.outputs = [results[position] ^ output_flip for position in outputs]
        circuits.append(logic)
    forms = []
    for (flips, output_flip), mapped in zip(variants, plain_mappings(circuits, library, time_limit), strict=True):
        cells, output_flips = without_last_inverters(mapped, library.inverter)
        forms.append(_Form(cells, cells.area, flips, tuple(flip ^ output_flip for flip in output_flips)))
    return forms


class _Joiner:
    """The cells that have been placed so far, and the net of each literal that they give."""

    def __init__(self, logic: BlockLogic, library: Library) -> None:
        self.inputs = [f"n{literal}" for literal in logic.inputs]
        self.cells: list[Placed] = []
        self._nets = {0: "0", 1: "1", **dict(zip(logic.inputs, self.inputs, strict=True))}
        self._inverter = library.inverter

    def net_of(self, literal: int) -> str:
        """Returns the literal's net, and adds an inverter if only its inverse has one."""
        if literal not in self._nets:
            (source,) = self._inverter.inputs
            (result,) = self._inverter.outputs
            self._nets[literal] = f"n{literal}"
            self.cells.append(Placed(self._inverter, {source: self._nets[literal ^ 1], result: self._nets[literal]}))
        return self._nets[literal]

    def place(self, block: Block, outputs: tuple[int, ...], forms: list[_Form]) -> None:
        def literals_for(form: _Form) -> list[int]:
            return [literal ^ flip for literal, flip in zip(block.inputs, form.input_flips, strict=True)]

        def added_area(form: _Form) -> float:
            missing = sum(literal not in self._nets for literal in literals_for(form))
            return round(form.area + missing * self._inverter.area, 9)

        form = min(forms, key=added_area)
        outer = dict(zip(form.cells.inputs, map(self.net_of, literals_for(form)), strict=True))
        prefix = f"b{len(self.cells)}"
        for cell, nets in form.cells.cells:
            self.cells.append(Placed(cell, {pin: outer.get(net, prefix + net) for pin, net in nets.items()}))
        for position, net, flip in zip(outputs, form.cells.outputs, form.output_flips, strict=True):
            self._nets[block.outputs[position] ^ flip] = prefix + net


def mapped_by_blocks(logic: BlockLogic, library: Library, time_limit: float) -> Mapped:
    """Returns the logic in the library's cells."""
    joiner = _Joiner(logic, library)
    for block, outputs in logic.blocks():
        joiner.place(block, outputs, _forms(block.kind, len(block.inputs), outputs, library, time_limit))
    output_nets = [joiner.net_of(literal) for literal in logic.outputs]
    return Mapped(joiner.inputs, joiner.cells, output_nets)
