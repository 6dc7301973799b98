"""This module holds a multiplier whose structure is trained."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from amnn.kernels.settings import FactorLayout, code_range
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.tables import BitsLike, SignedLike, bit_values, checked_bits, checked_signed
from amnn.multipliers.trainable import TrainableMultiplier, straight_through

# Transistors, fitted to exact and truncated multipliers in static CMOS gates. A partial product takes an AND and
# about one full adder, and each column in use saves most of an adder.
_PER_PRODUCT = 53.8
_PER_COLUMN = -46.0
_PER_CONSTANT_BIT = 14.0


class LearnedCircuit(TrainableMultiplier):
    """An array multiplier with a gate on each partial product x_i * w_j, plus a constant. It starts exact.

    `cuts[i, j]` is how much of that product's weight 2^(i + j) has been taken off, in table units like `constant`,
    so one learning rate suits both. Add a multiple of `penalty()` to the loss: it pushes gates shut until the
    estimated area is within `budget`, and the task's gradient holds open those that it needs. `freeze()` then gives
    the discrete circuit, on which the weights should be retrained.

    Args:
        budget: for `area()`, in whose units exact 8x8 takes about 2,750. `amnn.multipliers.cost` gives the real area.
    """

    _x_bits: Tensor
    _w_bits: Tensor
    _full: Tensor
    _columns: Tensor

    def __init__(self, bits: BitsLike = 8, signed: SignedLike = False, *, budget: float) -> None:
        widths = checked_bits(bits)
        signs = checked_signed(signed)
        if not budget > 0:
            raise ValueError(f"budget is a positive number of transistors, not {budget!r}")
        super().__init__(widths, signs)
        self.budget = budget
        self.cuts, self.constant = (nn.Parameter(torch.zeros(shape, dtype=torch.float32)) for shape in (widths, ()))
        x, w = (bit_values(n, s) for n, s in zip(widths, signs, strict=True))
        column = torch.arange(widths[0])[:, None] + torch.arange(widths[1])
        constants = {
            "_x_bits": x,
            "_w_bits": w,
            "_full": 1 << column,
            "_columns": column == column.unique()[:, None, None],
        }
        for name, value in constants.items():
            self.register_constant(name, value.float())
        # No choice of gates, with any constant up to this, leaves the output range.
        positive = (torch.outer(x.sum(0).sign(), w.sum(0).sign()) > 0) << column
        self._headroom = code_range(sum(widths), bool(signs))[1] - int(positive.sum())
        self.note_start()

    def gates(self) -> Tensor:
        """Returns the gates as [activation bit, weight bit], each from 0 (shut) to 1."""
        return 1 - straight_through(self.cuts, self.cuts.clamp(min=0)).minimum(self._full) / self._full

    def _area(self, gates: Tensor, constant_bits: Tensor | int) -> Tensor:
        columns = (gates * self._columns).amax((1, 2)).sum().detach()  # closing a column is no reason to keep a gate
        return _PER_PRODUCT * gates.sum() + _PER_COLUMN * columns + _PER_CONSTANT_BIT * constant_bits

    def area(self) -> Tensor:
        """Returns a differentiable estimate of the area, in transistors."""
        return self._area(self.gates(), self.constant.clamp(0, 1))

    def penalty(self) -> Tensor:
        """Returns by how much the estimate exceeds the budget, as a share of the budget."""
        return (self.area() / self.budget - 1).relu()

    def _integers(self) -> tuple[Tensor, Tensor]:
        weights = self._full - self.cuts
        weights = straight_through(weights, weights.round().clamp(min=0).minimum(self._full))
        return weights, straight_through(self.constant, self.constant.round().clamp(0, self._headroom))

    def _rows(self, weights: Tensor) -> Tensor:
        """Returns what each activation bit adds, [bit, weight index].

        Sums stay clear of autocast and TF32, unlike products.
        """
        return (weights[:, None] * self._w_bits).sum(2)

    def _table_of(self, weights: Tensor, constant: Tensor | int) -> Tensor:
        return (self._x_bits[:, :, None] * self._rows(weights)).sum(1) + constant

    def forward(self) -> Tensor:
        return self._table_of(*self._integers())

    @torch.no_grad()
    def _planes(self) -> Tensor:
        """Returns a plane for each activation bit and one for the constant, each in two bytes."""
        weights, constant = self._integers()
        rows = self._rows(weights)
        # Negated, because 128 is no int8 and -128 is.
        u = -pad(self._x_bits.T, (0, 0, 0, 1), value=1.0)
        v = -torch.cat([rows, constant.expand(1, rows.shape[1])])
        upper = ((v + 128) / 256).floor()
        width = len(u)
        sides = torch.cat([u, u]), torch.cat([upper, v - 256 * upper])
        planes = torch.stack([pad(side, (0, 256 - side.shape[1], 0, -2 * width % 4)) for side in sides]).to(torch.int8)
        return planes.unflatten(1, (-1, 4)).mT.contiguous()

    def _describe_table(self) -> None:
        super()._describe_table()
        self.table_format = self.table_format._replace(by_bits=1)
        self.factor_layout = FactorLayout(1 << 17, (0, 0, self.bits[0] + 1, self.bits[0] + 1))

    @torch.no_grad()
    def freeze(self) -> Multiplier:
        """Keeps the most open gates that the estimate allows within the budget, wholly open, and shuts the others."""
        self.table  # noqa: B018 - raises if training has diverged
        constant = int(self._integers()[1])
        gates = torch.zeros_like(self._full)
        # Among gates that are equally open, the more significant one comes first.
        ranking = (self.gates() + 1e-4 * self._full.log2()).flatten().argsort(descending=True, stable=True)
        for position in ranking.tolist():
            gates.view(-1)[position] = 1
            if self._area(gates, constant.bit_count()) > self.budget:
                gates.view(-1)[position] = 0
                break
        return self._fixed(self._table_of(gates * self._full, constant))

    def description(self) -> dict[str, Any]:
        return {**super().description(), "budget": self.budget}

    def _check_state(self, state: dict[str, Tensor], output_bits: int, description: dict[str, Any] | None) -> None:
        if state.get("cuts", self.cuts).shape != self.cuts.shape or output_bits != self.output_bits:
            raise ValueError(f"it is no circuit of {self.bits} bits")
