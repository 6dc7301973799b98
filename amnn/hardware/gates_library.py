"""This module loads the native library of csrc/gates: the timed simulation and the gate search."""

from functools import cache
from typing import Any

from amnn.kernels.backends import cpu_backends
from amnn.native.binding import load
from amnn.native.build import gates_recipe
from amnn.native.structs import Device


@cache
def _library() -> Any:
    return load(gates_recipe(cpu_backends()[-1]))


def prepare() -> None:
    """Builds it, or raises a BuildError."""
    _library()


def run(command: str, record: Any) -> None:
    """Runs a command of the library. Other threads go on meanwhile."""
    getattr(_library(), command)(Device(), record)
