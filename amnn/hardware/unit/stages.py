"""This module maps and simulates the stages that come after a unit's accumulator."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property, lru_cache

import numpy as np

from amnn.circuits import buses, floats
from amnn.circuits.logic import Logic
from amnn.hardware.cost.activity import energy
from amnn.hardware.cost.cells import Library
from amnn.hardware.cost.mapping import Mapped
from amnn.hardware.cost.timing import Timed, tick_energy, timed
from amnn.hardware.unit.flip_flops import flip_flop_for
from amnn.hardware.unit.netlist import Assembly, bus, requantizer_netlist
from amnn.hardware.unit.widths import Widths

_SCALE_BITS = 8  # of a block's scale, which is an exponent
_FLOAT_BITS = 32
_TYPICAL_SCALE = 120  # the scales of neighbouring blocks are taken to lie within an octave of this one
_SUMMED_BLOCKS = 8  # that a typical total already holds


def bits_of(values: np.ndarray, width: int) -> np.ndarray:
    """Returns the bits of values [change, 2, ...] in two's complement, with all other axes joined into the last."""
    if values.dtype != object:
        values = values.astype(np.int64)
    bits = values[..., None] >> np.arange(width).astype(values.dtype) & 1
    return bits.reshape(len(values), 2, -1).astype(np.uint8)


def changes_of(circuit: Timed, bus_bits: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns the changes for the simulation, from the bits that each input and each register shows."""

    def shown(net: str) -> np.ndarray:
        name, _, bit = net.rpartition("_")
        return bus_bits[name][..., int(bit)]

    inputs = [shown(net) for net in circuit.mapped.inputs]
    taken = [shown(register.output) ^ register.flip_flop.is_inverting for register in circuit.mapped.registers]
    return np.stack([*inputs, *taken], -1)


class Stages:
    """Mapped logic with its registers, which all tick once for each result."""

    def __init__(self, netlist: Mapped, library: Library) -> None:
        self.netlist = netlist
        self._library = library

    @cached_property
    def timed(self) -> Timed:
        return timed(self.netlist, self._library)

    def energy(self, values: Mapping[str, np.ndarray]) -> float:
        """Returns the energy for one result, from the values [change, 2] of each bus."""
        nets = [*self.netlist.inputs, *(register.output for register in self.netlist.registers)]
        bus_widths = Counter(net.rpartition("_")[0] for net in nets)
        bus_bits = {name: bits_of(values[name], width) for name, width in bus_widths.items()}
        clock_energy = len(self.netlist.registers) * tick_energy(flip_flop_for(self._library), self._library)
        return energy(self.timed, changes_of(self.timed, bus_bits)) + clock_energy


@lru_cache(maxsize=32)
def requantizer(widths: Widths, x_signed: bool, library: Library, time_limit: float) -> Stages:
    """Returns the mapped requantizer. `requantizer_clocks` gives the values of its buses."""
    return Stages(requantizer_netlist(widths, x_signed, library, time_limit), library)


def _scaled_block(sum_bits: int) -> Logic:
    """Returns a block's sum times its two scales as a float32, of those three."""
    logic = Logic(sum_bits + 2 * _SCALE_BITS)
    block_sum = logic.inputs[:sum_bits]
    scales = logic.inputs[sum_bits:-_SCALE_BITS], logic.inputs[-_SCALE_BITS:]
    magnitude = buses.negated_if(logic, block_sum[-1], block_sum)
    exponent = buses.total_of(logic, scales, _SCALE_BITS + 1)
    logic.outputs = floats.as_float32(logic, floats.Scientific(block_sum[-1], exponent, magnitude, 2 * _TYPICAL_SCALE))
    return logic


def _float_adder() -> Logic:
    logic = Logic(2 * _FLOAT_BITS)
    logic.outputs = floats.float32_sum(logic, logic.inputs[:_FLOAT_BITS], logic.inputs[_FLOAT_BITS:])
    return logic


@lru_cache(maxsize=32)
def block_scaler(sum_bits: int, library: Library, time_limit: float) -> Stages:
    """Returns the two stages in each unit that scale a block's sum, and add it to a float32 total."""
    assembly = Assembly(library, time_limit)
    inputs = assembly.port("block_sum", sum_bits)
    for name in ("x_scale", "w_scale"):
        inputs += assembly.register(name, "block_clock", assembly.port(f"{name}_in", _SCALE_BITS))
    scaled = assembly.stage("scaled_block", "block_clock", inputs, _scaled_block(sum_bits))
    assembly.stage("total", "block_clock", scaled + assembly.port("total_in", _FLOAT_BITS), _float_adder())
    return Stages(assembly.finished(bus("total", _FLOAT_BITS)), library)


def block_scaler_clocks(block_sums: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the values of those stages' buses, for real sums [change, 2] and typical scales."""
    generator = np.random.RandomState(0)
    x_scale, w_scale = _TYPICAL_SCALE + generator.randint(-1, 2, (2, *block_sums.shape))
    scaled = np.ldexp(block_sums.astype(np.float64), x_scale + w_scale - 2 * _TYPICAL_SCALE).astype(np.float32)
    total = generator.choice(scaled.ravel(), (_SUMMED_BLOCKS, *scaled.shape)).sum(0)
    patterns = {"scaled_block": scaled, "total_in": total, "total": total + scaled}
    scales = {"x_scale": x_scale, "x_scale_in": x_scale, "w_scale": w_scale, "w_scale_in": w_scale}
    return {"block_sum": block_sums, **scales, **{name: values.view(np.int32) for name, values in patterns.items()}}
