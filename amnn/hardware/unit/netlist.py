"""This module puts mapped logic and flip-flops together into a unit and a requantizer.

A bus `name` has the nets `name_0`, `name_1` and so on. Nets that an array has only once start with `SHARED`.
"""

from collections.abc import Sequence

from amnn.circuits.blocks import BlockLogic
from amnn.circuits.logic import Logic
from amnn.circuits.tap import Tap
from amnn.hardware.cost.block_mapping import mapped_by_blocks
from amnn.hardware.cost.cells import Library
from amnn.hardware.cost.flow import Circuit
from amnn.hardware.cost.mapping import Mapped, Placed, Register, mappings
from amnn.hardware.unit import logic as arithmetic
from amnn.hardware.unit.array import Unit
from amnn.hardware.unit.flip_flops import flip_flop_for
from amnn.hardware.unit.logic import Addend
from amnn.hardware.unit.widths import Widths

SHARED = "shared_"


def bus(name: str, width: int) -> list[str]:
    """Returns the nets of a bus, with the lowest bit first."""
    return [f"{name}_{bit}" for bit in range(width)]


class Assembly:
    """A circuit that grows part by part."""

    def __init__(self, library: Library, time_limit: float) -> None:
        self._library = library
        self._time_limit = time_limit
        self._flip_flop = flip_flop_for(library)
        self._inputs: list[str] = []
        self._cells: list[Placed] = []
        self._registers: list[Register] = []

    def finished(self, outputs: Sequence[str]) -> Mapped:
        return Mapped(self._inputs, self._cells, list(outputs), self._registers)

    def port(self, name: str, width: int) -> list[str]:
        """Adds an input."""
        self._inputs += bus(name, width)
        return bus(name, width)

    def place(self, name: str, part: Mapped, inputs: Sequence[str]) -> list[str]:
        """Adds a copy of mapped logic, and returns its outputs."""
        outer = {"0": "0", "1": "1", **dict(zip(part.inputs, inputs, strict=True))}

        def renamed(net: str) -> str:
            return outer.get(net) or f"{name}_{net}"

        self._cells += [Placed(cell, {pin: renamed(net) for pin, net in nets.items()}) for cell, nets in part.cells]
        return [renamed(net) for net in part.outputs]

    def inverted(self, name: str, inputs: Sequence[str]) -> list[str]:
        """Adds an inverter for each net."""
        inverter = self._library.inverter
        (input_pin,) = inverter.inputs
        (output_pin,) = inverter.outputs
        outputs = bus(name, len(inputs))
        for source, result in zip(inputs, outputs, strict=True):
            self._cells.append(Placed(inverter, {input_pin: source, output_pin: result}))
        return outputs

    def _flip_flops(self, name: str, clock: str, data: Sequence[str]) -> list[str]:
        outputs = bus(name, len(data))
        self._registers += [Register(self._flip_flop, clock, *nets) for nets in zip(data, outputs, strict=True)]
        return outputs

    def register(self, name: str, clock: str, data: Sequence[str], shows_inverse: bool = False) -> list[str]:
        """Adds a register, with inverters before it if the library's flip-flop has the other polarity."""
        if self._flip_flop.is_inverting != shows_inverse:
            data = self.inverted(f"{name}_data", data)
        return self._flip_flops(name, clock, data)

    def stage(self, name: str, clock: str, inputs: Sequence[str], logic: Logic) -> list[str]:
        """Adds the logic, and a register that shows its result."""
        if self._flip_flop.is_inverting:
            logic.outputs = [literal ^ 1 for literal in logic.outputs]
        if isinstance(logic, BlockLogic):
            part = mapped_by_blocks(logic, self._library, self._time_limit)
        else:
            part = mappings(logic, self._library, self._time_limit, is_thorough=False)[0]
        return self._flip_flops(name, clock, self.place(f"{name}_logic", part, inputs))

    def accumulator(
        self, name: str, values: Sequence[str], addend: Addend, width: int, unit: Unit, first: Sequence[str]
    ) -> list[str]:
        """Adds an accumulator with its adders, and the input `<name>_in` for a partial sum."""
        inputs = [*values, *self.port(f"{name}_in", width)]
        if not unit.holds_weights:
            inputs += [*bus(name, width), *first]
        adders = arithmetic.accumulation(addend, unit.lanes, width, keeps_sum=not unit.holds_weights)
        return self.stage(name, "clock", inputs, adders)


def unit_netlist(
    circuit: Circuit, bits: tuple[int, int], x_signed: bool, unit: Unit, widths: Widths, tap: Tap | None
) -> Mapped:
    """Returns one unit, with the activations' register and sum that its array shares.

    That register shows the inverse, and each unit restores it with inverters of its own, which drive its multipliers.
    A large circuit's multipliers are left out, and the input `products` takes their place. With a `tap`, there is one
    lane, whose multiplier and adder are mapped together.
    """
    x_bits, w_bits = bits
    assembly = Assembly(circuit.library, circuit.time_limit)
    first = [] if unit.holds_weights else assembly.port("first", 1)
    x_in = assembly.port(f"{SHARED}x_in", unit.lanes * x_bits)
    inverse_x = assembly.register(f"{SHARED}inverse_x", "clock", x_in, shows_inverse=True)
    x = assembly.inverted("x", inverse_x)
    w = assembly.register("w", "weight_clock", assembly.port("w_in", unit.lanes * w_bits))
    if tap is not None:
        inputs = [*w, *x, *assembly.port("sum_in", tap.sum_bits)]
        if not unit.holds_weights:
            inputs += [*bus("sum", tap.sum_bits), *first]
        outputs = assembly.stage("sum", "clock", inputs, arithmetic.chained(circuit.logic, tap, not unit.holds_weights))
    else:
        multiplier = circuit.in_lane
        if circuit.is_large:
            products = assembly.port("products", unit.lanes * len(multiplier.flips))
        else:
            products = []
            for lane in range(unit.lanes):
                operands = [*w[lane * w_bits : (lane + 1) * w_bits], *x[lane * x_bits : (lane + 1) * x_bits]]
                products += assembly.place(f"lane{lane}", multiplier.cells, operands)
        product = Addend(multiplier.flips, multiplier.constants, circuit.signed)
        outputs = assembly.accumulator("sum", products, product, widths.sum_bits, unit, first)
    if widths.activation_sum_bits:
        activation = Addend((1,) * x_bits, (None,) * x_bits, x_signed)
        name = f"{SHARED}activation_sum"
        outputs += assembly.accumulator(name, inverse_x, activation, widths.activation_sum_bits, unit, first)
    return assembly.finished(outputs)


def requantizer_netlist(widths: Widths, x_signed: bool, library: Library, time_limit: float) -> Mapped:
    """Returns the requantizer's three stages."""
    assembly = Assembly(library, time_limit)
    clock = "output_clock"
    inputs = assembly.port("finished_sum", widths.sum_bits)
    inputs += assembly.port("finished_activation_sum", widths.activation_sum_bits)
    inputs += assembly.port("zero_term", widths.zero_term_bits)
    inputs += assembly.port("bias", widths.corrected_bits)
    corrected = assembly.stage("corrected", clock, inputs, arithmetic.correction(widths, x_signed))

    inputs = corrected + assembly.port("multiplier", widths.scale_bits)
    scaled = assembly.stage("scaled", clock, inputs, arithmetic.scaling(widths))

    inputs = scaled + assembly.port("shift", widths.shift_bits)
    for name in ("offset", "low", "high"):
        inputs += assembly.port(name, widths.out_bits)
    outputs = assembly.stage("out", clock, inputs, arithmetic.rounding(widths))
    if widths.levels:
        thresholds = assembly.port("thresholds", arithmetic.comparator_count(widths.levels) * widths.out_bits)
        outputs = outputs + assembly.stage("step", clock, outputs + thresholds, arithmetic.comparison(widths))
    return assembly.finished(outputs)
