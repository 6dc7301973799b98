"""This module measures time and memory away from training: an export, loading a data set, and refusing a file.

Linux only.

Each measurement runs in a new process, so that its peak of memory is its own.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

import amnn
from amnn.training.datasets import from_npz

_MIB = 1 << 20


def _memory(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


@contextmanager
def _measured(what: str, size: float) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _memory("VmRSS")
    start = time.monotonic()
    yield
    added = _memory("VmHWM") - before
    print(f"{what:<44}{time.monotonic() - start:6.1f} s{added:7.0f} MiB, {added / size:.2f} times its size", flush=True)


def _export(folder: Path, name: str) -> None:
    model = torchvision.models.get_model(name)
    x = torch.randn(4, 3, 224, 224)
    with torch.no_grad():
        for _ in range(3):  # gives the BatchNorms statistics
            model(x)
    amnn.calibrate(amnn.convert(model.eval(), amnn.multipliers.truncated(8, 6)), x)
    size = sum(parameter.nbytes for parameter in model.parameters()) / _MIB
    with _measured(f"integerize and export {name}, {size:.0f} MiB", size):
        amnn.export(amnn.integerize(model, x), folder, x[:1])


def _load(folder: Path, shape: tuple[int, ...], dtype: str) -> None:
    x = np.random.default_rng(0).integers(0, 256, shape, dtype="u1").astype(dtype)
    y = np.arange(shape[0]) % 10
    np.savez(folder / "data.npz", x_train=x, y_train=y, x_test=x[:100], y_test=y[:100])
    with _measured(f"load {dtype} {shape}", (x.nbytes + x[:100].nbytes) / _MIB):
        from_npz(str(folder / "data.npz"), device=torch.device("cpu"), validation=0.05, shift=4, flip=True)


def _refusal_time(path: Path) -> float:
    start = time.monotonic()
    with suppress(ValueError):
        amnn.Multiplier.load(path)
        raise AssertionError(f"{path} was not refused")
    return time.monotonic() - start


def _refuse(folder: Path) -> None:
    texts = {".h": ["/* ", "{", "1,"], ".csv": ["1\n", "1,", '"', "a"], ".txt": ["1 2 3\n", " "], ".hex": ["0\n"]}
    texts |= {".coe": ["0,"], ".log": ["a=1 b=1 p=1\n"], ".npz": ["0"], ".npy": ["0"], ".bin": ["0"]}
    for suffix, pieces in texts.items():
        worst = 0.0
        for piece, size in ((piece, size) for piece in pieces for size in (15 * _MIB, 17 * _MIB)):
            path = folder / f"table{suffix}"
            path.write_text(piece * (size // len(piece)))
            worst = max(worst, _refusal_time(path))
        print(f"{f'refuse 15 or 17 MiB of {suffix}':<44}{worst:6.2f} s", flush=True)
    for line in ("{} {} {}\n", "a={} b={} p={}\n"):
        path = folder / "wide.txt"
        path.write_text("".join(line.format(x, w, x * w) for x, w in np.ndindex(512, 512)))
        print(f"{f'refuse 9 x 9 bits as {line!r}':<44}{_refusal_time(path):6.2f} s")


_ARRAYS = [((1500, 384, 384), "uint8"), ((1500, 256, 256), "uint16"), ((1500, 3, 96, 96), "float32")]
_SUITES: dict[str, list[tuple[Callable[..., None], Any]]] = {
    "export": [(_export, [name]) for name in ("resnet50", "resnet152")],
    "data": [(_load, case) for case in [*_ARRAYS, ((60000, 32, 32, 3), "uint8")]],
    "refusals": [(_refuse, [])],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("suite", choices=list(_SUITES))
    for function, arguments in _SUITES[parser.parse_args().suite]:
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with pool, tempfile.TemporaryDirectory() as folder:
            pool.submit(function, Path(folder), *arguments).result()


if __name__ == "__main__":
    main()
