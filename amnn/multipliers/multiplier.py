"""This module holds the fixed multiplier."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amnn.circuits.verilog import is_plain_body
from amnn.kernels.factorization import factorize
from amnn.kernels.numbers.wide_factors import MOST_ENTRY_BITS, has_short_rows, wide_factors
from amnn.kernels.settings import NO_FACTORS, FactorLayout
from amnn.multipliers import files
from amnn.multipliers.base import BaseMultiplier, KernelTable
from amnn.multipliers.numbers.number_tables import entries_of, values_of_function
from amnn.multipliers.tables import (
    MAX_NETLIST_BITS,
    MAX_OUTPUT_BITS,
    BitsLike,
    SignedLike,
    bits_of_shape,
    checked_bits,
    checked_output_bits,
    checked_signed,
    integer_entries,
    operand_codes,
    tabulated,
)
from amnn.quantization.numbers.names import NumbersLike, NumbersPair, numbers_pair
from amnn.storage.files import fingerprint


def formats_for(
    numbers: NumbersLike, bits: BitsLike | None = 8, signed: SignedLike | None = False
) -> NumbersPair | None:
    """Returns the formats that `numbers` names, if any. They settle the widths and the signs, so those must be left."""
    if numbers is None:
        return None
    formats = numbers_pair(numbers)
    widths = tuple(operand.bits for operand in formats)
    if bits not in (None, 8) and checked_bits(bits, MAX_NETLIST_BITS) != widths:
        raise ValueError(f"{formats[0]} and {formats[1]} have {widths} bits, but bits is {bits!r}")
    if signed is not None and checked_signed(signed):
        raise ValueError("numbers= says what the codes are worth, their signs included, so it does not go with signed=")
    return formats


class Multiplier(BaseMultiplier):
    """A fixed table. It changes only through `load_state_dict`.

    Args:
        table: integers T[activation, weight], both operands in ascending order; the widths follow from its shape.
        signed: one value, or an (activation, weight) pair.
        output_bits: by default the sum of the widths, and more if the table needs it; at most 16 without `numbers`.
        numbers: the operands' formats. The table then holds the products' values, by the operands' bit patterns.
        fraction_bits: says that a table with `numbers` holds whole multiples of 2^-fraction_bits instead.
    """

    _table: Tensor
    _planes: Tensor | None
    _current: Tensor | None  # the `check` of the planes

    def __init__(
        self,
        table: Any,
        signed: SignedLike = False,
        *,
        output_bits: int | None = None,
        numbers: NumbersLike = None,
        fraction_bits: int | None = None,
    ) -> None:
        signs = checked_signed(signed)
        formats = formats_for(numbers, signed=signed)
        if formats is None:
            entries = integer_entries(table)
            output_bits = checked_output_bits(entries, signs, output_bits)
        else:
            entries, fraction_bits, output_bits = entries_of(table, formats, fraction_bits, output_bits)
        super().__init__(bits_of_shape(entries.shape), signs, output_bits, formats)
        self.fraction_bits = fraction_bits or 0
        self.register_constant("_table", entries, persistent=True)
        self.register_constant("_planes", None)
        self.register_constant("_current", None)
        self.published: dict[str, float] = {}  # figures from the header of an EvoApproxLib file
        self._described = self.identity()
        self._retired: list[tuple[Tensor, Tensor]] = []
        self._state_changed()

    @staticmethod
    def from_function(
        function: Callable[[Any, Any], Any],
        bits: BitsLike = 8,
        signed: SignedLike = False,
        *,
        output_bits: int | None = None,
        numbers: NumbersLike = None,
    ) -> "Multiplier":
        """Tabulates `function(x, w)`. It gets Python integers or, if it fails on those, int64 tensors of all pairs.

        With `numbers` it gets those formats' values as floats, and returns a value, which is rounded to float32.
        """
        formats = formats_for(numbers, bits, signed)
        if formats is not None:
            return Multiplier(values_of_function(function, formats), output_bits=output_bits, numbers=formats)
        widths = checked_bits(bits)
        signs = checked_signed(signed)
        multiplier = Multiplier(tabulated(function, *operand_codes(widths, signs)), signs, output_bits=output_bits)
        if multiplier.bits != widths:
            raise ValueError(f"the function gave a table for {multiplier.bits} bits, not for {widths}")
        return multiplier

    @staticmethod
    def load(
        path: str | PathLike[str] | Sequence[str | PathLike[str]],
        *,
        signed: SignedLike | None = None,
        bits: BitsLike | None = None,
        transpose: bool = False,
        top: str | None = None,
        parameters: Mapping[str, int] | None = None,
        ties: Mapping[str, int] | None = None,
        output: str | None = None,
        numbers: NumbersLike = None,
        result: Any = None,
    ) -> "Multiplier":
        """Reads a file in the format that its suffix names.

        `signed` and `bits` settle what the file leaves open; `transpose` swaps the file's operands. The hints
        describe the result, so after any swap.

        Args:
            path: or a list of the Verilog files of one design.
            top: the Verilog module that is the multiplier.
            parameters: values for that module's parameters, such as {"N": 6}.
            ties: values for its inputs besides the operands and the clock, such as {"mode": 1}.
            output: the name of the port, the column or the array that holds the product.
            numbers: the formats of the operands' bits.
            result: the format of the product's bits, such as "bfloat16". Without it they are in fixed point.
        """
        from amnn.multipliers.files import loading  # which needs this class

        hints = files.Hints(None, top, parameters or {}, ties or {}, output)
        return loading.load(loading.paths_of(path), hints, loading.Reading(signed, bits, transpose, numbers, result))

    def stored(self) -> files.Stored:
        return super().stored()._replace(published=self.published)

    def _entries(self) -> Tensor:
        return self._table

    def for_kernels(self, device: torch.device) -> KernelTable:
        """Returns its tensors on this device, since a fixed table may serve models on several."""
        tensors = KernelTable(self._table, self._planes, self._current, self._x_stairs, self._w_stairs)
        if self._table.device == device:
            return tensors
        return KernelTable._make(None if tensor is None else tensor.to(device) for tensor in tensors)

    def _state_changed(self) -> None:
        """Plans anew. A CUDA graph that captured the old factors gets the new ones if they fit, and NaN if not."""
        super()._state_changed()
        if self.identity() != self._described:
            self.name = self._origin = self._body = None
            self.published = {}
            self._described = self.identity()
            self._is_for_table_scheme = False
            self.fraction_bits = 0
        self._look_at_columns(self._table)
        factors = None
        if self.has_narrow_table:
            lowest_codes = self.table_format.x_lowest, self.table_format.w_lowest
            factors = factorize(self._table, *lowest_codes, may_centre=self.numbers is None)
        elif self.output_bits <= MOST_ENTRY_BITS:
            factors = wide_factors(self._table)
        self.has_short_rows = not self.has_narrow_table and has_short_rows(self._table)
        if self._planes is not None and self._current is not None:
            if (
                factors is not None
                and factors.layout == self.factor_layout
                and self._planes.device == self._table.device
            ):
                self._planes.copy_(factors.planes.view(self._planes.shape))
                self._current.zero_()
                return
            if self._planes.is_cuda:
                self._retired.append((self._planes, self._current.fill_(torch.nan)))
        # With four dimensions, `model.to(memory_format=...)` would reorder them, and every call would copy them back.
        self._planes = None if factors is None else factors.planes.flatten(0, 1)
        self.factor_layout = NO_FACTORS if factors is None else factors.layout
        self._current = None if factors is None else self._table.new_zeros((), dtype=torch.float32)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "_retired": [],
            "_layout": (self.factor_layout.reach, *self.factor_layout.widths),
            "_centres": self.factor_layout.centres,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        reach, *widths = state.pop("_layout") or (0, *NO_FACTORS.widths)
        layout = FactorLayout(reach, tuple(widths), state.pop("_centres", NO_FACTORS.centres))
        super().__setstate__({**state, "factor_layout": layout})
        if "_is_product_by_columns_only" not in state:
            self._look_at_columns(self._table)

    def description(self) -> dict[str, Any]:
        entries = self._described[-1]
        return {
            **super().description(),
            "class": "Multiplier",
            "netlist": self._body,
            "published": self.published,
            "table": fingerprint(np.frombuffer(entries, np.int32)),
        }

    def _adopt(self, description: dict[str, Any]) -> None:
        super()._adopt(description)
        self._body = description.get("netlist")
        self.published = description.get("published", {})
        self._described = self.identity()

    def _described_table(self, table: Tensor, description: dict[str, Any]) -> Tensor:
        """Returns the table that was saved, which an average of several states may have changed a little."""
        for candidate in (table.double().round(), self._table):
            entries = candidate.to(self._table.dtype)
            if (
                not entries.is_meta
                and fingerprint(entries.cpu().numpy().ravel().view(np.int32)) == description["table"]
            ):
                return entries.to(table.device)
        raise ValueError(
            "its entries have been changed since it was saved, perhaps by a moving average; "
            "convert the model with the multiplier that the state was made with"
        )

    def _check_state(self, state: dict[str, Tensor], output_bits: int, description: dict[str, Any] | None) -> None:
        if "_table" not in state:
            return
        if state["_table"].shape != self._table.shape:
            raise ValueError(f"it has {bits_of_shape(state['_table'].shape)} bits, but the model's has {self.bits}")
        if (output_bits <= MAX_OUTPUT_BITS) != self.has_narrow_table and self.numbers is not None:
            raise ValueError(f"its products have {output_bits} bits, but the model's have {self.output_bits}")
        if description is not None:
            if not is_plain_body(description["netlist"] or ""):
                raise ValueError("its netlist must be plain Verilog statements, without directives or system tasks")
            state["_table"] = self._described_table(state["_table"], description)
        if self.numbers is None:
            checked_output_bits(integer_entries(state["_table"]), self.signed, output_bits)


def from_stored(stored: files.Stored, name: str) -> Multiplier:
    """Returns the multiplier that a file of this name held."""
    multiplier = Multiplier(stored.table, stored.signed, output_bits=stored.output_bits)
    multiplier.name = name
    multiplier.published = stored.published or {}
    multiplier.fraction_bits = stored.fraction_bits
    multiplier._body = stored.body
    multiplier._is_for_table_scheme = stored.is_for_table_scheme
    return multiplier
