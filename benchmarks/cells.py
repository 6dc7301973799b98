"""This module derives amnn/hardware/cost/cells.csv from ASAP7's Liberty file, as a plane through each cell's tables."""

import argparse
import csv
import sys
from collections.abc import Sequence
from itertools import product
from statistics import fmean

import numpy as np

from amnn.hardware.cost.cells import Cell, Figure, Output
from amnn.hardware.cost.mapped_multipliers import library_of

_CREDIT = """\
# Figures derived from the ASAP7 7 nm library (RVT, typical corner, 0.7 V) by `python -m benchmarks.cells`.
# ASAP7: Copyright 2020 Lawrence T. Clark, Vinay Vashishtha, or Arizona State University; BSD 3-Clause licence.
# Delay and slew are planes in the input's slew (ps) and the output's load (fF). A cell has a row for each output.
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cells", description=__doc__)
    parser.add_argument("liberty", nargs="+")
    rows = [_row(cell, out) for cell in library_of(parser.parse_args().liberty).cells for out in cell.outputs.values()]
    print(_CREDIT, end="")
    csv.writer(sys.stdout, lineterminator="\n").writerows([list(rows[0]), *(row.values() for row in rows)])


if __name__ == "__main__":
    main()
