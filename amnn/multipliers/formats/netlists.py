"""Verilog and BLIF files."""

import re
from pathlib import Path

import numpy as np

from ...hardware import netlist, verilog
from ..tables import bits_of_shape
from .cells import read_text
from .records import Found, Stored
from .text import stamp, with_stamp
from .words import by_pattern, words_of

# EvoApproxLib's header
_PUBLISHED = {"power_mw": "PDK45_PWR", "area_um2": "PDK45_AREA", "delay_ns": "PDK45_DELAY", "mae": "MAE", "wce": "WCE"}


def read(path: Path, bits: tuple[int, int] | None) -> Found:
    text = read_text(path)
    circuit = netlist.read(text, path.suffix.lower()[1:], path.stem, bits)
    figures = {
        key: re.search(rf"(?m)^//\s*{name}\s*=\s*(\d+(\.\d+)?(e[-+]?\d+)?)", text) for key, name in _PUBLISHED.items()
    }
    found = Found(
        circuit.words,
        (circuit.signed[0] or None, circuit.signed[1] or None),
        circuit.output_bits,
        by_bit_pattern=True,
        order_is_certain=True,
        word_bits=circuit.output_bits,
        body=verilog.body_of(text) or circuit.body,
        published={key: float(match[1]) for key, match in figures.items() if match},
    )
    return with_stamp(found, text)


def structure_of(stored: Stored) -> str | None:
    """The multiplier's own, or else a sum of partial products if that takes few of them."""
    return stored.body or verilog.partial_products(by_pattern(stored), stored.output_bits)


def verilog_of(stored: Stored, name: str) -> str:
    """Without a structure it is a ROM."""
    width = stored.output_bits
    body = structure_of(stored) or verilog.rom(words_of(stored), width)
    header = f"// {stamp(stored)}\n// A is the activation and B the weight.\n"
    return header + verilog.module(name, body, bits_of_shape(stored.table.shape), stored.signed, width)


def checked_verilog(stored: Stored, name: str) -> str:
    """Text that has given the table on every pair of inputs."""
    text = verilog_of(stored, name)
    if (wrong := np.argwhere(netlist.read(text, "v").words != words_of(stored))).size:
        raise ValueError(f"the generated Verilog differs from the table for the bit patterns {wrong[0].tolist()}")
    return text


def write(path: Path, stored: Stored, name: str) -> None:
    path.write_text(checked_verilog(stored, name))
