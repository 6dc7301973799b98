"""This module times mapped cells statically, and finds what each transition costs. Wires have no load or delay."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from amnn.hardware.cost.cells import FALL, RISE, Figure, Library
from amnn.hardware.cost.mapping import Mapped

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
    delay: float  # of the longest path
    nodes: list[Node]
    charging: dict[str, float]  # the energy that each net's load takes, per transition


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


def timed(mapped: Mapped, library: Library) -> Timed:
    (first_slew, last_load) = surroundings(library)
    loads = defaultdict[str, list[float]](lambda: [0.0, 0.0])
    for edge in (RISE, FALL):
        for net in mapped.outputs:
            loads[net][edge] += last_load
        for cell, nets in mapped.cells:
            for name, pin in cell.inputs.items():
                loads[nets[name]][edge] += pin.loads[edge]
    arrivals = {net: [0.0, 0.0] for net in ("0", "1", *mapped.inputs)}
    slews = {net: [first_slew] * 2 for net in arrivals}
    nodes = []
    for cell, nets in mapped.cells:
        inputs = [nets[name] for name in cell.inputs]
        typical = fmean(slew for net in inputs for slew in slews[net])
        idle = fmean(_mean(pin.energies, typical, 0) for pin in cell.inputs.values()) / len(cell.outputs)
        for name, output in cell.outputs.items():
            net = nets[name]
            delays = []
            arrival, slew = arrivals[net], slews[net] = [0.0, 0.0], [0.0, 0.0]
            for arc in output.arcs:
                point = slews[nets[arc.pin]][arc.cause], loads[net][arc.edge]
                delay = arc.delay(*point)
                arrival[arc.edge] = max(arrival[arc.edge], arrivals[nets[arc.pin]][arc.cause] + delay)
                slew[arc.edge] = max(slew[arc.edge], arc.slew(*point))
                if arc.pin in cell.inputs:
                    delays.append(delay)
            energy = _mean(output.energies, typical, fmean(loads[net]))
            nodes.append(Node(net, inputs, output.truth, fmean(delays), energy, idle))
    charging = {net: fmean(load) * library.volts**2 / 2 for net, load in loads.items()}
    return Timed(mapped, max(max(arrivals[net]) for net in mapped.outputs), nodes, charging)
