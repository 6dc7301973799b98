"""The pictures that commands write."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_LABEL_POINTS = 7  # the size of a label's font
_LABEL_DISTANCES = 5, 10, 16, 24, 34, 46, 60, 76, 95, 120, 150, 190  # from its point, in points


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
    axes, limit = _axes(xlabel="weight", ylabel="activation"), max(int(np.abs(error).max()), 1)
    axes.set_title(title, parse_math=False)
    extent = [
        first + end - 0.5 for first, side in zip(lowest[::-1], error.shape[::-1], strict=True) for end in (0, side)
    ]
    image = axes.imshow(error, cmap="RdBu_r", vmin=-limit, vmax=limit, origin="lower", extent=extent, aspect="auto")
    axes.figure.colorbar(image, label="table less exact product")
    axes.figure.savefig(path)


def pareto_front(points: Sequence[Point]) -> list[Point]:
    """Those that no other one beats with a lower x and a higher y, from left to right."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.x, -point.y)):
        if not front or point.y > front[-1].y:
            front.append(point)
    return front


def _place_labels(axes: Any, points: Sequence[Point]) -> None:
    """Each label takes the nearest place inside the axes that no marker, legend or other label has."""
    from matplotlib.transforms import Bbox

    axes.figure.canvas.draw()
    axes.figure.set_layout_engine("none")
    unit, frame = axes.figure.dpi / 72, axes.get_window_extent()
    centres = axes.transData.transform([(point.x, point.y) for point in points])
    taken = [Bbox([centre - 3.5 * unit, centre + 3.5 * unit]) for centre in centres]
    taken += [legend.get_window_extent()] if (legend := axes.get_legend()) else []
    directions = [np.array([np.cos(angle), np.sin(angle)]) for angle in np.linspace(0, -2 * np.pi, 24, endpoint=False)]
    for point, centre in zip(points, centres, strict=True):
        if not point.label:
            continue
        text = axes.text(
            0, 0, point.label, fontsize=_LABEL_POINTS, ha="center", va="center", parse_math=False, zorder=4
        )
        text.set_bbox({"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0})
        size: Any = text.get_window_extent().size
        half = size / 2 + unit / 2
        places = [centre + way * (distance * unit + half) for distance in _LABEL_DISTANCES for way in directions]
        boxes = [Bbox([place - half, place + half]) for place in places]
        inside = [box for box in boxes if frame.contains(*box.min) and frame.contains(*box.max)] or boxes
        taken.append(box := min(inside, key=lambda box: box.count_overlaps(taken)))
        to_data, nearest = axes.transData.inverted().transform, np.clip(centre, box.min, box.max)
        text.set_position(to_data(box.get_points().mean(0)))
        if np.hypot(*(nearest - centre)) > 7 * unit:
            axes.plot(*to_data([centre, nearest]).T, color="0.7", linewidth=0.4, zorder=1, scalex=False, scaley=False)


def chart(series: Mapping[str, Sequence[Point]], baseline: float | None, front: bool, **labels: Any) -> Any:
    """The axes of `scatter`."""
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
