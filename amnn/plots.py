"""The pictures that commands write."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

Point = tuple[str, float, float]  # label, x, y


def _axes(**labels: Any) -> Any:
    from matplotlib.figure import Figure  # slow to import

    axes = Figure(figsize=(7.5, 5), dpi=110, layout="constrained").subplots()
    axes.set(**labels)
    return axes


def error_map(error: np.ndarray, lowest: tuple[int, int], title: str, path: Path) -> None:
    axes, limit = _axes(xlabel="weight", ylabel="activation"), max(int(np.abs(error).max()), 1)
    axes.set_title(title, parse_math=False)
    extent = [
        first + end - 0.5 for first, side in zip(lowest[::-1], error.shape[::-1], strict=True) for end in (0, side)
    ]
    image = axes.imshow(error, cmap="RdBu_r", vmin=-limit, vmax=limit, origin="lower", extent=extent, aspect="auto")
    axes.figure.colorbar(image, label="table less exact product")
    axes.figure.savefig(path)


def scatter(series: Mapping[str, Sequence[Point]], path: Path, **labels: Any) -> None:
    axes = _axes(**labels)
    # Labels go above and below by turns, so that close points of two series stay readable.
    for (name, points), marker, rise in zip(series.items(), "os^Dv<>", cycle((3, -8)), strict=False):
        axes.scatter([point[1] for point in points], [point[2] for point in points], label=name, marker=marker, s=28)
        for text, x, y in points:
            axes.annotate(text, (x, y), xytext=(4, rise), textcoords="offset points", fontsize=7, parse_math=False)
    axes.grid(alpha=0.3)
    if len(series) > 1:
        axes.legend()
    axes.figure.savefig(path)
