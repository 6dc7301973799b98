"""This module reads and writes Verilog and BLIF files."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from amnn.circuits import verilog
from amnn.circuits.reading import netlist
from amnn.circuits.reading.design import Design
from amnn.circuits.reading.sources import Sources
from amnn.multipliers.files.contents import Found, Hints, Stored
from amnn.multipliers.files.inference import resemblance
from amnn.multipliers.files.text import stamp, with_stamp
from amnn.multipliers.files.text_rows import limited_text
from amnn.multipliers.files.words import by_pattern, words_of
from amnn.multipliers.tables import MAX_OUTPUT_BITS, bits_of_shape

# EvoApproxLib's header
_PUBLISHED = {"power_mw": "PDK45_PWR", "area_um2": "PDK45_AREA", "delay_ns": "PDK45_DELAY", "mae": "MAE", "wce": "WCE"}
_BARE_TABLE_REMARK = "This logic was derived from a bare table."
_MAX_TOPS = 8  # that are simulated to find the multiplier among them


def _found(circuit: netlist.Netlist) -> Found:
    signed = (circuit.signed[0] or None, circuit.signed[1] or None)
    width = circuit.output_bits
    return Found(
        circuit.words, signed, width, by_bit_pattern=True, order_is_certain=True, word_bits=width, body=circuit.body
    )


def design_of(paths: Sequence[Path]) -> tuple[Design, Sources]:
    """Returns the design that the first file names, and its texts."""
    sources = Sources(lambda file: limited_text(file, counts=False))
    for source in paths:
        sources.add(source)
    with in_own_words(sources):
        return Design(sources, [source.parent for source in paths], paths[0].suffix.lower()), sources


@contextmanager
def in_own_words(sources: Sources) -> Iterator[None]:
    """Puts the files' real names into any error."""
    try:
        yield
    except netlist.NeedsGates:
        raise
    except ValueError as error:
        raise ValueError(sources.in_own_words(str(error))) from error


def plain_top(design: Design, path: Path, hints: Hints) -> str | None:
    """Returns the top that was asked for, or the file's namesake, or the only one, and otherwise None."""
    free = design.unused()
    if not free:
        raise ValueError("found no module with ports")
    if hints.top is not None or path.stem in free:
        return hints.top or path.stem
    return free[0] if len(free) == 1 else None


def published_figures(text: str) -> dict[str, float]:
    """Returns the figures in an EvoApproxLib header."""
    figures = {
        key: re.search(rf"(?m)^//\s*{name}\s*=\s*(\d+(\.\d+)?(e[-+]?\d+)?)", text) for key, name in _PUBLISHED.items()
    }
    return {key: float(match[1]) for key, match in figures.items() if match}


def _multiplier_of(design: Design, path: Path, hints: Hints) -> netlist.Netlist:
    """Returns the plain top, or else the one module that multiplies."""

    def table_of(top: str) -> netlist.Netlist:
        return netlist.simulated(*design.gates(top, hints.parameters, hints.ties), hints.bits, hints.output)

    top = plain_top(design, path, hints)
    if top is not None:
        return table_of(top)
    free = design.unused()
    circuits = {}
    reasons = []
    for name in free[:_MAX_TOPS]:
        try:
            circuits[name] = table_of(name)
        except ValueError as error:
            reasons.append(f"; {name}: {error}")
    names = [name for name, circuit in circuits.items() if resemblance(_found(circuit)).follows > 0.5]
    if not names or (len(names) > 1 and design.size(names[0]) == design.size(names[1])):
        raise ValueError(
            f"cannot tell the top module among {names or free[:6]}; name it with top={''.join(reasons[:1])}"
        )
    if len(names) > 1 or names[0] != free[0]:
        warnings.warn(f"{path}: took {names[0]} among the modules {free[:6]}; top= names another", stacklevel=5)
    return circuits[names[0]]


def _with_low_bits(circuit: netlist.Netlist, path: Path) -> netlist.Netlist:
    """Restores the low bits of an output that is too narrow for the product and a power of two too small."""
    like = resemblance(_found(circuit))
    room = sum(bits_of_shape(circuit.words.shape)) + 1 - circuit.output_bits
    missing = round(-math.log2(like.gain)) if like.follows > 0.5 and room > 1 else 0
    missing = (
        circuit.first_bit
        if abs(circuit.first_bit - missing) <= 1 <= missing and room - circuit.first_bit == 1
        else missing
    )
    if not 0 < missing <= room or circuit.output_bits + missing > MAX_OUTPUT_BITS:
        return circuit
    if missing != circuit.first_bit:
        warnings.warn(
            f"{path}: the output lacks the product's {missing} low bits, so zeros were put there", stacklevel=5
        )
    body = circuit.body and circuit.body.removesuffix("};") + f", {missing}'b0}};"
    return circuit._replace(words=circuit.words << missing, output_bits=circuit.output_bits + missing, body=body)


def read(paths: Sequence[Path], hints: Hints) -> Found:
    """Reads a design, which the first file names."""
    path = paths[0]
    text = limited_text(paths[0], counts=False)
    design, sources = design_of(paths)
    with in_own_words(sources):
        circuit = _multiplier_of(design, path, hints)
    contents = with_stamp(_found(circuit), text)
    if not contents.is_own:
        contents = _found(_with_low_bits(circuit, path))
    elif _BARE_TABLE_REMARK in text:
        contents = replace(contents, body=None)
    else:
        contents = replace(contents, body=verilog.body_of(text) or contents.body)
    return replace(contents, published=published_figures(text))


def structure_of(stored: Stored) -> str | None:
    """Returns the multiplier's own netlist, or else a sum of partial products if that takes few of them."""
    return stored.body or verilog.partial_products(by_pattern(stored), stored.output_bits)


def is_bare_table(stored: Stored) -> bool:
    """Returns whether nothing is known of its circuit, so that its logic has to be that of a ROM."""
    return stored.body is None and not verilog.is_array_multiplier(by_pattern(stored))


def verilog_of(stored: Stored, name: str) -> str:
    """Returns the multiplier as Verilog, which is a ROM if it has no structure."""
    width = stored.output_bits
    body = structure_of(stored) or verilog.rom(words_of(stored), width)
    header = f"// {stamp(stored)}\n// A is the activation and B the weight.\n"
    if is_bare_table(stored):
        header += f"// {_BARE_TABLE_REMARK}\n"
    return header + verilog.module(name, body, bits_of_shape(stored.table.shape), stored.signed, width)


def checked_verilog(stored: Stored, name: str) -> str:
    """Returns text that has given the table on every pair of inputs."""
    text = verilog_of(stored, name)
    wrong = np.argwhere(netlist.words_of_module(text) != words_of(stored))
    if wrong.size:
        raise ValueError(f"the generated Verilog differs from the table for the bit patterns {wrong[0].tolist()}")
    return text


def write(path: Path, stored: Stored, name: str) -> None:
    path.write_text(checked_verilog(stored, name))
