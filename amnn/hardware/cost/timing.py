"""This module times mapped cells statically, and finds what each transition costs. Wires have no load or delay."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from amnn.hardware.cost.cells import FALL, RISE, Figure, FlipFlop, Library
from amnn.hardware.cost.mapping import Mapped, Placed, Register

_FAN_OUT = 4  # inputs rise and fall as if the smallest inverter drove this many of its kind


class Node(NamedTuple):
    """One output of a cell."""

    net: str
    inputs: list[str]
    truth: int
    delay: float  # the mean over its arcs
    energy: float  # inside the cell, for a transition of the net
    idle_energy: float  # for a transition of an input that leaves the net as it is


class Timed(NamedTuple):
    mapped: Mapped
    inputs: list[str]  # those of `mapped`, and then the bit that each register has taken
    delay: float  # of the longest path, to an output or through a register's setup time
    nodes: list[Node]
    charging: dict[str, float]  # the energy that each net's loads take, per transition


def surroundings(library: Library) -> tuple[float, float]:
    """Returns the transition time of the inputs, and the load on each output, which is one inverter."""
    (pin,) = library.inverter.inputs.values()
    (output,) = library.inverter.outputs.values()
    slew = 0.0
    load = fmean(pin.loads)
    for _ in range(3):
        slew = fmean(arc.slew(slew, _FAN_OUT * load) for arc in output.arcs)
    return slew, load


def _mean(figures: Sequence[Figure], slew: float, load: float) -> float:
    return fmean(figure(slew, load) for figure in figures) if figures else 0.0


def tick_energy(flip_flop: FlipFlop, library: Library) -> float:
    """Returns what one period of the clock costs in a flip-flop whose bit stays as it is."""
    slew, _ = surroundings(library)
    per_edge = _mean(flip_flop.clock.energies, slew, 0) + fmean(flip_flop.clock.loads) * library.volts**2 / 2
    return 2 * per_edge


def _loads(mapped: Mapped, output_load: float, more_loads: Mapping[str, float]) -> dict[str, list[float]]:
    """Returns the capacitance on each net, for a rising and for a falling edge."""
    loads = defaultdict[str, list[float]](lambda: [0.0, 0.0])
    for edge in (RISE, FALL):
        for net in mapped.outputs:
            loads[net][edge] += output_load
        for net, load in more_loads.items():
            loads[net][edge] += load
        for cell, nets in mapped.cells:
            for name, pin in cell.inputs.items():
                loads[nets[name]][edge] += pin.loads[edge]
        for register in mapped.registers:
            loads[register.data][edge] += register.flip_flop.data.loads[edge]
    return loads


class _Analysis:
    """The arrival and transition times of both edges of every net that has been reached so far."""

    def __init__(self, inputs: Sequence[str], input_slew: float, loads: dict[str, list[float]]) -> None:
        self.input_slew = input_slew  # also that of the clock
        self.loads = loads
        self.arrivals = {net: [0.0, 0.0] for net in ("0", "1", *inputs)}
        self.slews = {net: [input_slew, input_slew] for net in self.arrivals}
        self.nodes: list[Node] = []

    def add_register(self, register: Register, taken_bit: str) -> None:
        net = register.output
        output = register.flip_flop.output
        arrival = self.arrivals[net] = [0.0, 0.0]
        slew = self.slews[net] = [0.0, 0.0]
        for arc in output.arcs:
            point = self.input_slew, self.loads[net][arc.edge]
            arrival[arc.edge] = max(arrival[arc.edge], arc.delay(*point))
            slew[arc.edge] = max(slew[arc.edge], arc.slew(*point))
        energy = _mean(output.energies, self.input_slew, fmean(self.loads[net]))
        self.nodes.append(Node(net, [taken_bit], output.truth, fmean(arrival), energy, 0.0))

    def add_gate(self, placed: Placed) -> None:
        cell, nets = placed
        inputs = [nets[name] for name in cell.inputs]
        typical_slew = fmean([slew for net in inputs for slew in self.slews[net]])
        idle = fmean([_mean(pin.energies, typical_slew, 0) for pin in cell.inputs.values()]) / len(cell.outputs)
        for name, output in cell.outputs.items():
            net = nets[name]
            delays = []
            arrival = self.arrivals[net] = [0.0, 0.0]
            slew = self.slews[net] = [0.0, 0.0]
            for arc in output.arcs:
                source = nets[arc.pin]
                point = self.slews[source][arc.cause], self.loads[net][arc.edge]
                delay = arc.delay(*point)
                arrival[arc.edge] = max(arrival[arc.edge], self.arrivals[source][arc.cause] + delay)
                slew[arc.edge] = max(slew[arc.edge], arc.slew(*point))
                if arc.pin in cell.inputs:
                    delays.append(delay)
            energy = _mean(output.energies, typical_slew, fmean(self.loads[net]))
            self.nodes.append(Node(net, inputs, output.truth, fmean(delays), energy, idle))

    def shortest_period(self, register: Register) -> float:
        """Returns the period of the clock in which the register's data arrives in time."""
        edges = zip(self.arrivals[register.data], self.slews[register.data], register.flip_flop.setups, strict=True)
        return max(arrival + setup(slew, self.input_slew) for arrival, slew, setup in edges)


def timed(mapped: Mapped, library: Library, more_loads: Mapping[str, float] | None = None) -> Timed:
    """Times the circuit. `more_loads` has the fF that cells outside it put on some of its nets."""
    input_slew, output_load = surroundings(library)
    taken_bits = [f"{register.output}_taken" for register in mapped.registers]
    analysis = _Analysis(mapped.inputs, input_slew, _loads(mapped, output_load, more_loads or {}))
    for register, taken_bit in zip(mapped.registers, taken_bits, strict=True):
        analysis.add_register(register, taken_bit)
    for placed in mapped.cells:
        analysis.add_gate(placed)

    charging = {net: fmean(load) * library.volts**2 / 2 for net, load in analysis.loads.items()}
    for register in mapped.registers:
        charging[register.data] += _mean(register.flip_flop.data.energies, fmean(analysis.slews[register.data]), 0)
    ends = [max(analysis.arrivals[net]) for net in mapped.outputs]
    ends += [analysis.shortest_period(register) for register in mapped.registers]
    return Timed(mapped, [*mapped.inputs, *taken_bits], max(ends), analysis.nodes, charging)
