"""This module holds the one adder tree that every sum gets: Dadda's reduction, and then a ripple-carry adder."""

from collections.abc import Iterable, Sequence

from amnn.circuits.blocks import BlockLogic
from amnn.circuits.logic import Logic

LANES = 16  # products in the dot product that a lane is part of

Term = tuple[int, int]  # a literal, and the integer that it adds


def summed(logic: Logic, terms: Iterable[Term], width: int) -> list[int]:
    """Returns the bits of the sum, modulo 2^width."""
    columns: list[list[int]] = [[] for _ in range(width + 1)]
    constant = 0
    for literal, weight in terms:
        if weight < 0:  # -t = ~t - 1
            literal, weight, constant = literal ^ 1, -weight, constant + weight
        constant += weight * (literal == 1)
        for column in range(width) if literal > 1 else ():
            columns[column] += [literal] * (weight >> column & 1)
    for column in range(width):
        columns[column] += [1] * (constant >> column & 1)
    heights = [1, 2]
    while heights[-1] < max(map(len, columns)):
        heights.append(heights[-1] * 3 // 2)
    for height in reversed(heights):
        for column, bits in enumerate(columns[:width]):
            while len(bits) > height:
                count = min(3, len(bits) - height + 1)
                total, carry = logic.added(*bits[:count])
                bits[:] = [*bits[count:], total]
                columns[column + 1].append(carry)
    return [bits[0] if bits else 0 for bits in columns[:width]]


def terms_of(bits: Sequence[int], signed: bool) -> list[Term]:
    return [(bit, -(1 << i) if signed and i == len(bits) - 1 else 1 << i) for i, bit in enumerate(bits)]


def dot_product(multiplier: Logic, signed: bool) -> BlockLogic:
    """Returns `LANES` copies of the circuit with their sum. Constants are left out, since they belong in the bias."""
    count = len(multiplier.inputs)
    terms = []
    logic = BlockLogic(LANES * count)
    for lane in range(LANES):
        product = multiplier.copy_into(logic, logic.inputs[lane * count : (lane + 1) * count])
        terms += [(bit ^ (weight < 0), abs(weight)) for bit, weight in terms_of(product, signed) if bit > 1]
    logic.outputs = summed(logic, terms, max(sum(weight for _, weight in terms).bit_length(), 1))
    return logic
