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


def simulated(circuit: Timed, stimulus: np.ndarray) -> Activity:
    """Simulates the circuit, and returns how often each net changes.

    `stimulus` is [step, input], of zeros and ones. A pulse that is shorter than a cell's delay does not pass it.
    """
    nets = ["0", "1", *circuit.mapped.inputs, *(node.net for node in circuit.nodes)]
    nodes = circuit.nodes
    number = {net: position for position, net in enumerate(nets)}
    sources = [[number[net] for net in node.inputs] + [-1] * (MAX_INPUTS - len(node.inputs)) for node in nodes]
    counts = np.zeros((2, len(nets)), np.int64)
    arrays: tuple[np.ndarray, ...] = (
        np.array(sources, np.int32),
        np.array([node.truth for node in nodes], np.uint64),
        np.array([ticks(node) for node in nodes], np.int64),
        np.ascontiguousarray(stimulus, np.uint8),
        *counts,
    )
    gates_library.run("simulate", Simulation(*(array.ctypes.data for array in arrays), len(nodes), *stimulus.shape))
    return Activity(*(dict(zip(nets, (row / (len(stimulus) - 1)).tolist(), strict=True)) for row in counts))


def energy(circuit: Timed, stimulus: np.ndarray) -> float:
    """Returns the energy of one change of the operands, in fJ."""
    transitions, idle = simulated(circuit, stimulus)
    inside = sum(node.energy * transitions[node.net] + node.idle_energy * idle[node.net] for node in circuit.nodes)
    return inside + sum(per_transition * transitions[net] for net, per_transition in circuit.charging.items())
