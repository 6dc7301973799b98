"""This module gives a multiplier's area, clock period and energy inside a unit."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from amnn.circuits import yosys
from amnn.hardware import gates_library
from amnn.hardware.cost.activity import energy, energy_by_net
from amnn.hardware.cost.cells import Library
from amnn.hardware.cost.flow import Circuit
from amnn.hardware.cost.mapped_multipliers import circuit_of
from amnn.hardware.cost.timing import Timed, surroundings, tick_energy, timed
from amnn.hardware.unit.array import Unit, schedule_of
from amnn.hardware.unit.clocks import UnitClocks, requantizer_clocks, unit_clocks
from amnn.hardware.unit.flip_flops import flip_flop_for
from amnn.hardware.unit.netlist import SHARED, bus, requantizer_netlist, unit_netlist
from amnn.hardware.unit.operands import SAMPLES, Operands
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


def _bits(values: np.ndarray, width: int) -> np.ndarray:
    """Returns the bits of values [change, 2, ...] in two's complement, with all other axes joined into the last."""
    bits = values.astype(np.int64)[..., None] >> np.arange(width) & 1
    return bits.reshape(len(values), 2, -1).astype(np.uint8)


def _changes(circuit: Timed, buses: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns the changes for the simulation, from the bits that each input and each register shows."""

    def shown(net: str) -> np.ndarray:
        name, _, bit = net.rpartition("_")
        return buses[name][..., int(bit)]

    inputs = [shown(net) for net in circuit.mapped.inputs]
    taken = [shown(register.output) ^ register.flip_flop.is_inverting for register in circuit.mapped.registers]
    return np.stack([*inputs, *taken], -1)


class Requantizer:
    """A mapped requantizer."""

    def __init__(self, widths: Widths, x_signed: bool, library: Library, time_limit: float) -> None:
        self.netlist = requantizer_netlist(widths, x_signed, library, time_limit)
        self._library = library

    @cached_property
    def timed(self) -> Timed:
        return timed(self.netlist, self._library)

    def energy(self, values: Mapping[str, np.ndarray]) -> float:
        """Returns the energy for one output, from the values of `requantizer_clocks`."""
        nets = [*self.netlist.inputs, *(register.output for register in self.netlist.registers)]
        bus_widths = Counter(net.rpartition("_")[0] for net in nets)
        buses = {name: _bits(values[name], width) for name, width in bus_widths.items()}
        clock_energy = len(self.netlist.registers) * tick_energy(flip_flop_for(self._library), self._library)
        return energy(self.timed, _changes(self.timed, buses)) + clock_energy


_requantizer = lru_cache(maxsize=32)(Requantizer)


class MappedUnit:
    """A unit around a multiplier, with the parts that its array shares, in a library's cells."""

    def __init__(self, circuit: Circuit, bits: tuple[int, int], x_signed: bool, unit: Unit, widths: Widths) -> None:
        self._circuit = circuit
        self._bits = bits
        self._unit = unit
        self._widths = widths
        self.netlist = unit_netlist(circuit, bits, x_signed, unit, widths)
        self.requantizer = _requantizer(widths, x_signed, circuit.library, circuit.time_limit)

    @property
    def areas(self) -> Parts:
        """The areas for one lane."""
        cells = [(cell.area, nets[next(iter(cell.outputs))]) for cell, nets in self.netlist.cells]
        cells += [(register.flip_flop.area, register.output) for register in self.netlist.registers]
        shared = sum(area for area, net in cells if net.startswith(SHARED))
        per_lane = (self.netlist.area - shared) / self._unit.lanes
        if self._circuit.is_large:
            per_lane += self._circuit.in_lane.cells.area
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
        left_out = self._circuit.timed_alone.delay if self._circuit.is_large else 0.0
        return max(self.timed.delay + left_out, self.requantizer.timed.delay)

    def _buses(self, clocks: UnitClocks) -> dict[str, np.ndarray]:
        """Returns the bits of the unit's inputs and registers.

        A register's input is given the register's own change, which it really has one clock earlier.
        """
        x = _bits(clocks.x, self._bits[0])
        w = _bits(clocks.w, self._bits[1])
        flips = np.tile(np.array(self._circuit.in_lane.flips, np.uint8), self._unit.lanes)
        buses = {f"{SHARED}x_in": x, f"{SHARED}inverse_x": x ^ 1, "w_in": w, "w": w, "first": _bits(clocks.first, 1)}
        buses["products"] = _bits(clocks.products, len(self._circuit.in_lane.flips)) ^ flips
        for name, sums, width in (
            ("sum", clocks.entry_sums, self._widths.sum_bits),
            (f"{SHARED}activation_sum", clocks.activation_sums, self._widths.activation_sum_bits),
        ):
            if width:
                buses |= {f"{name}_in": _bits(sums.incoming, width), name: _bits(sums.shown, width)}
        return buses

    def _left_out_energy(self, clocks: UnitClocks) -> float:
        """Returns the energy in one clock of a large circuit's multipliers, of which one is simulated for all."""
        changes = np.arange(len(clocks.x))
        lanes = changes % self._unit.lanes
        x = _bits(clocks.x[changes, :, lanes], self._bits[0])
        w = _bits(clocks.w[changes, :, lanes], self._bits[1])
        return self._unit.lanes * energy(self._circuit.timed_alone, np.concatenate([w, x], -1))

    def energies(self, multiplier: BaseMultiplier, call: Operands, clock_count: int) -> Parts:
        """Returns the energies of a whole call, from a simulation of this many of its clocks."""
        table = multiplier.table.cpu().numpy()
        schedule = schedule_of(call.shape, self._unit)
        clocks = unit_clocks(call, table, multiplier.table_format, self._unit, clock_count)
        by_net = energy_by_net(self.timed, _changes(self.timed, self._buses(clocks)))
        per_tick = tick_energy(flip_flop_for(self._circuit.library), self._circuit.library)
        for register in self.netlist.registers:
            ticks = schedule.loads_per_clock if register.clock == "weight_clock" else 1.0
            by_net[register.output] += ticks * per_tick

        shared = sum(net_energy for net, net_energy in by_net.items() if net.startswith(SHARED))
        per_unit = sum(by_net.values()) - shared
        if self._circuit.is_large:
            per_unit += self._left_out_energy(clocks)
        outputs = requantizer_clocks(
            call._replace(widths=self._widths), table, multiplier.table_format, min(clock_count, SAMPLES)
        )
        return Parts(
            unit=per_unit * schedule.unit_clocks,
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
        return _mapped_unit(circuit, multiplier.bits, multiplier.signed.activation, self.unit, widths)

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
