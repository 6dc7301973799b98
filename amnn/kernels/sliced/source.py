"""This module writes a tap's gates as C++ for csrc/sliced/kernel.h. The text holds only numbers and its own names."""

from collections.abc import Iterator, Sequence

from amnn.circuits.logic import Logic
from amnn.circuits.tap import Tap


def _in_order_of_use(logic: Logic) -> Iterator[int]:
    """Yields each gate just before the first output that needs it, so that few wires are alive at once."""
    gates = logic.gates()
    done = set()
    waiting = [literal & ~1 for literal in reversed(logic.outputs)]
    while waiting:
        literal = waiting[-1]
        if literal in done or literal not in gates:
            waiting.pop()
            continue
        sources = {gates[literal].a & ~1, gates[literal].b & ~1}
        missing = sorted((source for source in sources if source in gates and source not in done), reverse=True)
        waiting += missing
        if not missing:
            done.add(literal)
            yield literal


def _statements(logic: Logic | None, inputs: Sequence[str]) -> str:
    """Returns the statements that compute `out` from these expressions."""
    if logic is None:
        return ""
    names = {0: "Word{}", **dict(zip(logic.inputs, inputs, strict=True))}
    gates = logic.gates()

    def at(literal: int) -> str:
        wire = names.get(literal & ~1, f"n{literal & ~1:d}")
        return f"~{wire}" if literal & 1 else wire

    lines = []
    for literal in _in_order_of_use(logic):
        gate = gates[literal]
        lines.append(f"  const Word n{literal:d} = {at(gate.a)} {'&' if gate.operator == '&' else '^'} {at(gate.b)};\n")
    lines += [f"  out[{bit}] = {at(literal)};\n" for bit, literal in enumerate(logic.outputs)]
    return "".join(lines)


def circuit_source(tap: Tap, is_masked: bool) -> str:
    """Returns the text of circuit.h."""
    has_table = tap.multiplier is None
    x_bits, w_bits = (1, 1) if has_table else tap.bits  # a kernel with a table serves all widths
    sizes = {
        "kActivationBits": x_bits,
        "kWeightBits": w_bits,
        "kProductPlanes": tap.product_bits,
        "kSumBits": tap.sum_bits,
        "kHasTable": has_table,
        "kIsMasked": is_masked,
        "kHasFloatSums": tap.adder is None,
        "kIsSumSigned": tap.is_sum_signed,
    }
    operands = [f"operands[{bit}]" for bit in range(x_bits + w_bits)]
    addends = [*(f"product[{bit}]" for bit in range(tap.product_bits)), *(f"sum[{bit}]" for bit in range(tap.sum_bits))]
    return (
        "namespace amnn {\n"
        + "".join(f"constexpr int {name} = {int(value):d};\n" for name, value in sizes.items())
        + f"AMNN_INLINE void multiply(const Word* operands, Word* out) {{\n{_statements(tap.multiplier, operands)}}}\n"
        + "AMNN_INLINE void accumulate(const Word* product, const Word* sum, Word* out) {\n"
        + f"{_statements(tap.adder, addends)}}}\n}}\n"
    )
