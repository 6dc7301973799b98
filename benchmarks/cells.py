"""This module derives amnn/hardware/cost/cells.csv from ASAP7's Liberty file, as a plane through each cell's tables."""

import argparse
import csv
import sys
from collections.abc import Sequence
from itertools import product
from statistics import fmean

import numpy as np

from amnn.hardware.cost.cells import Cell, Figure, FlipFlop, Output
from amnn.hardware.cost.mapped_multipliers import library_of

_CREDIT = """\
# Figures derived from the ASAP7 7 nm library (RVT, typical corner, 0.7 V) by `python -m benchmarks.cells`.
# ASAP7: Copyright 2020 Lawrence T. Clark, Vinay Vashishtha, or Arizona State University; BSD 3-Clause licence.
# Delay and slew are planes in the input's slew (ps) and the output's load (fF). A cell has a row for each output.
# Energies add both rails, and are for one transition. The last row is the flip-flop, whose delay follows its clock.
"""
_POINTS = list(product((10, 20, 40, 80), (0.5, 1, 2, 4, 8)))
_TYPICAL = 30, 1.5  # slew and load


def _plane(figures: Sequence[Figure]) -> list[float]:
    values = [fmean(figure(*point) for figure in figures) for point in _POINTS]
    return np.linalg.lstsq(np.array([(1, *point) for point in _POINTS]), np.array(values))[0].tolist()


def _row(cell: Cell, output: Output) -> dict[str, object]:
    pins = "ABCDEF"[: len(cell.inputs)]
    arcs = [arc for arc in output.arcs if arc.pin in cell.inputs]
    is_inverted = output.truth.bit_count() > 1 << (len(pins) - 1)
    patterns = [p for p in range(1 << len(pins)) if (output.truth >> p & 1) != is_inverted]
    cover = "+".join("*".join("!" * (~p >> i & 1) + pin for i, pin in enumerate(pins)) for p in patterns)
    figures = {
        "load_ff": fmean(load for pin in cell.inputs.values() for load in pin.loads),
        "idle_fj": fmean(fmean([f(_TYPICAL[0], 0) for f in pin.energies] or [0]) for pin in cell.inputs.values()),
        "energy_fj": fmean(figure(*_TYPICAL) for figure in output.energies),
    }
    for name, plane in (("delay", _plane([a.delay for a in arcs])), ("slew", _plane([a.slew for a in arcs]))):
        figures |= dict(zip((f"{name}_ps", f"{name}_per_ps", f"{name}_per_ff"), plane, strict=True))
    named = {"cell": cell.name.partition("_")[0], "area_um2": cell.area, "inputs": pins}
    return {**named, **{k: f"{v:.3g}" for k, v in figures.items()}, "function": f"!({cover})" if is_inverted else cover}


def _flip_flop_row(flip_flop: FlipFlop) -> dict[str, object]:
    """Returns the row of a flip-flop. Its setup time is a line in the data's slew, at a typical slew of the clock."""
    clock_pin, _, output_pin = flip_flop.pins
    as_gate = Cell(flip_flop.name, flip_flop.area, {clock_pin: flip_flop.data}, {output_pin: flip_flop.output})
    slews = sorted({slew for slew, _ in _POINTS})
    setups = [max(setup(slew, _TYPICAL[0]) for setup in flip_flop.setups) for slew in slews]
    per_ps, setup_ps = np.polyfit(slews, setups, 1)
    figures = {
        "clock_load_ff": fmean(flip_flop.clock.loads),
        "clock_fj": fmean(figure(_TYPICAL[0], 0) for figure in flip_flop.clock.energies),
        "setup_ps": setup_ps,
        "setup_per_ps": per_ps,
    }
    return _row(as_gate, flip_flop.output) | {name: f"{value:.3g}" for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cells", description=__doc__)
    parser.add_argument("liberty", nargs="+")
    library = library_of(parser.parse_args().liberty)
    if library.flip_flop is None:
        raise SystemExit("pass the file with the flip-flops too")
    rows = [_row(cell, output) for cell in library.cells for output in cell.outputs.values()]
    rows.append(_flip_flop_row(library.flip_flop))
    print(_CREDIT, end="")
    writer = csv.DictWriter(sys.stdout, list(rows[-1]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


if __name__ == "__main__":
    main()
