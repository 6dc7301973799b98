"""This module times calls and prints the table of results."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

_ROUNDS = 5
_TURNS = 9
_SECONDS_IN_TURNS = 1.0  # for each call


def _seconds(calls: Sequence[Callable[[], Any]], count: int) -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    for number in range(count):
        calls[number % len(calls)]()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def milliseconds(*calls: Callable[[], Any], budget: float = 0.06) -> float:
    """Returns wall time per call, host included: the median over rounds of back-to-back calls, taken in turn."""
    _seconds(calls, max(3, len(calls)))
    count = max(1, round(budget / _ROUNDS / _seconds(calls, len(calls))))
    return 1e3 * statistics.median(_seconds(calls, count) for _ in range(_ROUNDS))


def times_in_turns(float_call: Callable[[], Any], own_call: Callable[[], Any]) -> dict[str, float]:
    """Returns a row with both wall times and their ratio.

    The calls take turns, so that changes in the host's speed reach both.
    """
    calls = float_call, own_call
    for call in calls:
        _seconds([call], 3)
    count = max(1, round(_SECONDS_IN_TURNS / _TURNS / _seconds(calls, len(calls))))
    turns = [[_seconds([call], count) for call in calls] for _ in range(_TURNS)]
    float_time, own_time = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
    return {"float": float_time, "amnn": own_time, "over float": own_time / float_time}


def graph_milliseconds(*calls: Callable[[], Any]) -> float:
    """Returns the time per call without the host, by replaying the calls from a CUDA graph."""
    calls[0]()
    torch.cuda.empty_cache()  # earlier graphs' memory, which a capture cannot reclaim
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    return milliseconds(graph.replay, budget=0.03) / len(calls)


def peak_megabytes(call: Callable[[], Any]) -> float:
    """Returns the most GPU memory that the call adds."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def require(condition: Any, what: str) -> None:
    if not condition:
        raise SystemExit(f"wrong result, so nothing is timed: {what}")


class Report:
    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []
        self._suite = ""

    def start(self, suite: str) -> None:
        self._suite = suite
        print(f"\n[{suite}]")

    def add(self, name: str, values: dict[str, Any]) -> None:
        self.rows.append({"suite": self._suite, "name": name, **values})
        cells = (
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in values.items()
        )
        print(f"{name:<40} {' | '.join(cells)}", flush=True)


def geometric_means(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    keys = [key for key in rows[0] if all(isinstance(row.get(key), float) for row in rows)]
    return {key: statistics.geometric_mean(row[key] for row in rows) for key in keys}
