"""This module defines what an export target is, and what it is given."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from amnn.deploy.integer.model import IntegerModel
from amnn.hardware.unit.array import Unit


class IntegerExport(NamedTuple):
    """An integer network whose own files have been written, and whose export is about to be completed."""

    model: IntegerModel  # its `steps` are instances of the classes in amnn.deploy.integer.steps
    folder: Path  # a temporary one, which replaces the user's once every target has succeeded
    manifest: dict[str, Any]
    results: dict[int, Tensor] | None  # each step's result on the example, if there is one; -1 is the input
    unit: Unit  # the one that the network is to run on


class Target:
    """A form in which an integer network is exported. A subclass defines `write`."""

    def check(self, model: IntegerModel) -> None:
        """Raises a ValueError, before anything is written, if this target cannot hold the network."""

    def write(self, export: IntegerExport) -> None:
        """Writes this target's files into `export.folder`. A later export replaces those under targets/ as a whole."""
        raise NotImplementedError
