"""This module defines what fixed and learned multipliers have in common."""

from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from amnn.circuits.logic import MAX_INT64_BITS, Logic, from_body, from_words
from amnn.kernels.settings import NO_FACTORS, FactorLayout, TableFormat, code_range
from amnn.multipliers import files
from amnn.multipliers.files import described
from amnn.multipliers.metrics import Metrics, measure, measure_values
from amnn.multipliers.numbers.number_tables import exact_products, has_negative_products
from amnn.multipliers.tables import MAX_OUTPUT_BITS, Signedness, operand_codes
from amnn.quantization.column_use import common_slope, is_product_by_columns_only, uneven_rows
from amnn.quantization.config import QuantConfig
from amnn.quantization.numbers.names import NumbersPair, described_pair, numbers_pair
from amnn.quantization.state import FixedDtypeModule
from amnn.storage import migrations
from amnn.storage.packing import EXTRA_STATE, packed, unpacked

STATE_VERSION = 1

_WIDE_WEIGHT_BITS = 6


class KernelTable(NamedTuple):
    """The tensors that kernels read. `entries` are int32, or float32 that the kernels round and clamp."""

    entries: Tensor
    planes: Tensor | None  # the table's factors, with the multiplier's `factor_layout`
    check: Tensor | None  # a number that is not finite if the table has diverged or the planes are stale
    x_stairs: Tensor | None = None  # the operands' `numbers`
    w_stairs: Tensor | None = None


class _Load(NamedTuple):
    """One call of `load_state_dict`, which visits a shared table once for each of its layers."""

    errors: list[str]  # torch passes the same list throughout the call
    first_prefix: str
    state_before: dict[str, Tensor]


class BaseMultiplier(FixedDtypeModule):
    """An integer table T[activation, weight], with both operands in ascending order of value.

    With `numbers`, an operand's code is its bit pattern, and an entry is worth 2^-fraction_bits.

    In a state_dict, `format` holds the version, both operands' signedness and the output width. The extra state holds
    the rest of `description()`.
    """

    format: Tensor
    table_format: TableFormat
    factor_layout: FactorLayout = NO_FACTORS
    has_short_rows = False  # as `Datapath` has it
    name: str | None = None  # that of the file it came from, without the suffix
    fraction_bits = 0  # output bits that lie below the product's unit
    numbers: NumbersPair | None = None  # the operands' formats, unless they are integers on a grid
    has_table = True  # false for a netlist whose operands are too wide for one
    addend_bits = 0  # of the sum that it adds to its product, if it is a whole multiply-accumulate unit
    _x_stairs: Tensor | None
    _w_stairs: Tensor | None
    _has_even_rows = False  # as far as that has been checked
    _is_for_table_scheme = False  # its maker says so, whatever the entries look like
    _is_product_by_columns_only = False
    _origin: str | None = None  # the call that made it, such as "exact(bits=4)"
    _body: str | None = None  # its netlist, as Verilog statements
    _load: _Load | None = None
    _first_saved: tuple[str, Tensor] | None = None  # its first key in the last state_dict, and that key's value

    def __init__(
        self, bits: tuple[int, int], signed: Signedness, output_bits: int, numbers: NumbersPair | None = None
    ) -> None:
        super().__init__()
        self.numbers = numbers
        self.register_constant("_x_stairs", None if numbers is None else numbers[0].stairs())
        self.register_constant("_w_stairs", None if numbers is None else numbers[1].stairs())
        self._bits = bits
        self._signed = tuple(signed)
        self._output_bits = output_bits
        stored_format = torch.tensor([STATE_VERSION, *signed, output_bits], dtype=torch.int32)
        self.register_constant("format", stored_format, persistent=True)
        self.users: WeakSet[Any] = WeakSet()  # the layers to tell when another table is loaded
        self._describe_table()

    def _describe_table(self) -> None:
        x_bits, w_bits = self._bits
        x_signed, w_signed = self._signed
        x_lowest, _ = code_range(x_bits, x_signed)
        w_lowest, _ = code_range(w_bits, w_signed)
        low, high = code_range(self._output_bits, self.is_product_signed) if self.has_narrow_table else (0, 0)
        self.table_format = TableFormat(1 << x_bits, 1 << w_bits, x_lowest, w_lowest, low, high)

    @property
    def bits(self) -> tuple[int, int]:
        """The widths of the activation and the weight."""
        return self._bits

    @property
    def signed(self) -> Signedness:
        """The pair (activation, weight), which is true if either operand is signed."""
        return Signedness(*self._signed)

    @property
    def output_bits(self) -> int:
        """The width of the product."""
        return self._output_bits

    @property
    def is_product_signed(self) -> bool:
        """Whether the product is in two's complement."""
        return any(self._signed) if self.numbers is None else has_negative_products(self.numbers)

    @property
    def has_narrow_table(self) -> bool:
        """Whether it has a table whose entries fit 16 bits."""
        return self.has_table and self._output_bits <= MAX_OUTPUT_BITS

    @property
    def is_plain(self) -> bool:
        """Whether it is a table of integer operands, which is what the table scheme and the gate search work on."""
        return self.has_table and self.numbers is None

    def require_plain(self, what: str) -> None:
        """Raises a ValueError that says what cannot be done, unless it `is_plain`."""
        if not self.is_plain:
            raise ValueError(f"{what} needs a table of integer operands, but {self.label} is {self.extra_repr()}")

    def present_numbers(self) -> NumbersPair | None:
        """Returns its `numbers`, with any learned levels as they are now."""
        return self.numbers

    @property
    def label(self) -> str:
        """Its name in results: that of its file, or else the call that made it, or else its class."""
        return self.name or self._origin or type(self).__name__

    @property
    def table(self) -> Tensor:
        """A copy of the table that layers multiply with: int32, or whole float64 numbers if 16 bits are too few."""
        entries = self._entries().detach()
        if entries.dtype != torch.float32:
            return entries.clone()
        if not entries.isfinite().all():
            raise ValueError("the learned table has NaN or infinite entries; training has diverged")
        return entries.round().clamp(self.table_format.low, self.table_format.high).int()

    @property
    def values(self) -> Tensor:
        """What each entry of the table is worth, in float64."""
        return self.table.cpu().double() * 2.0**-self.fraction_bits

    def exact_values(self) -> Tensor:
        """Returns the true product for each entry of the table, and NaN for codes that are never used."""
        numbers = self.present_numbers()
        if numbers is None:
            return torch.mul(*operand_codes(self.bits, self.signed)).double()
        return torch.from_numpy(exact_products(numbers))

    def errors(self) -> Tensor:
        """Returns each entry's value less the true product, and 0 for codes that are never used."""
        return (self.values - self.exact_values()).nan_to_num(0)

    def products(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        """Returns the integers that its output holds for these indices."""
        entries = self.table.cpu().numpy()[x, w]
        return entries.astype(np.int64) if self.output_bits <= MAX_INT64_BITS else np.frompyfunc(int, 1, 1)(entries)

    def logic(self) -> Logic:
        """Returns the gates of a multiplier that is not plain. For a bare table they are a decision diagram."""
        if self._body is not None:
            return from_body(self._body, (self.bits[0] + self.addend_bits, self.bits[1]))
        return from_words(self.products(*np.indices(self.table_format.shape)), self.output_bits)

    def settled(self, quant: QuantConfig, usual_ranges: str = "moving") -> QuantConfig:
        """Returns a layer's options for this multiplier, with the choices that were left open made."""
        return quant.settled(self.needs_table_scheme, usual_ranges, has_numbers=self.numbers is not None)

    @property
    def needs_table_scheme(self) -> bool:
        """Whether it multiplies only if weights choose their columns. Layers then use the table scheme by default."""
        return self._is_for_table_scheme or self._is_product_by_columns_only

    @property
    def is_fixed(self) -> bool:
        """Whether training leaves it as it is."""
        return True

    def is_exact(self) -> bool:
        """Returns whether its table holds the true products."""
        exact = self.exact_values()
        products = self.table.cpu().double() if self.numbers is None else self.values
        return bool((products == exact)[exact.isfinite()].all())

    def gains_from_table_scheme(self) -> bool:
        """Returns whether weights should choose their columns.

        On a wide exact table that only takes the level 0 from them.
        """
        return self.is_plain and not (self.is_fixed and self.bits[1] >= _WIDE_WEIGHT_BITS and self.is_exact())

    def has_other_columns(self) -> bool:
        """Returns whether its columns do not stand for their codes, so that errors against the product mean nothing."""
        if not self.fraction_bits or not self.is_plain:
            return self.needs_table_scheme
        return is_product_by_columns_only(self.table >> self.fraction_bits, self.table_format)

    def _look_at_columns(self, table: Tensor) -> None:
        """Decides `needs_table_scheme` from the entries. Training does not change that decision."""
        self._is_product_by_columns_only = self.is_plain and is_product_by_columns_only(table, self.table_format)
        self._has_even_rows = False

    def check_even_rows(self) -> None:
        """Raises a ValueError if the table is for activations that are not evenly spaced, and has no `numbers`."""
        is_trusted = self._has_even_rows or self._is_for_table_scheme or self._origin or not self.is_fixed
        if is_trusted or not self.is_plain or self.format.is_meta:
            return
        levels = uneven_rows(self.table)
        if levels is not None:
            shown = ", ".join(
                f"{level + 0:.2g}" for level in levels.round(decimals=9).tolist()[:: max(len(levels) // 8, 1)]
            )
            raise ValueError(
                f"the rows of {self.name or 'the table'} are not evenly spaced: they go as {shown}. Say what its codes "
                "are worth with numbers=, such as numbers='float8_e4m3fn' or a pair of amnn.Levels"
            )
        self._has_even_rows = True

    def metrics(self, weights: Any = None) -> Metrics:
        """Measures the errors against the exact product. `weights` says how often each pair of the table occurs."""
        if self.numbers is not None:
            return measure_values(self.values, self.exact_values(), weights)
        exact = torch.mul(*operand_codes(self.bits, self.signed))
        return measure(self.table, exact, self.output_bits, weights, self.fraction_bits)

    def save(self, path: str | PathLike[str], *, format: str | None = None) -> None:
        """Writes the table in the format that the suffix names. For .txt, `format` may be "approxtorch" or "tram"."""
        if self.is_plain or format is not None:
            files.write(path, self.stored(), format)
            return
        description = {**self.description(), "netlist": self._body, "numbers": described_pair(self.present_numbers())}
        if self.has_table:
            description["class"] = "Multiplier"
        contents = described.Described(description, self.table.cpu().numpy() if self.has_table else None)
        input_bits = self.bits[0] + self.addend_bits, self.bits[1]
        described.write(Path(path), contents, lambda: (self.logic(), input_bits))

    def stored(self) -> files.Stored:
        """Returns all that a file can hold of it."""
        self.require_plain("this file format")
        return files.Stored(
            self.table.cpu(),
            self.signed,
            self.output_bits,
            self._body,
            is_for_table_scheme=self._is_for_table_scheme,
            fraction_bits=self.fraction_bits,
        )

    def _entries(self) -> Tensor:
        """Returns int32 entries, or float32 ones that are not yet rounded and clamped."""
        raise NotImplementedError

    def for_kernels(self, device: torch.device) -> KernelTable:
        """Returns its tensors for a call whose input is on this device."""
        raise NotImplementedError

    def identity(self) -> tuple[Any, ...]:
        """Returns a value that is equal for multipliers with the same table and widths."""
        formats = () if self.numbers is None else (self.present_numbers(), self.fraction_bits)
        return self._bits, self._signed, self._output_bits, *formats, self.table.cpu().numpy().tobytes()

    def circuit_identity(self) -> tuple[Any, ...]:
        """Returns a value that is equal for multipliers with the same table, widths and netlist."""
        return *self.identity(), self._body

    def graph_key(self) -> tuple[Any, ...]:
        """Returns what a CUDA graph of this module depends on, besides its parameters and buffers."""
        constants = [vars(self)[name] for name in self._constants]
        addresses = [None if constant is None else constant.data_ptr() for constant in constants]
        return self.table_format, self.factor_layout, *addresses

    def check_columns(self) -> None:
        """Raises a ValueError unless weights have something to choose from under the table scheme."""
        slope = None if self.format.is_meta or not self.is_plain else common_slope(self.table)
        if slope is not None:
            raise ValueError(
                f"{self.name or 'the table'} has no usable column: all of them follow the activation with the same "
                f"slope, {slope:.3g}, so no weight can differ from another"
            )

    def description(self) -> dict[str, Any]:
        """Returns what a state_dict must hold besides the tensors, to make this multiplier again."""
        return {
            "class": type(self).__name__,
            "bits": list(self._bits),
            "signed": list(self._signed),
            "output_bits": self._output_bits,
            "fraction_bits": self.fraction_bits,
            "is_for_table_scheme": self._is_for_table_scheme,
            "numbers": described_pair(self.numbers),
            "name": self.name,
            "origin": self._origin,
        }

    def _adopt(self, description: dict[str, Any]) -> None:
        """Takes over the description of the state that has just been loaded."""
        self.fraction_bits = description["fraction_bits"]
        self._is_for_table_scheme = description["is_for_table_scheme"]
        self.name = description["name"]
        self._origin = description["origin"]
        if self._x_stairs is not None and self._w_stairs is not None:
            self.numbers = numbers_pair(description["numbers"])
            self._x_stairs.copy_(self.numbers[0].stairs())
            self._w_stairs.copy_(self.numbers[1].stairs())
            self._describe_table()

    def get_extra_state(self) -> Tensor:
        return packed(self.description())

    def set_extra_state(self, state: Tensor) -> None:
        """Does nothing, since the description is adopted only after the tensors have been loaded."""

    def _check_state(self, state: dict[str, Tensor], output_bits: int, description: dict[str, Any] | None) -> None:
        """Raises a ValueError if these values must not be loaded. It may mend them in `state`."""

    def _state_changed(self) -> None:
        self._output_bits = int(self.format[3])
        self._describe_table()

    def _check_loadable(self, state: dict[str, Tensor]) -> dict[str, Any] | None:
        """Mends what averaging has worn down, and returns the state's description, if it has one."""
        stored_format = [round(value) for value in state.get("format", self.format).flatten().tolist()]
        if len(stored_format) != 4 or stored_format[0] > STATE_VERSION:
            raise ValueError(
                f"its format is {stored_format}, and this release reads version {STATE_VERSION}; upgrade amnn"
            )
        description = unpacked(state[EXTRA_STATE]) if EXTRA_STATE in state else None
        if description is not None and "format" in state:
            stored_format = [STATE_VERSION, *description["signed"], description["output_bits"]]
            state["format"] = torch.tensor(stored_format, dtype=torch.int32, device=state["format"].device)
        if tuple(stored_format[1:3]) != self._signed:
            raise ValueError(
                f"it has signed={tuple(map(bool, stored_format[1:3]))}, but the model's has signed={self._signed}"
            )
        stored_numbers = description and description.get("numbers") and numbers_pair(description["numbers"])
        if kinds_of(stored_numbers or None) != kinds_of(self.numbers):
            raise ValueError(
                f"it has numbers={kinds_of(stored_numbers or None)}, but the model's has {kinds_of(self.numbers)}"
            )
        if description is not None and description.get("has_table", True) != self.has_table:
            raise ValueError(f"it has {tuple(description['bits'])} bits, but the model's is {self.extra_repr()}")
        self._check_state(state, stored_format[3], description)
        return description

    def _meaning(self) -> tuple[Any, ...]:
        """Returns what decides its products, besides its tensors."""
        return () if self.is_plain else (self.numbers, self.fraction_bits, None if self.has_table else self._body)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Hands out copies of its integers, so that no moving average can wear them down.

        Layers after the first get copies of the parameters too, since safetensors refuses shared memory.
        """
        is_repeat = self._first_saved is not None and destination.get(self._first_saved[0]) is self._first_saved[1]
        own_entries: dict[str, Tensor] = {}
        super()._save_to_state_dict(own_entries, prefix, keep_vars)
        for key, value in own_entries.items():
            is_copied = not keep_vars and (is_repeat or not value.is_floating_point())
            destination[key] = value.clone() if is_copied else value
        if not is_repeat:
            self._first_saved = f"{prefix}format", destination[f"{prefix}format"]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        errors = arguments[-1]
        present = self.state_dict()
        state = {name: state_dict[prefix + name] for name in present if prefix + name in state_dict}
        if not state:
            return super()._load_from_state_dict(state_dict, prefix, *arguments)
        try:
            description = self._check_loadable(state)
        except ValueError as error:
            errors.append(f"cannot load the multiplier {prefix[:-1]}: {error}")
            return None
        if self._load is not None and self._load.errors is errors:
            if not all(_same(present[name], value) for name, value in state.items() if name != EXTRA_STATE):
                errors.append(
                    f"{self._load.first_prefix[:-1]} and {prefix[:-1]} are one shared table, but the checkpoint holds "
                    "different values for them; convert the model with share=False"
                )
                self.load_state_dict(self._load.state_before)
            return None

        before = {name: value.clone() for name, value in present.items()}
        meaning_before = self._meaning()
        self._load = _Load(errors, prefix, before)
        state_dict.update({prefix + name: value for name, value in state.items()})
        state_dict.setdefault(prefix + EXTRA_STATE, present[EXTRA_STATE])
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._state_changed()
        if description is not None:
            self._adopt(description)
        tensors = [name for name in before if name != EXTRA_STATE and prefix + name in state_dict]
        is_same = all(before[name].is_meta or _same(before[name], state_dict[prefix + name]) for name in tensors)
        if not is_same or self._meaning() != meaning_before:
            for layer in list(self.users):
                layer.table_was_loaded(errors)
        return None

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what is made anew, so that no pickle names the classes of those values."""
        made_anew = "table_format", "factor_layout", "users", "_load", "_first_saved"
        return {key: value for key, value in super().__getstate__().items() if key not in made_anew}

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrations.upgrade_pickled_multiplier(state)
        super().__setstate__({"_x_stairs": None, "_w_stairs": None, **state})
        self.users = WeakSet()
        self._describe_table()

    def extra_repr(self) -> str:
        numbers = self.present_numbers() if not self.format.is_meta else self.numbers
        if numbers is not None:
            return f"{numbers[0]} x {numbers[1]} -> {f'{self.output_bits} bits' if self.has_table else 'float32'}"
        x, w = (f"{'int' if signed else 'uint'}{bits}" for bits, signed in zip(self.bits, self.signed, strict=True))
        return f"{x} x {w} -> {self.output_bits} bits"


def kinds_of(numbers: NumbersPair | None) -> list[str] | None:
    """Returns what a state's formats must have in common with a model's."""
    return None if numbers is None else [operand.kind for operand in numbers]


def _same(present: Tensor, other: Tensor) -> bool:
    return present.shape == other.shape and torch.allclose(present, other.to(present), rtol=0, atol=0, equal_nan=True)
