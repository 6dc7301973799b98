"""This module reads and writes multipliers that have `numbers` or no table. Their files hold a description as JSON."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from amnn.circuits import verilog
from amnn.circuits.logic import Logic, from_body
from amnn.circuits.reading import gates, ports
from amnn.circuits.reading.design import Design
from amnn.circuits.reading.netlist import without_state
from amnn.circuits.reading.sources import Sources
from amnn.multipliers.files.arrays import DESCRIBED_NPZ_VERSION
from amnn.multipliers.files.contents import MAX_FILE_BYTES
from amnn.multipliers.files.text_rows import limited_text
from amnn.storage.files import check_version, read_arrays, replacing

VERILOG_VERSION = 1

_STAMP = re.compile(r"// amnn circuit version (\d+): (.*)")


class Described(NamedTuple):
    """A multiplier as plain values, with its table if it has one. The description's "netlist" is `Logic.body`."""

    description: dict[str, Any]
    table: np.ndarray | None


def proven_verilog(logic: Logic, bits: tuple[int, int], name: str, header: str) -> str:
    """Returns a module of the inputs A and B, which has been read back and proven to equal the logic."""
    text = header + verilog.module(name, logic.body(bits[1]), bits, (False, False), len(logic.outputs))
    sources = Sources(lambda _: text)
    sources.add(Path("design.v"))
    design = Design(sources)
    module, parts = design.gates(design.unused()[0], {}, {}, ports.Limits(*[2 * ports.MAX_SUM_BITS] * 2))
    _, question = without_state(module, parts)
    a, b = ports.buses(module, "input").values()
    written = gates.logic_between(module, [b, a], ports.product(module, None).bits, question, is_limited=False)
    if not gates.are_equivalent(written, from_body(logic.body(bits[1]), bits)):
        raise ValueError("the generated Verilog differs from the circuit")
    return text


def write(path: Path, described: Described, logic_for_verilog: Callable[[], tuple[Logic, tuple[int, int]]]) -> None:
    """Writes an .npz or Verilog. `logic_for_verilog()` gives the gates, and the widths of the module's two inputs."""
    suffix = path.suffix.lower()
    if suffix not in (".npz", ".v", ".sv"):
        raise ValueError(f"{path}: only .npz and .v can hold a multiplier that has numbers or no table")
    with replacing(path) as temporary:
        if suffix == ".npz":
            arrays: Any = {} if described.table is None else {"table": described.table}
            text = json.dumps(described.description)
            np.savez_compressed(temporary, version=DESCRIBED_NPZ_VERSION, description=text, **arrays)
        else:
            kept = "class", "bits", "signed", "output_bits", "fraction_bits", "numbers", "addend_bits"
            stamp = {key: value for key, value in described.description.items() if key in kept}
            stamp["is_bare"] = described.description["netlist"] is None
            header = f"// amnn circuit version {VERILOG_VERSION}: {json.dumps(stamp)}\n"
            header += "// A is the activation and B the weight.\n"
            if "addend_bits" in stamp:
                header += "// The sum that comes in lies above the activation, in A.\n"
            temporary.write_text(proven_verilog(*logic_for_verilog(), path.stem, header))


def _parsed(text: str) -> dict[str, Any]:
    description = json.loads(text)
    if not isinstance(description, dict):
        raise ValueError("its description is damaged")
    return description


def read_npz(path: Path) -> Described | None:
    """Returns what `write` put into an .npz, or None for any other file of that kind."""
    arrays = read_arrays(path, MAX_FILE_BYTES)
    if "version" not in arrays or "description" not in arrays:
        return None
    check_version(arrays["version"].tolist(), DESCRIBED_NPZ_VERSION)
    return Described(_parsed(str(arrays["description"])), arrays.get("table"))


def stamp_of(path: Path) -> dict[str, Any] | None:
    """Returns the description that `write` put into a Verilog file, if it is such a file."""
    stamp = _STAMP.search(limited_text(path, counts=False))
    if stamp is None:
        return None
    check_version(int(stamp[1]), VERILOG_VERSION)
    return _parsed(stamp[2])


def unchanged_logic(path: Path, bits: tuple[int, int]) -> Logic | None:
    """Returns the gates of a Verilog file that is still as `write` left it, without running Yosys."""
    body = verilog.body_of(limited_text(path, counts=False))
    with suppress(ValueError):
        return None if body is None else from_body(body, bits)
    return None
