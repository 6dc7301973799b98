"""This module counts the transitions of every net, glitches included, while operands follow one another."""

from typing import NamedTuple

import numpy as np

from amnn.hardware import gates_library
from amnn.hardware.cost.cells import MAX_INPUTS
from amnn.hardware.cost.timing import Node, Timed
from amnn.native.structs import Simulation

_TICKS_PER_PS = 100


class Activity(NamedTuple):
    """Means for one change of the operands, by net."""

    transitions: dict[str, float]
    idle: dict[str, float]  # transitions of the driver's inputs that left its value as it was


def ticks(node: Node) -> int:
    return max(1, round(node.delay * _TICKS_PER_PS))


def successive(steps: np.ndarray) -> np.ndarray:
    """Returns the changes that inputs go through when they take these values [step, input] one after another."""
    return np.stack([steps[:-1], steps[1:]], 1)


def simulated(circuit: Timed, changes: np.ndarray) -> Activity:
    """Simulates the circuit, and returns how often each net changes.

    `changes` is [change, 2, input], with the bits of `circuit.inputs` before and after each change. A pulse that is
    shorter than a cell's delay does not pass it.
    """
    nets = ["0", "1", *circuit.inputs, *(node.net for node in circuit.nodes)]
    nodes = circuit.nodes
    number = {net: position for position, net in enumerate(nets)}
    sources = [[number[net] for net in node.inputs] + [-1] * (MAX_INPUTS - len(node.inputs)) for node in nodes]
    counts = np.zeros((2, len(nets)), np.int64)
    arrays: tuple[np.ndarray, ...] = (
        np.array(sources, np.int32),
        np.array([node.truth for node in nodes], np.uint64),
        np.array([ticks(node) for node in nodes], np.int64),
        np.ascontiguousarray(changes, np.uint8),
        *counts,
    )
    assert changes.shape[1:] == (2, len(circuit.inputs))
    sizes = len(nodes), len(changes), len(circuit.inputs)
    gates_library.run("simulate", Simulation(*(array.ctypes.data for array in arrays), *sizes))
    return Activity(*(dict(zip(nets, (row / len(changes)).tolist(), strict=True)) for row in counts))


def energy_by_net(circuit: Timed, changes: np.ndarray) -> dict[str, float]:
    """Returns the fJ that each net, with the cell that drives it, takes for one change. The clock is not counted."""
    transitions, idle = simulated(circuit, changes)
    energies = {net: per_transition * transitions[net] for net, per_transition in circuit.charging.items()}
    for node in circuit.nodes:
        inside = node.energy * transitions[node.net] + node.idle_energy * idle[node.net]
        energies[node.net] = energies.get(node.net, 0.0) + inside
    return energies


def energy(circuit: Timed, changes: np.ndarray) -> float:
    """Returns the energy of one change of the operands, in fJ."""
    return sum(energy_by_net(circuit, changes).values())
