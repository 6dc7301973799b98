"""This module defines what an adder is, and reads one from a netlist."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from os import PathLike
from typing import Any, ClassVar

import numpy as np

from amnn.circuits import buses
from amnn.circuits.adders import summed, terms_of
from amnn.circuits.buses import Bus
from amnn.circuits.logic import Logic, from_body
from amnn.circuits.reading import ports
from amnn.circuits.reading.size import check_gate_count
from amnn.kernels.settings import code_range
from amnn.multipliers import files
from amnn.multipliers.files.circuits import read_gates
from amnn.multipliers.files.loading import paths_of
from amnn.multipliers.files.text_rows import check_size
from amnn.multipliers.metrics import Metrics, measure_sample, sampled_codes
from amnn.storage.files import check_version

ADDER_VERSION = 1
USUAL_WIDE_SUM_BITS = 48  # around a circuit that has a carry out

_SAMPLES = 4096  # on which a circuit's signedness is inferred

_KINDS: dict[str, type["Adder"]] = {}


def check_sum_bits(name: str, bits: Any, least: int = 2) -> None:
    """Raises a ValueError unless a sum can have this width."""
    if type(bits) is not int or not least <= bits <= ports.MAX_SUM_BITS:
        raise ValueError(f"{name} must be an integer from {least} to {ports.MAX_SUM_BITS}, not {bits!r}")


@dataclass(frozen=True)
class Adder:
    """A circuit that takes one product into a sum of `bits` bits, which is in two's complement if the products are."""

    kind: ClassVar[str]  # its name in a stored file
    bits: int

    def __init_subclass__(cls) -> None:
        _KINDS[cls.kind] = cls

    def add(self, logic: Logic, total: Bus, product: Bus, signed: bool) -> list[int]:
        """Adds its gates to the logic, and returns the next sum."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        """Its name in results."""
        return f"{self.kind}({', '.join(f'{name}={value}' for name, value in asdict(self).items())})"

    def metrics(self) -> Metrics:
        """Measures its errors on unsigned inputs whose sum it can hold, on a sample if those are many."""
        width = self.bits - 1
        logic = Logic(2 * width)
        logic.outputs = self.add(logic, [*logic.inputs[width:], 0], logic.inputs[:width], signed=False)
        return _metrics(logic, (width, width), signed=False)

    def description(self) -> dict[str, Any]:
        """Returns plain values from which `adder_from` makes it again."""
        return {"version": ADDER_VERSION, "kind": self.kind, **asdict(self)}

    def __reduce__(self) -> tuple[Any, ...]:
        return adder_from, (self.description(),)

    def __repr__(self) -> str:
        return self.label

    @staticmethod
    def load(
        path: str | PathLike[str] | Sequence[str | PathLike[str]],
        *,
        bits: int | None = None,
        signed: bool | None = None,
        transpose: bool = False,
        top: str | None = None,
        parameters: Mapping[str, int] | None = None,
        ties: Mapping[str, int] | None = None,
        output: str | None = None,
    ) -> "Adder":
        """Reads an adder in Verilog or BLIF. Its first input gets the sum, and its second the product.

        A circuit whose output is wider than its inputs adds the sum's low bits, and the others are added exactly, with
        its carry. One whose output is no wider holds the whole sum. The hints are those of `Multiplier.load`.

        Args:
            bits: the width of the whole sum around a circuit with a carry out, by default 48.
            signed: whether such a circuit extends its inputs' signs. By default amnn finds that out.
        """
        paths = paths_of(path)
        with files.naming(paths[0]) as suffix:
            if suffix not in files.NETLISTS:
                raise ValueError(f"an adder is a netlist, with one of the suffixes {', '.join(files.NETLISTS)}")
            check_size(paths[0])
            found = read_gates(paths, files.Hints(None, top, parameters or {}, ties or {}, output), ports.ADDER)
            logic = found.logic
            input_bits = found.bits
            if transpose:
                logic = Logic(sum(input_bits))
                logic.outputs = found.logic.copy_into(
                    logic, [*logic.inputs[input_bits[0] :], *logic.inputs[: input_bits[0]]]
                )
                input_bits = input_bits[1], input_bits[0]
            output_bits = len(logic.outputs)
            has_carry = output_bits > max(input_bits)
            if not has_carry and bits not in (None, output_bits):
                raise ValueError(f"it has no carry out, so the sum has its own {output_bits} bits, and not {bits}")
            if bits is None:
                bits = max(USUAL_WIDE_SUM_BITS, output_bits) if has_carry else output_bits
            check_sum_bits("bits", bits, least=max(min(max(input_bits), output_bits), 2))
            extends_signs = _extends_signs(logic, input_bits, signed)
            figures = tuple(found.published.items())
            return Netlist(bits, logic.body(input_bits[1]), *input_bits, extends_signs, paths[0].stem, figures)


def _metrics(logic: Logic, input_bits: tuple[int, int], signed: bool) -> Metrics:
    output_bits = len(logic.outputs)
    codes, is_whole = sampled_codes(input_bits, (signed, signed))

    def results(total: np.ndarray, product: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        exact = total + product
        words = logic.results((product, input_bits[1]), (total, input_bits[0]), signed=signed)
        if output_bits > max(input_bits):
            return words, exact
        half = 1 << (output_bits - 1)  # without a carry out, wrapping around is no error
        return exact + (words - exact + half) % (2 * half) - half, exact

    return measure_sample((results(*chunk) for chunk in codes), 2**output_bits - 1, is_whole)


def _extends_signs(logic: Logic, input_bits: tuple[int, int], hint: bool | None) -> bool:
    """Returns whether the circuit adds its inputs as signed numbers. It raises an error if it does not add at all."""
    generator = np.random.default_rng(0)
    span = 1 << len(logic.outputs)
    errors = {}
    for signed in (False, True) if hint is None else (hint,):
        total, product = (
            generator.integers(1 << bits, size=_SAMPLES) + code_range(bits, signed)[0] for bits in input_bits
        )
        if len(logic.outputs) <= max(input_bits):  # it may saturate, so these sums must not overflow
            total >>= 2
            product >>= 2
        words = logic.results((product, input_bits[1]), (total, input_bits[0]))
        differences = (words - total - product + span // 2) % span - span // 2
        errors[signed] = np.abs(differences).mean() / np.std(total + product)
    signed = min(errors, key=errors.__getitem__)
    if hint is None and errors[signed] > 0.75:
        raise ValueError("its output looks nothing like the sum of its inputs; if it is one, pass signed=True or False")
    return signed


def around_circuit(
    logic: Logic, addends: Sequence[tuple[Bus, int]], result: Bus, signed: bool, width: int
) -> list[int]:
    """Returns a wide sum, of which a narrow circuit has added the low bits. What the circuit left is added exactly.

    Each addend comes with the number of its bits that the circuit took. `signed` says how that one reads them.
    """
    terms = terms_of(result, signed)
    for bus, taken in addends:
        terms += terms_of(bus, signed=False)[taken:]
        if signed and taken < width:  # the circuit counted this bit as negative
            terms.append((bus[taken - 1], 1 << taken))
    return summed(logic, terms, width)


_logic_of = lru_cache(maxsize=64)(from_body)


@dataclass(frozen=True, repr=False)
class Netlist(Adder):
    """A user's circuit. `body` is its gates, with the sum as `a` and the product as `b`."""

    kind = "netlist"
    body: str
    sum_input_bits: int
    product_input_bits: int
    extends_signs: bool
    name: str = field(compare=False)
    figures: tuple[tuple[str, float], ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        check_sum_bits("bits", self.bits)
        check_gate_count(len(self._logic().gates()))

    def _logic(self) -> Logic:
        return _logic_of(self.body, (self.sum_input_bits, self.product_input_bits))

    @property
    def label(self) -> str:
        return self.name

    @property
    def published(self) -> dict[str, float]:
        """The figures in the header of an EvoApproxLib file."""
        return dict(self.figures)

    def add(self, logic: Logic, total: Bus, product: Bus, signed: bool) -> list[int]:
        addend = buses.extended(product, max(self.bits, self.product_input_bits), signed)
        total = buses.extended(total, max(self.bits, self.sum_input_bits), signed)
        result = self._logic().copy_into(logic, [*addend[: self.product_input_bits], *total[: self.sum_input_bits]])
        if len(result) <= max(self.sum_input_bits, self.product_input_bits):
            return result
        addends = (total, self.sum_input_bits), (addend, self.product_input_bits)
        return around_circuit(logic, addends, result, self.extends_signs, self.bits)

    def metrics(self) -> Metrics:
        """Measures the errors of the circuit alone, as `Multiplier.metrics` does without a table."""
        return _metrics(self._logic(), (self.sum_input_bits, self.product_input_bits), self.extends_signs)


def adder_from(description: Mapping[str, Any] | None) -> Adder | None:
    """Returns the adder of a `description()`. None stands for exact sums."""
    if description is None:
        return None
    fields = dict(description)
    check_version(fields.pop("version", None), ADDER_VERSION, "the adder")
    kind = fields.pop("kind")
    if kind not in _KINDS:
        raise ValueError(f"the adder is of the kind {kind!r}, whose class must be defined before it is loaded")
    return _KINDS[kind](**fields)
