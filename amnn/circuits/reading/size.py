"""This module estimates a design's gates from its operators, so that a huge one is refused before it is lowered."""

from collections.abc import Mapping
from functools import cache
from typing import Any

MAX_GATES = 20_000  # of two inputs. A larger circuit would take minutes to compile

_MARGIN = 1.5  # for what constants and unused logic may still take away
_GATES_FOR_A_BIT = {"$and": 1, "$or": 1, "$xor": 1, "$xnor": 1, "$mux": 1, "$add": 2, "$sub": 2}
_WITH_A_GATE_FOR_EACH_PAIR_OF_BITS = "$mul", "$div", "$mod"


def check_gate_count(count: int) -> None:
    """Raises a ValueError if a circuit of this many gates is too large to run inside a layer."""
    if count > MAX_GATES:
        raise ValueError(f"it has {count:,} gates, but a circuit without a table may have up to {MAX_GATES:,}")


def _gates_of(cell: Mapping[str, Any]) -> int:
    """Returns a low estimate for one of Yosys' operators. It counts only the distinct inputs that are not constant."""
    connections = cell["connections"]
    a_bits, b_bits = (len({bit for bit in connections.get(pin, ()) if isinstance(bit, int)}) for pin in "AB")
    if cell["type"] in _WITH_A_GATE_FOR_EACH_PAIR_OF_BITS:
        return a_bits * b_bits
    return _GATES_FOR_A_BIT.get(cell["type"], 0) * min(a_bits, b_bits)


def check_size_of_design(modules: Mapping[str, Any], top: str) -> None:
    """Raises a ValueError if the module, with all that it holds, is far past the limit of gates."""

    @cache
    def gates_in(name: str) -> int:
        cells = modules[name]["cells"].values()
        return sum(gates_in(cell["type"]) if cell["type"] in modules else _gates_of(cell) for cell in cells)

    if gates_in(top) > _MARGIN * MAX_GATES:
        raise ValueError(f"it has far more than the {MAX_GATES:,} gates that a circuit without a table may have")
