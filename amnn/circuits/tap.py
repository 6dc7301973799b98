"""This module describes what a circuit does for one tap of a sum, and specifies the kernels that are made from that."""

from dataclasses import dataclass

import numpy as np

from amnn.circuits.logic import Logic, planes_of, words_from

KeptProducts = tuple[tuple[int, ...], ...]  # [activation bit][weight bit]: 1 for a partial product that is added


@dataclass(frozen=True, eq=False)
class Tap:
    """A multiplier, and an adder that takes its product into the sum.

    A whole multiply-accumulate circuit is an adder whose multiplier only passes the operands on.
    """

    bits: tuple[int, int]  # of the activation and the weight
    signed: tuple[bool, bool]
    multiplier: Logic | None  # of the weight's and the activation's bits; None if products are looked up in a table
    product_bits: int
    adder: Logic | None  # of the product's and the sum's bits; None if products and sums are float32
    sum_bits: int
    is_sum_signed: bool
    is_sum_exact: bool = False  # whether the adder is amnn's own, and too wide to overflow
    kept: KeptProducts | None = None  # if the multiplier is known to be a plain sum of partial products

    def products(self, x: np.ndarray, w: np.ndarray, table: np.ndarray | None) -> np.ndarray:
        """Returns the multiplier's output words for these indices."""
        if self.multiplier is None:
            assert table is not None
            return table[x, w]
        x_pattern, w_pattern = (
            indices.astype(np.int64) ^ (int(signed) << (bits - 1))
            for indices, bits, signed in zip((x, w), self.bits, self.signed, strict=True)
        )
        return self.multiplier.results((w_pattern, self.bits[1]), (x_pattern, self.bits[0]))

    def running_sums(self, products: np.ndarray, active: np.ndarray | None = None) -> np.ndarray:
        """Returns the sum after each tap, for products [tap, sum]. Taps that are not `active` leave it as it is."""
        if self.adder is None:
            values = products.astype(np.uint32).view(np.float32)
            return np.cumsum(values if active is None else np.where(active, values, np.float32(0)), 0, np.float32)
        product_planes = np.stack(planes_of(products, self.product_bits), 1)
        (active_planes,) = planes_of(np.ones(products.shape, np.uint8) if active is None else active, 1)
        total = np.zeros((self.sum_bits, product_planes.shape[2]), np.uint8)
        totals = []
        for product, is_active in zip(product_planes, active_planes, strict=True):
            total = np.stack(self.adder.run([*product, *total])) & is_active | total & ~is_active
            totals.append(total)
        return words_from(list(np.stack(totals, 1)), products.shape[1], self.is_sum_signed)


_TAPS: list[Tap] = []


def registered(tap: Tap) -> int:
    """Returns a number above 0 for the tap, by which a layer's settings and torch's operators refer to it."""
    _TAPS.append(tap)
    return len(_TAPS)


def tap_at(number: int) -> Tap:
    """Returns the tap that was registered under this number."""
    return _TAPS[number - 1]
