"""This module gives every circuit its area, delay and energy, alone and as a lane of a dot product."""

import copy
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from amnn.circuits.adders import LANES, dot_product
from amnn.circuits.logic import Logic
from amnn.hardware.cost.activity import energy, successive
from amnn.hardware.cost.block_mapping import mapped_by_blocks
from amnn.hardware.cost.cells import Library
from amnn.hardware.cost.mapping import LARGE, Mapped, Placed, lut_count, mappings, without_last_inverters
from amnn.hardware.cost.timing import Timed, timed

SIMULATED_PRODUCTS = 1 << 13  # for one figure of energy
_LANE_TRIES = 3  # of a multiplier's mappings, for which the adders are mapped too


class Figures(NamedTuple):
    """A circuit's figures in µm², ps and fJ. Area and energy are for one product."""

    area: float
    delay: float
    energy: float


class LaneMultiplier(NamedTuple):
    """A multiplier as it stands before adders, which take each bit of the product in either polarity."""

    cells: Mapped
    flips: tuple[int, ...]  # 1 for each output that is inverted

    @property
    def constants(self) -> tuple[int | None, ...]:
        """The value of each bit of the product that never changes, and None for the others."""
        outputs = zip(self.cells.outputs, self.flips, strict=True)
        return tuple(int(net) ^ flip if net in ("0", "1") else None for net, flip in outputs)


def stimulus(shares: np.ndarray, steps: int, lanes: int = 1) -> np.ndarray:
    """Returns the bits [step, input] of pairs that are drawn independently.

    `shares` is by the operands' bit patterns.
    """
    drawn = np.random.RandomState(0).choice(shares.size, (steps, lanes), p=shares.flatten() / shares.sum())
    return (drawn[..., None] >> np.arange(shares.size.bit_length() - 1) & 1).reshape(steps, -1)


def _energy_on(circuit: Timed, steps: np.ndarray, lanes: int = 1) -> float:
    """Returns the energy of one product, for these bits [step, input] of all lanes."""
    return energy(circuit, successive(steps)) / lanes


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
    return mapped_by_blocks(dot_product(wires, signed), library, time_limit)


class Circuit:
    """A multiplier's logic, which is mapped when a figure first needs that. `signed` says whether the product is."""

    def __init__(self, logic: Logic, signed: bool, library: Library, time_limit: float) -> None:
        self.logic = logic
        self.signed = signed
        self.library = library
        self.time_limit = time_limit
        self.is_large = len(logic.gates()) > LARGE
        self._last_figures: tuple[bytes, tuple[Figures, Figures]] | None = None  # with the inputs that they are for

    @cached_property
    def _mappings(self) -> list[Mapped]:
        return mappings(self.logic, self.library, self.time_limit)

    @property
    def alone(self) -> Mapped:
        return self._mappings[0]

    def _lane_multipliers(self) -> list[LaneMultiplier]:
        """Returns every mapping of the product and of its inverse."""
        forms = [self._mappings]
        if not self.is_large:
            inverted = copy.copy(self.logic)
            inverted.outputs = [literal ^ 1 for literal in inverted.outputs]
            forms.append(mappings(inverted, self.library, self.time_limit))
        multipliers = []
        for form_flip, form in enumerate(forms):
            for mapping in form:
                cells, flips = without_last_inverters(mapping, self.library.inverter)
                multipliers.append(LaneMultiplier(cells, tuple(flip ^ form_flip for flip in flips)))
        return multipliers

    def _adders_for(self, multiplier: LaneMultiplier) -> Mapped:
        bits = zip(multiplier.flips, multiplier.constants, strict=True)
        inverted = tuple(flip if constant is None else None for flip, constant in bits)
        return _adders(inverted, self.signed, self.library, self.time_limit)

    def _area_with_adders(self, multiplier: LaneMultiplier) -> float:
        return multiplier.cells.area + self._adders_for(multiplier).area / LANES

    @cached_property
    def in_lane(self) -> LaneMultiplier:
        """The form of the multiplier that is smallest together with its adders."""
        smallest = sorted(self._lane_multipliers(), key=lambda multiplier: round(multiplier.cells.area, 9))
        return min(smallest[:_LANE_TRIES], key=lambda multiplier: round(self._area_with_adders(multiplier), 9))

    @property
    def lane_area(self) -> float:
        return self._area_with_adders(self.in_lane)

    @cached_property
    def luts(self) -> int:
        return lut_count(self.logic, self.time_limit)

    @cached_property
    def timed_alone(self) -> Timed:
        return timed(self.alone, self.library)

    @cached_property
    def _timed_lanes(self) -> Timed:
        """The timed dot product or, for a large circuit, its adders alone."""
        adders = self._adders_for(self.in_lane)
        return timed(adders if self.is_large else _joined(self.in_lane.cells, adders), self.library)

    def figures_alone(self, pairs: np.ndarray) -> Figures:
        """Returns the figures of the multiplier alone, whose inputs take these bits [step, input]."""
        steps = pairs[: SIMULATED_PRODUCTS // LANES] if self.is_large else pairs
        return Figures(self.alone.area, self.timed_alone.delay, _energy_on(self.timed_alone, steps))

    def figures(self, pairs: np.ndarray) -> tuple[Figures, Figures]:
        """Returns those figures and those of a lane, whose delay is that of the whole dot product."""
        key = pairs.tobytes()
        if self._last_figures is None or self._last_figures[0] != key:
            self._last_figures = key, self._figures(pairs)
        return self._last_figures[1]

    def _figures(self, pairs: np.ndarray) -> tuple[Figures, Figures]:
        lanes = self._timed_lanes
        alone = self.figures_alone(pairs)
        steps = len(pairs) // LANES
        if not self.is_large:
            return alone, Figures(self.lane_area, lanes.delay, _energy_on(lanes, pairs.reshape(steps, -1), LANES))
        products = np.stack(self.logic.run(list(pairs.T.astype(bool))), 1)
        adding = _energy_on(lanes, products.reshape(steps, -1), LANES)
        return alone, Figures(self.lane_area, alone.delay + lanes.delay, alone.energy + adding)
