"""This module holds the base of trained multipliers, and has a shared one build its table once for all layers."""

import threading
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amnn.multipliers.base import BaseMultiplier, KernelTable
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.tables import MAX_OUTPUT_BITS, BitsLike, SignedLike, checked_bits, checked_signed
from amnn.native.internals import is_plain, version_of
from amnn.quantization.numbers.names import NumbersPair
from amnn.storage.files import fingerprint

_RATE_PER_OUTPUT_RANGE = 1e-4
_FEWEST_LAYERS_FOR_ONE_SUM = 4
_EXACT_BITS = {torch.bfloat16: 8, torch.float16: 11}  # of the integers that these types hold


def straight_through(value: Tensor, used: Tensor) -> Tensor:
    """Returns `used`, with the gradient of `value`."""
    return used.detach() + (value - value.detach())


class _Built(NamedTuple):
    table: KernelTable
    parameters: list[nn.Parameter]
    stamp: list[int]
    unused_views: list[Tensor]  # of its entries, one for each layer

    def for_next_layer(self) -> KernelTable:
        """Returns the table with a view of its own, for as long as those last."""
        return self.table._replace(entries=self.unused_views.pop()) if self.unused_views else self.table


def _views_for_layers(entries: Tensor, layers: int) -> list[Tensor]:
    """Returns views whose gradients autograd adds up in one sum, where it would otherwise add after each layer."""
    if layers < _FEWEST_LAYERS_FOR_ONE_SUM or not (entries.requires_grad and torch.is_grad_enabled()):
        return []
    return list(entries.expand(layers, *entries.shape).unbind())


class _ForwardPass(threading.local):
    """Holds the tables that have been built since a converted model was called, until that call returns.

    Nothing is kept from one call to the next, because optimizers and CUDA graphs change parameters without a trace.
    """

    tables: dict["TrainableMultiplier", _Built] | None = None


_forward_pass = _ForwardPass()


def _begin_pass(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _forward_pass.tables = {}


def _end_pass(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _forward_pass.tables = None


def build_tables_once(model: nn.Module) -> None:
    """Makes each call of the model build each trainable table once. Elsewhere every layer builds its own."""
    if _begin_pass not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_begin_pass)
        model.register_forward_hook(_end_pass, always_call=True)


def _stamp(parameters: list[nn.Parameter]) -> list[int]:
    return [torch.is_grad_enabled(), *map(version_of, parameters)]


class TrainableMultiplier(BaseMultiplier):
    """A multiplier whose table follows from parameters. A subclass defines `forward`, and may define the other two.

    Layers use the table rounded and clamped to the output width. Its gradient passes straight through both steps.

    Args:
        output_bits: by default the sum of the operands' widths.
    """

    _first_table: str | None = None  # the fingerprint of the table before any training

    def __init__(
        self,
        bits: BitsLike = 8,
        signed: SignedLike = False,
        *,
        output_bits: int | None = None,
        numbers: NumbersPair | None = None,
    ) -> None:
        widths = checked_bits(bits)
        if output_bits is not None and output_bits not in range(1, MAX_OUTPUT_BITS + 1):
            raise ValueError(f"output_bits must be an integer from 1 to {MAX_OUTPUT_BITS}, not {output_bits!r}")
        super().__init__(widths, checked_signed(signed), output_bits or sum(widths), numbers)

    @property
    def is_fixed(self) -> bool:
        return False

    @property
    def usual_rate(self) -> float:
        """The learning rate that suits its parameters under Adam."""
        return _RATE_PER_OUTPUT_RANGE * 2**self.output_bits

    def forward(self) -> Tensor:
        """Returns the float table T[activation, weight], with both operands in ascending order."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(), which returns its table")

    def penalty(self) -> Tensor:
        """Returns what `amnn.penalty` adds up, such as an estimate of the area."""
        return self.format.new_zeros((), dtype=torch.float32)

    def freeze(self) -> Multiplier:
        """Returns the fixed multiplier that training has led to. By default that is the current table."""
        return self._fixed(self.table)

    def _fixed(self, table: Tensor) -> Multiplier:
        self.warn_if_unmoved()
        widths = {"output_bits": self.output_bits, "fraction_bits": self.fraction_bits}
        fixed = Multiplier(table, self.signed, numbers=self.present_numbers(), **widths).to(self.format.device)
        fixed._origin = self.label
        fixed._is_for_table_scheme = self._is_for_table_scheme
        return fixed

    def note_start(self) -> None:
        """Remembers the present table as the one from which training starts, unless one is known."""
        if self._first_table is None and not self.format.is_meta:
            table = self.table.cpu()
            self._first_table = fingerprint(table.numpy())
            self._look_at_columns(table)

    def warn_if_unmoved(self) -> None:
        """Warns if the table is still the one from which training started."""
        if self._first_table == fingerprint(self.table.cpu().numpy()):
            warnings.warn(
                f"the trainable table {self.label} has not moved from its start. Its entries are integers, so it needs "
                "a far higher rate than weights do: build the optimizer from amnn.param_groups(model, lr)",
                stacklevel=2,
            )

    def options(self) -> dict[str, Any]:
        """Returns the constructor's options that change the table. A state loads only where they are equal."""
        return {}

    def description(self) -> dict[str, Any]:
        return {**super().description(), "options": self.options(), "first_table": self._first_table}

    def _adopt(self, description: dict[str, Any]) -> None:
        super()._adopt(description)
        self._first_table = description.get("first_table")

    def _check_state(self, state: dict[str, Tensor], output_bits: int, description: dict[str, Any] | None) -> None:
        stored = self.options() if description is None else description.get("options", self.options())
        if stored != self.options():
            raise ValueError(f"it has the options {stored}, but the model's has {self.options()}")

    def _entries(self) -> Tensor:
        kind = self.format.device.type
        with torch.autocast(kind if kind != "meta" else "cpu", enabled=False):
            entries = self()
        if not isinstance(entries, Tensor) or entries.shape != self.table_format.shape:
            returned = tuple(entries.shape) if isinstance(entries, Tensor) else type(entries).__name__
            raise ValueError(
                f"{type(self).__name__}.forward must return a table {self.table_format.shape}, not {returned}"
            )
        if self.output_bits > _EXACT_BITS.get(entries.dtype, MAX_OUTPUT_BITS):
            raise ValueError(
                f"{entries.dtype} cannot hold a table of {self.output_bits} bits; keep {type(self).__name__} in float32"
            )
        return entries.float().contiguous()

    def _planes(self) -> Tensor | None:
        """Factors of the current table with the layout `factor_layout`, for a subclass that knows some."""
        return None

    def _build(self) -> KernelTable:
        entries = self._entries()
        return KernelTable(entries, self._planes(), entries.detach().sum(), self._x_stairs, self._w_stairs)

    def for_kernels(self, device: torch.device) -> KernelTable:
        if not is_plain(self.format):
            return self._build()
        tables = _forward_pass.tables
        if tables is not None and (built := tables.get(self)) and built.stamp == _stamp(built.parameters):
            return built.for_next_layer()
        # Activation checkpointing repeats single layers, so it must not count the tensors that only one of them saves.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            table = self._build()
        if tables is None:
            return table
        parameters = list(self.parameters())
        tables[self] = _Built(table, parameters, _stamp(parameters), _views_for_layers(table.entries, len(self.users)))
        return tables[self].for_next_layer()
