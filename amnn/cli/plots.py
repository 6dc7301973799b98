"""This module draws the pictures that commands write."""

from collections.abc import Mapping, Sequence
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_LABEL_POINTS = 7  # the size of a label's font


class Point(NamedTuple):
    label: str
    x: float
    y: float
    deviation: float = 0.0


class Panel(NamedTuple):
    """One plot of a score against a cost, with the line through the best rivals."""

    series: Mapping[str, Sequence[Point]]
    xlabel: str
    ylabel: str
    line: Sequence[tuple[float, float]]
    float_score: float | None = None


def _figure(size: tuple[float, float]) -> Any:
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # slow to import
    from matplotlib.figure import Figure

    return FigureCanvasAgg(Figure(figsize=size, dpi=110, layout="constrained")).figure


def _axes(size: tuple[float, float] = (7.5, 5), **labels: Any) -> Any:
    axes = _figure(size).subplots()
    axes.set(**labels)
    return axes


def error_map(error: np.ndarray, lowest: tuple[int, int], title: str, path: Path) -> None:
    axes = _axes(xlabel="weight", ylabel="activation")
    limit = float(np.abs(error).max()) or 1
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


def _place_labels(
    axes: Any, points: Sequence[Point], float_score: float | None, line: Sequence[tuple[float, float]] = ()
) -> None:
    """Puts each label near its point, where it covers no marker, no line and no other label."""
    import textalloc  # it imports pyplot, which is slow

    labelled = [point for point in points if point.label]
    if not labelled:
        return
    axes.figure.canvas.draw()
    axes.figure.set_layout_engine("none")
    axes.autoscale(False)
    bars = [((x, y - deviation), (x, y + deviation)) for _, x, y, deviation in points if deviation]
    segments = [*bars, *pairwise(line)]
    if float_score is not None:
        left, right = axes.get_xlim()
        segments.append(((left, float_score), (right, float_score)))
    x_lines: Any = [[start[0], end[0]] for start, end in segments] or None
    y_lines: Any = [[start[1], end[1]] for start, end in segments] or None
    textalloc.allocate(
        axes,
        [point.x for point in labelled],
        [point.y for point in labelled],
        [point.label.replace("$", r"\$") for point in labelled],  # so that a name is not read as a formula
        x_scatter=[point.x for point in points],
        y_scatter=[point.y for point in points],
        x_lines=x_lines,
        y_lines=y_lines,
        textsize=_LABEL_POINTS,
        linecolor="0.7",
        linewidth=0.4,
        max_distance=0.4,
        nbr_candidates=800,
    )


def _draw(axes: Any, series: Mapping[str, Sequence[Point]], float_score: float | None) -> None:
    for (name, points), marker in zip(series.items(), cycle("os^DvP*X"), strict=False):
        _, x, y, deviations = zip(*points, strict=True) if points else ((),) * 4
        bars = deviations if any(deviations) else None
        axes.errorbar(x, y, bars, fmt=marker, markersize=5, elinewidth=0.8, capsize=2, label=name, zorder=3)
    if float_score is not None:
        axes.axhline(float_score, color="0.3", linestyle="--", linewidth=1, label=f"float model, {float_score:.2f}")
    axes.margins(0.08)
    axes.grid(alpha=0.3)


def side_by_side(panels: Sequence[Panel], paths: Sequence[Path]) -> None:
    """Writes the panels as one picture with one legend, and the same as a PDF beside each path."""
    figure = _figure((5.5 * len(panels), 4.8))
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, panel in zip(all_axes, panels, strict=True):
        axes.set(xlabel=panel.xlabel, ylabel=panel.ylabel)
        _draw(axes, panel.series, panel.float_score)
        axes.plot(*zip(*panel.line, strict=True), color="0.45", linewidth=1, label="best hand-made rivals")
    figure.legend(*all_axes[-1].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    for axes, panel in zip(all_axes, panels, strict=True):
        _place_labels(
            axes, [point for points in panel.series.values() for point in points], panel.float_score, panel.line
        )
    for path in paths:
        _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    import matplotlib

    with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        for file in {path, path.with_suffix(".pdf")}:
            figure.savefig(file, dpi=160)


def chart(series: Mapping[str, Sequence[Point]], baseline: float | None, front: bool, **labels: Any) -> Any:
    """Returns the axes of `scatter`."""
    everything = [point for points in series.values() for point in points]
    axes = _axes((10, 6.5) if sum(bool(point.label) for point in everything) > 20 else (7.5, 5), **labels)
    _draw(axes, series, baseline)
    if front:
        best = pareto_front(everything)
        axes.step(
            [p.x for p in best], [p.y for p in best], where="post", color="0.45", linewidth=1, label="Pareto front"
        )
    if len(axes.get_legend_handles_labels()[1]) > 1:
        axes.legend(loc="lower right" if front else "best")
    if everything:
        _place_labels(axes, everything, baseline)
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
    _save(chart(series, baseline, front, **labels).figure, path)
