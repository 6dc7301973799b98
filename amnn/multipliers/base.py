"""What fixed and learned multipliers have in common."""

from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.settings import NO_FACTORS, FactorLayout, TableFormat, code_range
from ..quantization.state import FixedDtypeModule
from . import formats
from .metrics import Metrics, measure
from .tables import Signedness, operand_codes

STATE_VERSION = 1


class KernelTable(NamedTuple):
    """What kernels read. `entries` are int32, or float32 that they round and clamp."""

    entries: Tensor
    planes: Tensor | None  # the table's factors, with the multiplier's `factor_layout`
    check: Tensor | None  # a number that is not finite if the table has diverged or the planes are stale


class BaseMultiplier(FixedDtypeModule):
    """An integer table T[activation, weight], with both operands in ascending order of value.

    In a state_dict, `format` holds the version, both operands' signedness and the output width.
    """

    format: Tensor
    table_format: TableFormat
    factor_layout: FactorLayout = NO_FACTORS
    name: str | None = None  # that of the file it came from, without the suffix
    needs_table_scheme = False  # known to be no product unless weights choose their columns
    _origin: str | None = None  # the call that made it, such as "exact(bits=4)"
    _body: str | None = None
    _saved_as = ""  # its first prefix in the last state_dict

    def __init__(self, bits: tuple[int, int], signed: Signedness, output_bits: int) -> None:
        super().__init__()
        self._bits, self._signed, self._output_bits = bits, tuple(signed), output_bits
        self.register_constant(
            "format", torch.tensor([STATE_VERSION, *signed, output_bits], dtype=torch.int32), persistent=True
        )
        self._loading: tuple[list[str], str, dict[str, Tensor]] | None = None
        self._describe_table()

    def _describe_table(self) -> None:
        (x_bits, w_bits), (x_signed, w_signed) = self._bits, self._signed
        (x_lowest, _), (w_lowest, _) = code_range(x_bits, x_signed), code_range(w_bits, w_signed)
        outputs = code_range(self._output_bits, x_signed or w_signed)
        self.table_format = TableFormat(1 << x_bits, 1 << w_bits, x_lowest, w_lowest, *outputs)

    @property
    def bits(self) -> tuple[int, int]:
        """The widths of the activation and the weight."""
        return self._bits

    @property
    def signed(self) -> Signedness:
        """(activation, weight); true if either is signed."""
        return Signedness(*self._signed)

    @property
    def output_bits(self) -> int:
        return self._output_bits

    @property
    def label(self) -> str:
        """Names it in results: by its file, or else by the call that made it, or else by its class."""
        return self.name or self._origin or type(self).__name__

    @property
    def table(self) -> Tensor:
        """An int32 copy of the table that layers multiply with."""
        entries = self._entries().detach()
        if not entries.is_floating_point():
            return entries.clone()
        if not entries.isfinite().all():
            raise ValueError("the learned table has NaN or infinite entries; training has diverged")
        return entries.round().clamp(self.table_format.low, self.table_format.high).int()

    def metrics(self, weights: Any = None) -> Metrics:
        """Errors against the exact product; `weights`, of the table's shape, says how often each pair occurs."""
        return measure(self.table, torch.mul(*operand_codes(self.bits, self.signed)), self.output_bits, weights)

    def save(self, path: str | PathLike[str], *, format: str | None = None) -> None:
        """Writes the table in the format that the suffix names; for .txt, `format` may be "approxtorch" or "tram"."""
        formats.write(path, self.stored(), format)

    def stored(self) -> formats.Stored:
        return formats.Stored(self.table.cpu(), self.signed, self.output_bits, self._body)

    def _entries(self) -> Tensor:
        """int32, or float32 that is not yet rounded and clamped."""
        raise NotImplementedError

    def for_kernels(self, device: torch.device) -> KernelTable:
        """For a call whose input is on this device."""
        raise NotImplementedError

    def identity(self) -> tuple[Any, ...]:
        """Equal for multipliers with the same table and widths."""
        return self._bits, self._signed, self._output_bits, self.table.cpu().numpy().tobytes()

    def graph_key(self) -> tuple[Any, ...]:
        """What a CUDA graph of this module depends on, besides its parameters and buffers."""
        constants = [vars(self)[name] for name in self._constants]
        return self.table_format, self.factor_layout, *[None if x is None else x.data_ptr() for x in constants]

    def check_columns(self) -> None:
        """Raises a ValueError unless weights have something to choose from under the table scheme."""
        if self.format.is_meta:
            return
        table = self.table.cpu().double()
        centred = torch.arange(len(table), dtype=torch.float64) - (len(table) - 1) / 2
        slopes = centred @ table / centred.square().sum()
        if slopes.max() - slopes.min() < 1 / 256:
            raise ValueError(
                f"{self.name or 'the table'} has no usable column: all of them follow the activation with the same "
                f"slope, {slopes[0] + 0:.3g}, so no weight can differ from another"
            )

    def _check_state(self, state: dict[str, Tensor], output_bits: int) -> None:
        """Raises a ValueError if these values must not be loaded."""

    def _state_changed(self) -> None:
        self._output_bits = int(self.format[3])
        self._describe_table()

    def _refusal(self, state: dict[str, Tensor]) -> str | None:
        found = [int(value) for value in state.get("format", self.format).flatten().tolist()]
        if len(found) != 4 or found[0] != STATE_VERSION:
            return f"its format is {found}, and this release reads version {STATE_VERSION}; upgrade amnn"
        if tuple(found[1:3]) != self._signed:
            return f"it has signed={tuple(map(bool, found[1:3]))}, but the model's has signed={self._signed}"
        try:
            self._check_state(state, found[3])
        except ValueError as error:
            return str(error)
        return None

    def _save_to_state_dict(self, *arguments: Any) -> None:
        """The layers after the first get copies of a shared table, since safetensors refuses shared memory."""
        (destination, prefix, keep_vars), known = arguments, set(arguments[0])
        first = destination.get(f"{self._saved_as}format")
        super()._save_to_state_dict(*arguments)
        if keep_vars or not isinstance(first, Tensor) or first.is_meta or not first.is_set_to(self.format):
            self._saved_as = prefix
        else:
            destination.update({key: destination[key].clone() for key in destination.keys() - known})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        errors, own = arguments[-1], self.state_dict()
        state = {name: state_dict[prefix + name] for name in own if prefix + name in state_dict}
        # A shared table is visited once for each of its layers; `errors` is the same list throughout one load.
        if state and self._loading and self._loading[0] is errors:
            _, first, before = self._loading
            if not all(_same(own[name], value) for name, value in state.items()):
                errors.append(
                    f"{first[:-1]} and {prefix[:-1]} are one shared table, but the checkpoint holds different "
                    "values for them; convert the model with share=False"
                )
                for name, value in before.items():
                    own[name].copy_(value)
                self._state_changed()
            return
        if refusal := self._refusal(state):
            errors.append(f"cannot load the multiplier {prefix[:-1]}: {refusal}")
            return
        if state:
            self._loading = errors, prefix, {name: value.clone() for name, value in own.items()}
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._state_changed()

    def __getstate__(self) -> dict[str, Any]:
        """Records are made anew, so that no pickle names their classes."""
        state = {**super().__getstate__(), "_loading": None}
        return {key: value for key, value in state.items() if key not in ("table_format", "factor_layout")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._describe_table()

    def extra_repr(self) -> str:
        x, w = (f"{'int' if signed else 'uint'}{bits}" for bits, signed in zip(self.bits, self.signed, strict=True))
        return f"{x} x {w} -> {self.output_bits} bits"


def _same(own: Tensor, other: Tensor) -> bool:
    return own.shape == other.shape and torch.allclose(own, other.to(own), rtol=0, atol=0, equal_nan=True)
