"""This module makes the starts of the gate search: fitted sums of partial products, and shifters."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from amnn.circuits.adders import summed
from amnn.circuits.logic import Logic
from amnn.hardware.search.goals import Goal

_SCALES = 2 ** (np.arange(8) / 8)


def _terms(logic: Logic, weight_bits: int, inverting: bool, free_columns: bool) -> list[int]:
    """Returns the partial products. With `inverting`, the weight's top bit inverts the activation."""
    w = logic.inputs[:weight_bits]
    x = logic.inputs[weight_bits:]
    singles = [] if free_columns else logic.inputs
    if inverting:
        x = [logic.differ(bit, w[-1]) for bit in x]
        w = [*w[:-1], 1]
    return [*(logic.both(a, b) for b in w for a in x), *singles]


def _tables(logic: Logic, literals: list[int], goal: Goal) -> np.ndarray:
    return np.stack(logic.values(literals)).reshape(-1, *goal.target.shape).astype(np.float64)


def _powers(values: np.ndarray) -> np.ndarray:
    return np.sign(values) * 2 ** np.round(np.log2(np.abs(values) + 1e-30))


def _fitted(gram: np.ndarray, along: np.ndarray, free_scale: bool) -> np.ndarray:
    exact = np.linalg.lstsq(gram, along, rcond=1e-9)[0]
    options = [(_powers(exact * scale), scale) for scale in (_SCALES if free_scale else [1.0])]
    return min(options, key=lambda o: (o[0] / o[1] - exact) @ gram @ (o[0] / o[1] - exact))[0]


def sums(goal: Goal, inverting: bool, output_bits: int) -> Iterator[Callable[[], Logic]]:
    """Builders of circuits with ever fewer terms, each without the one that mattered least."""
    inputs = goal.inputs
    weight_bits = goal.weight_bits
    probe = Logic(inputs)
    terms = _terms(probe, weight_bits, inverting, goal.free_columns)
    tables = _tables(probe, terms, goal)
    duals = goal.dual(tables).reshape(len(terms), -1)
    gram = duals @ tables.reshape(len(terms), -1).T
    along = duals @ goal.target.flatten()
    weights = _fitted(gram, along, goal.free_columns)
    if goal.free_columns:  # as large as the output allows
        weights *= 2 ** np.floor(np.log2(((1 << output_bits) - 1) / np.abs(weights).sum()))
    weights = np.trunc(weights).astype(np.int64)

    def build(kept: np.ndarray) -> Logic:
        logic = Logic(inputs)
        own = _terms(logic, weight_bits, inverting, goal.free_columns)
        chosen = [(own[i], int(weights[i])) for i in kept]
        table = np.tensordot(weights[kept], tables[kept], 1)
        if goal.free_columns:
            chosen = [(literal ^ (weight < 0), abs(weight)) for literal, weight in chosen]
        else:
            step = min(abs(weight) for _, weight in chosen)
            chosen.append((1, round((goal.shares * (goal.target - table)).sum() / step) * step))
        logic.outputs = summed(logic, chosen, output_bits)
        return logic

    def error(kept: np.ndarray) -> float:
        own = weights[kept]
        square = own @ gram[np.ix_(kept, kept)] @ own
        shared = own @ along[kept]
        return -shared / np.sqrt(square + 1e-30) if goal.free_columns else square - 2 * shared

    kept = np.flatnonzero(weights)
    while len(kept):
        yield partial(build, kept)
        kept = min((np.delete(kept, i) for i in range(len(kept))), key=error)


def shifters(goal: Goal, inverting: bool, output_bits: int) -> Iterator[Callable[[], Logic]]:
    """Returns builders of circuits in which each bit of the weight selects a shift, with ever fewer outputs.

    Shifts that are selected together are ANDed. Such a column is noisy, but its level is small, so the largest weights
    do not choose it. With `inverting`, the weight's top bit inverts the product.
    """
    inputs = goal.inputs
    weight_bits = goal.weight_bits
    width = inputs - inverting - 1

    def build(dropped: int) -> Logic:
        logic = Logic(inputs)
        bits = [1] * width
        w = logic.inputs[:weight_bits]
        x = logic.inputs[weight_bits:]
        for shift, selected in enumerate(w[: weight_bits - inverting]):
            for place, bit in enumerate(x, shift):
                bits[place] = logic.both(bits[place], logic.either(selected ^ 1, bit))
        kept = [logic.differ(bit, w[-1] * inverting) for bit in bits[dropped:]]
        logic.outputs = ([0] * output_bits + kept)[-output_bits:]
        return logic

    return (partial(build, dropped) for dropped in range(width * goal.free_columns))
