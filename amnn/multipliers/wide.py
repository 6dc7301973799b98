"""This module holds multipliers that run as their gates, since no table can hold them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amnn.circuits.adders import summed, terms_of
from amnn.circuits.logic import Logic, from_body
from amnn.circuits.reading.size import check_gate_count
from amnn.circuits.tap import KeptProducts
from amnn.kernels.numbers.stairs import Stairs, codes_for
from amnn.multipliers import files
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.metrics import SAMPLES, SAMPLES_AT_ONCE, Metrics, measure_sample, sampled_codes
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.tables import SignedLike, Signedness, checked_signed
from amnn.quantization.numbers.names import NumbersPair, numbers_pair

_logic_of = lru_cache(maxsize=64)(from_body)


def array_logic(bits: tuple[int, int], signed: Sequence[bool], kept: KeptProducts) -> Logic:
    """Returns the sum of these partial products."""
    logic = Logic(sum(bits))
    x_terms = terms_of(logic.inputs[bits[1] :], signed[0])
    w_terms = terms_of(logic.inputs[: bits[1]], signed[1])
    terms = [
        (logic.both(x, w), x_weight * w_weight)
        for j, (w, w_weight) in enumerate(w_terms)
        for i, (x, x_weight) in enumerate(x_terms)
        if kept[i][j]
    ]
    logic.outputs = summed(logic, terms, sum(bits))
    return logic


def partial_products_of(multiply: Callable[[np.ndarray, np.ndarray], np.ndarray], bits: Sequence[int]) -> KeptProducts:
    """Returns the partial products that a function of two bit patterns adds, if it is a sum of those."""
    x, w = (1 << np.arange(width) for width in bits)
    is_kept = multiply(x[:, None], w) != 0
    return tuple(map(tuple, is_kept.astype(int).tolist()))


@lru_cache(maxsize=64)
def _kept_products(body: str, bits: tuple[int, int], signed: tuple[bool, ...]) -> KeptProducts | None:
    """Returns the partial products that a netlist adds, if it is just what `array_logic` builds for them."""
    kept = partial_products_of(lambda x, w: _logic_of(body, bits).results((w, bits[1]), (x, bits[0])), bits)
    return kept if array_logic(bits, signed, kept).body(bits[1]) == body else None


class NetlistMultiplier(Multiplier):
    """A fixed multiplier with an operand of 9 to 16 bits. `Multiplier.load` and the families return one where needed.

    Its logic takes the weight's bits and then the activation's. With `numbers`, it gives the bits of a float32.
    """

    has_table = False

    def __init__(
        self, logic: Logic, bits: tuple[int, int], signed: SignedLike = False, numbers: NumbersPair | None = None
    ) -> None:
        check_gate_count(len(logic.gates()))
        BaseMultiplier.__init__(self, bits, checked_signed(signed), len(logic.outputs), numbers)
        self.register_constant("_table", torch.empty(0, dtype=torch.int32))  # which layers pass on like a real one
        self.register_constant("_planes", None)
        self.register_constant("_current", None)
        self.published = {}
        self._body = logic.body(bits[1])

    def _entries(self) -> Tensor:
        raise ValueError(f"{self.label} is {self.extra_repr()}, which is too wide for a table")

    def logic(self) -> Logic:
        return _logic_of(self._body, (self.bits[0] + self.addend_bits, self.bits[1]))

    def kept_products(self) -> KeptProducts | None:
        """Returns which partial products it adds, if it is known to be a plain sum of those."""
        if self.numbers is not None or self.addend_bits:
            return None
        return _kept_products(self._body, self.bits, self._signed)

    def _results(self, x: np.ndarray, w: np.ndarray, addend: np.ndarray) -> np.ndarray:
        """Returns its output for these codes."""
        buses = (w, self.bits[1]), (x, self.bits[0]), (addend, self.addend_bits)
        return self.logic().results(*buses, signed=bool(self.signed))

    def products(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        x_codes = x.astype(np.int64) + self.table_format.x_lowest
        w_codes = w.astype(np.int64) + self.table_format.w_lowest
        return self._results(x_codes, w_codes, np.zeros((), np.int64))

    def is_exact(self) -> bool:
        """Returns whether it is known to give the true products."""
        kept = self.kept_products()
        return kept is not None and all(map(all, kept))

    def _float_sample(self, numbers: NumbersPair) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        generator = torch.Generator().manual_seed(0)
        stairs = [Stairs(*operand.stairs()) for operand in numbers]
        for _ in range(SAMPLES // SAMPLES_AT_ONCE):
            x, w = (
                codes_for(torch.randn(SAMPLES_AT_ONCE, generator=generator), steps).numpy().astype(np.int64)
                for steps in stairs
            )
            results = self.products(x, w).astype(np.uint32).view(np.float32)
            yield results.astype(np.float64), numbers[0].values[x] * numbers[1].values[w]

    def _beside_exact(self, x: np.ndarray, w: np.ndarray, addend: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        exact = x * w + addend
        results = self._results(x, w, addend)
        if self.addend_bits < self.output_bits:
            return results, exact
        half = 1 << (self.output_bits - 1)  # an accumulator that wraps around has made no error
        return exact + (results - exact + half) % (2 * half) - half, exact

    def metrics(self, weights: Any = None) -> Metrics:
        """Measures the errors on all inputs if they have up to 24 bits together, and otherwise on four million.

        Those are drawn evenly or, for floats, from a standard normal distribution.
        """
        if weights is not None:
            raise ValueError(f"weights count the pairs of a table, and {self.label} has none")
        if self.numbers is not None:
            return measure_sample(self._float_sample(self.numbers), 1, is_whole=False)
        codes, is_whole = sampled_codes((*self.bits, self.addend_bits), (*self._signed, bool(self.signed)))
        return measure_sample((self._beside_exact(*chunk) for chunk in codes), 2**self.output_bits - 1, is_whole)

    def identity(self) -> tuple[Any, ...]:
        return self._bits, self._signed, self.numbers, self.addend_bits, self._body

    def graph_key(self) -> tuple[Any, ...]:
        return *super().graph_key(), self._body

    def description(self) -> dict[str, Any]:
        own = {"has_table": False, "netlist": self._body, "published": self.published}
        return {**BaseMultiplier.description(self), **own}

    def _state_changed(self) -> None:
        BaseMultiplier._state_changed(self)

    def _check_state(self, state: dict[str, Tensor], output_bits: int, description: dict[str, Any] | None) -> None:
        ports = [*self.bits, self.addend_bits]
        if description is None or [*description["bits"], description.get("addend_bits", 0)] != ports:
            raise ValueError(f"it is no circuit of the model's kind, which is {self.extra_repr()}")
        check_gate_count(len(_logic_of(description["netlist"], (ports[0] + ports[2], ports[1])).gates()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_is_product_by_columns_only": False})


class Mac(NetlistMultiplier):
    """A whole multiply-accumulate unit, which takes the place of both the multiplier and the adder.

    Its logic takes the weight's bits, the activation's, and then `addend_bits` of the sum that comes in.
    """

    def __init__(self, logic: Logic, bits: tuple[int, int], signed: SignedLike = False) -> None:
        super().__init__(logic, bits, signed)
        self.addend_bits = len(logic.inputs) - sum(bits)

    @staticmethod
    def load(  # type: ignore[override]
        path: str | PathLike[str] | Sequence[str | PathLike[str]],
        *,
        signed: SignedLike | None = None,
        transpose: bool = False,
        top: str | None = None,
        parameters: Mapping[str, int] | None = None,
        ties: Mapping[str, int] | None = None,
        output: str | None = None,
    ) -> "Mac":
        """Reads a netlist that gives `a * b + c`, or whose output is the register that it adds each product to.

        Of three inputs, the sum is the widest, or the last of equally wide ones. The hints are those of
        `Multiplier.load`. Use `ties` to hold a reset off and an enable on.
        """
        from amnn.multipliers.files import loading  # which needs this class

        hints = files.Hints(None, top, parameters or {}, ties or {}, output)
        return loading.load_mac(loading.paths_of(path), hints, loading.Reading(signed, None, transpose))

    def description(self) -> dict[str, Any]:
        return {**super().description(), "addend_bits": self.addend_bits}

    def extra_repr(self) -> str:
        return super().extra_repr().replace(" ->", f" + {self.addend_bits} bits ->")


def from_description(description: Mapping[str, Any], logic: Logic | None = None) -> NetlistMultiplier:
    """Returns the multiplier of this `description()`, with its own netlist or with this logic."""
    x_bits, w_bits = description["bits"]
    addend_bits = description.get("addend_bits", 0)
    logic = logic or _logic_of(description["netlist"], (x_bits + addend_bits, w_bits))
    signed = Signedness(*description["signed"])
    if addend_bits:
        return Mac(logic, (x_bits, w_bits), signed)
    numbers = description["numbers"] and numbers_pair(description["numbers"])
    return NetlistMultiplier(logic, (x_bits, w_bits), signed, numbers)
