"""This module turns real gains and zero terms into integers that are no wider than their precision needs."""

from typing import NamedTuple

import torch
from torch import Tensor

INT32 = (1 << 31) - 1
MOST_SCALE_BITS = 24  # the significant bits of a requantization's multiplier

_MOST_FRACTION_BITS = 14
_ROOMY_BITS = 30  # sums get fraction bits as long as they stay this narrow
_SHIFT_MARGIN = 10  # no shift is longer than it takes to resolve this many bits below a code


class Scaling(NamedTuple):
    """The arrays of a requantization, which gives `(x + bias) * multiplier / 2**shift + offset`."""

    bias: Tensor
    multiplier: Tensor
    shift: Tensor
    offset: Tensor

    def unrounded(self, x: Tensor) -> Tensor:
        """Returns the result before it is rounded and clamped."""
        return (x + self.bias) * self.multiplier / 2**self.shift + self.offset


def scaling_for(gain: Tensor, added: Tensor, reach: int, scale_bits: int) -> Scaling:
    """Returns the requantization that stands for `gain * x + added`, for integers `x` up to about `reach`."""
    longest_shift = max(reach.bit_length() + _SHIFT_MARGIN, scale_bits)
    shift = (scale_bits - 1 - gain.abs().log2().floor()).clamp(0, longest_shift)
    multiplier = (gain * 2**shift).round()
    multiplier = multiplier.where(shift == 0, multiplier.clamp(max=2**scale_bits - 1))
    # The multiplier's own error grows with the distance from this input, so it is the one whose result is nearest to 0.
    anchor = (-added / gain).nan_to_num(0).clamp(-reach, reach).round()
    at_anchor = added + gain * anchor
    is_centred = anchor.abs() < reach
    offset = at_anchor.round().where(~is_centred | (multiplier == 0), 0)
    rest = ((at_anchor - offset) * 2**shift / multiplier).where(multiplier != 0, 0)
    bias = (rest - anchor).round().clamp(-INT32, INT32)
    for what, values, limit in (("bias", offset, INT32), ("multiplier", multiplier, 1 << 30)):
        if not (values.abs() < limit).all():
            raise ValueError(f"the {what} of channel {int(values.abs().argmax())} would overflow 32 bits")
    return Scaling(bias, multiplier, shift.where(multiplier != 0, shift.min()), offset)


def room_for_fraction(largest_sum: Tensor, taps: int) -> int:
    """Returns how many fraction bits a layer's sums have room for."""
    width = largest_sum.log2().ceil()
    if not width <= 31:
        raise ValueError(f"its sums of {taps} products could need {width + 1:.0f} bits, and would overflow 32")
    fewest = 1 if width < 31 else 0
    return min(_MOST_FRACTION_BITS, max(_ROOMY_BITS - int(width), fewest))


def fraction_bits_for(sums: Tensor, activation_sums: Tensor, zero_terms: Tensor, scale_bits: int, room: int) -> int:
    """Returns the fewest fraction bits with which zero terms and biases are as precise as the multipliers.

    The sums are NCHW, and each channel's error is compared with the spread of its own results.
    """
    spreads = (sums + zero_terms * activation_sums).std((0, 2, 3), correction=0)
    sizes = activation_sums.square().mean((0, 2, 3)).sqrt()
    if scale_bits >= MOST_SCALE_BITS or not spreads.any():
        return room
    tolerances = (4 * spreads / 2**scale_bits).where(spreads > 0, torch.inf)
    for bits in range(room):
        in_units = zero_terms.flatten() * 2**bits
        errors = ((in_units - in_units.round()).abs() * sizes + 0.25) / 2**bits  # a bias is off by a quarter on average
        if (errors <= tolerances).all():
            return bits
    return room
