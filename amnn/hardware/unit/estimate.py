"""This module gives a multiplier's area, clock period and energy inside a unit."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np

from amnn.adders.taps import chained_tap
from amnn.circuits import yosys
from amnn.circuits.tap import Tap
from amnn.hardware import gates_library
from amnn.hardware.cost.activity import energy, energy_by_net
from amnn.hardware.cost.cells import Library
from amnn.hardware.cost.flow import Circuit
from amnn.hardware.cost.mapped_multipliers import circuit_of
from amnn.hardware.cost.timing import Timed, surroundings, tick_energy, timed
from amnn.hardware.unit import stages
from amnn.hardware.unit.array import Unit, schedule_of
from amnn.hardware.unit.clocks import UnitClocks, requantizer_clocks, unit_clocks
from amnn.hardware.unit.flip_flops import flip_flop_for
from amnn.hardware.unit.netlist import SHARED, bus, unit_netlist
from amnn.hardware.unit.operands import SAMPLES, Operands
from amnn.hardware.unit.stages import bits_of, changes_of
from amnn.hardware.unit.widths import Widths, widest
from amnn.multipliers.base import BaseMultiplier

GOALS = {"energy": "unit energy, fJ", "area": "unit area, µm²"}  # what a ranking can be by, each with its axis's title

_CLOCKS = 1024  # that are simulated for one figure of energy, of one call or of all together
_FEWEST_CLOCKS = 64  # of one call


def check_goal(goal: str) -> None:
    """Raises a ValueError unless this is one of the `GOALS`."""
    if goal not in GOALS:
        raise ValueError(f"unknown goal {goal!r}; choose from {', '.join(GOALS)}")


class Parts(NamedTuple):
    """A figure for one lane or one product, by where it arises."""

    unit: float  # the weights' register, the multipliers, the adders and the accumulator
    shared: float  # the activations' register and their sum
    requantizer: float


class MappedUnit:
    """A unit around a multiplier, with the parts that its array shares, in a library's cells."""

    def __init__(
        self,
        circuit: Circuit,
        bits: tuple[int, int],
        x_signed: bool,
        unit: Unit,
        widths: Widths,
        tap: Tap | None = None,
    ) -> None:
        self._circuit = circuit
        self._bits = bits
        self._unit = unit if tap is None else unit.with_one_lane()
        self._widths = widths
        self._leaves_multipliers_out = circuit.is_large and tap is None
        self.netlist = unit_netlist(circuit, bits, x_signed, self._unit, widths, tap)
        self.requantizer = stages.requantizer(widths, x_signed, circuit.library, circuit.time_limit)
        self._block_scaler = None
        if widths.block:
            self._block_scaler = stages.block_scaler(widths.sum_bits, circuit.library, circuit.time_limit)

    @property
    def areas(self) -> Parts:
        """The areas for one lane."""
        cells = [(cell.area, nets[next(iter(cell.outputs))]) for cell, nets in self.netlist.cells]
        cells += [(register.flip_flop.area, register.output) for register in self.netlist.registers]
        shared = sum(area for area, net in cells if net.startswith(SHARED))
        per_lane = (self.netlist.area - shared) / self._unit.lanes
        if self._leaves_multipliers_out:
            per_lane += self._circuit.in_lane.cells.area
        if self._block_scaler is not None:
            per_lane += self._block_scaler.netlist.area / self._unit.lanes
        lanes_in_array = self._unit.lanes * self._unit.array_size
        return Parts(per_lane, shared / lanes_in_array, self.requantizer.netlist.area / lanes_in_array)

    @property
    def _broadcast(self) -> list[str]:
        return bus(f"{SHARED}inverse_x", self._unit.lanes * self._bits[0])

    @cached_property
    def timed(self) -> Timed:
        """The timed unit, whose shared register also drives the inverters of the array's other units."""
        library = self._circuit.library
        _, inverter_load = surroundings(library)
        return timed(self.netlist, library, dict.fromkeys(self._broadcast, (self._unit.array_size - 1) * inverter_load))

    @property
    def clock_period(self) -> float:
        """The shortest period at which the unit and the requantizer work."""
        left_out = self._circuit.timed_alone.delay if self._leaves_multipliers_out else 0.0
        later_stages = [self.requantizer, *([self._block_scaler] if self._block_scaler else [])]
        return max(self.timed.delay + left_out, *(stage.timed.delay for stage in later_stages))

    def _buses(self, clocks: UnitClocks) -> dict[str, np.ndarray]:
        """Returns the bits of the unit's inputs and registers.

        A register's input is given the register's own change, which it really has one clock earlier.
        """
        x = bits_of(clocks.x, self._bits[0])
        w = bits_of(clocks.w, self._bits[1])
        buses = {f"{SHARED}x_in": x, f"{SHARED}inverse_x": x ^ 1, "w_in": w, "w": w, "first": bits_of(clocks.first, 1)}
        if self._leaves_multipliers_out:
            flips = np.tile(np.array(self._circuit.in_lane.flips, np.uint8), self._unit.lanes)
            buses["products"] = bits_of(clocks.products, len(self._circuit.in_lane.flips)) ^ flips
        for name, sums, width in (
            ("sum", clocks.entry_sums, self._widths.sum_bits),
            (f"{SHARED}activation_sum", clocks.activation_sums, self._widths.activation_sum_bits),
        ):
            if width:
                buses |= {f"{name}_in": bits_of(sums.incoming, width), name: bits_of(sums.shown, width)}
        return buses

    def _left_out_energy(self, clocks: UnitClocks) -> float:
        """Returns the energy in one clock of a large circuit's multipliers, of which one is simulated for all."""
        changes = np.arange(len(clocks.x))
        lanes = changes % self._unit.lanes
        x = bits_of(clocks.x[changes, :, lanes], self._bits[0])
        w = bits_of(clocks.w[changes, :, lanes], self._bits[1])
        return self._unit.lanes * energy(self._circuit.timed_alone, np.concatenate([w, x], -1))

    def energies(self, multiplier: BaseMultiplier, call: Operands, clock_count: int) -> Parts:
        """Returns the energies of a whole call, from a simulation of this many of its clocks."""
        schedule = schedule_of(call.shape, self._unit)
        taps = call.shape.taps
        summed_taps = min(self._widths.block or taps, taps)  # the accumulator starts anew with each block
        shape = call.shape._replace(taps=summed_taps)
        call = call._replace(x=call.x[..., :summed_taps], w=call.w[:, :summed_taps], shape=shape, widths=self._widths)
        clocks = unit_clocks(call, multiplier, self._unit, clock_count)
        by_net = energy_by_net(self.timed, changes_of(self.timed, self._buses(clocks)))
        per_tick = tick_energy(flip_flop_for(self._circuit.library), self._circuit.library)
        for register in self.netlist.registers:
            ticks = schedule.loads_per_clock if register.clock == "weight_clock" else 1.0
            by_net[register.output] += ticks * per_tick

        shared = sum(net_energy for net, net_energy in by_net.items() if net.startswith(SHARED))
        per_unit = sum(by_net.values()) - shared
        if self._leaves_multipliers_out:
            per_unit += self._left_out_energy(clocks)
        outputs = requantizer_clocks(call, multiplier, min(clock_count, SAMPLES))
        per_sum = 0.0
        if self._block_scaler is not None:
            per_block = self._block_scaler.energy(stages.block_scaler_clocks(outputs["finished_sum"]))
            per_sum = per_block * ceil(taps / summed_taps)
        return Parts(
            unit=per_unit * schedule.unit_clocks + per_sum * call.shape.sums,
            shared=shared * schedule.array_clocks,
            requantizer=self.requantizer.energy(outputs) * call.shape.sums,
        )


_mapped_unit = lru_cache(maxsize=16)(MappedUnit)


class Estimator(NamedTuple):
    """A unit and a library of cells, in which multipliers are compared on the operands of some calls."""

    unit: Unit
    library: Library
    time_limit: float = yosys.TIME_LIMIT

    def mapped(self, multiplier: BaseMultiplier, calls: Sequence[Operands]) -> MappedUnit:
        """Returns the unit that is wide enough for these calls."""
        circuit = circuit_of(multiplier, self.library, self.time_limit)
        widths = widest(call.widths for call in calls)
        tap = chained_tap(multiplier, calls[0].adder)
        return _mapped_unit(circuit, multiplier.bits, multiplier.signed.activation, self.unit, widths, tap)

    def area(self, multiplier: BaseMultiplier, calls: Sequence[Operands]) -> float:
        """Returns the µm² for one lane."""
        return sum(self.mapped(multiplier, calls).areas)

    def check_has_energy(self) -> None:
        """Raises an error that says why energies cannot be estimated, if they cannot."""
        if self.library.lacks:
            raise ValueError(f"the cell library gives no delay or energy, since {self.library.lacks}")
        gates_library.prepare()

    def energies(self, multiplier: BaseMultiplier, calls: Sequence[Operands]) -> Parts:
        """Returns the fJ for one product, as means over the calls' products."""
        self.check_has_energy()
        mapped = self.mapped(multiplier, calls)
        products = max(sum(call.products for call in calls), 1)
        totals = np.zeros(len(Parts._fields))
        for call in calls:
            clock_count = max(_FEWEST_CLOCKS, _CLOCKS * call.products // products)
            totals += mapped.energies(multiplier, call, clock_count)
        return Parts(*(totals / products).tolist())

    def figure(self, goal: str, multiplier: BaseMultiplier, calls: Sequence[Operands]) -> float:
        """Returns the energy for one product or the area for one lane, as the goal says."""
        return sum(self.energies(multiplier, calls)) if goal == "energy" else self.area(multiplier, calls)
