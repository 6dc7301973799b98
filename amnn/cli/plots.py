"""This module draws the pictures that commands write."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_LABEL_POINTS = 7  # the size of a label's font


class Point(NamedTuple):
    label: str
    x: float
    y: float
    deviation: float = 0.0


def _axes(size: tuple[float, float] = (7.5, 5), **labels: Any) -> Any:
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # slow to import
    from matplotlib.figure import Figure

    axes = FigureCanvasAgg(Figure(figsize=size, dpi=110, layout="constrained")).figure.subplots()
    axes.set(**labels)
    return axes


def error_map(error: np.ndarray, lowest: tuple[int, int], title: str, path: Path) -> None:
    axes = _axes(xlabel="weight", ylabel="activation")
    limit = max(int(np.abs(error).max()), 1)
    axes.set_title(title, parse_math=False)
    extent = [
        first + end - 0.5 for first, side in zip(lowest[::-1], error.shape[::-1], strict=True) for end in (0, side)
    ]
    image = axes.imshow(error, cmap="RdBu_r", vmin=-limit, vmax=limit, origin="lower", extent=extent, aspect="auto")
    axes.figure.colorbar(image, label="table less exact product")
    axes.figure.savefig(path)


def pareto_front(points: Sequence[Point]) -> list[Point]:
    """Returns the points that no other one beats with a lower x and a higher y, from left to right."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.x, -point.y)):
        if not front or point.y > front[-1].y:
            front.append(point)
    return front


def _place_labels(axes: Any, points: Sequence[Point]) -> None:
    """Puts each label near its point, where it covers no marker and no other label."""
    import textalloc  # it imports pyplot, which is slow

    labelled = [point for point in points if point.label]
    if not labelled:
        return
    axes.figure.canvas.draw()
    axes.figure.set_layout_engine("none")
    axes.autoscale(False)
    textalloc.allocate(
        axes,
        [point.x for point in labelled],
        [point.y for point in labelled],
        [point.label.replace("$", r"\$") for point in labelled],  # so that a name is not read as a formula
        x_scatter=[point.x for point in points],
        y_scatter=[point.y for point in points],
        textsize=_LABEL_POINTS,
        linecolor="0.7",
        linewidth=0.4,
        max_distance=0.4,
        nbr_candidates=800,
    )


def chart(series: Mapping[str, Sequence[Point]], baseline: float | None, front: bool, **labels: Any) -> Any:
    """Returns the axes of `scatter`."""
    everything = [point for points in series.values() for point in points]
    axes = _axes((10, 6.5) if sum(bool(point.label) for point in everything) > 20 else (7.5, 5), **labels)
    for (name, points), marker in zip(series.items(), "os^Dv<>", strict=False):
        _, x, y, deviations = zip(*points, strict=True) if points else ((),) * 4
        axes.errorbar(x, y, deviations if any(deviations) else None, fmt=marker, markersize=5, label=name, zorder=3)
    if baseline is not None:
        axes.axhline(baseline, color="0.3", linestyle="--", linewidth=1, label=f"float model, {baseline:.2f}")
    if front:
        best = pareto_front(everything)
        axes.step(
            [p.x for p in best], [p.y for p in best], where="post", color="0.45", linewidth=1, label="Pareto front"
        )
    axes.margins(0.08)
    axes.grid(alpha=0.3)
    if len(axes.get_legend_handles_labels()[1]) > 1:
        axes.legend(loc="lower right" if front else "best")
    if everything:
        _place_labels(axes, everything)
    return axes


def scatter(
    series: Mapping[str, Sequence[Point]],
    path: Path,
    *,
    baseline: float | None = None,
    front: bool = False,
    **labels: Any,
) -> None:
    """Writes the picture, and the same as a PDF beside it. `baseline` is the float model's score."""
    figure = chart(series, baseline, front, **labels).figure
    for file in {path, path.with_suffix(".pdf")}:
        figure.savefig(file)
