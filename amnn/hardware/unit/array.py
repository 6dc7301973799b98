"""This module holds `amnn.Unit`, and counts the clocks and the traffic that a layer takes on an array of units."""

from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

DATAFLOWS = "weight_stationary", "output_stationary"

_LIMITS = {"lanes": 256, "array_size": 1024, "reuse": 1 << 20}


@dataclass(frozen=True)
class Unit:
    """A clocked dot-product unit in an array. docs/circuits.md describes it.

    Args:
        lanes: the products that a unit adds up in each clock.
        dataflow: with "weight_stationary", a unit holds its weights while the activations of many positions pass, and
            partial sums travel. With "output_stationary" it finishes one sum, and takes new weights in every clock.
        array_size: the number of units, one for each output channel, that get the same activations. They share the
            activations' register, the activations' sum and one requantizer.
        reuse: the most positions for which a weight-stationary unit holds its weights.
    """

    lanes: int = 16
    dataflow: str = "weight_stationary"
    array_size: int = 16
    reuse: int = 64

    def __post_init__(self) -> None:
        if self.dataflow not in DATAFLOWS:
            raise ValueError(f"unknown dataflow {self.dataflow!r}; choose from {', '.join(DATAFLOWS)}")
        for name, most in _LIMITS.items():
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= most:
                raise ValueError(f"a unit's {name} must be an integer from 1 to {most}, not {value!r}")

    @property
    def holds_weights(self) -> bool:
        """Whether the weights are stationary."""
        return self.dataflow == "weight_stationary"

    def with_one_lane(self) -> "Unit":
        """Returns the unit that an adder of the user's choice gets, since it takes the products one after another."""
        return replace(self, lanes=1)


def checked_unit(unit: Unit | None) -> Unit:
    """Returns the unit that a user has passed, or the default one."""
    if unit is not None and not isinstance(unit, Unit):
        raise TypeError(f"unit must be an amnn.Unit, not {type(unit).__name__}")
    return unit or Unit()


class LayerShape(NamedTuple):
    """The sizes of one call of a layer."""

    groups: int
    outputs: int  # the output channels of one group
    positions: int  # of all images or tokens together
    taps: int  # the products in one sum

    @property
    def sums(self) -> int:
        """The number of values that the call computes."""
        return self.groups * self.outputs * self.positions


class Schedule(NamedTuple):
    """How an array works through one call of a layer."""

    slices: int  # the clocks that one sum takes, each with as many taps as there are lanes
    unit_clocks: int  # of all units together
    array_clocks: int  # in which the array takes new activations
    loads_per_clock: float  # the share of a unit's clocks in which it takes new weights


def schedule_of(shape: LayerShape, unit: Unit) -> Schedule:
    """Returns the schedule. A unit without an output channel gets no clock."""
    slices = ceil(shape.taps / unit.lanes)
    blocks = shape.groups * ceil(shape.outputs / unit.array_size)
    loads = ceil(shape.positions / unit.reuse) if unit.holds_weights else shape.positions
    return Schedule(slices, shape.sums * slices, blocks * shape.positions * slices, loads / max(shape.positions, 1))


class Traffic(NamedTuple):
    """The bits that travel between an array and its memories."""

    activations: int = 0
    weights: int = 0
    sums: int = 0  # partial ones count when they are written and when they are read again

    def plus(self, other: "Traffic") -> "Traffic":
        """Returns both together."""
        return Traffic(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


def traffic_of(shape: LayerShape, unit: Unit, operand_bits: tuple[int, int], sum_bits: int) -> Traffic:
    """Returns the traffic of one call of a layer."""
    x_bits, w_bits = operand_bits
    schedule = schedule_of(shape, unit)
    trips_per_sum = 2 * schedule.slices - 1 if unit.holds_weights else 1
    return Traffic(
        activations=schedule.array_clocks // schedule.slices * shape.taps * x_bits,
        weights=round(shape.sums * schedule.loads_per_clock) * shape.taps * w_bits,
        sums=shape.sums * trips_per_sum * sum_bits,
    )
