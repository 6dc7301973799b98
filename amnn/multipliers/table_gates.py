"""This module finds gates that give a fixed table's entries, since a generated kernel runs few gates faster."""

from contextlib import suppress

import numpy as np

from amnn.circuits import verilog, yosys
from amnn.circuits.logic import Logic, from_body
from amnn.circuits.lowering import lowered
from amnn.multipliers.base import BaseMultiplier
from amnn.multipliers.wide import array_logic, partial_products_of

_MOST_GATES = 900  # with more, a lookup in the table is as fast


def _own_logic(multiplier: BaseMultiplier, body: str) -> Logic | None:
    """Returns the gates of the multiplier's netlist, unless reading it needs Yosys and that is missing."""
    with suppress(ValueError):
        return from_body(body, multiplier.bits)
    with suppress(ImportError, ValueError):
        text = verilog.module("m_0", body, multiplier.bits, multiplier.signed, multiplier.output_bits)
        return lowered(text, yosys.TIME_LIMIT)
    return None


def gates_of_table(multiplier: BaseMultiplier) -> Logic | None:
    """Returns a small circuit that has given every entry of the multiplier's table, or None if none is known."""
    table_format = multiplier.table_format
    x_indices, w_indices = np.indices(table_format.shape)
    entries = multiplier.products(x_indices, w_indices)
    if multiplier._body is not None:
        logic = _own_logic(multiplier, multiplier._body)
    else:
        by_pattern = np.roll(entries, (table_format.x_lowest, table_format.w_lowest), (0, 1))
        kept = partial_products_of(lambda x, w: by_pattern[x, w], multiplier.bits)
        logic = array_logic(multiplier.bits, multiplier.signed, kept)
    if logic is None or len(logic.gates()) > _MOST_GATES or len(logic.outputs) != multiplier.output_bits:
        return None
    x_bus = x_indices + table_format.x_lowest, multiplier.bits[0]
    w_bus = w_indices + table_format.w_lowest, multiplier.bits[1]
    results = logic.results(w_bus, x_bus, signed=multiplier.is_product_signed)
    return logic if np.array_equal(results, entries) else None
