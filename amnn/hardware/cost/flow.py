"""This module gives every circuit its area, delay and energy, alone and as a lane of a dot product."""

import copy
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from amnn.circuits.adders import LANES, dot_product
from amnn.circuits.logic import Logic
from amnn.hardware.cost.activity import energy
from amnn.hardware.cost.cells import Cell, Library
from amnn.hardware.cost.mapping import LARGE, Mapped, Placed, lut_count, mappings
from amnn.hardware.cost.timing import Timed, timed

_PRODUCTS = 1 << 13  # that are simulated for one figure of energy
_LANE_TRIES = 3  # of a multiplier's mappings, for which the adders are mapped too


class Figures(NamedTuple):
    """A circuit's figures in µm², ps and fJ. Area and energy are for one product."""

    area: float
    delay: float
    energy: float


def stimulus(shares: np.ndarray, steps: int, lanes: int = 1) -> np.ndarray:
    """Returns the bits [step, input] of pairs that are drawn independently.

    `shares` is by the operands' bit patterns.
    """
    drawn = np.random.RandomState(0).choice(shares.size, (steps, lanes), p=shares.flatten() / shares.sum())
    return (drawn[..., None] >> np.arange(shares.size.bit_length() - 1) & 1).reshape(steps, -1)


def _without_last_inverters(multiplier: Mapped, inverter: Cell) -> tuple[Mapped, list[int]]:
    """Returns the multiplier without its last inverters, and which outputs are now inverted.

    Adders take either polarity.
    """
    (source,) = inverter.inputs
    (result,) = inverter.outputs
    before = {nets[result]: nets[source] for cell, nets in multiplier.cells if cell is inverter}
    read = {nets[pin] for cell, nets in multiplier.cells for pin in cell.inputs}
    gone = {net for net in before if net not in read}
    cells = [placed for placed in multiplier.cells if placed.cell is not inverter or placed.nets[result] not in gone]
    outputs = [before[net] if net in gone else net for net in multiplier.outputs]
    return Mapped(multiplier.inputs, cells, outputs), [int(net in gone) for net in multiplier.outputs]


def _joined(multiplier: Mapped, adders: Mapped) -> Mapped:
    """Returns `LANES` copies of the multiplier, in front of the adders."""

    def in_lane(lane: int, net: str) -> str:
        return net if net in "01" else f"lane{lane}_{net}"

    products = (in_lane(lane, net) for lane in range(LANES) for net in multiplier.outputs)
    same = dict(zip(adders.inputs, products, strict=True))
    cells = [
        Placed(cell, {pin: in_lane(lane, net) for pin, net in nets.items()})
        for lane in range(LANES)
        for cell, nets in multiplier.cells
    ]
    cells += [Placed(cell, {pin: same.get(net, net) for pin, net in nets.items()}) for cell, nets in adders.cells]
    inputs = [in_lane(lane, net) for lane in range(LANES) for net in multiplier.inputs]
    return Mapped(inputs, cells, [same.get(net, net) for net in adders.outputs])


@lru_cache(maxsize=256)
def _adders(inverted: tuple[int | None, ...], signed: bool, library: Library, time_limit: float) -> Mapped:
    """Returns the adders for products whose bits are plain (0), inverted (1) or constant (None)."""
    wires = Logic(len(inverted))
    wires.outputs = [0 if flip is None else bit ^ flip for bit, flip in zip(wires.inputs, inverted, strict=True)]
    return mappings(dot_product(wires, signed), library, time_limit, restructure=False)[0]


class Circuit:
    """Maps on first use. `signed` says whether the product is."""

    def __init__(self, logic: Logic, signed: bool, library: Library, time_limit: float) -> None:
        self._logic = logic
        self._signed = signed
        self._library = library
        self._time_limit = time_limit
        self._is_large = len(logic.gates()) > LARGE

    @cached_property
    def _mappings(self) -> list[Mapped]:
        return mappings(self._logic, self._library, self._time_limit)

    @property
    def alone(self) -> Mapped:
        return self._mappings[0]

    @cached_property
    def _lane(self) -> tuple[Mapped, Mapped]:
        """The multiplier and the adders. The product may reach them inverted, if that is smaller."""
        inverted = copy.copy(self._logic)
        candidates = []
        inverted.outputs = [literal ^ 1 for literal in inverted.outputs]
        forms = self._mappings, [] if self._is_large else mappings(inverted, self._library, self._time_limit)
        for flip, mapping in ((flip, mapping) for flip, form in enumerate(forms) for mapping in form):
            multiplier, flips = _without_last_inverters(mapping, self._library.inverter)
            bits = (None if net in "01" else part ^ flip for net, part in zip(multiplier.outputs, flips, strict=True))
            candidates.append((multiplier, tuple(bits)))
        smallest = sorted(candidates, key=lambda pair: round(pair[0].area, 9))[:_LANE_TRIES]
        lanes = [(part, _adders(bits, self._signed, self._library, self._time_limit)) for part, bits in smallest]
        return min(lanes, key=lambda parts: round(parts[0].area + parts[1].area / LANES, 9))

    @property
    def lane_area(self) -> float:
        return self._lane[0].area + self._lane[1].area / LANES

    @cached_property
    def luts(self) -> int:
        return lut_count(self._logic, self._time_limit)

    @cached_property
    def timed(self) -> tuple[Timed, Timed]:
        """The timed multiplier and the timed dot product. For a large circuit the second is the adders alone."""
        return timed(self.alone, self._library), timed(
            self._lane[1] if self._is_large else _joined(*self._lane), self._library
        )

    def figures(self, shares: np.ndarray) -> tuple[Figures, Figures]:
        """Returns the figures of the multiplier alone and of a lane, whose delay is that of the whole dot product."""
        (alone, lanes) = self.timed
        steps = _PRODUCTS // LANES
        multiplier_figures = Figures(
            self.alone.area, alone.delay, energy(alone, stimulus(shares, steps if self._is_large else _PRODUCTS))
        )
        if not self._is_large:
            return multiplier_figures, Figures(
                self.lane_area, lanes.delay, energy(lanes, stimulus(shares, steps, LANES)) / LANES
            )
        words = np.bincount(self._logic.words(), shares.flatten(), 1 << len(self._logic.outputs))
        adding = energy(lanes, stimulus(words, steps, LANES)) / LANES
        return multiplier_figures, Figures(
            self.lane_area, multiplier_figures.delay + lanes.delay, multiplier_figures.energy + adding
        )
